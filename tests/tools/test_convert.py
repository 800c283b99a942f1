import io
import json
import os
from functools import partial

import dill
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import tensorkeep as tk
from tensorkeep.values import sparse
from tests.classes import Net, Tagged
from tests.formats.fixtures import FIXTURES, scripted, weights
from tests.support import assert_same, bits, corpus, digest, stock_dumps, storage_id

BOTH = pytest.mark.parametrize("suffix", [".pt", ".safetensors"])


def load(path):
    return safetensors.torch.load_file(path) if path.suffix == ".safetensors" else torch.load(path)


@pytest.fixture
def convert(tmp_path):
    def run(obj, suffix=".safetensors", **options):
        (tmp_path / "in").write_bytes(obj if isinstance(obj, bytes) else stock_dumps(obj))
        report = tk.convert(tmp_path / "in", tmp_path / f"out{suffix}", **options)
        return load(tmp_path / f"out{suffix}"), report

    return run


@BOTH
@pytest.mark.parametrize("kind", FIXTURES)
def test_every_format_converts(kind, suffix, tmp_path):
    (tmp_path / "in").mkdir()
    report = tk.convert(FIXTURES[kind](tmp_path / "in"), out := tmp_path / f"out{suffix}")
    assert_same(sorted(load(out).items()), sorted(weights().items()))
    assert (report.tensors, report.after_bytes) == (3, out.stat().st_size)


@pytest.mark.parametrize("entry", corpus(lambda entry: entry["tensors"]))
def test_a_real_file_loses_no_tensor_without_saying_so(entry, tmp_path):
    out, refused = tmp_path / "out.safetensors", ()
    try:
        report = tk.convert(entry["file"], out)
    except tk.UsageError as error:
        report = tk.convert(entry["file"], out, drop=(refused := error.paths))
    with tk.open(out) as new, tk.open(entry["file"]) as old:
        left_out = [each.path for each in report.left_out if each.is_tensor]
        listed = [old.tensors[path] for path in (*refused, *left_out)]
        tensors = [t for t in (*new.tensors.values(), *listed) if t.layout == "strided"]
        found = {digest(t.dtype, t.numpy()) for t in tensors if t.device != "meta"}
    assert found >= set(entry["tensors"])


@BOTH
def test_a_whole_module_becomes_a_state_dict_for_its_class(convert, suffix):
    net = Net()
    state, report = convert(net, suffix)
    fresh = Net()
    fresh.load_state_dict(state, strict=True)
    assert_same(fresh.state_dict(), net.state_dict())
    assert [each.path for each in report.left_out] == ["mask"]
    assert not any(tensor.requires_grad for tensor in state.values())


def test_what_is_left_out_of_a_module_cannot_overflow(convert):
    net = Net()
    net.mask.fill_(-1e9)
    assert convert(net, dtype="float16")[0]["head.weight"].dtype == torch.float16


def test_a_file_without_tensors_says_so(convert):
    got, report = convert({"epoch": 1})
    assert (got, report.notes) == ({}, ["It holds no tensors"])


def test_a_pt_file_keeps_ties_and_the_rest_of_the_tree(convert):
    got, _ = convert({"model": Net(), "epoch": 3}, ".pt")
    assert got["epoch"] == 3
    assert storage_id(got["model"]["head.weight"]) == storage_id(got["model"]["embed.weight"])


def test_a_frozen_script_module_keeps_its_constants(convert):
    linear = torch.nn.Linear(3, 2).eval()
    got, _ = convert(scripted(lambda: torch.jit.freeze(torch.jit.script(linear))), ".pt")
    assert {bits(tensor) for tensor in got.values()} >= {bits(linear.weight), bits(linear.bias)}


@BOTH
def test_key_and_prefix(convert, suffix):
    net = Net()
    wrapped = torch.nn.ModuleDict({"module": net}).state_dict()
    got, _ = convert({"state": wrapped, "epoch": 1}, suffix, key="state", strip_prefix="module.")
    assert_same(sorted(got.items()), sorted(net.state_dict().items()))
    if suffix == ".pt":
        assert got._metadata == net.state_dict()._metadata


