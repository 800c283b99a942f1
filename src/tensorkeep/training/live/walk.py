"""The one walk of live state: what `state_dict()` returns, or an object's attributes hold."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Keys = tuple[Any, ...]  # the keys and indices that lead from the root to a value
Items = Iterable[tuple[Any, Any]]
PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, tuple})


def items_of(value: Any) -> Items | None:
    """The keys and values of a mapping, list, tuple or deque. None for anything else."""
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, (list, tuple, deque)) else None


def walk_state(
    root: Any, items: Callable[[Any], Items | None] = items_of, *, once: bool = False
) -> Iterator[tuple[Keys, Any]]:
    """`root` and every value inside it, depth first and in order. Cycles are not followed.

    Args:
        items: Gives what is inside a value, or None for a value that is not to be entered.
        once: Enter a shared container only under its first path, and not under each.
    """
    entered: dict[int, Any] = {}  # holds each container, so that its id is not reused
    stack: list[tuple[Keys | None, int, Iterator[tuple[Any, Any]]]] = [(None, 0, iter([(0, root)]))]
    while stack:
        above, holder, rest = stack[-1]
        for key, value in rest:
            keys = () if above is None else (*above, key)
            yield keys, value
            if id(value) not in entered and (inside := items(value)) is not None:
                entered[id(value)] = value
                stack.append((keys, id(value), iter(inside)))
                break
        else:
            stack.pop()
            if not once:
                entered.pop(holder, None)
