"""Which saved parameters and groups are which of a live optimizer's, and whether they fit."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from tensorkeep.core.tree.prefixes import ModelNames
from tensorkeep.errors import MismatchError, TensorkeepWarning, UsageError, listing
from tensorkeep.training import OWN_KEY
from tensorkeep.training.live import (
    SCALAR_KEYS,
    TORCH_KEYS,
    is_from_torch,
    live_state,
    tensors_in,
)

Models = Module | Mapping[str, Module] | None
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
# The keys that each class of torch.optim needs in a parameter's state.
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
ParamGroup = dict[str, Any]
_Shapes = dict[str, list[int]]  # by their paths in one parameter's state
# These choose how a step is computed, and not what it computes.
_IMPLEMENTATION_SETTINGS = frozenset({"fused", "foreach", "capturable", "differentiable"})
# Older versions of torch.optim did not save these, and its `__setstate__` fills them in.
_LATER_SETTINGS = _IMPLEMENTATION_SETTINGS | {
    *("amsgrad", "centered", "decoupled_weight_decay", "maximize", "momentum", "nesterov"),
}
_MEMBERS = ("params", "param_names")
_ABSENT = object()


@dataclass(eq=False)
class _GroupMember:
    """A parameter as a member of one of an optimizer's groups."""

    group: int
    position: int  # among all groups
    names: list[str]  # several if it is tied, and none if no name is known

    @property
    def label(self) -> str:
        return self.names[0] if self.names else f"#{self.position}"


@dataclass(eq=False)
class LiveMember(_GroupMember):
    parameter: torch.Tensor


@dataclass(eq=False)
class SavedMember(_GroupMember):
    key: Any  # of its state
    recorded: dict[str, Any] = field(default_factory=dict)  # as `optimizer_state` records them


def live_members(optimizer: Optimizer, model: Models) -> list[LiveMember]:
    models = {"": model} if isinstance(model, Module) else model or {}
    names: dict[int, list[str]] = {}
    for prefix, module in models.items():
        for name, parameter in module.named_parameters(prefix, remove_duplicate=False):
            names.setdefault(id(parameter), []).append(name)
    members: list[LiveMember] = []
    for number, group in enumerate(optimizer.param_groups):
        for at, parameter in enumerate(group["params"]):
            known = [*names.get(id(parameter), ()), *group.get("param_names", ())[at : at + 1]]
            members.append(LiveMember(number, len(members), known, parameter))
    if model is not None and not any(member.names for member in members):
        raise UsageError("none of the optimizer's parameters is in this model")
    return members


def _saved_members(saved: Mapping[str, Any]) -> list[SavedMember]:
    members: list[SavedMember] = []
    for number, group in enumerate(saved["param_groups"]):
        for at, key in enumerate(group["params"]):
            names = list(group.get("param_names", ())[at : at + 1])
            if isinstance(key, str) and not key.isdigit():  # as torch.distributed.checkpoint has
                names.append(key)
            if key not in saved["state"] and str(key) in saved["state"]:  # it has been JSON
                key = str(key)
            members.append(SavedMember(number, len(members), names, key))
    records = saved.get(OWN_KEY, {}).get("parameters", ())
    if len(records) == len(members):  # or else the groups were edited since
        for member, recorded in zip(members, records, strict=True):
            member.recorded = recorded
            member.names = [recorded["name"], *member.names] if recorded["name"] else member.names
    return members


def saved_kind(saved: Mapping[str, Any]) -> str | None:
    """The name of the optimizer's class, if `optimizer_state` has recorded it."""
    kind: str | None = saved.get(OWN_KEY, {}).get("optimizer")
    return kind


def _name_after_model(saved: list[SavedMember], live: list[LiveMember], model: Models) -> None:
    """Name a stock dict's only group after `model.parameters()`, if it has just as many."""
    if not isinstance(model, Module) or any(member.names or member.group for member in saved):
        return
    names = [name for name, _ in model.named_parameters()]
    if len(live) < len(saved) == len(names):
        for member, name in zip(saved, names, strict=True):
            member.names = [name]


