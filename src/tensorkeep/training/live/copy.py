"""Copies saved tensors into live ones, with no more than a few chunks in between."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from inspect import signature
from typing import Any, Literal

import torch
from torch.nn.parameter import is_lazy

from tensorkeep.api.realize import realize
from tensorkeep.core.compaction import compact
from tensorkeep.core.tensors.storage import Storage, UncheckedStorage
from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import CorruptError
from tensorkeep.files.chunk_sums import ChunkCheckedStorage
from tensorkeep.files.filling import fill
from tensorkeep.files.memory import fresh_memory_at
from tensorkeep.formats.document import Document
from tensorkeep.frameworks.capture import capture
from tensorkeep.frameworks.gate import Trust
from tensorkeep.frameworks.torch import to_torch
from tensorkeep.frameworks.torch.accelerators import copy_in, queues_copies
from tensorkeep.frameworks.torch.transfers import Upload, upload
from tensorkeep.training.live.meta import is_strided
from tensorkeep.training.live.shards import local_parts

Saved = AnyTensor | torch.Tensor  # still in its file, or in memory
_PIECE = 1 << 19  # elements


class Placeholder(torch.Tensor):
    """A saved tensor's shape and dtype, on the memory of one element."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class Placeholders:
    """Stands live tensors in for saved ones, so that all can be checked before any is read."""

    def __init__(self) -> None:
        self._nodes: dict[object, Tensor] = {}  # by memory, which a placeholder's aliases share

    def make(self, node: Tensor) -> torch.Tensor:
        element = torch.zeros((), dtype=dtype_of(node), device="cpu")
        self._nodes[memory_key(element)] = node
        return element.expand(node.shape).as_subclass(Placeholder)

    def __contains__(self, value: object) -> bool:
        return memory_key(value) in self._nodes

    def source(self, tensor: torch.Tensor) -> Saved:
        """Where the values of `tensor` are: in the node that it stands for, or in itself."""
        return self._nodes.get(memory_key(tensor), tensor)


def can_have_placeholder(node: object) -> bool:
    """Whether it is a plain tensor, whose values `copy_all` can stream."""
    return type(node) is Tensor and not (node.quantizer or node.is_meta or node.array)


def memory_key(value: object) -> object:
    """The same for a tensor and its views."""
    if not isinstance(value, torch.Tensor):
        return None
    return value.untyped_storage() if not is_lazy(value) and is_strided(value) else id(value)


def read(
    node: Node,
    document: Document,
    allow: Any = (),
    *,
    device: str | dict[str, str] | None = "cpu",
    weights_only: Literal[True] | None = None,
) -> Any:
    """The live value of a part of `document`, verified."""
    return realize(compact(node), Trust(weights_only, allow), document, map_location=device)


def read_tensor(saved: Saved) -> torch.Tensor:
    if isinstance(saved, torch.Tensor):
        return saved
    node = compact(replace(saved, attributes=None, requires_grad=False, parameter=False))
    return realize(node)  # type: ignore[no-any-return]


def dtype_of(saved: Saved) -> torch.dtype:
    return saved.dtype if isinstance(saved, torch.Tensor) else to_torch(saved.dtype)


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


@torch.no_grad()
def copy_all(pairs: Iterable[tuple[torch.Tensor, Saved]]) -> None:
    """`target.copy_(saved)` for each pair, checked against the file's checksums.

    Of a tensor that is still in its file, a DTensor gets only this rank's part. Pass all pairs at
    once, so that copies to an accelerator are batched.
    """
    pairs = list(pairs)
    try:
        _copy_all(_batchable(pairs))
    except CorruptError as error:
        for target, saved in () if error.paths else pairs:
            _blame(target, saved)
        raise


def _blame(target: torch.Tensor, saved: Saved) -> None:
    """A shard does not know its tensor. If one of these is damaged, raise in the tensor's name."""
    if isinstance(saved, Tensor):
        try:
            for _, shard in local_parts(target, saved) or ():
                shard.storage.verify()
        except CorruptError as error:
            raise saved.storage.damaged(error.cause) from None


