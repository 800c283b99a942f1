"""`shrink --in-place --keep-newest` leaves a run the step that it would resume from."""

import pytest
import torch

import tensorkeep as tk
from tensorkeep.runs import manifest
from tests.runs.writers import Training, cut_short, damage, every_layout, saved, told


def contents(step):
    files = [step] if step.is_file() else sorted(step.rglob("*"))
    return [file.read_bytes() for file in files if file.is_file()]


def strip(run, **options):
    options = options or {"drop_optimizer": True}
    return tk.shrink_in_place(run, keep_newest=True, force=True, **options)


@every_layout
@pytest.mark.parametrize("fault", ["cut short", "damaged", "diverged"])
def test_the_last_step_that_can_be_resumed_is_left_alone(kind, fault, tmp_path):
    steps = saved(kind, tmp_path, **({"fill": float("nan")} if fault == "diverged" else {}))
    if fault == "cut short":
        cut_short(kind, steps[-1])
    elif fault == "damaged":
        damage(steps[-1])
    before = list(map(contents, steps))
    strip(tmp_path, **({"dtype": "bfloat16"} if fault == "damaged" else {"drop_optimizer": True}))
    assert list(map(contents, steps[1:])) == before[1:]
    assert kind == "dcp" or contents(steps[0]) != before[0]  # a set of files is never changed


@pytest.mark.parametrize(
    ("older", "kept"),
    [
        ([], ["dropout0.1_epoch_9.pt", "dropout0.5_epoch_5.pt"]),
        (["epoch_1_step_500.pt", "epoch_1_step_1000.pt"], ["epoch_2_step_500.pt"]),
    ],
)
def test_names_do_not_mislead_it(older, kept, tmp_path):
    training = Training()
    for name in older + kept:
        training.file(tmp_path / name)
    assert [each.source for each in strip(tmp_path).files] == [str(tmp_path / n) for n in older]


def test_a_rolled_back_run_keeps_the_step_that_it_resumes_from(tmp_path):
    training = Training()
    state = {"model": training.model, "optimizer": training.optimizer}
    with tk.Checkpointer(tmp_path, keep_last=9) as checkpointer:
        for step in (10, 20, 30, 15):
            if step == 15:
                checkpointer.restore(step=10, **state)
            training.advance()
            checkpointer.save(step, **state)
    assert strip(tmp_path).files
    assert "optimizer" in torch.load(tmp_path / "step-00000015.pt")
    assert tk.Checkpointer(tmp_path).restore(**state).step == 15


def test_the_whole_run_is_changed_if_it_is_named_and_manifests_stay_true(tmp_path):
    for step in saved("trainer", tmp_path):
        manifest.write(str(step))
    report = tk.shrink_in_place(tmp_path, dtype="bfloat16", force=True)
    assert len(report.files) == 3
    assert "rng_state" not in str(report)  # it is only counted
    assert told(tmp_path, verify=True) == [(n, "sound", True) for n in (8, 9, 10)]


def test_a_file_that_fails_its_manifest_gets_no_new_checksum(tmp_path):
    manifest.write(str(step := saved("trainer", tmp_path)[0]))
    (weights := step / "model.safetensors").write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert [each.file for each in strip(tmp_path, dtype="bfloat16").failed] == [str(weights)]
    assert told(tmp_path, verify=True)[0][1] == "damaged"


def test_the_shards_of_an_older_step_are_cast_together(tmp_path):
    for step in saved("trainer", tmp_path, (1, 2)):
        (step / "model.safetensors").rename(weights := tmp_path / "weights.safetensors")
        tk.convert(weights, f"{step}/", max_shard_size=200)
        weights.unlink()
        manifest.write(str(step))
    before = sorted(tmp_path.rglob("*"))
    assert len(strip(tmp_path, dtype="bfloat16").files) == 1
    assert sorted(tmp_path.rglob("*")) == before
    dtypes = [tk.load(step.path)["weight"].dtype for step in tk.steps(tmp_path)]
    assert (dtypes, tk.verify(tmp_path).status) == ([torch.bfloat16, torch.float32], "verified")
