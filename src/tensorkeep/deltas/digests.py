"""Digests of tensors, by which a delta knows its base whatever the format, layout or device."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np
from zlib_ng.zlib_ng import adler32, crc32, crc32_combine

from tensorkeep.core.tensors.storage import MemoryStorage, Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.files.pipeline import Pipeline

CHUNK_BYTES = 2 << 20
MOST_THREADS = 4  # each needs up to 30 MiB, and more would mostly wait for the interpreter
Sums = tuple[int, int]  # of one chunk


def chunks_of(size: int) -> Iterator[tuple[int, int]]:
    """The offset and size of each."""
    return ((at, min(CHUNK_BYTES, size - at)) for at in range(0, size, CHUNK_BYTES))


def chunk_at(storage: Storage | None, offset: int, size: int, *, copy: bool = False) -> memoryview:
    """These bytes, with zeros beyond the storage's end. Memory is not copied unless asked for."""
    stored = min(max(storage.nbytes - offset, 0), size) if storage else 0
    if type(storage) is MemoryStorage and stored == size and not copy:
        return storage.memory[offset : offset + size]
    data = np.empty(size, np.uint8)
    data[stored:] = 0
    if storage and stored:
        storage.read_into(offset, data.data[:stored])
    return data.data


def sums_of(chunk: memoryview) -> Sums:
    """Together they are ten times faster than SHA-256, and CRC-32 misses no change of 4 bytes."""
    return crc32(chunk), adler32(chunk)


def joined_crc(size: int, crcs: Iterable[int]) -> int:
    """Of `size` bytes, from those of their chunks."""
    joined = 0
    for (_, length), crc in zip(chunks_of(size), crcs, strict=True):
        joined = crc32_combine(joined, crc, length)
    return joined


def views_by_name(tree: Node) -> dict[str, Tensor]:
    """The further parts of a sparse or quantized tensor are numbered."""
    return {
        f"{path}/{number}" if number else path: view
        for path, tensor in tensors_by_path(tree).items()
        for number, view in enumerate(tensor.views())
    }


class Digests:
    """Reads each tensor at most once, and raises if its file's checksum shows damage."""

    def __init__(self) -> None:
        self._known: dict[Hashable, str] = {}

    def learn(self, view: Tensor, sums: list[Sums]) -> None:
        """Hear the sums of its chunks, in row-major order."""
        if not view.is_meta and view.box == (0, (), view.storage.nbytes):
            view.storage.confirm(joined_crc(view.storage.nbytes, (crc for crc, _ in sums)))
        elif not view.is_meta:
            view.storage.verify()
        digest = hashlib.sha256(b"".join(struct.pack("<II", *each) for each in sums)).hexdigest()
        shape = ",".join(map(str, view.shape))
        self._known[view.identity] = f"{view.dtype.name}[{shape}] {digest[:16]}"

    def of(self, views: Mapping[str, Tensor]) -> dict[str, str]:
        unknown = {view.identity: view for view in views.values()}
        with Pipeline(most=MOST_THREADS) as pipeline:
            for view in (view for key, view in unknown.items() if key not in self._known):
                sums: list[Sums] = []
                values = Storage(0) if view.is_meta else view.row_major()
                for chunk in chunks_of(values.nbytes):
                    pipeline.submit(partial(sums_of, chunk_at(values, *chunk)), sums.append)
                pipeline.after_those(partial(self.learn, view, sums))
        return {name: self._known[view.identity] for name, view in views.items()}
