"""`verify`, `explain` and `history` know a run's steps, on a disk, at a URL and in an archive."""

import json
import shlex
import shutil

import fsspec
import pytest
import torch
from safetensors.torch import save_file

import tensorkeep as tk
from tensorkeep.cli.main import main
from tensorkeep.files.sources import FileSource
from tensorkeep.runs import manifest
from tests.runs.writers import LAST, Training, cut_short, every_layout, saved, told


def everywhere(run):
    url, memory = f"memory://{run.parent.name}/run", fsspec.filesystem("memory")
    for file in (each for each in run.rglob("*") if each.is_file()):
        memory.pipe_file(f"{url}/{file.relative_to(run).as_posix()}", file.read_bytes())
    tk.archive(run, packed := run.with_suffix(".tka"), force=True)
    return [str(run), url, str(packed)]


def follow(fix):
    for command in fix.split(" && "):
        assert main(shlex.split(command)[1:]) == 0


@every_layout
def test_verify_fails_a_run_with_an_unfinished_step(kind, tmp_path):
    steps = saved(kind, tmp_path)
    assert tk.verify(tmp_path).ok
    cut_short(kind, steps[-1])
    assert not (report := tk.verify(tmp_path)).ok
    assert {problem.file for problem in report.problems} == {str(steps[-1])}
    assert not LAST[kind] or LAST[kind].rpartition("/")[2] in str(report)


def test_verify_says_what_a_step_lacks(tmp_path):
    cut_short("trainer", saved("trainer", run := tmp_path / "run")[-1])
    for place in everywhere(run):
        for report in (tk.verify(place), tk.verify(f"{place}/checkpoint-10")):
            assert report.status == "unfinished"
            assert "checkpoint-10: unfinished: it lacks trainer_state.json" in str(report)


def test_a_model_that_is_named_like_a_step_is_not_unfinished(tmp_path):
    (folder := tmp_path / "checkpoint-5").mkdir()
    save_file(Training().weights(), folder / "model.safetensors")
    assert tk.verify(folder).ok


def test_a_manifest_vouches_for_safetensors(tmp_path):
    step = saved("trainer", run := tmp_path / "run", [8])[0]
    assert tk.verify(run).status == "readable"
    manifest.write(str(step))
    for place in everywhere(run):
        assert tk.verify(place).status == "verified"
        assert tk.verify(f"{place}/checkpoint-8/model.safetensors").status == "verified"
    (weights := step / "model.safetensors").write_bytes(weights.read_bytes()[:-4] + bytes(4))
    for place in (*everywhere(run), step, weights):
        assert (report := tk.verify(place)).status == "damaged"
        assert ["CRC-32" in problem.cause for problem in report.problems] == [True]
    (step / "scheduler.pt").unlink()
    weights.unlink()
    assert "lacks 'model.safetensors', 'scheduler.pt'" in str(tk.verify(run))


def test_verify_reads_a_file_of_a_manifest_once(tmp_path, monkeypatch):
    manifest.write(str(step := Training(1024).trainer(tmp_path, 1)))
    sizes, real = [], FileSource.read_into
    monkeypatch.setattr(FileSource, "read_into", lambda *a: sizes.append(len(a[2])) or real(*a))
    assert tk.verify(tmp_path).status == "verified"
    assert 1 <= sum(sizes) / sum(file.stat().st_size for file in step.iterdir()) < 1.1


def test_explain_counts_steps_and_models(tmp_path):
    saved("trainer", run := tmp_path / "run")
    torch.save({}, run / "training_args.bin")
    for home in ("", "pipeline/unet", "pipeline/vae"):
        (run / home).mkdir(parents=True, exist_ok=True)
        save_file(Training().weights(), run / home / "model.safetensors")
    (run / "pipeline/model_index.json").write_text("{}")
    for place in everywhere(run):
        report = tk.explain(place)
        assert str(report).splitlines()[0].endswith("in 3 steps and 2 models")
        assert report.categories["weights"] == 6 * 33 * 32 * 4  # with no random state
    assert "3 steps, 2 models and 1 archive" in str(tk.explain(tmp_path))
    assert report.archive_bytes == run.with_suffix(".tka").stat().st_size
    assert f"run.tka: {report.archive_bytes / 1000:.1f} KB, an archive of" in str(report)


