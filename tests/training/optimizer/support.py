"""Small optimizers and checks that these tests share."""

import copy

import pytest
import torch
from torch import nn, optim

import tensorkeep as tk
from tests.support import assert_same


def net(dtype=torch.float32, **sizes):
    torch.manual_seed(0)
    sizes = sizes or {"a": (3, 3), "b": (3, 3)}
    return nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()}).to(dtype)


def step(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


class Custom(optim.Optimizer):
    def __init__(self, parameters, make=None):
        super().__init__(parameters, {"lr": 0.1})
        for parameter in self.param_groups[0]["params"] if make else ():
            self.state[parameter] = make(parameter)


def assert_refused(optimizer, state, model=None, *, match, **options):
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(tk.MismatchError, match=match):
        tk.restore_optimizer(optimizer, state, model, **options)
    assert_same(optimizer.state_dict(), before)
