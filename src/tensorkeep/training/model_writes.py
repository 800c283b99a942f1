"""The copies that a model's own `load_state_dict` would make: noting, checking and making them.

In the dry run, saved tensors go in as placeholders that have a shape and no memory, and a copy into
the model is noted and not made. So the model's code decides what goes where, hooks and all,
everything can be checked before the first write, and only a tensor that a hook computes with is
ever read whole. A parameter on the meta device gets its memory when the writes are made.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import _IncompatibleKeys, register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.distributed.in_place import (
    Saved,
    can_stream,
    copy_all,
    dtype_of,
    is_dtensor,
    is_strided,
    read_tensor,
)
from tensorkeep.errors import MismatchError, listing
from tensorkeep.frameworks.capture import capture_tensor
from tensorkeep.training.live import (
    Placeholder,
    Placeholders,
    duplicate,
    inner_tensors,
    is_custom,
    memory_key,
)
from tensorkeep.values.stream import permuted, same_values

_NEEDS_NO_VALUES = frozenset(
    {
        *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype"),
        *("device", "is_meta", "is_cuda", "requires_grad", "is_floating_point", "is_complex"),
    }
)
_OTHER_SHAPE = (
    "In load_into, resize=[...] loads the part that both shapes have, as for a grown embedding, "
    "and ignore=[...] passes over a key"
)


class Write(NamedTuple):
    name: str
    target: torch.Tensor
    saved: Saved


class ModelDryRun(TorchFunctionMode):
    """`write` is called early only if a module reads back what it has just loaded."""

    def __init__(self, model: Module, write: Callable[[list[Write]], None]) -> None:
        super().__init__()
        self.writes: list[Write] = []
        self.pending: dict[object, list[Write]] = {}  # by the memory of their target
        self.keys = _IncompatibleKeys([], [])
        self._model = model
        self._write = write
        self._names: dict[int, list[str]] = {}
        self._targets: list[torch.Tensor] = []  # alive, so that their ids stay theirs
        self._placeholders = Placeholders()
        self._undo_steps: list[Callable[[], object]] = []
        self._post_hooks: list[tuple[Module, Callable[..., None]]] = []

    @property
    def has_post_hooks(self) -> bool:
        return bool(self._post_hooks)

    def run(self, state: Mapping[str, Any], metadata: dict[str, Any] | None) -> None:
        given: Any = OrderedDict(
            (name, self._placeholders.make(value) if type(value) is Tensor else value)
            for name, value in state.items()
        )
        handed_out = [weakref.ref(each) for each in given.values() if type(each) is Placeholder]
        given._metadata = metadata
        for _, tensor in parameters_and_buffers(self._model):
            if is_lazy(tensor):  # which the load gives a shape
                self._undo_steps.append(partial(_make_lazy, tensor, type(tensor), tensor.data))
        try:
            with self._holding_back(), self:
                self.keys = (
                    call_leniently(self._model.load_state_dict, given, strict=False) or self.keys
                )
        except KeyError as error:  # from a layer that looks its keys up by itself
            raise MismatchError(f"it does not fit the model, which needs {error}") from error
        except RuntimeError as error:
            first, _, rest = str(error).partition("\n")
            if not first.startswith("Error(s) in loading state_dict"):
                raise
            faults = [line.strip() for line in rest.splitlines()]
            more = f" And {len(faults) - 8} more" if len(faults) > 8 else ""
            cause = f"it does not fit the model: {' '.join(faults[:8])}{more}"
            raise MismatchError(cause, _OTHER_SHAPE if "size mismatch" in rest else "") from None
        del given
        for reference in handed_out:  # one that is still alive was kept by a hook
            if type(kept := reference()) is Placeholder:
                self._realize(kept)

    def undo(self) -> None:
        """Put back the extra state, the lazy parameters, and what was written early."""
        while self._undo_steps:
            self._undo_steps.pop()()

    def run_post_hooks(self) -> _IncompatibleKeys:
        """The keys that are still missing or unexpected afterwards, since hooks may excuse some."""
        keys = _IncompatibleKeys(list(self.keys.missing_keys), list(self.keys.unexpected_keys))
        for module, hook in self._post_hooks:
            hook(module, keys)
        return keys

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", None)
        if name == "copy_" and len(args) > 1 and self._note(args[0], args[1]):
            return args[0]
        if (func.__self__.__name__ if name == "__get__" else name) not in _NEEDS_NO_VALUES:
            for value in tree_leaves((args, kwargs)):
                if value in self._placeholders:
                    self._realize(value)
                elif (memory := memory_key(value)) in self.pending:
                    self._write_early(self.pending.pop(memory))
        return func(*args, **(kwargs or {}))

    def _realize(self, tensor: torch.Tensor) -> None:
        """Turn into the real tensor in place. `torch.Tensor(x)` makes aliases that no mode sees."""
        values = read_tensor(self._placeholders.source(tensor))
        if type(tensor) is Placeholder:
            tensor.__class__ = torch.Tensor  # type: ignore[assignment]
        tensor.data = values

    def _write_early(self, writes: list[Write]) -> None:
        """Write during the dry run, and keep the old values in case a mismatch follows."""
        for write in writes:
            for part in () if write.target.is_meta else inner_tensors(write.target):
                old = part.detach().to("cpu", copy=True)
                self._undo_steps.append(partial(part.detach().copy_, old))
        self._write(writes)

    def _note(self, target: torch.Tensor, source: Any) -> bool:
        if id(target) not in self._names:  # a hook may have added it
            self._names, self._targets = {}, []
            for name, tensor in parameters_and_buffers(self._model):
                self._names.setdefault(id(tensor), []).append(name)
                self._targets.append(tensor)
        names = self._names.get(id(target))
        if not names or not isinstance(source, torch.Tensor):
            return False
        if is_lazy(source) or is_lazy(target):
            return is_lazy(source) and is_lazy(target)  # then there is nothing to copy
        if source.shape != target.shape:
            return False
        name = names.pop(0) if len(names) > 1 else names[0]
        write = Write(name, target, self._placeholders.source(source))
        self.writes.append(write)
        self.pending.setdefault(memory_key(target), []).append(write)
        return True

    @contextmanager
    def _holding_back(self) -> Iterator[None]:
        """Put off the post hooks, which must follow the writes, and watch the extra state."""
        with ExitStack() as undo:
            for module in self._model.modules():
                fields, hooks = vars(module), module._load_state_dict_post_hooks
                if hooks or module is self._model:
                    undo.callback(fields.update, _load_state_dict_post_hooks=hooks)
                    fields["_load_state_dict_post_hooks"] = {0: partial(self._hold_hooks, hooks)}
                if type(module).set_extra_state is not Module.set_extra_state:
                    undo.callback(fields.pop, "set_extra_state")
                    fields["set_extra_state"] = partial(self._set_state, module)
            if torch.__future__.get_swap_module_params_on_conversion():
                undo.callback(torch.__future__.set_swap_module_params_on_conversion, True)
                torch.__future__.set_swap_module_params_on_conversion(False)
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "for .*: copying from a non-meta parameter")
            yield

    def _hold_hooks(self, hooks: Mapping[int, Any], module: Module, keys: Any) -> None:
        self.keys = keys
        self._post_hooks += [(module, hook) for hook in hooks.values()]

    def _set_state(self, module: Module, state: Any) -> None:
        """Set extra state during the dry run, since it may decide the module's layers."""
        set_state = partial(type(module).set_extra_state, module)
        with suppress(Exception):  # it has none yet, or none that can be copied
            self._undo_steps.append(partial(set_state, deepcopy(module.get_extra_state())))
        set_state(state)


