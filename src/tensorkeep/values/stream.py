"""Streams the values of a strided tensor as numpy arrays of bounded size, and casts them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core import limits
from tensorkeep.core.tensors.dtypes import DTYPES, UINT8, DType
from tensorkeep.core.tensors.storage import PIECE as PIECE
from tensorkeep.core.tensors.storage import MappedStorage, Storage, unpacked
from tensorkeep.core.tensors.views import AnyTensor, Quantizer, Tensor
from tensorkeep.errors import UsageError

Array = NDArray[Any]
_PIECES_PER_READ = 4
# float8_e8m0fnu holds powers of two, without a sign or a zero: it is for scales, not for weights.
_TARGETS = {
    name: dtype
    for name, dtype in DTYPES.items()
    if dtype.kind == "float" and name != "float8_e8m0fnu"
}
_ALIASES = {
    **{dtype.safetensors.lower(): name for name, dtype in _TARGETS.items() if dtype.safetensors},
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "double": "float64",
    "float": "float32",
    "half": "float16",
}


def pieces(tensor: Tensor, count: int = PIECE) -> Iterator[Array]:
    """Its values, flat and in row-major order. Each piece may be overwritten by the next.

    Checksums are confirmed only where the tensor is its whole storage, which costs nothing.
    Follow with `Storage.verify`, which then has nothing left to do.
    """
    values, start = Values(tensor), 0
    size = count * values.itemsize
    for chunk in values.stored.chunks(size * _PIECES_PER_READ, verify=values.whole):
        for at in range(0, len(chunk), size):
            yield values.decode(chunk[at : at + size], start)
            start += count


class Values:
    """Random access to a tensor's values by their row-major position, unchecked.

    They have the tensor's own dtype, unless that is quantized or one that numpy cannot compute in.
    """

    def __init__(self, tensor: Tensor) -> None:
        if (per_byte := tensor.dtype.per_byte) > 1:
            wide = MappedStorage([(tensor.storage, 1)], per_byte, lambda b: unpacked(b, per_byte))
            tensor = replace(tensor, storage=wide, dtype=UINT8)
        self._tensor = tensor
        self.size = prod(tensor.shape)
        self.itemsize = tensor.dtype.itemsize
        self.stored = tensor.row_major()
        self.whole = self.stored is tensor.storage

    def read(self, start: int, stop: int) -> Array:
        raw = memoryview(bytearray((min(stop, self.size) - start) * self.itemsize))
        self.stored.read_into(start * self.itemsize, raw)
        return self.decode(raw, start)

    def decode(self, raw: memoryview, start: int) -> Array:
        tensor = self._tensor
        values: Array
        if tensor.dtype.name == "complex32":
            values = np.frombuffer(raw, np.float16).astype(np.float32).view(np.complex64)
        else:
            values = np.frombuffer(raw, tensor.dtype.numpy)
        if tensor.quantizer:
            return self._dequantized(values, start, tensor.quantizer)
        if tensor.conj and tensor.dtype.kind == "complex":
            values = np.conjugate(values)
        return np.negative(values) if tensor.neg and tensor.dtype.kind != "bool" else values

    def _dequantized(self, stored: Array, start: int, quantizer: Quantizer) -> Array:
        scale: Any = quantizer.scale
        zero_point: Any = quantizer.zero_point
        with np.errstate(all="ignore"):
            if quantizer.axis is None:
                scale, zero_point = np.float32(scale), float(zero_point)
            else:
                shape = self._tensor.shape
                rows = np.arange(start, start + len(stored)) // prod(shape[quantizer.axis + 1 :])
                channels = rows % shape[quantizer.axis]
                scale, zero_point = _take(scale, channels), _take(zero_point, channels)
            exact = (stored.astype(np.float64) - zero_point) * scale
            # As torch has them, except that float32 would hide differences between qint32 values.
            return np.asarray(exact, np.float64 if self.itemsize > 1 else np.float32)


def all_values(tensor: Tensor) -> Array:
    """All its values at once, for the small parts that describe other tensors."""
    values = Values(tensor)
    return values.read(0, values.size).reshape(tensor.shape)


def same_bits(a: Array, b: Array) -> bool:
    """Of flat arrays. Unlike with `==`, a NaN equals itself, and 0.0 does not equal -0.0."""
    return a.dtype == b.dtype and np.array_equal(a.view(np.uint8), b.view(np.uint8))


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether they are equal bit for bit. The reading stops at the first difference."""
    if a.identity == b.identity:
        return True
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    tiles = in_reading_order(*unrepeated(a, b)[0])
    return all(all(map(same_bits, pieces(left), pieces(right))) for left, right in tiles)


