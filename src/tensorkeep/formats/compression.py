"""gzip, bzip2 and xz around a checkpoint. None can seek, so the content goes to a spool file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from tensorkeep.core import limits
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import FETCH_OR_RECOVER, CorruptError, LimitError, TruncatedError
from tensorkeep.files.sources import Source, spooled

_MOST_MEMORY = 200 << 20  # for xz's dictionary; its highest preset needs 65 MiB


class Codec(NamedTuple):
    name: str
    suffix: str
    start: re.Pattern[bytes]
    decompressor: Callable[[], tuple[Any, type[Exception]]]  # and what it raises on damage
    compressor: Callable[[], Any]  # with `compress` and `flush`


class Decompressed(NamedTuple):
    source: Source
    checksummed: bool
    damage: CorruptError | None  # if there is any, `source` holds what came before it


class _Inflate:
    """zlib's decompressor, with the interface that those of bz2 and lzma share."""

    def __init__(self, window_bits: int) -> None:
        self._inner = zlib_ng.decompressobj(window_bits)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        piece = self._inner.decompress(self._inner.unconsumed_tail + data, most)
        self.needs_input = len(piece) < most
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return piece


class _ZipLzma:
    """In a zip, four bytes precede the settings of an LZMA stream, and no size follows them."""

    def __init__(self, inner: Any) -> None:
        self._inner, self._has_begun = inner, False
        self.needs_input, self.eof = True, False

    def decompress(self, data: bytes, most: int) -> bytes:
        if not self._has_begun:
            data, self._has_begun = data[4:9] + b"\xff" * 8 + data[9:], True
        piece: bytes = self._inner.decompress(data, most)
        self.needs_input, self.eof = self._inner.needs_input, self._inner.eof
        return piece


def _gzip() -> tuple[Any, Any]:
    return _Inflate(31), zlib_ng.error


def _deflate() -> tuple[Any, Any]:
    return _Inflate(-15), zlib_ng.error


def _bzip2() -> tuple[Any, type[Exception]]:
    return import_module("bz2").BZ2Decompressor(), OSError


def _xz(form: str = "FORMAT_XZ") -> tuple[Any, type[Exception]]:
    lzma, memory = import_module("lzma"), max(_MOST_MEMORY, limits.current().expansion_floor)
    return lzma.LZMADecompressor(getattr(lzma, form), memory), lzma.LZMAError


def _zip_lzma() -> tuple[Any, type[Exception]]:
    inner, failure = _xz("FORMAT_ALONE")
    return _ZipLzma(inner), failure


# Python can be built without bz2 and lzma, so only a file that needs one imports it.
_CODECS = (
    Codec(
        "gzip", ".gz", re.compile(rb"\x1f\x8b\x08"),
        _gzip, lambda: zlib_ng.compressobj(wbits=31),
    ),
    Codec(
        "bzip2", ".bz2", re.compile(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90|.{0,5}\Z)"),
        _bzip2, lambda: import_module("bz2").BZ2Compressor(),
    ),
    Codec(
        "xz", ".xz", re.compile(rb"\xfd7zXZ\0"),
        _xz, lambda: import_module("lzma").LZMACompressor(),
    ),
)  # fmt: skip

ZIP_METHODS: dict[int, Callable[[], tuple[Any, Any]]] = {8: _deflate, 12: _bzip2, 14: _zip_lzma}


def codec_of(head: bytes) -> Codec | None:
    return next((codec for codec in _CODECS if codec.start.match(head)), None)


def codec_named_in(name: str) -> Codec | None:
    """The one that a file's suffix asks for."""
    return next((codec for codec in _CODECS if name.lower().endswith(codec.suffix)), None)


def peek_content(outer: Source, codec: Codec, size: int) -> bytes:
    """Up to `size` bytes from the start of the content, without decompressing the rest."""
    head = bytearray()
    for piece in _Streams(outer, codec):
        head += piece
        if len(head) >= size:
            break
    return bytes(head[:size])


def decompress(outer: Source, codec: Codec) -> Decompressed:
    """The content of `outer`, which is not needed afterwards."""
    streams = _Streams(outer, codec)
    inner = spooled(streams, outer.name)
    inner.stored_size = outer.stored_size
    outer.consumed(outer.size)
    return Decompressed(inner, streams.checksummed and not streams.damage, streams.damage)


class _Streams:
    """The content in pieces. Parallel compressors write several streams one after another."""

    def __init__(self, source: Source, codec: Codec) -> None:
        self.checksummed = True
        self._source, self._codec = source, codec
        self.damage: CorruptError | None = None  # that ended them
        self._offset = 0

    def __iter__(self) -> Iterator[bytes]:
        stored, size = self._source.stored_size, 0
        budget = limits.Budget(stored)
        try:
            while self._codec.start.match(self._source.peek(self._offset, 16)):
                budget.spend(16)
                for piece in self._stream():
                    size += len(piece)
                    limits.check_expansion(stored, size, f"its {self._codec.name} content")
                    yield piece
        except CorruptError as error:
            self.damage = error

    def _stream(self) -> Iterator[bytes]:
        name, (decompressor, failure) = self._codec.name, self._codec.decompressor()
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
