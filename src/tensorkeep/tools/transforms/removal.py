"""Takes parts of a tree away, and accounts for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorkeep.core.report import Line, count_text, size_text, table
from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.core.tree.nodes import Node, is_tensor
from tensorkeep.core.tree.paths import tensors_by_path, walk
from tensorkeep.core.tree.selection import Selection
from tensorkeep.errors import listing
from tensorkeep.values.stream import bytes_behind

Selector = Callable[[Node], Selection]


@dataclass(frozen=True)
class Dropped:
    path: str
    reason: str
    """One of "pattern", "scratch" and "optimizer"."""
    tensors: int
    bytes: int
    """Of those tensors. The file shrinks by less where they shared memory with one that stays."""


def remove(root: Node, reason: str, selector: Selector) -> tuple[Node, list[Dropped], list[str]]:
    """The tree that `selector` leaves, what it took, and notes on that."""
    tree, removed = selector(root)
    taken: dict[object, set[AnyTensor]] = {visit.child.slot: set() for visit in removed}
    inside: list[set[AnyTensor] | None] = []
    for visit in walk(root):
        del inside[visit.depth :]
        place = inside[-1] if inside and inside[-1] is not None else taken.get(visit.child.slot)
        inside.append(place)
        if place is not None and is_tensor(visit.value):
            place.add(visit.value)
    dropped = [
        Dropped(visit.path, reason, len(found), sum(map(bytes_behind, found)))
        for visit in removed
        for found in [taken[visit.child.slot]]
    ]
    notes = [] if removed or reason == "pattern" else [f"It has no {reason} state to drop"]
    gone = {_bytes_reached(tensor) for found in taken.values() for tensor in found if tensor.nbytes}
    if same := [
        path for path, each in tensors_by_path(tree).items() if _bytes_reached(each) in gone
    ]:
        notes.append(f"Some dropped bytes stay, as they are also {listing(same, 3)}")
    return tree, dropped, notes


def dropped_lines(dropped: list[Dropped]) -> Iterator[str | Line]:
    if dropped:
        yield f"Dropped, with {count_text(sum(each.tensors for each in dropped), 'tensor')}:"
        rows = [(d.path, size_text(d.bytes) if d.tensors else "", d.reason) for d in dropped]
        yield from table(rows, "<><")


def _bytes_reached(tensor: AnyTensor) -> object:
    return (tensor.storage, tensor.box) if isinstance(tensor, Tensor) else tensor
