import json
import os
import shutil
import stat
import zipfile

import fsspec
import pytest
import torch
from safetensors.torch import save_file

import tensorkeep as tk
from tensorkeep.runs import manifest
from tests.runs.writers import Training, cut_short, damage, every_layout, names, saved, told
from tests.support import STACKS, assert_same, needs_stacks, run_cli


@every_layout
def test_steps_are_listed_oldest_first_on_a_disk_at_a_url_and_in_archives(kind, tmp_path):
    steps = saved(kind, run := tmp_path / "run")
    for age, step in enumerate(steps):
        os.utime(step, (1e9 - age, 1e9 - age))
    assert [step.path for step in tk.steps(run)] == list(map(str, steps))
    assert sum(step.nbytes for step in tk.steps(run)) == sum(
        file.stat().st_size for step in steps for file in [step, *step.rglob("*")] if file.is_file()
    )
    tk.archive(run, tmp_path / "run.tka")
    shutil.make_archive(tmp_path / "run", "zip", tmp_path, "run")
    url = f"memory://{tmp_path.name}/run"
    fsspec.filesystem("memory").put(str(run), url, recursive=True)
    for place in (run, tmp_path / "run.tka", tmp_path / "run.zip", url):
        assert told(place, verify=True) == [(n, "sound", True) for n in (8, 9, 10)]
        assert tk.latest(place).replace("\\", "/").endswith(f"/{steps[-1].name}")
        assert tk.verify(tk.latest(place)).ok
    assert told(steps[0]) == [(8, "sound", True)]


@every_layout
def test_latest_passes_over_a_save_that_was_cut_short(kind, tmp_path):
    steps = saved(kind, tmp_path)
    cut_short(kind, steps[-1])
    assert told(tmp_path)[-1] == (10, "unfinished", False)
    assert "lacks" in tk.steps(tmp_path)[-1].cause
    assert tk.latest(tmp_path) == str(steps[1])


@every_layout
@pytest.mark.parametrize("fill", [float("nan"), float("inf")])
def test_latest_passes_over_a_step_that_diverged(kind, fill, tmp_path):
    steps = saved(kind, tmp_path, fill=fill)
    assert told(tmp_path, verify=True)[-1] == (10, "non-finite", False)
    assert tk.latest(tmp_path) == str(steps[1])


@every_layout
def test_latest_passes_over_damage_and_fails_if_that_is_all(kind, tmp_path):
    steps = saved(kind, tmp_path)
    damage(steps[-1])
    assert tk.latest(tmp_path) == str(steps[1])
    damage(steps[0])
    damage(steps[1])
    with pytest.raises(tk.CorruptError, match="none of its finished steps is sound"):
        tk.latest(tmp_path)


@pytest.mark.parametrize("kind", ["trainer", "accelerate", "dcp", "loose"])
def test_there_is_no_latest_before_the_first_step_is_finished(kind, tmp_path):
    assert tk.latest(tmp_path / "not yet") is tk.latest(tmp_path) is None
    cut_short(kind, *saved(kind, tmp_path, [5]))
    assert tk.latest(tmp_path) is None


# Each in the order in which its trainer writes them, before the run's pointer.
FIRST_SAVES = {
    "deepspeed": ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"],
    "megatron": ["mp_rank_00/distrib_optim.pt", "mp_rank_00/model_optim_rng.pt"],
    "verl": [
        *(f"actor/{part}_world_size_1_rank_0.pt" for part in ("model", "optim", "extra_state")),
        "data.pt",
    ],
    "accelerate": ["model.safetensors", "optimizer.bin", "random_states_0.pkl"],
    # Rank 1 has nothing else to write.
    "accelerate_ranks": [
        *("random_states_1.pkl", "model.safetensors", "optimizer.bin", "scheduler.bin"),
        "random_states_0.pkl",
    ],
}


@pytest.mark.parametrize("kind", FIRST_SAVES)
def test_a_first_save_that_was_cut_between_any_two_files(kind, tmp_path):
    (step,) = saved(kind, tmp_path, [5])
    for pointer in tmp_path.glob("latest*"):
        pointer.unlink()
    assert tk.latest(tmp_path) == str(step)  # as if it had been copied here
    for name in reversed(FIRST_SAVES[kind][1:]):
        (step / name).unlink()
        assert told(tmp_path) == [(5, "unfinished", False)]
        assert tk.latest(tmp_path) is None


