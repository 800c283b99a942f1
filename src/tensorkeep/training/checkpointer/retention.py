"""Which checkpoints are the best, and which may go."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tensorkeep.errors import UsageError
from tensorkeep.training.checkpointer.directory import SavedCheckpoint
from tensorkeep.training.checkpointer.history import History
from tensorkeep.training.stores.header import Header

# Only so many of each kind that is kept are verified, so that keeping more costs a save nothing.
_MOST_VERIFIED = 5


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

    def best_first(self, history: History) -> list[SavedCheckpoint]:
        """Those that have a number for the metric. Of equals, the earlier is the better."""
        sign, scores = 1 if self.mode == "min" else -1, {}
        for entry in history.oldest_first():
            value = history.headers[entry].metrics.get(self.metric or "")
            if isinstance(value, int | float) and not math.isnan(value):
                scores[entry] = sign * value
        return sorted(scores, key=scores.__getitem__)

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
