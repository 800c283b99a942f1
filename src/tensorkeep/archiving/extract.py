"""`extract`: gives the files of an archive back, byte for byte, with their modes and times."""

from __future__ import annotations

import errno
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tensorkeep.archiving.decoding import Copy, Decoded, Decoder
from tensorkeep.archiving.originals import open_plain
from tensorkeep.archiving.tka.archive import copy_advice, healed_text
from tensorkeep.archiving.tka.chunks import FileMap
from tensorkeep.archiving.tka.contents import Item, TkaContents, open_contents
from tensorkeep.core.progress import Meter, Progress, reporting
from tensorkeep.core.report import DRY_RUN, Line, Report, count_text, note_lines, size_text, table
from tensorkeep.core.tree.selection import Matcher
from tensorkeep.errors import CorruptError, UnsafeError, UsageError, about, listing
from tensorkeep.files import places, system
from tensorkeep.files.places import Path, Place, StorageOptions, resolve
from tensorkeep.files.sinks import FileSink, Sink
from tensorkeep.formats.opening import open_source

# Where Windows sees a folder, a drive, a stream or a device in a name, or drops its end.
_NOT_ON_WINDOWS = re.compile(r"[\\:]|[. ](/|$)|(^|/)(con|prn|aux|nul|com\d|lpt\d)([./]|$)", re.I)
_BATCH = 256 << 10


@dataclass(frozen=True, repr=False)
class ExtractReport(Report):
    archive: str
    folder: str
    files: list[str]
    """The files and symlinks that were written."""
    nbytes: int
    lost: dict[str, str]
    """The files that damage has made unreadable, and how. Nothing was written for them."""
    complete: bool
    """Whether all that was asked for is there, as far as an intact index vouches for that."""
    notes: list[str]
    dry_run: bool

    def _lines(self) -> Iterator[str | Line]:
        what = f"{count_text(len(self.files), 'file')}, {size_text(self.nbytes)}"
        yield Line(f"{self.folder}: {what}, from {self.archive}", "heading")
        if self.lost:
            yield Line(f"Lost to damage: {count_text(len(self.lost), 'file')}", "bad")
        yield from table(list(self.lost.items()), "<<")
        yield from note_lines(self.notes, "  ")
        if self.dry_run:
            yield f"{DRY_RUN}, and only the index was read"


