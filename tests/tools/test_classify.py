import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.analysis.classify import classify
from tensorkeep.analysis.duplicates import identical_storages, tie
from tensorkeep.core.compaction import compact
from tensorkeep.core.tree.paths import paths_by_storage
from tensorkeep.frameworks.capture import capture


def trained():
    model = nn.Linear(64, 64)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    return model, optimizer


def uses(obj):
    return {used.visit.path: used.use for used in classify(capture(obj))}


def copies(obj):
    tree = compact(capture(obj))
    paths = paths_by_storage(tree)
    return [[paths[storage][0] for storage in group] for group in identical_storages(tree)]


@pytest.mark.parametrize(
    ("obj", "use"),
    [
        ({"optimizer_states": [{"m": torch.ones(2)}]}, "uncertain"),
        ({"optimState": {"dfdx": torch.ones(2)}}, "optimizer"),
        ({"optimizer.state.fc.weight.exp_avg": torch.ones(2)}, "optimizer"),
        ({"optimizer.weight": torch.ones(2)}, "weight"),
        ({"optimizer": {"lstm.weight": torch.ones(2), "head.bias": torch.ones(2)}}, "weight"),
        ({"optimizer": nn.Linear(2, 2).state_dict()}, "weight"),
        (nn.ModuleDict({"optimizer": nn.BatchNorm1d(2)}), "weight"),
        ({"optimal": {"w": torch.ones(2)}}, "weight"),
        ({"norm.exp_avg": torch.ones(2)}, "uncertain"),
        ({"model_without_optimizer": {"w": torch.ones(2)}}, "weight"),
        ({"rng": {"torch": torch.get_rng_state()}}, "other"),
    ],
)
def test_names(obj, use):
    assert set(uses(obj).values()) == {use}


def test_the_attributes_of_a_module():
    model = nn.Linear(2, 2, bias=False)
    model.output, model.masks = torch.ones(2), [torch.ones(2)]
    assert uses(model) == {"weight": "weight", "output": "scratch", "masks.0": "attribute"}


def test_copies_are_found_through_views_and_tied():
    weight = torch.randn(64, 64)
    obj = {"a": weight, "b": weight.clone(), "c": torch.cat([weight, weight + 1])[:64]}
    assert copies(obj) == [["a", "b", "c"]]
    tree = compact(capture(obj))
    assert len(paths_by_storage(tie(tree, identical_storages(tree)))) == 1


def test_one_different_bit_or_type_is_no_copy():
    weight = torch.zeros(256, 256)
    last = weight.clone()
    last[-1, -1] = -0.0
    assert copies({"a": weight, "b": last, "c": weight.int(), "d": weight.to("meta")}) == []


def test_what_must_be_free_to_diverge_is_never_tied():
    state = trained()[1].state_dict()
    state["state"][0]["exp_avg_sq"] = state["state"][0]["exp_avg"].clone()
    norms = nn.Sequential(nn.BatchNorm1d(4096), nn.BatchNorm1d(4096))
    wide = {f"{name}.running_mean": torch.zeros(1 << 16) for name in "ab"}
    assert copies([state, norms.state_dict(), wide, torch.ones(8, 8), torch.ones(8, 8)]) == []


def test_the_random_state_of_a_checkpointer_is_no_weight(tmp_path):
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model=nn.Linear(2, 2, bias=False), random_order=torch.arange(4))
    found = uses(torch.load(tmp_path / "step-00000001.pt"))
    assert [path for path in found if found[path] == "weight"] == ["model.weight", "random_order"]
