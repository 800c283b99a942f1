"""`optimizer_state` and `restore_optimizer`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from torch import optim
from torch.optim import Optimizer

from tensorkeep.errors import MismatchError, TensorkeepWarning, UsageError, listing
from tensorkeep.training import OWN_KEY
from tensorkeep.training.optimizer.matching import (
    LiveSlot,
    Models,
    SavedSlot,
    live_slots,
    match,
    name_after_model,
    saved_slots,
)
from tensorkeep.training.optimizer.param_groups import merge_groups
from tensorkeep.training.optimizer.state import CastRule, Converter, is_torchs, misfit
from tensorkeep.training.reports import OptimizerReport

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
    if cast not in ("auto", "keep", "parameter"):
        raise UsageError(f"cast is 'auto', 'keep' or 'parameter', not {cast!r}")
    saved = _after_pre_hooks(optimizer, state)
    live, old = live_slots(optimizer, model), saved_slots(saved)
    if not strict:
        name_after_model(old, live, model)
    matched_by, pairs = match(live, old)
    states = {slot: saved["state"].get(pairs[slot].key) for slot in pairs}
    _check_kind(optimizer, states)

    misfits = {s: why for s in pairs if (why := misfit(optimizer, s, pairs[s], states[s]))}
    missing = [slot.label for slot in live if slot not in pairs]
    partners = set(pairs.values())
    unexpected = [slot.label for slot in old if slot not in partners]
    fitting = {slot: pairs[slot] for slot in pairs if slot not in misfits}
    faults = [f"there is no saved state for {listing(missing)}"] if missing else []
    faults += [f"the optimizer has no {listing(unexpected)}"] if unexpected else []
    faults += list(misfits.values())[:8]
    is_whole = isinstance(optimizer, optim.LBFGS)
    if is_whole and any(slot.position != pairs[slot].position for slot in pairs):
        faults.append("the parameters are in another order, and LBFGS keeps them in one vector")
    if faults and (strict or is_whole or not fitting):
        advice = ". Use strict=False to restore what fits" if fitting and not is_whole else ""
        raise MismatchError(f"matched by {matched_by}, {'; '.join(faults)}{advice}")
    if matched_by == "position" and (missing or unexpected):
        warnings.warn(
            f"{len(old):,} saved parameters were matched to {len(live):,} by position, which is "
            "right only if they differ at the end. Save with optimizer_state to match by name",
            TensorkeepWarning,
            stacklevel=2,
        )

    converter = Converter(optimizer, cast)
    merged = _merge_state(optimizer, live, old, saved["state"], fitting, converter)
    groups, kept = merge_groups(optimizer, saved, fitting)
    for group in groups:
        group["params"] = []
    for slot in live:
        groups[slot.group]["params"].append(slot.position)
    rest = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    kept += _load(optimizer, {**copy.deepcopy(rest), "state": merged, "param_groups": groups}, live)
    return OptimizerReport(
        matched_by=matched_by,
        restored=tuple(slot.label for slot in fitting),
        missing=tuple(missing),
        unexpected=tuple(unexpected),
        mismatched=tuple(slot.label for slot in misfits),
        casts=tuple(converter.casts),
        kept=tuple(kept),
    )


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


def _check_kind(optimizer: Optimizer, states: Mapping[LiveSlot, Any]) -> None:
    kind = type(optimizer).__name__
    needed = _NEEDED_STATE.get(kind, ()) if is_torchs(optimizer) else ()
    for slot, state in states.items():
        if state and (lacking := [key for key in needed if key not in state]):
            raise MismatchError(
                f"this is not the state of {kind}: for {slot.label!r} it has "
                f"{listing(map(str, state))}, and lacks {listing(lacking)}"
            )


def _merge_state(
    optimizer: Optimizer,
    live: list[LiveSlot],
    old: list[SavedSlot],
    saved: Mapping[Any, Any],
    pairs: Mapping[LiveSlot, SavedSlot],
    converter: Converter,
) -> dict[Any, Any]:
    """By live position. What belongs to no parameter comes along as it is."""
    bound = {slot.key for slot in old}
    merged = {key: copy.deepcopy(value) for key, value in saved.items() if key not in bound}
    if strays := [str(key) for key in merged if isinstance(key, int)]:
        raise MismatchError(f"it has state under {listing(strays)}, which no saved group lists")
    for slot in live:
        if slot not in pairs and slot.parameter in optimizer.state:
            merged[slot.position] = optimizer.state[slot.parameter]
        elif slot in pairs and pairs[slot].key in saved:
            merged[slot.position] = converter.convert(slot, pairs[slot], saved[pairs[slot].key])
    return merged


def _load(optimizer: Optimizer, ready: dict[str, Any], live: list[LiveSlot]) -> list[str]:
    """Go through the optimizer's own `load_state_dict`. Returns the settings that it lacked."""
    fields = vars(_innermost(optimizer))
    before = dict(fields)
    parameters = {slot.position: slot.parameter for slot in live}
    saved_kind = ready.get(OWN_KEY, {}).get("optimizer")
    lacking: list[str] = []

    def key_by_parameter(_: Optimizer, given: dict[str, Any]) -> None:
        # torch casts the state under an index, and takes any other as it is.
        given["state"] = {parameters.get(key, key): value for key, value in given["state"].items()}

    def complete_groups(_: Optimizer) -> None:
        kind = type(optimizer).__name__
        for number, group in enumerate(optimizer.param_groups):
            was = before["param_groups"][number]
            absent = [key for key in was if key not in group]
            vital = [key for key in absent if key != "maximize"]
            if vital and (is_torchs(optimizer) or saved_kind not in (None, kind)):
                raise MismatchError(f"this is not the state of {kind}: it lacks {listing(vital)}")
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