def call_leniently(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Without the options that a model's own version of the method does not take."""
    try:
        signature(method).bind(*args, **options)
    except TypeError:
        return method(*args)
    return method(*args, **options)


def _make_lazy(tensor: torch.Tensor, cls: type[torch.Tensor], empty: torch.Tensor) -> None:
    tensor.data = empty
    tensor.__class__ = cls


def parameters_and_buffers(model: Module) -> list[tuple[str, torch.Tensor]]:
    """Parameters and buffers, under each of their names."""
    every = {"remove_duplicate": False}
    return [*model.named_parameters(**every), *model.named_buffers(**every)]  # type: ignore[arg-type]


def checked_writes(writes: Iterable[Write]) -> list[Write]:
    """One write for each set of tied tensors, or `MismatchError` if any of them would fail."""
    firsts: dict[object, Write] = {}
    for write in writes:
        _refuse_impossible(write)
        first = firsts.setdefault(tie_key(write.target), write)
        if first is not write and not _agree(first, write):
            raise MismatchError(
                f"{first.name!r} and {write.name!r} are one tensor in the model, but were saved "
                "with different values",
                "Untie them, or drop one of the two keys",
                paths=[first.name, write.name],
            )
    return list(firsts.values())


@torch.no_grad()
def make_writes(writes: list[Write], model: Module, device: torch.device) -> None:
    """Targets on meta get memory on `device`, with their aliases, once all is read."""
    replaced = [write for write in writes if _takes_saved_class(write)]
    copied = [write for write in writes if not _takes_saved_class(write)]
    allocation = _Allocation(device)
    on_meta = {tie_key(write.target) for write in copied if write.target.is_meta}
    aliases = [t for _, t in _every_tensor(model) if tie_key(t) in on_meta] if on_meta else []
    for alias in aliases:
        allocation.real(alias)
    copy_all([(allocation.real(w.target), w.saved) for w in copied if not _is_custom_copy(w)])
    for _, target, saved in filter(_is_custom_copy, copied):
        torch.Tensor.copy_(allocation.real(target), read_tensor(saved))
    allocation.commit()
    for _, target, saved in replaced:
        made = duplicate(read_tensor(saved), device)
        if isinstance(target, Parameter):
            made = Parameter(made, target.requires_grad)
        torch.utils.swap_tensors(target, made)
    _tie_parameters(model, aliases)


def tie_key(tensor: Any) -> object:
    """Equal for tied tensors: one object, or views of the same elements, transposed or not."""
    if not isinstance(tensor, torch.Tensor) or is_lazy(tensor):
        return None
    if not is_strided(tensor):
        return id(tensor)
    dims = tuple(sorted(zip(tensor.stride(), tensor.shape, strict=True)))
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), dims, tensor.dtype


