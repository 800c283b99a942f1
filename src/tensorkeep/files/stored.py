"""Storages that are a range of a source."""

from __future__ import annotations

from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import Origin, Storage
from tensorkeep.files.sources import Source


class StoredRange(Storage):
    """Bytes that lie in a source just as they do in memory.

    They are somewhere between `low` and `high`. A format that has a header in front of them
    overrides `find`, so that opening a file need not read every header.
    """

    __slots__ = ("_found", "crc", "high", "low", "source")

    def __init__(
        self,
        source: Source,
        start: int,
        nbytes: int,
        location: str = "cpu",
        dtype: DType | None = None,
        crc: int | None = None,
    ) -> None:
        self.nbytes = nbytes
        self.location = location
        self.dtype = dtype
        self.source = source
        self.low = start
        self.high = start + nbytes
        self.crc = crc
        self._found: int | None = None  # the CRC-32 of its bytes when they were last read

    @property
    def origin(self) -> Origin:
        return self.source.origin

    @property
    def start(self) -> int:
        """The offset of the first byte in the source."""
        return self.low

    def find(self, window: memoryview, at: int) -> int:
        """The first byte's index in a `window` of the source that has byte `low` at index `at`."""
        return at

    def read_into(self, offset: int, out: memoryview) -> None:
        self.source.read_into(self.start + offset, out)

    @property
    def checksummed(self) -> bool:
        return self.crc is not None

    @property
    def confirmed_crc(self) -> int | None:
        return self._found if self.crc in (None, self._found) else None

    def confirm(self, crc: int) -> None:
        self._found = crc
        if self.crc is not None and crc != self.crc:
            raise self.damaged(checksum_failure(crc, self.crc))

    def verify(self) -> None:
        """Many tensors may lie in one large record, so it is read once, sound or not."""
        if self._found is None:
            super().verify()
        else:
            self.confirm(self._found)


def checksum_failure(found: int, recorded: int) -> str:
    return f"its bytes have CRC-32 {found:08x}, but {recorded:08x} was recorded"
