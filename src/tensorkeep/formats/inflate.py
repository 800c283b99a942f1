"""The one loop that decompresses, and the deflated records of a zip file on top of it."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Protocol

from zlib_ng import zlib_ng

from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import CHUNK, DerivedStorage, Storage
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import checksum_failure

_SMALLEST_READ = 4096


class Decompressor(Protocol):
    """The interface that the decompressors of bz2 and lzma share."""

    needs_input: bool
    eof: bool
    unused_data: bytes

    def decompress(self, data: bytes, most: int, /) -> bytes: ...


class DecompressionError(Exception):
    """The bytes are no sound stream. Callers say which file or tensor they belong to."""


class Inflater:
    """zlib's decompressor as a `Decompressor`, by default for deflate without a wrapper."""

    def __init__(self, window_bits: int = -15) -> None:
        self._inner = zlib_ng.decompressobj(window_bits)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        piece = self._inner.decompress(self._inner.unconsumed_tail + data, most)
        self.needs_input = len(piece) < most
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return piece


def decompressed(
    decompressor: Decompressor, read: Callable[[], bytes], most: int = CHUNK
) -> Generator[bytes]:
    """At most `most` bytes at a time, until the stream ends or `read` has no more."""
    while not decompressor.eof:
        is_hungry = decompressor.needs_input
        data = read() if is_hungry else b""
        try:
            piece = decompressor.decompress(data, most)
        except MemoryError:
            raise
        except Exception as error:  # each library has a class of its own
            raise DecompressionError(str(error)) from None
        if is_hungry and not (data or piece):
            return
        yield piece


def record_content(
    decompressor: Decompressor, raw: Storage, size: int, most: int = CHUNK
) -> Generator[bytes]:
    """What the bytes of a zip's record decompress to, which must be `size` bytes."""
    offset = found = 0

    def read() -> bytes:
        nonlocal offset
        data = bytearray(min(max(most, _SMALLEST_READ), raw.nbytes - offset))
        raw.read_into(offset, memoryview(data))
        offset += len(data)
        return bytes(data)

    for piece in decompressed(decompressor, read, most):
        if (found := found + len(piece)) > size:
            break
        yield piece
    if found != size:
        raise DecompressionError(f"it does not come to the {size:,} bytes declared")


def first_bytes(pieces: Iterable[bytes], size: int) -> bytes:
    """Up to `size` bytes, without decompressing the rest."""
    head = bytearray()
    for piece in pieces:
        head += piece
        if len(head) >= size:
            break
    return bytes(head[:size])


class DeflatedRecord(DerivedStorage):
    __slots__ = ("_crc", "_spool", "spooled_at")

    def __init__(self, raw: Storage, size: int, crc: int, dtype: DType | None, spool: Spool):
        super().__init__(raw, size, dtype)
        self._crc, self._spool = crc or None, spool
        self.spooled_at: int | None = None

    def read_into(self, offset: int, out: memoryview) -> None:
        self._spool.read_record(self, offset, out)

    def pieces(self, most: int = CHUNK) -> Generator[bytes]:
        try:
            yield from record_content(Inflater(), self.parent, self.nbytes, most)
        except DecompressionError as error:
            raise self.damaged(f"its record cannot be inflated ({error})") from None

    @property
    def checksummed(self) -> bool:
        return self._crc is not None

    def confirm(self, crc: int) -> None:
        if self._crc is not None and crc != self._crc:
            raise self.damaged(checksum_failure(crc, self._crc))

    def verify(self) -> None:
        for _ in self.chunks():
            pass


class Spool(Source):
    """Deflate has no random access, so each record is inflated once, into one temporary file."""

    def __init__(self, name: str) -> None:
        super().__init__(name, 0)
        self._file = tempfile.SpooledTemporaryFile(CHUNK)  # noqa: SIM115
        self._lock = threading.Lock()

    def read_record(self, record: DeflatedRecord, offset: int, out: memoryview) -> None:
        with self._lock:
            self.check_usable()
            if record.spooled_at is None:
                start = self._file.seek(0, 2)
                for piece in record.pieces():
                    self._file.write(piece)
                record.spooled_at = start
            self._file.seek(record.spooled_at + offset)
            for at in range(0, len(out), CHUNK):
                out[at : at + CHUNK] = self._file.read(min(CHUNK, len(out) - at))

    def close(self) -> None:
        with self._lock:
            super().close()
            self._file.close()