@every_layout
def test_the_advice_for_a_run_frees_what_it_says_and_loses_no_more(kind, tmp_path):
    cut_short(kind, saved(kind, tmp_path, (7, 8, 9, 10))[-1])
    before = sum(step.nbytes for step in tk.steps(tmp_path))
    (item,) = tk.explain(tmp_path).reclaimable
    assert item.fix.startswith("tensorkeep prune")
    follow(item.fix)
    assert before - sum(step.nbytes for step in tk.steps(tmp_path)) == item.bytes
    older = [] if "with their weights" in item.loses else [(7, "sound", False), (8, "sound", False)]
    assert told(tmp_path, verify=True)[:-1] == [*older, (9, "sound", True)]


def test_the_advice_reaches_a_run_inside_another(tmp_path):
    for run in (tmp_path, tmp_path / "again"):
        saved("trainer", run)
    follow(tk.explain(tmp_path).reclaimable[0].fix)
    for run in (tmp_path, tmp_path / "again"):
        assert [step.resumable for step in tk.steps(run)] == [False, False, True]


def test_the_advice_for_a_model_keeps_its_config(tmp_path):
    (source := tmp_path / "source").mkdir()
    save_file({f"{n}.weight": torch.randn(64, 64) for n in range(4)}, source / "model.safetensors")
    (source / "config.json").write_text('{"model_type": "llama", "dtype": "float32"}')
    tk.convert(source, f"{tmp_path}/model/", max_shard_size="40KB")
    follow(tk.explain(tmp_path / "model").notes[0].partition("Fix: ")[2])
    assert json.loads((tmp_path / "model.small/config.json").read_text())["dtype"] == "bfloat16"
    assert {each.dtype for each in tk.load(tmp_path / "model.small").values()} == {torch.bfloat16}


@every_layout
def test_history_follows_each_layout(kind, tmp_path):
    training, weights = Training(), []
    for number in (8, 9, 10):
        getattr(training, kind)(tmp_path, number)
        weights.append(training.weights()["weight"])
    report = tk.history(tmp_path, "*weight")
    assert (report.ok, report.steps) == (True, [8, 9, 10])
    shares = [float((weights[n + 1] - weights[n]).norm() / weights[n].norm()) for n in (0, 1)]
    assert list(report.changes.values()) == [[None, *(pytest.approx(s, 1e-4) for s in shares)]]


def test_history_of_step_folders_that_go_on_as_files(tmp_path):
    training, run = Training(), tmp_path / "run"
    for number in (1, 2):
        training.dcp(run, number)
    training.file(run / "step-3.pt", float("nan"))
    for place in everywhere(run):
        report = tk.history(place)
        assert (report.steps, report.first_wrong.step) == ([1, 2, 3], 3)
        assert list(report.norms) == ["model.weight", "model.bias"]


def test_history_of_steps_that_restart_in_each_epoch(tmp_path):
    training, names = Training(), ["ep1_step5.pt", "ep1_step10.pt", "ep2_step5.pt"]
    for name in names:
        training.file(tmp_path / name)
    assert tk.history(tmp_path).files == [[name] for name in names]


def test_history_passes_over_a_step_that_is_being_saved(tmp_path):
    cut_short("trainer", saved("trainer", tmp_path)[-1])
    assert ((report := tk.history(tmp_path)).ok, report.steps) == (True, [8, 9])
    assert report.notes == ["checkpoint-10 is left out, as it lacks trainer_state.json"]


@pytest.mark.parametrize("kind", ["dcp", "megatron"])
def test_a_run_loads_as_the_step_that_its_pointer_names(kind, tmp_path):
    training, run = Training(), tmp_path / "run"
    for number in (11, 10):
        getattr(training, kind)(run, number).rename(run / f"iter_{number:07d}")
    (run / "latest_checkpointed_iteration.txt").write_text("10\n")
    for place in everywhere(run):
        assert torch.equal(tk.load(place)["model"]["weight"], training.model.weight)
    shutil.rmtree(run / "iter_0000010")
    with pytest.raises(tk.CorruptError, match="names the step '10', whose files are missing"):
        tk.load(run)
