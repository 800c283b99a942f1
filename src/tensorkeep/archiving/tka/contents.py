"""Finds what an archive holds: from its index, or if that is lost, from its frames."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from tensorkeep.archiving.tka import frames, zstd
from tensorkeep.archiving.tka.file_map import FileMap
from tensorkeep.archiving.tka.frames import HEAD_SIZE, Fields, FrameKind, Span, matches, read_frame
from tensorkeep.archiving.tka.listing import Item, backup_name, unpack_items
from tensorkeep.core import limits
from tensorkeep.errors import CorruptError, FormatError, TruncatedError, UnsafeError
from tensorkeep.files.sources import Source

START = Span(len(frames.SIGNATURE), HEAD_SIZE + frames.START_BODY.size)
# A run may hold one frozen model a thousand times, so all files together may grow further than one.
FILES_AT_THE_LIMIT = 8
EXTRACT_THE_REST = "Fetch the archive again, or get the intact files with `tensorkeep extract`"


class Contents:
    """An open archive. Closing its source is left to the caller."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.items: dict[str, Item] = {}
        self.index: Span | None = None  # None if it is lost
        self.damage: CorruptError | None = None  # why it is lost
        self._budget = limits.Budget(source.stored_size)
        with suppress(CorruptError):  # the end has the version too
            _check_version(read_frame(source, START, FrameKind.START))
        try:
            self._read_index()
        except CorruptError as error:
            kind = TruncatedError if isinstance(error, TruncatedError) else CorruptError
            self.damage = kind(error.cause, EXTRACT_THE_REST, file=source.name)
            self._read_listings()
        limits.check("records", len(self.items), "files")
        _check_parents(self.items)

    def map_of(self, item: Item) -> FileMap:
        """For a file that is not empty."""
        if item.map is None:
            raise TruncatedError("the part of the archive that held it is lost")
        budget = limits.Budget(self.source.stored_size)
        return FileMap.unpack(self._inflate(item.map, FrameKind.MAP, budget), item.size)

    def check_expansion(self, items: Iterable[Item]) -> None:
        """Call this before decoding many files."""
        stored, sizes = self.source.stored_size, [item.size for item in items if item.map]
        limits.check_expansion(stored, max(sizes, default=0), "one of its files")
        if sum(sizes) > FILES_AT_THE_LIMIT * limits.most_expanded(stored):
            finding = f"its files would grow from {stored:,} to {sum(sizes):,} bytes"
            raise limits.exceeded("expansion", finding)

    def _read_index(self) -> None:
        try:
            end = Span(max(self.source.size - frames.END_LENGTH, 0), frames.END_LENGTH)
            body = read_frame(self.source, end, FrameKind.END)
        except CorruptError:
            raise TruncatedError("the end of the archive is lost or damaged") from None
        _check_version(body)
        index = Span(*Fields(body).unpack(frames.END_BODY)[1:])
        try:
            self.items = {item.name: item for item in self._listed(index, FrameKind.INDEX)}
        except CorruptError as error:
            raise CorruptError(f"its index is damaged ({error.cause})") from None
        self.index = index

    def _read_listings(self) -> None:
        """Later entries replace earlier ones, but a file whose new version is lost is kept."""
        written: dict[str, Item] = {}
        for item in self._scan_items():
            self.items[item.name] = item
            if not item.is_announced:
                written[item.name] = item
        kept = {item.map for item in self.items.values()}
        for name, item in written.items():
            if self.items[name].is_announced and item.map and item.map not in kept:
                backup = backup_name(name, self.items)
                self.items[backup] = item._replace(name=backup)

    def _scan_items(self) -> Iterator[Item]:
        for kind, span in frames.scan(self.source):
            if kind in (FrameKind.LISTING, FrameKind.INDEX):
                with suppress(CorruptError):
                    yield from self._listed(span, kind)

    def _listed(self, span: Span, kind: int) -> list[Item]:
        return list(unpack_items(self._inflate(span, kind, self._budget), self._budget))

    def _inflate(self, span: Span, kind: int, budget: limits.Budget) -> bytes:
        body = read_frame(self.source, span, kind)
        size = zstd.declared_size(body)
        limits.check("header_bytes", size, "bytes in one of its tables")
        budget.spend(max(size, 0) // 16)
        return zstd.decompress(body, size)


def open_contents(source: Source) -> Contents:
    """For a file that the user says is an archive, even if its beginning is damaged."""
    contents = Contents(source)
    if contents.damage and not contents.items and not matches(source.peek(0, 64), source):
        raise FormatError("it is not a tensorkeep archive", "`tensorkeep archive` makes those")
    return contents


def _check_version(body: memoryview) -> None:
    (version,) = Fields(body).unpack(frames.START_BODY)
    if version != frames.VERSION:
        raise FormatError(
            f"it is an archive of version {version}, and this tensorkeep reads version "
            f"{frames.VERSION}",
            "Upgrade tensorkeep",
        )


def _check_parents(items: dict[str, Item]) -> None:
    """A file below a symlink would be written wherever the link leads."""
    for parent in {name.rpartition("/")[0] for name in items}:
        while parent:
            if parent in items and not items[parent].is_folder:
                raise UnsafeError(f"it has files below {parent!r:.200}, which is not a folder")
            parent = parent.rpartition("/")[0]
