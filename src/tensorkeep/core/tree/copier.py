"""The one way to turn a tree into another, keeping what is shared and what is cyclic."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Generator, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from tensorkeep.core.limits import current, exceeded
from tensorkeep.core.tensors.views import Composite, Tensor
from tensorkeep.core.tree.nodes import ATOMS, CONTAINERS, Call, Node, PlainData, expect, is_tensor

# A step yields each node that it needs a copy of, is sent that copy, and returns its own.
Steps = Generator[Node, Any, Any]
DESCEND: Any = object()
COPYING = ContextVar("copying", default=False)  # whether a tree is being copied right now


class Copier:
    """Copies a tree in the order in which pickle would build it. Subclasses convert as it goes."""

    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}
        self._originals: list[Node] = []  # alive, so that their ids stay theirs
        self.shared: PlainData | None = None  # finds containers to share instead of copying

    def leaf(self, node: Node) -> Any:
        """The copy of `node` if it needs no other copies, or else `DESCEND`."""
        if type(node) is Tensor:
            return DESCEND if node.attributes or node.quantizer else node
        return DESCEND if type(node) is Call or type(node) is Composite else node

    def branch(self, node: Node) -> Steps:
        """Copy what `leaf` left."""
        return self.tensor(node) if is_tensor(node) else self.call(expect(node, Call, "a branch"))

    def copy(self, root: Node) -> Node:
        token = COPYING.set(True)
        try:
            copied: Node = self._run(root)
            return copied
        finally:
            COPYING.reset(token)

    def _run(self, root: Node) -> Any:
        copies, keep, leaf = self.copies, self._originals.append, self.leaf
        stack: list[Steps] = []
        node, deepest = root, 1  # the limit is looked up only for a tree that is not flat
        while True:
            kind = type(node)
            if kind in ATOMS:
                value: Any = node
            elif id(node) in copies:
                value = copies[id(node)]
            else:
                keep(node)
                if kind not in CONTAINERS and (value := leaf(node)) is not DESCEND:
                    copies[id(node)] = value
                elif kind in CONTAINERS and self.shared and self.shared.includes(node, copies):
                    value = node
                else:
                    stack.append(self.container(node) if kind in CONTAINERS else self.branch(node))
                    value = None
                    if len(stack) > deepest and len(stack) > (deepest := current().nesting - 1):
                        raise exceeded("nesting", "its objects are nested too deeply")
            while stack:
                try:
                    node = stack[-1].send(value)
                    break
                except StopIteration as finished:
                    stack.pop()
                    value = finished.value
            else:
                return value

    def contents(self, node: Node) -> Any:
        """Where to read the contents of `node` from: itself, or an edited node of its type."""
        return node

    def as_key(self, container: Any, key: Any) -> Any:
        """Subclasses may refuse the copy of a key here, before it is hashed."""
        return key

    def each(self, values: Collection[Node]) -> Steps:
        if ATOMS.issuperset(map(type, values)):
            return list(values)
        copied = []
        for value in values:
            copied.append((yield value))  # noqa: PERF401 - no yield inside a comprehension
        return copied

    def container(self, node: Node) -> Steps:
        kind: Any = type(node)  # one of CONTAINERS
        source = self.contents(node)
        if kind is tuple or kind is frozenset:
            # If a cycle leads back here, the inner visit has already shared it or made the copy.
            values = yield from self.each(source)
            if self.shared and id(node) in self.shared.containers:
                return node
            if kind is frozenset:
                values = [self.as_key(node, value) for value in values]
            return self.copies.setdefault(id(node), kind(values))
        copy = self.copies[id(node)] = kind()
        if kind is list:
            copy += yield from self.each(source)
        elif kind is set:
            copy.update(self.as_key(copy, value) for value in (yield from self.each(source)))
        else:
            # A snapshot, since reducing a live value may add to the dict that holds it.
            for key, value in list(kind.items(source)):
                copied_key = key if type(key) in ATOMS else self.as_key(copy, (yield key))
                copy[copied_key] = value if type(value) in ATOMS else (yield value)
            if kind is OrderedDict:
                for name, value in vars(source).items():
                    vars(copy)[name] = yield value
        return copy

    def call(self, node: Call) -> Steps:
        return self.refill(node, self.contents(node))

    def refill(self, original: Node, source: Call) -> Steps:
        """Copy `source` as the `Call` that stands for `original`."""
        callee, args, kwargs = yield from self.each((source.callee, source.args, source.kwargs))
        if id(original) in self.copies:
            return self.copies[id(original)]
        copy = self.copies[id(original)] = Call(callee, source.how, args, kwargs)
        yield from self.fill(copy, source)
        return copy

    def fill(self, copy: Call, source: Call) -> Steps:
        copy.items = yield from self.each(source.items)
        for key, value in source.entries:
            copy.entries.append(((yield key), (yield value)))
        copy.state = yield source.state
        copy.setter = yield source.setter
        if source.effects:
            copy.effects = tuple((yield from self.each(source.effects)))

    def tensor(self, node: Tensor | Composite) -> Steps:
        copy = self.copies[id(node)] = replace(self.contents(node))
        if isinstance(copy, Composite):
            parts = yield from self.each(copy.parts.values())
            copy.parts = dict(zip(copy.parts, parts, strict=True))
        elif quantizer := copy.quantizer:
            scale, zero_point = yield from self.each((quantizer.scale, quantizer.zero_point))
            copy.quantizer = replace(quantizer, scale=scale, zero_point=zero_point)
        copy.attributes = yield copy.attributes
        return copy


class _ListEmptier(Copier):
    def __init__(self) -> None:
        super().__init__()
        self._finder = PlainData()

    def contents(self, node: Node) -> Node:
        return [] if type(node) is list and self._finder.includes(node) else node


def without_plain_lists(root: Node) -> Node:
    """A copy in which long lists of plain data are empty. Its tensors keep their paths."""
    return _ListEmptier().copy(root)


class _Substituter(Copier):
    def __init__(self, versions: Mapping[int, Node]) -> None:
        super().__init__()
        self._versions = versions

    def contents(self, node: Node) -> Node:
        return self._versions.get(id(node), node)

    def leaf(self, node: Node) -> Any:
        return super().leaf(self.contents(node))


def substitute(root: Node, versions: Mapping[int, Node]) -> Node:
    """A copy of the tree with a new version, of the same type, of each node whose id is given."""
    return _Substituter(versions).copy(root) if versions else root
