"""Folders that the Checkpointer of 0.1.0 wrote, with `origin=` the folder's name in each save.

rollback: saved 10, 20 and 30, went back to 10, and saved 15.
returned: saved 10 and 30, went back to 10, saved 15, went back to 30, and saved 31.
scratch:  saved 110 and 120.
sharded:  on two ranks, saved 10 (since removed) and 20, went back to 10, and saved 15.
"""

import os
import shutil

import pytest
import torch

import tensorkeep as tk
from tests.compatibility.record import HERE


def merged(folder, *names):
    for name in names:
        shutil.copytree(HERE / "0.1.0" / "histories" / name, folder, dirs_exist_ok=True)
    return tk.Checkpointer(folder, keep_last=2, background=False)


def listed(checkpointer):
    """Abandoned steps are negative."""
    return [-each.step if each.abandoned else each.step for each in checkpointer.list()]


@pytest.mark.parametrize(
    ("name", "steps"),
    [("rollback", [10, -20, -30, 15]), ("returned", [10, 30, -15, 31]), ("sharded", [-20, 15])],
)
def test_they_keep_their_meaning(tmp_path, name, steps):
    checkpointer, last = merged(tmp_path, name), steps[-1]
    assert listed(checkpointer) == steps
    restored = checkpointer.restore()
    assert (restored.step, restored.values) == (last, {"origin": name})
    checkpointer.save(last + 1)
    assert listed(tk.Checkpointer(tmp_path)) == [last, last + 1]


def test_a_sharded_one_restores_its_model(tmp_path):
    model = torch.nn.Linear(2, 2, bias=False)
    merged(tmp_path, "sharded").restore(model=model)
    assert torch.equal(model.weight, torch.eye(2))


def test_a_rollback_outlives_the_checkpoint_that_recorded_it(tmp_path):
    merged(tmp_path, "rollback")
    tk.Checkpointer(tmp_path, keep_last=None, background=False).save(16)
    for step in (15, 16):
        (tmp_path / f"step-{step:08d}.pt").unlink()
    assert tk.Checkpointer(tmp_path).restore().step == 10


@pytest.mark.parametrize(("size", "step"), [(5000, 10), (100, 30)])
def test_the_only_record_of_a_rollback_is_truncated(tmp_path, size, step):
    checkpointer = merged(tmp_path, "rollback")
    os.truncate(tmp_path / "step-00000015.pt", size)
    with pytest.warns(tk.TensorkeepWarning, match="skipped .*step-00000015"):
        assert checkpointer.restore().step == step


def test_a_scratch_folder_is_copied_back(tmp_path):
    checkpointer = merged(tmp_path, "returned", "scratch")
    assert checkpointer.restore().step == 120
    checkpointer.save(130)
    assert listed(checkpointer) == [120, 130]


def test_a_rollback_that_may_mean_either_folder_needs_a_decision(tmp_path):
    checkpointer = merged(tmp_path, "rollback", "scratch")  # 20 and 120 have one serial
    for call in (checkpointer.restore, lambda: checkpointer.save(130)):
        with pytest.raises(tk.UsageError, match=r"cannot be told .*00000120.*restore\(step="):
            call()
    checkpointer.restore(120)
    checkpointer.save(130)
    assert listed(checkpointer) == [120, 130]


def test_their_serials_never_abandon_a_newer_checkpoint(tmp_path):
    with tk.Checkpointer(tmp_path / "scratch") as scratch:
        for step in (40, 50, 60):
            scratch.save(step)
    checkpointer = merged(tmp_path / "scratch", "rollback")
    assert listed(checkpointer) == [10, -20, -30, 15, 40, 50, 60]
