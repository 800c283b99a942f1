"""The tensors of an optimizer's state: reading them, their dtype, device and memory."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch.nn.parameter import is_lazy
from torch.optim import ASGD, Optimizer

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.distributed.in_place import Saved, copy_all, is_dtensor, is_strided, read_tensor
from tensorkeep.errors import MismatchError
from tensorkeep.formats.document import Document
from tensorkeep.training.live import (
    Placeholders,
    can_have_placeholder,
    duplicate,
    inner_tensors,
    read,
)
from tensorkeep.training.optimizer.internals import (
    SCALAR_KEYS,
    TORCH_KEYS,
    is_from_torch,
    live_state,
    tensors_in,
)
from tensorkeep.training.optimizer.matching import LiveMember, SavedMember
from tensorkeep.training.reports import DtypeChange

CastRule = Literal["auto", "keep", "parameter"]


def read_state(
    state: Any, document: Document | None, allow: Any, placeholders: Placeholders | None
) -> Any:
    """`state` as live objects. With `placeholders`, its large tensors stay in their file.

    It is part of the tree of `document`, or else live except for its parameters' tensors.
    """
    nodes = _tensor_nodes(state, scalars=not document) if placeholders or not document else []
    if nodes:
        entries = {key: copy.copy(value) for key, value in state["state"].items()}
        for key, name, _ in nodes:
            entries[key][name] = None
        state = {**state, "state": entries}
    if document:
        state = read(state, document, allow, weights_only=True)
    made: dict[Tensor, torch.Tensor] = {}
    for key, name, node in nodes:
        if node not in made:
            made[node] = (
                placeholders.make(node) if placeholders and node.shape else read_tensor(node)
            )
        state["state"][key][name] = made[node]
    return state


def _tensor_nodes(state: Any, *, scalars: bool) -> list[tuple[Any, Any, Tensor]]:
    """The plain tensors directly in a parameter's state. Scalars are best read all at once."""
    if not (is_optimizer_state(state) and isinstance(state["state"], dict)):
        return []
    listed = {key for group in state["param_groups"] for key in group["params"]}
    return [
        (key, name, value)
        for key, entries in state["state"].items()
        if key in listed and isinstance(entries, dict)
        for name, value in entries.items()
        if can_have_placeholder(value) and not (value.attributes or value.parameter)
        if scalars or value.shape
    ]


class StateConverter:
    """Gives saved state the form that live parameters need, and lists the casts."""

    def __init__(self, optimizer: Optimizer, rule: CastRule, placeholders: Placeholders) -> None:
        self.casts: list[DtypeChange] = []
        self._optimizer = optimizer
        self._rule = rule
        self._placeholders = placeholders
        self._made: dict[int, Any] = {}  # a memo for `deepcopy`
        self._copies: list[tuple[torch.Tensor, Saved]] = []

    def check(self, live: LiveMember, saved: SavedMember, state: Any) -> None:
        """Raise now if a cast is going to need the caller's choice."""
        for key, tensor in tensors_in(state):
            self._dtype(live, saved, key, tensor)

    @torch.no_grad()
    def convert(
        self, live: LiveMember, saved: SavedMember, state: Any, reusable: FreeTensors | None
    ) -> Any:
        """The parameter's new state, whose tensors get their values in `fill`."""
        free = reusable.of(live.parameter, state) if reusable else {}
        # Another library's parameters may share state, such as a count of steps. torch's never do.
        made = {} if is_from_torch(self._optimizer) else self._made
        for key, tensor in tensors_in(state):
            dtype = self._dtype(live, saved, key, tensor)
            if dtype != tensor.dtype:
                self.casts.append(DtypeChange.of(f"{live.label}.{key}", tensor.dtype, dtype))
            if id(tensor) not in made:
                made[id(tensor)] = self._place(live, key, tensor, dtype, free.get(key))
        # With the tensors in its memo, this keeps every container and other value just as it is.
        return copy.deepcopy(state, made)

    def fill(self) -> None:
        """All at once, which lets reads and transfers be batched."""
        copies, self._copies = self._copies, []
        copy_all(copies)

    def _place(
        self,
        live: LiveMember,
        key: str,
        tensor: torch.Tensor,
        dtype: torch.dtype,
        free: torch.Tensor | None,
    ) -> torch.Tensor:
        device = self._device(live, key, tensor)
        if free is not None and free.device != device:
            free = None
        source = self._placeholders.source(tensor)
        if isinstance(source, Tensor):
            tensor = torch.empty_strided(source.shape, source.strides, device="meta")
        if is_dtensor(tensor) or (type(tensor) is torch.Tensor and is_strided(tensor)):
            template = _template_for(key, tensor, live.parameter)
            if free is None or not _can_hold(free, template, dtype):
                free = torch.empty_like(template, dtype=dtype, device=device)
            self._copies.append((free, source))
            return free
        made = duplicate(tensor, device)
        return made if made.dtype == dtype else made.to(dtype)

    def _device(self, live: LiveMember, key: str, tensor: torch.Tensor) -> torch.device:
        group = self._optimizer.param_groups[live.group]
        on_device = group.get("fused") or group.get("capturable")
        if key != "step" or on_device or isinstance(self._optimizer, ASGD):
            return live.parameter.device
        on_cpu = tensor.is_cpu or is_from_torch(self._optimizer)
        return torch.device("cpu") if on_cpu else live.parameter.device

    def _dtype(
        self, live: LiveMember, saved: SavedMember, key: str, state: torch.Tensor
    ) -> torch.dtype:
        own, wanted = state.dtype, live.parameter.dtype
        if key == "step":  # which fused kernels take to be float32
            return torch.float32 if self._optimizer.param_groups[live.group].get("fused") else own
        if (
            self._rule == "keep"
            or own == wanted
            or not _follows_parameter_dtype(key, state, live.parameter)
        ):
            return own
        if self._rule == "parameter":
            return wanted
        if (before := saved.recorded.get("dtype")) is not None:
            return wanted if str(own) == f"torch.{before}" else own
        return self._unrecorded_dtype(live, key, own)

    def _unrecorded_dtype(self, live: LiveMember, key: str, own: torch.dtype) -> torch.dtype:
        """A stock dict does not say whether the parameter's dtype has changed since."""
        wanted, stock = live.parameter.dtype, is_from_torch(self._optimizer)
        if stock and key.partition(".")[0] in TORCH_KEYS:
            return wanted
        current = dict(tensors_in(live_state(self._optimizer).get(live.parameter))).get(key)
        if current is not None and current.dtype == own:
            return own
        if torch.promote_types(own, wanted) == wanted:
            return wanted
        if stock:  # the program has put it there, as it does with master weights
            return own
        raise MismatchError(
            f"{key} of {live.label!r} is {own} and the parameter is {wanted}",
            f"The saved state does not say whether {type(self._optimizer).__name__} means it to "
            "be more precise. Pass cast='keep' to leave it so, or cast='parameter' to round it",
        )


