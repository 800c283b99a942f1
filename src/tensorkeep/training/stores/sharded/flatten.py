"""Takes nested state apart into the flat entries of a sharded checkpoint, and puts it back.

Entries get the names that stock's planner would give them. That flattening forgets integer keys,
empty dicts and a state dict's `_metadata`, so the containers are kept too, as an *outline*: the
same nesting, with each entry's name in its place.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from tensorkeep.core.tree.copier import Copier, Steps
from tensorkeep.errors import CorruptError
from tensorkeep.training import OWN_KEY
from tensorkeep.training.live.walk import PLAIN_CONTAINERS, Items, items_of, walk_state

KeyPath = tuple[str | int, ...]


def is_sharded(value: object) -> bool:
    """Whether each rank has a part of it, as of a DTensor."""
    return hasattr(type(value), "__create_write_items__") or isinstance(value, ShardedTensor)


class Entries:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.paths: dict[str, KeyPath] = {}

    def add(self, path: KeyPath, value: Any) -> str:
        """Add `value` whole, and return its name."""
        while (name := ".".join(map(str, path))) in self.values:  # such as the keys 1 and "1"
            path = (*path[:-1], f"{path[-1]}_")
        self.values[name], self.paths[name] = value, path
        return name

    def spread(self, path: KeyPath, state: Any, holders: tuple[int, ...] = ()) -> Any:
        """Add the parts of `state`, and return its outline."""
        # Our own records are many small dicts, which no other reader looks for one by one.
        if path[-1] == OWN_KEY or id(state) in holders or not _is_spread(state):
            return self.add(path, state)
        holders = (*holders, id(state))
        if not isinstance(state, dict):
            parts = (self.spread((*path, at), part, holders) for at, part in enumerate(state))
            return type(state)(parts)
        outline = type(state)()
        for key, part in state.items():
            outline[key] = self.spread((*path, str(key)), part, holders)
        if type(state) is OrderedDict:
            vars(outline).update(vars(state))
        return outline


def filled(outline: Any, entries: Mapping[str, Any]) -> Any:
    """The state that was spread."""
    return _Filler(entries).copy([outline])[0]


class _Filler(Copier):
    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__()
        self._entries = entries

    def container(self, node: Any) -> Steps:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        parts = []
        for key in keys:
            if type(part := node[key]) is str and part not in self._entries:
                raise CorruptError(f"it lacks its entry {part!r:.200}")
            parts.append(self._entries[part] if type(part) is str else (yield part))
        made = type(node)(zip(keys, parts, strict=True) if isinstance(node, dict) else parts)
        if type(node) is OrderedDict:
            vars(made).update(vars(node))
        return self.copies.setdefault(id(node), made)


def _is_spread(state: Any) -> bool:
    if type(state) in (dict, OrderedDict):
        return all(type(key) in (str, int) for key in state)
    if type(state) is list:
        return _holds(state, lambda part: isinstance(part, torch.Tensor | Mapping))
    return type(state) is tuple and _holds(state, is_sharded)


def _holds(sequence: Any, wanted: Callable[[Any], bool]) -> bool:
    def items(value: Any) -> Items | None:
        return items_of(value) if type(value) in PLAIN_CONTAINERS else None

    return any(wanted(value) for _, value in walk_state(sequence, items, once=True))
