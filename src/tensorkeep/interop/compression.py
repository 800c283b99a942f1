"""gzip, bzip2 and xz around a checkpoint. None can seek, so the content goes to a spool file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple, cast

from zlib_ng import zlib_ng

from tensorkeep.core import limits
from tensorkeep.errors import (
    FETCH_OR_RECOVER,
    CorruptError,
    FormatError,
    TensorkeepError,
    TruncatedError,
)
from tensorkeep.files.folders import Folder
from tensorkeep.files.sources import MemorySource, Source, spooled
from tensorkeep.formats import catalog
from tensorkeep.formats.catalog import HEAD
from tensorkeep.formats.detect import read_file
from tensorkeep.formats.document import Codec, Document, ReadOptions
from tensorkeep.formats.inflate import (
    DecompressionError,
    Decompressor,
    Inflater,
    decompressed,
    first_bytes,
)
from tensorkeep.interop.archive_folder import ArchiveFolder

_MOST_MEMORY = 200 << 20  # for xz's dictionary; its highest preset needs 65 MiB
_MOST_CODECS = 2  # a server may compress a compressed file


class Decompressed(NamedTuple):
    source: Source
    checksummed: bool
    damage: CorruptError | None  # if there is any, `source` holds what came before it


class _ZipLzma:
    """In a zip, four bytes precede the settings of an LZMA stream, and no size follows them."""

    def __init__(self) -> None:
        self._inner, self._has_begun = _lzma("FORMAT_ALONE"), False
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        if not self._has_begun:
            data, self._has_begun = data[4:9] + b"\xff" * 8 + data[9:], True
        piece = self._inner.decompress(data, most)
        self.needs_input, self.eof = self._inner.needs_input, self._inner.eof
        return piece


# Python can be built without bz2 and lzma, so only a file that needs one imports it.
def _bzip2() -> Decompressor:
    return cast(Decompressor, import_module("bz2").BZ2Decompressor())


def _lzma(form: str = "FORMAT_XZ") -> Decompressor:
    lzma, memory = import_module("lzma"), max(_MOST_MEMORY, limits.current().expansion_floor)
    return cast(Decompressor, lzma.LZMADecompressor(getattr(lzma, form), memory))


_CODECS = {
    format: Codec(format.name, format.suffixes[0], decompressor, compressor)
    for format, decompressor, compressor in (
        (catalog.GZIP, lambda: Inflater(31), lambda: zlib_ng.compressobj(wbits=31)),
        (catalog.BZIP2, _bzip2, lambda: import_module("bz2").BZ2Compressor()),
        (catalog.XZ, _lzma, lambda: import_module("lzma").LZMACompressor()),
    )
}
ZIP_METHODS: dict[int, Callable[[], Decompressor]] = {8: Inflater, 12: _bzip2, 14: _ZipLzma}


def read(source: Source, options: ReadOptions) -> Document | Folder:
    """Whatever the compressed file holds."""
    codec = codec_of(source.peek(0, HEAD))
    assert codec
    if options.codecs >= _MOST_CODECS:
        raise FormatError("it is compressed over and over", f"Decompress it with {codec.name} -d")
    inner, checksummed, damage = decompress(source, codec)
    source.close()
    if damage and not options.salvage:
        inner.close()
        raise damage
    try:
        content = read_file(inner, replace(options, codecs=options.codecs + 1))
    except TensorkeepError as error:
        raise (damage or error) from None
    # What precedes a cut is sound. Other damage may be anywhere, and only checksums can find it.
    has_checksums = isinstance(content, Document) and content.checksummed
    if damage and not (isinstance(damage, TruncatedError) or has_checksums):
        content.close()
        raise damage
    if isinstance(content, Document):
        content.codec = codec
        content.checksummed |= checksummed
    elif isinstance(content, ArchiveFolder):
        content.contents.note_compression(checksummed, damage)
    return content


def codec_of(head: bytes) -> Codec | None:
    format = catalog.format_of(head, MemorySource(head), _CODECS)
    return _CODECS[format] if format else None


def codec_named_in(name: str) -> Codec | None:
    """The one that a file's suffix asks for."""
    return next((each for each in _CODECS.values() if name.lower().endswith(each.suffix)), None)


def peek_content(outer: Source, codec: Codec, size: int) -> bytes:
    """Up to `size` bytes from the start of the content, without decompressing the rest."""
    return first_bytes(_DecompressedPieces(outer, codec), size)


def decompress(outer: Source, codec: Codec) -> Decompressed:
    """The content of `outer`, which is not needed afterwards."""
    content = _DecompressedPieces(outer, codec)
    inner = spooled(content, outer.name)
    inner.stored_size = outer.stored_size
    outer.consumed(outer.size)
    return Decompressed(inner, content.checksummed and not content.damage, content.damage)


class _DecompressedPieces:
    """The content in pieces. Parallel compressors write several streams one after another."""

    def __init__(self, source: Source, codec: Codec) -> None:
        self.checksummed = True
        self.damage: CorruptError | None = None  # that ended the pieces
        self._source, self._codec = source, codec
        self._offset = self._step = 0

    def __iter__(self) -> Iterator[bytes]:
        stored, size = self._source.stored_size, 0
        budget = limits.Budget(stored)
        try:
            while codec_of(self._source.peek(self._offset, 16)) is self._codec:
                budget.spend(16)
                for piece in self._stream():
                    size += len(piece)
                    limits.check_expansion(stored, size, f"its {self._codec.name} content")
                    yield piece
                self._skip_padding()
        except CorruptError as error:
            self.damage = error

    def _skip_padding(self) -> None:
        """xz and gzip allow zeros between streams."""
        while self._source.peek(self._offset, 1) == b"\0":
            data = self._read()
            self._offset -= len(data.lstrip(b"\0"))

    def _stream(self) -> Iterator[bytes]:
        name, decompressor = self._codec.name, self._codec.decompressor()
        self._step = 4096  # grows, so that a run of tiny streams is not read over and over
        try:
            yield from decompressed(decompressor, self._read)
        except DecompressionError as error:
            if "memory usage limit" in str(error).lower():
                cause = "its xz dictionary needs a great deal of memory"
                raise limits.exceeded("expansion_floor", cause) from None
            cause = f"its {name} compression is damaged ({error})"
            raise CorruptError(cause, "Fetch the file again") from None
        if not decompressor.eof:
            cause = f"the file is truncated: its {name} stream does not end"
            raise TruncatedError(cause, FETCH_OR_RECOVER)
        self._offset -= len(decompressor.unused_data)
        self.checksummed &= bool(getattr(decompressor, "check", True))  # optional in xz

    def _read(self) -> bytes:
        data = self._source.peek(self._offset, self._step)
        self._offset += len(data)
        self._step = min(2 * self._step, self._source.request_bytes)
        return data
