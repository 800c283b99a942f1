"""State in a layout that only its optimizer knows, as wrappers such as Lookahead save it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from tensorkeep.errors import MismatchError
from tensorkeep.training import OWN_KEY
from tensorkeep.training.optimizer.fit import Fit
from tensorkeep.training.optimizer.hand_over import load_as_it_is
from tensorkeep.training.optimizer.matching import Models, live_slots
from tensorkeep.training.reports import OptimizerReport


class OwnLayout:
    """The optimizer goes by position, so recorded parameters have to be where they were."""

    def __init__(self, optimizer: Optimizer, state: Any, model: Models) -> None:
        self._optimizer = optimizer
        self._labels = [slot.label for slot in live_slots(optimizer, model)]
        self._state = state
        if isinstance(state, Mapping) and OWN_KEY in state:
            self._state = {key: value for key, value in state.items() if key != OWN_KEY}
            self._check(state[OWN_KEY], model)

    def apply(self) -> OptimizerReport:
        load_as_it_is(self._optimizer, self._state)
        return OptimizerReport("position", tuple(self._labels), (), (), (), (), ())

    def _check(self, record: Mapping[str, Any], model: Models) -> None:
        count, kind = len(record["parameters"]), type(self._optimizer).__name__
        advice = f"{kind} has a layout of its own, which can only be restored whole and in order"
        if count != len(self._labels):
            cause = f"it has state for {count:,} parameters, and {kind} has {len(self._labels):,}"
            raise MismatchError(cause, advice)
        positions = iter(range(count))
        groups = [
            {"params": [next(positions) for _ in group["params"]]}
            for group in self._optimizer.param_groups
        ]
        outline = {"state": {}, "param_groups": groups, OWN_KEY: record}
        fit = Fit(self._optimizer, outline, model, strict=True)
        faults = fit.faults() or [
            f"{live.label!r} was saved at position {old.position}, and is now at {live.position}"
            for live, old in fit.pairs.items()
            if live.position != old.position
        ]
        if faults:
            raise MismatchError("; ".join(faults[:8]), advice)
