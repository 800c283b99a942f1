import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tensorkeep as tk
from tests.support import assert_same, run_python, storage_id


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def transformed(checkpoint, function):
    torch.save(checkpoint, "in.pt")
    tk.transform("in.pt", "out.pt", function, force=True)
    return torch.load("out.pt", weights_only=False)


def test_splitting_and_fusing_give_back_the_start():
    start = {"model": {"a": torch.ones(1), "qkv": torch.rand(6, 2), "z": torch.ones(1)}, "step": 3}

    def split(name, tensor):
        if not name.endswith("qkv"):
            return tensor
        return {f"model.{part}": tensor[2 * at : 2 * at + 2] for at, part in enumerate("qkv")}

    parts = transformed(start, split)
    assert list(parts["model"]) == ["a", "q", "k", "v", "z"]
    assert torch.equal(parts["model"]["k"], start["model"]["qkv"][2:4])
    seen = []

    def fuse(name, tensor):
        if name[-1] not in "qkv":
            return tensor
        seen.append(tensor)
        return {"model.qkv": np.concatenate(seen)} if len(seen) == 3 else None

    assert_same(transformed(parts, fuse), start)


def test_each_result_is_made_once_and_let_go():
    save_file({name: torch.rand(3, 2).bfloat16() for name in "abc"}, "in.safetensors", {"k": "v"})
    made, values = [], {}

    def noise(name, tensor):
        assert all(reference() is None for reference in made)
        made.append(weakref.ref(result := torch.rand_like(tensor.torch()).T))
        values[name] = result.clone()
        return result

    report = tk.transform("in.safetensors", "out.safetensors", noise)
    torch.testing.assert_close(load_file("out.safetensors"), values, rtol=0, atol=0)
    assert (len(made), report.changed) == (3, ["a", "b", "c"])
    with tk.open("out.safetensors") as result:
        assert result.metadata["k"] == "v"


@pytest.mark.parametrize(
    ("function", "is_tied"),
    [
        (lambda name, tensor: tensor, True),
        (lambda name, tensor: tensor[:2], True),
        (lambda name, tensor: tensor.numpy() * 2, True),
        (lambda name, tensor: tensor.numpy() * len(name), False),
    ],
)
def test_a_tie_stays_where_the_results_are_equal(function, is_tied):
    table = torch.rand(4, 2)
    result = transformed({"wte": table, "head": table.detach()}, function)
    assert (storage_id(result["wte"]) == storage_id(result["head"])) == is_tied


def test_parts_that_happen_to_be_equal_are_not_tied():
    result = transformed(
        {"qk": torch.zeros(2, 2)}, lambda _, t: {"q": t.numpy()[0], "k": t.numpy()[1]}
    )
    assert storage_id(result["q"]) != storage_id(result["k"])


def test_the_rest_of_the_tree_stays():
    layer, sparse = nn.Linear(2, 2), torch.eye(2).to_sparse()
    checkpoint = {"layer": layer, "sparse": sparse, "list": [torch.ones(1), torch.ones(2)]}
    results = {"layer.weight": np.eye(2, dtype="float32"), "list.0": None}
    result = transformed(checkpoint, results.get)
    layer.weight.data = torch.eye(2)
    assert_same(result, checkpoint | {"list": [torch.ones(0), torch.ones(2)]})


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda name, tensor: "text", tk.UsageError, "for 'a' the function gave a str"),
        (lambda name, tensor: {"same": tensor}, tk.UsageError, "named 'same'"),
        (lambda name, tensor: None, tk.UsageError, "dropped every tensor"),
        (lambda name, tensor: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_failure_writes_nothing(function, error, cause):
    with pytest.raises(error, match=cause):
        transformed({"a": torch.ones(1), "b": torch.ones(1)}, function)
    assert [path.name for path in Path().iterdir()] == ["in.pt"]


def test_it_needs_no_torch_and_takes_numpys_scalars():
    torch.save({"w": torch.ones(2), "step": torch.tensor(1)}, "in.pt")
    run_python("""
        from tests.formats.digests import block_torch
        block_torch()
        import tensorkeep as tk
        tk.transform("in.pt", "out.safetensors", lambda name, tensor: tensor.numpy() + 1)
    """)
    assert_same(load_file("out.safetensors")["step"], torch.tensor(2))


def test_new_values_load_as_the_old_ones_did():
    weight = nn.Parameter(torch.ones(2))
    weight.is_shared, weight.scale = True, torch.ones(1)
    start = {"weight": weight, "array": np.ones(3)}
    result = transformed(start, lambda _, tensor: 2 * tensor.numpy().astype("float32"))
    assert (result["weight"].is_shared, result["weight"].scale.item()) == (True, 2)
    assert_same(result["array"], np.full(3, 2, "float32"))


def test_new_values_are_saved_from_the_same_device(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
    torch.save({"w": torch.ones(2)}, "in.pt")
    tk.transform("in.pt", "out.pt", lambda _, tensor: tensor.numpy() + 1)
    assert [tensor.device for tensor in tk.inspect("out.pt").tensors] == ["cuda:1"]


@pytest.mark.parametrize("rows", [slice(2), [0, 3]])
def test_some_rows_of_a_tied_parameter_are_a_tied_parameter(rows):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    (weight,) = transformed(model, lambda _, tensor: tensor[rows]).parameters()
    assert_same(weight, nn.Parameter(model[0].weight.detach()[rows]))


def test_a_dry_run_tells_what_would_change():
    torch.save({"a": torch.ones(1), "b": torch.ones(1)}, "in.pt")
    results = {"a": np.zeros(1), "b": {"c": np.zeros(1)}}
    report = tk.transform("in.pt", "out.pt", lambda name, _: results[name], dry_run=True)
    assert str(report).splitlines()[1:] == [
        "Changed 1 tensor: 'a'",
        "Added 1 tensor: 'c'",
        "Dropped 1 tensor: 'b'",
        "Dry run: nothing was written",
    ]
    assert not Path("out.pt").exists()
