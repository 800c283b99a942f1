"""Pieces that real processes wrote: four ranks on gloo here, and other people's in the stacks."""

import json
import shutil
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
from tests.support import STACKS, needs_new_torch, run_python

needs_stacks = pytest.mark.skipif(not STACKS.is_dir(), reason="the files of real stacks are absent")
CASES = (
    *("fsdp", "hsdp", "fsdp-tp", "placements", "pipeline", "sharded-tensors", "optimizer"),
    *("hf-fsdp", "hf-hsdp", "hf-fsdp-tp", "hf-consolidated"),
)


@needs_new_torch
@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and uses `lo`")
@pytest.mark.xdist_group("pieces")
class TestFourRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def root(tmp_path_factory):
        root = tmp_path_factory.mktemp("pieces")
        code = "import sys; from tests.formats import piece_ranks; piece_ranks.main(sys.argv[1])"
        run_python(code, root, env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})
        return root

    @pytest.mark.parametrize("case", CASES)
    def test_the_pieces_add_up_to_the_whole(self, root, case):
        got, want = tk.load(root / case), torch.load(root / f"{case}.pt")
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert tk.verify(root / case).ok

    def test_tied_parameters_stay_tied(self, root):
        state = tk.load(root / "fsdp")
        assert state["2.weight"].data_ptr() == state["3.weight"].data_ptr()

    def test_the_optimizer_is_whole_and_can_be_dropped(self, root, tmp_path):
        assert tk.explain(root / "optimizer").categories["optimizer"] >= 2 * 4 * 159
        tk.shrink(root / "optimizer", tmp_path / "small.pt", drop_optimizer=True)
        want = {"model": torch.load(root / "optimizer.pt")["model"]}
        torch.testing.assert_close(torch.load(tmp_path / "small.pt"), want, rtol=0, atol=0)

    @pytest.mark.parametrize("case", ["fsdp", "hsdp", "sharded-tensors", "pipeline", "hf-hsdp"])
    def test_a_missing_rank_is_named(self, root, case, tmp_path):
        folder = shutil.copytree(root / case, tmp_path / case)
        sorted(folder.iterdir())[0].unlink()
        with pytest.raises(tk.CorruptError, match=r"ranks? 0.* missing"):
            tk.load(folder)

    def test_a_missing_pipeline_stage_is_refused(self, root, tmp_path):
        for rank in range(2):
            shutil.copy(root / "pipeline" / f"rank{rank}.pt", tmp_path)
        with pytest.raises(tk.CorruptError, match="ranks 2, 3 are missing"):
            tk.load(tmp_path)
        assert not tk.verify(tmp_path).ok
        assert not tk.recover(tmp_path, tmp_path / "half.pt").complete
        assert "ranks 2, 3 are missing" in str(tk.verify(tmp_path / "half.pt"))

    @pytest.mark.parametrize("name", ["shard-00004-model-00002", "shard-00002", "*-00001-of"])
    def test_a_missing_file_of_safetensors_is_refused(self, root, name, tmp_path):
        folder = shutil.copytree(root / "hf-fsdp", tmp_path / "set")
        for file in folder.glob(f"{name}*"):
            file.unlink()
        with pytest.raises(tk.CorruptError, match="missing"):
            tk.load(folder)

    def test_a_converted_set_no_longer_describes_shards(self, root, tmp_path):
        tk.convert(root / "hf-fsdp", f"{tmp_path}/")
        with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
            assert "DCP" not in json.dumps(file.metadata())


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(31, 67), nn.ReLU(), nn.Linear(67, 5))


@needs_stacks
@pytest.mark.parametrize("path", ["zero2", "zero3", "zero3/global_step1", "fsdp2"])
def test_a_set_converts_to_a_model_that_loads(path, tmp_path):
    expected = STACKS / f"{path[:5]}-expected.pt"
    want = dict(two_layers().state_dict() if path == "fsdp2" else torch.load(expected))
    tk.convert(STACKS / path, f"{tmp_path}/")
    model = two_layers()
    for source in (tmp_path / "model.safetensors", STACKS / path):
        nn.init.zeros_(model[0].weight)
        tk.load_into(model, source)
        torch.testing.assert_close(dict(model.state_dict()), want, rtol=0, atol=0)


@needs_stacks
def test_a_file_of_another_rank_in_its_place_is_named(tmp_path):
    folder = shutil.copytree(STACKS / "zero2/global_step1", tmp_path / "step")
    first, second = sorted(folder.glob("*_optim_states.pt"))
    first.unlink()
    shutil.copy(second, first)
    with pytest.raises(tk.CorruptError, match=r"rank_0_.*another rank's file"):
        tk.load(folder)


@needs_stacks
@pytest.mark.parametrize("stack", ["zero2", "zero3", "fsdp2"])
def test_no_file_of_a_set_can_be_done_without(stack, tmp_path):
    folder = shutil.copytree(STACKS / stack, tmp_path / "set")
    assert tk.verify(folder).ok
    for file in sorted(folder.rglob("*.pt")):
        file.rename(tmp_path / "aside")
        assert not tk.verify(folder).ok, file
        (tmp_path / "aside").rename(file)
