"""The checkpoints in a folder, what is known of each, and their order.

The files are the only record. They go by step, apart from those that a rollback has abandoned.
"""

from __future__ import annotations

import json
import os
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from tensorkeep.errors import TensorkeepError, UsageError, listing, printable
from tensorkeep.files import places, system, urls
from tensorkeep.files.places import Path
from tensorkeep.formats.opening import open_source, writable
from tensorkeep.interop import paths
from tensorkeep.runs.header import (
    RECORD_NAME,
    STEP_NAME,
    Header,
    Rollbacks,
    all_rollbacks,
    read_record,
)
from tensorkeep.training.checkpointer.store import CheckpointStore

_MOST_LISTINGS = 100


class SavedCheckpoint:
    """Something with the name of a checkpoint."""

    def __init__(self, path: str, step: int, store: CheckpointStore, *, is_local: bool) -> None:
        self.path, self.step, self.store = path, step, store
        self.header: Header | None = None  # None if it is unreadable, or not ours
        self.damage: str | None = None
        self._is_local = is_local
        self._stamp: list[tuple[int, ...]] | None = None  # changes when its content does
        self._is_verified = False
        self.refresh()

    @property
    def name(self) -> str:
        return places.name_of(self.path)

    @property
    def id(self) -> str | None:
        return self.header.id if self.header else None

    @property
    def is_foreign(self) -> bool:
        return self.header is None and self.damage is None

    def refresh(self) -> None:
        """Read its header again, unless it is known not to have changed."""
        if self._is_local and os.path.islink(self.path) and not os.path.exists(self.path):
            cause = f"{self.path}: it links to {os.readlink(self.path)}, which is not there"
            self.header, self.damage, self._stamp = None, printable(cause), None
            return
        stamp = _stamp(self.path) if self._is_local else None
        if stamp and stamp == self._stamp:
            return
        before, (self.header, damage) = self.id, self._read_header()
        # A remote object has no stamp, but is only ever replaced whole, and so with its header.
        self._is_verified &= stamp is None and self.id == before
        self._stamp, self.damage = stamp, damage

    def is_unchanged(self) -> bool:
        """Whether it is still there, and still the same checkpoint."""
        before = self.id
        try:
            self.refresh()
        except FileNotFoundError:
            return False
        return self.id == before

    def is_sound(self, *, afresh: bool = False) -> bool:
        """Whether it is ours and verifies. It is read again only once it has changed."""
        if not self.is_unchanged() or self.header is None or (self.damage and not afresh):
            return False
        if afresh or not self._is_verified:
            is_settled = _is_settled(self._stamp or [])
            try:
                self.store.verify(self.path)
                self.damage, self._is_verified = None, is_settled
            except (TensorkeepError, FileNotFoundError) as error:
                self.damage = str(error)
        return self.damage is None

    def _read_header(self) -> tuple[Header | None, str | None]:
        if self._is_local and os.path.isdir(self.path) == bool(self.store.suffix):
            return None, None
        try:
            header, damage = self.store.header(self.path), None
        except UsageError:
            raise
        except TensorkeepError as error:
            header, damage = self.store.salvaged_header(self.path), str(error)
        was_renamed = header is not None and header.step != self.step
        return None if was_renamed else header, damage


