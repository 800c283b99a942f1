"""The records of a zip file as storages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import filterfalse
from operator import methodcaller
from struct import Struct
from typing import TYPE_CHECKING, Any

from zlib_ng.zlib_ng import crc32

from tensorkeep.core import limits
from tensorkeep.core.tensors.dtypes import UINT8, DType
from tensorkeep.core.tensors.storage import (
    LostStorage,
    MemoryStorage,
    MetaStorage,
    Storage,
    SwappedStorage,
)
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import MOST_CHECKED_WHOLE, ChunkCheckedStorage, ChunkSums, StoredRange
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.directory import Record, ZipListing
from tensorkeep.formats.zip.layout import CHUNK_TABLE, LOCAL, ChunkTable
from tensorkeep.pickling.torch_reading import storage_dtype, storage_name, text

if TYPE_CHECKING:
    from tensorkeep.formats.inflate import Spool

_LOCAL_SIZE = LOCAL.size
_LONGEST_HEADER = _LOCAL_SIZE + 2 * 0xFFFF
_READ_WITH_HEADER = 64 << 10  # up to here, a copy costs less than a second read
_unpack_header = Struct("<4s22xHH").unpack_from  # the fields of `LOCAL` that lead to the bytes
_is_folder = methodcaller("endswith", b"/")


class TorchZip:
    """A zip file as torch lays it out: records under one root folder, some of them storages."""

    def __init__(self, listed: ZipListing, root: bytes) -> None:
        self.records = Records(listed.source)
        self.big_endian = False
        self.structure_bytes = 0  # of the records that `read` has taken
        self._listed = dict(zip(listed.paths, listed.records, strict=True))
        self._storages: dict[bytes, Storage] = {}
        self._root = root
        self.checksummed = True  # whether each record that was asked for and is there has one
        if len(self._listed) < len(listed.paths):
            for path, count in Counter(filterfalse(_is_folder, listed.paths)).items():
                if count > 1:
                    raise CorruptError(f"the zip has two records named {_text(path)!r:.200}")
        for path in filter(_is_folder, listed.paths):
            self._listed.pop(path, None)
        self._unused = dict(self._listed)
        if table := self._listed.get(root + CHUNK_TABLE):
            self.records.use_chunk_table(table)

    def __contains__(self, name: str) -> bool:
        return self._path(name) in self._unused

    @cached_property
    def has_code(self) -> bool:
        return any(path.startswith(self._root + b"code/") for path in self._listed)

    def size_of(self, name: str) -> int | None:
        record = self._listed.get(self._path(name))
        return None if record is None else record.size

    def end_of(self, name: str) -> int:
        """Where the bytes of a record end in the file, or 0 if they are not stored as they are."""
        storage = self.records.storage(self._listed[self._path(name)])
        return storage.start + storage.nbytes if isinstance(storage, StoredRange) else 0

    def read(self, name: str) -> bytes:
        """The checked bytes of a record that is not a storage."""
        data = self._checked(name, record := self._unused.pop(self._path(name), None))
        self.structure_bytes += record.stored_size if record and name != "byteorder" else 0
        return data

    def peek(self, name: str) -> bytes:
        """As `read`, but the record still counts as unused."""
        return self._checked(name, self._unused.get(self._path(name)))

    def _checked(self, name: str, record: Record | None) -> bytes:
        if record is None:
            raise CorruptError(f"the zip lacks its record {name!r:.200}", "Fetch the file again")
        try:
            storage = self.records.storage(record)
            if type(storage) is LostStorage:
                storage.verify()
            if not record.crc and record.size:
                self.checksummed &= storage.checksummed
            return storage.read()
        except CorruptError as error:
            raise CorruptError(
                f"the record {name!r} is damaged: {error.cause}", "Fetch the file again"
            ) from None

    def storage(self, name: str, dtype: DType | None, count: int, location: str) -> Storage:
        """The record of this name, which should hold `count` elements."""
        nbytes = count * dtype.itemsize if dtype else count
        key = self._path(name)
        if (known := self._storages.get(key)) is not None:
            if (known.dtype or UINT8) is (dtype or UINT8):
                return known
            if known.nbytes or nbytes:
                raise ValueError(f"the storage {name!r} is declared with two element types")
            return MemoryStorage(memoryview(b""), location, dtype)  # stock allows it when empty
        record = self._unused.pop(key, None)
        storage: Storage
        if record is None:
            storage = LostStorage(nbytes, location, dtype, f"its record {name!r} is missing")
        # TorchScript gives a meta storage an empty record.
        elif location == "meta" and not record.size and nbytes < 1 << 62:
            storage = MetaStorage(nbytes)
            storage.dtype = dtype
        # Stock rounds the count down where a storage is not a whole number of elements.
        elif not 0 <= record.size - nbytes < (dtype.itemsize if dtype else 1):
            cause = f"its record {name!r} has {record.size:,} bytes where {nbytes:,} are declared"
            storage = LostStorage(max(nbytes, 0), location, dtype, cause)
        else:
            storage = self.records.storage(record, location, dtype)
            if not record.crc and record.size and type(storage) is not LostStorage:
                self.checksummed &= storage.checksummed
            if self.big_endian and type(storage) is not LostStorage:
                storage = SwappedStorage(storage)
        self._storages[key] = storage
        return storage

    def persistent_loader(self, folder: str) -> Callable[[Any], Storage]:
        def load(identity: Any) -> Storage:
            if type(identity) is not tuple or len(identity) != 5:
                raise TypeError("a persistent id does not describe a storage")
            tag, storage_class, key, location, count = identity
            if tag != "storage" and text(tag) != "storage":
                raise TypeError("a persistent id does not describe a storage")
            if type(count) is not int or not 0 <= count < 1 << 64:
                raise TypeError("a storage's size is not a 64-bit number")
            if not (type(key) is type(location) is str and len(key) + len(location) < 256):
                key, location = storage_name(key), storage_name(location)
            return self.storage(folder + key, storage_dtype(storage_class), count, location)

        return load

    def unused(self) -> list[Record]:
        return list(self._unused.values())

    def rest(self) -> dict[str, Storage]:
        """Records that nothing has used. Those outside the root folder get a leading `../`."""
        return {
            _text(name[len(self._root) :] if name.startswith(self._root) else b"../" + name): (
                self.records.storage(record)
            )
            for name, record in self._unused.items()
        }

    def _path(self, name: str) -> bytes:
        return self._root + name.encode("utf-8", "surrogatepass").replace(b"\\", b"/")


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


class Records(Source):
    """Makes storages of one file's records. Closing it frees what was inflated."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name, 0)
        self._source = source
        self._inflated = 0
        self._spool: Spool | None = None
        self._table: ChunkTable | None = None

    def use_chunk_table(self, record: Record) -> None:
        if record.method == layout.STORED:  # if it was deflated, so were the storages
            self._table = ChunkTable(self.storage(record))

    def storage(self, record: Record, location: str = "cpu", dtype: DType | None = None) -> Storage:
        header, name, method, recorded, stored_size, size, limit = record
        source = self._source
        end = limit if limit < source.size else source.size
        room = end - header - _LOCAL_SIZE - len(name)
        if stored_size > room:
            cause = f"its record has room for {max(room, 0):,} of {record.stored_size:,} bytes"
            return LostStorage(record.size, location, dtype, cause)
        # Stock writes 0 where it skips the checksum. Real data can have that too, so it must pass.
        if method == layout.STORED and size == stored_size:
            return _Stored(source, record, end, location, dtype, recorded or None, self._table)
        if record.method == layout.STORED:
            return LostStorage(record.size, location, dtype, "its record has two different sizes")
        if record.method != layout.DEFLATED:
            raise FormatError(
                f"a record is compressed by zip method {record.method}, which torch does not use",
                "Unpack the file and zip it again with deflate or no compression",
            )
        self._inflated += record.size
        limits.check_expansion(self._source.stored_size, self._inflated, "its deflated records")
        from tensorkeep.formats.inflate import DeflatedRecord, Spool

        self._spool = self._spool or Spool(self.name)
        raw = _Stored(source, record, end, location, None, None, None)
        return DeflatedRecord(raw, size, recorded, dtype, self._spool)

    def close(self) -> None:
        super().close()
        if self._spool:
            self._spool.close()


