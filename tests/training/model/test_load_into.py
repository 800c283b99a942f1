import gzip
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
from tests.support import (
    CORPUS,
    needs_corpus,
    needs_cuda,
    run_python,
    stock_dumps,
    storage_id,
)
from tests.training.model.support import assert_equal, assert_refused


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.conv = nn.Conv2d(3, 4, 2)
        self.norm = nn.BatchNorm1d(4)
        self.rnn = nn.GRU(4, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.arange(4.0), persistent=False)

    def forward(self, tokens):
        return self.head(self.rnn(self.norm(self.embed(tokens)) * self.mask)[0])


@pytest.fixture
def source():
    model = Net()
    model(torch.arange(5))
    return model


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


WRITERS = {
    "zip": lambda model, path: torch.save(model.state_dict(), path),
    "module": torch.save,
    "legacy": lambda model, path: torch.save(model, path, _use_new_zipfile_serialization=False),
    "gzip": lambda model, path: path.write_bytes(gzip.compress(stock_dumps(model.state_dict()))),
    "safetensors": safetensors.torch.save_model,
    "torchscript": lambda model, path: torch.jit.script(model).save(path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format(kind, source, tmp_path):
    WRITERS[kind](source, tmp_path / "file")
    model = Net()
    address = model.conv.weight.data_ptr()
    tk.load_into(model, tmp_path / "file", ignore="mask")
    assert_equal(model, source)
    assert model.conv.weight.data_ptr() == address


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model."])
@pytest.mark.parametrize("wrapper", [None, "_orig_mod"])
def test_finds_the_state_and_aligns_prefixes(source, given, prefix, wrapper):
    model = Net()
    saved = {"epoch": 3, "state_dict": prefixed(prefix, source), "extra": {"x": torch.ones(1)}}
    report = tk.load_into(nn.ModuleDict({wrapper: model}) if wrapper else model, given(saved))
    assert repr(report) == "loaded 13 keys from 'state_dict'"
    assert_equal(model, source)


def test_the_tree_of_an_open_checkpoint(source, tmp_path):
    tk.save({"model": source.state_dict()}, tmp_path / "file")
    model = Net()
    with tk.open(tmp_path / "file") as checkpoint:
        tk.load_into(model, checkpoint.tree)
    assert_equal(model, source)


def test_inner_wrappers_and_a_real_layer_called_module(given):
    def build():
        model = nn.Linear(2, 2)
        model.module = nn.Linear(2, 2)
        return model

    source, model = build(), build()
    tk.load_into(model, given(prefixed("module.", source)))
    assert_equal(model, source)
    compiled = nn.Sequential(nn.ModuleDict({"_orig_mod": nn.Linear(2, 2)}))
    tk.load_into(compiled, given(nn.Sequential(source.module).state_dict()))
    assert_equal(compiled[0]._orig_mod, source.module)


def test_key_decides(source, given):
    model = Net()
    f = given({"model": Net().state_dict(), "ema": {"shadow": source.state_dict()}})
    assert_refused(model, f, "'model', 'ema.shadow' all fit.*key=")
    assert_refused(model, f, "nothing at the key 'nope'.*'model'", tk.UsageError, key="nope")
    tk.load_into(model.conv, f, key="ema.shadow.conv")
    assert_equal(model.conv, source.conv)
    tk.load_into(model, f, key="ema.shadow")
    assert_equal(model, source)


def test_mismatches_are_found_before_the_first_write(source, given):
    model, state = Net(), source.state_dict()
    assert_refused(
        model, given(state | {"rnn.bias_hh_l0": torch.ones(2)}), r"rnn.bias_hh_l0.*\[2\]"
    )
    assert_refused(model, given(state | {"conv.bias": "text"}), "conv.bias")
    assert_refused(model, given(state | {"conv.bias": torch.ones(4) * 1j}), "complex")
    assert_refused(model, given(state | {"conv.bias": torch.ones(4, device="meta")}), "meta")
    assert_refused(model, given(state | {"head.weight": torch.ones(7, 4)}), "embed.*head.*differ")
    for nothing in (prefixed("other.", source), {}):
        assert_refused(model, given(nothing), "no key matches", strict=False)
    state["stray"] = state.pop("conv.bias")
    assert_refused(model, given(state), "lacks 'conv.bias', and the model has no 'stray'")
    report = tk.load_into(model, given(state), strict=False)
    assert (report.missing, report.unexpected) == (("conv.bias",), ("stray",))
    assert_equal(model.rnn, source.rnn)


def test_ignore_never_hides_a_key_that_fits(source, given):
    model, state = Net(), source.state_dict()
    state |= {"rnn.attn.bias": torch.ones(1), "conv.weight": torch.ones(9)}
    report = tk.load_into(model, given(state), ignore=["attn.bias", "conv.*"])
    assert report.ignored == ("conv.weight", "rnn.attn.bias")
    assert torch.equal(model.conv.bias, source.conv.bias)


VIEWS = {
    "whole": lambda: torch.randn(6, 5, 4, 3),
    "channels last": lambda: torch.randn(6, 4, 3, 5).permute(0, 3, 1, 2),
    "sliced": lambda: torch.randn(8, 10, 4, 5)[1:7, ::2, :, 2:],
    "double": lambda: torch.randn(3, 4, 5, 6, dtype=torch.float64).permute(3, 2, 1, 0),
    "bfloat16": lambda: torch.randn(6, 5, 4, 3).bfloat16(),
}
SOURCES = {
    **VIEWS,
    "expanded": lambda: torch.randn(5, 1, 3).expand(6, 5, 4, 3),
    "negated": lambda: torch.randn(6, 5, 4, 3, dtype=torch.complex64).conj().imag,
}


@pytest.mark.parametrize("live", VIEWS)
@pytest.mark.parametrize("saved", SOURCES)
def test_layouts_and_casts_match_copy(saved, live, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkeep.distributed.in_place._PIECE", 77)
    value, model = SOURCES[saved](), nn.Module()
    model.register_buffer("x", VIEWS[live]())
    model.register_buffer("empty", torch.ones(0, 2))
    strides = model.x.stride()
    torch.save({"x": value, "empty": torch.ones(0, 2, dtype=value.dtype)}, tmp_path / "file")
    report = tk.load_into(model, tmp_path / "file")
    assert torch.equal(model.x, value.to(model.x.dtype))
    assert model.x.stride() == strides
    assert ("x" in [cast.name for cast in report.casts]) == (value.dtype != model.x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rows", [4, 8])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_damage_is_found_on_every_path(dtype, rows, device, tmp_path):
    values = torch.randn(rows, 4)
    data = bytearray(stock_dumps({"weight": values[:4]}))
    data[data.index(values.numpy().tobytes())] ^= 1
    (tmp_path / "file").write_bytes(data)
    model = nn.Linear(4, 4, bias=False, dtype=dtype, device=device)
    with pytest.raises(tk.CorruptError, match="file: tensor 'weight' is damaged"):
        tk.load_into(model, tmp_path / "file")
    assert model.weight.device.type == device


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_meta_model_keeps_its_ties_and_its_optimizer(source, given, device):
    with tk.meta_parameters():
        model = Net()
    assert (model.conv.weight.is_meta, model.mask.is_meta) == (True, False)
    assert not nn.Linear(1, 1).weight.is_meta
    optimizer = torch.optim.SGD(model.parameters())
    state = source.state_dict()
    del state["embed.weight"]
    assert tk.load_into(model, given(state), device=device).tied == ("embed.weight",)
    assert model.head.weight is model.embed.weight is optimizer.param_groups[0]["params"][0]
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    tokens = torch.arange(5, device=device)
    assert torch.equal(model(tokens), source.to(device)(tokens))
    assert storage_id(model.conv.bias) != storage_id(source.conv.bias)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_transposed_tie(given, device):
    model = nn.Sequential(nn.Linear(2, 3, False, device), nn.Linear(3, 2, False, device))
    model[1].weight = nn.Parameter(model[0].weight.t())
    weight = torch.randn(3, 2)
    assert_refused(model, given({"0.weight": weight, "1.weight": weight.view(2, 3)}), "different")
    for more in ({}, {"1.weight": weight.t().contiguous()}):
        tk.load_into(model, given({"0.weight": weight, **more}))
        assert torch.equal(model[1].weight, weight.t())
        assert storage_id(model[0].weight) == storage_id(model[1].weight)


def test_meta_parameters_leaves_a_borrowed_parameter_alone(source):
    with tk.meta_parameters():
        model = nn.ParameterList([source.conv.weight] * 2)
    assert model[0] is model[1]
    assert (model[0].is_meta, source.conv.weight.is_meta) == (True, False)


def test_nothing_is_left_on_meta(source, given):
    with torch.device("meta"):
        model = Net()
    assert_refused(model, given(source.state_dict()), "'mask'.*meta_parameters")
    assert_refused(model.conv, given({"bias": torch.ones(4)}), "'weight'.*meta", strict=False)


def test_lazy_sparse_and_old_batch_norm(given):
    def build(linear):
        model = nn.Sequential(linear, nn.BatchNorm1d(2))
        model.register_buffer("graph", torch.randn(2, 2).to_sparse())
        return model

    source, model = build(nn.Linear(3, 2)), build(nn.LazyLinear(2))
    state = {name: value for name, value in source.state_dict().items() if "tracked" not in name}
    tk.load_into(model, given(state))
    assert_equal(model, source)


def test_autograd_notices_the_write(given):
    model = nn.Linear(2, 2)
    loss = model.weight.square().sum()
    tk.load_into(model, given(nn.Linear(2, 2).state_dict()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_extra_memory_is_bounded(dtype, tmp_path):
    tk.save({f"{at}.weight": torch.ones(8192, 8192) for at in range(2)}, tmp_path / "file")
    code = """
        import re, sys, torch, tensorkeep as tk
        def peak():
            return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
        dtype = getattr(torch, sys.argv[2])
        layers = [torch.nn.Linear(8192, 8192, False, dtype=dtype) for _ in range(2)]
        before = peak()
        tk.load_into(torch.nn.Sequential(*layers), sys.argv[1])
        print(peak() - before, min(layer.weight.min().item() for layer in layers))
    """
    extra, least = map(float, run_python(code, tmp_path / "file", dtype).split())
    print(f"{extra:.1f} MiB")
    assert least == 1
    assert extra < 64


@pytest.mark.stacks
def test_distilgpt2_from_its_folder():
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForCausalLM

    files = ["config.json", "generation_config.json", "model.safetensors"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    with tk.meta_parameters():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
    assert model.lm_head.weight.is_meta
    report = tk.load_into(model, folder, ignore="attn.bias")
    assert (report.tied, len(report.ignored)) == (("lm_head.weight",), 6)
    assert model.lm_head.weight is model.transformer.wte.weight
    tokens = torch.arange(100, 116)[None]
    expected = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    assert torch.equal(model(tokens).logits, expected)


def test_the_keys_of_a_removed_layer_do_not_count_as_loaded(source, given):
    model = Net()
    model.conv = None
    report = tk.load_into(model, given(source.state_dict()))
    assert report.ignored == ("conv.weight", "conv.bias")
    assert not set(report.ignored) & set(report.loaded)
    assert_refused(model, given(prefixed("conv.", source.conv)), "no key matches", strict=False)


@needs_corpus
def test_a_tar_file_from_2017():
    file = CORPUS / "tar" / "ddpg-actor-2017.t7"
    with tk.open(file) as checkpoint:
        saved = {name: tensor.torch() for name, tensor in checkpoint.tensors.items()}
    layers = {k.removesuffix(".weight"): v.shape[::-1] for k, v in saved.items() if v.ndim == 2}
    with tk.meta_parameters():
        model = nn.ModuleDict({name: nn.Linear(*size) for name, size in layers.items()})
    assert len(tk.load_into(model, file).loaded) == 8
    assert all(torch.equal(value, saved[name]) for name, value in model.state_dict().items())
