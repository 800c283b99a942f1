"""Notes where a state holds numpy scalars, so that they come back as what they were.

The file has Python's numbers in their place, which stock loads with `weights_only=True`. But a
learning rate in float32 is rounded at every step, and a run resumed with a float would differ.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tensorkeep.core.tree.nodes import ATOMS, Node
from tensorkeep.frameworks.capture import capture
from tensorkeep.training.live.walk import PLAIN_CONTAINERS, Items, items_of, walk_state

Found = list[tuple[tuple[Any, ...], str]]  # the keys that lead to each scalar, and its dtype
_KINDS = "biufcSU"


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
