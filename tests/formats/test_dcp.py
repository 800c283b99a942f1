import io
import json
import os
import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.core.tensors.storage import LostStorage
from tensorkeep.distributed import Writer
from tensorkeep.files import system
from tensorkeep.files.sources import MemorySource
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.opening import open_document
from tensorkeep.sharded import dcp as reader
from tensorkeep.sharded.assembly import Chunk, coverage_fault
from tensorkeep.sharded.dcp import read_index
from tests.sharding import Marker, editing, flip, grid, save
from tests.support import CORPUS, assert_same, needs_corpus, needs_posix, run_python

W = torch.arange(48.0).reshape(6, 8)
QUARTERS = {"w": grid(W.shape, [2], [5])}


@pytest.fixture
def folder(tmp_path):
    return save({"w": W, "b": torch.ones(3), "step": 7}, tmp_path / "ckpt", QUARTERS)


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_at = [], system.read_at

    def counting(*args):
        counts.append(read_at(*args))
        return counts[-1]

    monkeypatch.setattr(system, "read_at", counting)
    return counts


def test_nested_state_comes_back_whole_and_in_order(tmp_path):
    state = {
        "model": {"fc.weight": W, "fc.bias": torch.tensor([1, 2], dtype=torch.bfloat16)},
        "optimizer": {"groups": [{"lr": 0.1, "betas": (0.9, 0.99)}, {"params": ["a", "b"]}]},
        "history": [torch.tensor(1.5), "text", [torch.ones(2, dtype=torch.bool)]],
        "pair": (torch.ones(2), None),
        "empty": torch.zeros(0, 3),
        "transposed": W.t(),
        "conjugated": torch.tensor([1 + 2j]).conj(),
        "quantized": torch.quantize_per_tensor(W, 0.5, 1, torch.qint8),
        "float8": W.to(torch.float8_e5m2),
    }
    save(state, tmp_path, {"model.fc.weight": QUARTERS["w"]})
    assert_same(tk.load(tmp_path, weights_only=True), state)
    with tk.open(tmp_path) as checkpoint:
        assert checkpoint.format == "dcp"
        part = checkpoint.tensors["model.fc.weight"][1:4, 3::2]
        assert torch.equal(part.torch(), W[1:4, 3::2])


def test_it_needs_no_torch(folder):
    code = """
        import sys, tensorkeep as tk
        state = tk.load(sys.argv[1], framework="numpy")
        print(state["w"].sum(), state["step"], "torch" in sys.modules)
    """
    assert run_python(code, folder).split() == ["1128.0", "7", "False"]


def cut_at_random(chance, offsets, sizes, depth=4):
    axis = chance.randrange(len(sizes))
    if not depth or sizes[axis] < 2:
        return [(offsets, sizes)]
    at = chance.randrange(1, sizes[axis])
    low, high, moved = list(sizes), list(sizes), list(offsets)
    low[axis], high[axis], moved[axis] = at, sizes[axis] - at, offsets[axis] + at
    halves = ((offsets, low), (moved, high))
    return [shard for half in halves for shard in cut_at_random(chance, *half, depth - 1)]


def test_any_range_of_any_tiling_has_the_right_bytes(tmp_path):
    chance, state, shards = random.Random(0), {}, {}
    for name in map(str, range(40)):
        shape = [chance.randint(1, 7) for _ in range(chance.randint(1, 4))]
        state[name] = torch.randint(99, shape).to(chance.choice([torch.uint8, torch.float64]))
        shards[name] = cut_at_random(chance, [0] * len(shape), shape)
    with open_document(save(state, tmp_path, shards)) as document:
        for name, tensor in state.items():
            storage, want = document.tree[name].storage, tensor.numpy().tobytes()
            for _ in range(10):
                begin, end = sorted(chance.randint(0, len(want)) for _ in range(2))
                out = bytearray(end - begin)
                storage.read_into(begin, memoryview(out))
                assert out == want[begin:end]
            assert b"".join(map(bytes, storage.chunks(chance.randint(5, 200)))) == want


