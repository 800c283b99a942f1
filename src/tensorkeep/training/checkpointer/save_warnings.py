"""What a save has to warn of. What its background thread finds waits for the caller's next call."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkeep.errors import listing
from tensorkeep.training.checkpointer.retention import Retention
from tensorkeep.training.stores.header import Header
from tensorkeep.training.stores.non_finite import NonFinite

_KEPT = "The last finite checkpoint is kept, on top of keep_last"


class SaveWarnings:
    def __init__(self, retention: Retention) -> None:
        self.pending: list[str] = []
        self._retention = retention
        self._doubts_metric = retention.keep_best > 0  # until metrics show how it is spelled
        self._masks: frozenset[str] = frozenset()  # tensors that were infinite from the start

    def about_call(self, header: Header, options: list[str]) -> Iterator[str]:
        if options:
            yield (
                f"Checkpointer.save has none of the options of tensorkeep.save, so it stored "
                f"{listing(options)} among the values. If that is intended, use another name"
            )
        if header.metrics and self._doubts_metric:
            self._doubts_metric = False
            if self._retention.metric not in header.metrics:
                yield (
                    f"the metrics {listing(header.metrics)} lack {self._retention.metric!r}, so "
                    "this checkpoint will not be kept as one of the best"
                )
        for name in self._retention.non_finite_metrics(header):
            value = str(header.metrics[name]).replace("nan", "NaN")
            yield f"the metric {name!r} is {value} at step {header.step}. {_KEPT}"

    def note_weights(self, found: NonFinite, usual: int | None) -> None:
        if usual is None or found.count <= usual:
            self._masks = found.infinite
        if paths := sorted(found.nan | (found.infinite - self._masks)):
            self.pending.append(f"{listing(paths, 3)} held NaN or infinity when saved. {_KEPT}")

    def take(self) -> list[str]:
        taken, self.pending = self.pending, []
        return taken