def bytes_behind(tensor: AnyTensor) -> int:
    """The size of its elements, or of their storage where a view repeats them."""
    return sum(min(view.nbytes, view.storage.nbytes) for view in tensor.views() if not view.is_meta)


def unrepeated(*tensors: Tensor) -> tuple[Sequence[Tensor], int]:
    """Tensors of one shape, less the dimensions along which all of them only repeat.

    Also returns how many of the old elements each new one stands for.
    """
    shape = tensors[0].shape
    channels = {tensor.quantizer.axis for tensor in tensors if tensor.quantizer}
    less = tuple(
        count if axis in channels or any(t.strides[axis] for t in tensors) else min(count, 1)
        for axis, count in enumerate(shape)
    )
    if less == shape:
        return tensors, 1
    return [replace(tensor, shape=less) for tensor in tensors], prod(shape) // max(prod(less), 1)


def in_reading_order(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Matching parts of tensors of one shape, arranged so that each is cheap to read.

    Row-major order would read all of a transposed tensor for every piece of it.
    """
    if any(tensor.quantizer and tensor.quantizer.axis is not None for tensor in tensors):
        yield tensors
        return
    axes = [axis for axis, count in enumerate(tensors[0].shape) if count != 1]
    orders = [sorted(axes, key=t.strides.__getitem__, reverse=True) for t in tensors]
    pending = [[permuted(tensor, orders[0]) for tensor in tensors]]
    agree = all(order == orders[0] for order in orders)
    while pending:
        tiles = pending.pop()
        shape = tiles[0].shape
        if agree or prod(shape) <= PIECE * _PIECES_PER_READ:
            yield tiles
            continue
        axis, count = shape.index(max(shape)), max(shape)
        for start, stop in ((count // 2, count), (0, count // 2)):
            pending.append([sliced(tile, axis, start, stop) for tile in tiles])


class Workload:
    """Refuses to go through far more bytes than are stored, as views can make a file ask."""

    def __init__(self, storages: set[Storage]) -> None:
        self._stored = sum(storage.nbytes for storage in storages)
        self._spent = 0

    def spend(self, tensors: Sequence[Tensor]) -> None:
        self._spent += sum(tensor.nbytes for tensor in tensors)
        if self._spent > limits.most_expanded(self._stored):
            worst = max(tensors, key=lambda tensor: tensor.nbytes - tensor.storage.nbytes)
            what = "its tensors, read value by value,"
            limits.check_expansion(self._stored, self._spent, what, worst.storage.file)


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    shape, strides = ([each[axis] for axis in order] for each in (tensor.shape, tensor.strides))
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))


def sliced(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    shape = (*tensor.shape[:axis], stop - start, *tensor.shape[axis + 1 :])
    return replace(tensor, shape=shape, offset=tensor.offset + start * tensor.strides[axis])


def _take(tensor: Tensor, positions: Array) -> Array:
    low = int(positions.min())
    return Values(tensor).read(low, int(positions.max()) + 1).real[positions - low]  # type: ignore[no-any-return]


def floating_dtype(name: object) -> DType:
    """The dtype that a name, a torch dtype or a numpy dtype stands for."""
    text = str(getattr(name, "__name__", name)).strip().lower().removeprefix("torch.")
    if (dtype := _TARGETS.get(_ALIASES.get(text, text))) is None:
        raise UsageError(f"cannot cast to {text!r}", f"The dtypes are {', '.join(_TARGETS)}")
    return dtype


def rounded(values: Array, dtype: DType) -> Array:
    """Bit for bit as in torch. What does not fit becomes infinity, or NaN if there is none."""
    with np.errstate(all="ignore"):
        # torch converts through float32, so from float64 it rounds twice where numpy rounds once.
        return values.astype(np.float32, copy=False).astype(dtype.numpy, copy=False)


def cast_storage(parent: Storage, old: DType, new: DType) -> Storage:
    """The elements of another storage in a different dtype, converted as they are read."""
    inputs = [(parent, old.itemsize)]
    return MappedStorage(inputs, new.itemsize, lambda raw: rounded(raw.view(old.numpy), new), new)
