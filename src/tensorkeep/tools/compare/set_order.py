"""Puts the members of sets in an order that two readings of the same object agree on.

Objects and tensors hash by address, so the order in which a set gives them up is arbitrary.
"""

from __future__ import annotations

from collections import deque
from itertools import islice

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.copier import Copier, Steps
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, Node, nodes, parts
from tensorkeep.core.tree.paths import children
from tensorkeep.errors import TensorkeepError

_SETS = (set, frozenset)
_MOST_PARTS = 64  # of a member that decide its place


def with_ordered_sets(root: Node) -> Node:
    """The tree, in which each set that `==` cannot compare has become a call with sorted items."""
    if not any(_needs_order(node) for node in nodes(root)):
        return root
    return _Orderer(_ranks(root)).copy(root)


class _Orderer(Copier):
    def __init__(self, ranks: dict[int, int]) -> None:
        super().__init__()
        self._ranks = ranks

    def container(self, node: Node) -> Steps:
        if not _needs_order(node):
            return (yield from super().container(node))
        copy = self.copies[id(node)] = Call(Global("", type(node).__name__))
        members = sorted(
            node, key=lambda member: (self._ranks.get(id(member), -1), _sketch(member))
        )
        copy.items = yield from self.each(members)
        return copy


def _needs_order(node: Node) -> bool:
    return type(node) in _SETS and not all(map(_equals_its_copy, node))


def _equals_its_copy(member: Node) -> bool:
    if type(member) in ATOMS:
        return bool(member == member)
    return all(type(node) in (tuple, frozenset, Global) for node in nodes(member))


def _ranks(root: Node) -> dict[int, int]:
    """Numbers what can be reached without entering a set, such as the parameters of a model."""
    ranks, queue = {id(root): 0}, deque([root])
    while queue:
        node = queue.popleft()
        for child in () if type(node) in _SETS else children(node):
            if type(child.value) not in ATOMS and id(child.value) not in ranks:
                ranks[id(child.value)] = len(ranks)
                queue.append(child.value)
    return ranks


def _sketch(member: Node) -> list[str]:
    found = [member]
    for node in found:
        if type(node) not in _SETS:
            found += islice(parts(node), _MOST_PARTS - len(found))
    return [_trait(node) for node in found]


def _trait(node: Node) -> str:
    if type(node) is int:
        return hex(node % (1 << 256))
    if type(node) in (str, bytes):
        return repr(node[:256])
    if type(node) in ATOMS or type(node) is Global:
        return repr(node)
    return f"{node!r}{_first_bytes(node)!r}" if type(node) is Tensor else type(node).__name__


def _first_bytes(tensor: Tensor) -> bytes:
    head = bytearray(min(tensor.nbytes, 64))
    try:
        if not tensor.fault():
            tensor.row_major().read_into(0, memoryview(head))
    except TensorkeepError:
        pass  # it is meta, or else the comparison itself will say what is wrong
    return bytes(head)
