"""Which checkpoint a restore takes, which step a save may take, and which checkpoints may go."""

from __future__ import annotations

import math
import secrets
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tensorkeep.errors import CorruptError, UsageError, printable
from tensorkeep.files.folders import Folder
from tensorkeep.runs.header import Header, Ranking
from tensorkeep.runs.names import StepName
from tensorkeep.runs.retention import Policy, plan
from tensorkeep.runs.step import Step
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

    def surplus(self, history: History, written: str) -> list[SavedCheckpoint]:
        """What may go now that the path `written` is durable, beginning with the abandoned."""
        if self.keep_last is None or len(history.headers) <= self.keep_last:
            return []
        unsound = {entry for entry in history.headers if entry.damage}
        while True:  # until all that the plan will count on has been verified
            steps = self._as_steps(history, unsound)
            ranked = [entry for entry in self.best_first(history) if entry in steps]
            best, best_live = self.ranking.kept(ranked, history.is_abandoned)
            newest = [*reversed(steps)][: self.keep_last or 1]
            finite = [entry for entry in reversed(steps) if steps[entry].status == "sound"]
            kinds = (newest, best, best_live, finite[:1])
            needed = {entry for kind in kinds for entry in kind[:_MOST_VERIFIED]}
            if not (failed := {e for e in needed if e.path != written and not e.is_sound()}):
                break
            unsound |= failed
        protected = {steps[entry] for entry in (*best, *best_live)}
        spared = plan([*steps.values()], Policy(self.keep_last), protected, read=False).reasons
        staying = {entry for entry, step in steps.items() if step in spared}
        # A plan always spares the newest. With keep_last=0, a best one may take its place.
        is_replaced = not self.keep_last and best and not any(map(history.is_abandoned, best))
        if is_replaced and staying.intersection(finite).difference(newest):
            staying -= {*newest} - {*best}
        return [entry for entry in steps if entry not in staying]

    def _as_steps(
        self, history: History, unsound: set[SavedCheckpoint]
    ) -> dict[SavedCheckpoint, Step]:
        """One series in the history's order, from headers alone, so that no file is looked at."""
        entries = [entry for entry in reversed(history.newest_first()) if entry not in unsound]
        finite = self.least_diverged(history, entries)
        steps, series = {}, list[Step]()
        for position, entry in enumerate(entries):
            name = StepName("step-#", (position,), is_labelled=True, role=None)
            steps[entry] = step = Step(entry.path, "", Folder(""), [], False, name, series=series)
            step.status = "sound" if entry in finite else "non-finite"
            series.append(step)
        return steps

    def least_diverged(
        self, history: History, entries: list[SavedCheckpoint]
    ) -> set[SavedCheckpoint]:
        """Of those that are not abandoned."""
        live = {
            e: self.divergence(history.headers[e]) for e in entries if not history.is_abandoned(e)
        }
        least = min(live.values(), default=None)
        return {entry for entry in live if live[entry] == least}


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
    finite = retention.least_diverged(history, [e for e in history.live if not e.damage])
    if chosen in finite:
        return []
    return [
        f"the weights or metrics in {chosen.name} are not finite. To go back to the last "
        f"checkpoint before that, use restore(step={max(entry.step for entry in finite)})"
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