def match(
    live: list[LiveMember], saved: list[SavedMember]
) -> tuple[str, dict[LiveMember, SavedMember]]:
    """How they were matched, and the pairs."""
    if not (are_named(live) and are_named(saved)):
        places = dict(zip(_places(saved), saved, strict=True))
        found = zip(live, _places(live), strict=True)
        return "position", {member: places[place] for member, place in found if place in places}
    # Names from the model come last, to win over those that the optimizer was given.
    by_name = {name: member for member in live for name in member.names}
    by_name |= {member.label: member for member in live if member.names}
    names = [name for member in saved for name in member.names]
    renames = ModelNames(by_name).align(set(names)).renames(names)
    pairs: dict[LiveMember, SavedMember] = {}
    for member in saved:
        partners = (by_name.get(renames[name]) for name in member.names)
        if partner := next(filter(None, partners), None):
            pairs.setdefault(partner, member)
    # Such as a learned temperature, which is in the optimizer and not in the model.
    nameless = (
        [member for member in live if not member.names],
        [member for member in saved if not member.names],
    )
    if len(nameless[0]) == len(nameless[1]):
        pairs.update(zip(*nameless, strict=True))
    return "name", {member: pairs[member] for member in live if member in pairs}


def are_named(members: list[LiveMember] | list[SavedMember]) -> bool:
    names = [member.label for member in members if member.names]
    return 0 < len(names) == len(set(names))


def _places(members: list[LiveMember] | list[SavedMember]) -> list[tuple[int, int]]:
    starts: dict[int, int] = {}
    return [(s.group, s.position - starts.setdefault(s.group, s.position)) for s in members]


