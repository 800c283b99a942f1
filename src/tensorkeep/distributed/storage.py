"""The storage writer, storage reader and load planner for `torch.distributed.checkpoint`.

Each save writes files under new names, so the old checkpoint stays whole until one atomic
replacement of `.metadata` switches to the new one. Only then are the old files removed.
Without rename, that replacement is a copy, and a failure in it leaves the files of both.
"""

from __future__ import annotations

import errno
import io
import os
import pickle
import re
import secrets
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as stock
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.planner import LoadPlanner as AnyPlanner
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future
from zlib_ng.zlib_ng import crc32

from tensorkeep.api.load import load
from tensorkeep.api.realize import realize
from tensorkeep.api.save import dumps
from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.views import Tensor, element_span
from tensorkeep.core.tree.nodes import Node
from tensorkeep.distributed.in_place import block, copy_all
from tensorkeep.errors import (
    CorruptError,
    MismatchError,
    UnsafeError,
    UnsavableError,
    UsageError,
    about,
    listing,
)
from tensorkeep.files import places, system
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Path, StorageOptions, resolve
from tensorkeep.files.sinks import Sink
from tensorkeep.files.sources import MemorySource
from tensorkeep.files.temporary import locked
from tensorkeep.formats.opening import writable
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.frameworks.capture import capture, downloading
from tensorkeep.frameworks.gate import Trust
from tensorkeep.frameworks.torch import to_torch
from tensorkeep.frameworks.torch.accelerators import device_of
from tensorkeep.frameworks.torch.materialize import TorchMaterializer
from tensorkeep.interop.paths import open_folder
from tensorkeep.pickling.writer import Pickled, write_pickle
from tensorkeep.sharded.assembly import Chunk, coverage_fault
from tensorkeep.sharded.dcp import (
    METADATA,
    RANK_METADATA,
    DataFiles,
    Extent,
    Index,
    Sharded,
    index_names,
    naming_damage,
    read_indexes,
    read_shard,
    sealed,
)

_VERSION = "1.0.0"  # of stock's layout
_LEAST_WRITE = 1 << 20
_MOST_AHEAD = 128 << 20  # a planner may make a new tensor for each item that it is asked for
_Batch = list[tuple[WriteItem, Pickled | io.BytesIO]]
_DATA_FILE = re.compile(r"__\d+_[0-9a-f]+\.distcp")  # ours and stock's
_TORCH_SAVE = (b"PK\x03\x04", b"\x80\x02")  # how its files begin
_Wanted = dict[Extent, tuple[Chunk | None, list[ReadItem]]]
_Later = list[tuple[torch.Tensor, Tensor]]  # targets, and the shards to copy into them


