"""What `prune` leaves of a step without its optimizer state, as stock loads it."""

import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import tensorkeep as tk
from tensorkeep.distributed import Writer
from tensorkeep.files import system
from tensorkeep.runs import manifest
from tests.runs.writers import Training, saved, told
from tests.support import assert_same


def stock(folder, scratch):
    dcp_to_torch_save(folder, scratch / "whole.pt")
    return torch.load(scratch / "whole.pt")


@pytest.mark.parametrize(
    ("kind", "file"),
    [("trainer", "optimizer.pt"), ("accelerate", "optimizer.bin"), ("loose", "")],
)
def test_the_optimizer_loads_and_steps(kind, file, tmp_path):
    first = saved(kind, tmp_path)[0]
    tk.prune(tmp_path, keep_optimizer=1, force=True)
    training, state = Training(), torch.load(first / file)
    training.optimizer.load_state_dict(state.get("optimizer", state))
    assert not training.optimizer.state
    training.advance()


@pytest.mark.parametrize("writer", [dcp.FileSystemWriter, Writer])
def test_a_sharded_step_loses_only_its_optimizers_entries(writer, tmp_path):
    training = Training()
    for step in (1, 2):
        training.advance()
        state = {"model": training.weights(), "optimizer": training.optimizer.state_dict()}
        state |= {"loader": {"seen": step}, "empty": torch.ones(0)}
        dcp.save(state, storage_writer=writer(tmp_path / f"run/step-{step}"))
    manifest.write(str(first := tmp_path / "run/step-1"))

    def size():
        return sum(file.stat().st_size for file in first.iterdir() if file.name != manifest.NAME)

    expected, before = stock(first, tmp_path), size()
    del expected["optimizer"]["state"]
    planned = tk.prune(tmp_path / "run", keep_optimizer=1, dry_run=True).freed_bytes
    assert tk.prune(tmp_path / "run", keep_optimizer=1, force=True).freed_bytes == planned
    assert before - size() == planned > 2 * 32 * 32 * 4
    assert_same(stock(first, tmp_path), expected)
    assert told(tmp_path / "run", verify=True) == [(1, "sound", False), (2, "sound", True)]


def test_megatron_keeps_its_records_and_masters_that_are_no_copy(tmp_path):
    weight = torch.randn(8, 8)
    for step, master in ((1, weight), (2, weight + 1), (3, weight)):
        state = {f"optimizer.state.{k}.fc.weight": weight * 2 for k in ("exp_avg", "exp_avg_sq")}
        state |= {"fc.weight": weight.bfloat16(), "optimizer.state.fp32_param.fc.weight": master}
        dcp.save(state, checkpoint_id=(folder := tmp_path / f"iter_{step:07d}"))
        torch.save({"iteration": step}, folder / "common.pt")
        index = pickle.loads((folder / ".metadata").read_bytes())
        index.mcore_data = {"fc.weight": {"shape": (8, 8)}}
        (folder / ".metadata").write_bytes(pickle.dumps(index))
    tk.prune(tmp_path, keep_optimizer=1, force=True)
    first, second, _ = (dcp.FileSystemReader(f).read_metadata() for f in sorted(tmp_path.iterdir()))
    assert [len(each.state_dict_metadata) for each in (first, second)] == [1, 2]
    assert first.mcore_data == index.mcore_data
    loaded = {"fc.weight": torch.zeros(8, 8).bfloat16()}
    dcp.load(loaded, checkpoint_id=tmp_path / "iter_0000001")
    assert torch.equal(loaded["fc.weight"], weight.bfloat16())


@pytest.mark.parametrize("call", ["sync", "replace", "unlink"])
def test_a_sharded_step_is_whole_whichever_call_fails(call, tmp_path, monkeypatch):
    weights = stock(saved("dcp", tmp_path / "run", [1, 2])[0], tmp_path)["model"]
    real, failures = getattr(system, call), 0
    while True:
        run = shutil.copytree(tmp_path / "run", tmp_path / str(failures))
        calls = iter(range(99))

        def failing(*args, calls=calls, failures=failures, **options):
            if next(calls) == failures:
                raise OSError(5, "Input/output error")
            return real(*args, **options)

        with monkeypatch.context() as patch:
            patch.setattr(system, call, failing)
            tk.prune(run, keep_optimizer=1, force=True)
        assert_same(stock(run / "step-1", tmp_path)["model"], weights)
        if next(calls) <= failures:
            break
        failures += 1
    assert failures
