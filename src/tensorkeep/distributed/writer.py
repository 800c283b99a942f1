"""The storage writer for `torch.distributed.checkpoint`.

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
from collections.abc import Collection, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future
from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.distributed.folder import FolderStorage
from tensorkeep.errors import UnsavableError, UsageError, about
from tensorkeep.files import places, system
from tensorkeep.files.places import Path, StorageOptions
from tensorkeep.files.sinks import Sink
from tensorkeep.files.temporary import locked
from tensorkeep.formats.opening import writable
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.frameworks.capture import capture, downloading
from tensorkeep.frameworks.torch.accelerators import device_of
from tensorkeep.pickling.writer import Pickled, write_pickle
from tensorkeep.sharded.dcp_index import METADATA, RANK_METADATA, sealed

_VERSION = "1.0.0"  # of stock's layout
_LEAST_WRITE = 1 << 20
_MOST_AHEAD = 128 << 20  # a planner may make a new tensor for each item that it is asked for
_Batch = list[tuple[WriteItem, Pickled | io.BytesIO]]
_DATA_FILE = re.compile(r"__\d+_[0-9a-f]+\.distcp")  # ours and stock's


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
        self._replaced: list[str] = []  # the old shards, than which the new are no more readable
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
            name = new_file_name(plan.storage_data)
            path = places.child(self._path, name)
            opened = places.open_sink(path, durable=True, replaces=self._replaced)
            with about(self.checkpoint_id), opened as sink:
                file = _RankFile(name, sink)
                for batch in _batches(plan.items, planner):
                    results += file.add_all(batch)
                file.flush()
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        stored = {result.index: result.storage_data for rank in results for result in rank}
        metadata.storage_data, metadata.storage_meta = stored, self.storage_meta()
        metadata.version = _VERSION
        self._save_id = str(uuid.uuid4())
        files = {place.relative_path for place in stored.values()}
        commit(self._path, sealed(pickle.dumps(metadata, 4)), files)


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
    if shard.layout is torch.strided and not shard.is_nested and 0 in shard.stride():
        shard = shard.contiguous()
    return capture(shard)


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


def new_file_name(rank: int) -> str:
    return f"__{rank}_{secrets.token_hex(8)}.distcp"


def _names_in(folder: str) -> set[str]:
    listed = places.open_folder(folder)
    return set(listed.names() if listed else ())


def commit(folder: str, metadata: bytes, files: Collection[str]) -> None:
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