def refuse_meta(model: Module, written: Collection[object]) -> None:
    """`written` has the tie keys of the tensors that are going to get values."""
    left = {n: t for n, t in _every_tensor(model) if t.is_meta and tie_key(t) not in written}
    left = {name: tensor for name, tensor in left.items() if not is_lazy(tensor)}
    if parameters := [name for name in left if isinstance(left[name], Parameter)]:
        raise MismatchError(
            f"it has no values for {listing(parameters)}, which would be left on the meta device",
            "Give those layers real parameters first",
            paths=parameters,
        )
    if left:
        raise MismatchError(
            f"it has no values for {listing(left)}, which would be left on the meta device: no "
            "file holds a buffer that is not persistent",
            "Build the model under `with tensorkeep.meta_parameters():`, which keeps buffers real",
            paths=left,
        )


def _is_custom_copy(write: Write) -> bool:
    return is_custom(write.target) or is_custom(write.saved)


def _takes_saved_class(write: Write) -> bool:
    """A meta tensor has no values to convert to, so it becomes what was saved, as with assign=."""
    return write.target.is_meta and is_custom(write.saved)


def _refuse_impossible(write: Write) -> None:
    name, target, saved = write
    if saved.is_meta:
        cause = f"{name!r} was saved from the meta device, without values"
        raise MismatchError(cause, paths=[name])
    if dtype_of(saved).is_complex and not target.is_complex():
        raise MismatchError(f"{name!r} is complex, and the model's is {target.dtype}", paths=[name])
    if _is_custom_copy(write) and not target.is_meta:
        _try_on_a_copy(write)


@torch.no_grad()
def _try_on_a_copy(write: Write) -> None:
    """Only the subclass knows what it takes, such as which kind of quantization."""
    try:
        trial = duplicate(write.target, write.target.device)
    except Exception:  # it cannot be copied, so the real write has to tell
        return
    value = read_tensor(write.saved)
    try:
        torch.Tensor.copy_(trial, value)
    except Exception as error:
        raise MismatchError(
            f"{write.name!r} was saved as {type(value).__name__}, which the model's "
            f"{type(write.target).__name__} does not take ({type(error).__name__}: {error!s:.200})",
            "Build the model as the one that was saved, with the same quantization if it has any",
            paths=[write.name],
        ) from error


def _agree(first: Write, second: Write) -> bool:
    """Whether two writes into the same memory would leave the same bits there."""
    if first.target is second.target and first.saved is second.saved:
        return True
    cast = None if dtype_of(first.saved) == dtype_of(second.saved) else first.target.dtype
    ones, others = _written_values(first, cast), _written_values(second, cast)
    if len(ones) == len(others) and all(map(same_values, ones, others)):
        return True
    for node in (*ones, *others):  # damage is the likelier cause, and the one to report
        node.storage.verify()
    return False


