import importlib
import io
import pkgutil
import random
import zlib
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep
from tensorkeep.core.compaction import compact
from tensorkeep.core.tensors import storage
from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.storage import MappedStorage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.deltas import Delta
from tensorkeep.files.rows import RowsStorage
from tensorkeep.files.sources import MemorySource
from tensorkeep.files.stored import ChunkCheckedStorage, ChunkSums, StoredRange
from tensorkeep.formats.opening import open_document
from tensorkeep.formats.zip.journal import SegmentedStorage
from tensorkeep.frameworks.capture import capture
from tensorkeep.frameworks.torch.accelerators import DeviceStorage
from tensorkeep.frameworks.torch.transfers import DownloadedStorage
from tensorkeep.interop.npy import NpyHeader, _AfterHeader
from tensorkeep.tools.merge import MergedStorage, Update
from tensorkeep.values.sparse import Densifier
from tensorkeep.values.stream import cast_storage
from tests.formats.fixtures import FIXTURES

BASE = np.arange(5 * 6 * 7, dtype=np.int16).reshape(5, 6, 7)


@given(st.permutations(range(3)), st.integers(1, 3), st.integers(1, 200), st.booleans())
def test_any_view_streams_in_row_major_order_in_pieces_of_any_size(axes, step, size, in_memory):
    view, raw = BASE[1:, ::step].transpose(axes), BASE.tobytes()
    whole = (
        storage.MemoryStorage(memoryview(raw))
        if in_memory
        else StoredRange(MemorySource(raw), 0, len(raw))
    )
    tensor = Tensor(whole, DTYPES["int16"], view.shape, tuple(s // 2 for s in view.strides), 42)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_BLOCK", 100)
        assert b"".join(map(bytes, tensor.row_major().chunks(size))) == view.tobytes()


def computed_storages():
    def raw(dtype=None):
        return storage.MemoryStorage(memoryview(BASE.tobytes()), dtype=dtype)

    matrix = torch.arange(120.0).view(10, 12)
    yield RowsStorage(raw(), Box(0, ((3, 14),), 6), np.array([200, 4, 4, 90]))
    segmented = SegmentedStorage()
    segmented.source = MemorySource(BASE.tobytes())
    for start, size in ((5, 10), (15, 3), (40, 0), (100, 50)):
        segmented.extend(start, size, None)
    yield segmented
    yield _AfterHeader(NpyHeader("<i2", False, BASE.shape), raw())
    yield storage.WindowStorage(raw(), 7, 100)
    yield storage.UncheckedStorage(raw(), BASE.nbytes)
    sums = [zlib.crc32(raw().read()[:end]) for end in range(16, BASE.nbytes + 16, 16)]
    yield ChunkCheckedStorage(raw(), ChunkSums(16, sums), bytearray(len(sums)))
    yield storage.SwappedStorage(raw(DTYPES["int32"]))
    yield compact(capture([matrix[1:, 2:5], matrix[0, 7:]]))[0].storage
    yield capture(matrix.T).row_major()
    yield compact(capture([matrix[:, ::2], matrix[0]]))[0].storage  # with zeros in its gaps
    yield cast_storage(capture(matrix).storage, DTYPES["float32"], DTYPES["float64"])
    yield MappedStorage([(raw(), 2), (raw(), 2)], 2, lambda a, b: a.view("i2") + b.view("i2"))
    update = Update(capture(matrix[:, :2]), capture(matrix[:2]), 0.5, capture(matrix[0]), True)
    yield MergedStorage("merged", capture(matrix), [update])
    yield Densifier().dense("sparse", capture(matrix.to_sparse())).storage
    tensorkeep.delta(
        base := {"a": matrix},
        {"a": matrix.clamp(3), "b": (matrix + 1).split(4)},
        file := io.BytesIO(),
    )
    delta = Delta(capture(tensorkeep.loads(file.getvalue())), "delta")
    delta.bind(capture(base), "the base", whole=True)
    yield from delta.new.table.by_storage()
    yield DeviceStorage(matrix.untyped_storage(), "cpu")
    yield DownloadedStorage(storage.WindowStorage(raw(), 7, 100), raw(), 7)


@pytest.fixture(scope="module")
def every_storage(tmp_path_factory):
    """Those that each format reads into, those that we compute, and all of their parents."""
    found = list(computed_storages())
    with ExitStack() as opened:
        for name, write in FIXTURES.items():
            document = opened.enter_context(open_document(write(tmp_path_factory.mktemp(name))))
            found += document.table.by_storage()
        for each in found:
            found += each.parents
        yield found


def test_any_range_equals_that_slice_of_the_whole(every_storage, monkeypatch):
    chance = random.Random(0)
    wholes = [each.read() for each in every_storage]
    monkeypatch.setattr(storage, "PIECE", 3)
    monkeypatch.setattr(storage, "_BLOCK", 50)
    for each, whole in zip(every_storage, wholes, strict=True):
        assert len(whole) == each.nbytes, type(each)
        for _ in range(40):
            start, end = sorted(chance.randint(0, each.nbytes) for _ in range(2))
            part = bytearray(b"?" * (end - start))
            each.read_into(start, memoryview(part))
            assert part == whole[start:end], (type(each), start, end)


def test_that_contract_covers_every_kind_of_storage(every_storage):
    for module in pkgutil.walk_packages(tensorkeep.__path__, "tensorkeep."):
        if not module.name.endswith(("__main__", ".lightning", ".transformers", ".windows")):
            importlib.import_module(module.name)
    kinds = [storage.Storage]
    for kind in kinds:
        kinds += kind.__subclasses__()
    readable = {kind for kind in kinds if "read_into" in vars(kind)}
    readable -= {storage.Storage, storage.MetaStorage, storage.LostStorage}  # which have no bytes
    readable = {kind for kind in readable if kind.__module__.startswith("tensorkeep.")}
    assert not {kind for kind in readable if not any(isinstance(s, kind) for s in every_storage)}
