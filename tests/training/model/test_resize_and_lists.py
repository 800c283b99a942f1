"""`load_into` with tensors of another shape, and with parameters that have no names."""

import copy

import pytest
import torch
from torch import nn

import tensorkeep as tk


def language_model(tokens):
    model = nn.ModuleDict({"wte": nn.Embedding(tokens, 4), "head": nn.Linear(4, tokens)})
    model.head.weight = model.wte.weight
    return model


@pytest.mark.parametrize("tokens", [12, 7])
@pytest.mark.parametrize("form", ["live", "x.pt", "x.safetensors"])
def test_resize_fills_the_part_that_both_have(tokens, form, tmp_path):
    saved = f = language_model(10).bfloat16().state_dict()
    if form != "live":
        tk.save(saved, f := tmp_path / form, drop=["head.weight"] * (form != "x.pt"))
    model = language_model(tokens)
    before = copy.deepcopy(model.state_dict())
    report = tk.load_into(model, f, resize=["wte.weight", "bias"])
    assert model.head.weight is model.wte.weight
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor[:10], saved[name][:tokens].float())
        assert torch.equal(tensor[10:], before[name][10:])
    assert {*report.resized, *report.tied} == saved.keys()
    assert not report.missing


def test_a_shape_that_was_not_named_changes_nothing():
    model = language_model(12)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(tk.MismatchError, match=r"head\.bias.*resize=.*ignore="):
        tk.load_into(model, language_model(10).state_dict(), resize="wte")
    torch.testing.assert_close(model.state_dict(), before)
    with pytest.raises(tk.MismatchError, match="number of dimensions"):
        tk.load_into(model.wte, {"weight": torch.ones(4)}, resize="*")
    with pytest.raises(tk.MismatchError, match="has its values"):
        tk.load_into(model.to("meta"), language_model(10).state_dict(), resize="*")


@pytest.mark.parametrize("key", ["ema.shadow_params", "ema"])
@pytest.mark.parametrize("frozen", [0, 2])
def test_a_list_goes_by_the_order_of_parameters(key, frozen, tmp_path):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(6)), nn.BatchNorm1d(2))
    model[0].requires_grad_(False)
    averages = [torch.rand_like(each) for each in model.parameters()][frozen:]
    ema = {"decay": 0.9, "shadow_params": averages}
    torch.save({"model": model.state_dict(), "ema": ema}, tmp_path / "last.pt")
    report = tk.load_into(model, tmp_path / "last.pt", key=key)
    torch.testing.assert_close([*model.parameters()][frozen:], averages, rtol=0, atol=0)
    assert "6.running_mean" in report.missing


def test_a_list_of_another_model_is_refused():
    model = nn.Linear(2, 3)
    with pytest.raises(tk.MismatchError, match=r"list of 1 tensors.*2 parameters"):
        tk.load_into(model, {"ema": [torch.ones(3, 2)]}, key="ema")
    with pytest.raises(tk.MismatchError, match="size mismatch"):
        tk.load_into(model, {"ema": [torch.ones(3), torch.ones(3, 2)]}, key="ema")
