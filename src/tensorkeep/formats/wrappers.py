"""gzip, bzip2 and xz around a checkpoint. None can seek, so the content goes to a spool file."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from tensorkeep.core import limits
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import FETCH_OR_RECOVER, CorruptError, LimitError, TruncatedError
from tensorkeep.files.sources import Source, StreamSource

_MOST_MEMORY = 200 << 20  # for xz's dictionary; its highest preset needs 65 MiB


class Wrapper(NamedTuple):
    name: str
    start: re.Pattern[bytes]
    decompressor: Callable[[], tuple[Any, type[Exception]]]  # and what it raises on damage


class Unwrapped(NamedTuple):
    source: Source
    checksummed: bool
    damage: CorruptError | None  # if there is any, `source` holds what came before it


class _Gunzip:
    """zlib's decompressor, with the interface that those of bz2 and lzma share."""

    def __init__(self) -> None:
        self._inner = zlib_ng.decompressobj(31)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        piece = self._inner.decompress(self._inner.unconsumed_tail + data, most)
        self.needs_input = len(piece) < most
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return piece


def _gzip() -> tuple[Any, Any]:
    return _Gunzip(), zlib_ng.error


# Python can be built without bz2 and lzma, so only a file that needs one imports it.
def _bzip2() -> tuple[Any, type[Exception]]:
    import bz2

    return bz2.BZ2Decompressor(), OSError


def _xz() -> tuple[Any, type[Exception]]:
    import lzma

    memory = max(_MOST_MEMORY, limits.current().expansion_floor)
    return lzma.LZMADecompressor(lzma.FORMAT_XZ, memory), lzma.LZMAError


_WRAPPERS = (
    Wrapper("gzip", re.compile(rb"\x1f\x8b\x08"), _gzip),
    Wrapper("bzip2", re.compile(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90|.{0,5}\Z)"), _bzip2),
    Wrapper("xz", re.compile(rb"\xfd7zXZ\0"), _xz),
)


def wrapper_of(head: bytes) -> Wrapper | None:
    return next((wrapper for wrapper in _WRAPPERS if wrapper.start.match(head)), None)


def unwrap(outer: Source, wrapper: Wrapper) -> Unwrapped:
    """The content of `outer`, which is not needed afterwards."""
    spool = tempfile.SpooledTemporaryFile(4 * CHUNK)  # noqa: SIM115 - the source closes it
    try:
        streams, damage, size = _Streams(outer, wrapper), None, 0
        try:
            for piece in streams:
                size += len(piece)
                limits.check_expansion(outer.stored_size, size, f"its {wrapper.name} content")
                spool.write(piece)
        except CorruptError as error:
            damage = error
        spool.seek(0)
        inner = StreamSource(spool, outer.name, owned=True)
    except BaseException:
        spool.close()
        raise
    inner.stored_size = outer.stored_size
    outer.consumed(outer.size)
    return Unwrapped(inner, streams.checksummed and damage is None, damage)


class _Streams:
    """The content in pieces. Parallel compressors write several streams one after another."""

    def __init__(self, source: Source, wrapper: Wrapper) -> None:
        self.checksummed = True
        self._source, self._wrapper = source, wrapper
        self._offset = 0

    def __iter__(self) -> Iterator[bytes]:
        budget = limits.Budget(self._source.stored_size)
        while self._wrapper.start.match(self._source.peek(self._offset, 16)):
            budget.spend(16)
            yield from self._stream()

    def _stream(self) -> Iterator[bytes]:
        name, (decompressor, failure) = self._wrapper.name, self._wrapper.decompressor()
        step = 4096  # grows, so that a run of tiny streams is not read over and over
        while not decompressor.eof:
            data = self._source.peek(self._offset, step) if decompressor.needs_input else b""
            self._offset, step = self._offset + len(data), min(2 * step, self._source.request_bytes)
            try:
                piece = decompressor.decompress(data, CHUNK)
            except failure as error:
                if "memory usage limit" in str(error).lower():
                    raise _too_much_memory() from None
                raise CorruptError(
                    f"its {name} compression is damaged ({error})", "Fetch the file again"
                ) from None
            if not (data or piece or decompressor.eof) and self._offset == self._source.size:
                raise TruncatedError(
                    f"the file is truncated: its {name} stream does not end", FETCH_OR_RECOVER
                )
            yield piece
        self._offset -= len(decompressor.unused_data)
        self.checksummed &= bool(getattr(decompressor, "check", True))  # optional in xz


def _too_much_memory() -> LimitError:
    return limits.exceeded("expansion_floor", "its xz dictionary needs a great deal of memory")