def _follows_parameter_dtype(key: str, state: torch.Tensor, parameter: torch.Tensor) -> bool:
    if (key in SCALAR_KEYS and state.numel() == 1) or (not state.ndim and parameter.ndim):
        return False
    if not (is_strided(state) or state.is_sparse or is_dtensor(state)):
        return False  # a wrapper, such as those around 8-bit state
    pair = (state, parameter)
    is_wide_float = all(each.is_floating_point() and each.element_size() > 1 for each in pair)
    return is_wide_float or all(each.is_complex() for each in pair)


def _template_for(key: str, state: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """The tensor whose strides and shards it gets. Fused kernels need the parameter's."""
    if key == "step" or torch.nn.parameter.is_lazy(parameter) or state.shape != parameter.shape:
        return state
    if is_dtensor(parameter):
        return parameter.detach()
    return parameter.detach().as_subclass(torch.Tensor) if is_strided(parameter) else state


def _can_hold(free: torch.Tensor, template: torch.Tensor, dtype: torch.dtype) -> bool:
    if is_dtensor(template):
        return _layout(free) == _layout(template, dtype)
    return _layout(free) == _layout(torch.empty_like(template, dtype=dtype, device="meta"))


class FreeTensors:
    """A tensor is free if nothing else that matters lies in its memory."""

    def __init__(
        self, live: Mapping[Any, Any], saved: Mapping[Any, Any], parameters: Iterable[torch.Tensor]
    ) -> None:
        self._live = live
        self._uses = Counter(start for _, each in tensors_in(live) for start in _starts(each))
        self._sources = {start[0] for _, each in tensors_in(saved) for start in _starts(each)}
        others = [each for parameter in parameters for each in (parameter, parameter.grad)]
        self._model = {start[0] for each in others if each is not None for start in _starts(each)}

    def of(self, parameter: torch.Tensor, saved: Any) -> dict[str, torch.Tensor]:
        """By their paths in the parameter's state, of which `saved` is the replacement."""
        sources = dict(tensors_in(saved))
        return {
            path: tensor
            for path, tensor in tensors_in(self._live.get(parameter))
            if path in sources and self._is_free(tensor, sources[path])
        }

    def _is_free(self, tensor: torch.Tensor, source: torch.Tensor) -> bool:
        starts = _starts(tensor)
        if not starts or tensor.requires_grad or tensor.is_inference():
            return False
        if any(self._uses[start] > 1 or start[0] in self._model for start in starts):
            return False
        # A state dict in memory may hold the optimizer's own tensors, perhaps in another order.
        is_its_own_source = starts == _starts(source) and _layout(tensor) == _layout(source)
        return is_its_own_source or self._sources.isdisjoint(storage for storage, _ in starts)


def _layout(tensor: Any, dtype: torch.dtype | None = None) -> object:
    """Equal for two tensors if copying the one's memory into the other's is all that it takes."""
    facts = [type(tensor), tensor.shape, dtype or tensor.dtype]
    if is_dtensor(tensor):
        return [*facts, tensor.device_mesh, tensor.placements]
    return [*facts, tensor.stride()] if is_strided(tensor) else object()


def _starts(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The storage and the offset of each tensor inside it."""
    parts = [] if is_lazy(tensor) else filter(is_strided, inner_tensors(tensor))
    return [(part.untyped_storage()._cdata, int(part.storage_offset())) for part in parts]
