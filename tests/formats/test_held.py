"""A checkpoint that a pickle holds as bytes."""

import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorkeep as tk
from tests.formats.fixtures import legacy, weights, zipped
from tests.support import CORPUS, assert_same, stock_dumps

NAMES = [f"held.{name}" for name in weights()]


def saved(tmp_path, obj, outer=pickle.dumps):
    (path := tmp_path / "net.pkl").write_bytes(outer(obj))
    return path


@pytest.mark.parametrize("outer", [pickle.dumps, stock_dumps])
@pytest.mark.parametrize("inner", [stock_dumps, legacy, safetensors.torch.save, pickle.dumps])
def test_it_is_listed_and_converted_and_otherwise_stays_bytes(inner, outer, tmp_path):
    path = saved(tmp_path, obj := {"lr": 0.1, "held": inner(weights())}, outer)
    with tk.open(path) as checkpoint:
        assert (sorted(checkpoint.tensors), checkpoint.tree) == (sorted(NAMES), obj)
    report = tk.inspect(path)
    assert sorted(tensor.path for tensor in report.tensors) == sorted(NAMES)
    assert "'held' is a checkpoint held as bytes" in str(report)
    report = tk.explain(path)
    assert report.categories["weights"] == sum(tensor.nbytes for tensor in weights().values())
    assert (sum(report.categories.values()), report.findings) == (path.stat().st_size, [])
    assert tk.verify(path).tensors == 3

    tk.convert(path, out := tmp_path / "out.safetensors", key="held")
    assert_same(sorted(safetensors.torch.load_file(out).items()), sorted(weights().items()))
    assert tk.diff(path, out, key="held").same
    tk.shrink(path, small := tmp_path / "small.pt")
    assert tk.load(path) == torch.load(small, weights_only=False) == obj


@pytest.mark.parametrize(
    ("held", "path"),
    [
        *((pickle.dumps({"w": torch.ones(40)}, protocol), "held.w") for protocol in range(6)),
        (pickle.dumps({"w": np.ones(40)}), "held.w"),
        (("name", stock_dumps({"w": torch.ones(40)})), "held.1.w"),
        (pickle.dumps({"again": stock_dumps({"w": torch.ones(40)})}), "held.again.w"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_the_ways_of_holding_one(held, path, tmp_path):
    with tk.open(saved(tmp_path, {"held": held})) as checkpoint:
        assert list(checkpoint.tensors) == [path]
        assert checkpoint.tensors[path].numpy().tolist() == [1] * 40


def test_damage_in_it_is_found(tmp_path):
    data = stock_dumps(weights())
    flipped = data.replace(weights()["linear.bias"].numpy().tobytes(), bytes(8))
    report = tk.verify(saved(tmp_path, {"cut": data[:500], "held": flipped}))
    assert sorted(problem.path for problem in report.problems) == ["cut", "held.linear.bias"]


def test_other_bytes_and_a_modules_extra_state_are_left_alone(tmp_path):
    obj = {
        "w": torch.ones(1),
        "code": zipped({"train.py": b"pass"}),
        "random": pickle.dumps(np.random.RandomState(0).get_state()),
        "noise": b"\x80\x04" + bytes(range(256)),
        "settings": stock_dumps({"lr": 1}),
        "layer._extra_state": stock_dumps(weights()),
    }
    tk.convert(saved(tmp_path, obj, stock_dumps), out := tmp_path / "out.pt")
    assert_same(torch.load(out), obj)


SKORCH = CORPUS.parent / "stacks" / "skorch-0.5.pkl"


@pytest.mark.skipif(not SKORCH.exists(), reason="the files of real training stacks are absent")
def test_skorch(tmp_path):
    key = "cuda_dependent_attributes_.module_"
    tk.convert(SKORCH, out := tmp_path / "out.safetensors", key=key)
    converted = safetensors.torch.load_file(out)
    assert converted["sequential.0.weight"].shape == (10, 20)
    assert {f"{key}.{name}" for name in converted} <= {t.path for t in tk.inspect(SKORCH).tensors}
