"""Writes arrays back as the `.npy` or `.npz` file that they came from."""

from __future__ import annotations

from collections.abc import Mapping

from tensorkeep.core.progress import Progress
from tensorkeep.core.tensors.storage import DerivedStorage, MemoryStorage, Storage
from tensorkeep.core.tree.nodes import Node, is_array
from tensorkeep.errors import UnsavableError
from tensorkeep.files.output import Output
from tensorkeep.files.sinks import Sink
from tensorkeep.formats.zip.writer import ZipStream, stream_size
from tensorkeep.interop.numpy.header import Header
from tensorkeep.interop.numpy.npz import SUFFIX
from tensorkeep.pickling import numpy_arrays
from tensorkeep.pickling.numpy_arrays import Described
from tensorkeep.pickling.writer import write_pickle

_CONVERT = "`tensorkeep convert` writes a .pt file, which can hold it"


class NpyFile:
    def __init__(self, tree: Node, extras: Mapping[str, Storage]) -> None:
        if extras:
            raise UnsavableError("a .npy file has no place to say what was lost", "Fetch it again")
        self._content = _content("", tree)
        self.size = self._content.nbytes

    def write(self, sink: Sink, progress: Progress = False) -> None:
        with Output(sink, self.size, progress) as output:
            output.copy(self._content)


class NpzFile:
    """Its records are stored, and aligned so that they can be mapped."""

    def __init__(self, tree: Node, extras: Mapping[str, Storage]) -> None:
        records = {f"{key}{SUFFIX}": _content(key, node) for key, node in tree.items()}
        self._records = [(name.encode(), each) for name, each in {**records, **extras}.items()]
        self.size = stream_size(self._records)

    def write(self, sink: Sink, progress: Progress = False) -> None:
        with Output(sink, self.size, progress) as output:
            stream = ZipStream(output)
            for name, storage in self._records:
                stream.add(name, storage)
            stream.finish()


def _content(path: str, node: Node) -> Storage:
    """The bytes of a `.npy` file of `node`."""
    if is_array(node) and node.dtype in numpy_arrays.TYPE_CODES:
        order = ">" if node.array.big_endian else "<" if node.dtype.itemsize > 1 else "|"
        descr = order + numpy_arrays.TYPE_CODES[node.dtype]
        header = Header(descr, numpy_arrays.is_fortran(node), node.shape)
        return _AfterHeader(header, numpy_arrays.saved_bytes(node))
    if described := Described.of(node):
        data, descr, shape, fortran = described
        return _AfterHeader(Header(descr, fortran, shape), MemoryStorage(memoryview(data)))
    if numpy_arrays.calls(node, numpy_arrays.RECONSTRUCT) and type(node.state) is tuple:
        pickled = write_pickle(node, protocol=4)
        if not pickled.storages and len(node.state) == 5 and numpy_arrays.are_counts(node.state[1]):
            header = Header("|O", False, node.state[1])
            return _AfterHeader(header, MemoryStorage(memoryview(pickled.data)))
    what = f"arrays of {node.dtype}" if is_array(node) else "anything but numpy's own arrays"
    raise UnsavableError(f"numpy's files cannot hold {what}", _CONVERT, paths=[path])


class _AfterHeader(DerivedStorage):
    __slots__ = ("_header",)

    def __init__(self, header: Header, data: Storage) -> None:
        self._header = header.encode()
        super().__init__(data, len(self._header) + data.nbytes)

    def read_into(self, offset: int, out: memoryview) -> None:
        start = self._header[offset : offset + len(out)]
        out[: len(start)] = start
        if len(start) < len(out):
            self.parent.read_into(max(offset - len(self._header), 0), out[len(start) :])
