"""How values become bytes and back: a transform gives residuals, whose planes are compressed.

A plane is one byte of each value. Planes are stored apart, since some are noise and some not.
Transforms are arithmetic on unsigned integers that wraps around. So NaNs and signed zeros need no
care, and every machine gets the same bytes.
"""

from __future__ import annotations

import struct
import threading
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from tensorkeep.values.coding.fields import Fields, malformed, needs_upgrade

Plane = NDArray[np.uint8]
Values = NDArray[Any]  # unsigned integers: the bits of a tensor's elements
_HEAD = struct.Struct("<BI")  # the coding, and the length of what follows
# Huffman coding spends at least a bit on each byte, which is too much where one byte prevails.
_SPARSE_SHARE = 0.65
_NOISE_BITS = 7.85  # a sample of uniform bytes shows a little less than 8
WIDTHS = (1, 2, 4, 8)
_BIAS = struct.Struct("<Q")
_GRID = struct.Struct("<BII")  # shift, columns, phase
_ROUNDING = struct.Struct("<BQ")  # shift, rebias


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.general = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()
        # Weights hold almost no repeats, so looking for few is both faster and smaller.
        few_matches = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6,
            search_log=1, min_match=7, target_length=0, write_content_size=1,
        )  # fmt: skip
        self.entropy = zstandard.ZstdCompressor(compression_params=few_matches)


_contexts = _Contexts()


def compress(data: Any) -> bytes:
    return _contexts.general.compress(data)


def compress_noise(data: Any) -> bytes:
    """For bytes with uneven frequencies and no repeated sequences."""
    return _contexts.entropy.compress(data)


def declared_size(data: memoryview) -> int:
    try:
        return zstandard.frame_content_size(data)
    except zstandard.ZstdError as error:
        raise malformed(f"its compressed data has no header ({error})") from None


def decompress(data: memoryview, size: int) -> bytes:
    if size < 0 or declared_size(data) != size:
        raise malformed("its compressed data declares the wrong size")
    try:
        return _contexts.decompressor.decompress(data)
    except zstandard.ZstdError as error:
        raise malformed(f"its data cannot be decompressed ({error})") from None


class Coding(IntEnum):
    RAW = 0
    CONSTANT = 1
    ZSTD = 2
    SPARSE = 3


def split_planes(values: Values) -> Plane:
    """One row for each plane, least significant first."""
    data, width = values.view(np.uint8), values.itemsize
    planes = np.empty((width, len(values)), np.uint8)
    # Narrowing whole values, read from a byte further each time, is far faster than a transpose.
    for byte, plane in enumerate(planes):
        plane[:-1] = data[byte : byte + len(data) - width].view(values.dtype)
    planes[:, -1] = data[-width:]
    return planes


def read_values(fields: Fields, count: int, width: int) -> Values:
    low_to_high = [read_plane(fields, count) for _ in range(width)]
    values = low_to_high.pop().astype(f"<u{width}")
    for plane in reversed(low_to_high):
        values <<= 8
        values |= plane
    return values


def pack_plane(plane: Plane) -> bytes:
    """For bytes of which nothing is known."""
    return _smaller(plane, compress(plane))


def pack_noise(plane: Plane) -> bytes:
    return _smaller(plane, compress_noise(plane))


def pack_sampled(plane: Plane, histogram: NDArray[np.intp], bits: float) -> bytes:
    """For a plane of floats, given the histogram of a sample and its entropy for each byte."""
    if bits > _NOISE_BITS:
        return _coded(Coding.RAW, plane.data)
    usual = int(histogram.argmax())
    if histogram[usual] < _SPARSE_SHARE * histogram.sum():
        return pack_noise(plane)
    is_unusual = plane != usual
    if not is_unusual.any():
        return _coded(Coding.CONSTANT, bytes([usual]))
    parts = (np.packbits(is_unusual, bitorder="little"), plane.compress(is_unusual))
    return _coded(Coding.SPARSE, b"".join([bytes([usual]), *map(pack_noise, parts)]))


def read_plane(fields: Fields, count: int, *, is_nested: bool = False) -> Plane:
    coding, length = fields.unpack(_HEAD)
    data = fields.take(length)
    if coding == Coding.RAW and length == count:
        return np.frombuffer(data, np.uint8)
    if coding == Coding.CONSTANT and length == 1:
        return np.full(count, data[0], np.uint8)
    if coding == Coding.ZSTD:
        return np.frombuffer(decompress(data, count), np.uint8)
    if coding == Coding.SPARSE and not is_nested:
        return _read_sparse(Fields(data), count)
    if coding > max(Coding):
        raise needs_upgrade(f"coding {coding}")
    raise malformed(f"a plane of {count:,} bytes has coding {coding} and length {length:,}")


