"""One parameter's optimizer state: its dtype, its device and the memory that it goes into."""

from __future__ import annotations

import copy
from typing import Any, Literal

import torch
from torch import optim

from tensorkeep.errors import MismatchError
from tensorkeep.training.live.copy import Saved, copy_all
from tensorkeep.training.live.meta import is_strided
from tensorkeep.training.live.subclasses import duplicate, inner_tensors, is_custom, is_dtensor
from tensorkeep.training.optimizer.matching import LiveSlot, SavedSlot
from tensorkeep.training.optimizer.reuse import Reuse, layout, tensors_in
from tensorkeep.training.optimizer.unread import Unread
from tensorkeep.training.optimizer.wrappers import live_state
from tensorkeep.training.reports import DtypeChange

CastRule = Literal["auto", "keep", "parameter"]
SCALARS = frozenset({"step", "mu_product", "eta", "mu"})
# All that the classes of torch.optim keep for a parameter.
TORCH_KEYS = SCALARS | {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "acc_delta", "grad_avg"),
    *("sum", "ax", "prev", "step_size", "momentum_buffer", "row_var", "col_var", "variance"),
    *("d", "t", "al", "ro", "H_diag", "old_dirs", "old_stps", "prev_flat_grad"),
}


def is_torchs(optimizer: optim.Optimizer) -> bool:
    """A subclass is not: it may keep state of any shape and dtype."""
    return type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]


class Converter:
    """Gives saved state the form that live parameters need, and lists the casts."""

    def __init__(self, optimizer: optim.Optimizer, rule: CastRule, unread: Unread) -> None:
        self.casts: list[DtypeChange] = []
        self._optimizer = optimizer
        self._rule = rule
        self._unread = unread
        self._copies: list[tuple[torch.Tensor, Saved]] = []

    def check(self, live: LiveSlot, saved: SavedSlot, state: Any) -> None:
        """Raise now if a cast is going to need the caller's choice."""
        for key, tensor in tensors_in(state):
            self._dtype(live, saved, key, tensor)

    @torch.no_grad()
    def convert(self, live: LiveSlot, saved: SavedSlot, state: Any, reuse: Reuse | None) -> Any:
        """The parameter's new state, whose tensors get their values in `fill`."""
        free = reuse.free_tensors(live.parameter, state) if reuse else {}
        made: dict[int, Any] = {}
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
        live: LiveSlot,
        key: str,
        tensor: torch.Tensor,
        dtype: torch.dtype,
        free: torch.Tensor | None,
    ) -> torch.Tensor:
        device = self._device(live, key, tensor)
        if free is not None and free.device != device:
            free = None
        if is_dtensor(tensor) or (type(tensor) is torch.Tensor and is_strided(tensor)):
            model = _model_for(key, tensor, live.parameter)
            if free is None or not _can_hold(free, model, dtype):
                free = torch.empty_like(model, dtype=dtype, device=device)
            self._copies.append((free, self._unread.saved(tensor)))
            return free
        is_wrapper = is_custom(tensor) and not is_strided(tensor)
        if is_wrapper and free is not None and layout(free) == layout(tensor):
            self._copies += zip(inner_tensors(free), inner_tensors(tensor), strict=True)
            return free
        made = duplicate(tensor, device)
        return made if made.dtype == dtype else made.to(dtype)

    def _device(self, live: LiveSlot, key: str, tensor: torch.Tensor) -> torch.device:
        group = self._optimizer.param_groups[live.group]
        on_device = group.get("fused") or group.get("capturable")
        if key != "step" or on_device or isinstance(self._optimizer, optim.ASGD):
            return live.parameter.device
        was_on_cpu = tensor.is_cpu or self._unread.saved(tensor) is not tensor
        on_cpu = was_on_cpu or is_torchs(self._optimizer)
        return torch.device("cpu") if on_cpu else live.parameter.device

    def _dtype(
        self, live: LiveSlot, saved: SavedSlot, key: str, state: torch.Tensor
    ) -> torch.dtype:
        own, wanted = state.dtype, live.parameter.dtype
        if key == "step":  # which fused kernels take to be float32
            return torch.float32 if self._optimizer.param_groups[live.group].get("fused") else own
        if self._rule == "keep" or own == wanted or not _can_follow(key, state, live.parameter):
            return own
        if self._rule == "parameter":
            return wanted
        if (before := saved.facts.get("dtype")) is not None:
            return wanted if str(own) == f"torch.{before}" else own
        return self._unrecorded_dtype(live, key, own)

    def _unrecorded_dtype(self, live: LiveSlot, key: str, own: torch.dtype) -> torch.dtype:
        """A stock dict does not say whether the parameter's dtype has changed since."""
        wanted, stock = live.parameter.dtype, is_torchs(self._optimizer)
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


def _can_follow(key: str, state: torch.Tensor, parameter: torch.Tensor) -> bool:
    if (key in SCALARS and state.numel() == 1) or (not state.ndim and parameter.ndim):
        return False
    if not (is_strided(state) or state.is_sparse or is_dtensor(state)):
        return False  # a wrapper, such as those around 8-bit state
    pair = (state, parameter)
    is_wide_float = all(each.is_floating_point() and each.element_size() > 1 for each in pair)
    return is_wide_float or all(each.is_complex() for each in pair)


def _model_for(key: str, state: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Whose strides and shards it gets. Fused kernels walk its memory beside the parameter's."""
    if key == "step" or torch.nn.parameter.is_lazy(parameter) or state.shape != parameter.shape:
        return state
    if is_dtensor(parameter):
        return parameter.detach()
    return parameter.detach().as_subclass(torch.Tensor) if is_strided(parameter) else state


def _can_hold(free: torch.Tensor, model: torch.Tensor, dtype: torch.dtype) -> bool:
    if is_dtensor(model):
        return layout(free) == layout(model, dtype)
    return layout(free) == layout(torch.empty_like(model, dtype=dtype, device="meta"))
