"""Rebuilds the nested state that stock's planner flattened into dotted names."""

from __future__ import annotations

from typing import Any

from tensorkeep.core import limits
from tensorkeep.core.limits import Budget
from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.core.tree.nodes import Node

_Path = tuple[str | int, ...]


def nested(values: dict[str, Node], planner_data: Node, budget: Budget) -> dict[str, Node]:
    """`values` at the paths that the planner recorded. Where those do not fit, names stay flat."""
    recorded = planner_data if type(planner_data) is dict else {}
    # The planner has the order of the state; the index has it shuffled by rank.
    paths = {name: _path(name, path, budget) for name, path in recorded.items() if name in values}
    paths |= {name: (name,) for name in values if name not in paths}
    root = _Branch()
    for name, path in paths.items():
        branch: Any = root
        for step in path[:-1]:
            branch = branch.setdefault(step, _Branch())
            if type(branch) is not _Branch:
                return values
        if path[-1] in branch:
            return values
        branch[path[-1]] = values[name]
    return _containers(root, budget)


class _Branch(dict[Any, Node]):
    """A dict or a list in the making, told apart from a value that is a dict."""


def _path(name: str, path: Node, budget: Budget) -> _Path:
    if type(path) is not tuple or not path or type(path[0]) is not str:
        return (name,)
    budget.spend(len(path))
    if len(path) > limits.current().nesting:
        raise limits.exceeded("nesting", "its objects are nested too deeply")
    if not all(type(step) is str or (type(step) is int and 0 <= step < 1 << 32) for step in path):
        return (name,)
    steps = list(map(str, path))
    spells_name = sum(map(len, steps)) <= len(name) and ".".join(steps) == name
    return path if spells_name else (name,)


def _containers(root: _Branch, budget: Budget) -> dict[str, Node]:
    tree = dict(root)
    holders: list[Any] = [tree]
    for holder in holders:
        for key, value in holder.items() if type(holder) is dict else enumerate(holder):
            if type(value) is not _Branch:
                continue
            if all(type(step) is int for step in value):
                budget.spend(max(value))
                # An empty dict in a list leaves no trace; stock puts None in its place too.
                holder[key] = [value.get(at) for at in range(max(value) + 1)]
            else:
                holder[key] = dict(value)
            holders.append(holder[key])
    for holder in holders:
        if type(holder) is dict:
            _number_parameters(holder)
    return tree


def _number_parameters(optimizer: dict[Any, Node]) -> None:
    """The planner makes text of all keys, and an optimizer silently ignores state under "0"."""
    if is_optimizer_state(optimizer) and type(state := optimizer["state"]) is dict:
        listed = (group["params"] for group in optimizer["param_groups"])
        keys = (key for params in listed if type(params) is list for key in params)
        numbers = {str(key): key for key in keys if type(key) is int and 0 <= key < 1 << 32}
        optimizer["state"] = {numbers.get(key, key): value for key, value in state.items()}
