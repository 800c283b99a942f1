"""The one walk of live state: what `state_dict()` returns, or an object's attributes hold."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

Keys = tuple[Any, ...]  # the keys and indices that lead from the root to a value
Items = Iterable[tuple[Any, Any]]
PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, tuple})
_ATTRIBUTES = "__dict__"  # the key from an object to its attributes
_CODE = (type, ModuleType, FunctionType)  # pickled by name, without their attributes


def items_of(value: Any) -> Items | None:
    """The keys and values of a mapping, list, tuple or deque. None for anything else."""
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, (list, tuple, deque)) else None


def items_and_attributes(value: Any) -> Items | None:
    """As `items_of`, and for an object that keeps its state in attributes, the dict of those."""
    if (items := items_of(value)) is not None:
        return items
    is_instance = isinstance(getattr(value, "__dict__", None), dict)
    return [(_ATTRIBUTES, vars(value))] if is_instance and not isinstance(value, _CODE) else None


def value_at(root: Any, keys: Keys) -> Any:
    for key in keys:
        root = vars(root) if key == _ATTRIBUTES and items_of(root) is None else root[key]
    return root


def replace_at(root: Any, keys: Keys, value: Any) -> None:
    """Put `value` in the place of what `keys` lead to. A tuple that holds that is made anew."""
    holder, key = value_at(root, keys[:-1]), keys[-1]
    if isinstance(holder, tuple):
        remake = getattr(holder, "_make", type(holder))
        replace_at(root, keys[:-1], remake((*holder[:key], value, *holder[key + 1 :])))
    else:
        holder[key] = value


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