def test_a_first_save_that_lacks_a_rank(tmp_path):
    (step,) = saved("verl", tmp_path, [5])
    for file in list((step / "actor").iterdir()):
        file.rename(file.with_name(file.name.replace("size_1", "size_2")))
    with pytest.raises(tk.CorruptError, match="ranks are missing"):
        tk.latest(tmp_path)
    (tmp_path / "latest_checkpointed_iteration.txt").unlink()
    assert tk.latest(tmp_path) is None


@pytest.mark.parametrize("kind", ["deepspeed", "verl"])
def test_weights_alone_are_a_step_if_the_pointer_or_the_user_names_them(kind, tmp_path):
    (step,) = saved(kind, tmp_path, [5])
    next(step.rglob("*optim*")).unlink()
    assert told(tmp_path) == told(tmp_path / "global*") == [(5, "sound", False)]
    next(tmp_path.glob("latest*")).unlink()
    assert told(step) == [(5, "sound", False)]


def test_a_run_that_deleted_its_step_before_a_cut_save_is_not_begun_again(tmp_path):
    cut_short("verl", *saved("verl", tmp_path, [10]))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    with pytest.raises(tk.CorruptError, match="step 5 is gone"):
        tk.latest(tmp_path)


def test_the_disk_of_a_later_node_lacks_rank_0(tmp_path):
    (step,) = saved("accelerate_ranks", tmp_path, [5])
    for rank in (0, 1):
        (step / f"random_states_{rank}.pkl").rename(step / f"random_states_{rank + 2}.pkl")
    assert tk.latest(tmp_path) == str(step)


def zipped(run, links):
    """As `zip --symlinks` does it."""
    path = shutil.make_archive(run, "zip", run)
    with zipfile.ZipFile(path, "a") as archive:
        for name, target in links.items():
            link = zipfile.ZipInfo(name)
            link.create_system, link.external_attr = 3, (stat.S_IFLNK | 0o777) << 16
            archive.writestr(link, target)
    return path


@pytest.mark.parametrize("kind", ["lightning", "dcp"])
def test_links_in_a_zip_are_other_names_of_its_steps(kind, tmp_path):
    steps = saved(kind, run := tmp_path / "run")
    links = {"last.ckpt": steps[2].name, "best.ckpt": f"./{steps[0].name}", "all/top": ".."}
    path = zipped(run, links | {"loop": "loop", "outside": "../run"})
    assert told(path, verify=True) == told(run)
    assert [step.best for step in tk.steps(path)] == [True, False, False]
    assert tk.verify(path).ok
    assert_same(tk.load(f"{path}/last.ckpt"), tk.load(steps[2]))
    for name in ("loop", "outside"):
        with pytest.raises(FileNotFoundError):
            tk.load(f"{path}/{name}")


def test_a_link_in_a_zip_hides_no_pickle_from_a_scan(tmp_path):
    saved("lightning", run := tmp_path / "run", [1])
    assert not tk.verify(zipped(run, {"link.pkl": "cos\ngetcwd\n)R."}), safe=True).ok


def test_a_trainer_that_was_killed_in_its_first_file(tmp_path):
    (step,) = saved("trainer", tmp_path, [5])
    for file in step.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            file.unlink()
    assert told(tmp_path) == [(5, "unfinished", False)]


