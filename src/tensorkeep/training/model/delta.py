"""`load_into` for a delta: the model's own weights are the base, and are changed where they lie."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy
from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import Tensor, element_span
from tensorkeep.deltas import (
    MOST_THREADS,
    OTHER_BYTES,
    AppliedStorage,
    Delta,
    DeltaPart,
    chunk_at,
    chunks_of,
    views_by_name,
)
from tensorkeep.distributed.in_place import can_stream, dtype_of, is_strided, read_tensor
from tensorkeep.errors import CorruptError, MismatchError
from tensorkeep.files.pipeline import Pipeline
from tensorkeep.formats.document import Document
from tensorkeep.frameworks.capture import capture, capture_tensor
from tensorkeep.frameworks.torch.accelerators import copy_in
from tensorkeep.pickling.numpy_arrays import with_arrays
from tensorkeep.training.model.dry_run import Write
from tensorkeep.training.model.writes import tie_key
from tensorkeep.training.reports import LoadReport
from tensorkeep.values.stream import permuted

if TYPE_CHECKING:
    from tensorkeep.training.model.load_into import ModelLoading


class DeltaLoading:
    """An ordinary load of the checkpoint that the delta gives, with a shorter way to write it."""

    def __init__(self, loading: ModelLoading, root: Any, document: Document | None) -> None:
        self._loading, self._digests = loading, dict[object, str]()
        self._delta = Delta(root, document.name) if document else Delta(capture(root), "<delta>")

    def run(self, key: str | None) -> LoadReport:
        delta, saved, live = self._delta, self._loading.saved, {}
        saved.take_from(delta.new.tree, key, None)
        copies: dict[object, Any] = {}
        for name, node in saved.state.items():
            if name not in saved.live or is_lazy(value := saved.live[name]):
                continue
            if getattr(value, "is_meta", False):
                cause = f"the model's {name!r} is on the meta device, so it cannot be the base"
                raise MismatchError(cause, "Load the base first", file=delta.name, paths=[name])
            path = ".".join(filter(None, (saved.key, saved.saved_as[name])))
            live[path] = value.detach() if isinstance(value, torch.Tensor) else value
            if type(node) is Tensor and type(node.storage) is AppliedStorage and tie_key(value):
                # Copies of a tie were coded once, so they need not be decoded to be compared.
                same = (tie_key(value), repr(node.storage.parts))
                node.storage = copies.setdefault(same, node.storage)
        found = delta.bind(views_by_name(with_arrays(capture(live))), "the model", whole=False)
        self._digests = {_place_of(live[path]): found[path] for path in live.keys() & found.keys()}
        self._loading.before_writing = self._change_in_place
        with delta.new:
            return self._loading.run(delta.new.tree, key, delta.new)

    def _change_in_place(self, writes: list[Write]) -> list[Write]:
        """Gives the other writes, whose values are computed while the base is still there."""
        overlapping = set(_overlapping([write.target for write in writes]))
        in_place, others = [], []
        for write in writes:
            if (dtype := dtype_of(write.saved)) != write.target.dtype:
                raise MismatchError(
                    f"it makes {write.name!r} {dtype}, and the model's is {write.target.dtype}",
                    "Write the new weights with `apply`, and load those",
                    paths=[write.name],
                )
            if id(write.target) not in overlapping and (part := self._part_for(write)):
                in_place.append((write, part))
            else:
                others.append(write._replace(saved=read_tensor(write.saved)))
        with Pipeline(most=MOST_THREADS) as pipeline:
            for write, part in in_place:
                self._change(write, part, pipeline)
        return others

    def _part_for(self, write: Write) -> DeltaPart | None:
        """The one that is just this tensor, and is coded against what the target holds."""
        saved = write.saved
        if not (type(saved) is Tensor and type(saved.storage) is AppliedStorage and saved.nbytes):
            return None
        at = bisect_right(saved.storage.starts, saved.box.start) - 1
        start, part = saved.storage.starts[at], saved.storage.parts[at]
        fits = (
            can_stream(saved)
            and is_strided(write.target)
            and part.base == self._digests.get(_place_of(write.target), "")
            and sorted(part.axes) == list(range(len(saved.shape)))
            and permuted(saved, part.axes).box == (start, (), part.size)
        )
        return part if fits else None

    def _change(self, write: Write, part: DeltaPart, pipeline: Pipeline) -> None:
        """A chunk at a time: in the tensor's own memory if that can be, and else in a copy."""
        target = write.target.detach().permute(part.axes)
        old = capture_tensor(target).row_major()

        def decode(number: int, data: memoryview) -> memoryview:
            self._delta.apply_chunk(part, number, data)
            if crc32(data) != part.crcs[number]:
                raise CorruptError(OTHER_BYTES, paths=[write.name])
            return data

        def put(offset: int, data: memoryview) -> None:
            if type(old) is not MemoryStorage:
                values = torch.frombuffer(data, dtype=target.dtype)
                copy_in(values, target, offset // target.element_size())
            torch.autograd.graph.increment_version(target)

        for number, (offset, size) in enumerate(chunks_of(part.size)):
            if part.ends[number] < part.ends[number + 1]:
                job = partial(decode, number, chunk_at(old, offset, size))
                pipeline.submit(job, partial(put, offset))


def _place_of(tensor: Any) -> object:
    return (key := tie_key(tensor)) and (key, tensor.shape, is_strided(tensor) and tensor.stride())


def _overlapping(tensors: list[torch.Tensor]) -> Iterator[int]:
    """The ids of those whose range of memory meets another's, so that both would change it."""
    spans = sorted(
        (str(t.device), t.data_ptr(), element_span(t.shape, t.stride()) * t.element_size(), id(t))
        for t in filter(is_strided, tensors)
    )
    reach = ("", 0, 0)  # the device, the furthest end, and whose that is
    for device, start, size, which in spans:
        if (device, start) < reach[:2]:
            yield from (which, reach[2])
        reach = max(reach, (device, start + size, which))