def test_a_key_also_selects_among_flat_names(convert):
    assert set(convert(weights(), key="linear")[0]) == {"weight", "bias"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "stat"}, "nothing at the key"),
        ({"strip_prefix": "x."}, "no name begins"),
        ({"strip_prefix": "m"}, "two entries would be named 'w'"),
        ({"key": "epoch"}, "no tensors"),
        ({"max_shard_size": "big"}, "not a size"),
        ({"to": "pt"}, "would not expect"),
        ({"suffix": ".onnx"}, "which format"),
    ],
)
def test_wrong_requests_are_refused(convert, tmp_path, options, message):
    with pytest.raises(tk.UsageError, match=message):
        convert({"m.w": torch.ones(2), "w": torch.ones(2), "epoch": 1}, **options)
    assert os.listdir(tmp_path) == ["in"]


def test_safetensors_gets_every_name_and_the_rest_is_listed(convert, tmp_path):
    base = torch.randn(4, 4)
    carried = {
        "a": base,
        "tied": base,
        "column": base[:, 1],
        "sub": base.clone().as_subclass(Tagged),
    }
    others = {
        "config": {"lr": 0.1, "name": "x"},
        "meta": torch.empty(2, device="meta"),
        "quantized": torch.quantize_per_tensor(base, 0.1, 0, torch.qint8),
    }
    source = {**carried, "array": np.ones(3), **others}
    with pytest.raises(tk.UsageError, match=r"cannot hold 'meta', 'quantized'.*--drop"):
        convert(source)
    assert os.listdir(tmp_path) == ["in"]
    got, report = convert(source, drop=["meta", "quantized"])
    assert {key: bits(value) for key, value in got.items()} == {
        "array": np.ones(3).tobytes(),
        **{key: bits(value) for key, value in carried.items()},
    }
    assert [each.path for each in report.left_out] == ["config"]
    assert "'tied'" in report.notes[-1]
    with safetensors.safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_tensors_become_dense(convert, layout, monkeypatch):
    monkeypatch.setattr(sparse, "_DENSE_WINDOW", 64)
    matrix = torch.randn(9, 7).relu()
    got, report = convert({"s": matrix.to_sparse(layout=layout)}, dtype="bfloat16")
    assert bits(got["s"]) == bits(matrix.bfloat16())
    assert "dense" in report.notes[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1).expand(10**15),
        lambda: torch.sparse_coo_tensor([[0], [0]], [1.0], (10**7, 10**7)),
        lambda: [torch.ones(1).expand(10**7)] * 1000,
    ],
)
@pytest.mark.parametrize("options", [{}, {"dtype": "half"}, {"max_shard_size": "50MB"}])
def test_a_tiny_file_cannot_fill_the_disk(convert, tmp_path, make, options):
    with pytest.raises(tk.LimitError, match="expansion"):
        convert({"w": make()}, **options)
    assert os.listdir(tmp_path) == ["in"]


@BOTH
def test_damage_is_not_converted(convert, tmp_path, suffix):
    base = torch.full((9, 9), 1.5)
    data = stock_dumps({"w": base[:, 2]}).replace(bits(base[0]), bytes(36), 1)
    with pytest.raises(tk.CorruptError, match="'w' is damaged"):
        convert(data, suffix)
    assert os.listdir(tmp_path) == ["in"]


def test_an_existing_destination_needs_force(convert):
    convert(weights())
    with pytest.raises(tk.UsageError, match="--force"):
        convert({"w": torch.ones(1)})
    assert list(convert({"w": torch.ones(1)}, force=True)[0]) == ["w"]


def test_a_file_object_needs_to_be_told_its_format():
    out = io.BytesIO()
    tk.convert(io.BytesIO(stock_dumps(weights())), out, to="safetensors")
    assert_same(sorted(safetensors.torch.load(out.getvalue()).items()), sorted(weights().items()))


@pytest.mark.parametrize(("to", "name"), [(None, "model.safetensors"), ("pt", "pytorch_model.bin")])
def test_shards_are_laid_out_as_transformers_does(tmp_path, to, name):
    state = {f"w{n}": torch.randn(size) for n, size in enumerate([100, 100, 100, 400, 10])}
    torch.save(state, tmp_path / "in.pt")
    tk.convert(tmp_path / "in.pt", tmp_path / "out", to=to, max_shard_size="1KB")
    index = json.loads((tmp_path / "out" / f"{name}.index.json").read_text())
    files = [name.replace(".", f"-0000{n}-of-00004.") for n in (1, 1, 2, 3, 4)]
    assert index == {
        "metadata": {"total_size": 2840},
        "weight_map": dict(zip(state, files, strict=True)),
    }
    got = {key: load(tmp_path / "out" / file)[key] for key, file in index["weight_map"].items()}
    assert_same(got, state)