def has_header(source: Source, record: Record) -> bool:
    """Whether the record begins where the directory says, and has the same name there."""
    header = source.peek(min(record.header, source.size), LOCAL.size + len(record.name))
    return header.startswith(layout.LOCAL_MARK) and header[LOCAL.size :] == record.name


class _Stored(StoredRange):
    __slots__ = ("_chunks", "_name", "_start", "_table")
    _start: int | None
    _chunks: tuple[ChunkSums, bytearray] | None

    def __init__(
        self,
        source: Source,
        record: Record,
        end: int,
        location: str,
        dtype: DType | None,
        crc: int | None,
        table: ChunkTable | None,
    ) -> None:
        """It sets what `StoredRange` would, since a call costs much with very many records."""
        low, self._name, _, _, size, _, _ = record
        self.source, self.low, self.nbytes = source, low, size
        self.location, self.dtype, self.crc, self._table = location, dtype, crc, table
        self.high = end if end < low + size + _LONGEST_HEADER else low + size + _LONGEST_HEADER
        self._found = self._start = self._chunks = None

    def read(self) -> bytes:
        if self.nbytes > _READ_WITH_HEADER:
            return super().read()
        window = self.source.window(self.low, self.high - self.low)
        start = self.find(window, 0)
        data = window[start : start + self.nbytes].tobytes()
        if self.crc is not None:
            self.confirm(crc32(data))
        return data

    def for_partial_reads(self) -> Storage:
        if self._chunks is None and self.crc is not None:
            sums: ChunkSums | None = ChunkSums(MOST_CHECKED_WHOLE, [self.crc])
            if self.nbytes > MOST_CHECKED_WHOLE:
                sums = self._table.sums_of(self.nbytes, self.crc) if self._table else None
            if sums:
                self._chunks = (sums, bytearray(len(sums.sums)))
        if self._chunks is None:
            return super().for_partial_reads()
        return ChunkCheckedStorage(self, *self._chunks)

    @property
    def start(self) -> int:
        if self._start is None:
            header = self.source.window(self.low, LOCAL.size + len(self._name))
            self._start = self.low + self.find(header, 0)
        return self._start

    def find(self, window: memoryview, at: int) -> int:
        mark, name_size, extra_size = _unpack_header(window, at)
        name_end = at + _LOCAL_SIZE + name_size
        start: int = name_end + extra_size
        if mark != layout.LOCAL_MARK or window[at + _LOCAL_SIZE : name_end] != self._name:
            raise self.damaged("its record's header is not where the zip's directory says")
        if start - at + self.nbytes > self.high - self.low:
            raise self.damaged("its record runs into the next one")
        return start
