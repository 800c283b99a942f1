import argparse
import datetime
import io
import json
import math
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.cli.main import main
from tensorkeep.values import sparse, stream
from tests import classes
from tests.formats.fixtures import FIXTURES, scripted, weights
from tests.support import corpus, needs_linux, run_python, stock_dumps


def diff(a, b, **options):
    return tk.diff(io.BytesIO(stock_dumps(a)), io.BytesIO(stock_dumps(b)), **options)


def found(a, b, **options):
    return {(one.kind, one.path) for one in diff(a, b, **options).differences}


def gap(a, b, **options):
    (only,) = diff(a, b, **options).tensors
    return only


def test_each_kind_of_difference_is_named_by_path():
    w = torch.arange(6.0)
    a = {"same": w, "gone": w + 1, "cast": w + 2, "bent": w + 3, "moved": w + 4, "epoch": 3}
    b = {"same": w, "new": w + 1, "cast": (w + 2).half(), "bent": (w + 3).view(2, 3)}
    b |= {"moved": w + 4.5, "epoch": 4, "lr": 1, "betas": (0.9, 0.99)}
    a |= {"lr": 1.0, "betas": (0.9, 0.999)}
    assert found(a, b) == {
        *(("removed", "gone"), ("added", "new"), ("dtype", "cast"), ("shape", "bent")),
        *(("values", "moved"), ("value", "epoch"), ("type", "lr"), ("value", "betas.1")),
    }
    assert "up to 0.5 apart" in str(diff(a, b))


def test_tolerances_agree_with_torch():
    a = torch.randn(500, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    b = a.bfloat16().double()
    measured = gap(a, b, rtol=1e-3, atol=1e-4)
    assert measured.beyond_tolerance == (~torch.isclose(a, b, 1e-3, 1e-4)).sum() > 0
    assert measured.max_abs == (a - b).abs().max()
    assert measured.max_rel == ((a - b) / b).abs().max()
    assert not diff(a, a.bfloat16(), rtol=0.004).same
    assert diff(a, a.bfloat16(), rtol=0.004, ignore_dtype=True).same
    with pytest.raises(tk.UsageError, match="zero or more"):
        diff(a, b, atol=math.nan)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float8_e5m2, torch.cfloat, torch.chalf]
)
def test_nan_equals_only_nan(dtype):
    def tensor(*numbers):
        return torch.tensor(numbers).to(dtype)

    odd = tensor(math.nan, math.inf, 0.0, 1)
    assert diff(odd, tensor(-math.nan, math.inf, -0.0, 1)).same
    assert gap(odd, tensor(math.nan, math.inf, 0, 2)).max_abs == 1
    measured = gap(odd, tensor(1, -math.inf, math.nan, math.inf), rtol=9, atol=math.inf)
    assert (measured.beyond_tolerance, measured.max_abs) == (4, math.inf)


@pytest.mark.parametrize(
    ("a", "b", "distance"),
    [
        (torch.tensor([2**63 - 1]), torch.tensor([2**63 - 2]), 1),
        (torch.tensor([2**63 - 1]), torch.tensor([-(2**63)]), 2.0**64),
        (torch.tensor([-1]), torch.tensor([2**64 - 1], dtype=torch.uint64), 2.0**64),
        (torch.tensor([2**60 + 1]), torch.tensor([2.0**60]), 1),
        (torch.tensor([-(2**40) - 3]), torch.tensor([-(2.0**40) - 3], dtype=torch.float64), 0),
        (torch.tensor([0], dtype=torch.uint8), torch.tensor([255], dtype=torch.uint8), 255),
        (torch.tensor([True]), torch.tensor([False]), 1),
        (torch.tensor([3 + 4j]).conj(), torch.tensor([3 + 4j]), 8),
    ],
)
def test_distances_are_exact(a, b, distance):
    assert gap(a, b).max_abs == distance


@settings(max_examples=25)
@given(st.permutations(range(3)), st.permutations(range(3)), st.integers(0, 6 * 10 * 14 - 1))
def test_memory_order_does_not_matter(first, second, position):
    def laid_out(tensor, order):
        return tensor.permute(order).contiguous().permute(*np.argsort(order))

    a = torch.arange(6.0 * 10 * 14).view(6, 10, 14)
    b = a.clone()
    b.view(-1)[position] += 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "PIECE", 16)
        measured = gap(laid_out(a, first), laid_out(b, second))
    assert (measured.different, measured.max_abs) == (1, 2)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.qint32, torch.quint4x2, "channels"])
