"""`extract`: gives the files of an archive back, byte for byte, with their modes and times."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tensorkeep.archiving.decoding import Decoded, Decoder
from tensorkeep.archiving.target_folder import TargetFolder, target_folder
from tensorkeep.archiving.tka.contents import Contents, open_contents
from tensorkeep.archiving.tka.file_map import FileMap
from tensorkeep.archiving.tka.listing import Item
from tensorkeep.core.progress import Meter, Progress
from tensorkeep.core.report import Line, Report, count_text, note_lines, size_text, table
from tensorkeep.errors import CorruptError, UsageError, about, listing
from tensorkeep.files import places
from tensorkeep.files.places import Path, Place, StorageOptions
from tensorkeep.interop.archives.paths import open_source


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

    def _lines(self) -> Iterator[str | Line]:
        what = f"{count_text(len(self.files), 'file')}, {size_text(self.nbytes)}"
        yield Line(f"{self.folder}: {what}, from {self.archive}", "heading")
        if self.lost:
            yield Line(f"Lost to damage: {count_text(len(self.lost), 'file')}", "bad")
        yield from table(list(self.lost.items()), "<<")
        yield from note_lines(self.notes, "  ")


def extract(
    archive: Place,
    folder: Path,
    *,
    only: str | Iterable[str] = (),
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> ExtractReport:
    """Write the files of `archive` into `folder`, which is made if need be.

    Damage is reported, not raised: each file is written whole and right, or not at all.

    Args:
        only: Paths in the archive, or shell patterns for them. A folder stands for all below it.
        force: Replace files that exist. Without it, nothing is written if any does.
    """
    name = places.name_of(archive)
    with about(name), closing(open_source(archive, storage_options)) as source:
        contents = open_contents(source)
        items = _chosen(contents, [only] if isinstance(only, str) else list(only))
        contents.check_expansion(items)
        target = target_folder(folder, storage_options)
        target.prepare(items, force=force, archive=archive)
        lost = _write_files(contents, [item for item in items if item.is_file], target, progress)
        left_out = target.finish(items)
    written = [item for item in items if not item.is_folder and item.name not in lost]
    written = [item for item in written if item.name not in left_out]
    notes = [f"the symlinks {listing(left_out, 4)} cannot be made there"] if left_out else []
    if damage := contents.damage:
        notes.append(f"{damage.cause}, so files that were added last may be missing from this list")
    names, nbytes = sorted(item.name for item in written), sum(item.size for item in written)
    return ExtractReport(name, target.name, names, nbytes, lost, not (lost or damage), notes)


def _chosen(contents: Contents, patterns: list[str]) -> list[Item]:
    """With the folders above them."""
    if not patterns:
        return list(contents.items.values())
    names: set[str] = set()
    for pattern in (each.removeprefix("./").rstrip("/") for each in patterns):
        paths = (_with_parents(name) for name in contents.items)
        found = [way for way in paths if any(p == pattern or fnmatchcase(p, pattern) for p in way)]
        if not found:
            top = sorted({name.partition("/")[0] for name in contents.items})
            raise contents.damage or UsageError(
                f"nothing in it matches {pattern!r:.200}", f"It holds {listing(top) or 'nothing'}"
            )
        names.update(*found)
    return [item for name, item in contents.items.items() if name in names]


def _with_parents(name: str) -> list[str]:
    steps = name.split("/")
    return ["/".join(steps[:count]) for count in range(1, len(steps) + 1)]


def _write_files(
    contents: Contents, items: list[Item], target: TargetFolder, progress: Progress
) -> dict[str, str]:
    total = sum(item.size for item in items)
    meter, lost = Meter(progress, total, "Extracting"), {}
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
