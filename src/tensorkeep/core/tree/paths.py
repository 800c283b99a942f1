"""The one walk that gives paths to what a tree holds, and the edits that go by them."""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tensorkeep.core import limits
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.children import (
    Child,
    children,
)
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import (
    ATOMS,
    Call,
    Global,
    Node,
    expect_dict,
    is_sequence,
    is_tensor,
)

_S = TypeVar("_S")
_SPARE_REVISITS = 20_000
GONE: Node = Global("", "<gone>")  # compared by identity


@dataclass(eq=False, slots=True)
class Visit:
    path: str
    child: Child
    parent: Visit | None
    depth: int
    entered: bool  # False for a container whose contents are listed under another path only
    pruned: bool = False  # set it to have the walk pass over the contents

    @property
    def value(self) -> Node:
        return self.child.value

    @property
    def tensor(self) -> AnyTensor:
        """The value, of a visit that is known to be to a tensor."""
        value = self.child.value
        assert is_tensor(value)
        return value

    @property
    def stored(self) -> AnyTensor | Storage:
        """The value, of a visit that is known to be to a tensor or a bare storage."""
        value = self.child.value
        assert is_tensor(value) or isinstance(value, Storage)
        return value


def walk(root: Node) -> Iterator[Visit]:
    """Every value with its path, parents first. No two tensors get the same path.

    A shared container is listed under each of its paths, as `state_dict()` lists a shared module.
    A node of a graph, where that would never end, is listed under its shortest path alone.
    """
    graph = _Graph(root)
    now = limits.current()
    taken: dict[str, int] = {}
    revisits, path_bytes = _SPARE_REVISITS + 4 * sum(map(len, graph.children.values())), 0
    top = Child(None, root, "root", None, None)
    stack: list[tuple[Visit | None, bool, Iterator[Child]]] = [(None, True, iter((top,)))]
    while stack:
        parent, at_home, rest = stack[-1]
        for child in rest:
            path = _join(parent, child.name)
            path_bytes += len(path)
            if path_bytes > now.path_bytes:
                raise limits.exceeded("path_bytes", "its paths are too long or too many")
            if type(child.value) in ATOMS:  # as most are, and they have no contents
                yield Visit(path, child, parent, len(stack) - 1, True)
                continue
            if is_tensor(child.value):
                path = _unique(path, taken)
            inside = graph.children.get(id(child.value))
            home = at_home and (parent is None or graph.homes.get(id(child.value)) is child)
            if inside and not home:
                revisits -= len(inside)
            entered = not inside or home or (revisits > 0 and graph.may_repeat(child.value))
            visit = Visit(path, child, parent, len(stack) - 1, entered)
            yield visit
            if inside and entered and not visit.pruned:
                if len(stack) > now.nesting:
                    raise limits.exceeded("nesting", "its objects are nested too deeply")
                stack.append((visit, home, iter(inside)))
                break
        else:
            stack.pop()


def walk_with(root: Node, inherit: Callable[[Visit, _S | None], _S]) -> Iterator[tuple[Visit, _S]]:
    """As `walk`, with a state for each visit: `inherit(visit, the state of its parent)`."""
    states: dict[int, _S] = {}  # of the latest visit at each depth
    for visit in walk(root):
        state = states[visit.depth] = inherit(visit, states.get(visit.depth - 1))
        yield visit, state


def tensors_by_path(root: Node) -> dict[str, AnyTensor]:
    return {visit.path: visit.value for visit in walk(root) if is_tensor(visit.value)}


def paths_by_storage(root: Node) -> dict[Storage, list[str]]:
    paths: dict[Storage, list[str]] = defaultdict(list)
    for visit in walk(root):
        if is_tensor(visit.value):
            for storage in dict.fromkeys(view.storage for view in visit.value.views()):
                paths[storage].append(visit.path)
        elif isinstance(visit.value, Storage):
            paths[visit.value].append(visit.path)
    return dict(paths)


def edit(root: Node, changes: Iterable[tuple[Visit, Node]]) -> Node:
    """A copy of the tree with new values at the visited places. `GONE` removes an entry."""
    holders: dict[int, Node] = {}
    edits: dict[int, dict[Any, Node]] = defaultdict(dict)
    for visit, value in changes:
        if visit.parent is None:
            return value
        if visit.child.role != "key":
            holders[id(visit.child.holder)] = visit.child.holder
            edits[id(visit.child.holder)][visit.child.key] = value
    return substitute(root, {key: _edited(holders[key], edits[key]) for key in edits})


def _edited(holder: Node, edits: dict[Any, Node]) -> Node:
    if type(holder) is Call:
        items = [edits.get(("items", at), item) for at, item in enumerate(holder.items)]
        entries = [(k, edits.get(("entries", at), v)) for at, (k, v) in enumerate(holder.entries)]
        entries = [entry for entry in entries if entry[1] is not GONE]
        return replace(holder, items=items, entries=entries, state=edits.get("state", holder.state))
    if is_sequence(holder):
        return [edits.get(index, item) for index, item in enumerate(holder)]
    edited = copy.copy(expect_dict(holder))
    for key, value in edits.items():
        if value is GONE:
            del edited[key]
        else:
            edited[key] = value
    return edited


class _Graph:
    """The children of every container, and the step by which its shortest path enters it."""

    def __init__(self, root: Node) -> None:
        self.children = {id(root): children(root)}
        self.homes: dict[int, Child] = {}
        self._keys: set[int] = set()
        self._finite: set[int] | None = None
        self._holders: set[int] = set()
        self._repeats = 0
        queue = deque([id(root)])
        while queue:
            for child in self.children[queue.popleft()]:
                value = child.value
                if child.role == "key":
                    self._keys.add(id(value))
                if type(value) in ATOMS or id(value) in self.children:
                    continue
                if inside := children(value):
                    self._count_repeats(inside)
                    self.children[id(value)] = inside
                    self.homes[id(value)] = child
                    queue.append(id(value))

    def may_repeat(self, node: Node) -> bool:
        """Not if it leads to a cycle, or is a key somewhere, as the nodes of an nngraph are."""
        if id(node) in self._keys:
            return False
        if self._finite is None:
            self._finite = self._peel()
        return id(node) in self._finite

    def _count_repeats(self, inside: list[Child]) -> None:
        """Many objects can share one large state, which each would list in full."""
        holders = {id(child.holder) for child in inside}
        if not holders.isdisjoint(self._holders):
            self._repeats += sum(id(child.holder) in self._holders for child in inside)
            limits.check("objects", self._repeats, "or more attributes that objects share")
        self._holders |= holders

    def _peel(self) -> set[int]:
        waiting = dict.fromkeys(self.children, 0)
        parents = defaultdict(list)
        for key, inside in self.children.items():
            for child in inside:
                if id(child.value) in waiting:
                    waiting[key] += 1
                    parents[id(child.value)].append(key)
        finite = [key for key, count in waiting.items() if not count]
        for key in finite:
            for parent in parents[key]:
                waiting[parent] -= 1
                if not waiting[parent]:
                    finite.append(parent)
        return set(finite)


def _join(parent: Visit | None, name: str | None) -> str:
    if parent is None or name is None:
        return parent.path if parent else ""
    return f"{parent.path}.{name}" if parent.path else name


def _unique(path: str, taken: dict[str, int]) -> str:
    candidate = path
    while candidate in taken:
        taken[path] += 1
        candidate = f"{path}#{taken[path]}"
    taken[candidate] = 1
    return candidate
