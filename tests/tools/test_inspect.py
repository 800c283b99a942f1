import argparse
import io
import json
import pathlib
import random
import string

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.frameworks.gate import is_foreign
from tensorkeep.pickling.numpy_arrays import DATA_NAMES
from tests.classes import Config, Net
from tests.formats.fixtures import FIXTURES, weights
from tests.support import CountingFile, corpus, run_python, stock_dumps


def inspected(obj, *patterns, **options):
    return tk.inspect(io.BytesIO(stock_dumps(obj)), patterns, **options)


def rows(report):
    return [" ".join(line.split()) for line in str(report).splitlines()]


def layers(count):
    block = {"attn.weight": (4, 4), "attn.bias": (4,), "mlp.weight": (8, 4), "mlp.bias": (8,)}
    return {f"h.{n}.{k}": torch.zeros(shape) for n in range(count) for k, shape in block.items()}


@pytest.mark.parametrize("name", FIXTURES)
def test_every_format(name, tmp_path):
    report = tk.inspect(FIXTURES[name](tmp_path))
    listed = {tensor.path: (f"torch.{tensor.dtype}", tensor.shape) for tensor in report.tensors}
    assert listed == {path: (str(t.dtype), t.shape) for path, t in weights().items()}
    assert "float32[2, 3] 24 B" in "\n".join(rows(report))


@pytest.mark.parametrize("entry", corpus(lambda entry: entry["tensors"] is not None))
def test_a_real_file_fits_two_screens(entry):
    report = tk.inspect(entry["file"])
    json.dumps(report.to_dict(), allow_nan=False)
    assert len(rows(report)) - len(report.classes) < 110


def test_ties_sharing_devices_and_layouts():
    flat = torch.zeros(10)
    obj = {"a": flat[:6], "b": flat[6:], "c": flat[:6], "m": flat.to("meta"), "s": flat.to_sparse()}
    assert rows(inspected(obj))[2:7] == [
        "a float32[6] 24 B",
        "b float32[4] 16 B shares storage with a",
        "c float32[6] tied to a",
        "m float32[10] meta 40 B",
        "s float32[10] sparse_coo",
    ]


def test_plain_values():
    obj = {"epoch": 3, "best": np.float32(0.5), "betas": (0.9, 0.99), "log": list(range(100))}
    obj |= {"mean": np.zeros((2, 3), "i2"), "out": pathlib.PurePosixPath("/runs/a"), "ok": None}
    assert inspected(obj).values == {
        "epoch": 3,
        "best": "0.5",
        "betas": "(0.9, 0.99)",
        "log": "list of 100 values",
        "out": "Path('/runs/a')",
        "ok": None,
    }


def test_repeated_layers_fold_and_an_odd_one_stands_out():
    state = layers(250)
    state["h.7.mlp.bias"] = torch.zeros(8, dtype=torch.float16)
    report = inspected(state)
    assert len(report.tensors) == 1000
    assert len(rows(report)) < 25
    assert "[0-6,8-249] (x249) 59.8 KB" in rows(report)
    assert "bias float16[8] 16 B" in rows(report)
    assert len(rows(inspected(state, fold=False))) > 1000


def test_a_thousand_unlike_tensors_still_fit_and_keep_the_epoch():
    rng = random.Random(0)
    names = ("".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(1000))
    state = {name: torch.zeros(size) for size, name in enumerate(names)} | {"epoch": 9}
    lines = rows(inspected(state))
    assert len(lines) < 100
    assert "epoch 9" in lines
    assert any(line.startswith("... 977 more, with 977 tensors") for line in lines)


def test_optimizer_state_of_many_shapes_folds():
    state = {n: {"step": torch.ones(()), "exp_avg": torch.zeros(n + 1)} for n in range(200)}
    assert "exp_avg float32, 200 shapes 80.4 KB" in rows(inspected({"state": state}))


def test_depth_and_patterns_narrow_it():
    obj = {"model": layers(3), "epoch": 1}
    assert rows(inspected(obj, depth=1))[2:5] == ["model (12 tensors) 720 B", "epoch 1", ""]
    report = inspected(obj, "*.1.mlp", "epoch")
    assert [t.path for t in report.tensors] == ["model.h.1.mlp.weight", "model.h.1.mlp.bias"]
    assert "attn" not in str(report)
    with pytest.raises(tk.UsageError, match=r"'modle' matches nothing.*'model'"):
        inspected(obj, "modle")


def test_a_whole_module_reads_as_its_state_dict_and_names_its_classes():
    report = inspected({"net": Net(), "config": Config(), "args": argparse.Namespace(lr=1)})
    assert "weight float32[6, 4] tied to net.embed.weight" in rows(report)
    assert "owner.0 tests.classes.Net same as net" in rows(report)
    assert "_forward_hooks" not in str(report)
    assert {"tests.classes.Config", "torch.nn.modules.linear.Linear"} < set(report.foreign_classes)
    assert set(report.classes) - set(report.foreign_classes) == {"argparse.Namespace"}
    assert "in_features 2" in rows(inspected(nn.Linear(2, 3), fold=False))


@pytest.mark.parametrize(
    ("obj", "row"),
    [(torch.zeros(2), "(root) float32[2] 8 B"), (7, "(root) 7"), ({}, "(root) {}")],
)
def test_a_root_that_has_no_paths(obj, row):
    assert row in rows(inspected(obj))


def test_names_stay_text():
    text = str(inspected({"a\x1b]0;title\x07\n": torch.zeros(1), "b": "\x1b[2J", "\u202e": 1}))
    assert all(line.isprintable() for line in text.split("\n"))


def test_no_tensor_is_read():
    file = CountingFile(stock_dumps({"w": torch.zeros(4 << 20)}))
    assert tk.inspect(file).tensors[0].bytes == 16 << 20
    assert file.count < 1 << 20


def test_the_shortcut_for_numpy_agrees_with_load():
    assert not any(map(is_foreign, DATA_NAMES))


def test_the_plain_command_imports_nothing_slow(tmp_path):
    torch.save({"net": Net(), "best": np.float64(1), "mean": np.zeros(3)}, tmp_path / "a.pt")
    code = """
        import sys
        from tensorkeep.cli.main import main
        assert main(["inspect", sys.argv[1]]) == 0
        print(sorted({"torch", "numpy", "rich", "typer", "tests.classes"} & set(sys.modules)))
    """
    assert run_python(code, tmp_path / "a.pt").endswith("\n[]\n")
