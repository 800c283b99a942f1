"""The objects of a checkpoint, and getting the state of each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from tensorkeep.training.optimizer.internals import live_parameters
from tensorkeep.training.optimizer.matching import Models
from tensorkeep.training.optimizer.restore import optimizer_state
from tensorkeep.training.stores.data_loader import is_stateful_loader, loader_state
from tensorkeep.training.stores.numpy_scalars import numpy_scalars


@dataclass
class LiveState:
    """What one call of `save` was given."""

    objects: dict[str, Any]  # those that have state
    states: dict[str, Any]  # of the objects, and the plain values
    weights: list[str]  # the names in which a NaN means that the run has diverged
    notes: dict[str, Any]  # what a restore needs to know that the states do not say

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> LiveState:
        objects = {name: obj for name, obj in given.items() if has_state(obj)}
        states = {name: _state_of(obj, objects) for name, obj in objects.items()}
        states |= {name: value for name, value in given.items() if name not in objects}
        weights = [name for name in states if name in objects or _is_weights(states[name])]
        scalars = {name: found for name in states if (found := numpy_scalars(states[name]))}
        return cls(objects, states, weights, {"numpy_scalars": scalars})

    @property
    def given(self) -> dict[str, Any]:
        """The objects and the plain values."""
        return self.states | self.objects


def has_state(obj: object) -> bool:
    has_method = callable(getattr(obj, "state_dict", None)) and not isinstance(obj, type)
    return has_method or isinstance(obj, torch.Generator)


def models_of(optimizer: Optimizer, objects: Mapping[str, Any]) -> Models:
    """The modules that it trains. Only if there are several do their names go into the names."""
    unclaimed = set(map(id, live_parameters(optimizer)))
    models = {}
    for name in sorted(name for name, obj in objects.items() if isinstance(obj, Module)):
        if own := unclaimed.intersection(map(id, objects[name].parameters())):
            models[name] = objects[name]
            unclaimed -= own
    return models if len(models) > 1 else next(iter(models.values()), None)


def _state_of(obj: Any, objects: Mapping[str, Any]) -> Any:
    if isinstance(obj, Optimizer):
        return optimizer_state(obj, models_of(obj, objects))
    if is_stateful_loader(obj):
        return loader_state(obj)
    return obj.get_state() if isinstance(obj, torch.Generator) else obj.state_dict()


def _is_weights(value: object) -> bool:
    """Whether a plain value is a parameter, or may be a state dict."""
    return isinstance(value, Parameter | Mapping)