def test_quantized_tensors_compare_as_their_values(dtype):
    def quantized(tensor, scale=0.5):
        if dtype != "channels":
            return torch.quantize_per_tensor(tensor, scale, 1, dtype)
        scales = torch.tensor([scale, 0.25, 1])
        return torch.quantize_per_channel(tensor, scales, torch.tensor([0, 1, 2]), 1, torch.qint8)

    a = torch.arange(30.0).view(2, 3, 5) / 5
    assert diff(quantized(a), quantized(a)).same
    assert gap(quantized(a), quantized(a).dequantize()).different == 0
    expected = (quantized(a).dequantize() - quantized(a, 2.0).dequantize()).abs().max()
    assert gap(quantized(a), quantized(a, 2.0)).max_abs == expected > 0


SPARSE = {
    "dense": lambda t: t,
    "coo": lambda t: t.to_sparse(),
    "hybrid": lambda t: t.to_sparse(2),
    "halves": lambda t: torch.sparse_coo_tensor(
        t.to_sparse().indices().flip(1).repeat(1, 2),
        t.to_sparse().values().flip(0).repeat(2) / 2,
        t.shape,
    ),
    "csr": lambda t: t.to_sparse_csr(dense_dim=1),
    "csc": lambda t: t.to_sparse_csc(dense_dim=1),
    "bsr": lambda t: t.to_sparse_bsr((2, 3), dense_dim=1),
    "bsc": lambda t: t.to_sparse_bsc((2, 3), dense_dim=1),
}


@pytest.mark.parametrize("second", ["dense", "halves", "bsc"])
@pytest.mark.parametrize("first", SPARSE)
def test_sparse_tensors_compare_as_their_values(first, second, monkeypatch):
    monkeypatch.setattr(sparse, "_WINDOW", 23)
    monkeypatch.setattr(sparse, "PIECE", 5)
    monkeypatch.setattr("tensorkeep.core.tensors.sparse.PIECE", 5)
    a = torch.randn(2, 4, 6, 2, generator=torch.Generator().manual_seed(1))
    a[:, :2, :3] = a[0, 3, 4] = a[1, 2, 3] = 0
    b = a.clone()
    b[1, 3, 5, 1] += 3
    b[0, 2, 0, 0] += 1
    assert gap(SPARSE[first](a), SPARSE[second](a)).different == 0
    measured = gap(SPARSE[first](a), SPARSE[second](b))
    assert (measured.different, measured.max_abs) == (2, pytest.approx(3))


def test_a_vast_sparse_tensor_is_not_made_dense():
    def vast(column):
        return torch.sparse_coo_tensor([[5], [column]], [2.0], (10**9, 10**9))

    assert gap(vast(1), vast(2)).different == 2


def test_nested_tensors():
    def nested(*rows):
        return torch.nested.nested_tensor([torch.tensor(row) for row in rows])

    assert diff(nested([1.0], [2.0, 3.0]), nested([1.0], [2.0, 3.0])).same
    assert gap(nested([1.0], [2.0, 3.0]), nested([1.0], [2.0, 5.0])).max_abs == 2
    assert found(nested([1.0], [2.0, 3.0]), nested([1.0, 2.0], [3.0])) == {("shape", "")}


def test_a_broadcast_costs_nothing_and_overlap_is_limited():
    one = torch.ones(1)
    assert gap(one.expand(10**15), (one * 3).expand(10**15)).different == 10**15
    windows = torch.zeros(3000).as_strided((1000, 1000, 1000), (1, 1, 1))
    with pytest.raises(tk.LimitError, match="expansion"):
        diff(windows, windows)


def test_meta_tensors_have_no_values():
    hollow = torch.empty(3, device="meta")
    assert "no values to compare" in diff(hollow, hollow).notes[0]
    assert found(hollow, torch.zeros(3)) == {("values", "")}