def _written_values(write: Write, cast: torch.dtype | None) -> list[Tensor]:
    """As nodes, with their axes in the order of the target's memory."""
    _, target, saved = write
    if isinstance(saved, Tensor) and can_stream(saved) and cast is None:
        node = saved
    elif is_custom(saved):
        with torch._C.DisableTorchFunctionSubclass():
            parts = inner_tensors(read_tensor(saved))
            return [capture_tensor(part.detach().as_subclass(torch.Tensor)) for part in parts]
    else:
        value: Any = read_tensor(saved).detach()
        value = value.full_tensor() if is_dtensor(value) else value.to_dense()
        node = capture_tensor(value.to(cast or value.dtype).as_subclass(torch.Tensor))
    if not is_strided(target):
        return [node]
    strides, shape = target.stride(), target.shape
    order = sorted(range(target.ndim), key=lambda axis: (-strides[axis], shape[axis]))
    return [permuted(node, order)]


def _tie_parameters(model: Module, filled: list[torch.Tensor]) -> None:
    """Accelerate's empty models have two Parameters for a tie, which would be stepped twice."""
    candidates = {id(tensor) for tensor in filled}
    firsts: dict[object, Parameter] = {}
    for module in model.modules() if candidates else ():
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) in candidates and is_strided(parameter):
                kind = type(parameter), parameter.requires_grad, parameter.shape, parameter.stride()
                module._parameters[name] = firsts.setdefault((tie_key(parameter), kind), parameter)


def _every_tensor(model: Module) -> list[tuple[str, torch.Tensor]]:
    """With plain attributes, except where a hook recomputes them, as `weight_norm` does."""
    return parameters_and_buffers(model) + [
        (f"{path}.{name}".lstrip("."), value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and not module._forward_pre_hooks
    ]


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Build models with their parameters on the meta device and their buffers real.

    `load_into` then fills the parameters. Under `torch.device("meta")` the buffers would be empty
    too, and no file holds those that are not persistent. Other threads are not affected.
    """
    thread = threading.get_ident()
    twins = WeakIdKeyDictionary()  # so that a parameter that is registered twice stays one

    def to_meta(_: Module, __: str, parameter: Parameter) -> Any:
        if threading.get_ident() != thread or parameter.is_meta or is_lazy(parameter):
            return parameter
        if parameter not in twins:  # a new one, since this may belong to another model too
            empty = torch.empty_like(parameter.detach(), device="meta")
            twin = torch.Tensor._make_subclass(type(parameter), empty, parameter.requires_grad)
            vars(twin).update(vars(parameter))
            twins[parameter] = twin
        return twins[parameter]

    with register_module_parameter_registration_hook(to_meta):
        yield


def _take_memory(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `tensor` the memory of `other`, so that ties and optimizers that hold it still do."""
    # `.data =` cannot leave or enter meta, and `swap_tensors` refuses the weights of an RNN.
    torch._C._swap_tensor_impl(tensor, other.detach().requires_grad_(tensor.requires_grad))
    if hasattr(other, "__tensor_flatten__"):  # a DTensor, say, whose memory is in an attribute
        for name in other.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(other, name), torch.Tensor):
                setattr(tensor, name, inner)


class _Allocation:
    """Memory for meta tensors, shared as theirs is. They stay on meta until `commit`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def real(self, tensor: torch.Tensor) -> torch.Tensor:
        """Where to write the values of `tensor`."""
        if not tensor.is_meta:
            return tensor
        if id(tensor) not in self._made:
            self._made[id(tensor)] = (tensor, self._allocate(tensor))
        return self._made[id(tensor)][1]

    def commit(self) -> None:
        while self._made:
            _take_memory(*self._made.popitem()[1])

    def _allocate(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_strided(tensor):
            return torch.empty_like(tensor, device=self._device)
        meta = tensor.untyped_storage()
        if meta not in self._storages:
            self._storages[meta] = torch.UntypedStorage(meta.nbytes(), device=self._device)
        made = torch.empty(0, dtype=tensor.dtype, device=self._device)
        storage = self._storages[meta]
        return made.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