def _read_sparse(fields: Fields, count: int) -> Plane:
    plane = np.full(count, fields.take(1)[0], np.uint8)
    bitmap = read_plane(fields, (count + 7) // 8, is_nested=True)
    unusual = np.flatnonzero(np.unpackbits(bitmap, count=count, bitorder="little").view(bool))
    plane[unusual] = read_plane(fields, len(unusual), is_nested=True)
    return plane


def _smaller(plane: Plane, compressed: bytes) -> bytes:
    if len(compressed) < len(plane):
        return _coded(Coding.ZSTD, compressed)
    return _coded(Coding.RAW, plane.data)


def _coded(coding: Coding, data: bytes | memoryview) -> bytes:
    return _HEAD.pack(coding, len(data)) + data


class Method(IntEnum):
    PLAIN = 0
    ROTATE = 1  # moves the sign to the end, so that a float's exponent begins its top byte
    DELTA = 2  # subtracts the base
    GRID = 3  # subtracts a term for each row and one for each column
    GRID_DELTA = 4  # subtracts both
    CAST = 5  # subtracts the base, which is a wider float, rounded

    @property
    def has_base(self) -> bool:
        return self in (Method.DELTA, Method.GRID_DELTA, Method.CAST)


def method_of(number: int, width: int, size: int) -> Method:
    """That of a chunk of `size` bytes, from the numbers that it declares."""
    if number > max(Method):
        raise needs_upgrade(f"transform {number}")
    if width not in WIDTHS or size % width:
        raise malformed(f"a chunk of {size:,} bytes has transform {number} and width {width}")
    return Method(number)


class Grid(NamedTuple):
    """A positive float's bits are nearly its logarithm, so this predicts an outer product."""

    shift: int
    phase: int  # the column of the first value
    rows: Plane
    columns: Plane

    def prediction(self, count: int, width: int) -> Values:
        rows, columns = (terms.astype(f"<u{width}") << self.shift for terms in self[2:])
        table: Values = np.add.outer(rows, columns)
        return table.reshape(-1)[self.phase : self.phase + count]


class Rounding(NamedTuple):
    """Rounds a float's bits to a narrower float's, to the nearest and on a tie to the even one."""

    shift: int  # the bits of mantissa that go
    rebias: int  # the difference between the two biases, in the wide float's exponent

    def prediction(self, wide: Values, width: int) -> Values:
        bits, number = 8 * wide.itemsize, wide.dtype.type
        if not self.rebias and self.shift == bits - 8 * width:  # as to bfloat16: the sign stays
            rounded = wide >> self.shift
            rounded &= 1
            rounded += wide
            rounded += number((1 << self.shift - 1) - 1)
            rounded >>= self.shift
            return rounded.astype(f"<u{width}")
        magnitude = wide & number((1 << bits - 1) - 1)
        if self.rebias:
            np.maximum(magnitude, number(self.rebias), out=magnitude)
            magnitude -= number(self.rebias)
        scratch = magnitude >> self.shift
        scratch &= 1
        magnitude += scratch
        magnitude += number((1 << self.shift - 1) - 1)
        magnitude >>= self.shift
        narrow = np.right_shift(wide, bits - 1, out=scratch).astype(f"<u{width}")
        narrow <<= 8 * width - 1
        narrow += magnitude.astype(narrow.dtype)
        return narrow  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Transform:
    method: Method
    width: int  # of a value, in bytes
    bias: int = 0
    grid: Grid | None = None
    rounding: Rounding | None = None

    def apply(self, values: Values, base: memoryview | None) -> Values:
        if self.method is Method.PLAIN:
            return values
        if self.method is Method.ROTATE:
            return rotated(values, 1)
        residuals = values - values.dtype.type(self.bias)
        for term in self._terms(len(values), base):
            residuals -= term
        return residuals  # type: ignore[no-any-return]

    def undo(self, residuals: Values, base: memoryview | None) -> Values:
        """`residuals` may be overwritten."""
        if self.method is Method.PLAIN:
            return residuals
        if self.method is Method.ROTATE:
            return rotated(residuals, 8 * self.width - 1)
        residuals += residuals.dtype.type(self.bias)
        for term in self._terms(len(residuals), base):
            residuals += term
        return residuals

    def pack_parameters(self) -> bytes:
        packed = _BIAS.pack(self.bias) if self.method >= Method.DELTA else b""
        if grid := self.grid:
            packed += _GRID.pack(grid.shift, len(grid.columns), grid.phase)
            packed += pack_plane(grid.rows) + pack_plane(grid.columns)
        return packed + (_ROUNDING.pack(*self.rounding) if self.rounding else b"")

    @classmethod
    def read(cls, fields: Fields, method: Method, width: int, count: int) -> Transform:
        if method < Method.DELTA:
            return cls(method, width)
        (bias,) = fields.unpack(_BIAS)
        if bias >> 8 * width:
            raise malformed("its bias is wider than its values")
        if method is Method.DELTA:
            return cls(method, width, bias)
        if method is Method.CAST:
            return cls(method, width, bias, rounding=Rounding(*fields.unpack(_ROUNDING)))
        shift, columns, phase = fields.unpack(_GRID)
        if not (phase < columns <= count and shift < 8 * width):
            raise malformed("its grid does not fit its values")
        rows = read_plane(fields, -(-(phase + count) // columns))
        return cls(method, width, bias, Grid(shift, phase, rows, read_plane(fields, columns)))

    def _terms(self, count: int, base: memoryview | None) -> list[Values]:
        """What is predicted of each value, apart from the bias."""
        terms = [self.grid.prediction(count, self.width)] if self.grid else []
        if base is None:
            return terms
        width, rest = divmod(len(base), count)
        if not self.rounding:
            if rest or width != self.width:
                raise malformed("its base has another size")
            return [*terms, np.frombuffer(base, f"<u{width}")]
        shift, rebias = self.rounding
        fits = width in WIDTHS and 0 < shift < 8 * width and not rebias >> 8 * width - 1
        if rest or width <= self.width or not fits:
            raise malformed("its base cannot be rounded to its values")
        return [self.rounding.prediction(np.frombuffer(base, f"<u{width}"), self.width)]


def rotated(values: Values, left: int) -> Values:
    result = values << left
    result |= values >> 8 * values.itemsize - left
    return result
