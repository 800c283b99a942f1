"""Notes where a state holds numpy scalars, so that they come back as what they were.

The file has Python's numbers in their place, which stock loads with `weights_only=True`. But a
learning rate in float32 is rounded at every step, and a run resumed with a float would differ.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tensorkeep.core.tree.nodes import ATOMS, Node
from tensorkeep.frameworks.capture import capture

Found = list[tuple[tuple[Any, ...], str]]  # the keys that lead to each scalar, and its dtype
_KINDS = "biufcSU"
_CONTAINERS = (dict, OrderedDict, list, tuple)


def numpy_scalars(state: Any) -> Found:
    found: Found = []
    stack: list[tuple[tuple[Any, ...], Any]] = [((), state)]
    seen = set()
    while stack:
        keys, value = stack.pop()
        if isinstance(value, np.generic) and value.dtype.kind in _KINDS:
            found.append((keys, value.dtype.str))
        # A tuple cannot be mended in place, so it is listed under each of its paths.
        elif type(value) is tuple or (type(value) in _CONTAINERS and id(value) not in seen):
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            stack += [
                ((*keys, key), inner)
                for key, inner in items
                if isinstance(inner, (np.generic, *_CONTAINERS))
                if type(key) in ATOMS or isinstance(key, np.generic | tuple)
            ]
    return found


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