def _copy_all(pairs: Iterable[tuple[torch.Tensor, Saved]]) -> None:
    uploads: list[Upload] = []
    direct: list[tuple[Storage, memoryview]] = []
    in_parts: dict[Storage, None] = {}
    for target, saved in pairs:
        if not (isinstance(saved, Tensor) and _streams(saved) and is_strided(target)):
            target.copy_(sharded_like(target, read_tensor(saved)))
            continue
        # In the file's order, which reads each byte once; torch transposes if it has to.
        order = memory_order(saved.strides)
        storage, view = _in_order(saved, order), target.detach().permute(order)
        if storage is not saved.storage:
            if isinstance(checked := saved.storage.for_partial_reads(), ChunkCheckedStorage):
                storage = _in_order(replace(saved, storage=checked), order)
            else:
                in_parts[saved.storage] = None
        if view.is_cpu and view.is_contiguous() and view.dtype == dtype_of(saved):
            direct.append((storage, fresh_memory_at(view.data_ptr(), storage.nbytes)))
            torch.autograd.graph.increment_version(target)
        elif queues_copies(view.device):
            uploads.append(Upload(storage, dtype_of(saved), view))
        else:
            for number, piece in enumerate(_pieces(storage, dtype_of(saved))):
                copy_in(piece, view, number * _PIECE)
    fill(direct)
    upload(uploads)
    for storage in in_parts:
        storage.verify()


def _batchable(pairs: Iterable[tuple[torch.Tensor, Saved]]) -> Iterator[tuple[torch.Tensor, Saved]]:
    """Pairs with the same effect, of plain tensors and nodes wherever that can be."""
    for target, saved in pairs:
        if isinstance(saved, Tensor) and (parts := local_parts(target, saved)) is not None:
            yield from parts
            torch.autograd.graph.increment_version(target)
        elif isinstance(saved, torch.Tensor) and _is_small_upload(target, saved):
            yield target, capture(saved.detach())
        else:
            yield target, saved


def _is_small_upload(target: torch.Tensor, saved: torch.Tensor) -> bool:
    """Whether waiting for the device would cost more than the copy."""
    return (
        queues_copies(target.device)
        and type(saved) in (torch.Tensor, torch.nn.Parameter)
        and saved.is_cpu
        and is_strided(saved)
        and saved.shape == target.shape
        and saved.numel() <= _PIECE
    )


def sharded_like(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """This rank's part of a whole `value`, if `target` is a DTensor."""
    if not hasattr(target, "device_mesh") or hasattr(value, "device_mesh"):
        return value
    from torch.distributed.tensor import distribute_tensor

    layout: Any = target
    # Each rank has all of it already, but torch 2.6 can only scatter it from rank 0.
    is_local = "src_data_rank" in signature(distribute_tensor).parameters
    options = {"src_data_rank": None} if is_local else {}
    return distribute_tensor(value, layout.device_mesh, layout.placements, **options)


def same_values(first: tuple[torch.Tensor, Saved], second: tuple[torch.Tensor, Saved]) -> bool:
    """Whether two copies into the same memory would leave the same bits there."""
    if _identity(*first) == _identity(*second):
        return True
    for pieces in zip(_values(*first), _values(*second), strict=True):
        one, other = (piece.to("cpu", first[0].dtype).view(torch.uint8) for piece in pieces)
        if not torch.equal(one, other):
            for _, saved in (first, second):  # damage is the likelier cause, and the one to report
                if isinstance(saved, Tensor):
                    saved.storage.verify()
            return False
    return True


def _identity(target: torch.Tensor, saved: Saved) -> object:
    order = memory_order(target.stride()) if is_strided(target) else range(target.ndim)
    if isinstance(saved, Tensor) and _streams(saved):
        return saved.storage, saved.dtype, saved.offset, [saved.strides[axis] for axis in order]
    if isinstance(saved, torch.Tensor) and is_strided(saved):
        return saved.device, saved.dtype, saved.data_ptr(), [saved.stride(axis) for axis in order]
    return id(saved)


def _values(target: torch.Tensor, saved: Saved) -> Iterable[torch.Tensor]:
    order = memory_order(target.stride()) if is_strided(target) else list(range(target.ndim))
    if isinstance(saved, Tensor) and _streams(saved):
        return _pieces(_in_order(saved, order), dtype_of(saved))
    value: Any = read_tensor(saved).detach()
    value = value.full_tensor() if hasattr(value, "full_tensor") else value.to_dense()
    flat = value.resolve_conj().resolve_neg().permute(order).contiguous().view(-1)
    return flat.split(_PIECE) if len(flat) else ()


def _streams(saved: Tensor) -> bool:
    return not (saved.quantizer or saved.conj or saved.neg or saved.dtype.per_byte > 1)


def _in_order(saved: Tensor, order: Sequence[int]) -> Storage:
    """Its elements. If they are not all of their storage, the caller verifies that, once."""
    shape, strides = (tuple(each[axis] for axis in order) for each in (saved.shape, saved.strides))
    storage = replace(saved, shape=shape, strides=strides).row_major()
    return storage if storage is saved.storage else UncheckedStorage(storage, storage.nbytes)


def _pieces(storage: Storage, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    for chunk in storage.chunks(_PIECE * dtype.itemsize):
        yield torch.frombuffer(chunk, dtype=dtype)
