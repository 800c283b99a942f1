"""`optimizer_state` and `restore_optimizer`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from tensorkeep.errors import MismatchError, UsageError, listing
from tensorkeep.formats.document import Document
from tensorkeep.training import OWN_KEY
from tensorkeep.training.live.copy import read
from tensorkeep.training.optimizer.fit import Fit
from tensorkeep.training.optimizer.matching import LiveSlot, Models, are_named, live_slots
from tensorkeep.training.optimizer.param_groups import check_groups, merge_groups
from tensorkeep.training.optimizer.state import CastRule, Converter
from tensorkeep.training.reports import OptimizerReport

_PRE_HOOKS, _POST_HOOKS = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))


def optimizer_state(optimizer: Optimizer, model: Models = None) -> dict[str, Any]:
    """`optimizer.state_dict()`, with each parameter's name, shape and dtype. Stock loads it too.

    `model` gives the names: a module, or a dict of modules if the optimizer trains several.
    """
    if not isinstance(optimizer, Optimizer):
        raise UsageError("optimizer_state takes an optimizer, and then its model")
    parameters = [
        {
            "name": slot.label if slot.names else None,
            "shape": list(slot.parameter.shape),
            "dtype": str(slot.parameter.dtype).removeprefix("torch."),
        }
        for slot in live_slots(optimizer, model)
    ]
    record = {"optimizer": type(optimizer).__name__, "parameters": parameters}
    return {**optimizer.state_dict(), OWN_KEY: record}


def restore_optimizer(
    optimizer: Optimizer,
    state: Mapping[str, Any],
    model: Models = None,
    *,
    strict: bool = True,
    cast: CastRule = "auto",
) -> OptimizerReport:
    """Copy `state` into `optimizer`, or raise `MismatchError` and change nothing.

    Args:
        state: From `optimizer_state`, or from the optimizer's own `state_dict()`.
        model: Gives the parameters' names. Where either side has none, they match by position.
        strict: With False, restore the parameters that fit and report the rest.
        cast: "auto" casts floating state only where its parameter's dtype has changed. "keep"
            never casts it, and "parameter" always gives it the parameter's dtype.
    """
    loading = OptimizerLoading(optimizer, model, strict=strict, cast=cast)
    loading.check(state)
    return loading.apply()


class OptimizerLoading:
    """One restore in two steps, so that a caller can check several objects before changing any."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models = None,
        *,
        strict: bool = True,
        cast: CastRule = "auto",
        allow: Any = (),
    ) -> None:
        if cast not in ("auto", "keep", "parameter"):
            raise UsageError(f"cast is 'auto', 'keep' or 'parameter', not {cast!r}")
        self._optimizer = optimizer
        self._model = model
        self._strict = strict
        self._allow = allow
        self._converter = Converter(optimizer, cast)
        self.ignored_names = False  # whether it was saved with names, yet matched by position

    def check(self, state: Any, document: Document | None = None) -> None:
        """Raise `MismatchError` unless it fits. `state` is live, or part of `document`'s tree."""
        if document:
            state = read(state, document, self._allow, weights_only=True)
        self._saved = _after_pre_hooks(self._optimizer, state)
        self._fit = Fit(self._optimizer, self._saved, self._model, strict=self._strict)
        self._fit.check()
        self.ignored_names = self._fit.matched_by == "position" and are_named(self._fit.saved)
        for live, old in self._fit.pairs.items():
            self._converter.check(live, old, self._saved["state"].get(old.key))
        self._groups, self._kept = merge_groups(self._optimizer, self._saved, self._fit.pairs)
        check_groups(_innermost(self._optimizer), self._groups, self._saved)

    def apply(self) -> OptimizerReport:
        """Call it after the model is loaded, since the state goes where the parameters are."""
        fit, saved = self._fit, self._saved
        groups = [{**group, "params": []} for group in self._groups]
        for slot in fit.live:
            groups[slot.group]["params"].append(slot.position)
        rest = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
        ready = {**copy.deepcopy(rest), "state": self._merged_state(), "param_groups": groups}
        lacking = _load(self._optimizer, ready, fit.live)
        return OptimizerReport(
            matched_by=fit.matched_by,
            restored=tuple(slot.label for slot in fit.pairs),
            missing=tuple(fit.missing),
            unexpected=tuple(fit.unexpected),
            mismatched=tuple(slot.label for slot in fit.misfits),
            casts=tuple(self._converter.casts),
            kept=(*self._kept, *lacking),
        )

    def _merged_state(self) -> dict[Any, Any]:
        """By live position. What belongs to no parameter comes along as it is."""
        saved, pairs = self._saved["state"], self._fit.pairs
        merged = {key: copy.deepcopy(saved[key]) for key in self._fit.unbound}
        for slot in self._fit.live:
            if slot not in pairs and slot.parameter in self._optimizer.state:
                merged[slot.position] = self._optimizer.state[slot.parameter]
            elif slot in pairs and pairs[slot].key in saved:
                state = saved[pairs[slot].key]
                merged[slot.position] = self._converter.convert(slot, pairs[slot], state)
        return merged


def is_optimizer_state(state: object) -> bool:
    return (
        isinstance(state, Mapping)
        and isinstance(state.get("state"), Mapping)
        and isinstance(groups := state.get("param_groups"), list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
    )


def _after_pre_hooks(optimizer: Optimizer, state: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(optimizer, Optimizer) or not isinstance(state, Mapping):
        raise UsageError("restore_optimizer takes an optimizer, and then the dict of its state")
    saved = dict(state)
    for hook in getattr(_innermost(optimizer), _PRE_HOOKS, {}).values():
        if (changed := hook(optimizer, saved)) is not None:
            saved = changed
    if not is_optimizer_state(saved):
        raise MismatchError(
            f"an optimizer's state has 'state' and 'param_groups', and this has "
            f"{listing(map(str, saved)) or 'nothing'}"
        )
    return saved


def _load(optimizer: Optimizer, ready: dict[str, Any], live: list[LiveSlot]) -> list[str]:
    """Go through the optimizer's own `load_state_dict`. Returns the settings that it lacked."""
    fields = vars(_innermost(optimizer))
    before = dict(fields)
    parameters = {slot.position: slot.parameter for slot in live}
    lacking: list[str] = []

    def key_by_parameter(_: Optimizer, given: dict[str, Any]) -> None:
        # torch casts the state under an index, and takes any other as it is.
        given["state"] = {parameters.get(key, key): value for key, value in given["state"].items()}

    def complete_groups(_: Optimizer) -> None:
        for number, group in enumerate(optimizer.param_groups):
            was = before["param_groups"][number]
            absent = [key for key in was if key not in group]
            group.update((key, was[key]) for key in absent)
            lacking.extend(f"{number}.{key}" for key in absent)

    fields[_PRE_HOOKS] = {"ours": key_by_parameter}
    fields[_POST_HOOKS] = {"ours": complete_groups, **before.get(_POST_HOOKS, {})}
    try:
        optimizer.load_state_dict(ready)
    except BaseException:
        fields.update(before)  # it replaces its state and groups, so the old ones are intact
        raise
    finally:
        fields.update({hooks: before.get(hooks, {}) for hooks in (_PRE_HOOKS, _POST_HOOKS)})
    return lacking


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Lightning and Accelerate wrap an optimizer in another that only passes calls on."""
    while "param_groups" not in vars(optimizer) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