PLAIN = [
    *(None, True, 1, 1.0, math.nan, 2**9000, "1", b"1", 1j, (), [], {}, (1,), [1], [1, 2], {1: 2}),
    *({"1": 2}, {1, 2}, {1, 3}, {(1, 2)}, [torch.ones(1)], torch.ones(1).untyped_storage()),
    *(torch.float16, torch.float32, torch.Size([1]), torch.device("cpu"), torch.device("cuda", 1)),
    *(np.float32(1), np.float32("nan"), np.ones(2), np.zeros(2), np.array(["a"]), np.array(["b"])),
    *(np.array([1, "a"], object), np.array([1, "b"], object), np.random.RandomState(0)),
    *(np.random.RandomState(1), pathlib.Path("a"), pathlib.Path("b"), datetime.date(2020, 1, 1)),
    *(argparse.Namespace(a=1), argparse.Namespace(a=2), classes.Config(), classes.Config(lr=1.0)),
    *(classes.Pair(1, 2), classes.Pair(2, 1), classes.Mapping(a=1), classes.Slotted(1)),
    *(classes.Colour.RED, torch.ones(2), torch.ones(2).as_subclass(classes.Tagged)),
]


def test_every_plain_value_equals_itself_and_no_other():
    assert diff(PLAIN, PLAIN).same
    for shift in (1, 2, 7):
        report = diff(PLAIN, PLAIN[shift:] + PLAIN[:shift])
        assert {int(one.path.split(".")[0]) for one in report.differences} == {*range(len(PLAIN))}
        assert json.dumps(report.to_dict(), allow_nan=False)


def test_the_order_of_a_set_does_not_matter():
    def sets(last):
        weights = [torch.zeros(1) for _ in range(20)]
        loose = {torch.tensor(number) for number in (*range(20), last)}
        keyed = {classes.Pair(number, None) for number in range(20)}
        return {
            "weights": weights,
            "frozen": set(weights[5:]),
            "others": [loose, keyed, {math.nan}],
        }

    assert diff(sets(50), sets(50)).same
    assert not diff(sets(50), sets(51)).same


def test_endlessly_shared_containers_are_not_listed_endlessly():
    def laughs(leaf):
        for _ in range(60):
            leaf = [leaf, leaf]
        return leaf

    assert 0 < len(diff(laughs(torch.ones(1)), laughs(torch.zeros(1))).differences) < 20_000


def test_arrays_compare_whatever_their_order_and_protocol():
    array = np.arange(6.0).reshape(2, 3)
    other = io.BytesIO(stock_dumps(np.asfortranarray(array.astype(">f8")), pickle_protocol=5))
    assert tk.diff(io.BytesIO(stock_dumps(array)), other).same
    assert gap(array, array + 0.25).max_abs == 0.25


def test_a_module_is_compared_by_its_attributes():
    net = classes.Net()
    assert diff(net, net).same
    before = io.BytesIO(stock_dumps(net))
    net.body[1].eps = 0.5
    (change,) = tk.diff(before, io.BytesIO(stock_dumps(net))).differences
    assert (change.path, change.a, change.b) == ("body.1.eps", "1e-05", "0.5")
    assert found(net, net.state_dict(), tensors_only=True) == set()


def test_sharing_is_overlap():
    base = torch.zeros(4, 6)
    tied = {"a": base, "b": base, "row": base[1]}
    copies = {name: tensor.clone() for name, tensor in tied.items()}
    assert found(tied, copies) == found(copies, tied) == {("sharing", "b"), ("sharing", "row")}
    assert diff(tied, copies, ignore_sharing=True).same
    apart = {"even": base[:, ::2], "odd": base[:, 1::2]}
    assert diff(apart, {name: tensor.clone() for name, tensor in apart.items()}).same
    assert found([base[:2], base[1:3]], [base[:2], base[2:]]) == {("sharing", "1")}


def test_the_small_file_is_the_same_model(tmp_path):
    big = torch.randn(100, 100)
    state = {"model": {"w": big[:3], "v": big[2:5, 1], "n": {0: big[50:, :2]}}, "epoch": 1}
    torch.save(state, tmp_path / "big.pt")
    tk.save(state, tmp_path / "small.pt")
    assert tk.diff(tmp_path / "big.pt", tmp_path / "small.pt").same
    flat = {"w": big[:3].clone(), "v": big[2:5, 1].clone(), "n.0": big[50:, :2].clone()}
    safetensors.torch.save_file(flat, tmp_path / "flat")
    assert tk.diff(tmp_path / "big.pt", tmp_path / "flat", key="model", ignore_sharing=True).same


