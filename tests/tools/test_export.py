"""`convert --step`, and `load_into` of a run."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import tensorkeep as tk
from tensorkeep.cli.main import main
from tensorkeep.runs import manifest
from tests.runs.writers import Training, every_layout
from tests.support import assert_same
from tests.tools.write.test_model_folders import CONFIG, MODEL, config_of, contents, make


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights(step, prefix=""):
    return {f"{prefix}bias": torch.ones(1), f"{prefix}weight": torch.full((1, 2), float(step))}


def optimizer(step):
    state = {0: {"step": torch.tensor(float(step)), "exp_avg": torch.ones(1, 2)}}
    return {"state": state, "param_groups": [{"params": [0]}]}


def trainer(step):
    record = {"global_step": step, "best_model_checkpoint": "elsewhere/checkpoint-9"}
    files = {MODEL: weights(step), "optimizer.pt": optimizer(step), "trainer_state.json": record}
    return {f"checkpoint-{step}/{n}": v for n, v in (files | {"config.json": CONFIG}).items()}


def verl(step):
    files = {"actor/huggingface/config.json": CONFIG, "data.pt": {"seen": step}}
    for role, state in (("actor", weights(step)), ("critic", weights(0))):
        files[f"{role}/model_world_size_1_rank_0.pt"] = state
        files[f"{role}/optim_world_size_1_rank_0.pt"] = optimizer(step)
    return {f"global_step_{step}/{name}": content for name, content in files.items()}


def loose(step):
    state = {"model": weights(step, "module._orig_mod."), "ema": weights(0), "step": step}
    return {f"step-{step}.pt": state | {"optimizer": optimizer(step)}}


def run_of(layout):
    return make("run", layout(9) | layout(10))


@pytest.mark.parametrize("layout", [trainer, verl, loose])
@pytest.mark.parametrize("source", ["run", "run.tka"])
def test_a_step_is_exported_as_its_weights_alone(layout, source):
    tk.archive(run_of(layout), "run.tka")
    for step, number in (("latest", 10), (9, 9)):
        tk.convert(source, f"{step}/", step=step, dtype="float16")
        assert_same(load_file(f"{step}/{MODEL}"), {k: v.half() for k, v in weights(number).items()})
    if layout in (trainer, verl):
        assert (len(contents("9")), config_of("9")["dtype"]) == (2, "float16")


@every_layout
def test_a_run_of_any_layout_stands_for_its_latest_sound_step(kind, tmp_path):
    training = Training()
    getattr(training, kind)(tmp_path / "run", 9)
    want = training.weights()
    getattr(training, kind)(tmp_path / "run", 10, float("nan"))
    tk.archive("run", "run.tka")
    shutil.make_archive("run", "gztar", "run")
    shutil.make_archive("run", "zip", ".", "run")
    for number, run in enumerate(["run", "run.tka", "run.tar.gz", "run.zip", "run.zip/run"]):
        tk.load_into(model := nn.Linear(32, 32), run)
        tk.convert(run, f"{number}/")
        for got in (model.state_dict(), load_file(f"{number}/{MODEL}")):
            torch.testing.assert_close(dict(got), want, rtol=0, atol=0, msg=run)


def test_a_step_that_diverged_is_not_exported():
    make("run", trainer(11) | {f"checkpoint-11/{MODEL}": weights("nan")})
    with pytest.raises(tk.CorruptError, match="non-finite"):
        tk.convert("run", "out", step=11)


@pytest.mark.parametrize("step", ["best", "9"])
def test_the_command(step, capsys):
    assert main(["convert", run_of(trainer), "out", "--step", step, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["left_behind"] == [
        "optimizer.pt",
        "trainer_state.json",
    ]
    assert_same(load_file(f"out/{MODEL}"), weights(9))


def test_a_run_stands_for_its_latest_step():
    assert "checkpoint-10" in str(tk.convert(run_of(trainer), "out"))
    assert_same(load_file(f"out/{MODEL}"), weights(10))


def test_a_checkpointers_run():
    with tk.Checkpointer("run") as checkpointer:
        checkpointer.save(1, model=(model := nn.Linear(2, 1)))
    tk.convert("run", "out.pt", step="latest")
    assert_same(torch.load("out.pt"), model.state_dict())


def test_of_several_models_the_key_chooses():
    make("run", {"step-1.pt": {"generator": weights(1, "module."), "critic": weights(0)}})
    with pytest.raises(tk.UsageError, match=r"'critic', 'generator'.*--key"):
        tk.convert("run", "out.pt", step=1)
    assert not os.path.exists("out.pt")
    tk.convert("run", "out.pt", step=1, key="generator")
    assert_same(torch.load("out.pt"), weights(1))


def test_a_layer_that_is_called_module_keeps_its_name():
    make("run", {"step-1.pt": (state := weights(1, "module.") | weights(1, "head."))})
    tk.convert("run", "out.pt", step=1)
    assert_same(torch.load("out.pt"), state)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda step: tk.shrink(f"{step}/{MODEL}", f"{step}/{MODEL}", dtype="half", force=True),
        lambda step: tk.edit(step, step, drop="bias", force=True),
        lambda step: tk.convert(step, step, max_shard_size=8, force=True),
        lambda step: tk.convert(step, step, to="pt", dtype="half", force=True),
    ],
)
def test_a_rewrite_in_place_keeps_the_manifest_true(rewrite):
    manifest.write(step := f"{run_of(trainer)}/checkpoint-10")
    rewrite(step)
    assert tk.latest("run").endswith("checkpoint-10")
    listed = json.loads(contents(step)[manifest.NAME])["files"]
    assert listed.keys() == contents(step).keys() - {manifest.NAME}


def test_a_rewrite_in_place_does_not_vouch_for_damage():
    manifest.write(step := f"{run_of(trainer)}/checkpoint-10")
    before = contents(make(step, {MODEL: weights(3)}))
    with pytest.raises(tk.CorruptError, match="manifest"):
        tk.shrink(step, step, dtype="half", force=True)
    assert contents(step) == before
