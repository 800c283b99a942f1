from collections import OrderedDict

import pytest
import torch
from torch import nn

import tensorkeep as tk

LAYERS = {"fc": nn.Linear(4, 4), "relu": nn.ReLU(), "norm": nn.LayerNorm(4)}


def net(order):
    return nn.Sequential(OrderedDict((name, LAYERS[name]) for name in order.split()))


@pytest.fixture
def diff(tmp_path):
    def run(a, b, save=torch.save, **options):
        save(a, tmp_path / "a.pt")
        save(b, tmp_path / "b.pt")
        return tk.diff(tmp_path / "a.pt", tmp_path / "b.pt", **options)

    return run


def test_layers_in_another_order_are_a_difference(diff):
    report = diff({"net": net("fc relu norm")}, {"net": net("fc norm relu")})
    assert report.to_dict()["differences"] == [
        {"kind": "order", "path": "net", "a": "..., relu, norm", "b": "..., norm, relu"}
    ]
    assert "..., relu, norm -> ..., norm, relu" in str(report)


def test_a_missing_layer_is_not_another_order_too(diff):
    report = diff(net("fc relu norm"), net("fc norm"))
    assert [each.kind for each in report.differences] == ["removed"]


def test_state_dicts_are_the_same_with_a_note(diff):
    report = diff(net("fc relu norm").state_dict(), net("fc norm relu").state_dict())
    assert report.same
    assert "another order" in report.notes[0]
    assert diff(net("fc norm").state_dict(), net("fc norm").state_dict()).notes == []
