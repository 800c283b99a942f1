"""`optimizer_state` and `restore_optimizer`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.errors import MismatchError, TensorkeepWarning, UsageError, listing
from tensorkeep.formats.document import Document
from tensorkeep.training import OWN_KEY
from tensorkeep.training.live.subclasses import allowed_for
from tensorkeep.training.optimizer.fit import Fit
from tensorkeep.training.optimizer.hand_over import load_prepared, refusal, try_out
from tensorkeep.training.optimizer.matching import Models, are_named, live_slots, saved_kind
from tensorkeep.training.optimizer.own_layout import OwnLayout
from tensorkeep.training.optimizer.param_groups import Group, check_settings, merge_groups
from tensorkeep.training.optimizer.reuse import Reuse, tensors_in
from tensorkeep.training.optimizer.state import CastRule, Converter, is_torchs
from tensorkeep.training.optimizer.unread import Unread
from tensorkeep.training.optimizer.wrappers import (
    POST_HOOKS,
    PRE_HOOKS,
    has_own_load,
    innermost,
    is_optimizer,
    live_state,
)
from tensorkeep.training.reports import OptimizerReport


def optimizer_state(optimizer: Optimizer, model: Models = None) -> dict[str, Any]:
    """`optimizer.state_dict()`, with each parameter's name, shape and dtype. Stock loads it too.

    `model` gives the names: a module, or a dict of modules if the optimizer trains several.
    """
    if not is_optimizer(optimizer):
        raise UsageError("optimizer_state takes an optimizer, and then its model")
    parameters = [
        {
            "name": slot.label if slot.names else None,
            "shape": None if is_lazy(slot.parameter) else list(slot.parameter.shape),
            "dtype": str(slot.parameter.dtype).removeprefix("torch."),
        }
        for slot in live_slots(optimizer, model)
    ]
    record = {"optimizer": type(innermost(optimizer)).__name__, "parameters": parameters}
    state = optimizer.state_dict()
    # One that chains several may return a list, which has no place for the record.
    return {**state, OWN_KEY: record} if isinstance(state, Mapping) else state


def restore_optimizer(
    optimizer: Optimizer,
    state: Mapping[str, Any],
    model: Models = None,
    *,
    strict: bool = True,
    cast: CastRule = "auto",
) -> OptimizerReport:
    """Copy `state` into `optimizer`, or raise `MismatchError` and change nothing.

    State tensors that the optimizer already has are overwritten, as a model's parameters are.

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
        if not is_optimizer(optimizer):
            raise UsageError("restore_optimizer takes an optimizer, and then the dict of its state")
        if cast not in ("auto", "keep", "parameter"):
            raise UsageError(f"cast is 'auto', 'keep' or 'parameter', not {cast!r}")
        self._optimizer, self._inner = optimizer, innermost(optimizer)
        self._model = model
        self._strict = strict
        self._allow = allowed_for((each for _, each in tensors_in(live_state(optimizer))), allow)
        self._unread = Unread()
        self._converter = Converter(self._inner, cast, self._unread)
        self._own_layout: OwnLayout | None = None
        self.ignored_names = False  # whether it was saved with names, yet matched by position
        # Whether its own code may still refuse in `apply`. Then its tensors are not overwritten.
        self.can_refuse_late = has_own_load(optimizer) or bool(vars(self._inner).get(POST_HOOKS))

    def check(self, state: Any, document: Document | None = None) -> None:
        """Raise `MismatchError` unless it fits. `state` is live, or part of `document`'s tree."""
        lazily = not vars(self._inner).get(PRE_HOOKS)  # or else they may look at the values
        state = self._unread.read_rest(state, document, self._allow, lazily=lazily)
        if self._is_in_own_layout(state):
            self._own_layout = OwnLayout(self._optimizer, state, self._model)
            return
        self._saved = self._after_pre_hooks(state)
        self._fit = fit = Fit(self._inner, self._saved, self._model, strict=self._strict)
        fit.check()
        self.ignored_names = fit.matched_by == "position" and are_named(fit.saved)
        for live, old in fit.pairs.items():
            self._converter.check(live, old, fit.states[live])
        self._groups, self._kept = merge_groups(self._inner, self._saved, fit.pairs)
        self._try_out(self._groups)
        self._warn_of_extras()

    def apply(self) -> OptimizerReport:
        """Call it after the model is loaded, since the state goes where the parameters are."""
        if self._own_layout:
            return self._own_layout.apply()
        fit = self._fit
        groups = [{**group, "params": []} for group in self._groups]
        for slot in fit.live:
            groups[slot.group]["params"].append(slot.position)
        rest = {k: v for k, v in self._saved.items() if k not in ("state", "param_groups")}
        ready = {**copy.deepcopy(rest), "state": self._merged_state(), "param_groups": groups}
        self._converter.fill()
        lacking = load_prepared(self._optimizer, ready)
        return OptimizerReport(
            matched_by=fit.matched_by,
            restored=tuple(slot.label for slot in fit.pairs),
            missing=tuple(fit.missing),
            unexpected=tuple(fit.unexpected),
            mismatched=tuple(slot.label for slot in fit.misfits),
            casts=tuple(self._converter.casts),
            kept=(*self._kept, *lacking),
        )

    def _is_in_own_layout(self, state: Any) -> bool:
        if is_optimizer_state(state) or not has_own_load(self._optimizer):
            return False
        # Pre-hooks that turn another layout into torch's come first, unless it is a wrapper's.
        has_hooks = vars(self._inner).get(PRE_HOOKS)
        return not (has_hooks and is_optimizer_state(self._optimizer.state_dict()))

    def _after_pre_hooks(self, state: Any) -> dict[str, Any]:
        if not isinstance(state, Mapping):
            raise UsageError("restore_optimizer takes an optimizer, and then the dict of its state")
        saved = dict(state)
        for hook in vars(self._inner).get(PRE_HOOKS, {}).values():
            if (changed := hook(self._optimizer, saved)) is not None:
                saved = changed
        if not is_optimizer_state(saved):
            raise MismatchError(
                f"an optimizer's state has 'state' and 'param_groups', and this has "
                f"{listing(map(str, saved)) or 'nothing'}"
            )
        return saved

    def _try_out(self, groups: list[Group]) -> None:
        """Find out now what would fail after tensors have been overwritten."""
        inner, fit = self._inner, self._fit
        may_be_anothers = saved_kind(self._saved) not in (None, type(inner).__name__)
        if has_own_load(self._optimizer) and not (is_torchs(inner) or may_be_anothers):
            return
        states = {s.parameter: fit.states[s] for s in fit.pairs if fit.states[s] is not None}
        states |= {key: self._saved["state"][key] for key in fit.unbound}
        tried, error = try_out(inner, states, groups)
        if isinstance(error, KeyError) and not has_own_load(self._optimizer):
            raise refusal(inner, error) from error
        if error:  # perhaps only because the tensors are not read yet
            self.can_refuse_late = True
        elif is_torchs(inner) or may_be_anothers:
            check_settings(inner, tried)

    def _warn_of_extras(self) -> None:
        extras = [str(key) for key in self._saved if key not in ("state", "param_groups", OWN_KEY)]
        moved = any(live.position != old.position for live, old in self._fit.pairs.items())
        if extras and moved and has_own_load(self._optimizer):
            warnings.warn(
                f"the parameters are in another order than when they were saved, and "
                f"{listing(extras)} went to {type(self._optimizer).__name__} in the old order",
                TensorkeepWarning,
                stacklevel=4,
            )

    def _merged_state(self) -> dict[Any, Any]:
        """By live position. What belongs to no parameter comes along as it is."""
        saved, live, fit = self._saved["state"], live_state(self._optimizer), self._fit
        parameters = [slot.parameter for slot in fit.live]
        reuse = None if self.can_refuse_late else Reuse(live, saved, parameters)
        merged = {key: copy.deepcopy(saved[key]) for key in fit.unbound}
        for slot in fit.live:
            if (old := fit.pairs.get(slot)) and old.key in saved:
                merged[slot.position] = self._converter.convert(slot, old, saved[old.key], reuse)
            elif not old and slot.parameter in live:
                merged[slot.position] = live[slot.parameter]
        return merged
