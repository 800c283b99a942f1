"""Which checkpoints are the newest, which are the best, and which may go."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from tensorkeep.errors import UsageError
from tensorkeep.training.checkpointer.directory import SavedCheckpoint
from tensorkeep.training.stores.base import Header

Ours = dict[SavedCheckpoint, Header]


def ours(entries: Iterable[SavedCheckpoint]) -> Ours:
    """Those that have a header, in the order in which they were saved."""
    found = [(entry, entry.header) for entry in entries if entry.header]
    return dict(sorted(found, key=lambda pair: (pair[1].serial, pair[1].step)))


def abandoned(headers: Ours) -> set[int]:
    """The serials that the last save had turned away from."""
    return set(next(reversed(headers.values())).abandoned) if headers else set()


def newest_first(headers: Ours) -> list[SavedCheckpoint]:
    """With an abandoned future after all else."""
    left = abandoned(headers)
    return sorted(headers, key=lambda e: (headers[e].serial in left, -headers[e].serial))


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

    def best_first(self, headers: Ours) -> list[SavedCheckpoint]:
        """Those that have a number for the metric. Of equals, the earlier is the better."""
        sign, scores = 1 if self.mode == "min" else -1, {}
        for entry, header in headers.items():
            value = header.metrics.get(self.metric or "")
            if isinstance(value, int | float) and not math.isnan(value):
                scores[entry] = sign * value
        return sorted(scores, key=scores.__getitem__)

    def surplus(self, headers: Ours, written: str) -> list[SavedCheckpoint]:
        """What may go now that the path `written` is durable. What stays has been verified."""
        if self.keep_last is None or len(headers) <= self.keep_last:
            return []

        def first(count: int, entries: Iterable[SavedCheckpoint]) -> Iterable[SavedCheckpoint]:
            return islice((e for e in entries if e.path == written or e.is_sound()), count)

        best, left = self.best_first(headers), abandoned(headers)
        staying = {
            *first(self.keep_last, newest_first(headers)),
            *first(self.keep_best, best),
            # Checkpoints from before a rollback do not count against those that followed it.
            *first(self.keep_best, (entry for entry in best if headers[entry].serial not in left)),
        }
        # Even with keep_last=0, the newest stays as the only one, or as the record of a step back.
        if not staying or any(headers[entry].serial in left for entry in staying):
            staying.update(first(1, newest_first(headers)))
        return [entry for entry in headers if entry not in staying and not entry.damage]
