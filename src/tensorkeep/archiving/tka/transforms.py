"""A transform turns values into residuals that compress better, and back.

All of it is arithmetic on unsigned integers that wraps around. So NaNs and signed zeros need no
care, and every machine gets the same bytes.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tensorkeep.archiving.tka.frames import Fields, malformed
from tensorkeep.archiving.tka.planes import Plane, Values, pack_plane, read_plane

WIDTHS = (1, 2, 4, 8)
_BIAS = struct.Struct("<Q")
_GRID = struct.Struct("<BII")  # shift, columns, phase
_ROUNDING = struct.Struct("<BQ")  # shift, rebias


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
