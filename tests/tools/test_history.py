"""`history`, on runs that were trained and runs that were spoiled."""

import json
import math
import os
import shutil

import pytest
import safetensors.torch
import torch

import tensorkeep as tk
from tensorkeep.cli.main import main

STEPS = [0, 5, 10, 50, 100]


def train(folder, spoil=lambda step, model: None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)
    )
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    folder.mkdir(exist_ok=True)
    norms = []
    for step in range(STEPS[-1] + 1):
        if step in STEPS:
            with torch.no_grad():
                spoil(step, model)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "loss": torch.tensor(100.0**-step)}, folder / f"step-{step}.pt")
            norms.append(model[2].weight.norm().item())
        optimizer.zero_grad()
        model(inputs := 10 * torch.randn(16, 4)).sub(inputs[:, :1]).square().mean().backward()
        optimizer.step()
    return norms


def test_a_sound_run_from_its_folder_or_an_archive(tmp_path):
    norms = train(tmp_path / "run")
    tk.archive(tmp_path / "run", tmp_path / "run.tka")
    shutil.make_archive(tmp_path / "run", "zip", tmp_path / "run")
    for name in ("run", "run.tka", "run.zip"):
        report = tk.history(tmp_path / name)
        assert (report.ok, report.steps, report.first_wrong) == (True, STEPS, None)
        assert report.norms["model.2.weight"] == pytest.approx(norms)
        assert all(layer.startswith("model.") for layer in report.norms)
    assert list(tk.history(tmp_path / "run", "*.0.*").norms) == ["model.0.weight", "model.0.bias"]


@pytest.mark.parametrize(
    ("factor", "kind"), [(1000, "grew"), (0, "collapsed"), (math.nan, "non-finite")]
)
def test_the_first_wrong_step_and_layer_are_named(tmp_path, capsys, factor, kind):
    train(tmp_path, lambda step, model: step == 10 and model[2].weight.mul_(factor))
    assert main(["history", str(tmp_path), "--json", "--html", str(tmp_path / "page.html")]) == 1
    first = json.loads(capsys.readouterr().out)["first_wrong"]
    assert (first["step"], first["layer"], first["kind"]) == (10, "model.2.weight", kind)
    assert "The checkpoint before it is step-5.pt" in str(tk.history(tmp_path))
    assert "first wrong: step 10" in (tmp_path / "page.html").read_text()


def test_slow_growth_in_folders_of_steps(tmp_path):
    for step in range(1, 12):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        weights = {"a": torch.ones(2, 2), "b": torch.ones(2, 2) * 3 ** max(step - 4, 0)}
        safetensors.torch.save_file(weights, folder / "model.safetensors")
        torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    report = tk.history(tmp_path)
    assert (report.first_wrong.step, report.first_wrong.layer) == (9, "b")
    assert "'model.safetensors'" in report.notes[0]


def test_files_without_a_step_in_their_names(tmp_path):
    for time, (name, epoch) in enumerate({"last": 9, "best": 4}.items(), 1):
        torch.save({"w": torch.ones(2), "epoch": epoch}, tmp_path / f"{name}.pt")
        os.utime(tmp_path / f"{name}.pt", (time, time))
    assert tk.history(tmp_path).files == [["best.pt"], ["last.pt"]]


def test_two_models_and_a_damaged_file(tmp_path):
    for name in ("G_1", "G_2", "D_1", "D_2"):
        torch.save({"w": torch.ones(2)}, tmp_path / f"{name}.pth")
    (tmp_path / "G_3.pth").write_bytes((tmp_path / "G_1.pth").read_bytes()[:-40])
    report = tk.history(tmp_path)
    assert set(report.norms) == {"G_*.pth: w", "D_*.pth: w"}
    assert (report.ok, list(report.unreadable)) == (False, ["G_3.pth"])


def test_what_is_not_one_run_is_refused(tmp_path):
    for run in "ab":
        (tmp_path / run).mkdir()
        for step in (1, 2):
            torch.save({"w": torch.ones(2)}, tmp_path / run / f"step-{step}.pt")
    with pytest.raises(tk.UsageError, match="several runs: 'a', 'b'"):
        tk.history(tmp_path)
    with pytest.raises(tk.UsageError, match="one checkpoint"):
        tk.history(tmp_path / "a" / "step-1.pt")
    with pytest.raises(tk.UsageError, match="nothing"):
        tk.history(tmp_path / "a", "nothing")
    (tmp_path / "a" / "step-1.pt").unlink()
    with pytest.raises(tk.UsageError, match="no two checkpoints"):
        tk.history(tmp_path / "a")
