"""Writer, Reader and LoadPlanner in one process. test_ranks.py has them in several."""

import errno
import itertools
import os
import pickle
import threading
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorkeep as tk
from tensorkeep.distributed import LoadPlanner, Reader, Writer
from tensorkeep.files import system
from tests.sharding import CuttingPlanner, Marker, alone, editing, flip, grid, load, save
from tests.support import assert_same, needs_cuda, needs_new_torch

W = torch.arange(48.0).reshape(6, 8)
QUARTERS = {"model.w": grid(W.shape, [2], [5])}


class Settings:
    def __init__(self, rate):
        self.rate = rate


def state(scale=1):
    tensors = {
        "w": W * scale,
        "row": (W * scale)[3],
        "transposed": (W * scale).t(),
        "expanded": torch.tensor([scale]).expand(4, 3),
        "half": torch.full((3,), scale, dtype=torch.bfloat16),
        "scalar": torch.tensor(scale),
        "empty": torch.zeros(0, 2),
        "large": torch.full((300_000,), float(scale)),
    }
    return {"model": tensors, "step": scale, "groups": [{"betas": (scale, 2)}]}


def blank():
    made = state(0)
    made["model"]["expanded"] = made["model"]["expanded"].contiguous()
    return made


@pytest.mark.parametrize("planner", [LoadPlanner, dcp.DefaultLoadPlanner])
@pytest.mark.parametrize("reader", [Reader, dcp.FileSystemReader])
@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_ours_and_stocks_read_each_other(tmp_path, writer, reader, planner):
    save(state(), tmp_path, QUARTERS, writer(tmp_path))
    assert_same(load(blank(), reader(tmp_path), planner()), state())
    assert_same(tk.load(tmp_path), state())


