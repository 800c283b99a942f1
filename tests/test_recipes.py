"""The recipes that need only torch. The others are in tests/stacks/test_recipes.py."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save
from torch import nn

import tensorkeep as tk
from tests.mock_stores import hub  # noqa: F401
from tests.recipes import RECIPES, follow
from tests.support import ROOT, assert_same

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def network(body="backbone", head="fc"):
    return nn.ModuleDict({body: nn.Linear(64, 64), head: nn.Linear(64, 10)})


def train_one_step(model, optimizer):
    optimizer.zero_grad()
    nn.Sequential(*model.values())(torch.ones(64)).square().mean().backward()
    optimizer.step()


def save_run(folder, steps, **values):
    """Save a run with stock torch, and return its files."""
    Path(folder).mkdir(parents=True)
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    files = [Path(folder, f"step-{step}.pt") for step in steps]
    for file in files:
        train_one_step(model, optimizer)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**state, **values}, file)
    return files


def test_every_recipe_has_a_test():
    files = ("test_recipes.py", "stacks/test_recipes.py", "tools/test_delta.py")
    tests = "".join((ROOT / "tests" / file).read_text() for file in files)
    assert not [title for title in RECIPES if f'"{title}"' not in tests]


def test_a_full_disk_is_freed():
    sample = torch.rand(1000, 64)[:2]
    files = save_run("runs/current", (100, 200, 300), sample=sample)
    finished = save_run("runs/finished", (100, 200, 300), sample=sample)
    before = {file: torch.load(file) for file in files + finished}
    size = sum(file.stat().st_size for file in before)

    assert set(follow("Free a full disk").statuses) == {0}
    assert sum(file.stat().st_size for file in Path().rglob("*") if file.is_file()) < size / 5
    for file, state in before.items():
        assert file.exists() == (file in files[1:])
        got = tk.load(file if file.exists() else f"{file.parent.name}.tka/{file.name}")
        if file.name != "step-300.pt":
            assert state.pop("optimizer")["state"]
            assert not got.pop("optimizer", {}).get("state")
        assert_same(got, state)


def test_the_layer_that_diverged_is_found():
    *_, third, fourth = save_run("run", (100, 200, 300, 400))
    for file in (third, fourth):
        state = torch.load(file)
        state["model"]["fc.weight"] *= 1000
        if file is fourth:
            state["model"]["backbone.weight"][0] = torch.nan
        torch.save(state, file)

    outcome = follow("Find what diverged")
    _, diff, statistics = outcome.printed
    assert outcome.statuses == [1, 1, 0]
    assert diff.index("fc.weight") < diff.index("backbone.weight")
    assert any("model.backbone.weight" in row and "NaN" in row for row in statistics.splitlines())


def test_checkpoints_are_averaged():
    states = [torch.load(file)["model"] for file in save_run("run", (800, 900, 1000))]
    model = network()
    assert follow("Average the last checkpoints", model=model).statuses == [0]
    for name, got in model.state_dict().items():
        assert torch.equal(got, (sum(state[name].double() for state in states) / 3).float())


def test_renamed_layers_load_and_resume():
    old, loaded, resumed = network(), network("encoder", "head"), network("encoder", "head")
    optimizers = [torch.optim.Adam(model.parameters()) for model in (old, resumed)]
    train_one_step(old, optimizers[0])
    with tk.Checkpointer("run") as checkpointer:
        checkpointer.save(1, model=old, optimizer=optimizers[0])
    os.rename("run/step-00000001.pt", "old.pt")

    assert follow("Rename layers after a refactor", model=loaded).statuses == [0]
    assert_same([*loaded.parameters()], [*old.parameters()])
    os.rename("new.pt", "run/step-00000001.pt")
    with tk.Checkpointer("run") as checkpointer:
        checkpointer.restore(model=resumed, optimizer=optimizers[1])
    for model, optimizer in zip((old, resumed), optimizers, strict=True):
        train_one_step(model, optimizer)
    assert_same([*resumed.parameters()], [*old.parameters()])


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_dumped_features_reach_a_data_loader():
    encoder, seen = nn.Linear(4, 16), []
    batches = list(zip(torch.rand(150, 4).split(32), torch.arange(150).split(32), strict=True))
    names = {"encoder": encoder, "batches": batches, "train_probe": lambda *row: seen.append(row)}
    follow("Dump features and read them from a DataLoader", **names)

    expected = torch.cat([encoder(inputs).detach() for inputs, _ in batches])
    features, labels = map(torch.cat, zip(*seen, strict=True))
    assert sorted(labels.tolist()) == list(range(150)) != labels.tolist()
    assert torch.equal(features, expected[labels])
    assert torch.equal(torch.load("features.pt")["features"], expected)


def test_a_plain_loader_is_pointed_to_the_stateful_one():
    with pytest.raises(tk.UsageError, match=r"'loader' cannot be restored.*StatefulDataLoader"):
        tk.Checkpointer("run").restore(loader=torch.utils.data.DataLoader(range(4)))


def test_publishing_a_whole_training_checkpoint_points_to_the_key():
    [file] = save_run("run", [1], ema=network().state_dict())
    [note] = tk.convert(file, "whole/").notes
    assert "in 'optimizer' was written too" in note
    assert note.endswith("--key. There are weights in 'model', 'ema'")
    assert not tk.convert(file, "part/", key="ema").notes
    assert not tk.convert(file, "whole.pt").notes


class RunsCode:
    def __reduce__(self):
        return exec, ("open('it-ran', 'w')",)


def test_a_strangers_file_is_vetted():
    state = network().state_dict()
    torch.save({"state_dict": state, "callbacks": RunsCode()}, "download.ckpt")
    assert follow("Vet a stranger's file").statuses == [1, 0, 0]
    assert sorted(os.listdir()) == ["download.ckpt", "weights.safetensors"]
    torch.testing.assert_close(load_file("weights.safetensors"), state, rtol=0, atol=0)


def test_a_model_on_the_hub_is_not_downloaded(hub):
    state = {"body.weight": torch.zeros(2048, 2048), "lm_head.weight": torch.rand(10, 64)}
    hub.push({"model.safetensors": save(state), "config.json": b"{}"})
    outcome = follow("Look at a model on the Hub")
    assert outcome.statuses == [0]
    assert "float32[2048, 2048]" in outcome.printed[0]
    assert_same(dict(outcome.names["head"]), {"lm_head.weight": state["lm_head.weight"]})
    assert 0 < hub.cdn.downloaded < state["body.weight"].nbytes / 10
