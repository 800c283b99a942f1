"""The tree: what a checkpoint holds, with nothing imported and nothing run.

Its nodes are atoms, Python's own containers, tensors, bare storages, and two that stand for
everything else: a `Global` names a class or function, and a `Call` records how an object is made.
Nodes may be shared and may form cycles, and trees may be deep, so nothing here recurses.
"""

from __future__ import annotations

import gc
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeGuard, TypeVar

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Composite, Tensor

if TYPE_CHECKING:
    from typing_extensions import TypeIs

# The containers are those of `CONTAINERS`. They have their read-only types here, so that a
# `dict[str, Tensor]` is a node too, and so that nothing changes a node before it knows its type.
Node: TypeAlias = (
    "bool | int | float | str | bytes | Sequence[Node] | Set[Node] | Mapping[Any, Node]"
    "| Tensor | Composite | Storage | Global | Call | Inert | Unsavable | None"
)
_T = TypeVar("_T")
ATOMS = frozenset({type(None), bool, int, float, str, bytes})
SEQUENCES = (list, tuple, set, frozenset)
CONTAINERS = frozenset({dict, OrderedDict, *SEQUENCES})
How = Literal[
    "call",  # callee(*args)
    "new",  # callee.__new__(callee, *args, **kwargs)
    "subclass",  # the tensor args[0], viewed as the class callee
    "rebuilt",  # the tensor args[0], through the function callee: see `as_rebuilt`
    "reference",  # the callee itself; only inside an Opaque, since a tree has Global for it
]
_SEARCHED = frozenset({list, tuple, dict})  # their referents are exactly their contents
_WORTH_SEARCHING = 16
_DEEPEST = 8
_MOST_FAILURES = 3
_NONE: Mapping[int, Any] = {}


class Global(NamedTuple):
    module: str
    name: str

    @classmethod
    def parse(cls, dotted: str) -> Global:
        module, _, name = dotted.rpartition(".")
        return cls(module, name)

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name


# Functions of the standard library and torch that only make an instance of their first argument.
CLASS_HELPERS = frozenset(
    {Global("copyreg", "_reconstructor"), Global("torch._utils", "_rebuild_wrapper_subclass")}
)


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """An object as pickle records it: made by `callee`, then given items, entries and state."""

    callee: Node
    how: How = "call"
    args: tuple[Node, ...] = ()
    kwargs: dict[str, Node] | None = None
    items: list[Node] = field(default_factory=list)
    entries: list[tuple[Node, Node]] = field(default_factory=list)
    state: Node = None
    setter: Node = None  # a function that applies the state, in place of __setstate__
    effects: tuple[Node, ...] = ()  # calls that then complete it, and whose results are discarded

    @property
    def name(self) -> str:
        """The dotted name of the class or function that makes the object."""
        subject = self.callee
        if type(subject) is Global and subject in CLASS_HELPERS and self.args:
            subject = self.args[0]
        subject = getattr(getattr(subject, "pickled", None), "callee", subject)
        return str(subject) if type(subject) is Global else "<computed>"

    def attribute_dicts(self) -> list[dict[Any, Node]]:
        """The parts of the state that read as attributes: `__dict__` and `__slots__`."""
        state = self.state
        parts = state if type(state) is tuple and len(state) == 2 else (state,)
        dicts = [part for part in parts if isinstance(part, dict)]
        return dicts if all(part is None or isinstance(part, dict) for part in parts) else []

    def __repr__(self) -> str:
        return f"Call({self.name})"


class Inert:
    """The base of `Opaque`, by which code can recognise one without importing it."""

    __slots__ = ("pickled",)
    pickled: Call


@dataclass(eq=False, slots=True)
class Unsavable:
    """Stands for a live object that cannot be pickled, so that it can be named, or dropped."""

    cause: Exception


def parts(node: Node) -> Iterable[Node]:
    """Every node that `node` refers to directly, whether or not it has a path."""
    if type(node) is Tensor:
        return (node.attributes, *node.views()) if node.attributes or node.quantizer else ()
    if type(node) is dict:
        return chain(node, node.values())
    if type(node) is tuple or type(node) is list or type(node) is set or type(node) is frozenset:
        return node
    if type(node) is OrderedDict:
        return chain(node, node.values(), vars(node).values())
    if type(node) is Call:
        made_from = (node.callee, node.args, node.kwargs)
        contents = (*node.items, *chain(*node.entries))
        return (*made_from, *contents, node.state, node.setter, *node.effects)
    if type(node) is Composite:
        return (node.attributes, *node.views())
    return ()