def test_shards_are_read_late_and_once_in_bounded_memory(tmp_path, bytes_read):
    big = torch.rand(2048, 4096)
    save({"w": big}, tmp_path, {"w": grid(big.shape, [1000], [1024, 3000])})
    with open_document(tmp_path) as document:
        # One shard's structure is read, which tells whether stock wrote checksums.
        # Each file is also fingerprinted: the index whole, and 1 KiB of the others.
        assert sum(bytes_read) < 2 * (tmp_path / ".metadata").stat().st_size + 4096
        flat, done = big.numpy().reshape(-1).view(np.uint8), 0
        tracemalloc.start()
        for chunk in document.tree["w"].storage.chunks(1 << 20):
            assert np.array_equal(np.frombuffer(chunk, np.uint8), flat[done : done + len(chunk)])
            done += len(chunk)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert done == big.nbytes
    assert peak < 4 << 20
    assert sum(bytes_read) < big.nbytes * 1.01


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 2, *[st.integers(1, 3)] * 2), unique=True))
def test_coverage_agrees_with_counting_each_element(boxes):
    counts = np.zeros((5, 5), int)
    for row, column, rows, columns in boxes:
        counts[row : row + rows, column : column + columns] += 1
    chunks = [Chunk(box[:2], box[2:]) for box in boxes]
    # Filling as many holes as there are elements to spare leaves only the hard cases.
    holes = np.argwhere(counts == 0).tolist()[: max(25 - counts.sum(), 0)]
    for row, column in holes:
        counts[row, column] += 1
        chunks.append(Chunk((row, column), (1, 1)))
    assert (coverage_fault((5, 5), chunks) is None) == (counts == 1).all()


