"""Moves the tensors of a tree onto storages that hold only the bytes that they reach."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.packing import Plan, plan
from tensorkeep.core.tensors.storage import GatheredStorage, Storage
from tensorkeep.core.tensors.views import Shape, Tensor, dense_count
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, PlainData, Table

_LEAST_SAVING = 0.01  # below this, keeping the layout is worth more than the bytes
_WORTH_SKIPPING = 16 << 10


def compact(root: Node, table: Table | None = None) -> Node:
    """A tree with the same values and the same aliasing on smaller storages. Nothing is read."""
    versions = {
        id(view): new
        for views, moved in _moves(table or Table.of(root))
        for view, new in zip(views, moved, strict=True)
    }
    return substitute(root, versions)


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
    for views, moved in _moves(Table.of(root)):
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


def _moves(table: Table) -> Iterator[tuple[Sequence[Tensor], Sequence[Tensor]]]:
    whole = _pinned(table)
    for storage, views in table.by_storage().items():
        if storage in whole:
            continue
        first = views[0]
        if dense_count(first.shape, first.strides) * first.dtype.itemsize == storage.nbytes > 0:
            continue  # by far the commonest case
        if (moved := _compact_views(storage, views)) is not views:
            yield views, moved


def _pinned(table: Table) -> Collection[Storage]:
    """Storages whose bytes are addressed in ways that views do not tell."""
    nested = [tensor for tensor in table.composites if tensor.layout == "nested"]
    return {*table.bare, *(tensor.parts["values"].storage for tensor in nested)}


def _compact_views(storage: Storage, views: Sequence[Tensor]) -> Sequence[Tensor]:
    """`views` on one new storage, or `views` themselves if that would gain too little."""
    if views[0].is_meta or any(view.dtype.per_byte > 1 for view in views):
        return views
    filled = [view for view in views if 0 not in view.shape]
    layout = plan([_elements(view) for view in filled], storage.nbytes)
    if layout.nbytes > storage.nbytes * (1 - _LEAST_SAVING):
        return views
    packed = GatheredStorage(storage, layout.boxes, layout.positions)
    numbers = iter(range(len(filled)))
    return [
        replace(view, storage=packed, offset=0)
        if 0 in view.shape
        else _moved(view, packed, layout, next(numbers))
        for view in views
    ]


def _elements(view: Tensor) -> Box:
    size = view.dtype.itemsize
    dims = tuple(zip(view.shape, [stride * size for stride in view.strides], strict=True))
    return Box(view.offset * size, dims, size)


def _moved(view: Tensor, storage: Storage, layout: Plan, number: int) -> Tensor:
    size = view.dtype.itemsize
    offset = layout.moved(number, view.offset * size) // size
    strides = view.strides
    if layout.boxes[layout.homes[number]].dims:
        steps = {
            stride: layout.moved(number, (view.offset + stride) * size) // size - offset
            for count, stride in zip(view.shape, view.strides, strict=True)
            if count > 1
        }
        strides = _in_same_order(view.strides, steps)
    return replace(view, storage=storage, offset=offset, strides=strides)


def _in_same_order(strides: Shape, steps: dict[int, int]) -> Shape:
    """Map strides by `steps`.

    The stride of a size-1 dimension reaches nothing, but torch infers channels_last from its
    rank, so it changes only as far as it must to keep that rank.
    """
    return tuple(
        min([stride, *(new for old, new in steps.items() if old >= stride)]) for stride in strides
    )
