"""Pickled numpy arrays count as tensors in every command, and still load as arrays."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import tensorkeep as tk
from tests.support import assert_same, run_python, stock_dumps

RANDOM = np.random.default_rng(0)
WEIGHTS = {"weight": RANDOM.random((64, 64), np.float32), "bias": RANDOM.random(64, np.float32)}
HISTORY = RANDOM.random(5000)
CUBE = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
KINDS = {
    "plain": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "permuted": CUBE.transpose(1, 0, 2),
    "big_endian": np.array([1.5, -2j], ">c8"),
    "no_dimensions": np.array(2.5, np.float16),
    "empty": np.zeros((0, 3), np.uint64),
    "flags": np.array([True, False]),
    "bfloat16": np.array([1.5, 3], ml_dtypes.bfloat16),
}
NOT_TENSORS = {"text": np.array(["a", "bc"]), "objects": np.array([None, 1], object)}


@pytest.fixture
def detectron(tmp_path):
    path = tmp_path / "model.pkl"
    path.write_bytes(pickle.dumps({"model": WEIGHTS, "losses": HISTORY, "__author__": "x"}))
    return path


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_arrays_are_listed_loaded_and_written_back_as_numpy_has_them(protocol, tmp_path):
    source, written = tmp_path / "a.pkl", tmp_path / "b.pt"
    source.write_bytes(pickle.dumps({**KINDS, **NOT_TENSORS, "again": CUBE}, protocol))
    want = pickle.loads(source.read_bytes())
    listed = {each.path: each.shape for each in tk.inspect(source).tensors}
    assert listed == {name: array.shape for name, array in {**KINDS, "again": CUBE}.items()}
    tk.shrink(source, written)
    with tk.open(source) as opened:
        assert torch.equal(opened.tensors["fortran"].torch(), torch.from_numpy(CUBE))
        trees = [opened.tree, tk.load(source), tk.load(source, framework="numpy")]
    for got in (*trees, torch.load(written, weights_only=False)):
        assert_same(got, want)
        assert got["again"] is got["plain"]
        assert got["plain"].flags.writeable
        assert got["fortran"].strides == want["fortran"].strides


def test_the_names_of_numpy_1_are_kept_for_its_sake(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(CUBE, 2).replace(b"._core.", b".core."))
    tk.shrink(tmp_path / "a.pkl", tmp_path / "b.pt")
    assert b"numpy.core.multiarray" in (tmp_path / "b.pt").read_bytes()


def test_inspect_lists_arrays_without_importing_numpy(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([WEIGHTS, np.float32(1)], 5))
    code = """
        import sys, tensorkeep as tk
        report = tk.inspect(sys.argv[1])
        print("numpy float32[64, 64]" in str(report), len(report.tensors), "numpy" in sys.modules)
    """
    assert run_python(code, tmp_path / "a.pkl").split() == ["True", "2", "False"]


@pytest.mark.parametrize("dumps", [pickle.dumps, stock_dumps, None])
def test_explain_counts_weights_and_offers_to_drop_only_data(dumps, tmp_path):
    subject = {"model": WEIGHTS, "losses": HISTORY}
    if dumps:
        (tmp_path / "a").write_bytes(dumps(subject))
    report = tk.explain(tmp_path / "a" if dumps else subject)
    assert [(each.kind, each.path) for each in report.findings] == [("pickled", "losses")]
    assert sum(report.categories.values()) == report.file_bytes
    share = report.categories["weights"] / report.file_bytes
    assert share == pytest.approx(65 * 64 * 4 / (65 * 64 * 4 + HISTORY.nbytes), abs=0.05)


def test_arrays_that_are_all_there_is_are_not_offered_for_dropping(tmp_path):
    (tmp_path / "a").write_bytes(pickle.dumps({"coefficients": HISTORY}))
    assert tk.explain(tmp_path / "a").findings == []


def test_convert_gives_a_state_dict_that_loads(detectron, tmp_path):
    tk.convert(detectron, tmp_path / "m.pt", key="model")
    nn.Linear(64, 64).load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True))
    tk.convert(detectron, tmp_path / "m.safetensors", key="model")
    assert_same(safetensors.numpy.load_file(tmp_path / "m.safetensors")["bias"], WEIGHTS["bias"])
    tk.convert(detectron, tmp_path / "all.pt")
    assert_same(torch.load(tmp_path / "all.pt", weights_only=False)["losses"], HISTORY)


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_into_takes_arrays(detectron, device, in_memory):
    model = nn.Linear(64, 64, device=device)
    assert tk.load_into(model, tk.load(detectron) if in_memory else detectron).key == "model"
    assert_same({name: t.numpy() for name, t in model.state_dict().items()}, WEIGHTS)


def test_extra_state_stays_an_array(tmp_path):
    class Counting(nn.Linear):
        def get_extra_state(self):
            return CUBE

        def set_extra_state(self, state):
            self.counts = state

    model = Counting(2, 2)
    with pytest.warns(tk.TensorkeepWarning), tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model=model)
    tk.Checkpointer(tmp_path).restore(model=model)
    assert_same(model.counts, CUBE)


@pytest.mark.parametrize(
    ("dtype", "weights", "losses"),
    [
        ("float16", "float16", "float64"),
        ("losses=float32", "float32", "float32"),
        ("bfloat16", "bfloat16", "float64"),
    ],
)
def test_dtype_casts_weights_and_what_is_named(detectron, dtype, weights, losses, tmp_path):
    report = tk.shrink(detectron, tmp_path / "b.pt", dtype=dtype)
    got = torch.load(tmp_path / "b.pt", weights_only=False)
    assert_same(got["model"], {name: array.astype(weights) for name, array in WEIGHTS.items()})
    assert_same(got["losses"], HISTORY.astype(losses))
    assert ("ml_dtypes" in str(report)) == (dtype == "bfloat16")


@pytest.mark.parametrize(
    ("tree", "is_cast"),
    [
        ({"conv1_w": WEIGHTS["weight"], "conv1_b": WEIGHTS["bias"]}, True),
        ({"policy/dense/kernel:0": WEIGHTS["weight"]}, True),
        ({"params": {"Norm_0": {"scale": WEIGHTS["bias"]}}}, True),
        ({"observations": WEIGHTS["weight"], "weights": WEIGHTS["bias"]}, False),
        ({"height": HISTORY, "weight": HISTORY + 1}, False),
    ],
)
def test_what_counts_as_a_models_weights(tree, is_cast, tmp_path):
    (tmp_path / "a").write_bytes(pickle.dumps(tree))
    tk.shrink(tmp_path / "a", tmp_path / "b.pt", dtype="float16")
    assert {each.dtype == "float16" for each in tk.inspect(tmp_path / "b.pt").tensors} == {is_cast}


def test_edit_average_diff_and_verify(detectron, tmp_path):
    other, mean = tmp_path / "other.pt", tmp_path / "mean.pt"
    tk.edit(detectron, other, set={"model.bias": WEIGHTS["bias"] * 3})
    assert [each.path for each in tk.diff(detectron, other).differences] == ["model.bias"]
    tk.average([detectron, other], mean, key="model")
    got = torch.load(mean, weights_only=False)
    np.testing.assert_allclose(got["bias"], WEIGHTS["bias"] * 2, rtol=1e-6)
    assert tk.verify(other).ok


def test_equal_arrays_are_not_tied(tmp_path):
    twins = {"model": WEIGHTS, "ema_model": {name: w.copy() for name, w in WEIGHTS.items()}}
    torch.save(twins, tmp_path / "a.pt")
    tk.shrink(tmp_path / "a.pt", tmp_path / "b.pt", dedupe=True)
    got = torch.load(tmp_path / "b.pt", weights_only=False)
    assert not np.shares_memory(got["model"]["weight"], got["ema_model"]["weight"])


def test_numpys_own_dtypes_do_not_import_ml_dtypes(tmp_path):
    (tmp_path / "run").mkdir()
    torch.save({"w": torch.rand(200, 200), "mean": np.zeros(3)}, tmp_path / "run" / "a.pt")
    code = """
        import os, sys, tensorkeep as tk
        os.chdir(sys.argv[1])
        tk.load("run/a.pt", framework="numpy")
        tk.shrink("run/a.pt", "run/half.pt", dtype="float16")
        tk.archive("run", "run.tka")
        print("ml_dtypes" in sys.modules)
    """
    assert run_python(code, tmp_path) == "False\n"
