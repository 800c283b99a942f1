"""Which checkpoint a restore takes, which step a save may take, and which checkpoints may go."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tensorkeep.errors import CorruptError, UsageError, printable
from tensorkeep.runs.header import Header, Ranking
from tensorkeep.training.checkpointer.directory import (
    History,
    Resumption,
    RunDirectory,
    SavedCheckpoint,
)

# Only so many of each kind that is kept are verified, so that keeping more costs a save nothing.
_MOST_VERIFIED = 5
Wanted = int | Literal["best"] | None


@dataclass(frozen=True)
class Retention:
    keep_last: int | None
    keep_best: int
    metric: str | None
    mode: str

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max"):
            raise UsageError(f"mode is 'min' or 'max', not {self.mode!r}")
        counts = (1 if self.keep_last is None else self.keep_last, self.keep_best)
        if not all(isinstance(count, int) and count >= 0 for count in counts) or not any(counts):
            raise UsageError(
                "keep_last and keep_best count checkpoints, and cannot both be 0",
                "To keep them all, pass keep_last=None",
            )
        if self.keep_best and self.metric is None:
            raise UsageError("keep_best needs metric=, the name of the metric to go by")

    @property
    def ranking(self) -> Ranking:
        return Ranking(self.metric or "", self.mode, self.keep_best)

    def best_first(self, history: History) -> list[SavedCheckpoint]:
        return self.ranking.best_first({e: history.headers[e] for e in history.oldest_first()})

    def non_finite_metrics(self, header: Header) -> list[str]:
        """Without a `metric` to go by, a NaN in any counts. An infinity may be "no best yet"."""
        floats = {name: value for name, value in header.metrics.items() if type(value) is float}
        if self.metric is None:
            return [name for name, value in floats.items() if math.isnan(value)]
        return [] if math.isfinite(floats.get(self.metric, 0)) else [self.metric]

    def divergence(self, header: Header) -> tuple[int, int]:
        """Higher is worse. It need never be zero: a model may have a mask that holds infinities."""
        return header.non_finite, len(self.non_finite_metrics(header))

    def finite_first(self, history: History) -> list[SavedCheckpoint]:
        """The live checkpoints, beginning with the newest of those that have diverged least."""
        return sorted(history.live, key=lambda entry: self.divergence(history.headers[entry]))

    def surplus(self, history: History, written: str) -> list[SavedCheckpoint]:
        """What may go now that the path `written` is durable."""
        if self.keep_last is None or len(history.headers) <= self.keep_last:
            return []
        best = self.best_first(history) if self.keep_best else []
        staying = {
            *_first_sound(self.keep_last, history.newest_first(), written),
            *_first_sound(self.keep_best, best, written),
            # Checkpoints from before a rollback do not count against those that followed it.
            *_first_sound(
                self.keep_best, (e for e in best if not history.is_abandoned(e)), written
            ),
        }
        # Even with keep_last=0, the newest stays as the only one, or beside an abandoned one.
        if not staying or any(map(history.is_abandoned, staying)):
            staying.update(_first_sound(1, history.newest_first(), written))
        finite = self.finite_first(history)
        if self.keep_last or finite[:1] != history.live[:1]:
            staying.update(_first_sound(1, finite, written))
        going = [entry for entry in history.headers if entry not in staying and not entry.damage]
        return sorted(going, key=lambda entry: not history.is_abandoned(entry))


def _first_sound(
    count: int, entries: Iterable[SavedCheckpoint], written: str
) -> list[SavedCheckpoint]:
    found: list[SavedCheckpoint] = []
    for entry in entries:
        if len(found) == count:
            break
        is_trusted = entry.path == written or len(found) >= _MOST_VERIFIED
        if not entry.damage if is_trusted else entry.is_sound():
            found.append(entry)
    return found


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


class NextSave(NamedTuple):
    header: Header
    usual_non_finite: int | None  # the fewest such tensors that the run has had, if it is known


class Housekeeping:
    def __init__(self, directory: RunDirectory, retention: Retention) -> None:
        self._directory = directory
        self._retention = retention
        self._undeleted: set[str] = set()  # the paths whose deletion has failed

    def prepare(
        self,
        path: str,
        step: int,
        metrics: dict[str, Any],
        objects: tuple[str, ...],
        resumption: Resumption | None,
    ) -> NextSave:
        """Raises if that step may not be saved."""
        self._directory.make()
        self._directory.forget(path)  # whatever is about to be replaced gets a fresh look
        history = History(self._directory, resumption)
        check_free(history, step, path)
        header = Header(
            step=step,
            metrics=metrics,
            id=secrets.token_hex(8),
            objects=objects,
            rollbacks=history.rollbacks,
            serial=max((header.serial for header in history.headers.values()), default=0) + 1,
            ranking=self._retention.ranking,
            abandoned=tuple(sorted(history.headers[entry].serial for entry in history.abandoned)),
        )
        earlier = (history.headers[entry] for entry in history.live)
        counts = (each.non_finite for each in earlier if each.rollbacks is not None)
        return NextSave(header, min(counts, default=None))

    def finish(self, path: str, header: Header) -> list[str]:
        """Record any rollback and prune, now that `path` is durable. Returns what to warn of."""
        self._directory.forget(path)
        self._undeleted.discard(path)
        self._directory.record(header.rollbacks or {})
        if self._retention.keep_last is None:
            return []
        history = History(self._directory)
        surplus = self._retention.surplus(history, path)
        # A sharded checkpoint that was deleted in part has no header left to call it ours.
        remains = [e for e in history.entries if e.path in self._undeleted and e.header is None]
        going = [entry for entry in (*remains, *surplus) if entry.is_unchanged()]
        return [failure for entry in going if (failure := self._delete(entry))]

    def _delete(self, entry: SavedCheckpoint) -> str | None:
        self._directory.forget(entry.path)
        try:
            entry.store.delete(entry.path)
        except OSError as error:  # on Windows, because some program has it open
            self._undeleted.add(entry.path)
            cause = f"{entry.name} could not be deleted ({error.strerror or type(error).__name__})"
            return printable(f"{cause}. The next save will try again")
        self._undeleted.discard(entry.path)
        return None
