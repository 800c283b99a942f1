"""Makes numpy arrays of a tree's tensors, with torch absent."""

from __future__ import annotations

import mmap
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core import limits
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.dtypes import DTYPES, UINT8
from tensorkeep.core.tensors.sparse import PartReader, add_entries, index_fault
from tensorkeep.core.tensors.storage import (
    MemoryStorage,
    MetaStorage,
    Storage,
    WindowStorage,
    unpacked,
)
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor, flat_view
from tensorkeep.core.tree.copier import Steps
from tensorkeep.core.tree.nodes import Call, Table
from tensorkeep.files.filling import fill
from tensorkeep.files.sources import FileSource
from tensorkeep.frameworks.arrays import in_saved_byte_order, strided_array
from tensorkeep.frameworks.materialize import Materializer, mappable, roots
from tensorkeep.frameworks.stand_ins import MetaArray, StandIn

Array = NDArray[Any]


class NumpyMaterializer(Materializer):
    """Strided tensors become views that share memory as they did. Other layouts become dense."""

    def read(self, table: Table, *, verify: bool = True, mapped: bool = False) -> None:
        """Bring the storages of the tree into memory."""
        self._buffers: dict[Storage, Array] = {}
        maps: dict[FileSource, Array] = {}
        unread = []
        for storage, views in roots(table).items():
            if mapped and (place := mappable(storage, views)):
                source, start = place
                if source not in maps:
                    whole = mmap.mmap(source.fd, source.size, access=mmap.ACCESS_COPY)
                    maps[source] = np.frombuffer(whole, np.uint8)
                self._buffers[storage] = maps[source][start : start + storage.nbytes]
            elif type(storage) is not MetaStorage:
                self._buffers[storage] = np.empty(storage.nbytes, np.uint8)
                unread.append((storage, self._buffers[storage].data))
        meter = Meter(sum(storage.nbytes for storage, _ in unread), "reading")
        fill(unread, verify=verify, meter=meter)

    def read_arrays(self, arrays: list[Tensor], **options: Any) -> dict[int, Array]:
        """Arrays that are still in their file, by the ids of their nodes. See `read`."""
        self.read(Table(arrays, [], [], []), **options)
        return {id(node): in_saved_byte_order(self._view(node), node) for node in arrays}

    def as_key(self, container: Any, key: Any) -> Any:
        return super().as_key(container, _hashable(key))

    def fill(self, copy: Call, source: Call) -> Steps:
        yield from super().fill(copy, source)
        copy.entries = [(_hashable(key), value) for key, value in copy.entries]

    def make_storage(self, node: Storage) -> Any:
        if type(node) is MetaStorage:
            return MetaArray(flat_view(node))
        root, start = (node.parent, node.start) if type(node) is WindowStorage else (node, 0)
        dtype = (node.dtype or UINT8).numpy
        return np.frombuffer(self._buffers[root], dtype, node.nbytes // dtype.itemsize, start)

    def make_tensor(self, node: AnyTensor) -> Any:
        if any(view.is_meta for view in node.views()):
            return MetaArray(node)
        if isinstance(node, Composite):
            return self._composite(node)
        if not (node.quantizer or node.conj or node.neg):
            return self._view(node)
        self._grow(node.storage, node.nbytes, "a tensor, once resolved,")
        if node.quantizer:
            return self._dequantized(node)
        values = np.conjugate(self._view(node)) if node.conj else self._view(node)
        return np.asarray(np.negative(values) if node.neg else values)

    def _grow(self, storage: Storage, size: int, what: str) -> None:
        limits.check_expansion(storage.nbytes, size, what)
        self._budget.spend_bytes(size)

    def _view(self, tensor: Tensor) -> Array:
        buffer, per_byte = self._buffers[tensor.storage], tensor.dtype.per_byte
        if per_byte > 1 and 0 not in tensor.shape:
            self._budget.spend_bytes(len(buffer))
            buffer = unpacked(buffer, per_byte)
        return strided_array(tensor, buffer)

    def _dequantized(self, tensor: Tensor) -> Array:
        quantizer: Any = tensor.quantizer
        scale, zero_point = quantizer.scale, quantizer.zero_point
        if quantizer.axis is not None:
            along = [-1 if axis == quantizer.axis else 1 for axis in range(len(tensor.shape))]
            scale, zero_point = (self._view(part).reshape(along) for part in (scale, zero_point))
        else:
            scale = np.float32(scale)
        return np.asarray((self._view(tensor).astype(np.float64) - zero_point) * scale, np.float32)

    def _composite(self, tensor: Composite) -> Array | list[Array]:
        parts = {name: self.make_tensor(part) for name, part in tensor.parts.items()}
        values, stored = parts.pop("values"), tensor.parts["values"]
        if fault := index_fault(tensor, parts, self._budget):
            raise stored.storage.damaged(fault)
        if tensor.layout == "nested":
            self._budget.spend(parts["offsets"].size)
            rows = zip(*(np.atleast_1d(part).tolist() for part in parts.values()), strict=False)
            return [
                self._view(Tensor(stored.storage, stored.dtype, tuple(sizes), tuple(steps), offset))
                for sizes, steps, offset in rows
            ]
        size = max(prod(tensor.shape) * values.itemsize, values.nbytes)
        self._grow(stored.storage, size, "a sparse tensor, made dense,")
        dense = np.zeros(tensor.shape, values.dtype)
        readers = {name: _reader(part) for name, part in (parts | {"values": values}).items()}
        add_entries(tensor, readers, dense.reshape(-1))
        return dense


class _Key(StandIn, np.ndarray):
    """Hashed by identity, as the tensor was: an optimizer keeps its state by parameter."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def _saved_as_(self) -> Tensor:
        """No loader could make a key of an array."""
        storage = MemoryStorage(memoryview(self.tobytes()))
        return Tensor.contiguous(storage, DTYPES[self.dtype.name], self.shape)


def _hashable(key: Any) -> Any:
    return key.view(_Key) if type(key) is np.ndarray else key


def _reader(array: Array) -> PartReader:
    flat = array.reshape(-1)
    return lambda start, stop: flat[start:stop]
