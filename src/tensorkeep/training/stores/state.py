"""The state of the objects that are saved, in a form that stock loads with `weights_only=True`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import _weights_only_unpickler
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from tensorkeep.core.tree.copier import Copier
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, Node, Unsavable, nodes
from tensorkeep.core.tree.paths import walk
from tensorkeep.errors import TensorkeepWarning, UnsavableError, listing, printable
from tensorkeep.frameworks.capture import capture
from tensorkeep.frameworks.materialize import Materializer
from tensorkeep.pickling.numpy_arrays import SCALAR, calls
from tensorkeep.training.live.walk import PLAIN_CONTAINERS, Items, items_of, walk_state
from tensorkeep.training.optimizer.internals import live_parameters
from tensorkeep.training.optimizer.matching import Models
from tensorkeep.training.optimizer.restore import optimizer_state
from tensorkeep.training.stores.data_loader import is_stateful_loader, loader_state

Found = list[tuple[tuple[Any, ...], str]]  # the keys that lead to each scalar, and its dtype
_KINDS = "biufcSU"
_NOT_PLAIN = frozenset({Call, Global, Unsavable, frozenset})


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


def numpy_scalars(state: Any) -> Found:
    return [
        (keys, value.dtype.str)
        for keys, value in walk_state(state, _items_near_scalars)
        if isinstance(value, np.generic) and value.dtype.kind in _KINDS
    ]


def _items_near_scalars(value: Any) -> Items | None:
    """Those that may lead to a scalar, under keys that a file can hold."""
    if type(value) not in PLAIN_CONTAINERS:
        return None
    return [
        (key, inner)
        for key, inner in items_of(value) or ()
        if type(inner) in PLAIN_CONTAINERS or isinstance(inner, np.generic)
        if type(key) in ATOMS or isinstance(key, np.generic | tuple)
    ]


def with_numpy_scalars(states: dict[str, Node], noted: Mapping[str, Found]) -> dict[str, Node]:
    """Put them back into the saved trees, in place."""
    for name, found in noted.items():
        for keys, dtype in found:
            # The file may have been edited since, as by `shrink --drop`.
            with suppress(LookupError, TypeError, ValueError, OverflowError):
                _put_back(states, (name, *keys), np.dtype(dtype))
    return states


def _put_back(root: dict[str, Node], keys: tuple[Any, ...], dtype: np.dtype[Any]) -> None:
    holders: list[Any] = [root]
    for key in keys:
        holders.append(holders[-1][key])
    if type(value := holders.pop()) not in ATOMS or dtype.kind not in _KINDS:
        return
    node = capture(dtype.type(value))
    for holder, key in zip(reversed(holders), reversed(keys), strict=True):
        if type(holder) is not tuple:
            holder[key] = node
            return
        node = (*holder[:key], node, *holder[key + 1 :])


def plain_tree(obj: object) -> Node:
    """The tree of `obj`, with Python's numbers for numpy's wherever that makes it loadable."""
    tree = capture(obj)
    if not any(map(_refused_name, nodes(tree))):
        return tree
    tree = _PythonNumbers().copy(tree)
    refused: dict[str, str] = {}
    for visit in walk(tree):
        if type(visit.value) is Unsavable:
            cause = visit.value.cause
            raise UnsavableError(f"{visit.path!r} cannot be saved: {cause}") from cause
        if (name := _refused_name(visit.value)) and not _is_inside_refused(visit.parent):
            refused[visit.path] = name
    if refused:
        warnings.warn(
            f"torch.load(weights_only=True) will refuse this checkpoint because of "
            f"{listing(refused)} ({printable(', '.join(dict.fromkeys(refused.values())))}). Save "
            "tensors and Python's own numbers, strings, lists and dicts instead",
            TensorkeepWarning,
            stacklevel=4,
        )
    return tree


def _refused_name(node: Node) -> str | None:
    if type(node) not in _NOT_PLAIN:
        return None
    if type(node) not in (Call, Global):
        return type(node).__name__
    name = node.name if type(node) is Call else str(node)
    if name in _weights_only_unpickler._get_allowed_globals():
        return None
    # Libraries such as torchao allow their classes on import. Nothing does that for numpy.
    is_added = name in _weights_only_unpickler._get_user_allowed_globals()
    return None if is_added and not name.startswith("numpy.") else name


def _is_inside_refused(visit: Any) -> bool:
    while visit and not _refused_name(visit.value):
        visit = visit.parent
    return visit is not None


class _PythonNumbers(Copier):
    def leaf(self, node: Node) -> Any:
        if calls(node, SCALAR):
            scalar = Materializer().copy(node)
            if scalar.dtype.kind not in "mM":  # as a number, a time would lose its unit
                value = scalar.item()
                if type(value) in ATOMS or type(value) is complex:
                    return capture(value)
        elif type(node) is Call and _refused_name(node):
            return node  # stock refuses it either way, so the numbers in it keep their types
        return super().leaf(node)
