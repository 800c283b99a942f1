"""The parameters of an optimizer, saved or live, and which of the one are which of the other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tensorkeep.errors import UsageError
from tensorkeep.training import OWN_KEY
from tensorkeep.training.live.name_alignment import NameAlignment

Models = Module | Mapping[str, Module] | None


@dataclass(eq=False)
class Slot:
    """One parameter's place in an optimizer."""

    group: int
    position: int  # among all groups
    names: list[str]  # several if it is tied, and none if nobody has said

    @property
    def label(self) -> str:
        return self.names[0] if self.names else f"#{self.position}"


@dataclass(eq=False)
class LiveSlot(Slot):
    parameter: torch.Tensor


@dataclass(eq=False)
class SavedSlot(Slot):
    key: Any  # of its state
    facts: dict[str, Any] = field(default_factory=dict)  # as `optimizer_state` records them


def live_slots(optimizer: Optimizer, model: Models) -> list[LiveSlot]:
    models = {"": model} if isinstance(model, Module) else model or {}
    names: dict[int, list[str]] = {}
    for prefix, module in models.items():
        for name, parameter in module.named_parameters(prefix, remove_duplicate=False):
            names.setdefault(id(parameter), []).append(name)
    slots: list[LiveSlot] = []
    for number, group in enumerate(optimizer.param_groups):
        for at, parameter in enumerate(group["params"]):
            known = [*names.get(id(parameter), ()), *group.get("param_names", ())[at : at + 1]]
            slots.append(LiveSlot(number, len(slots), known, parameter))
    if model is not None and not any(slot.names for slot in slots):
        raise UsageError("none of the optimizer's parameters is in this model")
    return slots


def saved_slots(saved: Mapping[str, Any]) -> list[SavedSlot]:
    slots: list[SavedSlot] = []
    for number, group in enumerate(saved["param_groups"]):
        for at, key in enumerate(group["params"]):
            names = list(group.get("param_names", ())[at : at + 1])
            if isinstance(key, str) and not key.isdigit():  # as torch.distributed.checkpoint has
                names.append(key)
            if key not in saved["state"] and str(key) in saved["state"]:  # it has been JSON
                key = str(key)
            slots.append(SavedSlot(number, len(slots), names, key))
    recorded = saved.get(OWN_KEY, {}).get("parameters", ())
    if len(recorded) == len(slots):  # or else the groups were edited since
        for slot, facts in zip(slots, recorded, strict=True):
            slot.facts = facts
            slot.names = [facts["name"], *slot.names] if facts["name"] else slot.names
    return slots


def saved_kind(saved: Mapping[str, Any]) -> str | None:
    """The name of the optimizer's class, if `optimizer_state` has recorded it."""
    kind: str | None = saved.get(OWN_KEY, {}).get("optimizer")
    return kind


def name_after_model(saved: list[SavedSlot], live: list[LiveSlot], model: Models) -> None:
    """One nameless group as long as `model.parameters()` is those, of which some are frozen now."""
    if not isinstance(model, Module) or any(slot.names or slot.group for slot in saved):
        return
    names = [name for name, _ in model.named_parameters()]
    if len(live) < len(saved) == len(names):
        for slot, name in zip(saved, names, strict=True):
            slot.names = [name]


def match(live: list[LiveSlot], saved: list[SavedSlot]) -> tuple[str, dict[LiveSlot, SavedSlot]]:
    """How they were matched, and the pairs."""
    if not (are_named(live) and are_named(saved)):
        places = dict(zip(_places(saved), saved, strict=True))
        found = zip(live, _places(live), strict=True)
        return "position", {slot: places[place] for slot, place in found if place in places}
    # Names from the model come last, to win over those that the optimizer was given.
    by_name = {name: slot for slot in live for name in slot.names}
    by_name |= {slot.label: slot for slot in live if slot.names}
    names = [name for slot in saved for name in slot.names]
    renames = NameAlignment(set(names), by_name).renames(names)
    pairs: dict[LiveSlot, SavedSlot] = {}
    for slot in saved:
        partners = (by_name.get(renames[name]) for name in slot.names)
        if partner := next(filter(None, partners), None):
            pairs.setdefault(partner, slot)
    # Such as a learned temperature, which is in the optimizer and not in the model.
    nameless = [slot for slot in live if not slot.names], [slot for slot in saved if not slot.names]
    if len(nameless[0]) == len(nameless[1]):
        pairs.update(zip(*nameless, strict=True))
    return "name", {slot: pairs[slot] for slot in live if slot in pairs}


def are_named(slots: list[LiveSlot] | list[SavedSlot]) -> bool:
    names = [slot.label for slot in slots if slot.names]
    return 0 < len(names) == len(set(names))


def _places(slots: list[LiveSlot] | list[SavedSlot]) -> list[tuple[int, int]]:
    starts: dict[int, int] = {}
    return [(s.group, s.position - starts.setdefault(s.group, s.position)) for s in slots]
