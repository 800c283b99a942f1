"""What `explain FOLDER` says that an archive would save."""

import shlex

import pytest
import torch

import tensorkeep as tk
from tensorkeep.cli.main import main
from tests.formats.tka.runs import drifting

SHAPE = (300, 500)
STATES = {
    "weights": lambda weight, frozen: {"w": weight.bfloat16()},
    "masters": lambda weight, frozen: {"model": weight.bfloat16(), "master": weight},
    "mostly frozen": lambda weight, frozen: {"base": frozen, "adapter": weight[:30].clone()},
    "noise": lambda weight, frozen: {"m": torch.randn(SHAPE)},
}


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_the_estimate_is_near_what_its_command_saves(state, tmp_path, tka):
    (run := tmp_path / "run").mkdir()
    (frozen,) = drifting(1, SHAPE, seed=1)
    for step, weight in enumerate(drifting(6, SHAPE)):
        torch.save(state(weight, frozen), run / f"step-{step}.pt")
    report = tk.explain(run)
    (item,) = (each for each in report.reclaimable if each.kind == "archive")
    assert item.estimated
    assert "Estimated from samples" in str(report)
    assert main(shlex.split(item.fix)[1:]) == 0
    saved = report.file_bytes - tka.stat().st_size
    assert abs(item.bytes - saved) < 0.08 * report.file_bytes
