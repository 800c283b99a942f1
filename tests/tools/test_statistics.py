"""`inspect --stats`, the ranking of `diff`, and both on live objects. torch is the oracle."""

import json
import math

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.analysis import statistics
from tensorkeep.cli.main import main


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


TENSORS = {
    "several spans": random(700_000) + 1000,
    "bfloat16": random(9, 7).bfloat16(),
    "float8": random(9).to(torch.float8_e4m3fn),
    "transposed": random(9, 7).T,
    "slice": random(9, 7)[2:5, ::2],
    "expanded": random(3, 1).expand(3, 5),
    "integers": torch.arange(-3, 9),
    "bool": random(9) > 0,
    "complex": torch.view_as_complex(random(9, 2)),
    "sparse": torch.sparse_coo_tensor([[0, 0, 3]], [1.0, 2.0, -4.0], (6,), check_invariants=True),
    "numpy": random(5).numpy(),
}


@pytest.mark.parametrize("live", [False, True])
def test_statistics_equal_torchs(tmp_path, monkeypatch, live):
    monkeypatch.setattr(statistics, "_SPAN", 1 << 18)
    torch.save(TENSORS, tmp_path / "a.pt")
    report = tk.inspect(TENSORS if live else tmp_path / "a.pt", stats=True)
    assert [found.path for found in report.tensors] == list(TENSORS)
    for found in report.tensors:
        tensor = torch.as_tensor(TENSORS[found.path]).to_dense()
        tensor = tensor.abs().double() if tensor.is_complex() else tensor.double()
        for name in ("min", "max", "mean", "std", "norm"):
            assert getattr(found, name) == pytest.approx(getattr(tensor, name)().item(), rel=1e-6)
        assert (found.nans, found.infs) == (0, 0)


def test_extremes_are_exact():
    tensors = {
        "huge": torch.tensor([3e200, -4e200], dtype=torch.float64),
        "count": torch.tensor([2**62 + 1]),
        "holes": torch.tensor([3, math.nan, math.inf, -math.inf, 4]),
        "empty": torch.empty(0),
        "meta": torch.empty(2, device="meta"),
    }
    huge, count, holes, empty, meta = tk.inspect(tensors, stats=True).tensors
    assert (huge.norm, count.max) == (pytest.approx(5e200), 2**62 + 1)
    assert (holes.norm, holes.nans, holes.infs) == (pytest.approx(5), 1, 2)
    assert (empty.mean, empty.nans, meta.nans) == (None, 0, None)


def test_damage_is_not_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_SPAN", 1 << 18)
    data = bytearray(tk.dumps({"w": random(600_000)}))
    data[len(data) // 2] ^= 1
    (tmp_path / "a.pt").write_bytes(data)
    with pytest.raises(tk.CorruptError, match="'w'"):
        tk.inspect(tmp_path / "a.pt", stats=True)


def test_suspicious_tensors_are_marked(tmp_path, capsys):
    state = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(6))).state_dict()
    state["1.weight"] *= 1000
    state["2.weight"] *= 0
    state["3.bias"][0] = math.nan
    state["4.bias"] *= 0
    tk.save(state, tmp_path / "a.pt")
    assert main(["inspect", str(tmp_path / "a.pt"), "--stats", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["tensors"]
    assert {t["path"] for t in listed if t["suspicious"]} == {"1.weight", "2.weight", "3.bias"}
    assert "! 1 NaN" in str(tk.inspect(tmp_path / "a.pt", stats=True))


@pytest.mark.parametrize("stats", [False, True])
def test_scalars_show_their_value(tmp_path, stats):
    scalars = {"loss": torch.tensor(0.25).bfloat16(), "step": torch.arange(3)[2] + 1500}
    torch.save(scalars, tmp_path / "a.pt")
    report = tk.inspect(tmp_path / "a.pt", stats=stats)
    assert [tensor.value for tensor in report.tensors] == [0.25, 1502]
    assert "bfloat16[] = 0.25" in str(report)


def test_diff_ranks_weights_first_by_relative_change():
    def checkpoint(scale, seed):
        moments = {0: {"step": 1, "exp_avg": random(4) * scale**2}}
        return {
            "rng_state": torch.Generator().manual_seed(seed).get_state(),
            "numpy_state": np.random.RandomState(seed).get_state(),
            "optimizer": {"state": moments, "param_groups": [{"params": [0]}]},
            "model": {"large": random(9) * 1e4 * (1 + seed / 100), "small": random(9) * scale},
        }

    report = tk.diff(checkpoint(1, 0), checkpoint(1000, 1))
    paths = [difference.path for difference in report.differences]
    assert paths[:3] == ["model.small", "model.large", "optimizer.state.0.exp_avg"]
    assert [gap.relative_change for gap in report.tensors[:2]] == pytest.approx([999, 0.01], 1e-3)
    assert "1,000 times as large" in str(report)
    assert "model.small changed most" in str(report)


def test_the_norms_of_diff_include_the_equal_parts():
    a = random(600_000)
    b = torch.cat([a[:-1], torch.tensor([500.0])])
    (gap,) = tk.diff(a, b).tensors
    expected = [tensor.double().norm().item() for tensor in (a, b, b - a)]
    assert [gap.norm_a, gap.norm_b, gap.norm_difference] == pytest.approx(expected)


def test_a_live_model_against_its_file(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model.activation = lambda x: x
    torch.save(model.state_dict(), tmp_path / "a.pt")
    assert {tensor.path for tensor in tk.inspect(model).tensors} == set(model.state_dict())
    assert tk.diff(model, tmp_path / "a.pt").same
    assert tk.diff(tmp_path / "a.pt", model.state_dict()).same
    assert "cannot be pickled" in str(tk.diff(model, model))
    model[0].bias.data += 1
    assert [each.path for each in tk.diff(model, tmp_path / "a.pt").differences] == ["0.bias"]
