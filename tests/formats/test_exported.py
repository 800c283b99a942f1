"""The archives of torch.export and torch.package, and joblib's files, as they are written."""

import io
import json

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.formats.fixtures import Net, exported, packaged, records_of, weights, zipped
from tests.support import assert_same, needs_new_torch, stock_dumps

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.OpaqueWarning")
CONSTANTS = {"offset": torch.full((2,), 3.0), "cache": torch.ones(2, dtype=torch.bfloat16)}


class WithConstants(nn.Module):
    def __init__(self):
        super().__init__()
        self.turned = nn.Parameter(torch.randn(3, 2).t())
        self.first, self.second = nn.Linear(3, 2), nn.Linear(3, 2)
        self.second.weight = self.first.weight
        self.register_buffer("cache", CONSTANTS["cache"], persistent=False)
        self.offset = CONSTANTS["offset"]

    def forward(self, x):
        return self.first(x) + self.second(x) + self.turned @ x + self.cache + self.offset


def test_the_weights_and_constants_of_a_program(tmp_path):
    model, other = WithConstants(), WithConstants()
    (source := tmp_path / "m.pt2").write_bytes(exported(model, torch.ones(3)))
    got = tk.load(source)
    assert_same(dict(sorted(got.pop("CONSTANTS").items())), dict(sorted(CONSTANTS.items())))
    assert_same(sorted(got.items()), sorted(model.state_dict().items()))
    assert got["first.weight"].data_ptr() == got["second.weight"].data_ptr()
    tk.load_into(other, source)
    assert_same(other.state_dict(), model.state_dict())
    report = tk.convert(source, tmp_path / "m.pt", drop="CONSTANTS")
    other.load_state_dict(torch.load(tmp_path / "m.pt"))
    assert "<code>" in [each.path for each in report.left_out]
    assert tk.verify(source).ok
    assert sum(tk.explain(source).categories.values()) == source.stat().st_size


@pytest.mark.parametrize(
    ("root", "records"),
    [
        (
            "",
            [f"serialized_{x}" for x in ("exported_program.json", "state_dict.pt", "constants.pt")],
        ),
        ("m/", ("archive_format", "data/weights/model.pt", "data/constants/model.pt")),
    ],
)
def test_the_layouts_of_older_versions(root, records):
    parts = (b"{}", stock_dumps(weights()), stock_dumps(CONSTANTS))
    data = zipped(dict(zip(records, parts, strict=True)), root=root)
    assert_same(tk.loads(data), weights() | {"CONSTANTS": CONSTANTS})
    at = data.index(weights()["linear.weight"].numpy().tobytes())
    with pytest.raises(tk.CorruptError, match=r"linear\.weight"):
        tk.loads(data[:at] + b"!" + data[at + 1 :])


@needs_new_torch
def test_every_dtype_has_torchs_own_number():
    from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_DTYPE

    from tensorkeep.interop.exported import _DTYPES

    ours = {code: getattr(torch, dtype.name) for code, dtype in _DTYPES.items()}
    assert ours == _SERIALIZE_TO_TORCH_DTYPE


@needs_new_torch
def test_a_pickled_weight_one_without_values_and_one_out_of_bounds():
    records = records_of(exported(Net(), torch.ones(3)))
    name = "data/weights/model_weights_config.json"
    config = json.loads(records[name])
    bias, steps, weight = (
        config["config"][key] for key in ("linear.bias", "steps", "linear.weight")
    )
    bias["use_pickle"] = True
    records[f"data/weights/{bias['path_name']}"] = stock_dumps(weights()["linear.bias"])
    records[f"data/weights/{steps['path_name']}"] = b""
    got = tk.loads(zipped(records | {name: json.dumps(config).encode()}))
    assert_same(got["linear.bias"], weights()["linear.bias"])
    assert (got["steps"].is_meta, got["steps"].shape) == (True, (2,))
    for offset in ({"as_int": 1}, {"as_expr": "s0"}, None):
        weight["tensor_meta"]["storage_offset"] = offset
        with pytest.raises(tk.CorruptError):
            tk.loads(zipped(records | {name: json.dumps(config).encode()}))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("prepare", [lambda net: net, torch.fx.symbolic_trace, torch.jit.script])
def test_a_packaged_module_converts_to_its_state_dict(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.package.package_exporter, "_gate_torchscript_serialization", False)
    (source := tmp_path / "m.pt").write_bytes(packaged({("m", "data.pkl"): prepare(Net())}))
    tk.convert(source, tmp_path / "m.safetensors")
    assert_same(sorted(tk.load(tmp_path / "m.safetensors").items()), sorted(weights().items()))
    assert type(tk.load(source, weights_only=False)) is tk.Opaque
    assert tk.verify(source).ok


def test_several_pickles_go_by_their_paths_and_share_storages():
    model = Net()
    data = packaged({("a.b", "state"): model.state_dict(), ("model", "model.pkl"): model})
    got = tk.loads(data)
    assert list(got) == ["a/b/state", "model/model.pkl"]
    assert got["a/b/state"]["steps"].data_ptr() == got["model/model.pkl"].steps.data_ptr()
    assert tk.load_into(Net(), io.BytesIO(data), key="model/model.pkl").missing == ()


@pytest.mark.parametrize("compress", [0, 1, 3, 9, "gzip", "bz2", "lzma", "xz"])
def test_a_joblib_file_is_named_however_it_is_compressed(compress):
    file = io.BytesIO()
    values = {"coefficients": np.random.default_rng(0).random(9000)}
    pytest.importorskip("joblib").dump(values, file, compress=compress)
    with pytest.raises(tk.FormatError, match=r"a joblib file.*joblib\.load"):
        tk.loads(file.getvalue())
