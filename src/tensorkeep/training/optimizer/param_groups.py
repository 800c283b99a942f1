"""The settings of an optimizer's parameter groups: which are restored, and which stay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from tensorkeep.errors import MismatchError, listing
from tensorkeep.training.optimizer.matching import LiveSlot, SavedSlot, saved_kind

Group = dict[str, Any]
SWITCHES = frozenset({"fused", "foreach", "capturable", "differentiable"})  # how, and not what
_MEMBERS = ("params", "param_names")
_ABSENT = object()


def merge_groups(
    optimizer: Optimizer, saved: Mapping[str, Any], pairs: Mapping[LiveSlot, SavedSlot]
) -> tuple[list[Group], list[str]]:
    """The settings for each live group, and the names of those that stay though they differ.

    A group takes the settings of the saved group that its parameters came from. Where groups were
    split or joined, it takes those on which the old groups agree, and the new ones do too.
    """
    fixed = set(SWITCHES)
    if saved_kind(saved) != type(optimizer).__name__:
        fixed.add("decoupled_weight_decay")  # which is all that tells AdamW from Adam
    links = {(live.group, old.group) for live, old in pairs.items()}
    defaults = _defaults(optimizer)
    merged, kept = [], []
    for number, group in enumerate(optimizer.param_groups):
        origins = {old for new, old in links if new == number}
        sources = [saved["param_groups"][old] for old in sorted(origins)] or [group]
        siblings = [optimizer.param_groups[new] for new, old in links if old in origins]
        # A default that was not saved is left to __setstate__, which knows what it used to be.
        settings = {k: v for k, v in group.items() if k in fixed or k not in defaults}
        for key, value in sources[0].items():
            if key in _MEMBERS:
                continue
            if key not in fixed and _agree(key, sources) and _agree(key, siblings):
                settings[key] = _beside(group.get(key), value)
            elif key in group:
                settings[key] = group[key]
                if not _agree(key, [group, *sources]):
                    kept.append(f"{number}.{key}")
        merged.append({key: settings[key] for key in {**group, **settings} if key in settings})
    return merged, kept


def check_settings(optimizer: Optimizer, groups: list[Group]) -> None:
    """Refuse another optimizer's settings. `__setstate__` has added what older versions lacked."""
    for live, group in zip(optimizer.param_groups, groups, strict=True):
        needed = [key for key in live if key in _defaults(optimizer) and key != "maximize"]
        if absent := [key for key in needed if key not in group]:
            kind = type(optimizer).__name__
            raise MismatchError(f"this is not the state of {kind}: it lacks {listing(absent)}")


def _defaults(optimizer: Optimizer) -> Mapping[str, Any]:
    return getattr(optimizer, "defaults", None) or {}


def _agree(key: str, groups: list[Group]) -> bool:
    values = [group.get(key, _ABSENT) for group in groups]
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return all(value is values[0] or value == values[0] for value in values)


def _beside(live: Any, saved: Any) -> Any:
    """A learning rate may be a tensor, which has to stay on its device."""
    both = isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor)
    return saved.to(live.device) if both else saved