def extract(
    archive: Place,
    folder: Path,
    *,
    only: str | Iterable[str] = (),
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> ExtractReport:
    """Write the files of `archive` into `folder`, which is made if need be.

    Damage is reported, not raised: each file is written whole and right, or not at all.

    Args:
        only: Paths in the archive, or shell patterns for them. A folder stands for all below it.
        dry_run: Read only the index, and say what would be written.
        force: Replace files that exist. Without it, nothing is written if any does.
    """
    archive, folder = resolve(archive, storage_options), resolve(folder, storage_options)
    name = places.name_of(archive)
    with reporting(progress), about(name), closing(open_source(archive)) as source:
        contents = open_contents(source)
        items = _chosen(contents, [only] if isinstance(only, str) else list(only))
        contents.check_expansion(items)
        target = _target_folder(folder)
        taken = target.check(items, force=force or dry_run, archive=archive)
        lost, left_out = {}, []
        if not dry_run:
            target.make_folders(items)
            lost = _write_files(contents, [item for item in items if item.is_file], target)
            left_out = target.finish(items)
    written = [item for item in items if not item.is_folder and item.name not in lost]
    written = [item for item in written if item.name not in left_out]
    notes = [f"the symlinks {listing(left_out, 4)} cannot be made there"] if left_out else []
    if taken and not force:
        notes.append(f"replacing {listing(taken, 4)} needs --force")
    if damage := contents.damage:
        notes.append(f"{damage.cause}, so files that were added last may be missing from this list")
    if not (lost or damage) and (healed := healed_text(contents)):
        notes.append(f"{healed}. {copy_advice(source)}")
    names, nbytes = sorted(item.name for item in written), sum(item.size for item in written)
    complete = not (lost or damage)
    return ExtractReport(name, target.name, names, nbytes, lost, complete, notes, dry_run)


def _chosen(contents: TkaContents, patterns: list[str]) -> list[Item]:
    """With the folders above them."""
    if not patterns:
        return list(contents.items.values())
    matcher = Matcher([each.removeprefix("./").rstrip("/") for each in patterns], "/")
    names = {path for name in filter(matcher, contents.items) for path in _with_parents(name)}
    for pattern in matcher.unused:
        top = sorted({name.partition("/")[0] for name in contents.items})
        raise contents.damage or UsageError(
            f"nothing in it matches {pattern!r:.200}", f"It holds {listing(top) or 'nothing'}"
        )
    return [item for name, item in contents.items.items() if name in names]


def _with_parents(name: str) -> list[str]:
    steps = name.split("/")
    return ["/".join(steps[:count]) for count in range(1, len(steps) + 1)]


def _write_files(contents: TkaContents, items: list[Item], target: TargetFolder) -> dict[str, str]:
    total = sum(item.size for item in items)
    meter, lost = Meter(total, "Extracting"), {}
    decoder = Decoder(contents, meter, by_position=True)
    with closing(decoder.files(items)) as files:
        for item, decoded in files:
            pieces = _InOrder(decoded)
            try:
                target.write(item, pieces)
            except CorruptError as error:
                lost[item.name] = error.cause
                continue
            if pieces.map and (copy := target.copy_of(item, pieces.map)):
                for chunk in range(len(pieces.map.chunks)):
                    decoder.chunks.remember(pieces.map.ref(chunk), copy, chunk)
    meter.advance(total)
    return dict(sorted(lost.items()))


class _InOrder:
    """A file's bytes from front to back, given its chunks as they begin in it."""

    def __init__(self, decoded: Iterator[Decoded]) -> None:
        self._decoded = decoded
        self.map: FileMap | None = None

    def __iter__(self) -> Iterator[memoryview]:
        waiting: dict[int, memoryview] = {}  # by position
        position = 0
        for file_map, chunk, data in self._decoded:
            self.map = file_map
            for start, size in file_map.ranges(chunk):
                waiting[start], data = data[:size], data[size:]
            while (piece := waiting.pop(position, None)) is not None:
                yield piece
                position += len(piece)


def _target_folder(folder: Path) -> TargetFolder:
    if (path := places.path_of(folder)) is None:
        raise UsageError(f"files are extracted into a folder's path or URL, not {folder!r:.80}")
    return (TargetFolder if places.is_remote(path) else _LocalFolder)(path)


class TargetFolder:
    """At a URL, where there are no modes, times or symlinks."""

    def __init__(self, path: str) -> None:
        self.name = places.name_of(path)
        self._path = path
        self._force = False

    def check(self, items: list[Item], *, force: bool, archive: Place) -> list[str]:
        """Raise if any item cannot go where it belongs. Gives the names that are taken."""
        self._force = force
        for item in items:
            self._check(item)
        taken = [item for item in items if not item.is_folder and self._is_taken(item)]
        if taken and not force:
            raise self._in_the_way([item.name for item in taken])
        for item in taken:
            if places.same_file(self._place(item), archive):
                raise UsageError(f"its file {item.name!r:.200} would replace the archive itself")
        return [item.name for item in taken]

    def make_folders(self, items: list[Item]) -> None:
        parents = {item.name if item.is_folder else item.name.rpartition("/")[0] for item in items}
        for name in sorted({"", *parents}):
            places.make_folder(places.child(self._path, name))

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
        return places.exists(self._place(item))

    @contextmanager
    def _sink(self, item: Item) -> Iterator[Sink]:
        with places.open_sink(self._place(item)) as sink:
            yield sink

    def _in_the_way(self, names: list[str]) -> UsageError:
        advice = "Choose another folder, or replace them with --force"
        return UsageError(f"it already has {listing(names, 4)}", advice, file=self.name)

    def _outside(self, item: Item) -> UnsafeError:
        return UnsafeError(f"its file {item.name!r:.200} would be written outside {self.name}")


class _LocalFolder(TargetFolder):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._path = os.path.realpath(path)

    def write(self, item: Item, pieces: Iterable[memoryview]) -> None:
        self._clear_place(item)
        super().write(item, pieces)
        self._set_time_and_mode(item)

    def copy_of(self, item: Item, file_map: FileMap) -> Copy:
        return _Extracted(self._place(item), file_map)

    def finish(self, items: list[Item]) -> list[str]:
        """Symlinks come after all files, so that none is written through one."""
        left_out = []
        for item in (item for item in items if item.is_link):
            self._clear_place(item)
            try:
                system.make_symlink(item.target, self._place(item))
            except OSError as error:
                if error.errno not in {errno.EPERM, errno.EACCES, *system.UNSUPPORTED}:
                    raise
                left_out.append(item.name)
            else:
                self._set_time_and_mode(item)
        for item in sorted((item for item in items if item.is_folder), reverse=True):
            self._set_time_and_mode(item)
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

    def _clear_place(self, item: Item) -> None:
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

    def _set_time_and_mode(self, item: Item) -> None:
        """Setuid and setgid are dropped, or the file would run as whoever extracts it."""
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