class RunDirectory:
    """Beside the checkpoints it has a small record of each rollback, which outlives them."""

    def __init__(
        self,
        directory: Path,
        store_for: Callable[[str], CheckpointStore],
    ) -> None:
        path = places.path_of(directory)
        if path is None:
            raise UsageError(f"a Checkpointer takes a folder's path or URL, not {directory!r:.80}")
        self._is_remote = places.is_remote(path)
        if urls.is_web(path):  # where only the slash tells a folder from a file
            path = urls.join(path, "")
        self.directory = path if self._is_remote else os.path.abspath(path)
        self.name = places.name_of(self.directory)
        self._store_for = store_for  # by suffix
        self._known: dict[str, SavedCheckpoint] = {}
        self._records: dict[str, Rollbacks | None] = {}  # None for one that is damaged

    def path_for(self, step: int, suffix: str) -> str:
        return places.child(self.directory, f"step-{step:08d}{suffix}")

    def make(self) -> None:
        if self._is_remote:
            places.make_folder(writable(self.directory))
        elif paths.leads_into_archive(self.directory):
            raise UsageError(
                f"{self.name} is a file or inside of one, so it can only be restored from",
                "Save with another Checkpointer, in a folder",
            )
        else:
            system.make_durable_folders(self.directory)

    def entries(self, *, afresh: bool = False) -> list[SavedCheckpoint]:
        """By step. Unless `afresh`, this costs one listing, and only new names are looked at."""
        for _ in range(_MOST_LISTINGS):
            # Where one has gone since the listing, a newer one may have come.
            with suppress(FileNotFoundError):
                return self._scan(afresh)
        return self._scan(afresh)

    def has_changed(self) -> bool:
        """Whether a checkpoint has come, gone or been replaced since the last look."""
        before = {entry.path: entry.id for entry in self._known.values()}
        return before != {entry.path: entry.id for entry in self.entries(afresh=True)}

    def forget(self, path: str) -> None:
        """Note that the checkpoint at `path` has been replaced."""
        self._known.pop(places.base_name(path), None)

    @property
    def records(self) -> list[Rollbacks]:
        """As of the last call of `entries`."""
        return [record for record in self._records.values() if record]

    @property
    def has_damaged_record(self) -> bool:
        return None in self._records.values()

    def record(self, rollbacks: Rollbacks) -> None:
        """Write down what no record says yet. The name is new, so copying folders loses none."""
        news = dict(rollbacks)
        for record in self.records:
            news = {name: count for name, count in news.items() if count > record.get(name, 0)}
        if news:
            path = places.child(self.directory, f"rollback-{secrets.token_hex(8)}.json")
            with places.open_sink(path, durable=True) as sink:
                sink.write(memoryview(json.dumps(news).encode()))

    def _scan(self, afresh: bool) -> list[SavedCheckpoint]:
        names, is_local = self._listing()
        known, records = {}, {}
        for name in names:
            if entry := self._known.get(name):
                known[name] = entry
                if afresh:
                    entry.refresh()
            elif found := STEP_NAME.fullmatch(name):
                path, store = places.child(self.directory, name), self._store_for(found[2] or "")
                known[name] = SavedCheckpoint(path, int(found[1]), store, is_local=is_local)
            elif RECORD_NAME.fullmatch(name):
                records[name] = self._records.get(name) or read_record(
                    open_source(places.child(self.directory, name))
                )
        self._known, self._records = known, records
        return sorted(known.values(), key=lambda entry: (entry.step, entry.path))

    def _listing(self) -> tuple[list[str], bool]:
        """The names in it, and whether it is a folder of the local file system."""
        if self._is_remote or paths.leads_into_archive(self.directory):
            if (folder := paths.open_folder(self.directory)) is not None:
                with folder:
                    return folder.names(), False
            if self._is_remote:
                return [], False
            raise UsageError(f"{self.name} is not a folder, or an archive of one")
        try:  # a folder that cannot be read must not pass for an empty one
            return os.listdir(self.directory), True
        except FileNotFoundError:
            return [], True


def _stamp(path: str) -> list[tuple[int, ...]]:
    inside = sorted(os.listdir(path)) if os.path.isdir(path) else []
    stats = [os.stat(path)]
    for name in inside:
        with suppress(FileNotFoundError):  # a temporary file, or a link to nowhere
            stats.append(os.stat(os.path.join(path, name)))
    return [(stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino, stat.st_size) for stat in stats]


def _is_settled(stamp: list[tuple[int, ...]]) -> bool:
    """Whether the file system's clock has ticked since, so that another change would show."""
    modified = max((times[0] for times in stamp), default=0)
    tick = 2.0 if modified % 10**9 == 0 else 0.02  # some keep only whole seconds
    return time.time() - modified / 1e9 > tick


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
        headers = self.headers.values()
        self.rollbacks = all_rollbacks(headers, directory.records)
        old = [header for header in headers if header.rollbacks is None]
        noted = all_rollbacks([h for h in headers if h.rollbacks], directory.records)
        by_serial = self.rollbacks.keys() - noted.keys()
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
