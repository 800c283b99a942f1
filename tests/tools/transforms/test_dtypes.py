import io
import itertools

import pytest
import torch

import tensorkeep as tk
from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.values.stream import cast_storage
from tests.classes import Net
from tests.support import bits, stock_dumps, storage_id

SOURCES = [name for name, dtype in DTYPES.items() if dtype.kind == "float" and hasattr(torch, name)]
TARGETS = [name for name in SOURCES if name != "float8_e8m0fnu"]


@pytest.fixture
def cast(tmp_path):
    def run(obj, dtype):
        torch.save(obj, tmp_path / "in.pt")
        report = tk.shrink(tmp_path / "in.pt", tmp_path / "out.pt", dtype=dtype, force=True)
        return torch.load(tmp_path / "out.pt", weights_only=False), report

    return run


def every_value(dtype):
    if dtype.itemsize == 1:
        return torch.arange(256).to(torch.uint8).view(dtype)
    return torch.arange(1 << 16).to(torch.uint16).view(dtype)


def hard_values(old, new):
    """All of a narrow dtype. Of a wide one, the halfway points of `new` and their neighbours."""
    if old.itemsize <= 2:
        return every_value(old)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(0, 256, (1 << 16,), dtype=torch.uint8, generator=generator).view(old)
    if new.itemsize > 2:
        return noise
    steps = every_value(new).double()
    steps = steps[steps.isfinite()].sort().values
    halves = ((steps[1:] + steps[:-1]) / 2).to(old)
    beside = [halves.nextafter(halves * scale) for scale in (0, 2)]
    return torch.cat([noise, halves, *beside])


@pytest.mark.parametrize(
    ("old", "new"), [p for p in itertools.product(SOURCES, TARGETS) if p[0] != p[1]]
)
def test_it_rounds_bit_for_bit_as_torch_does(old, new):
    values = hard_values(getattr(torch, old), getattr(torch, new))
    fits = values.double().abs() <= torch.finfo(getattr(torch, new)).max
    values = values.view(torch.uint8).view(len(values), -1)[fits].view(values.dtype).flatten()
    storage = cast_storage(MemoryStorage(memoryview(bits(values))), DTYPES[old], DTYPES[new])
    assert storage.read() == bits(values.to(getattr(torch, new)))


def test_a_cast_storage_can_be_read_from_any_byte():
    values = torch.arange(50.0)
    storage = cast_storage(
        MemoryStorage(memoryview(bits(values))), DTYPES["float32"], DTYPES["float64"]
    )
    assert b"".join(bytes(chunk) for chunk in storage.chunks(7)) == bits(values.double())


def test_views_and_ties_survive(cast):
    base = torch.randn(40, 10)
    state = {
        "a": base,
        "tied": base,
        "row": base[3],
        "turned": base.t(),
        "wide": base[0].expand(5, 10),
    }
    got, _ = cast(state, torch.bfloat16)
    assert all(bits(got[key]) == bits(value.bfloat16()) for key, value in state.items())
    assert len({storage_id(tensor) for tensor in got.values()}) == 1
    assert (got["turned"].stride(), got["wide"].stride()) == ((1, 10), (0, 1))


@pytest.fixture
def training():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model.scale = torch.nn.Parameter(torch.tensor(2.0))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    counters = {"step": torch.tensor(2049.0), "best": torch.tensor(0.1234)}
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **counters}


def dtypes(tree):
    with tk.open(io.BytesIO(stock_dumps(tree))) as checkpoint:
        return {path: tensor.dtype for path, tensor in checkpoint.tensors.items()}


def test_only_floating_weights_are_cast(cast, training):
    got, report = cast(training, "fp16")
    halved = {path for path, dtype in dtypes(got).items() if dtype == "float16"}
    weights = {
        f"model.{key}" for key, value in training["model"].items() if value.is_floating_point()
    }
    assert halved == weights == {each.path for each in report.cast}


def test_a_pattern_casts_optimizer_state_but_a_counter_only_by_name(cast, training):
    got = dtypes(cast(training, ["optimizer=bf16"])[0])
    assert got["optimizer.state.1.exp_avg"] == "bfloat16"
    assert got["optimizer.state.1.step"] == got["model.0.weight"] == "float32"
    assert dtypes(cast(training, {"*.step": "float64"})[0])["optimizer.state.1.step"] == "float64"


def test_a_pattern_spares_weights(cast, training):
    got = dtypes(cast(training, ["float16", "model.1=float32"])[0])
    assert (got["model.0.weight"], got["model.1.weight"]) == ("float16", "float32")


def test_optimizer_state_beside_weights_in_one_buffer_is_spared(cast):
    flat = torch.randn(200)
    got, _ = cast({"w": flat[:100], "optimizer": {"exp_avg": flat[100:]}}, "float16")
    assert bits(got["w"]) == bits(flat[:100].half())
    assert bits(got["optimizer"]["exp_avg"]) == bits(flat[100:])


def test_a_whole_module_is_cast_as_torch_casts_it(cast):
    net = Net().eval()
    got, _ = cast(net, "bfloat16")
    assert got.head.weight is got.embed.weight
    assert bits(got(torch.arange(6))) == bits(net.bfloat16()(torch.arange(6)))


def test_sparse_and_meta_tensors_are_cast(cast):
    got, _ = cast({"s": torch.eye(3).to_sparse(), "m": torch.empty(3, device="meta")}, "half")
    assert bits(got["s"].to_dense()) == bits(torch.eye(3).half())
    assert (got["m"].dtype, got["m"].is_meta) == (torch.float16, True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (65520.0, "float16"),
        (-3.4e38, "bfloat16"),
        (470.0, "float8_e4m3fn"),
        (float("inf"), "float8_e4m3fn"),
    ],
)
def test_overflow_is_refused(cast, tmp_path, value, dtype):
    with pytest.raises(tk.UsageError, match="'w' would overflow"):
        cast({"w": torch.tensor([1.0, value])}, dtype)
    assert not (tmp_path / "out.pt").exists()


def test_infinity_nan_and_what_rounds_down_are_no_overflow(cast):
    values = torch.tensor([65519.0, -float("inf"), float("nan")])
    torch.testing.assert_close(cast({"w": values}, "half")[0]["w"], values.half(), equal_nan=True)


def test_bytes_that_nothing_reaches_do_not_overflow(cast):
    base = torch.ones(1000)
    base[-1] = 1e30
    assert cast({"w": base[:-1]}, "float16")[0]["w"].sum() == 999


def test_values_flushed_to_zero_are_counted(cast):
    _, report = cast({"w": torch.tensor([0.0, 1e-9, -1e-9, 4e-8, 1.0])}, "float16")
    assert report.cast[0].flushed == 2
    assert "Flushed to zero" in str(report)


def test_memory_that_is_also_saved_raw_is_not_cast(cast):
    weight = torch.randn(8)
    got, report = cast({"w": weight, "raw": weight.storage()}, "float16")
    assert bits(got["w"]) == bits(weight)
    assert "'w'" in report.notes[0]


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ("int8", "cannot cast to"),
        ("x=half", "matches nothing"),
        (["a=half", "b=bf16"], "share memory"),
    ],
)
def test_wrong_requests_are_refused(cast, dtype, message):
    weight = torch.randn(8)
    with pytest.raises(tk.UsageError, match=message):
        cast({"a": weight, "b": weight[2:]}, dtype)