@pytest.mark.parametrize("name", [name for name in FIXTURES if not name.startswith("torchscript")])
def test_every_format_holds_the_same_weights(name, tmp_path):
    path, stock = FIXTURES[name](tmp_path), stock_dumps(weights())
    report = tk.diff(path, io.BytesIO(stock), tensors_only=True, ignore_sharing=True)
    assert report.same, report
    assert len(report.tensors) == len(tk.open(io.BytesIO(stock)).tensors)


def test_a_missing_branch_is_listed_by_its_tensors_and_outermost_values():
    a = {"w": torch.ones(1), "optimizer": {"state": [torch.ones(1)], "groups": [{"lr": 1}]}}
    b = {"w": torch.ones(1)}
    assert found(a, b) == {("removed", "optimizer.state.0"), ("removed", "optimizer.groups")}
    assert diff(a, b, ignore="optimizer").same
    assert diff(a, b, only="w").same
    with pytest.raises(tk.UsageError, match="matches nothing"):
        diff(a, b, only="weight")
    with pytest.raises(tk.UsageError, match="neither"):
        diff(a, b, key="model")


@pytest.mark.parametrize("side", [0, 1])
def test_damage_is_an_error_that_names_its_file(tmp_path, side):
    data = stock_dumps({"w": torch.full((64,), 7, dtype=torch.uint8)[:8]})
    paths = [tmp_path / "a.pt", tmp_path / "b.pt"]
    paths[side].write_bytes(data.replace(b"\7" * 64, b"\7" * 63 + b"\0"))
    paths[1 - side].write_bytes(data)
    with pytest.raises(tk.CorruptError, match=f"{paths[side].name}: tensor 'w' is damaged"):
        tk.diff(*paths)


