"""Statistics of values that arrive in pieces, in any order."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensorkeep.values.stream import Array

_SQUARES_WELL = (1e-140, 1e140)  # beyond these, a square in float64 could vanish or overflow


@dataclass(frozen=True)
class Statistics:
    """All but the last two are of the finite values, so that one NaN does not hide the rest."""

    finite: int = 0
    min: float = math.inf
    max: float = -math.inf
    mean: float = 0.0
    spread: float = 0.0  # the norm of the values less their mean
    nans: int = 0
    infs: int = 0

    @classmethod
    def of(cls, values: Array) -> Statistics:
        """Complex numbers count by their magnitudes."""
        with np.errstate(all="ignore"):
            nans, infs = count_non_finite(values)
            if values.dtype.kind not in "iubc":
                values = values.astype(np.float64)
            if nans or infs:
                values = values[np.isfinite(values)]
            if not len(values):
                return cls(nans=nans, infs=infs)
            if values.dtype.kind == "c":
                values = np.abs(values.astype(np.complex128))
            low, high = values.min().item() + 0, values.max().item() + 0  # a bool becomes a number
            # Each branch above has made a copy, or this does, so it may be changed in place.
            values = values.astype(np.float64, copy=False)
            scale = _scale(max(-low, high))
            if scale != 1:
                values /= scale
            mean = float(values.mean())
            values -= mean
            spread = math.sqrt(np.square(values, out=values).sum())
        return cls(len(values), low, high, mean * scale, spread * scale, nans, infs)

    @property
    def norm(self) -> float:
        return math.hypot(self.spread, math.sqrt(self.finite) * self.mean)

    @property
    def rms(self) -> float:
        """The typical size of one value, by which tensors of different shapes can be compared."""
        return self.norm / math.sqrt(self.finite or 1)

    @property
    def std(self) -> float:
        """As `torch.std`, but zero for a single value."""
        return self.spread / math.sqrt(max(self.finite - 1, 1))

    @property
    def non_finite_text(self) -> str:
        counts = ((self.nans, "NaN"), (self.infs, "infinite"))
        return " and ".join(f"{count:,} {word}" for count, word in counts if count)

    def repeated(self, times: int) -> Statistics:
        if not (times and self.finite):
            return Statistics(nans=self.nans * times, infs=self.infs * times)
        moments = (self.min, self.max, self.mean, self.spread * math.sqrt(times))
        return Statistics(self.finite * times, *moments, self.nans * times, self.infs * times)

    def __add__(self, other: Statistics) -> Statistics:
        finite = self.finite + other.finite
        share = other.finite / (finite or 1)
        between = (other.mean - self.mean) * math.sqrt(self.finite * share)
        return Statistics(
            finite,
            min(self.min, other.min),
            max(self.max, other.max),
            self.mean * (1 - share) + other.mean * share,
            math.hypot(self.spread, other.spread, between),
            self.nans + other.nans,
            self.infs + other.infs,
        )


def count_non_finite(values: Array) -> tuple[int, int]:
    """The numbers of NaNs and of infinities in a flat array."""
    if values.dtype.kind in "iub":
        return 0, 0
    if values.itemsize == 2:  # numpy has no quick test for these, so look at their exponents
        infinity = np.array(np.inf, values.dtype).view(np.uint16)
        if (values.view(np.uint16) & infinity).max(initial=0) < infinity:
            return 0, 0
    with np.errstate(all="ignore"):
        count = len(values) - int(np.count_nonzero(np.isfinite(values)))
        nans = int(np.count_nonzero(np.isnan(values))) if count else 0
    return nans, count - nans


def finite_norm(magnitudes: Array) -> float:
    """The norm of those of these non-negative float64 values that are finite."""
    if not math.isfinite(largest := float(magnitudes.max(initial=0))):
        return finite_norm(magnitudes[np.isfinite(magnitudes)])
    scale = _scale(largest)
    scaled = magnitudes if scale == 1 else magnitudes / scale
    return scale * math.sqrt(np.einsum("i,i", scaled, scaled))


def _scale(largest: float) -> float:
    return 1 if not largest or _SQUARES_WELL[0] < largest < _SQUARES_WELL[1] else largest
