"""Finds a model's state dict in a checkpoint, whether that is a file's tree or in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tensorkeep.core.tree import keys
from tensorkeep.core.tree.children import flatten_module
from tensorkeep.core.tree.nodes import Call, is_tensor
from tensorkeep.core.tree.opaque import Opaque
from tensorkeep.core.tree.paths import children, is_module, tensors_by_path
from tensorkeep.errors import MismatchError, listing
from tensorkeep.frameworks.stand_ins import StandIn
from tensorkeep.pickling.numpy_arrays import BY_TYPE_CODE

State = Mapping[str, Any]
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "weights")
_LAZY_CLASSES = [f"torch.nn.parameter.Uninitialized{kind}" for kind in ("Parameter", "Buffer")]
_DEEPEST = 3


def find_state(root: Any, score: Callable[[Collection[str]], int]) -> tuple[str, State]:
    """The key and entries of the mapping that has most of the model's names, by `score`."""
    found = dict(_candidates(root))
    scores = {key: score(state) for key, state in found.items()}
    top = max(scores.values(), default=0)
    if top:
        best = [key for key in found if scores[key] == top]
    elif score(flat := tensors_by_path(root)):  # nested as the modules are, or a Torch7 network
        return "", flat
    else:  # the model's hooks may yet rename them
        best = [key for key in found if key in _USUAL_KEYS] or list(found)
    if len(best) == 1:
        return best[0], found[best[0]]
    if top:
        raise MismatchError(f"{listing(best)} all fit the model", "Choose one with key=")
    if not best:
        return "", _entries(root)
    raise MismatchError(f"no key matches the model's in any of {listing(best)}")


def state_at(root: Any, key: str) -> State:
    """The entries under a dotted `key`, which may end inside the names of a flat state dict."""
    return _entries(keys.branch(root, key, _entries))


def metadata_of(state: State) -> dict[str, Any] | None:
    """The versions that `state_dict()` notes for each module."""
    found = getattr(state, "_metadata", None)
    return {k: v for k, v in found.items() if type(k) is str} if isinstance(found, dict) else None


def unwrapped(value: Any) -> Any:
    """The data of a lazy tensor, a subclass, or one saved from a device without storages."""
    if isinstance(value, StandIn):
        return value._saved_as_()
    data = value
    while type(data) is Call and (inside := children(data)) and inside[0].name is None:
        data = inside[0].value
    return data if is_tensor(data) else value  # a wrapper subclass has no data of its own


def is_live_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.str[1:] in BY_TYPE_CODE


def _candidates(root: Any) -> Iterator[tuple[str, State]]:
    level, seen = [("", root)], {id(root)}
    for _ in range(_DEEPEST + 1):
        deeper = []
        for key, node in level:
            state = _entries(node)
            if any(map(_is_tensor, state.values())):
                yield key, state
            for name, value in state.items():
                if id(value) not in seen and not _is_tensor(value):
                    seen.add(id(value))
                    deeper.append((f"{key}.{name}" if key else name, value))
        level = deeper


def _is_tensor(value: Any) -> bool:
    is_subclass = type(value) is Call and (value.how == "subclass" or value.name in _LAZY_CLASSES)
    is_live = isinstance(value, torch.Tensor) or is_live_array(value)
    return is_live or is_subclass or is_tensor(unwrapped(value))


def _entries(node: Any) -> State:
    node = node.pickled if type(node) is Opaque else node
    if isinstance(node, torch.nn.Module):
        return node.state_dict()
    if is_module(node):
        return flatten_module(node)
    if isinstance(node, Mapping) and not isinstance(node, dict):
        node = dict(node)
    return keys.entries(node)
