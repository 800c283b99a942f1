"""One parameter's optimizer state: its dtype, device and layout."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import optim

from tensorkeep.errors import MismatchError
from tensorkeep.training.live.copy import sharded_like
from tensorkeep.training.live.meta import is_strided
from tensorkeep.training.optimizer.matching import LiveSlot, SavedSlot
from tensorkeep.training.reports import DtypeChange

CastRule = Literal["auto", "keep", "parameter"]
SCALARS = frozenset({"step", "mu_product", "eta", "mu"})


def is_torchs(optimizer: optim.Optimizer) -> bool:
    """A subclass is not: it may keep state of any shape and dtype."""
    return type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]


class Converter:
    """Copies saved state for live parameters, and lists the casts."""

    def __init__(self, optimizer: optim.Optimizer, rule: CastRule) -> None:
        self.casts: list[DtypeChange] = []
        self._optimizer = optimizer
        self._rule = rule

    def check(self, live: LiveSlot, saved: SavedSlot, state: Any) -> None:
        """Raise now if a cast is going to need the caller's choice."""
        for key, tensor in tensors_in(state):
            if key != "step":
                self._dtype(live, saved, key, tensor)

    @torch.no_grad()
    def convert(self, live: LiveSlot, saved: SavedSlot, state: Any) -> Any:
        copies: dict[int, Any] = {}
        for key, tensor in tensors_in(state):
            if key == "step":
                made = self._step(live, tensor)
            else:
                made = _placed(tensor, live.parameter, self._dtype(live, saved, key, tensor))
            if made.dtype != tensor.dtype:
                self.casts.append(DtypeChange.of(f"{live.label}.{key}", tensor.dtype, made.dtype))
            copies[id(tensor)] = made
        # With the tensors in its memo, this keeps every container and other value just as it is.
        return copy.deepcopy(state, copies)

    def _step(self, live: LiveSlot, step: torch.Tensor) -> torch.Tensor:
        group = self._optimizer.param_groups[live.group]
        if group.get("fused") or group.get("capturable") or isinstance(self._optimizer, optim.ASGD):
            dtype = torch.float32 if group.get("fused") else step.dtype  # its kernels assume that
            return step.detach().to(live.parameter.device, dtype, copy=True)
        on_cpu = step.is_cpu or is_torchs(self._optimizer)
        return step.detach().to("cpu" if on_cpu else live.parameter.device, copy=True)

    def _dtype(
        self, live: LiveSlot, saved: SavedSlot, key: str, state: torch.Tensor
    ) -> torch.dtype:
        own, wanted = state.dtype, live.parameter.dtype
        if self._rule == "keep" or own == wanted or not _can_follow(key, state, live.parameter):
            return own
        if self._rule == "parameter":
            return wanted
        if (before := saved.facts.get("dtype")) is not None:
            return wanted if str(own) == f"torch.{before}" else own
        if is_torchs(self._optimizer) or torch.promote_types(own, wanted) == wanted:
            return wanted
        raise MismatchError(
            f"{key} of {live.label!r} is {own} and the parameter is {wanted}",
            f"The saved state does not say whether {type(self._optimizer).__name__} means it to "
            "be more precise. Pass cast='keep' to leave it so, or cast='parameter' to round it",
        )


def _can_follow(key: str, state: torch.Tensor, parameter: torch.Tensor) -> bool:
    if (key in SCALARS and state.numel() == 1) or (not state.ndim and parameter.ndim):
        return False
    if not (is_strided(state) or state.is_sparse or hasattr(state, "device_mesh")):
        return False  # a wrapper, such as those around 8-bit state
    pair = (state, parameter)
    is_wide_float = all(each.is_floating_point() and each.element_size() > 1 for each in pair)
    return is_wide_float or all(each.is_complex() for each in pair)


def _placed(state: torch.Tensor, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_dense = is_strided(state) or hasattr(state, "device_mesh")
    if is_dense and state.shape == parameter.shape and parameter.layout is torch.strided:
        # Fused kernels walk the memory of both side by side, whatever the strides say.
        return torch.empty_like(parameter.detach(), dtype=dtype).copy_(
            sharded_like(parameter, state)
        )
    return state.detach().to(parameter.device, dtype, copy=True)


def tensors_in(state: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(state, torch.Tensor):
        yield path, state
    elif isinstance(state, Mapping | list | tuple | deque):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from tensors_in(value, f"{path}.{key}" if path else str(key))
