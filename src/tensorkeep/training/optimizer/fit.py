"""Whether saved state fits an optimizer, and which parameters it fits."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import optim

from tensorkeep.errors import MismatchError, TensorkeepWarning, listing
from tensorkeep.training.optimizer.matching import (
    LiveSlot,
    Models,
    SavedSlot,
    live_slots,
    match,
    name_after_model,
    saved_slots,
)
from tensorkeep.training.optimizer.state import SCALARS, is_torchs, tensors_in

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
# What each of torch's needs in a parameter's state, where its settings alone would not show that
# the state is another optimizer's.
_NEEDED_STATE = {
    **dict.fromkeys(("Adam", "AdamW", "RAdam", "SparseAdam"), _MOMENTS),
    "Adadelta": ("square_avg", "acc_delta"),
    "Adafactor": ("step",),
    "Adamax": ("step", "exp_avg", "exp_inf"),
    "Adagrad": ("step", "sum"),
    "ASGD": ("step", "eta", "mu", "ax"),
    "Muon": ("momentum_buffer",),
    "NAdam": (*_MOMENTS, "mu_product"),
    "RMSprop": ("step", "square_avg"),
    "Rprop": ("step", "prev", "step_size"),
    "SGD": ("momentum_buffer",),
}


class Fit:
    """`pairs` are the live and saved parameters that belong together and agree in shape."""

    def __init__(
        self, optimizer: optim.Optimizer, saved: Mapping[str, Any], model: Models, *, strict: bool
    ) -> None:
        self._optimizer = optimizer
        self._strict = strict
        self.live, self.saved = live_slots(optimizer, model), saved_slots(saved)
        if not strict:
            name_after_model(self.saved, self.live, model)
        self.matched_by, matched = match(self.live, self.saved)
        self._states = {slot: saved["state"].get(old.key) for slot, old in matched.items()}
        self.misfits = {
            slot: reason
            for slot, old in matched.items()
            if (reason := _misfit(optimizer, slot, old, self._states[slot]))
        }
        self.pairs = {slot: old for slot, old in matched.items() if slot not in self.misfits}
        partners, bound = set(matched.values()), {slot.key for slot in self.saved}
        self.missing = [slot.label for slot in self.live if slot not in matched]
        self.unexpected = [slot.label for slot in self.saved if slot not in partners]
        self.unbound = [key for key in saved["state"] if key not in bound]  # of no parameter

    def check(self) -> None:
        self._check_kind()
        is_whole = isinstance(self._optimizer, optim.LBFGS)
        faults = self._faults()
        if is_whole and any(slot.position != old.position for slot, old in self.pairs.items()):
            faults.append("the parameters are in another order, and LBFGS keeps them in one vector")
        can_restore_part = self.pairs and not is_whole
        if faults and (self._strict or not can_restore_part):
            raise MismatchError(
                f"matched by {self.matched_by}, {'; '.join(faults)}",
                "Use strict=False to restore what fits" if can_restore_part else "",
                paths=[*self.missing, *self.unexpected, *(slot.label for slot in self.misfits)],
            )
        if strays := [str(key) for key in self.unbound if isinstance(key, int)]:
            raise MismatchError(f"it has state under {listing(strays)}, which no saved group lists")
        if self.matched_by == "position" and (self.missing or self.unexpected):
            warnings.warn(
                f"{len(self.saved):,} saved parameters were matched to {len(self.live):,} by "
                "position, which is right only if they differ at the end. Save with "
                "optimizer_state to match by name",
                TensorkeepWarning,
                stacklevel=4,
            )

    def _faults(self) -> list[str]:
        faults = [f"there is no saved state for {listing(self.missing)}"] if self.missing else []
        faults += [f"the optimizer has no {listing(self.unexpected)}"] if self.unexpected else []
        return faults + list(self.misfits.values())[:8]

    def _check_kind(self) -> None:
        kind = type(self._optimizer).__name__
        needed = _NEEDED_STATE.get(kind, ()) if is_torchs(self._optimizer) else ()
        for slot, state in self._states.items():
            if state and (lacking := [key for key in needed if key not in state]):
                raise MismatchError(
                    f"this is not the state of {kind}: for {slot.label!r} it has "
                    f"{listing(map(str, state))}, and lacks {listing(lacking)}"
                )


def _misfit(optimizer: optim.Optimizer, live: LiveSlot, saved: SavedSlot, state: Any) -> str | None:
    """Why the state cannot be this parameter's, if there is a reason."""
    shape, recorded = list(live.parameter.shape), saved.facts.get("shape")
    if recorded is not None and list(recorded) != shape:
        return f"{live.label!r} has shape {shape}, but was saved with {list(recorded)}"
    shapes = {
        key: list(tensor.shape)
        for key, tensor in tensors_in(state)
        if tensor.ndim and not (key in SCALARS and tensor.numel() == 1)
    }
    if isinstance(optimizer, optim.LBFGS):  # whose state is of all parameters, laid end to end
        parameters = optimizer.param_groups[0]["params"]
        shape = [sum(each.numel() * (1 + each.is_complex()) for each in parameters)]
    if is_torchs(optimizer):
        factors = {"row_var": [*shape[:-1], 1], "col_var": [*shape[:-2], 1, *shape[-1:]]}
        wrong = [key for key, found in shapes.items() if found != factors.get(key, shape)]
    elif recorded is None:
        # Beside state of the right shape, a vector may be anything, such as a table of scales.
        least = 2 if shape in shapes.values() else 1
        checked = {key: found for key, found in shapes.items() if len(found) >= least}
        rank = optimizer.param_groups[live.group].get("rank")
        own = {key: list(t.shape) for key, t in tensors_in(optimizer.state.get(live.parameter))}
        wrong = [
            key
            for key, found in checked.items()
            if found != own.get(key)
            and not (_is_factor(key, found, shape) or _is_projection(found, shape, rank))
        ]
    else:
        wrong = []
    if not wrong:
        return None
    return f"{live.label!r} needs state for shape {shape}, but {wrong[0]} has {shapes[wrong[0]]}"


def _is_factor(key: str, found: list[int], shape: list[int]) -> bool:
    """Whether it could be the state of `shape` reduced, flattened, or as a square per axis."""
    if "row" in key.split("_"):
        return found in (shape[:-1], [*shape[:-1], 1])
    if "col" in key.split("_"):
        return found in (shape[:-2] + shape[-1:], [*shape[:-2], 1, *shape[-1:]])
    axes = iter(shape)
    return (
        all(count == 1 or count in axes for count in found)  # in the same order
        or found == [torch.Size(shape).numel()]
        or (len(found) == 2 and found[0] == found[1] and found[0] in shape)
    )


def _is_projection(found: list[int], shape: list[int], rank: object) -> bool:
    """Only the group's `rank` tells low-rank state from that of a layer that has been resized."""
    if not isinstance(rank, int) or len(shape) != 2:
        return False
    rank = min(rank, *shape)
    return any(found in ([rank, count], [count, rank]) for count in shape)