@needs_new_torch
def test_stocks_own_tools_take_our_folder_and_our_reader(tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

    folder = save(state(), tmp_path / "ckpt", QUARTERS, Writer(tmp_path / "ckpt"))
    dcp_to_torch_save(folder, tmp_path / "one.pt")
    assert_same(torch.load(tmp_path / "one.pt", weights_only=True), state())
    with alone():
        assert_same(_load_state_dict_from_keys(storage_reader=Reader(folder)), state())


def test_a_target_of_another_dtype_is_cast_into(tmp_path):
    save({"w": W}, tmp_path)
    assert_same(load({"w": torch.zeros(6, 8).double()}, Reader(tmp_path)), {"w": W.double()})


@needs_new_torch
def test_async_save_keeps_the_state_of_the_call(tmp_path):
    live = state()
    with alone():
        future = dcp.async_save(live, storage_writer=Writer(tmp_path))
        live["model"]["w"].zero_()
        future.result()
    assert torch.equal(tk.load(tmp_path)["model"]["w"], W)


def test_urls_and_checkpoint_ids(tmp_path):
    pytest.importorskip("fsspec")
    url = f"memory://{tmp_path.name}/ckpt"
    for scale in (2, 1):
        save(state(scale), None, QUARTERS, Writer(tmp_path), checkpoint_id=url)
    assert_same(load(blank(), Reader(url)), state())
    assert_same(tk.load(url), state())
    assert not os.listdir(tmp_path)


@needs_new_torch
def test_saving_again_removes_only_the_old_shards(tmp_path):
    save(state(3), tmp_path)
    (tmp_path / "notes.distcp").write_text("mine")
    writer, planner = Writer(tmp_path), CuttingPlanner({}, enable_plan_caching=True)
    files = []
    for scale in (2, 1):
        with alone():
            dcp.save(state(scale), storage_writer=writer, planner=planner)
        (file,) = {file.name for file in tmp_path.iterdir()} - {".metadata", "notes.distcp"}
        files.append(file)
    assert files[0] != files[1], "even a cached plan must not overwrite the live checkpoint"
    assert (tmp_path / "notes.distcp").read_text() == "mine"
    assert_same(tk.load(tmp_path), state())


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
@pytest.mark.parametrize("persistent", [False, True])
def test_whichever_operation_fails_one_whole_checkpoint_is_left(tmp_path, failure, persistent):
    old, new = {"w": W, "step": 1}, {"w": W + 1, "step": 2}
    seen, threads = set(), set(threading.enumerate())
    for fatal in itertools.count():
        save(old, tmp_path, writer=Writer(tmp_path))
        assert len(os.listdir(tmp_path)) == 2, "a save clears what failed ones left"
        count = itertools.count()

        def failing(operation, count=count, fatal=fatal):
            def call(*args):
                number = next(count)
                if number == fatal or (persistent and number > fatal):
                    raise failure
                return operation(*args)

            return call

        with pytest.MonkeyPatch.context() as patch, suppress(type(failure)):
            for name in ("open", "write", "sync", "sync_folder", "replace", "unlink"):
                patch.setattr(system, name, failing(getattr(system, name)))
            save(new, tmp_path, writer=Writer(tmp_path))
        got = load({"w": torch.zeros(6, 8), "step": 0}, dcp.FileSystemReader(tmp_path))
        assert_same(got, old if got["step"] == 1 else new)
        seen.add(got["step"])
        if next(count) <= fatal:
            break
    assert seen == {1, 2}
    assert set(threading.enumerate()) <= threads


def test_shards_are_on_disk_before_the_commit_and_the_commit_before_any_removal(
    tmp_path, monkeypatch
):
    save(state(), tmp_path)
    calls = []

    def call(name, operation, *args):
        if args[0] != str(tmp_path.parent) and not str(args[0]).endswith(".lock"):
            calls.append(name)
        return operation(*args)

    for name in ("sync", "sync_folder", "replace", "unlink"):
        monkeypatch.setattr(system, name, partial(call, name, getattr(system, name)))
    save(state(), tmp_path, writer=Writer(tmp_path))
    assert calls == ["sync", "replace", "sync_folder"] * 2 + ["unlink"]


def test_a_save_that_another_overtook_commits_nothing(tmp_path):
    class Overtaken(Writer):
        def finish(self, metadata, results):
            save(state(), tmp_path, writer=Writer(tmp_path))
            super().finish(metadata, results)

    with pytest.raises(FileNotFoundError, match="only one save may write"):
        save(state(2), tmp_path, writer=Overtaken(tmp_path))
    assert_same(tk.load(tmp_path), state())


@needs_new_torch
def test_what_cannot_be_saved_safely_is_refused(tmp_path):
    with pytest.raises(tk.UsageError, match="use_collectives"):
        save(state(), tmp_path, writer=Writer(tmp_path), use_collectives=False)
    with pytest.raises(tk.UnsavableError, match="'w' is on the meta device"):
        save({"w": W.to("meta")}, tmp_path, writer=Writer(tmp_path))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
@pytest.mark.parametrize("shards", [None, QUARTERS])
def test_a_flipped_bit_is_caught(tmp_path, writer, shards):
    save({"model": {"w": W}}, tmp_path, shards, writer(tmp_path))
    flip(tmp_path, W[0, :5])
    with pytest.raises(tk.CorruptError, match=r"'model.w' is damaged.*CRC.*distcp"):
        load({"model": {"w": torch.zeros(6, 8)}}, Reader(tmp_path))
    unnoticed = load({"model": {"w": torch.zeros(6, 8)}}, dcp.FileSystemReader(tmp_path))
    assert not torch.equal(unnoticed["model"]["w"], W)


def test_our_metadata_is_checksummed(tmp_path):
    save({"name": 1}, tmp_path, writer=Writer(tmp_path))
    file = tmp_path / ".metadata"
    file.write_bytes(file.read_bytes().replace(b"name", b"nome"))
    with pytest.raises(tk.CorruptError, match=r"\.metadata is damaged.*CRC"):
        Reader(tmp_path).read_metadata()


@pytest.mark.parametrize("kept", [0, 3])
def test_a_hole_is_refused_where_stock_leaves_it_unfilled(tmp_path, kept):
    save({"model": {"w": W}}, tmp_path, QUARTERS)
    with editing(tmp_path) as metadata:
        del metadata.state_dict_metadata["model.w"].chunks[kept:]
    target = {"model": {"w": torch.zeros(6, 8)}}
    with pytest.raises(tk.CorruptError, match=r"'model\.w' is damaged.*cover only"):
        load(target, Reader(tmp_path), LoadPlanner())
    assert not target["model"]["w"].any()
    assert load(target, dcp.FileSystemReader(tmp_path))["model"]["w"][-1, -1] == 0


def test_no_code_runs_with_either_planner(tmp_path):
    ran = tmp_path / "ran"
    folder = save({"value": Marker(ran)}, tmp_path / "ckpt")
    with editing(folder) as metadata:
        metadata.planner_data["value"] = metadata.storage_meta = Marker(ran)
    with pytest.warns(tk.OpaqueWarning, match="'value'.*mkdir"):
        assert isinstance(load({"value": 0}, Reader(folder), LoadPlanner())["value"], tk.Opaque)
    with pytest.raises(tk.UnsafeError, match="mkdir"):
        load({"value": 0}, Reader(folder), LoadPlanner(weights_only=True))
    with pytest.raises(tk.UnsafeError, match=r"mkdir.*LoadPlanner"):
        load({"value": 0}, Reader(folder))
    (folder / ".metadata").write_bytes(pickle.dumps(Marker(ran)))
    with pytest.raises(tk.FormatError, match="mkdir"):
        Reader(folder).read_metadata()
    assert not ran.exists()


def test_a_planner_that_wraps_stocks_runs_no_code_either(tmp_path):
    class Logging(dcp.DefaultLoadPlanner):
        def load_bytes(self, read_item, value):
            super().load_bytes(read_item, value)

    folder = save({"value": Marker(tmp_path / "ran")}, tmp_path / "ckpt")
    with pytest.raises(tk.UnsafeError, match="mkdir"):
        load({"value": 0}, Reader(folder), Logging())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("flatten", [True, False])
def test_allowed_classes_are_made(tmp_path, flatten):
    save({"settings": Settings(3)}, tmp_path, writer=Writer(tmp_path))
    planner = LoadPlanner(flatten, allow=[Settings])
    assert load({"settings": None}, Reader(tmp_path), planner)["settings"].rate == 3


@needs_cuda
def test_tensors_on_a_gpu(tmp_path):
    save({"w": W.cuda().t()}, tmp_path, writer=Writer(tmp_path))
    assert_same(load({"w": torch.zeros(8, 6).cuda()}, Reader(tmp_path)), {"w": W.cuda().t()})


@pytest.mark.skipif(os.name == "nt", reason="it has no modes")
def test_new_shards_are_as_private_as_those_that_they_replace(tmp_path):
    save(state(), tmp_path)
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    save(state(), tmp_path, writer=Writer(tmp_path))
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * 2


def test_a_view_that_repeats_its_values_is_not_taken_for_a_bomb(tmp_path):
    windows = torch.arange(64.0).unfold(0, 32, 1)
    with tk.limits(expansion=2, expansion_floor=1000):
        save({"windows": windows}, tmp_path, {}, Writer(tmp_path))
    assert torch.equal(tk.load(tmp_path)["windows"], windows)
