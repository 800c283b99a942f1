"""Checkpoints that real DeepSpeed writes on three CPU ranks, against its own `zero_to_fp32`."""

import sys

import pytest
import torch

import tensorkeep as tk
from tests.stacks import zero_ranks
from tests.support import assert_same, run_python

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif(sys.platform != "linux", reason="it forks, and uses `lo`"),
]
every_run = pytest.mark.parametrize("run", zero_ranks.RUNS)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed")
    code = "import sys; from tests.stacks import zero_ranks; zero_ranks.main(sys.argv[1])"
    run_python(code, root, env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    return root


@every_run
def test_the_weights_are_those_of_zero_to_fp32(root, run):
    got, want = tk.load(root / run), torch.load(root / f"{run}.pt")
    assert_same({name: got[name] for name in want}, {k: v.detach() for k, v in want.items()})
    assert got["head.weight"].data_ptr() == got["embed.weight"].data_ptr()
    # In stage 1 that script loses the frozen parameters, though the model file has them.
    assert got.keys() - want.keys() == ({"frozen.weight", "frozen.bias"} if "1" in run else set())


@pytest.mark.parametrize("step", ["", "global_step2"])
@pytest.mark.parametrize("run", zero_ranks.UNPARTITIONED)
def test_stage_0_gives_the_masters_that_the_engine_had(root, run, step):
    got, want = tk.load(root / run / step), torch.load(root / f"{run}.pt")
    assert_same({name: got[name] for name in want}, want)
    assert got["head.weight"].data_ptr() == got["embed.weight"].data_ptr()


@every_run
def test_a_converted_step_loads(root, run, tmp_path):
    tk.convert(root / run / "global_step1", tmp_path / "model.pt")
    model = zero_ranks.Network()
    model.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert model.calls == 1


@every_run
def test_each_step_is_one_checkpoint_with_its_optimizer_state(root, run):
    assert [each.status for each in tk.verify(root / run).files] == ["verified"] * 2
    learned = sum(each.nbytes for each in zero_ranks.Network().parameters() if each.requires_grad)
    for step in tk.explain(root / run).files:
        assert step.categories["optimizer"] >= 2 * learned