def nodes(root: Node, plain: PlainData | None = None) -> Iterator[Node]:
    """Each node that is not an atom, once. It does not enter what `plain` finds."""
    seen: set[int] = set()
    stack = [iter((root,))]
    while stack:
        for node in stack[-1]:
            if type(node) in ATOMS or id(node) in seen:
                continue
            seen.add(id(node))
            yield node
            if type(node) is Tensor and not (node.attributes or node.quantizer):
                continue
            if (inside := parts(node)) and not (plain and plain.includes(node)):
                stack.append(iter(inside))
                break
        else:
            stack.pop()


@dataclass(slots=True)
class Table:
    """The tensors of a tree."""

    views: list[Tensor]  # the parts of composite and quantized tensors too
    composites: list[Composite]
    bare: list[Storage]
    others: list[Call | Global]  # what is neither data nor a tensor
    plain: PlainData | None = None  # what the walk passed over, which a later one need not search
    _groups: dict[Storage, list[Tensor]] | None = None

    @classmethod
    def of(cls, root: Node, plain: PlainData | None = None) -> Table:
        table = cls([], [], [], [], plain or PlainData())
        for node in nodes(root, table.plain):
            if type(node) is Tensor:
                table.views.append(node)
            elif type(node) is Composite:
                table.composites.append(node)
            elif type(node) is Call or type(node) is Global:
                table.others.append(node)
            elif isinstance(node, Storage):
                table.bare.append(node)
        return table

    def by_storage(self) -> dict[Storage, list[Tensor]]:
        """Each storage in order of first use, with the views on it."""
        if self._groups is None:
            self._groups = {}
            for view in self.views:
                self._groups.setdefault(view.storage, []).append(view)
            for storage in self.bare:
                self._groups.setdefault(storage, [])
        return self._groups


class PlainData:
    """Finds the large containers of plain data in one tree, which a walk can pass over in one step.

    Plain data is atoms, and lists, tuples and dicts of plain data. It is searched a level at a
    time, so that the loops over its values run in C, and no container more than a few times.
    """

    def __init__(self) -> None:
        self.containers: dict[int, Any] = {}  # all that were found, by id
        self._failures: dict[int, int] = {}

    def includes(self, node: Any, copied: Mapping[int, Any] = _NONE) -> bool:
        """Whether `node` is large and plain, or lies in such a container that was found before.

        It is not if it holds one of `copied`, whose copy must stand for it everywhere.
        """
        if id(node) in self.containers:
            return True
        if type(node) not in _SEARCHED or len(node) < _WORTH_SEARCHING:
            return False
        found = {id(node): node}
        values = gc.get_referents(node) if type(node) is dict else node
        for _ in range(_DEEPEST):
            if ATOMS.issuperset(map(type, values)):
                self.containers |= found
                return True
            if not (ATOMS | _SEARCHED).issuperset(map(type, values)):
                break
            inner = list(compress(values, map(_SEARCHED.__contains__, map(type, values))))
            level = dict(zip(map(id, inner), inner, strict=True))
            for key in (level.keys() & found.keys()) | (level.keys() & self.containers.keys()):
                del level[key]
            if not level.keys().isdisjoint(copied.keys()) or self._has_failed_often(level):
                break
            found |= level
            # Of a dict it gives the values, and the keys too unless all are text.
            values = gc.get_referents(*level.values())
        self._failures |= {key: self._failures.get(key, 0) + 1 for key in found}
        return False

    def _has_failed_often(self, level: dict[int, Any]) -> bool:
        failed = self._failures.keys() & level.keys()
        return max(map(self._failures.__getitem__, failed), default=0) >= _MOST_FAILURES


def is_tensor(node: object) -> TypeIs[Tensor | Composite]:
    return type(node) is Tensor or type(node) is Composite


def is_array(node: Node) -> TypeGuard[Tensor]:
    return type(node) is Tensor and node.array is not None


def stores_its_values(node: Node) -> TypeGuard[Tensor]:
    """Whether it is a strided tensor whose stored elements are its values."""
    return type(node) is Tensor and not (node.conj or node.neg or node.quantizer)


def is_sequence(node: Node) -> TypeGuard[Collection[Node]]:
    """Not `isinstance(node, tuple)`, which a `Global` is too."""
    return type(node) in SEQUENCES


def expect(node: Node, kind: type[_T], what: str) -> _T:
    """`node`, where a file must have one of exactly that type."""
    if type(node) is not kind:
        raise TypeError(f"{what} should be of type {kind.__name__}, not {type(node).__name__}")
    if kind is int and node.bit_length() > 64:  # type: ignore[attr-defined]
        raise ValueError(f"{what} is absurdly large")
    return node


def expect_dict(node: Node, what: str = "a record") -> dict[Any, Node]:
    """As `expect`, for a dict that may be ordered."""
    return node if isinstance(node, dict) else expect(node, dict, what)


def expect_sequence(node: Node, what: str) -> Collection[Node]:
    """As `expect`, for a list, a tuple or a set."""
    return node if is_sequence(node) else expect(node, list, what)
