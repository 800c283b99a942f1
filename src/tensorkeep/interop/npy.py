"""Reads and writes numpy's `.npy` file, whose tree is its one array. numpy is not imported."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import (
    DerivedStorage,
    LostStorage,
    MemoryStorage,
    Storage,
    SwappedStorage,
)
from tensorkeep.core.tensors.views import ArrayForm, Tensor
from tensorkeep.core.tree.nodes import Node, is_array
from tensorkeep.errors import CorruptError, FormatError, UnsavableError
from tensorkeep.files.output import Output
from tensorkeep.files.sinks import Sink
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.catalog import Annex
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.legacy import PickleCursor, embedded_storages
from tensorkeep.pickling import numpy_arrays
from tensorkeep.pickling.numpy_arrays import (
    BY_TYPE_CODE,
    Described,
    are_counts,
    array_on,
    item_size,
)
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.writer import write_pickle

MARK = b"\x93NUMPY"
_LENGTH_AT = len(MARK) + 2  # after the version
_LONGEST = 1 << 16
_ALIGNMENT = 64
_PYTHON_2_LONG = re.compile(r"(?<=\d)L(?=[,)])")
_CONVERT = "`tensorkeep convert` writes a .pt file, which can hold it"


def read(source: Source, options: ReadOptions) -> Document:
    header, raw = read_header(partial(source.peek, 0))
    reading, start, size = options.reading(source), len(raw), header.data_bytes
    if size is None:
        cursor = PickleCursor(source, reading, start)
        tree, end = cursor.pickle(makers=embedded_storages(reading)), cursor.position
    else:
        end = start + size
        data: Storage = StoredRange(source, start, size)
        if options.salvage and end > source.size:
            data, end = LostStorage(size, "cpu", None, "the file ends before it does"), source.size
        source.require(start, end - start)
        tree = array_node(header, data, reading)
    source.consumed(end)  # numpy.save may be called again on one open file
    return Document(
        catalog.NPY,
        tree,
        [source],
        reading,
        structure_bytes=start if tensor_dtype(header) else end,
        trailing_bytes=source.size - end,
    )


class NpyHeader(NamedTuple):
    """A Python literal with the type, order and shape of the array."""

    descr: Any  # such as "<f4", or a list of fields
    fortran: bool
    shape: tuple[int, ...]

    @property
    def data_bytes(self) -> int | None:
        """None for an array with objects, whose data is a pickle."""
        size = item_size(self.descr)
        return None if size is None else size * prod(self.shape)

    def encode(self) -> bytes:
        text = repr({"descr": self.descr, "fortran_order": self.fortran, "shape": self.shape})
        version, width = (1, 2) if text.isascii() and len(text) < _LONGEST // 2 else (3, 4)
        data = text.encode()
        data += b" " * (-(_LENGTH_AT + width + len(data) + 1) % _ALIGNMENT) + b"\n"
        return MARK + bytes([version, 0]) + len(data).to_bytes(width, "little") + data


def read_header(first_bytes: Callable[[int], bytes]) -> tuple[NpyHeader, bytes]:
    """The header and its bytes. `first_bytes` gives up to so many from the start of the file."""
    start = first_bytes(_LENGTH_AT + 4)
    if not start.startswith(MARK) or len(start) < _LENGTH_AT + 4:
        raise _damaged("it does not begin as a .npy file does")
    if (version := start[len(MARK)]) not in (1, 2, 3):
        raise FormatError(f"it is of version {version} of the .npy format", "Use numpy.load")
    text_at = _LENGTH_AT + (2 if version == 1 else 4)
    size = text_at + int.from_bytes(start[_LENGTH_AT:text_at], "little")
    if size > text_at + _LONGEST or len(raw := first_bytes(size)) < size:
        raise _damaged(f"it claims to have {size:,} bytes")
    try:
        return _parse(raw[text_at:].decode("utf-8" if version == 3 else "latin-1")), raw
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
        raise _damaged(f"{error!s:.100}") from None


def _parse(text: str) -> NpyHeader:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about escapes in damaged text
        fields = ast.literal_eval(_PYTHON_2_LONG.sub("", text).strip())
    match fields:
        case {"descr": descr, "fortran_order": bool(fortran), "shape": shape} if are_counts(shape):
            item_size(descr)
            return NpyHeader(descr, fortran, shape)
    raise ValueError("it lacks a type, an order or a shape")


def _damaged(cause: str) -> CorruptError:
    return CorruptError(f"an array's header is damaged: {cause}", "Fetch the file again")


def tensor_dtype(header: NpyHeader) -> DType | None:
    """None for text, times, records and objects."""
    return BY_TYPE_CODE.get(header.descr.lstrip("<>|=")) if type(header.descr) is str else None


def array_node(header: NpyHeader, data: Storage, reading: Reading) -> Node:
    """An array of numbers stays in the file. Any other is read now, and objects are only parsed."""
    if dtype := tensor_dtype(header):
        data.dtype = dtype
        is_big_endian = header.descr.startswith(">") and dtype.itemsize > 1
        if is_big_endian and type(data) is not LostStorage:
            data = SwappedStorage(data)
        form = ArrayForm(numpy_arrays.installed_core(), is_big_endian)
        return array_on(data, dtype, header.shape, form, fortran=header.fortran)
    data.verify()
    if header.data_bytes is None:
        return read_pickle(data.read(), reading, makers=embedded_storages(reading))[0]
    return Described(data.read(), header.descr, header.shape, header.fortran).call()


def lay_out(tree: Node, annex: Annex) -> NpyFile:
    return NpyFile(tree, annex.extras)


class NpyFile:
    def __init__(self, tree: Node, extras: Mapping[str, Storage]) -> None:
        if extras:
            raise UnsavableError("a .npy file has no place to say what was lost", "Fetch it again")
        self._content = npy_content("", tree)
        self.size = self._content.nbytes

    def write(self, sink: Sink) -> None:
        with Output(sink, self.size) as output:
            output.copy(self._content)


def npy_content(path: str, node: Node) -> Storage:
    """The bytes of a `.npy` file of `node`."""
    if type(node) is Tensor and node.array and node.dtype in numpy_arrays.TYPE_CODES:
        order = ">" if node.array.big_endian else "<" if node.dtype.itemsize > 1 else "|"
        descr = order + numpy_arrays.TYPE_CODES[node.dtype]
        header = NpyHeader(descr, numpy_arrays.is_fortran(node), node.shape)
        return _AfterHeader(header, numpy_arrays.saved_bytes(node))
    if described := Described.of(node):
        data, descr, shape, fortran = described
        return _AfterHeader(NpyHeader(descr, fortran, shape), MemoryStorage(memoryview(data)))
    if numpy_arrays.calls(node, numpy_arrays.RECONSTRUCT) and type(node.state) is tuple:
        pickled = write_pickle(node, protocol=4)
        if not pickled.storages and len(node.state) == 5 and numpy_arrays.are_counts(node.state[1]):
            header = NpyHeader("|O", False, node.state[1])
            return _AfterHeader(header, MemoryStorage(memoryview(pickled.data)))
    what = f"arrays of {node.dtype}" if is_array(node) else "anything but numpy's own arrays"
    raise UnsavableError(f"numpy's files cannot hold {what}", _CONVERT, paths=[path])


class _AfterHeader(DerivedStorage):
    __slots__ = ("_header",)

    def __init__(self, header: NpyHeader, data: Storage) -> None:
        self._header = header.encode()
        super().__init__(data, len(self._header) + data.nbytes)

    def read_into(self, offset: int, out: memoryview) -> None:
        start = self._header[offset : offset + len(out)]
        out[: len(start)] = start
        if len(start) < len(out):
            self.parent.read_into(max(offset - len(self._header), 0), out[len(start) :])