def test_the_only_file_of_a_run_is_never_taken_for_no_step(tmp_path):
    file = Training().file(tmp_path / "last.pt")
    assert tk.latest(tmp_path) == str(file)
    cut_short("loose", file)
    with pytest.raises(tk.CorruptError, match=r"last\.pt"):
        tk.latest(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_file_that_ends_early_shows_without_reading_tensors(name, tmp_path):
    file = saved("trainer", tmp_path, log=500)[-1] / name
    assert told(tmp_path)[-1] == (10, "sound", True)
    file.write_bytes(file.read_bytes()[:-100])
    assert tk.steps(tmp_path)[-1].status == ("unfinished" if "json" in name else "damaged")


def test_a_mask_may_hold_infinities(tmp_path):
    training = Training()
    steps = [training.loose(tmp_path, step, float("-inf")) for step in (1, 2)]
    assert tk.latest(tmp_path) == str(steps[1])


def test_final_models_logs_and_links_are_no_steps(tmp_path):
    steps = saved("trainer", tmp_path)
    for folder in (tmp_path, tmp_path / "final"):
        shutil.copytree(steps[0], folder, ignore=lambda *_: ["optimizer.pt"], dirs_exist_ok=True)
    (tmp_path / "samples_step_9").mkdir()
    (tmp_path / "samples_step_9/a.png").write_bytes(b"\x89PNG")
    shutil.copytree(steps[0], tmp_path / ".tensorkeep-staging/checkpoint-11")
    (tmp_path / "last").symlink_to(steps[-1])
    (tmp_path / "gone.ckpt").symlink_to("nowhere")
    assert names(tmp_path) == [step.name for step in steps]
    assert tk.latest(tmp_path / "final") is None


def test_what_a_step_records_goes_before_its_name(tmp_path):
    steps = saved("trainer", tmp_path)
    shutil.copytree(steps[0], tmp_path / "checkpoint-900")
    assert tk.latest(tmp_path) == str(steps[-1])


@pytest.mark.parametrize(
    "in_order",
    [
        ["epoch_1_step_500.pt", "epoch_1_step_1000.pt", "epoch_2_step_500.pt"],
        ["step_900_epoch_1.pt", "step_100_epoch_2.pt"],
        ["checkpoint_3_900.pt", "checkpoint_4_100.pt"],
        ["resnet50_9.pth", "resnet50_10.pth"],
        ["9.pt", "10.pt"],
        ["epoch=9-val_loss=0.91.ckpt", "epoch=10-val_loss=0.25.ckpt"],
        ["weights.09-0.93.pt", "weights.10-0.80.pt"],
        ["lr0.001_seed_3_9.pt", "lr0.001_seed_3_10.pt"],
        ["ep0-ba900-rank0.pt", "ep1-ba1000-rank0.pt"],
        ["ppo_900_steps.pth", "ppo_1000_steps.pth"],
    ],
    ids=lambda names: names[0],
)
def test_all_the_numbers_in_a_name_count(in_order, tmp_path):
    for name in reversed(in_order):
        torch.save(Training().weights(), tmp_path / name)
    assert names(tmp_path) == in_order
    tk.prune(tmp_path, keep_last=1, force=True)
    assert os.listdir(tmp_path) == in_order[-1:]


def test_unnumbered_files_go_by_what_they_record(tmp_path):
    training = Training()
    training.file(tmp_path / "last.pt")
    training.file(tmp_path / "epoch_1.pt")
    best = training.file(tmp_path / "best.pt")
    torch.save(training.weights(), tmp_path / "exported.pt")
    assert names(tmp_path) == ["last.pt", "epoch_1.pt", "best.pt"]
    assert tk.latest(tmp_path) == str(best)


def test_latest_does_not_choose_between_runs(tmp_path):
    for name in ("adam_epoch_9.pt", "sgd_epoch_5.pt", "sgd_epoch_4.pt"):
        Training().file(tmp_path / "sweep" / name)
    with pytest.raises(tk.UsageError, match="several runs"):
        tk.latest(tmp_path / "sweep")
    assert tk.latest(tmp_path / "sweep/sgd_*.pt") == str(tmp_path / "sweep/sgd_epoch_5.pt")
    for name in ("epochs3", "epochs5"):
        saved("trainer", tmp_path / "folders" / name)
    with pytest.raises(tk.UsageError, match="several runs"):
        tk.latest(tmp_path / "folders")


def test_times_never_decide(tmp_path):
    for name in ("a.pt", "b.pt"):
        torch.save(Training().weights(), tmp_path / name)
    with pytest.raises(tk.UsageError):
        tk.latest(tmp_path)


@pytest.mark.parametrize("kind", ["verl", "megatron"])
def test_a_step_is_finished_once_the_run_names_it(kind, tmp_path):
    steps = saved(kind, tmp_path)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("9\n")
    assert tk.latest(tmp_path) == str(steps[1])


@needs_stacks
@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_deepspeed(stage, tmp_path):
    shutil.copytree(STACKS / stage, run := tmp_path / "run")
    shutil.copytree(run / "global_step1", run / "global_step2")
    assert told(run) == [(1, "sound", True), (2, "unfinished", False)]
    (run / "latest").write_text("global_step2")
    assert tk.latest(run) == str(run / "global_step2")
    report = tk.prune(run, keep_optimizer=1, force=True)
    # Stage 3 keeps its weights in the optimizer's files.
    assert report.steps[0].action == ("keep" if stage == "zero3" else "drop optimizer")
    assert told(run, verify=True)[0] == (1, "sound", stage == "zero3")
    next((run / "global_step2").glob("*rank_1*optim_states.pt")).unlink()
    assert tk.steps(run)[-1].status == "damaged"


@needs_stacks
@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_deepspeeds_first_save(stage, tmp_path):
    shutil.copytree(STACKS / stage / "global_step1", step := tmp_path / "global_step1")
    assert tk.latest(tmp_path) == str(step)
    for file in sorted(step.iterdir(), key=lambda file: ("optim" in file.name, file.name))[:0:-1]:
        file.unlink()
        assert told(tmp_path) == [(1, "unfinished", False)]


def test_a_checkpointers_rollback_decides(tmp_path):
    training = Training()
    state = {"model": training.model, "optimizer": training.optimizer}
    with tk.Checkpointer(tmp_path, keep_last=None) as checkpointer:
        for step in (1, 2, 9):
            training.advance()
            checkpointer.save(step, **state)
        checkpointer.restore(step=1, **state)
        training.advance()
        checkpointer.save(3, **state)
    assert [step.number for step in tk.steps(tmp_path)] == [2, 9, 1, 3]
    assert tk.latest(tmp_path) == str(tmp_path / "step-00000003.pt")


def test_a_manifest_shows_what_the_files_cannot(tmp_path):
    steps = saved("trainer", tmp_path)
    for step in steps:
        manifest.write(str(step))
    (steps[-1] / "config.json").write_text('{"edited": true}')
    (steps[-1] / "notes.txt").write_text("later")
    assert tk.latest(tmp_path) == str(steps[2])
    with (steps[2] / "model.safetensors").open("r+b") as file:
        file.seek(1000)
        file.write(bytes(100))
    assert tk.latest(tmp_path) == str(steps[1])
    (steps[1] / "rng_state.pth").unlink()
    assert told(tmp_path)[1] == (9, "damaged", False)
    (steps[0] / manifest.NAME).write_text('{"version": 2}')
    with pytest.raises(tk.UsageError, match="Upgrade"):
        tk.latest(tmp_path)


def test_a_change_keeps_the_manifest_true_and_hides_no_damage(tmp_path):
    (step,) = saved("trainer", tmp_path, [1])
    manifest.write(str(step))
    with manifest.changing([str(file := step / "model.safetensors")]):
        save_file({"w": torch.ones(9)}, file)
        assert tk.latest(tmp_path) == str(step)
    assert tk.latest(tmp_path) == str(step)
    save_file({"w": torch.zeros(9)}, file)
    with pytest.raises(tk.CorruptError, match="CRC-32"), manifest.changing([str(file)]):
        pass


def test_credentials_show_in_no_listing(tmp_path):
    url = f"memory://user:dummy-secret@{tmp_path.name}/run"
    tk.save({"w": torch.ones(2)}, f"{url}/step_1.pt")
    tk.save({"w": torch.ones(2)}, f"{url}/step_2.pt")
    texts = [repr(tk.steps(url)), run_cli("list", url, "--json").out, run_cli("latest", url).out]
    assert all("step_2.pt" in text and "dummy-secret" not in text for text in texts)
    assert tk.load(tk.latest(url)).keys() == {"w"}


def test_the_commands(tmp_path):
    assert run_cli("latest", tmp_path)[:2] == (0, "")
    steps = saved("trainer", run := tmp_path / "run", best=8)
    cut_short("trainer", Training().trainer(run, 11))
    (run / "log.txt").write_text("x")
    assert run_cli("latest", run)[:2] == (0, f"{steps[-1]}\n")
    text = run_cli("list", run).out
    assert "4 steps" in text
    assert "it lacks trainer_state.json" in text
    tk.archive(run, tmp_path / "run.tka")
    listed = json.loads(run_cli("list", tmp_path / "run.tka", "--json").out)
    assert [step["best"] for step in listed["steps"]] == [True, False, False, False]
    assert listed["files"] == [{"path": "log.txt", "nbytes": 1}]
    for step in steps:
        damage(step)
    assert run_cli("latest", run)[:2] == (1, "")
