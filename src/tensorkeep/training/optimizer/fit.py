"""Whether saved state fits an optimizer, and which parameters it fits."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import optim

from tensorkeep.errors import MismatchError, TensorkeepWarning, listing
from tensorkeep.training.optimizer.matching import (
    Models,
    live_slots,
    match,
    name_after_model,
    saved_kind,
    saved_slots,
)
from tensorkeep.training.optimizer.shapes import ShapeCheck
from tensorkeep.training.optimizer.state import is_torchs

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
    "NAdam": (*_MOMENTS, "mu_product"),
    "RMSprop": ("step", "square_avg"),
    "Rprop": ("step", "prev", "step_size"),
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
        self.states = {slot: saved["state"].get(old.key) for slot, old in matched.items()}
        self._is_same_kind = saved_kind(saved) == type(optimizer).__name__
        self._shapes = ShapeCheck(optimizer)
        self.misfits = {
            slot: reason
            for slot, old in matched.items()
            if (reason := self._shapes.misfit(slot, old, self.states[slot]))
        }
        self.pairs = {slot: old for slot, old in matched.items() if slot not in self.misfits}
        partners, bound = set(matched.values()), {slot.key for slot in self.saved}
        self.missing = [slot.label for slot in self.live if slot not in matched]
        self.unexpected = [slot.label for slot in self.saved if slot not in partners]
        self.unbound = [key for key in saved["state"] if key not in bound]  # of no parameter

    def check(self) -> None:
        if not self._is_same_kind:
            self._check_kind()
        is_whole = isinstance(self._optimizer, optim.LBFGS)
        faults = self.faults()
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
        for doubt in self._doubts():
            warnings.warn(doubt, TensorkeepWarning, stacklevel=4)

    def _doubts(self) -> Iterator[str]:
        if self.matched_by == "position" and (self.missing or self.unexpected):
            yield (
                f"{len(self.saved):,} saved parameters were matched to {len(self.live):,} by "
                "position, which is right only if they differ at the end. Save with "
                "optimizer_state to match by name"
            )
        if self._shapes.doubts:
            yield (
                f"the shape of {listing(self._shapes.doubts, 3)} does not follow from its "
                "parameter's, so it is not checked. Save with optimizer_state to record shapes"
            )

    def faults(self) -> list[str]:
        faults = [f"there is no saved state for {listing(self.missing)}"] if self.missing else []
        faults += [f"the optimizer has no {listing(self.unexpected)}"] if self.unexpected else []
        return faults + list(self.misfits.values())[:8]

    def _check_kind(self) -> None:
        kind = type(self._optimizer).__name__
        needed = _NEEDED_STATE.get(kind, ()) if is_torchs(self._optimizer) else ()
        for slot, state in self.states.items():
            if needed and state and (lacking := [key for key in needed if key not in state]):
                raise MismatchError(
                    f"this is not the state of {kind}: for {slot.label!r} it has "
                    f"{listing(map(str, state))}, and lacks {listing(lacking)}"
                )
