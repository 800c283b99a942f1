"""Runs a model's own `load_state_dict`, hooks and all, and notes what it would write.

Saved tensors go in as placeholders that have a shape and no memory. A copy into the model is
noted and not made. So the model's code decides what goes where, everything can be checked before
the first write, and only a tensor that a hook computes with is ever read whole.
"""

from __future__ import annotations

import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules.module import _IncompatibleKeys
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.distributed.in_place import Saved, read_tensor
from tensorkeep.errors import MismatchError
from tensorkeep.training.live import Placeholder, Placeholders, inner_tensors, memory_key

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
