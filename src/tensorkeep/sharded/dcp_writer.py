"""Lays a tree out as a checkpoint of `torch.distributed.checkpoint`, without torch."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterator, Mapping

from tensorkeep.core.compaction import compact
from tensorkeep.core.limits import Budget
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.nodes import Call, Global, Node, is_array, is_tensor
from tensorkeep.core.tree.paths import walk
from tensorkeep.errors import UnsavableError
from tensorkeep.files.sinks import Sink
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.writer import write_pickle
from tensorkeep.sharded.dcp import Extent, extent_of, fields_of, sealed
from tensorkeep.values.stream import sliced

_PACKAGE = "torch.distributed.checkpoint"
_SHARD_BYTES = 32 << 20  # stock reads a whole shard for any part of it


class DataFile:
    """The one file of shards, which is to be called `name`. `index` goes into `.metadata`."""

    def __init__(self, tree: Node, name: str) -> None:
        if not isinstance(tree, dict):
            raise UnsavableError("a distributed checkpoint is a dict", "Choose one with --key")
        self._name, self.size = name, 0
        self.entries: dict[str, Node] = {}
        self._shards: list[ZipFile] = []
        self._places: dict[Call, Call] = {}
        described, paths = {}, {}
        for path, value in _flattened(tree):
            if (name := ".".join(map(str, path))) in paths:
                cause = f"two values have the path {name!r}"
                raise UnsavableError(cause, "Rename or drop one", paths=[name])
            self.entries[name], paths[name] = value, path
            described[name] = self._add(name, value)
        about = _record(
            "StorageMeta", checkpoint_id=None, save_id=str(uuid.uuid4()), load_id=None, modules=[]
        )
        metadata = _record(
            "Metadata", state_dict_metadata=described, planner_data=paths,
            storage_data=self._places, storage_meta=about, version="1.0.0",
        )  # fmt: skip
        self.index = sealed(write_pickle(metadata).data)

    def write(self, sink: Sink) -> None:
        meter, part = Meter(self.size, "writing"), _ShardSink(sink)
        for shard in self._shards:
            with meter.part(shard.size):
                shard.write(part)

    def _add(self, name: str, value: Node) -> Call:
        if not _is_torch_tensor(value):
            self._store(compact(value), fqn=name, index=None)
            return _record("BytesStorageMetadata")
        if type(value) is not Tensor or value.quantizer or value.is_meta or value.conj or value.neg:
            cause = f"{name!r} is not a plain dense tensor with values, so it cannot be sharded"
            raise UnsavableError(cause, "Leave it out with --drop", paths=[name])
        chunks = []
        for number, (offsets, shard) in enumerate(_shards(value)):
            shard = Tensor.contiguous(shard.row_major(), shard.dtype, shard.shape)
            self._store(shard, fqn=name, index=number, offset=_size(offsets))
            chunks.append(
                _record("ChunkStorageMetadata", offsets=_size(offsets), sizes=_size(shard.shape))
            )
        layout = Call(Global("torch.serialization", "_get_layout"), args=("torch.strided",))
        contiguous = Call(Global(f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"), args=(0,))
        properties = _record("TensorProperties")
        properties.state = (Global("torch", value.dtype.name), layout, False, contiguous, False)
        return _record(
            "TensorStorageMetadata", properties=properties, size=_size(value.shape), chunks=chunks
        )

    def _store(self, value: Node, **key: Node) -> None:
        self._shards.append(file := ZipFile.of(value))
        place = _place(Extent(self._name, self.size, file.size))
        self._places[_record("MetadataIndex", **key)] = place
        self.size += file.size


def without_entries(
    index: bytes, names: Collection[str], moved: Mapping[Extent, Extent], added: dict[str, Extent]
) -> bytes:
    """An index that was read, less `names`, with the rest at new places and some values `added`.

    All else in it stays as it is, since its trainer may have put records of its own there.
    """
    metadata, _ = read_pickle(index, Reading(Budget(len(index))))
    tables, gone = fields_of(metadata), {*names, *added}
    described, stored = tables["state_dict_metadata"], tables["storage_data"]
    paths = tables["planner_data"] if type(tables.get("planner_data")) is dict else {}
    for name in gone:
        described.pop(name, None)
        paths.pop(name, None)
    for key, place in list(stored.items()):
        if fields_of(key)["fqn"] in gone:
            del stored[key]
        elif new := moved.get(extent_of(place)):
            fields_of(place).update(relative_path=new.file, offset=new.offset)
    for name, extent in added.items():
        described[name], paths[name] = _record("BytesStorageMetadata"), tuple(name.split("."))
        stored[_record("MetadataIndex", fqn=name, index=None)] = _place(extent)
    return write_pickle(metadata).data


class _ShardSink(Sink):
    """Keeps a shard's size from being taken for that of the file."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self.threadsafe = sink, sink.threadsafe

    def write(self, data: memoryview) -> None:
        self._sink.write(data)


def _flattened(tree: Node) -> Iterator[tuple[tuple[str | int, ...], Node]]:
    """As stock's planner, it enters dicts, and the lists that have a tensor or a dict in them."""
    visits, entered = list(walk(tree)), set()
    for visit in reversed(visits):
        if isinstance(visit.value, dict):
            entered.add(id(visit.value))
        is_deep = id(visit.value) in entered or _is_torch_tensor(visit.value)
        if is_deep and visit.parent and type(visit.parent.value) is list:
            entered.add(id(visit.parent.value))
    paths: dict[int, tuple[str | int, ...]] = {id(visits[0]): ()}
    for visit in visits[1:]:
        if (above := paths.get(id(visit.parent))) is not None and visit.child.role != "key":
            key = visit.child.key
            path = (*above, key if type(visit.child.holder) is list else str(key))
            if id(visit.value) in entered and visit.entered:
                paths[id(visit)] = path
            else:
                yield path, visit.value


def _is_torch_tensor(node: Node) -> bool:
    return is_tensor(node) and not is_array(node)


def _shards(tensor: Tensor) -> Iterator[tuple[Shape, Tensor]]:
    """Runs of rows, each with its offsets."""
    if tensor.nbytes <= _SHARD_BYTES:
        yield (0,) * len(tensor.shape), tensor
        return
    rows = tensor.shape[0]
    step = max(_SHARD_BYTES * rows // tensor.nbytes, 1)
    for start in range(0, rows, step):
        offsets = (start, *[0] * (len(tensor.shape) - 1))
        yield offsets, sliced(tensor, 0, start, min(start + step, rows))


def _record(kind: str, **fields: Node) -> Call:
    return Call(Global(f"{_PACKAGE}.metadata", kind), "new", state=fields or None)


def _place(extent: Extent) -> Call:
    state = dict[str, Node](relative_path=extent.file, offset=extent.offset, length=extent.length)
    return Call(Global(f"{_PACKAGE}.filesystem", "_StorageInfo"), "new", state=state)


def _size(shape: Shape) -> Call:
    return Call(Global("torch", "Size"), args=(shape,))
