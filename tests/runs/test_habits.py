"""Runs as ordinary scripts and people leave them."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import tensorkeep as tk
from tensorkeep.distributed import Writer
from tests.runs.writers import Training, cut_short, names, saved, told
from tests.support import STACKS, needs_stacks


def pruned(run):
    tk.prune(run, keep_last=1, force=True)
    return sorted(os.listdir(run))


@pytest.mark.parametrize(
    "in_order",
    [
        ["checkpoint0099.pth", "checkpoint.pth"],  # DETR
        ["checkpoint1.pt", "checkpoint_2_500.pt", "checkpoint_best.pt", "checkpoint_last.pt"],
        ["checkpoint-1.pth.tar", "last.pth.tar", "recovery-2-100.pth.tar"],  # timm
        ["model_0000999.pth", "model_0001999.pth", "model_final.pth"],  # detectron2
        ["iter_500.pth", "best_coco_bbox_mAP_epoch_1.pth", "epoch_2.pth"],  # mmengine
        ["ckpt.pt.bak.pt", "ckpt.pt"],
    ],
    ids=lambda names: names[0],
)
def test_one_run_may_name_its_steps_in_several_ways(in_order, tmp_path):
    training = Training()
    for name in in_order:
        newest = training.file(tmp_path / "run" / name)
    assert names(tmp_path / "run") == in_order
    assert tk.latest(tmp_path / "run") == str(newest)


def test_the_last_files_of_two_runs_are_not_compared(tmp_path):
    Training().file(tmp_path / "adam_last.pt", step=9)
    Training().file(tmp_path / "sgd_last.pt", step=5)
    with pytest.raises(tk.UsageError, match="several runs"):
        tk.latest(tmp_path)


def test_nor_are_those_of_a_lightning_sweep(tmp_path):
    for rate, step in ((0.1, 9), (0.2, 5)):
        record = {"pytorch-lightning_version": "2", "hyper_parameters": {"lr": rate}}
        Training().file(tmp_path / f"lr={rate}-step={step}.ckpt", global_step=step, **record)
    with pytest.raises(tk.UsageError, match="several runs"):
        tk.latest(tmp_path)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_called_best_marks_its_step(link, tmp_path):
    steps = saved("loose", tmp_path)
    link(steps[0], tmp_path / "best.pt")
    assert [(step.number, step.best) for step in tk.steps(tmp_path)] == [(8, 1), (9, 0), (10, 0)]
    assert pruned(tmp_path) == ["best.pt", "model_step10.pt", "model_step8.pt"]


def test_a_step_that_a_later_one_links_into_stays(tmp_path):
    steps = saved("trainer", tmp_path)
    (steps[2] / "model.safetensors").unlink()
    (steps[2] / "model.safetensors").symlink_to(steps[0] / "model.safetensors")
    assert pruned(tmp_path) == ["checkpoint-10", "checkpoint-8"]


def test_the_step_that_last_checkpoint_names_is_the_latest(tmp_path):
    steps = saved("loose", tmp_path)
    (tmp_path / "last_checkpoint").write_text(f"/moved/{steps[1].name}")
    assert tk.latest(tmp_path) == str(steps[1])
    assert pruned(tmp_path) == ["last_checkpoint", "model_step10.pt", "model_step9.pt"]


def test_a_step_that_is_counted_within_its_epoch(tmp_path):
    training = Training()
    training.file(tmp_path / "epoch_1_step_500.pt", step=500)
    training.file(tmp_path / "epoch_2_step_100.pt", step=100)
    assert pruned(tmp_path) == ["epoch_2_step_100.pt"]


def test_what_is_left_of_another_model_replaces_nothing(tmp_path):
    saved("loose", tmp_path, [1, 2])
    Training(width=8).loose(tmp_path, 9)
    assert "model_step2.pt" in pruned(tmp_path)


def test_each_run_of_a_sweep_keeps_its_newest_step_and_its_own_optimizer(tmp_path):
    for run, steps in (("adam", [5]), ("sgd", [5, 6, 7])):
        training = Training()
        for step in steps:
            training.advance()
            torch.save(training.weights(), tmp_path / f"{run}_model_{step}.pt")
            torch.save(training.optimizer.state_dict(), tmp_path / f"{run}_optim_{step}.pt")
    expected = ["adam_model_5.pt", "adam_optim_5.pt", "sgd_model_7.pt", "sgd_optim_7.pt"]
    assert pruned(tmp_path) == expected


def test_data_and_unknown_formats_stay(tmp_path):
    saved("loose", tmp_path, [2, 3])
    for step in (2, 3):
        torch.save({"features": torch.ones(3, 3)}, tmp_path / f"features_step{step}.pt")
    (tmp_path / "model_step1.pt").write_bytes(b"\x28\xb5\x2f\xfd" + bytes(range(99)))
    assert len(pruned(tmp_path)) == 4
    assert not (tmp_path / "model_step2.pt").exists()


def test_two_saves_in_a_row_may_be_cut_short(tmp_path):
    steps = saved("folder", tmp_path)
    for step in steps[1:]:
        cut_short("folder", step)
    assert tk.latest(tmp_path) == str(steps[0])
    assert len(pruned(tmp_path)) == 3


def test_a_script_may_change_its_files(tmp_path):
    steps = saved("folder", tmp_path, range(1, 6))
    torch.save(Training().weights(), steps[0] / "ema.pt")
    assert tk.latest(tmp_path) == str(steps[-1])
    assert pruned(tmp_path) == ["step_1", "step_5"]


def test_results_and_deleted_optimizers_make_no_step_unfinished(tmp_path):
    steps = saved("folder", tmp_path)
    (steps[1] / "optimizer.pt").unlink()
    for step in steps[:2]:
        (step / "eval_results.json").write_text("{}")
    assert told(tmp_path) == [(8, "sound", True), (9, "sound", False), (10, "sound", True)]


@pytest.mark.parametrize("kind", ["loose", "folder", "megatron"])
def test_a_run_whose_steps_all_end_early_is_not_begun_again(kind, tmp_path):
    saved(kind, tmp_path, [9] if kind == "megatron" else [8, 9])
    for file in tmp_path.rglob("model*.pt"):
        os.truncate(file, 2000)
    with pytest.raises(tk.CorruptError):
        tk.latest(tmp_path)


def test_a_script_that_only_borrows_the_trainers_names(tmp_path):
    steps = saved("trainer", tmp_path)
    for file in [*tmp_path.glob("*/trainer_state.json"), *tmp_path.glob("*/rng_state.pth")]:
        file.unlink()
    assert tk.latest(tmp_path) == str(steps[-1])


def test_a_log_beside_the_weights_may_hold_nan(tmp_path):
    file = Training().file(tmp_path / "step_1.pt", val_losses=torch.full((9,), torch.nan))
    assert tk.latest(tmp_path) == str(file)


def test_an_optimizer_in_a_form_of_its_own(tmp_path):
    for step in saved("trainer", tmp_path):
        torch.save({"slots": [torch.ones(9)]}, step / "optimizer.pt")
    assert told(tmp_path, verify=True)[-1] == (10, "sound", True)
    assert pruned(tmp_path) == ["checkpoint-10"]


def test_folders_with_bare_names_and_files_of_ranks(tmp_path):
    steps = saved("folder", tmp_path / "run", [1, 2, 3])
    for step in steps:
        for rank in (0, 1):
            torch.save(torch.get_rng_state(), step / f"rng_{rank}.pt")
    assert tk.latest(tmp_path / "run") == str(steps[2])
    for step, name in zip(steps, ["1", "2", "last"], strict=True):
        for file in step.glob("rng_*"):
            file.unlink()
        step.rename(step.with_name(name))
    assert names(tmp_path / "run") == ["1", "2", "last"]
    for seed in (1, 2):
        shutil.copytree(tmp_path / "run" / str(seed), tmp_path / "seeds" / str(seed + 40))
    assert pruned(tmp_path / "seeds") == ["41", "42"]


def test_the_files_of_our_own_writer_have_other_names_in_each_step(tmp_path):
    for step in (1, 2):
        dcp.save(Training().weights(), storage_writer=Writer(tmp_path / f"step-{step}"))
    assert pruned(tmp_path) == ["step-2"]


def test_a_last_step_that_was_exported_as_torchtitan_does(tmp_path):
    saved("dcp", tmp_path, [1, 2])
    (tmp_path / "step-3").mkdir()
    save_file(Training().weights(), tmp_path / "step-3/model.safetensors")
    assert told(tmp_path) == [(1, "sound", True), (2, "sound", True), (3, "sound", False)]


@needs_stacks
@pytest.mark.parametrize("weights", [{}, {"weight": torch.ones(0), "bias": torch.ones(3)}])
def test_deepspeeds_files_stay_where_the_model_is_a_placeholder(weights, tmp_path):
    steps = saved("trainer", tmp_path, [1, 2, 3])
    for step in steps:
        (step / "optimizer.pt").unlink()
        shutil.copytree(STACKS / "zero3/global_step1", step / "global_step1")
        (step / "latest").write_text("global_step1")
    save_file(weights, steps[0] / "model.safetensors")
    report = tk.prune(tmp_path, keep_optimizer=1, force=True)
    assert [step.action for step in report.steps] == ["keep", "drop optimizer", "keep"]


def test_the_best_of_a_checkpointer(tmp_path):
    training = Training()
    with tk.Checkpointer(tmp_path / "run", keep_last=None, metric="acc", mode="max") as saver:
        for step, accuracy in enumerate([0.1, 0.9, 0.5, 0.9, 0.2]):
            training.advance()
            saver.save(step, {"acc": accuracy}, model=training.model)
    assert pruned(tmp_path / "run") == ["step-00000001.pt", "step-00000004.pt"]
    tk.convert(tmp_path / "run", tmp_path / "best.pt", step="best")
    expected = torch.load(tmp_path / "run/step-00000001.pt")["model"]
    assert torch.equal(torch.load(tmp_path / "best.pt")["weight"], expected["weight"])


@pytest.mark.parametrize("metric", ["val_spearman=0.{}", "Reward={}0"])
def test_lightning_records_that_a_value_in_a_name_is_a_metric(metric, tmp_path):
    training, paths = Training(), []
    for step, value in enumerate((3, 9, 5, 4)):
        paths.append(tmp_path / f"step={step}-{metric.format(value)}.ckpt")
        best = {"monitor": metric.partition("=")[0], "best_model_path": paths[:2][-1].name}
        record = {"pytorch-lightning_version": "2.6.0", "callbacks": {"ModelCheckpoint": best}}
        training.file(paths[-1], global_step=step, **record)
    assert tk.history(tmp_path).steps == [0, 1, 2, 3]
    tk.prune(tmp_path, keep_last=1, force=True)
    assert sorted(tmp_path.iterdir()) == [paths[1], paths[3]]


@pytest.mark.parametrize(
    ("kind", "emptied", "missing", "status"),
    [
        ("trainer", ["config.json"], [], "damaged"),
        ("trainer", [], ["scheduler.pt"], "damaged"),
        ("accelerate", ["random_states_0.pkl"], [], "unfinished"),
        ("folder", ["meta.json"], [], "unfinished"),
        ("accelerate_ranks", [], ["random_states_0.pkl"], "unfinished"),
        ("accelerate_ranks", ["scheduler.bin"], ["random_states_0.pkl"], "unfinished"),
    ],
)
def test_a_step_needs_its_small_files_too(kind, emptied, missing, status, tmp_path):
    *_, before, newest = saved(kind, tmp_path)
    for name in emptied:
        (newest / name).write_bytes(b"")
    for name in missing:
        (newest / name).unlink()
    tk.prune(tmp_path, keep_last=1, force=True)
    assert told(tmp_path) == [(9, "sound", True), (10, status, False)]
    assert tk.latest(tmp_path) == str(before)


def test_a_json_file_that_is_never_one_value_is_not_cut_short(tmp_path):
    for step in saved("folder", tmp_path):
        (step / "meta.json").write_text("{}\n{}\n")
    assert told(tmp_path, verify=True) == [(n, "sound", True) for n in (8, 9, 10)]


def test_what_verl_leaves_of_a_step_that_it_deleted_is_no_step(tmp_path):
    shutil.rmtree(saved("verl", tmp_path)[0] / "actor")
    assert names(tmp_path) == ["global_step_9", "global_step_10"]
    assert tk.verify(tmp_path).ok
