import os
import shutil
import sys

import pytest
import torch

import tensorkeep as tk
from tensorkeep.runs import manifest
from tests.runs.writers import Training, cut_short, damage, every_layout, names, saved, told
from tests.support import run_cli


def numbers(run):
    return [step.number for step in tk.steps(run)]


@every_layout
def test_keep_last_and_keep_every(kind, tmp_path):
    saved(kind, tmp_path, range(1, 8))
    planned = tk.prune(tmp_path, keep_last=2, keep_every=3, dry_run=True)
    before = sum(step.nbytes for step in tk.steps(tmp_path))
    assert tk.prune(tmp_path, keep_last=2, keep_every=3, force=True).steps == planned.steps
    assert numbers(tmp_path) == [3, 6, 7]
    assert planned.freed_bytes == before - sum(step.nbytes for step in tk.steps(tmp_path))


@every_layout
@pytest.mark.parametrize("fault", ["cut short", "damaged", "diverged"])
def test_the_last_step_that_can_be_resumed_stays(kind, fault, tmp_path):
    steps = saved(kind, tmp_path, **({"fill": float("nan")} if fault == "diverged" else {}))
    if fault == "cut short":
        cut_short(kind, steps[-1])
    elif fault == "damaged":
        damage(steps[-1])
    tk.prune(tmp_path, keep_last=0, keep_optimizer=0, force=True)
    assert not steps[0].exists()
    assert told(tmp_path, verify=True)[0] == (9, "sound", True)


@every_layout
def test_keep_optimizer(kind, tmp_path):
    steps = saved(kind, tmp_path)
    for step in steps if kind == "trainer" else ():
        manifest.write(str(step))
    assert tk.prune(tmp_path, keep_optimizer=1, force=True).freed_bytes > 2 * 2 * 32 * 32 * 4
    expected = [(n, "sound", n == 10) for n in (8, 9, 10)]
    assert told(tmp_path) == told(tmp_path, verify=True) == expected
    assert not tk.prune(tmp_path, keep_optimizer=1, force=True).freed_bytes


def test_a_newer_step_without_an_optimizer_replaces_none_with_one(tmp_path):
    steps = saved("trainer", tmp_path)
    (steps[2] / "optimizer.pt").unlink()
    torch.save({"param_groups": []}, steps[1] / "optimizer.pt")
    tk.prune(tmp_path, keep_last=1, force=True)
    assert told(tmp_path, verify=True)[0] == (8, "sound", True)


def test_steps_that_diverged_do_not_pile_up(tmp_path):
    training = Training()
    for step in range(1, 8):
        training.trainer(tmp_path, step, float("nan") if step > 2 else None)
    tk.prune(tmp_path, keep_last=2, force=True)
    assert numbers(tmp_path) == [2, 6, 7]


def test_the_best_step_and_a_linked_one_stay_whole(tmp_path):
    steps = saved("trainer", tmp_path, range(1, 6), best=2)
    (tmp_path / "served").symlink_to(steps[2])
    tk.prune(tmp_path, keep_last=1, keep_optimizer=1, force=True)
    assert [(n, resumable) for n, _, resumable in told(tmp_path)] == [(2, 1), (3, 0), (5, 1)]


@pytest.mark.parametrize(
    "sweep",
    [
        ["dropout0.1_epoch_9.pt", "dropout0.5_epoch_5.pt"],
        ["epoch_9_dropout0.1.pt", "epoch_5_dropout0.5.pt"],
        ["0.1_epoch_9.pt", "0.5_epoch_5.pt"],
        ["lr1e-3.pt", "lr1e-4.pt"],
        ["seed_1.pt", "seed_2.pt"],
        ["resnet18.pt", "resnet50.pt"],
        ["model_1.pt", "model_2.pt"],  # each after as many steps of its optimizer
        ["max_steps_100.pt", "max_steps_200.pt"],
        ["a/epoch_1.pt", "b/epoch_2.pt"],
        ["epoch=1-step=5.ckpt", "epoch=2-step=9-v1.ckpt"],
    ],
    ids=lambda names: names[0],
)
def test_the_runs_of_a_sweep_do_not_replace_each_other(sweep, tmp_path):
    files = [Training().file(tmp_path / name) for name in sweep]
    tk.prune(tmp_path, keep_last=1, force=True)
    assert all(file.exists() for file in files)


