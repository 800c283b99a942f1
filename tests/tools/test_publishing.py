"""What `convert` does for a model that others will load."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk

CONFIG = {
    "torch_dtype": "float32",
    "text_config": {"dtype": "float32"},
    "quantization_config": {"dtype": "int4"},
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    torch.save({"w": torch.ones(9), "norm": torch.ones(1)}, folder / "pytorch_model.bin")
    torch.save({"state": {}}, folder / "optimizer.pt")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "merges.txt", "spiece.model", "trainer_state.json"):
        (folder / name).write_text(name)
    return folder


def test_config_and_tokenizer_come_along_as_they_are(folder, tmp_path):
    report = tk.convert(folder, f"{tmp_path}/out/")
    assert report.copied == ["config.json", "merges.txt", "spiece.model", "tokenizer.json"]
    assert {p.name for p in (tmp_path / "out").iterdir()} == {*report.copied, "model.safetensors"}
    for name in report.copied:
        assert (tmp_path / "out" / name).read_bytes() == (folder / name).read_bytes()


def test_the_config_has_the_dtype_of_most_weights(folder, tmp_path):
    tk.convert(folder, f"{tmp_path}/out/", dtype=["bfloat16", "norm=float32"])
    assert json.loads((tmp_path / "out/config.json").read_text()) == {
        "torch_dtype": "bfloat16",
        "text_config": {"dtype": "bfloat16"},
        "quantization_config": {"dtype": "int4"},
    }


def test_another_config_is_replaced_only_by_force(folder, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text("mine")
    with pytest.raises(tk.UsageError, match=r"another 'config\.json'"):
        tk.convert(folder, out)
    assert [path.read_text() for path in out.iterdir()] == ["mine"]
    tk.convert(folder, out, force=True)
    assert json.loads((out / "config.json").read_text()) == CONFIG
    assert tk.convert(folder, folder).copied == []


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_leftover_prefix_is_noted_with_the_flag_that_strips_it(prefix, tmp_path):
    state = {prefix + name: value for name, value in nn.Linear(1, 1).state_dict().items()}
    torch.save(state, source := tmp_path / "in.pt")
    (note,) = tk.convert(source, tmp_path / "a.safetensors").notes
    assert note.endswith(f"--strip-prefix {prefix}")
    assert not tk.convert(source, tmp_path / "b.safetensors", strip_prefix=prefix).notes


def test_drop_and_rename_see_the_names_below_the_key(tmp_path):
    torch.save({"ema": nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))}, tmp_path / "in.pt")
    out = tmp_path / "out.safetensors"
    tk.convert(tmp_path / "in.pt", out, key="ema", drop="1", rename={"0": "body.first"})
    assert sorted(safetensors.torch.load_file(out)) == ["body.first.bias", "body.first.weight"]
