"""The members of a tar file, and the tar that `torch.save` wrote until early 2017."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from tensorkeep.core import limits
from tensorkeep.core.tensors.dtypes import BY_STORAGE_CLASS, UINT8
from tensorkeep.core.tensors.storage import LostStorage, MemoryStorage, Storage, WindowStorage
from tensorkeep.core.tensors.views import MOST_DIMS, Tensor
from tensorkeep.core.tree.nodes import Global, Node, expect
from tensorkeep.errors import CorruptError, TruncatedError
from tensorkeep.files.sources import SliceSource, Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.legacy import PickleCursor
from tensorkeep.pickling.torch_reading import storage_dtype, text

BLOCK = tarfile.BLOCKSIZE
_LONGEST_EXTENSION = 16 * BLOCK
_PAX_FIELD = re.compile(rb"^\d+ (size(?==\d{1,19}$)|path|linkpath|GNU\.sparse\.\w+)=(.*)$", re.M)
_GNU_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_NEEDED = ("storages", "tensors", "pickle")
_MOST_MEMBERS = 32  # torch writes four
_CUT = "the file is truncated before its bytes end"


class TarMember(NamedTuple):
    header: tarfile.TarInfo  # with what the headers before it add
    start: int  # of its bytes

    @property
    def end(self) -> int:
        """Of its last block."""
        return self.start + self.header.size + -self.header.size % BLOCK


def tar_members(source: Source) -> Iterator[TarMember]:
    """In order, up to the closing block of zeros. Damage is raised when it is reached.

    `tarfile` itself would believe any size, or any chain of headers.
    """
    offset, budget = 0, limits.Budget(source.stored_size)
    extended: dict[str, str] = {}  # what the next member's own header has no room for
    while any(block := source.read(offset, BLOCK)):
        budget.spend(96)
        header = _parse(block, offset)
        member = TarMember(header, offset + BLOCK)
        if header.type in (tarfile.XHDTYPE, *_GNU_FIELDS):
            data = source.peek(member.start, min(header.size, _LONGEST_EXTENSION))
            extended |= _extension(header.type, data)
        elif header.type != tarfile.XGLTYPE:
            _extend(header, extended)
            extended = {}
            yield member
        offset = member.end


def _parse(block: bytes, offset: int) -> tarfile.TarInfo:
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError as error:
        raise CorruptError(f"the tar header at byte {offset:,} is damaged: {error}") from None
    if header.size < 0:
        raise CorruptError(f"the tar header at byte {offset:,} has a negative size")
    return header


def _extension(kind: bytes, data: bytes) -> dict[str, str]:
    if kind in _GNU_FIELDS:
        fields = [(_GNU_FIELDS[kind].encode(), data.partition(b"\0")[0])]
    else:
        fields = _PAX_FIELD.findall(data)
    return {key.decode(): value.decode("utf-8", "surrogateescape") for key, value in fields}


def _extend(header: tarfile.TarInfo, fields: dict[str, str]) -> None:
    header.name = fields.get("GNU.sparse.name", fields.get("path", header.name))
    header.linkname = fields.get("linkpath", header.linkname)
    header.size = int(fields.get("size", header.size))
    if any(key.startswith("GNU.sparse.") for key in fields):
        header.type = tarfile.GNUTYPE_SPARSE
    if header.isdir() or header.islnk() or header.issym():
        header.size = 0


class TarListing(NamedTuple):
    source: Source
    members: dict[str, tuple[int, int]]  # the offset and size of each

    @property
    def telling_names(self) -> list[str]:
        return list(self.members)


def read_listing(listed: TarListing, options: ReadOptions) -> Document | None:
    source, members = listed
    if "sys_info" not in members and not members.keys() >= {*_NEEDED}:
        return None
    for name in _NEEDED:
        if name not in members:
            raise CorruptError(f"the tar lacks its member {name!r}", "Fetch the file again")
    reading = options.reading(source)

    @contextmanager
    def member(name: str) -> Iterator[PickleCursor]:
        start, size = members[name]
        try:
            # From the start of the file, so that positions are the file's.
            yield PickleCursor(
                SliceSource(source, 0, min(start + size, source.size)), reading, start
            )
        except (TypeError, ValueError, LookupError) as error:
            cause = "it refers to a missing key" if type(error) is KeyError else str(error)[:300]
            raise CorruptError(f"the tar's member {name!r} is damaged: {cause}") from None

    objects = _Objects(source)
    try:
        with member("storages") as cursor:
            objects.read_storages(cursor)
    except TruncatedError:
        if sum(members["storages"]) <= source.size:
            raise
        objects.cut = True
    with member("tensors") as cursor:
        objects.read_tensors(cursor)
    with member("pickle") as cursor:
        tree = cursor.pickle(objects.persistent)
    document = Document(catalog.TAR, tree, [source], reading)
    document.structure_bytes = members["pickle"][1] + members["tensors"][1]
    if objects.cut and not options.salvage:
        document.check()  # names the tensors, if any are lost
        source.require(*members["storages"])
    source.consumed(source.size)
    return document


class _Objects:
    """Storages and tensors by their keys, which were their addresses."""

    def __init__(self, source: Source) -> None:
        self.cut = False  # whether the file ends among the storages
        self._source = source
        self._storages: dict[int, Storage] = {}
        self._tensors: dict[int, Tensor] = {}

    def read_storages(self, cursor: PickleCursor) -> None:
        for _ in range(expect(cursor.pickle(), int, "the number of storages")):
            key, location, storage_class = expect(cursor.pickle(), tuple, "a storage")
            key, location = _key(key), expect(text(location), str, "a device")
            dtype = storage_dtype(storage_class)
            nbytes = cursor.numbers("<q")[0] * (dtype or UINT8).itemsize
            self._storages[key] = LostStorage(nbytes, location, dtype, _CUT)
            cursor.source.require(cursor.position, nbytes)
            self._storages[key] = StoredRange(
                self._source, cursor.position, nbytes, location, dtype
            )
            cursor.position += nbytes
        for view in expect(cursor.pickle(), list, "the list of views"):
            key, root_key, offset, count = map(_key, expect(view, tuple, "a view"))
            root = self._storages[root_key]
            size = (root.dtype or UINT8).itemsize
            self._storages[key] = WindowStorage(root, offset * size, count * size)

    def read_tensors(self, cursor: PickleCursor) -> None:
        for _ in range(expect(cursor.pickle(), int, "the number of tensors")):
            key, storage_key, tensor_class = expect(cursor.pickle(), tuple, "a tensor")
            dtype = BY_STORAGE_CLASS[
                expect(tensor_class, Global, "a tensor's class").name.removesuffix("Tensor")
            ]
            (dims,) = cursor.numbers("<i4x")
            if not 0 <= dims <= MOST_DIMS:
                raise ValueError(f"a tensor has {dims:,} dimensions")
            shape, strides = cursor.numbers(f"<{dims}q"), cursor.numbers(f"<{dims}q")
            (offset,) = cursor.numbers("<q")
            if not dims:  # no dimensions meant no elements then
                tensor = Tensor(MemoryStorage(memoryview(b"")), dtype, (0,), (1,))
            elif self.cut and _key(storage_key) not in self._storages:
                tensor = Tensor(LostStorage(0, "cpu", dtype, _CUT), dtype, shape, strides, offset)
                tensor.storage.nbytes = max(tensor.end, 0)
            else:
                storage = self._storages[_key(storage_key)]
                tensor = Tensor.on(storage, storage.dtype or dtype, shape, strides, offset)
            self._tensors[_key(key)] = tensor

    def persistent(self, identity: Node) -> Node:
        if type(identity) is tuple:  # a class, with its source code as it was then
            saved_class: Node = identity[0]
            return saved_class
        key = _key(identity)
        if key in self._tensors:
            return self._tensors[key]
        if self.cut:
            return self._storages.setdefault(key, LostStorage(0, "cpu", None, _CUT))
        return self._storages[key]


def _key(key: Node) -> int:
    key = text(key)
    return int(key) if type(key) is str else expect(key, int, "a key")


def list_members(source: Source, options: ReadOptions) -> TarListing:
    """The first members, which are enough to tell a checkpoint from an archive."""
    listed = TarListing(source, {})
    try:
        for header, start in islice(tar_members(source), _MOST_MEMBERS):
            if header.isreg():
                listed.members[header.name.removeprefix("./")] = (start, header.size)
            if listed.members.keys() >= {*_NEEDED}:
                break
    except CorruptError:
        if not listed.members or listed.members.keys() & {"sys_info", *_NEEDED}:
            raise
    return listed
