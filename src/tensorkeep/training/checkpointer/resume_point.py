"""Which checkpoint a restore takes, and what a save may follow it with."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tensorkeep.errors import CorruptError, UsageError, printable
from tensorkeep.training.checkpointer.directory import RunDirectory, SavedCheckpoint
from tensorkeep.training.checkpointer.history import History, Resumption
from tensorkeep.training.checkpointer.retention import Retention
from tensorkeep.training.stores.header import Header

Wanted = int | Literal["best"] | None


class Choice(NamedTuple):
    path: str
    suffix: str
    header: Header
    resumption: Resumption
    skipped: dict[str, str]  # why, by path
    doubts: list[str]  # why it may not be the checkpoint that the caller hopes for


def choose(directory: RunDirectory, retention: Retention, wanted: Wanted) -> Choice | None:
    history = History(directory, afresh=True)
    if not history.entries and not isinstance(wanted, int):
        return None
    candidates = _candidates(history, retention, wanted, directory.name)
    unreadable = [entry for entry in history.entries if entry not in history.headers]
    if isinstance(wanted, int):
        unreadable = [entry for entry in unreadable if entry.step == wanted]
    chosen = next((entry for entry in candidates if entry.is_sound(afresh=True)), None)
    if chosen is None:
        causes = _causes(candidates + unreadable).values()
        raise CorruptError("no checkpoint can be restored", f"{'. '.join(causes)}")

    header = history.headers[chosen]
    if wanted is None:
        resumption, doubts = Resumption(header.id), _doubts(history, retention, chosen)
        unreadable = [e for e in unreadable if e.damage or e.step > chosen.step]
        # Without a record to say otherwise, even a lower step may have followed a rollback.
        is_recorded = header.rollbacks is not None and not directory.has_damaged_record
        if is_recorded and not history.is_abandoned(chosen):
            unreadable = [entry for entry in unreadable if entry.step > chosen.step]
    else:
        resumption, doubts = history.going_back_to(chosen), []
    skipped = _causes(candidates[: candidates.index(chosen)] + unreadable)
    return Choice(chosen.path, chosen.store.suffix, header, resumption, skipped, doubts)


def check_free(history: History, step: int, path: str) -> None:
    """Raise unless saving `step` at `path` goes on from the newest checkpoint, or the restored."""
    history.check_unambiguous()
    for entry in history.entries:
        if entry.path == path and entry.is_foreign:
            raise UsageError(f"{entry.name} was not saved there by a Checkpointer", "Move it away")
    for entry in history.live:
        if entry.step >= step and entry.is_sound():
            raise UsageError(
                f"step {step} cannot be saved, since {entry.name} is already there",
                "Resume with restore(), go back with restore(step=...), or use another folder",
            )


def _candidates(
    history: History, retention: Retention, wanted: Wanted, folder: str
) -> list[SavedCheckpoint]:
    if wanted is None:
        history.check_unambiguous()
        return history.newest_first()
    if wanted == "best":
        best = retention.best_first(history)
        if history.headers and not best:
            raise UsageError(
                f"no checkpoint in {folder} has a number for metric={retention.metric!r}, so none "
                "is the best"
            )
        return best
    if all(entry.step != wanted for entry in history.entries):
        steps = ", ".join(str(entry.step) for entry in history.entries[-20:]) or "none"
        raise UsageError(f"{folder} has no step {wanted}", f"It has {steps}")
    return [entry for entry in history.newest_first() if entry.step == wanted]


def _doubts(history: History, retention: Retention, chosen: SavedCheckpoint) -> list[str]:
    if history.is_abandoned(chosen):
        return [f"{chosen.name} was abandoned by a rollback, but no other checkpoint is sound"]
    finite = next(entry for entry in retention.finite_first(history) if not entry.damage)
    headers = history.headers
    if retention.divergence(headers[finite]) == retention.divergence(headers[chosen]):
        return []
    return [
        f"the weights or metrics in {chosen.name} are not finite. To go back to the last "
        f"checkpoint before that, use restore(step={finite.step})"
    ]


def _causes(entries: list[SavedCheckpoint]) -> dict[str, str]:
    return {
        entry.path: entry.damage or printable(f"{entry.name}: {_other_cause(entry)}")
        for entry in sorted(entries, key=lambda entry: -entry.step)
    }


def _other_cause(entry: SavedCheckpoint) -> str:
    return "no Checkpointer saved it there" if entry.is_foreign else "it has just been removed"
