"""The copies into a model that a dry run has noted: checking them, and making them.

A parameter on the meta device gets its memory here.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.distributed.in_place import (
    can_stream,
    copy_all,
    dtype_of,
    is_dtensor,
    is_strided,
    read_tensor,
)
from tensorkeep.errors import MismatchError, listing
from tensorkeep.frameworks.capture import capture_tensor
from tensorkeep.training.live import duplicate, inner_tensors, is_custom
from tensorkeep.training.model.dry_run import Write, parameters_and_buffers
from tensorkeep.values.stream import permuted, same_values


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
