"""`convert(to="dcp")`, judged by stock's `dcp.load`."""

import errno
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint import FileSystemReader

import tensorkeep as tk
from tensorkeep.files import system
from tests import sharding
from tests.support import assert_same, needs_new_torch, run_python


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tensorkeep.sharded.dcp_writer._SHARD_BYTES", 40)


def checkpoint(seed):
    torch.manual_seed(seed)
    table = torch.rand(7, 3)
    model = {"wte": table, "head": table, "view": table.T[1:], "half": torch.rand(50).bfloat16()}
    model |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(seed)}
    optimizer = {"state": {0: {"m": torch.rand(2)}}, "param_groups": [{"lr": seed, "params": [0]}]}
    return {
        "model": model,
        "optimizer": optimizer,
        "step": seed,
        "losses": [seed, 2],
        "pair": (1, seed),
    }


def test_stock_loads_a_training_checkpoint():
    torch.save(checkpoint(1), "in.pt")
    report = tk.convert("in.pt", "out", to="dcp")
    assert (report.format, [Path(f).name for f in report.files]) == (
        "dcp",
        ["__0_0.distcp", ".metadata"],
    )
    torch.testing.assert_close(tk.load("out"), checkpoint(1), rtol=0, atol=0)
    loaded = sharding.load(checkpoint(2), FileSystemReader("out"))
    torch.testing.assert_close(loaded, checkpoint(1), rtol=0, atol=0)


@needs_new_torch
def test_it_is_written_without_torch_and_stock_reshards_it():
    save_file({"w": torch.arange(35.0).view(7, 5)}, "in.safetensors")
    run_python("""
        import sys
        from tensorkeep.cli.main import main
        from tensorkeep.sharded import dcp_writer
        dcp_writer._SHARD_BYTES = 40
        assert main(["convert", "in.safetensors", "out", "--to", "dcp"]) == 0
        assert "torch" not in sys.modules
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Shard, init_device_mesh, zeros
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
        mesh = init_device_mesh("cpu", (3,))
        for axis in (0, 1):
            state = {"w": zeros(7, 5, device_mesh=mesh, placements=[Shard(axis)])}
            dcp.load(state, checkpoint_id="out", no_dist=True)
            wanted = torch.arange(35.0).view(7, 5).chunk(3, axis)[1]
            assert torch.equal(state["w"].to_local(), wanted)
    """)


def test_a_url_is_replaced_like_a_folder(tmp_path):
    for seed in (1, 2):
        torch.save(checkpoint(seed), "in.pt")
        tk.convert("in.pt", url := f"memory://{tmp_path.name}/out", to="dcp", force=True)
    torch.testing.assert_close(tk.load(url), checkpoint(2), rtol=0, atol=0)


def test_a_head_that_the_config_ties_is_written_too():
    Path("in").mkdir()
    Path("in/config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"]}))
    save_file({"transformer.wte.weight": (table := torch.rand(4, 2))}, "in/model.safetensors")
    tk.convert("in", "out", to="dcp")
    assert_same(tk.load("out"), {"transformer.wte.weight": table, "lm_head.weight": table})
    assert Path("out/config.json").exists()


def test_an_old_checkpoint_goes_only_by_force_and_only_for_a_sound_one():
    sharding.save({"w": torch.zeros(2)}, "out")
    old = {path: path.read_bytes() for path in Path("out").iterdir()}
    torch.save({"w": (marked := torch.full((9,), 1.5))}, "in.pt")
    with pytest.raises(tk.UsageError, match="already holds"):
        tk.convert("in.pt", "out", to="dcp")
    Path("bad.pt").write_bytes(
        Path("in.pt").read_bytes().replace(marked.numpy().tobytes(), bytes(36))
    )
    with pytest.raises(tk.CorruptError):
        tk.convert("bad.pt", "out", to="dcp", force=True)
    tk.convert("in.pt", "out", to="dcp", dry_run=True)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == old
    tk.convert("in.pt", "out", to="dcp", force=True)
    assert len(list(Path("out").iterdir())) == 2
    assert_same(sharding.load({"w": torch.zeros(9)}, FileSystemReader("out")), {"w": marked})


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ([torch.ones(1)], "is a dict"),
        ({"a": {"b": torch.ones(1)}, "a.b": 1}, "two values have the path"),
        ({"w": torch.ones(1).to_sparse()}, "not a plain dense tensor"),
    ],
)
def test_what_it_cannot_hold_is_refused(tree, cause):
    torch.save(tree, "in.pt")
    with pytest.raises(tk.UnsavableError, match=cause):
        tk.convert("in.pt", "out", to="dcp")
    assert not Path("out").exists()


def test_a_failure_at_the_index_leaves_the_old_checkpoint(monkeypatch):
    for seed in (1, 2):
        torch.save(checkpoint(seed), f"{seed}.pt")
    tk.convert("1.pt", "out", to="dcp")
    before, write = sorted(Path("out").iterdir()), system.write

    def fill_the_disk(fd, data):
        if b"StorageInfo" in bytes(data):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data)

    monkeypatch.setattr(system, "write", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        tk.convert("2.pt", "out", to="dcp", force=True)
    assert (sorted(Path("out").iterdir()), tk.load("out")["step"]) == (before, 1)
