"""The folder that an archive is extracted into, and out of which no name may lead."""

from __future__ import annotations

import errno
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensorkeep.archiving.copies import Copy
from tensorkeep.archiving.plain_file import open_plain
from tensorkeep.archiving.tka.file_map import FileMap
from tensorkeep.archiving.tka.listing import Item
from tensorkeep.errors import UnsafeError, UsageError, listing
from tensorkeep.files import places, system
from tensorkeep.files.places import Path, Place, StorageOptions
from tensorkeep.files.sinks import FileSink, Sink

# Where Windows sees a folder, a drive, a stream or a device in a name, or drops its end.
_NOT_ON_WINDOWS = re.compile(r"[\\:]|[. ](/|$)|(^|/)(con|prn|aux|nul|com\d|lpt\d)([./]|$)", re.I)
_BATCH = 256 << 10


def target_folder(folder: Path, storage_options: StorageOptions) -> TargetFolder:
    if (path := places.path_of(folder)) is None:
        raise UsageError(f"files are extracted into a folder's path or URL, not {folder!r:.80}")
    return (TargetFolder if places.is_remote(path) else _LocalFolder)(path, storage_options)


class TargetFolder:
    """At a URL, where there are no modes, times or symlinks."""

    def __init__(self, path: str, storage_options: StorageOptions) -> None:
        self.name = places.name_of(path)
        self._path, self._options = path, storage_options
        self._force = False

    def prepare(self, items: list[Item], *, force: bool, archive: Place) -> None:
        """Raise before anything is written if any item cannot go where it belongs."""
        self._force = force
        for item in items:
            self._check(item)
        taken = [item for item in items if not item.is_folder and self._is_taken(item)]
        if taken and not force:
            raise self._in_the_way([item.name for item in taken])
        for item in taken:
            if places.same_file(self._place(item), archive, self._options):
                raise UsageError(f"its file {item.name!r:.200} would replace the archive itself")
        parents = {item.name if item.is_folder else item.name.rpartition("/")[0] for item in items}
        for name in sorted({"", *parents}):
            places.make_folder(places.child(self._path, name), self._options)

    def write(self, item: Item, pieces: Iterable[memoryview]) -> None:
        with self._sink(item) as sink:
            sink.expect(item.size)
            for piece in _batched(pieces):
                sink.write(piece)

    def copy_of(self, item: Item, file_map: FileMap) -> Copy | None:
        """A file that was written, if reading it is cheaper than decoding it."""
        return None

    def finish(self, items: list[Item]) -> list[str]:
        """Gives the symlinks that could not be made."""
        return [item.name for item in items if item.is_link]

    def _check(self, item: Item) -> None:
        if "::" in item.name:  # which fsspec takes for a chain of protocols
            raise self._outside(item)

    def _place(self, item: Item) -> str:
        return places.child(self._path, item.name)

    def _is_taken(self, item: Item) -> bool:
        return places.exists(self._place(item), self._options)

    @contextmanager
    def _sink(self, item: Item) -> Iterator[Sink]:
        with places.open_sink(self._place(item), storage_options=self._options) as sink:
            yield sink

    def _in_the_way(self, names: list[str]) -> UsageError:
        advice = "Choose another folder, or replace them with --force"
        return UsageError(f"it already has {listing(names, 4)}", advice, file=self.name)

    def _outside(self, item: Item) -> UnsafeError:
        return UnsafeError(f"its file {item.name!r:.200} would be written outside {self.name}")


class _LocalFolder(TargetFolder):
    def __init__(self, path: str, storage_options: StorageOptions) -> None:
        super().__init__(path, storage_options)
        self._path = os.path.realpath(path)

    def write(self, item: Item, pieces: Iterable[memoryview]) -> None:
        self._make_way(item)
        super().write(item, pieces)
        self._describe(item)

    def copy_of(self, item: Item, file_map: FileMap) -> Copy:
        return _Extracted(self._place(item), file_map)

    def finish(self, items: list[Item]) -> list[str]:
        """Symlinks come after all files, so that none is written through one."""
        left_out = []
        for item in (item for item in items if item.is_link):
            self._make_way(item)
            try:
                system.make_symlink(item.target, self._place(item))
            except OSError as error:
                if error.errno not in {errno.EPERM, errno.EACCES, *system.UNSUPPORTED}:
                    raise
                left_out.append(item.name)
            else:
                self._describe(item)
        for item in sorted((item for item in items if item.is_folder), reverse=True):
            self._describe(item)
        return left_out

    def _check(self, item: Item) -> None:
        if sys.platform == "win32" and _NOT_ON_WINDOWS.search(item.name):
            raise UnsafeError(f"its file {item.name!r:.200} has a name that Windows cannot keep")
        place = self._place(item)
        folder = place if item.is_folder else os.path.dirname(place)
        if os.path.commonpath([os.path.realpath(folder), self._path]) != self._path:
            raise self._outside(item)
        is_there = os.path.lexists(place) and not os.path.islink(place)
        if is_there and os.path.isdir(place) != item.is_folder:
            cause = (
                f"its {item.name!r:.200} is {'not ' * item.is_folder}a folder, unlike the archive's"
            )
            raise UsageError(cause, "Choose another folder", file=self.name)

    def _is_taken(self, item: Item) -> bool:
        return os.path.lexists(self._place(item))

    def _make_way(self, item: Item) -> None:
        """Look again, since two names may be one where case does not count."""
        self._check(item)
        if not self._is_taken(item):
            return
        if not self._force:
            raise self._in_the_way([item.name])
        place = self._place(item)
        # A regular file stays until its successor is whole. A link or a pipe would be written to.
        if item.is_link or not stat.S_ISREG(mode := os.lstat(place).st_mode):
            system.unlink(place)
        elif not mode & stat.S_IWUSR:
            system.change_mode(place, stat.S_IMODE(mode) | stat.S_IWUSR)

    @contextmanager
    def _sink(self, item: Item) -> Iterator[Sink]:
        with super()._sink(item) as sink:
            is_private = not item.mode & stat.S_IROTH
            if is_private and isinstance(sink, FileSink) and os.chmod in os.supports_fd:
                with _where_supported():
                    system.change_mode(sink.fd, 0o600)
            yield sink

    def _describe(self, item: Item) -> None:
        """A file does not get to run as whoever extracts it."""
        place = self._place(item)
        with _where_supported():
            system.change_time(place, item.mtime_ns)
        if not item.is_link:
            dropped = 0 if item.is_folder else stat.S_ISUID | stat.S_ISGID
            with _where_supported():
                system.change_mode(place, stat.S_IMODE(item.mode) & ~dropped)


class _Extracted(NamedTuple):
    path: str
    map: FileMap

    def read_chunk(self, chunk: int) -> memoryview:
        with open_plain(self.path, self.map.size) as file:
            return self.map.gather(chunk, file)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in {errno.EPERM, errno.EACCES, errno.EOVERFLOW, *system.UNSUPPORTED}:
            raise


def _batched(pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    """Small pieces share a write."""
    batch = bytearray()
    for piece in pieces:
        if batch and len(batch) + len(piece) > _BATCH:
            yield memoryview(batch)
            batch = bytearray()
        if len(piece) > _BATCH:
            yield piece
        else:
            batch += piece
    if batch:
        yield memoryview(batch)