@pytest.mark.stacks
@pytest.mark.parametrize("most", [None, "20KB"])
@pytest.mark.parametrize("to", ["pt", "safetensors"])
def test_transformers_loads_the_result(tmp_path, most, to):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=99,
        n_positions=16,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    torch.save({"model": model, "step": 3}, tmp_path / "whole.pt")
    config.save_pretrained(tmp_path / "hub")
    tk.convert(tmp_path / "whole.pt", tmp_path / "hub", key="model", max_shard_size=most, to=to)
    loaded, info = transformers.GPT2LMHeadModel.from_pretrained(
        tmp_path / "hub", output_loading_info=True
    )
    assert not any(info.values())
    tokens = torch.arange(8)[None]
    assert torch.equal(loaded.eval()(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("wrap", [torch.fx.symbolic_trace, partial(torch.compile, backend="eager")])
@pytest.mark.parametrize("is_nested", [False, True])
def test_traced_and_compiled_modules_become_their_state_dicts(convert, wrap, is_nested):
    model = wrap(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    model = torch.nn.Sequential(model) if is_nested else model
    state, report = convert(model, ".pt")
    assert_same(dict(state), dict(model.state_dict()))
    assert not report.left_out
    with tk.open(io.BytesIO(stock_dumps(model))) as checkpoint:
        assert list(checkpoint.tensors) == list(checkpoint.tree.state_dict()) == list(state)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_packed_weights_that_no_model_would_load_are_refused(convert):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))
    model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    with pytest.raises(tk.UsageError, match="packed '0"):
        convert(model, ".pt")
    assert list(convert(model, ".pt", drop="0.*")[0]) == ["1.weight", "1.bias"]
    assert not tk.explain(model).findings


def test_a_schedule_is_not_cast(convert):
    rates = {"base_lrs": [torch.tensor([1e-3])], "last_epoch": 0}
    state, _ = convert({"w": torch.ones(2), "scheduler": rates}, ".pt", dtype="bfloat16")
    assert_same(state, {"w": torch.ones(2).bfloat16(), "scheduler": rates})


def test_a_prefix_does_not_end_within_a_word(convert):
    with pytest.raises(tk.UsageError, match="no name begins"):
        convert({"module.w": torch.ones(1)}, strip_prefix="modul")
    assert list(convert({"module_w": torch.ones(1)}, strip_prefix="module_")[0]) == ["w"]


def test_new_weights_are_not_hidden_behind_those_that_loaders_prefer(tmp_path):
    torch.save(weights(), source := tmp_path / "in.pt")
    tk.convert(source, folder := f"{tmp_path}/model/")
    with pytest.raises(tk.UsageError, match=r"holds 'model\.safetensors'"):
        tk.convert(source, folder, to="pt")
    assert "also holds 'model.safetensors'" in str(tk.convert(folder, folder, to="pt"))


@BOTH
def test_a_recovered_file_stays_marked(suffix, tmp_path):
    safetensors.torch.save_file(weights(), tmp_path / "in.safetensors")
    tk.recover(tmp_path / "in.safetensors", tmp_path / "recovered.pt")
    tk.convert(tmp_path / "recovered.pt", out := tmp_path / f"out{suffix}")
    assert "written by `tensorkeep recover`" in str(tk.verify(out))


def test_attributes_of_tensors_are_listed_for_safetensors(convert):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.is_initialized = True
    state, report = convert({"w": weight})
    assert (list(state), [each.path for each in report.left_out]) == (["w"], ["w.is_initialized"])


def test_a_module_that_dill_saved(convert):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.ones(2), persistent=False)
    data = stock_dumps({"m": model, "a": np.arange(3), "s": slice(2)}, pickle_module=dill)
    state, report = convert(data)
    assert sorted(state) == ["a", "m.bias", "m.weight"]
    assert [each.path for each in report.left_out] == ["m.mask", "s"]


def test_many_plain_values_of_one_branch_are_listed_in_one_row(tmp_path):
    torch.save(
        {"w": torch.ones(2), "epoch": 1, "model": {"b": torch.ones(1), **dict.fromkeys("wxyz", 0)}},
        tmp_path / "a.pt",
    )
    report = tk.convert(tmp_path / "a.pt", tmp_path / "a.safetensors")
    assert len(report.left_out) == 5
    assert str(report).splitlines()[-3:-1] == [
        "  epoch    it is not a tensor: 1",
        "  model.*  4 values that are not tensors",
    ]
