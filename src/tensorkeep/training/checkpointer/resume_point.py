"""Which checkpoint a restore takes."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tensorkeep.errors import CorruptError, UsageError, printable
from tensorkeep.training.checkpointer.directory import RunDirectory, SavedCheckpoint
from tensorkeep.training.checkpointer.retention import Retention, abandoned, newest_first, ours
from tensorkeep.training.stores.base import Header

Wanted = int | Literal["best"] | None


class Choice(NamedTuple):
    path: str
    suffix: str
    header: Header
    skipped: dict[str, str]  # why, by path
    abandoned: set[int]  # the serials that a run from here leaves behind


def choose(directory: RunDirectory, retention: Retention, wanted: Wanted) -> Choice | None:
    entries = directory.entries()
    if not entries and not isinstance(wanted, int):
        return None
    headers = ours(entries)
    candidates = retention.best_first(headers) if wanted == "best" else newest_first(headers)
    if headers and not candidates:
        raise UsageError(
            f"no checkpoint in {directory.name} has a number for metric={retention.metric!r}, so "
            "none is the best"
        )
    unreadable = [entry for entry in entries if entry not in headers]
    if isinstance(wanted, int):
        candidates = [entry for entry in candidates if entry.step == wanted]
        unreadable = [entry for entry in unreadable if entry.step == wanted]
        if not candidates and not unreadable:
            steps = ", ".join(str(entry.step) for entry in entries[-20:]) or "none"
            raise UsageError(f"{directory.name} has no step {wanted}", f"It has {steps}")

    chosen = next((entry for entry in candidates if entry.is_sound(afresh=True)), None)
    if chosen is None:
        causes = _causes(candidates + unreadable).values()
        raise CorruptError("no checkpoint can be restored", f"{'. '.join(causes)}")
    header, left = headers[chosen], abandoned(headers)
    if wanted is None:
        unreadable = [entry for entry in unreadable if entry.step > chosen.step]
    else:
        later = (h for h in headers.values() if h.step > header.step or h.serial > header.serial)
        left.update(each.serial for each in later)
    skipped = _causes(candidates[: candidates.index(chosen)] + unreadable)
    return Choice(chosen.path, chosen.store.suffix, header, skipped, left - {header.serial})


def _causes(entries: list[SavedCheckpoint]) -> dict[str, str]:
    return {
        entry.path: entry.damage or printable(f"{entry.name}: no Checkpointer saved it there")
        for entry in sorted(entries, key=lambda entry: -entry.step)
    }
