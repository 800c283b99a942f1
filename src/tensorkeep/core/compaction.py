"""Moves the tensors of a tree onto storages that hold only the bytes that they reach.

A storage whose layout is kept, for its strides or because little would be saved, has zeros in all
other bytes. Most storages have one view that fills them, and then no planning is even imported.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.storage import GatheredStorage, LostStorage, Storage
from tensorkeep.core.tensors.views import Composite, Tensor, dense_count
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, PlainData, Table

_LEAST_SAVING = 0.01  # below this, keeping the layout is worth more than the bytes
_WORTH_SKIPPING = 16 << 10
_Moves = Iterator[tuple[Sequence[Tensor], Sequence[Tensor]]]  # a storage's views, before and after


def compact(root: Node, table: Table | None = None, *, zero_gaps: bool = True) -> Node:
    """A tree with the same values and the same aliasing, and no other data in its storages.

    Nothing is read but the sizes in nested tensors. A tree that is only measured or loaded, and
    never written, can do without `zero_gaps`.
    """
    return _moved(root, _moves(table or Table.of(root), zero_gaps=zero_gaps))


def zero_unreached(root: Node) -> Node:
    """The tree with its offsets and strides as they are, and zeros wherever no tensor reaches."""
    return _moved(root, _moves(Table.of(root), zero_gaps=True, pack=False))


def compact_with_table(root: Node, plain: PlainData | None = None) -> tuple[Node, Table]:
    """As `compact`, with the table of the result, which costs nothing if nothing has moved."""
    table = Table.of(root, plain)
    smaller = compact(root, table)
    return smaller, table if smaller is root else Table.of(smaller)


def on_storages(root: Node, table: Table, copies: Mapping[Storage, Storage]) -> Node:
    """The tree with the same views, on a copy of each storage."""
    versions: dict[int, Node] = {id(storage): copy for storage, copy in copies.items()}
    moved = (view for view in table.views if view.storage in copies)
    versions.update((id(view), replace(view, storage=copies[view.storage])) for view in moved)
    return substitute(root, versions)


def narrow(root: Node, *, verify: bool = True) -> Node:
    """As `compact`, for reading part of a file.

    A checksum covers a whole storage. Where that is much more than the part, only the part's
    chunks are checked, if the file has sums for them. One row must not cost the whole tensor.
    """
    versions: dict[int, Tensor] = {}
    for views, moved in _moves(Table.of(root), zero_gaps=False):
        whole, part = views[0].storage, moved[0].storage
        assert isinstance(part, GatheredStorage)
        if whole.nbytes - part.nbytes > _WORTH_SKIPPING:
            if verify:
                part = GatheredStorage(whole.for_partial_reads(), part.boxes, part.positions)
            versions.update(
                (id(view), replace(new, storage=part))
                for view, new in zip(views, moved, strict=True)
            )
    return substitute(root, versions)


def _moved(root: Node, moves: _Moves) -> Node:
    versions: dict[int, Node] = {}
    for views, moved in moves:
        versions.update(zip(map(id, views), moved, strict=True))
    return substitute(root, versions)


def _moves(table: Table, *, zero_gaps: bool, pack: bool = True) -> _Moves:
    bare = set(table.bare)
    nested: dict[int, list[Composite]] = {}
    for tensor in table.composites:
        if tensor.layout == "nested":
            nested.setdefault(id(tensor.parts["values"]), []).append(tensor)
    for storage, views in table.by_storage().items():
        if storage in bare:
            continue
        first = views[0]
        filled = dense_count(first.shape, first.strides) * first.dtype.itemsize
        if filled == storage.nbytes > 0 and first.dtype.per_byte == 1 and id(first) not in nested:
            continue  # by far the commonest case
        if first.is_meta:
            continue
        # Their bytes are addressed by more than an offset and strides, so these cannot move.
        is_fixed = any(view.dtype.per_byte > 1 or id(view) in nested for view in views)
        moved = _packed(storage, views) if pack and not is_fixed else views
        if zero_gaps and type(storage) is not LostStorage:
            moved = _zeroed(moved, nested, is_packed=moved is not views)
        if moved is not views:
            yield views, moved


def _packed(storage: Storage, views: Sequence[Tensor]) -> Sequence[Tensor]:
    """`views` on one new storage, or `views` themselves if that would gain too little."""
    from tensorkeep.core.tensors.packing import moved_view, plan

    layout = plan([view.elements for view in views if 0 not in view.shape], storage.nbytes)
    if layout.nbytes > storage.nbytes * (1 - _LEAST_SAVING):
        return views
    packed = GatheredStorage(storage, layout.boxes, layout.positions)
    numbers = iter(range(len(views)))
    return [
        replace(view, storage=packed, offset=0)
        if 0 in view.shape
        else moved_view(view, packed, layout, next(numbers))
        for view in views
    ]


def _zeroed(
    views: Sequence[Tensor], nested: Mapping[int, list[Composite]], *, is_packed: bool
) -> Sequence[Tensor]:
    """`views` as they are, on a storage with zeros wherever they do not reach."""
    from tensorkeep.core.tensors.gaps import with_zeroed_gaps

    storage = views[0].storage
    reach = [box for view in views for box in _reach(view, nested.get(id(view)))]
    zeroed = with_zeroed_gaps(storage, reach, is_packed=is_packed)
    return views if zeroed is storage else [replace(view, storage=zeroed) for view in views]


def _reach(view: Tensor, nested: list[Composite] | None) -> list[Box]:
    if nested:  # `view` is their whole buffer
        return [component.elements for tensor in nested for component in tensor.components()]
    if view.dtype.per_byte == 1:
        return [view.elements]
    # torch counts the offset of packed values in bytes when it reads them, and elsewhere in values.
    start = view.offset // view.dtype.per_byte
    end = min(view.offset + view.end - start, view.storage.nbytes) if view.end else start
    return [Box(start, (), end - start)]
