"""The tensors of a tree: descriptions of views, free of any framework."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from operator import mul
from typing import Any, NamedTuple

from tensorkeep.core import limits
from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.dtypes import UINT8, DType
from tensorkeep.core.tensors.storage import (
    GatheredStorage,
    MemoryStorage,
    MetaStorage,
    Storage,
    TransposedStorage,
    WindowStorage,
)

Shape = tuple[int, ...]
MOST_DIMS = 256  # torch has no bound, but a file could use one long shape for many tensors
_TOO_LARGE = 1 << 59  # so that a count of 16-byte elements still fits in 63 bits


class ArrayForm(NamedTuple):
    """How a numpy array was saved."""

    package: str = "numpy._core"  # of the function that rebuilds it; "numpy.core" before numpy 2
    big_endian: bool = False  # as numpy loads it; its storage is little-endian like any other
    as_text: bool = False  # which is how pickle's protocols 0 to 2 spell bytes
    in_record: bool = False  # of a .pt file, as `arrays="records"` puts it


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """A strided view of a storage. Offset and strides count elements, as in torch."""

    storage: Storage
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0
    requires_grad: bool = False
    parameter: bool = False
    attributes: dict[str, Any] | None = None
    conj: bool = False  # the stored values are to be read conjugated...
    neg: bool = False  # ...or negated
    quantizer: Quantizer | None = None
    array: ArrayForm | None = None  # if it loads as a numpy array, and is written back as one

    @classmethod
    def contiguous(cls, storage: Storage, dtype: DType, shape: Shape) -> Tensor:
        return cls(storage, dtype, shape, row_major_strides(shape))

    @classmethod
    def on(
        cls, storage: Storage, dtype: DType, shape: Shape, strides: Shape, offset: int
    ) -> Tensor:
        """A view of `storage`, or of the storage that it is a window on."""
        if type(storage) is WindowStorage:
            offset += storage.start // dtype.itemsize
            storage = storage.parent
        return cls(storage, dtype, shape, strides, offset)

    @property
    def layout(self) -> str:
        return "strided" if self.quantizer is None else "quantized"

    @property
    def device(self) -> str:
        return self.storage.location

    @property
    def is_meta(self) -> bool:
        return type(self.storage) is MetaStorage

    @property
    def is_pickled_array(self) -> bool:
        """Whether it is an array whose bytes came into memory with the pickle."""
        if self.array is None or self.array.in_record:
            return False
        return type(self.storage.roots()[0]) is MemoryStorage

    @property
    def nbytes(self) -> int:
        """The size of its elements laid out one after another."""
        return -(-prod(self.shape) * self.dtype.itemsize // self.dtype.per_byte)

    @property
    def end(self) -> int:
        """The bytes that its storage needs to have."""
        span, dtype = element_span(self.shape, self.strides), self.dtype
        end = span and (self.offset + span) * dtype.itemsize
        return end if dtype.per_byte == 1 else -(-end // dtype.per_byte)

    @property
    def box(self) -> Box:
        """Where its elements lie in the storage, in row-major order."""
        return Box(0, (), self.end) if self.dtype.per_byte > 1 else Box.of(*self.elements)

    @property
    def elements(self) -> Box:
        """As `box`, with each of its own dimensions, and one element as the run."""
        size = self.dtype.itemsize
        dims = tuple(zip(self.shape, [stride * size for stride in self.strides], strict=True))
        return Box(self.offset * size, dims, size)

    @property
    def identity(self) -> tuple[Hashable, ...]:
        """Equal for tied tensors: its storage, and then all that says how to read that."""
        strides = (s for count, s in zip(self.shape, self.strides, strict=True) if count > 1)
        reading = (self.dtype, self.conj, self.neg, self.quantizer and self.quantizer.identity)
        return self.storage, self.offset, self.shape, *strides, *reading

    def views(self) -> Iterator[Tensor]:
        """The strided views that hold its data."""
        yield self
        if self.quantizer:
            parts = (self.quantizer.scale, self.quantizer.zero_point)
            yield from (part for part in parts if isinstance(part, Tensor))

    def row_major(self) -> Storage:
        """Its stored elements in row-major order, before `conj` and `neg`."""
        box = self.box
        if box == (0, (), self.storage.nbytes):
            return self.storage
        what = f"a tensor of shape {list(self.shape)}"
        limits.check_expansion(box.end - box.start, box.nbytes, what, self.storage.file)
        strides = [stride for _, stride in box.dims if stride]
        if strides != sorted(strides, reverse=True):
            return TransposedStorage(self.storage, box)
        return GatheredStorage(self.storage, [box], [0])

    def fault(self) -> str | None:
        """Why it must not be handed to torch or numpy, if there is a reason."""
        if not (0 <= self.offset < _TOO_LARGE and _is_sound(self.shape, self.strides)):
            return (
                f"shape {list(self.shape)}, strides {list(self.strides)} and offset "
                f"{self.offset} do not describe a tensor"
            )
        if self.end > self.storage.nbytes:
            return f"it needs {self.end:,} bytes of a storage that has {self.storage.nbytes:,}"
        if self.requires_grad and self.dtype.kind not in ("float", "complex"):
            return f"a {self.dtype} tensor cannot require a gradient"
        if (self.dtype.kind == "quantized") != (self.quantizer is not None) and not self.is_meta:
            return f"its dtype {self.dtype} does not go with its layout {self.layout}"
        return self.quantizer.fault(self.shape) if self.quantizer else None

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"


@dataclass(eq=False, slots=True)
class Quantizer:
    """value = (stored - zero_point) * scale, with one pair per index of `axis` if there is one."""

    scheme: str
    scale: float | Tensor
    zero_point: int | Tensor
    axis: int | None = None

    @property
    def identity(self) -> tuple[Hashable, ...]:
        parts = (self.scale, self.zero_point)
        return self.axis, *(part.identity if isinstance(part, Tensor) else part for part in parts)

    def fault(self, shape: Shape) -> str | None:
        if self.axis is None:
            return None
        if not 0 <= self.axis < len(shape):
            return f"it is quantized along axis {self.axis}, but has {len(shape)} dimensions"
        for part in (self.scale, self.zero_point):
            if not isinstance(part, Tensor) or part.shape != (shape[self.axis],):
                return f"it lacks a scale and zero point for each of {shape[self.axis]} channels"
        return None


@dataclass(eq=False, slots=True)
class Composite:
    """A sparse or nested tensor: strided parts, named as in `PARTS`."""

    layout: str
    shape: Shape  # empty for a nested tensor, which has none
    parts: dict[str, Tensor]
    coalesced: bool | None = None
    requires_grad: bool = False
    parameter: bool = False
    attributes: dict[str, Any] | None = None

    @property
    def dtype(self) -> DType:
        return self.parts["values"].dtype

    @property
    def device(self) -> str:
        return self.parts["values"].device

    @property
    def is_meta(self) -> bool:
        return self.parts["values"].is_meta

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def identity(self) -> tuple[Hashable, ...]:
        return self.layout, self.shape, *(part.identity for part in self.parts.values())

    def views(self) -> Iterator[Tensor]:
        return iter(self.parts.values())

    def components(self) -> list[Tensor]:
        """The strided tensors in a nested one. This reads their sizes, strides and offsets."""
        values = self.parts["values"]
        sizes, strides, offsets = (self.parts[name] for name in PARTS["nested"][1:])
        limits.check("objects", prod(offsets.shape), "components in one nested tensor")
        if not prod(offsets.shape):
            return []
        if not (
            len(sizes.shape) == 2
            and (strides.shape, offsets.shape) == (sizes.shape, sizes.shape[:1])
            and all(part.dtype.name in ("int32", "int64") for part in (sizes, strides, offsets))
        ):
            raise values.storage.damaged("its sizes, strides and offsets do not fit one another")
        found = [
            Tensor(values.storage, values.dtype, shape, steps, offset)
            for shape, steps, (offset,) in zip(*map(_rows, (sizes, strides, offsets)), strict=True)
        ]
        for fault in filter(None, map(Tensor.fault, found)):
            raise values.storage.damaged(fault)
        return found


AnyTensor = Tensor | Composite
PARTS = {
    "sparse_coo": ("indices", "values"),
    **dict.fromkeys(
        ("sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"),
        ("compressed_indices", "plain_indices", "values"),
    ),
    "nested": ("values", "sizes", "strides", "offsets"),
}


def emptied(tensor: AnyTensor) -> Tensor:
    """A tensor without elements, to stand where `tensor` was dropped."""
    nothing = MetaStorage(0) if tensor.is_meta else MemoryStorage(memoryview(b""), tensor.device)
    empty = Tensor(nothing, tensor.dtype, (0,), (1,), 0, tensor.requires_grad, tensor.parameter)
    empty.array = tensor.array if type(tensor) is Tensor else None
    if tensor.dtype.kind == "quantized":
        return replace(empty, quantizer=Quantizer("per_tensor_affine", 1.0, 0))
    return empty


def without_array_form(tensor: AnyTensor) -> AnyTensor:
    """The same values as a tensor of torch's."""
    return replace(tensor, array=None) if type(tensor) is Tensor and tensor.array else tensor