def test_where_names_and_contents_disagree_both_stay(tmp_path):
    training = Training()
    training.file(tmp_path / "step_1.pt", step=500)
    training.file(tmp_path / "step_2.pt", step=100)
    report = tk.prune(tmp_path, keep_last=1, force=True)
    assert len(os.listdir(tmp_path)) == 2
    assert "disagree" in str(report)


def test_files_that_were_saved_together_stay_together(tmp_path):
    training = Training()
    for step in (1, 2, 3):
        training.advance()
        torch.save(training.weights(), tmp_path / f"model_{step}.pt")
        torch.save(torch.ones(3), tmp_path / f"predictions_{step}.pt")
        if step < 3:
            torch.save(training.optimizer.state_dict(), tmp_path / f"optimizer_{step}.pt")
    assert tk.latest(tmp_path) == str(tmp_path / "model_2.pt")
    tk.prune(tmp_path, keep_last=1, force=True)
    left = {name for name in os.listdir(tmp_path) if "predictions" not in name}
    assert left == {"model_2.pt", "optimizer_2.pt", "model_3.pt"}
    assert len(os.listdir(tmp_path)) == 6


def test_a_generator_stays_with_the_last_discriminator(tmp_path):
    for letter, count in (("G", 3), ("D", 2)):
        training = Training()
        for step in range(1, count + 1):
            training.file(tmp_path / f"{letter}_{step}.pth")
    tk.prune(tmp_path, keep_last=1, force=True)
    assert sorted(os.listdir(tmp_path)) == ["D_2.pth", "G_2.pth", "G_3.pth"]


def test_steps_that_were_moved_aside_are_left_alone(tmp_path):
    steps = saved("trainer", tmp_path)
    for step in steps:
        shutil.copytree(step, tmp_path / "keep" / step.name)
    shutil.copytree(steps[0], tmp_path / "checkpoint-8-good")
    tk.prune(tmp_path, keep_last=1, force=True)
    assert names(tmp_path) == ["checkpoint-8-good", "checkpoint-10"]
    assert numbers(tmp_path / "keep") == [8, 9, 10]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who has a file open")
def test_a_step_that_is_being_written_stays(tmp_path):
    steps = saved("trainer", tmp_path)
    with (steps[0] / "eval.log").open("w"):
        report = tk.prune(tmp_path, keep_last=1, force=True)
    assert [step.action for step in report.steps] == ["keep", "delete", "keep"]


def test_nothing_goes_once_the_spared_step_has(tmp_path):
    steps = saved("trainer", tmp_path)

    def remove_after_its_check(done, total):
        if done == total:
            (steps[-1] / "optimizer.pt").unlink(missing_ok=True)

    report = tk.prune(tmp_path, keep_last=1, force=True, progress=remove_after_its_check)
    assert not report.freed_bytes
    assert numbers(tmp_path) == [8, 9, 10]


def test_at_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    for step in (1, 2):
        tk.save({"w": torch.ones(2)}, f"{url}/step_{step}/model.pt")
    tk.prune(url, keep_last=1, force=True)
    assert numbers(url) == [2]


def test_it_needs_consent_a_policy_and_a_folder(tmp_path):
    saved("trainer", run := tmp_path / "run")
    tk.archive(run, tmp_path / "run.tka")
    for place, options, cause in [
        (run, {"keep_last": 1}, "--force"),
        (run, {"force": True}, "say what to keep"),
        (run, {"keep_last": -1, "force": True}, "whole number"),
        (tmp_path / "run.tka", {"keep_last": 1, "force": True}, "archive"),
    ]:
        with pytest.raises(tk.UsageError, match=cause):
            tk.prune(place, **options)
    status, out, err = run_cli("prune", run, "--keep-last", "1")
    assert (status, out.count("delete "), "--force" in err) == (2, 2, True)
    assert numbers(run) == [8, 9, 10]
    assert run_cli("prune", run, "--keep-last", "1", "--force")[0] == 0
    assert numbers(run) == [10]


def test_the_steps_that_stay_fold_into_one_count(tmp_path):
    for step in range(1, 31):
        torch.save({"weight": torch.ones(2, 2)}, tmp_path / f"step-{step}.pt")
    pruned = tk.prune(tmp_path, keep_last=29, dry_run=True)
    archived = tk.archive(tmp_path, tmp_path / "run.tka", keep_last=29, dry_run=True)
    for text in (str(pruned), str(archived)):
        assert "step-1.pt" in text
        assert "Left 29 steps unchanged" in text
        assert len(text.splitlines()) < 8