def test_the_command(tmp_path, capsys):
    a, b = str(tmp_path / "a.pt"), str(tmp_path / "b.pt")
    torch.save({"w\x1b[2J": torch.zeros(2)}, a)
    torch.save({"w\x1b[2J": torch.full((2,), 0.5)}, b)
    assert main(["diff", a, b]) == 1
    assert "w\\x1b[2J" in capsys.readouterr().out
    assert main(["diff", a, b, "--atol", "0.5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tensors"][0]["max_abs"] == 0.5
    assert main(["diff", a, __file__]) == 2


@pytest.mark.parametrize(
    "entry", corpus(lambda entry: not entry["name"].endswith("/metadata.json"))
)
def test_each_real_file_equals_itself_and_is_sound(entry):
    assert tk.diff(entry["file"], entry["file"]).same
    assert tk.verify(entry["file"]).ok


@pytest.mark.slow
@needs_linux
def test_large_files_stream_without_torch(tmp_path):
    weights = torch.randn(9000, 9000)
    indices = torch.randint(0, 10**6, (2, 3 * 10**6))
    entries = torch.sparse_coo_tensor(indices, torch.ones(3 * 10**6), (10**6, 10**6))
    tall = torch.sparse_csr_tensor(torch.arange(3 * 10**7).clamp(max=1), [0], [1.0])
    torch.save({"w": weights, "s": entries, "tall": tall}, tmp_path / "a.pt")
    other = {"w": weights.t().contiguous().t() + 1, "s": entries.coalesce(), "tall": tall}
    torch.save(other, tmp_path / "b.pt")
    code = """
        import re, sys, tensorkeep as tk
        assert [one.path for one in tk.diff(*sys.argv[1:]).differences] == ["w"]
        assert tk.verify(sys.argv[1], finite=True).ok and "torch" not in sys.modules
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    assert int(run_python(code, tmp_path / "a.pt", tmp_path / "b.pt")) < 256 << 10


def test_a_module_is_its_state_dict_whatever_else_it_holds():
    model = torch.nn.LSTM(2, 2)  # which lists its weights once more
    model.register_buffer("table", torch.ones(2), persistent=False)

    def compare(a, b):
        return tk.diff(*(io.BytesIO(stock_dumps(each)) for each in (a, b)), tensors_only=True)

    report = compare(model.state_dict(), model)
    assert report.same
    assert "'table'" in str(report)
    assert not compare(model, dict(list(model.state_dict().items())[1:])).same
    assert not compare(model, torch.nn.LSTM(2, 2)).same


def test_the_constants_of_a_frozen_module_are_its_weights():
    frozen = scripted(lambda: torch.jit.freeze(torch.jit.script(torch.nn.Linear(2, 2).eval())))
    assert not tk.diff(io.BytesIO(frozen), io.BytesIO(stock_dumps({})), tensors_only=True).same


def test_float_counters_rank_below_the_moments():
    def state(step, moment):
        slots = {"step": torch.tensor(step), "exp_avg": torch.full((4,), moment)}
        return {"state": {0: slots}, "param_groups": [{"lr": 0.1, "params": [0]}]}

    report = tk.diff(state(1.0, 1.0), state(100.0, 2.0))
    assert [each.path for each in report.tensors] == ["state.0.exp_avg", "state.0.step"]


@pytest.mark.parametrize("zipped", [True, False])
def test_every_checkpoint_of_a_stream_is_compared(zipped):
    def stream(*numbers):
        file = io.BytesIO()
        for number in numbers:
            file.write(stock_dumps(torch.ones(2) * number, _use_new_zipfile_serialization=zipped))
        return io.BytesIO(file.getvalue())

    assert tk.diff(stream(1, 2, 3), stream(1, 2, 3)).same
    for other in (stream(1, 2, 4), stream(1, 2)):
        assert [d.path for d in tk.diff(stream(1, 2, 3), other).differences] == ["<checkpoint 3>"]


def test_torchscript_with_the_same_weights_and_other_code_differs(tmp_path):
    for name, function in {"a": torch.sin, "b": torch.cos}.items():
        torch.jit.save(torch.jit.trace(function, torch.ones(2)), str(tmp_path / name))
    assert tk.diff(tmp_path / "a", tmp_path / "a").same
    paths = [each.path for each in tk.diff(tmp_path / "a", tmp_path / "b").differences]
    assert any(path.startswith("<record code/") for path in paths)
    assert "in what was compared" in str(tk.diff(tmp_path / "a", tmp_path / "b", tensors_only=True))


def backbone(prefix, value=1.0):
    return {f"{prefix}h.{n}.weight": torch.full((2,), value if n else 1.0) for n in range(2)}


@pytest.mark.parametrize("prefix", ["module.", "model._orig_mod.", "transformer.", "module.bert."])
def test_prefixes_are_matched(prefix):
    plain, tuned = backbone(""), backbone(prefix, 2.0) | {"score.weight": torch.ones(2)}
    assert found(plain, tuned) == {("values", "h.1.weight"), ("added", "score.weight")}
    assert found(tuned, plain) == {("values", f"{prefix}h.1.weight"), ("removed", "score.weight")}
    for spelling in ("h.0.*", f"{prefix}h.0.*"):
        report = tk.diff(plain, tuned, only=spelling)
        assert "The same, but for a prefix: 1 of 1" in str(report)


@pytest.mark.parametrize(
    ("a", "b"),
    [(backbone("encoder."), backbone("decoder.")), (backbone(""), backbone("x.") | backbone("y."))],
)
def test_a_prefix_is_not_guessed(a, b):
    report = tk.diff(a, b)
    assert (report.same, report.tensors) == (False, [])


def test_bytes_after_a_checkpoint_are_compared_or_said_not_to_be():
    data = stock_dumps({"w": torch.ones(2)}, _use_new_zipfile_serialization=False)

    def report(**options):
        return tk.diff(io.BytesIO(data + b"one note"), io.BytesIO(data + b"two note"), **options)

    assert [one.path for one in report().differences] == ["<rest>"]
    assert "not compared: 8 B after the first checkpoint in A" in str(report(tensors_only=True))


def test_the_text_says_how_each_tensor_differs():
    w = torch.ones(2)
    a = {"w": w, "tied": w, "nan": w * 2, "small": w * 100, "near": w * 3}
    b = {"w": w, "tied": w.clone(), "nan": w * math.nan, "small": w * 4, "near": w * 3.001}
    text = str(diff(a, b, atol=0.01))
    for words in ("shares memory with 'w'", "NaN or infinity", "25 times smaller", "1 within"):
        assert words in text