def flat_view(storage: Storage) -> Tensor:
    """A bare storage as the tensor of all its elements."""
    dtype = storage.dtype or UINT8
    return Tensor.on(storage, dtype, (storage.nbytes // dtype.itemsize,), (1,), 0)


def _rows(integers: Tensor) -> list[Shape]:
    width, code = prod(integers.shape[1:]), "q" if integers.dtype.itemsize == 8 else "i"
    if not width:
        return [()] * integers.shape[0]
    return list(struct.iter_unpack(f"<{width}{code}", integers.row_major().read()))


@lru_cache(maxsize=4096)
def element_span(shape: Shape, strides: Shape) -> int:
    """The elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum(map(mul, shape, strides)) - sum(strides)


@lru_cache(maxsize=4096)
def dense_count(shape: Shape, strides: Shape) -> int:
    """The elements of a view that has neither gaps nor overlaps, in any order; or else 0."""
    total = 1
    for stride, count in sorted(zip(strides, shape, strict=True)):
        if count != 1 and stride != total:
            return 0
        total *= count
    return total


@lru_cache(maxsize=4096)
def row_major_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for count in reversed(shape):
        strides.append(step)
        step *= max(count, 1)
    return tuple(reversed(strides))


@lru_cache(maxsize=4096)
def _is_sound(shape: Shape, strides: Shape) -> bool:
    return (
        len(shape) == len(strides) <= MOST_DIMS
        and min(shape + strides, default=0) >= 0
        and max(prod(filter(None, shape)), element_span(shape, strides), *strides) < _TOO_LARGE
    )