class Matching:
    """`pairs` are the live and saved parameters that belong together and agree in shape."""

    def __init__(
        self, optimizer: Optimizer, saved: Mapping[str, Any], model: Models, *, strict: bool
    ) -> None:
        self._optimizer = optimizer
        self._strict = strict
        self.live, self.saved = live_members(optimizer, model), _saved_members(saved)
        if not strict:
            _name_after_model(self.saved, self.live, model)
        self.matched_by, matched = match(self.live, self.saved)
        self.states = {member: saved["state"].get(old.key) for member, old in matched.items()}
        self.misfits = {
            member: reason
            for member, old in matched.items()
            if (reason := _misfit(optimizer, member, old, self.states[member]))
        }
        self.pairs = {member: old for member, old in matched.items() if member not in self.misfits}
        partners, bound = set(matched.values()), {member.key for member in self.saved}
        self.moved = {new: old for new, old in self.pairs.items() if new.position != old.position}
        self.missing = [member.label for member in self.live if member not in matched]
        self.unexpected = [member.label for member in self.saved if member not in partners]
        self.unbound = [key for key in saved["state"] if key not in bound]  # of no parameter

    def check(self) -> None:
        self._check_kind()
        is_lbfgs = isinstance(self._optimizer, LBFGS)
        faults = self.faults()
        if is_lbfgs and self.moved:
            faults.append("the parameters are in another order, and LBFGS keeps them in one vector")
        can_restore_part = self.pairs and not is_lbfgs
        if faults and (self._strict or not can_restore_part):
            raise MismatchError(
                f"matched by {self.matched_by}, {'; '.join(faults)}",
                "Use strict=False to restore what fits" if can_restore_part else "",
                paths=[*self.missing, *self.unexpected, *(member.label for member in self.misfits)],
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

    def faults(self) -> list[str]:
        faults = [f"there is no saved state for {listing(self.missing)}"] if self.missing else []
        faults += [f"the optimizer has no {listing(self.unexpected)}"] if self.unexpected else []
        return faults + list(self.misfits.values())[:8]

    def _check_kind(self) -> None:
        kind = type(self._optimizer).__name__
        needed = _NEEDED_STATE.get(kind, ()) if is_from_torch(self._optimizer) else ()
        for member, state in self.states.items():
            if needed and state and (lacking := [key for key in needed if key not in state]):
                raise MismatchError(
                    f"this is not the state of {kind}: for {member.label!r} it has "
                    f"{listing(map(str, state))}, and lacks {listing(lacking)}"
                )


def _misfit(optimizer: Optimizer, live: LiveMember, saved: SavedMember, state: Any) -> str | None:
    """Why `state` cannot be this parameter's, if its shapes show that."""
    if is_lazy(live.parameter):
        return None
    shape, recorded = list(live.parameter.shape), saved.recorded.get("shape")
    if recorded is not None and list(recorded) != shape:
        return f"{live.label!r} has shape {shape}, but was saved with {list(recorded)}"
    shapes = _shapes(state)
    if isinstance(optimizer, LBFGS):  # its state is of all parameters, end to end
        parameters = optimizer.param_groups[0]["params"]
        shape = [sum(each.numel() * (1 + each.is_complex()) for each in parameters)]
    elif not is_from_torch(optimizer):
        shapes = _comparable(optimizer, live, shapes) if recorded is None else {}
    factors = {"row_var": [*shape[:-1], 1], "col_var": [*shape[:-2], 1, *shape[-1:]]}
    for key, found in shapes.items():
        if key.partition(".")[0] in TORCH_KEYS and found != factors.get(key, shape):
            return f"{live.label!r} needs state for shape {shape}, but {key} has {found}"
    return None


def _comparable(optimizer: Optimizer, live: LiveMember, shapes: _Shapes) -> _Shapes:
    """Those of another library's `shapes` that have to be the parameter's, under torch's keys.

    Low-rank, flattened and reduced state use those keys too. Only their optimizer can judge them.
    """
    shape = list(live.parameter.shape)
    if shape in shapes.values() or "rank" in optimizer.param_groups[live.group]:
        return {}
    present = _shapes(live_state(optimizer).get(live.parameter))
    return {
        key: found
        for key, found in shapes.items()
        if found != present.get(key) and len(found) == len(shape)
        if any(count not in (0, 1, whole) for count, whole in zip(found, shape, strict=True))
    }


def _shapes(state: Any) -> _Shapes:
    return {
        key: list(tensor.shape)
        for key, tensor in tensors_in(state)
        if tensor.ndim and not (key in SCALAR_KEYS and tensor.numel() == 1)
    }


def merge_groups(
    optimizer: Optimizer, saved: Mapping[str, Any], pairs: Mapping[LiveMember, SavedMember]
) -> tuple[list[ParamGroup], list[str]]:
    """The settings for each live group, and the names of those that stay though they differ.

    A group takes the settings of the saved group that its parameters came from. Where groups were
    split or joined, it takes those on which the old groups agree, and the new ones do too.
    """
    fixed = set(_IMPLEMENTATION_SETTINGS)
    if saved_kind(saved) != type(optimizer).__name__:
        fixed.add("decoupled_weight_decay")  # which is all that tells AdamW from Adam
    origins: dict[int, set[int]] = defaultdict(set)  # the saved groups of each live one
    successors: dict[int, set[int]] = defaultdict(set)  # the live groups of each saved one
    for live, old in pairs.items():
        origins[live.group].add(old.group)
        successors[old.group].add(live.group)

    @cache
    def successors_agree(key: str, old: int) -> bool:
        return _agree(key, [optimizer.param_groups[new] for new in successors[old]])

    defaults = _defaults(optimizer)
    merged, kept = [], []
    for number, group in enumerate(optimizer.param_groups):
        sources = [saved["param_groups"][old] for old in sorted(origins[number])] or [group]
        # A default that was not saved is left to __setstate__, which knows what it used to be.
        settings = {k: v for k, v in group.items() if k in fixed or k not in defaults}
        for key, value in sources[0].items():
            if key in _MEMBERS:
                continue
            is_shared = all(successors_agree(key, old) for old in origins[number])
            if key not in fixed and is_shared and _agree(key, sources):
                settings[key] = _on_device_of(group.get(key), value)
            elif key in group:
                settings[key] = group[key]
                if not _agree(key, [group, *sources]):
                    kept.append(f"{number}.{key}")
        merged.append({key: settings[key] for key in {**group, **settings} if key in settings})
    return merged, kept


def check_settings(optimizer: Optimizer, groups: list[ParamGroup]) -> None:
    """Refuse the settings of another class of optimizer."""
    for live, group in zip(optimizer.param_groups, groups, strict=True):
        needed = [key for key in live if key in _defaults(optimizer) and key not in _LATER_SETTINGS]
        if absent := [key for key in needed if key not in group]:
            kind = type(optimizer).__name__
            raise MismatchError(f"this is not the state of {kind}: it lacks {listing(absent)}")


def _defaults(optimizer: Optimizer) -> Mapping[str, Any]:
    return getattr(optimizer, "defaults", None) or {}


def _agree(key: str, groups: list[ParamGroup]) -> bool:
    values = [group.get(key, _ABSENT) for group in groups]
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return all(value is values[0] or value == values[0] for value in values)


def _on_device_of(live: Any, saved: Any) -> Any:
    """A learning rate may be a tensor, which has to stay on its device."""
    both = isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor)
    return saved.to(live.device) if both else saved
