"""Four times the names cost about four times the calls."""

import cProfile
import pstats

import pytest
import torch
from torch import nn, optim

import tensorkeep as tk


def layers(count, size=1):
    return nn.Sequential(*(nn.Linear(1, size, bias=False) for _ in range(count)))


def ignoring(count):
    model, state = layers(count), layers(count, 2).state_dict() | {"0.weight": torch.ones(1, 1)}
    return lambda: tk.load_into(model, state, ignore=list(state))


def renaming(count):
    model = layers(count)
    state = {f"old{name}": value for name, value in model.state_dict().items()}
    return lambda: tk.load_into(model, state, rename={name: name[3:] for name in state})


def many_mappings(count):
    model = layers(count)
    state = {str(number): layer.state_dict() for number, layer in enumerate(model)}
    return lambda: tk.load_into(model, {"model": model.state_dict(), "statistics": state})


def a_group_each(count):
    model = layers(count)
    state = tk.optimizer_state(optim.Adam(model.parameters()), model)
    optimizer = optim.Adam([{"params": each} for each in model.parameters()])
    return lambda: tk.restore_optimizer(optimizer, state, model)


def own_calls(work):
    """Stock's `load_state_dict` is itself quadratic in a module's children."""
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(
        counts[0]
        for *_, callers in pstats.Stats(profile).stats.values()
        for (file, _, _), counts in callers.items()
        if file.startswith(tk.__path__[0])
    )


@pytest.mark.parametrize("make", [ignoring, renaming, many_mappings, a_group_each])
def test_the_cost_is_linear(make):
    make(2)()
    assert own_calls(make(200)) < 5 * own_calls(make(50))
