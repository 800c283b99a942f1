"""The order of a run's checkpoints: by step, apart from those that a rollback has abandoned."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tensorkeep.errors import UsageError, listing
from tensorkeep.training.checkpointer.directory import RunDirectory, SavedCheckpoint
from tensorkeep.training.stores.header import Header, Rollbacks


class Resumption(NamedTuple):
    """What a restore means for the history, once a save has followed it. It holds ids."""

    resumed: str
    abandoned: frozenset[str] = frozenset()


class History:
    """A folder as it is now, or as it will be after the `resumption`."""

    def __init__(
        self, directory: RunDirectory, resumption: Resumption | None = None, *, afresh: bool = False
    ) -> None:
        self.entries = directory.entries(afresh=afresh)
        self.headers = {entry: entry.header for entry in self.entries if entry.header}
        noted = (header.rollbacks for header in self.headers.values() if header.rollbacks)
        self.rollbacks = _merged([*directory.records, *noted])
        old = [header for header in self.headers.values() if header.rollbacks is None]
        by_serial = _abandoned_by_serial(old) - self.rollbacks.keys()
        self.rollbacks |= dict.fromkeys(by_serial, 1)
        # A serial that occurs twice shows that two folders were merged, and may mean either one's.
        is_merged = len({header.serial for header in old}) < len(old)
        self._in_doubt = by_serial if is_merged and not resumption else set()
        if resumption:
            self._mark([resumption.resumed], abandoned=False)
            self._mark(resumption.abandoned, abandoned=True)

        by_step = sorted(self.headers, key=lambda entry: (entry.step, self.headers[entry].serial))
        self.live = [entry for entry in reversed(by_step) if not self.is_abandoned(entry)]
        self.abandoned = [entry for entry in reversed(by_step) if self.is_abandoned(entry)]
        self.abandoned.sort(key=lambda entry: -self.headers[entry].serial)

    def is_abandoned(self, entry: SavedCheckpoint) -> bool:
        return self.rollbacks.get(self.headers[entry].id, 0) % 2 == 1

    def newest_first(self) -> list[SavedCheckpoint]:
        """With the abandoned ones after all others."""
        return self.live + self.abandoned

    def oldest_first(self) -> list[SavedCheckpoint]:
        """With each abandoned one before the first checkpoint that was saved in its place."""
        waiting, ordered = self.abandoned[::-1], []
        for entry in reversed(self.live):
            replaced = [each for each in waiting if self._came_after(entry, each)]
            waiting = [each for each in waiting if each not in replaced]
            ordered += [*replaced, entry]
        return waiting + ordered

    def going_back_to(self, chosen: SavedCheckpoint) -> Resumption:
        later = (
            header.id
            for entry, header in self.headers.items()
            if entry is not chosen
            and (entry.step >= chosen.step or self._came_after(entry, chosen))
        )
        own = self.headers[chosen].id
        return Resumption(own, frozenset(later) - {own})

    def check_unambiguous(self) -> None:
        """Raise if the checkpoint with the highest step may or may not have been abandoned."""
        newest = self.live[0].step if self.live else -1
        unsure = [e for e in self.abandoned if e.id in self._in_doubt and e.step > newest]
        if unsure:
            raise UsageError(
                "checkpoints that tensorkeep 0.1.0 saved in different folders are mixed here, so "
                f"it cannot be told whether a rollback abandoned {listing(e.name for e in unsure)}",
                "Say where to go on, with restore(step=...)",
            )

    def _came_after(self, entry: SavedCheckpoint, other: SavedCheckpoint) -> bool:
        """Whether `entry` was saved while `other` was abandoned."""
        header, theirs = self.headers[entry], self.headers[other]
        if header.rollbacks is not None:
            return header.rollbacks.get(theirs.id, 0) % 2 == 1
        return theirs.rollbacks is None and theirs.serial in header.abandoned

    def _mark(self, ids: Iterable[str], *, abandoned: bool) -> None:
        for name in ids:
            if (count := self.rollbacks.get(name, 0)) % 2 != abandoned:
                self.rollbacks[name] = count + 1


def _merged(records: list[Rollbacks]) -> Rollbacks:
    merged: Rollbacks = {}
    for record in records:
        if not record.items() <= merged.items():  # as a rule, it repeats the one before
            merged |= {name: max(count, merged.get(name, 0)) for name, count in record.items()}
    return merged


def _abandoned_by_serial(headers: list[Header]) -> set[str]:
    """The ids that version 0.1.0 has abandoned. An abandoned checkpoint has no say any more."""
    serials: set[int] = set()
    for header in sorted(headers, key=lambda header: -header.serial):
        if header.serial not in serials:
            serials.update(header.abandoned)
    return {header.id for header in headers if header.serial in serials}
