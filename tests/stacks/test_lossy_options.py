"""`--dtype` and `--drop-optimizer` on what bitsandbytes, torchao and schedulefree really save."""

import pytest
import torch
from torch import nn

import tensorkeep as tk

pytestmark = pytest.mark.stacks
bnb = pytest.importorskip("bitsandbytes")
quantization = pytest.importorskip("torchao.quantization")
low_bit = pytest.importorskip("torchao.optim")
schedulefree = pytest.importorskip("schedulefree")


@pytest.fixture
def shrunk(tmp_path):
    def run(obj, **options):
        torch.save(obj, tmp_path / "in.pt")
        report = tk.shrink(tmp_path / "in.pt", tmp_path / "out.pt", **options)
        return torch.load(tmp_path / "out.pt", weights_only=False), report

    torch.manual_seed(0)
    return run


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, torch.float32])
def test_an_nf4_layer_dequantizes_as_before(shrunk, nested, storage):
    options = {"quant_type": "nf4", "compress_statistics": nested, "quant_storage": storage}
    layer = bnb.nn.Linear4bit(128, 128, **options).to("cpu")
    got, report = shrunk(layer.state_dict(), dtype="bfloat16")
    assert [each.path for each in report.cast] == ["bias"]
    parts = {name[7:]: tensor for name, tensor in got.items() if name.startswith("weight.")}
    state = bnb.functional.QuantState.from_dict(parts, torch.device("cpu"))
    before = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert torch.equal(bnb.functional.dequantize_4bit(got["weight"], state), before)


def test_an_int8_layer_keeps_its_scales(shrunk):
    layer = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")
    got, report = shrunk(layer.state_dict(), dtype="bfloat16")
    assert [each.path for each in report.cast] == ["bias"]
    assert torch.equal(got["SCB"], layer.state_dict()["SCB"])


@pytest.mark.parametrize("whole", [False, True], ids=["state dict", "module"])
@pytest.mark.parametrize("config", ["Int8WeightOnly", "Float8WeightOnly", "IntxWeightOnly"])
def test_a_torchao_weight_dequantizes_as_before(shrunk, config, whole):
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.LayerNorm(64))
    quantization.quantize_(model, getattr(quantization, f"{config}Config")())
    vars(model[0]).pop("extra_repr", None)  # which torchao adds, and pickle cannot save
    got, report = shrunk(model if whole else model.state_dict(), dtype="bfloat16")
    assert [each.path for each in report.cast] == ["1.weight", "1.bias"]
    weight = got[0].weight if whole else got["0.weight"]
    assert torch.equal(weight.dequantize(), model[0].weight.dequantize())


def test_torchao_nf4_and_mx_tensors_are_left_whole(shrunk):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    weight = torch.randn(128, 128)
    state = {"a": quantization.to_nf4(weight), "b": MXTensor.to_mx(weight, torch.float8_e4m3fn)}
    got, report = shrunk({**state, "c": weight}, dtype="float16")
    assert [each.path for each in report.cast] == ["c"]
    assert torch.equal(got["a"].get_original_weight(), state["a"].get_original_weight())


def trained(make):
    model = nn.Linear(64, 64)
    optimizer = make(model.parameters())
    getattr(optimizer, "train", lambda: None)()
    for _ in range(3):
        model(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
    return {"model": model.state_dict(), "opt": optimizer.state_dict()}


@pytest.mark.parametrize("make", [bnb.optim.Adam8bit, bnb.optim.Lion8bit, low_bit.AdamW8bit])
def test_the_state_of_an_8_bit_optimizer_goes(shrunk, make):
    with torch.compiler.set_stance("force_eager"):
        obj = trained(make)
    assert list(shrunk(obj, drop_optimizer=True)[0]) == ["model"]


def test_a_schedule_free_optimizer_can_still_give_its_evaluation_weights(shrunk):
    def evaluated(obj):
        model = nn.Linear(64, 64)
        optimizer = schedulefree.AdamWScheduleFree(model.parameters())
        model.load_state_dict(obj["model"])
        optimizer.load_state_dict(obj["opt"])
        optimizer.eval()
        return model.weight

    obj = trained(schedulefree.AdamWScheduleFree)
    got, report = shrunk(obj, drop_optimizer=True)
    assert [each.drop for each in report.kept] == [["opt.state.*.z"]]
    assert not torch.equal(evaluated(obj), obj["model"]["weight"])
    assert torch.equal(evaluated(got), evaluated(obj))
