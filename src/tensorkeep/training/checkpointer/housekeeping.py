"""What rank 0 does in the folder before and after each save."""

from __future__ import annotations

import secrets
from typing import Any, NamedTuple

from tensorkeep.errors import printable
from tensorkeep.training.checkpointer.directory import RunDirectory, SavedCheckpoint
from tensorkeep.training.checkpointer.history import History, Resumption
from tensorkeep.training.checkpointer.resume_point import check_free
from tensorkeep.training.checkpointer.retention import Retention
from tensorkeep.training.stores.header import Header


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