def test_coverage_takes_no_time_per_element():
    side = 10**9
    halves = [Chunk((0, at), (side, side // 2)) for at in (0, side // 2)]
    assert coverage_fault((side, side), halves) is None
    assert "overlap" in coverage_fault((side, side), [halves[0], Chunk((0, 1), halves[1].sizes)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda chunks: chunks.pop(), "cover only 36 of its 48"),
        (lambda chunks: chunks.clear(), "cover only 0 of its 48"),
        (lambda chunks: setattr(chunks[0], "sizes", torch.Size([3, 5])), "overlap"),
        (lambda chunks: setattr(chunks[-1], "sizes", torch.Size([3, 4])), "does not lie within"),
    ],
)
def test_shards_that_do_not_cover_a_tensor_are_refused(folder, change, message):
    with editing(folder) as metadata:
        change(metadata.state_dict_metadata["w"].chunks)
    with pytest.raises(tk.CorruptError, match=f"ckpt: tensor 'w' is damaged.*{message}"):
        tk.open(folder)


def test_a_damaged_shard_is_named_and_the_rest_still_reads(folder):
    flip(folder, W[2:, 5:])
    with pytest.raises(tk.CorruptError, match=r"'w' is damaged.*\[2, 5\] in '__0_0.distcp'.*CRC"):
        tk.load(folder)
    assert tk.load(folder, only="b")["b"].tolist() == [1, 1, 1]


def test_a_shard_of_another_shape_is_refused(folder):
    with editing(folder) as metadata:
        first, second = (key for key in metadata.storage_data if key.offset in ((0, 0), (0, 5)))
        places = metadata.storage_data
        places[first], places[second] = places[second], places[first]
    with pytest.raises(tk.CorruptError, match=r"float32\[2, 3\] where a float32\[2, 5\]"):
        tk.load(folder)


def test_missing_files_are_refused_or_salvaged_around(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, single_file_per_rank=False, sync_files=False)
    save({"a": W, "b": W + 1, "step": 1}, tmp_path, writer=writer)
    (tmp_path / "__0_0.distcp").unlink()
    with pytest.raises(tk.CorruptError, match=r"'a' is damaged: the file '__0_0.distcp' is miss"):
        tk.open(tmp_path)
    os.truncate(tmp_path / "__0_2.distcp", 10)
    with pytest.raises(tk.CorruptError, match=r"value 'step' is damaged.*truncated"):
        tk.open(tmp_path)
    with open_document(tmp_path, ReadOptions(salvage=True)) as document:
        assert type(document.tree["a"].storage) is type(document.tree["step"]) is LostStorage
        assert document.tree["b"].storage.read() == (W + 1).numpy().tobytes()
    (tmp_path / ".metadata").unlink()
    with pytest.raises(tk.FormatError, match="no sharded save has finished"):
        tk.open(tmp_path)


@pytest.mark.parametrize("absolute", [False, True])
def test_names_cannot_leave_the_folder(folder, absolute):
    outside = (folder / "__0_0.distcp").rename(folder.parent / "outside")
    with editing(folder) as metadata:
        for place in metadata.storage_data.values():
            place.relative_path = str(outside) if absolute else "../outside"
    with pytest.raises(tk.UnsafeError, match="outside its folder"):
        tk.open(folder)


@pytest.mark.parametrize("name", ["x" * 5000, "\ud800", "a\0b"], ids=["long", "surrogate", "nul"])
def test_impossible_names_are_damage(folder, name):
    with editing(folder) as metadata:
        next(iter(metadata.storage_data.values())).relative_path = name
    with pytest.raises(tk.CorruptError, match="impossible file"):
        tk.open(folder)


def test_a_small_folder_cannot_ask_for_much(folder):
    with editing(folder) as metadata:
        metadata.planner_data["b.4000000000"] = ("b", 4_000_000_000)
        metadata.state_dict_metadata["b.4000000000"] = empty = metadata.state_dict_metadata.pop("b")
        empty.size, empty.chunks = torch.Size([0]), []
    with pytest.raises(tk.LimitError, match="objects"):
        tk.open(folder)
    with editing(folder) as metadata:
        del metadata.state_dict_metadata["b.4000000000"]
        huge = metadata.state_dict_metadata["w"]
        huge.size = huge.chunks[0].sizes = torch.Size([10**7, 10**7])
        del huge.chunks[1:]
    with pytest.raises(tk.LimitError, match="expansion"):
        tk.open(folder)


def test_shards_cannot_share_bytes(folder):
    with editing(folder) as metadata:
        for place in metadata.storage_data.values():
            place.offset = 0
    with pytest.raises(tk.CorruptError, match="two shards overlap"):
        tk.open(folder)


def test_no_code_runs(tmp_path):
    marker = Marker(tmp_path / "ran")
    folder = save({"w": W, "value": marker}, tmp_path / "ckpt")
    with editing(folder) as metadata:
        metadata.planner_data = metadata.extra = marker
    with pytest.warns(tk.OpaqueWarning, match="mkdir"):
        assert isinstance(tk.load(folder)["value"], tk.Opaque)
    with pytest.raises(tk.UnsafeError, match="mkdir"):
        tk.load(folder, weights_only=True)
    assert not (tmp_path / "ran").exists()


def test_paths_that_clash_leave_the_names_flat(tmp_path):
    save({"a": W, "a.b": 1}, tmp_path)
    with editing(tmp_path) as metadata:
        metadata.planner_data["a.b"] = ("a", "b")
    assert_same(tk.load(tmp_path), {"a": W, "a.b": 1})


def test_a_planners_own_bytes_stay_bytes(tmp_path):
    class Raw(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return io.BytesIO(json.dumps(value).encode())

    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"note": [1, 2]}, checkpoint_id=tmp_path, planner=Raw())
    assert tk.load(tmp_path) == {"note": b"[1, 2]"}


@pytest.mark.parametrize("name", ["common.pt", "meta.pt"])
def test_the_unsharded_part_joins_the_tree(folder, name):
    torch.save({"epoch": 3, "extra": W}, folder / name)
    assert_same(tk.load(folder, only=["epoch", "extra"]), {"epoch": 3, "extra": W})
    torch.save({"step": 8}, folder / name)
    state = tk.load(folder)
    assert (state["step"], state[name]) == (7, {"step": 8})


@needs_posix
def test_more_files_than_descriptors(tmp_path):
    state = {"w": torch.arange(300)}
    writer = dcp.FileSystemWriter(tmp_path, single_file_per_rank=False, sync_files=False)
    save(state, tmp_path, {"w": grid([300], range(1, 300))}, writer)
    code = """
        import resource, sys, tensorkeep as tk
        resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
        print(tk.load(sys.argv[1], framework="numpy")["w"].tolist() == list(range(300)))
    """
    assert run_python(code, tmp_path).strip() == "True"


def test_opening_during_a_save_gives_the_new_checkpoint(tmp_path, monkeypatch):
    save({"w": W}, tmp_path, writer=Writer(tmp_path))
    contents = reader.DataFiles

    def after_a_save(*args):
        monkeypatch.undo()
        save({"w": W + 1}, tmp_path, writer=Writer(tmp_path))
        return contents(*args)

    monkeypatch.setattr(reader, "DataFiles", after_a_save)
    assert torch.equal(tk.load(tmp_path)["w"], W + 1)


@pytest.mark.parametrize("ours", [False, True])
def test_damage_gives_an_error_or_a_result_and_with_our_checksums_the_right_one(tmp_path, ours):
    state, chance, refused = {"w": W, "a": {"step": 7}}, random.Random(0), 0
    save(state, tmp_path, QUARTERS, Writer(tmp_path) if ours else None)
    for file in tmp_path.iterdir():
        whole = file.read_bytes()
        for _ in range(250):
            at, data = chance.randrange(len(whole)), bytearray(whole)
            data[at] ^= 1 << chance.randrange(8)
            file.write_bytes(data if chance.random() < 0.9 else data[:at])
            try:
                got = tk.load(tmp_path, weights_only=True)
            except tk.TensorkeepError:
                refused += 1
                continue
            if ours or file.suffix == ".distcp":
                assert_same(got, state)
        file.write_bytes(whole)
    assert refused > 200


@needs_corpus
def test_a_real_megatron_folder_matches_its_shards_as_stock_reads_them():
    folder = CORPUS / "dcp" / "megatron-2rank"
    source = MemorySource((folder / ".metadata").read_bytes())
    entries, state = read_index(source).entries, tk.load(folder)
    assert state.keys() == entries.keys()
    assert state["embedding.word_embeddings.weight"].shape == (100, 12)
    for name, entry in entries.items():
        for (offsets, sizes), (file, at, size, _) in getattr(entry, "shards", {}).items():
            stored = io.BytesIO((folder / file).read_bytes()[at : at + size])
            index = tuple(slice(a, a + n) for a, n in zip(offsets, sizes, strict=True))
            assert torch.equal(state[name][index], torch.load(stored, weights_only=True))


@pytest.fixture
def without_crcs():
    torch.serialization.set_crc32_options(False)
    yield
    torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize("state", [{"w": W}, {"step": 7}])
def test_a_folder_without_checksums_is_only_readable(state, folder, tmp_path, without_crcs):
    assert tk.verify(folder).status == "verified"
    report = tk.verify(save(state, tmp_path / "unchecked"))
    assert (report.status, report.checksummed) == ("readable", False)


def test_our_values_are_checked_even_with_torchs_checksums_off(tmp_path, without_crcs):
    save({"pair": (W, None)}, tmp_path, writer=Writer(tmp_path))
    assert tk.verify(tmp_path).status == "verified"
    flip(tmp_path, W)
    with pytest.raises(tk.CorruptError, match="'pair' is damaged"):
        tk.load(tmp_path)
