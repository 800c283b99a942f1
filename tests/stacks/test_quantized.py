"""Quantized models and low-bit optimizers of torchao and bitsandbytes, on the CPU."""

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.stacks.resuming import assert_resumes_as_stock, network, train

pytestmark = pytest.mark.stacks
INPUT = torch.linspace(-1, 1, 64).view(1, 64)
CONFIGS = [
    "Int8WeightOnlyConfig",
    "Int8DynamicActivationInt8WeightConfig",
    "IntxWeightOnlyConfig",
    "Float8WeightOnlyConfig",
]


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


def quantized(config):
    quantization = pytest.importorskip("torchao.quantization")
    model = network()
    quantization.quantize_(model, getattr(quantization, config)())
    return model


def assert_restores_as_stock(build, folder):
    source, stock, loaded, resumed = (build() for _ in range(4))
    torch.save(source.state_dict(), folder / "stock.pt")
    stock.load_state_dict(torch.load(folder / "stock.pt"))
    tk.load_into(loaded, folder / "stock.pt")
    with tk.Checkpointer(folder / "run") as checkpointer:
        checkpointer.save(1, model=source)
        checkpointer.restore(model=resumed)
    for model in (stock, loaded, resumed):
        assert torch.equal(model(INPUT), source(INPUT))


@pytest.mark.parametrize("config", CONFIGS)
def test_torchao_models(config, tmp_path):
    assert_restores_as_stock(lambda: quantized(config), tmp_path)


@pytest.mark.parametrize("config", CONFIGS)
def test_a_meta_model_becomes_quantized_as_with_assign(config, tmp_path):
    source = quantized(config)
    torch.save(source.state_dict(), tmp_path / "stock.pt")
    with torch.device("meta"):
        model = network()
    tk.load_into(model, tmp_path / "stock.pt")
    assert type(model[0].weight) is type(source[0].weight)
    assert torch.equal(model(INPUT), source(INPUT))


@pytest.mark.parametrize("saved", ["Float8WeightOnlyConfig", None])
def test_another_quantization_is_refused_before_any_write(saved, tmp_path):
    torch.save((quantized(saved) if saved else network()).state_dict(), tmp_path / "stock.pt")
    with pytest.raises(RuntimeError, match="While copying"):
        quantized(CONFIGS[0]).load_state_dict(torch.load(tmp_path / "stock.pt"))
    model = quantized(CONFIGS[0])
    before = model(INPUT)
    with pytest.raises(tk.MismatchError, match=r"'0\.weight' was saved as"):
        tk.load_into(model, tmp_path / "stock.pt")
    assert torch.equal(model(INPUT), before)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchao_optimizers(name, dtype, tmp_path):
    kind = getattr(pytest.importorskip("torchao.optim"), name)

    def build():
        model = network().to(dtype)
        return model, kind(model.parameters())

    # Their steps are compiled, which takes minutes and needs a C++ compiler.
    with torch.compiler.set_stance("force_eager"):
        assert_resumes_as_stock(build, tmp_path)


def test_low_bit_state_is_copied():
    kind = pytest.importorskip("torchao.optim").AdamW8bit
    source, model = network(), network()
    old, new = kind(source.parameters()), kind(model.parameters())
    with torch.compiler.set_stance("force_eager"):
        train(source, old, 0)
        train(model, new, 1)
    tk.restore_optimizer(new, old.state_dict())
    moment, saved = new.state[model[0].weight]["exp_avg"], old.state[source[0].weight]["exp_avg"]
    assert torch.equal(moment.dequantize(), saved.dequantize())
    assert moment.codes.data_ptr() != saved.codes.data_ptr()


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit", "Lion8bit"])
def test_bitsandbytes_optimizers(bnb, name, tmp_path):
    def build():
        model = network()
        return model, getattr(bnb.optim, name)(model.parameters())

    assert_resumes_as_stock(build, tmp_path)


def test_bitsandbytes_int8_layers(bnb, tmp_path):
    def build():
        return nn.Sequential(bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)).to("cpu")

    assert_restores_as_stock(build, tmp_path)


def test_bitsandbytes_4bit_layers(bnb, tmp_path):
    def build():
        return nn.Sequential(bnb.nn.Linear4bit(64, 64, quant_type="nf4")).to("cpu")

    source, stock, model = build(), build(), build()
    torch.save(source.state_dict(), tmp_path / "stock.pt")
    keys = stock.load_state_dict(torch.load(tmp_path / "stock.pt"), strict=False)
    report = tk.load_into(model, tmp_path / "stock.pt", strict=False)
    assert list(report.unexpected) == keys.unexpected_keys
    assert torch.equal(model[0].weight.data, stock[0].weight.data)
