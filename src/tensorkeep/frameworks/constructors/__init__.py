"""The checked constructors of ordinary values, which the gate calls in place of a file's names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tensorkeep.core.tree.nodes import Global

_T = TypeVar("_T")


class Constructor(NamedTuple):
    """How to make one kind of value. Its functions raise TypeError or ValueError to decline."""

    create: Callable[..., Any]
    restore: Callable[[Any, Any], Any] | None = None  # applies state, and returns the value
    container: bool = False  # whether it takes items or entries


@dataclass
class OrdinaryNames:
    constructors: dict[Global, Constructor] = field(default_factory=dict)
    # Harmless things that a file may refer to. It can call one only through `constructors`.
    references: dict[Global, Any] = field(default_factory=dict)

    def __contains__(self, name: Global) -> bool:
        return name in self.constructors or name in self.references


def require(condition: object) -> None:
    if not condition:
        raise ValueError("not an ordinary value of its kind")


def only(kind: type[_T], value: object) -> _T:
    require(type(value) is kind)
    return value  # type: ignore[return-value]
