"""`--dtype` leaves quantized layers as their kernels need them. The real ones are in stacks/."""

import pytest
import torch

import tensorkeep as tk


def codes(dtype):
    return torch.ones(8, 8).to(dtype)


def floats(*names):
    return {name: torch.rand(8) for name in names}


FLOAT8 = codes(torch.float8_e4m3fn)
NF4_PARTS = {
    **floats("weight.absmax", "weight.quant_map", "weight.nested_absmax"),
    "weight.quant_state.bitsandbytes__nf4": codes(torch.uint8)[0],
}
LAYERS = {
    "nf4": {"weight": codes(torch.uint8), **NF4_PARTS},
    "nf4 packed into floats": {"weight": codes(torch.float32), **NF4_PARTS},
    "int8": {"weight": codes(torch.int8), **floats("SCB")},
    "gptq and awq": {"qweight": codes(torch.int32), "scales": torch.rand(1, 8).half()},
    "compressed-tensors": {"weight_packed": codes(torch.int32), **floats("weight_scale")},
    "float8": {"weight": FLOAT8, **floats("weight_scale_inv", "input_scale")},
    "float8 without scales": {"weight": FLOAT8},
    "float8 experts": {"gate_up_proj": FLOAT8, **floats("gate_up_proj_scale")},
    "comfyui": {"weight": FLOAT8, **floats("scale_weight", "scale_input")},
    "mx": {"up_blocks": codes(torch.uint8), **floats("up_scales")},
    "modelopt": {"weight": codes(torch.uint8), **floats("input_quantizer._pre_quant_scale")},
    "hqq": {"W_q": codes(torch.uint8), **floats("scale", "zero")},
    "aqlm": {"codes": codes(torch.int16), **floats("codebooks", "scales")},
    "quanto": {"weight._data": codes(torch.int8), **floats("weight._scale", "weight._shift")},
    "an unknown library": {"weight": codes(torch.int8), **floats("delta", "table")},
    "a shard without the weight": floats("weight_scale", "k_scale", "weight.absmax"),
}


@pytest.fixture
def cast(tmp_path):
    def run(state, dtype="bfloat16"):
        torch.save(state, tmp_path / "in.pt")
        report = tk.shrink(tmp_path / "in.pt", tmp_path / "out.pt", dtype=dtype, force=True)
        after = torch.load(tmp_path / "out.pt")
        return {name for name in state if after[name].dtype != state[name].dtype}, report

    return run


def model_with(layer):
    parts = {f"model.fc.{name}": tensor for name, tensor in LAYERS[layer].items()}
    return {**parts, **floats(*ORDINARY)}


ORDINARY = {"model.fc.bias", "model.fc.lora_A.weight", "model.norm.weight", "model.norm.scale"}


@pytest.mark.parametrize("layer", LAYERS)
def test_only_the_ordinary_weights_are_cast(cast, layer):
    changed, report = cast(model_with(layer))
    assert changed == ORDINARY
    assert "quantized" in report.notes[0]


@pytest.mark.parametrize(
    ("pattern", "more"),
    [
        ("model", set()),
        ("*.input_scale", {"input_scale"}),
        ("model.fc", {"weight", "weight_scale_inv", "input_scale"}),
    ],
)
def test_a_pattern_has_to_name_the_layer_or_its_part(cast, pattern, more):
    changed, _ = cast(model_with("float8"), ["bfloat16", f"{pattern}=bfloat16"])
    assert changed == ORDINARY | {f"model.fc.{name}" for name in more}


def test_a_mask_or_an_index_makes_no_quantized_layer(cast):
    weights = floats("attn.sinks", "attn.proj.weight", "splats.scales", "vq.codebook")
    others = {"attn.bias": codes(torch.uint8), "splats.ids": codes(torch.int64)}
    assert cast({**weights, **others})[0] == set(weights)