class FolderStorage:
    """What the reader and the writer have in common: the folder that they are pointed at."""

    def __init__(self, path: Path, storage_options: StorageOptions) -> None:
        self._path = _folder_path(resolve(path, storage_options))
        self._options = storage_options

    @property
    def checkpoint_id(self) -> str:
        return places.name_of(self._path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return bool(places.path_of(checkpoint_id))

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._path = _folder_path(resolve(checkpoint_id, self._options))


def existing_folder(path: str) -> Folder:
    if (folder := open_folder(path)) is None:
        raise FileNotFoundError(errno.ENOENT, "There is no such folder", places.name_of(path))
    return folder


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _folder_path(path: Path) -> str:
    if not (text := places.path_of(path)):
        raise UsageError(f"a sharded checkpoint needs the path or URL of a folder, not {path!r}")
    return places.absolute(text)


class Writer(FolderStorage, StorageWriter):
    """Pass it as `storage_writer` to `dcp.save` or `dcp.async_save`. Stock reads what it writes.

    Everything is checksummed and synced. Whatever fails, the folder holds all of its previous
    checkpoint or all of the new one.

    Args:
        path: A folder or URL that all ranks share.
        storage_options: For fsspec, if `path` is a URL.
    """

    def __init__(self, path: Path, *, storage_options: StorageOptions = None) -> None:
        super().__init__(path, storage_options)
        self._replaced: list[str] = []  # the old shards, whose permissions limit the new ones'
        self._save_id = str(uuid.uuid4())

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self._save_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UsageError(
                "a commit needs to hear from all ranks, so use_collectives=False cannot be safe",
                "Leave it out",
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        places.make_folder(writable(self._path))
        names = () if places.is_remote(self._path) else sorted(_names_in(self._path))
        self._replaced = [places.child(self._path, n) for n in names if _DATA_FILE.fullmatch(n)]
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        # Only the rank: planners may cache this, and a file's name must never be used again.
        return [replace(plan, storage_data=rank) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        if plan.items:
            name = f"__{plan.storage_data}_{secrets.token_hex(8)}.distcp"
            path = places.child(self._path, name)
            opened = places.open_sink(path, durable=True, replaces=self._replaced)
            with about(self.checkpoint_id), opened as sink:
                file = _RankFile(name, sink)
                for batch in _batches(plan.items, planner):
                    results += file.add_all(batch)
                file.flush()
        return _finished(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        stored = {result.index: result.storage_data for rank in results for result in rank}
        metadata.storage_data, metadata.storage_meta = stored, self.storage_meta()
        metadata.version = _VERSION
        self._save_id = str(uuid.uuid4())
        files = {place.relative_path for place in stored.values()}
        _commit(self._path, sealed(pickle.dumps(metadata, 4)), files)


class _RankFile(Sink):
    """One rank's items, one after another. Small ones share a write."""

    def __init__(self, name: str, sink: Sink) -> None:
        self.threadsafe = sink.threadsafe
        self._name, self._sink = name, sink
        self._waiting = bytearray()
        self._size = 0

    def add_all(self, batch: _Batch) -> list[WriteResult]:
        shards = [data for _, data in batch if isinstance(data, Pickled)]
        with downloading([storage for shard in shards for storage in shard.storages]) as fetched:
            in_order = iter(fetched)
            for shard in shards:
                shard.storages[:] = islice(in_order, len(shard.storages))
            return [self._add(item, data) for item, data in batch]

    def _add(self, item: WriteItem, data: Pickled | io.BytesIO) -> WriteResult:
        place = _StorageInfo(self._name, self._size, 0)
        if isinstance(data, io.BytesIO):
            with data.getbuffer() as value:
                self.write(value)
                vars(place)["crc32"] = crc32(value)  # stock keeps the field, and ignores it
        else:
            ZipFile(data).write(self)
        place.length = self._size - place.offset
        return WriteResult(item.index, place.length, place)

    def write(self, data: memoryview) -> None:
        self._size += len(data)
        if len(self._waiting) + len(data) > _LEAST_WRITE:
            self.flush()
        if len(data) > _LEAST_WRITE:
            self._sink.write(data)
        else:
            self._waiting += data

    def flush(self) -> None:
        if self._waiting:
            self._sink.write(memoryview(self._waiting))
            self._waiting = bytearray()


def capture_shard(name: str, shard: torch.Tensor) -> Node:
    if shard.is_meta:
        raise UnsavableError(f"tensor {name!r} is on the meta device, so it has no values to save")
    shard = shard.detach().resolve_conj().resolve_neg()
    if shard.layout is torch.strided and not shard.is_nested and repeats_values(shard):
        shard = shard.contiguous()
    return capture(shard)


def repeats_values(tensor: torch.Tensor) -> bool:
    """Whether it has more elements than memory, as after `expand` or `unfold`."""
    shape, strides = tensor.shape, tensor.stride()
    is_expanded = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    return is_expanded or element_span(shape, strides) < tensor.numel()


def _batches(items: list[WriteItem], planner: SavePlanner) -> Iterator[_Batch]:
    """One item at a time, or on an accelerator several, so that it is not waited for with each."""
    batch: _Batch = []
    size, on_device = 0, False
    for item in items:
        data: Any = planner.resolve_data(item)
        if not isinstance(data, io.BytesIO):
            data = _pickled(
                data if isinstance(data, Tensor) else capture_shard(item.index.fqn, data)
            )
            size += sum(storage.nbytes for storage in data.storages)
            on_device = on_device or any(map(device_of, data.storages))
        batch.append((item, data))
        if size >= _MOST_AHEAD or not on_device or item is items[-1]:
            yield batch
            batch, size, on_device = [], 0, False


def _pickled(tree: Node) -> Pickled:
    if type(tree) is Tensor and not tree.quantizer:
        # Row-major whatever it is a view of, so that it can be consolidated in one pass.
        tree = Tensor.contiguous(tree.row_major(), tree.dtype, tree.shape)
    return write_pickle(tree)


def _names_in(folder: str) -> set[str]:
    listed = places.open_folder(folder)
    return set(listed.names() if listed else ())


def _commit(folder: str, metadata: bytes, files: Collection[str]) -> None:
    is_local = not places.is_remote(folder)
    target = places.child(folder, METADATA)
    with locked(target) if is_local else nullcontext():  # so that no two remove each other's files
        names = _names_in(folder)
        for path in (places.child(folder, name) for name in files if name not in names):
            if not places.exists(path):  # a network file system's listing may lag
                raise FileNotFoundError(
                    errno.ENOENT,
                    "A rank's file is not there, so nothing was committed. All ranks must see the "
                    "same folder, and only one save may write to it at a time",
                    places.name_of(path),
                )
        if is_local:
            system.sync_folder(os.path.dirname(os.path.abspath(folder)))  # it may be new
        with places.open_sink(target, durable=True) as sink:
            sink.write(memoryview(metadata))
        for name in names.difference(files):
            if _DATA_FILE.fullmatch(name) or RANK_METADATA.fullmatch(name):
                with suppress(OSError):  # the save has succeeded, and the next will try again
                    places.remove(places.child(folder, name))


class LoadPlanner(DefaultLoadPlanner):
    """Stock's planner, except that values other than tensors are read by `tensorkeep.load`.

    It refuses to skip saved optimizer state that the target has no place for, as stock does
    silently, unless `allow_partial_load` is set.

    Args:
        weights_only: As for `tensorkeep.load`.
        allow: Classes and functions that the values may use.
    """

    def __init__(
        self,
        flatten_state_dict: bool = True,
        flatten_sharded_tensors: bool = True,
        allow_partial_load: bool = False,
        *,
        weights_only: bool | None = None,
        allow: Any = (),
    ) -> None:
        super().__init__(flatten_state_dict, flatten_sharded_tensors, allow_partial_load)
        self._trust = {"weights_only": weights_only, "allow": allow}

    def create_local_plan(self) -> LoadPlan:
        plan = super().create_local_plan()
        assert self.metadata
        lost = _optimizer_state_left_out(self.metadata.state_dict_metadata, self.state_dict)
        if lost and not self.allow_partial_load:
            raise MismatchError(
                f"the saved optimizer state {listing(lost, 3)} would be lost, because the target "
                "has no tensors to hold it, as in an optimizer that has not taken a step",
                "Get the target from torch.distributed.checkpoint.state_dict.get_state_dict, or "
                "use tensorkeep.Checkpointer. To do without it, pass allow_partial_load=True",
                paths=lost,
            )
        return plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        *steps, last = self.mappings[name] if self.flatten_state_dict else (name,)
        holder: Any = self.original_state_dict
        for step in steps:
            holder = holder[step]
        holder[last] = _load_value(name, value.getvalue(), **self._trust)


def _optimizer_state_left_out(saved: Iterable[str], target: Mapping[str, Any]) -> list[str]:
    """Only for parameters that the target's groups list, since other ranks may hold the rest."""
    listed: set[str] = set()
    for name, value in target.items():
        optimizer, found, setting = f".{name}".rpartition(".param_groups.")
        owner, _, last = setting.rpartition(".")
        if found and last == "params" and isinstance(value, list | tuple):
            listed.update(f"{optimizer}.state.{parameter}" for parameter in value)
        elif found and not owner.isdigit():  # flattened, with settings under each parameter's name
            listed.add(f"{optimizer}.state.{owner}")
    absent = (name for name in saved if name not in target)
    return [name for name in absent if not listed.isdisjoint(_ancestors(f".{name}"))]


def _ancestors(path: str) -> list[str]:
    return [path[:at] for at, character in enumerate(path) if character == "."]


def _load_value(name: str, data: bytes, **trust: Any) -> Any:
    source: Any = MemorySource(data, f"the value {name!r}")
    return load(source, **trust)


class Reader(FolderStorage, StorageReader):
    """Pass it as `storage_reader` to `dcp.load`. It reads our checkpoints and stock's.

    It runs no code from them, checks their checksums, and refuses a tensor with a part missing.

    Args:
        path: A folder or URL.
        storage_options: For fsspec, if `path` is a URL.
    """

    def __init__(self, path: Path, *, storage_options: StorageOptions = None) -> None:
        super().__init__(path, storage_options)
        self._index = Index()
        self._index_names: list[str] = []

    def read_metadata(self) -> stock.Metadata:
        with about(self.checkpoint_id):
            folder = existing_folder(self._path)
            self._index_names = index_names(folder.names())
            self._index, size = read_indexes(folder, self._index_names)
            return _as_stock(self._index, self.checkpoint_id, Budget(size))

    def set_up_storage_reader(
        self, metadata: stock.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        # If the ranks saved without agreeing on replicas, each gets its own back.
        own_first = index_names(self._index_names, kwargs.get("rank", 0))
        if own_first != self._index_names:
            with about(self.checkpoint_id):
                self._index, _ = read_indexes(existing_folder(self._path), own_first)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: AnyPlanner) -> Future[None]:
        with about(self.checkpoint_id):
            self._check_coverage(plan, planner)
            wanted = self._wanted(plan)
            with closing(DataFiles(existing_folder(self._path), wanted, 0)) as contents:
                for extent, (_, items) in wanted.items():  # before any tensor is overwritten
                    with naming_damage(items[0].storage_index.fqn, extent):
                        if fault := contents.fault(extent):
                            raise CorruptError(fault)
                copies: dict[tuple[str, Extent], _Later] = defaultdict(list)
                for extent in sorted(wanted, key=lambda extent: extent[:2]):
                    chunk, items = wanted[extent]
                    name = items[0].storage_index.fqn
                    entry = self._index.entries[name]
                    with naming_damage(name, extent):
                        if isinstance(entry, Sharded) and chunk is not None:
                            node = read_shard(entry, chunk, contents)
                            _deliver_shard(node, items, planner, copies[name, extent])
                        else:
                            _deliver_value(contents.bytes_of(extent), items, planner)
                _copy_shards(copies)
        return _finished(None)

    def _check_coverage(self, plan: LoadPlan, planner: AnyPlanner) -> None:
        """Refuse a tensor with a missing shard, which a load would leave unchanged."""
        names = {item.storage_index.fqn for item in plan.items}
        for name in names.union(getattr(planner, "state_dict", ())):
            entry = self._index.entries.get(name)
            if isinstance(entry, Sharded) and (fault := coverage_fault(entry.shape, entry.shards)):
                raise CorruptError(fault, paths=[name])

    def _wanted(self, plan: LoadPlan) -> _Wanted:
        by_name = defaultdict(list)
        for item in plan.items:
            by_name[item.storage_index.fqn].append(item)
        wanted: _Wanted = {}
        for name, items in by_name.items():
            entry = self._index.entries[name]
            if not isinstance(entry, Sharded):
                found: _Wanted = {entry: (None, items)}
            else:
                found, chunks = {}, {chunk.offsets: chunk for chunk in entry.shards}
                for item in (item for item in items if 0 not in item.lengths):
                    chunk = chunks[tuple(item.storage_index.offset or ())]
                    found.setdefault(entry.shards[chunk], (chunk, []))[1].append(item)
            wanted |= found
        return wanted


def _deliver_shard(node: Node, items: list[ReadItem], planner: AnyPlanner, later: _Later) -> None:
    """A whole shard waits in `later` for the others, unless the planner has hooks."""
    hooks = ("resolve_tensor", "transform_tensor", "commit_tensor")
    has_hooks = any(
        getattr(type(planner), hook, None) is not getattr(DefaultLoadPlanner, hook)
        for hook in hooks
    )
    shard = None
    for item in items:
        target = planner.resolve_tensor(item).detach()
        if target.shape != item.lengths:
            raise MismatchError(
                f"tensor {item.dest_index.fqn!r} has room for a part of shape "
                f"{list(target.shape)}, but the plan has one of {list(item.lengths)}"
            )
        if (
            type(node) is not Tensor
            or type(target) is not torch.Tensor
            or target.shape != node.shape
        ):
            # All of it has to be read for its checksum, so it is read once for all its parts.
            shard = realize(node, Trust(True, ())) if shard is None else shard
            target.copy_(block(shard, item.storage_offsets, item.lengths))
        elif has_hooks:
            copy_all([(target, node)])
        else:
            later.append((target, node))
            continue
        planner.commit_tensor(item, target)


def _copy_shards(copies: dict[tuple[str, Extent], _Later]) -> None:
    try:
        copy_all(chain.from_iterable(copies.values()))
    except CorruptError:
        for (name, extent), pairs in copies.items():  # find the damaged one, to name it
            with naming_damage(name, extent):
                for _, node in pairs:
                    node.storage.verify()
        raise


def _deliver_value(data: bytes, items: list[ReadItem], planner: AnyPlanner) -> None:
    unpickles = type(planner).load_bytes is DefaultLoadPlanner.load_bytes
    may_unpickle = data.startswith(_TORCH_SAVE) and not isinstance(planner, LoadPlanner)
    if unpickles or may_unpickle:
        # Such a planner gets only what we have pickled ourselves, from harmless values.
        try:
            data = dumps(_load_value(items[0].storage_index.fqn, data, weights_only=True))
        except UnsafeError as error:
            how = "dcp.load takes both through planner=tensorkeep.distributed.LoadPlanner(...)"
            raise UnsafeError(error.cause, f"{error.advice}. {how}", file=error.file) from None
    for item in items:
        planner.load_bytes(item, io.BytesIO(data))


def _as_stock(index: Index, name: str, budget: Budget) -> stock.Metadata:
    """The index in stock's classes, for planners."""
    entries: dict[str, Any] = {}
    stored: dict[stock.MetadataIndex, _StorageInfo] = {}
    for key, entry in index.entries.items():
        if not isinstance(entry, Sharded):
            entries[key] = stock.BytesStorageMetadata()
            stored[stock.MetadataIndex(key)] = _StorageInfo(*entry[:3])
            continue
        chunks = [stock.ChunkStorageMetadata(*map(torch.Size, chunk)) for chunk in entry.shards]
        properties = stock.TensorProperties(to_torch(entry.dtype), _layout(entry.layout))
        entries[key] = stock.TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)
        for chunk, extent in entry.shards.items():
            stored[stock.MetadataIndex(key, chunk.offsets)] = _StorageInfo(*extent[:3])
    planner_data = TorchMaterializer(budget=budget).copy(index.planner_data)
    about_save = stock.StorageMeta(name, index.save_id, load_id=str(uuid.uuid4()))
    return stock.Metadata(entries, planner_data, stored, about_save)


def _layout(name: str) -> torch.layout:
    layout = vars(torch).get(name)
    if not isinstance(layout, torch.layout):
        raise CorruptError(f"a tensor has the unknown layout {name!r:.80}")
    return layout
