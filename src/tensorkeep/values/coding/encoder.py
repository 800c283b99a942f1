"""Encodes one chunk, with whichever transform does best on a sample of it.

Floating-point arithmetic here only guides choices. What is stored is exact.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.values.coding.transforms import (
    Grid,
    Method,
    Plane,
    Rounding,
    Transform,
    Values,
    compress,
    pack_noise,
    pack_plane,
    pack_sampled,
    rotated,
    split_planes,
)

_SAMPLE = 4096  # values
_SMALL_SAMPLE = 512
_REPEATS_SAMPLE = 8192  # bytes in a row, in which to look for repeats
_LEAST_ROWS = 8  # for a term for each column to pay
_LEAST_GAIN = 0.99  # a base makes reading slower and spreads damage, so it has to pay
_N_LOG_N = np.arange(_SAMPLE + 1) * np.log2(np.arange(_SAMPLE + 1).clip(1))


class ChunkLayout(NamedTuple):
    """What is known of a chunk's bytes."""

    dtype: DType | None = None  # None if they are not a tensor's
    columns: int = 0  # of a matrix
    phase: int = 0  # the column of the first value


class Base(NamedTuple):
    """Another chunk with as many values, which may resemble this one."""

    data: memoryview
    dtype: DType


class Encoded(NamedTuple):
    transform: Transform
    planes: bytes


class _Trial(NamedTuple):
    transform: Transform
    histograms: NDArray[np.intp]  # of each plane of the sample
    bits: NDArray[np.float64]  # for each value, in each plane
    cost: float  # bits for each value, in all


def encode(data: memoryview, layout: ChunkLayout, base: Base | None = None) -> Encoded:
    """The transform says whether the base was used."""
    if layout.dtype is None:
        return _as_bytes(data)
    values = np.frombuffer(data, f"<u{layout.dtype.word}")
    best = min(_trials(values, layout, base), key=lambda trial: trial.cost)
    transform = best.transform
    residuals = transform.apply(values, base.data if base and transform.method.has_base else None)
    if is_float(layout.dtype):
        packed = map(pack_sampled, split_planes(residuals), best.histograms, best.bits)
    else:
        packed = map(pack_plane, split_planes(residuals))
    encoded = Encoded(transform, b"".join(packed))
    if _repeats_itself(data, len(encoded.planes) / len(data)):
        return min(encoded, _as_bytes(data), key=lambda each: len(each.planes))
    return encoded


def encode_difference(values: Values, base: Values) -> Encoded:
    """For the few values of a chunk that changed, where trying transforms would cost most."""
    bias = -int.from_bytes(b"\x80" * values.itemsize, "little") % 256**values.itemsize
    residuals = values - base
    residuals -= residuals.dtype.type(bias)
    low, *high = split_planes(residuals)
    usual = (np.bincount(plane[:_SMALL_SAMPLE], minlength=256) for plane in high)
    planes = [pack_noise(low), *map(pack_sampled, high, usual, repeat(0))]
    return Encoded(Transform(Method.DELTA, values.itemsize, bias), b"".join(planes))


def estimate(data: memoryview, dtype: DType, base: Base | None) -> float:
    """The bytes that such values take in a chunk, judged by their entropy."""
    if base and base.data == data:
        return 0.0
    values = np.frombuffer(data, f"<u{dtype.word}")
    best = min(_trials(values, ChunkLayout(dtype), base), key=lambda trial: trial.cost)
    # A sample seems to have less entropy than its source, by Miller and Madow's term.
    unseen = (np.count_nonzero(best.histograms, axis=1) - 1) / best.histograms.sum(1) / np.log(4)
    return float(np.minimum(best.bits + unseen, 8).sum()) * len(values) / 8


def is_float(dtype: DType) -> bool:
    return dtype.kind in ("float", "complex")


def is_cast_of(data: memoryview, dtype: DType, wide: Base) -> bool:
    """Whether most of a sample is the wider floats, rounded."""
    if not (rounding := rounding_between(wide.dtype, dtype)):
        return False
    values = np.frombuffer(data, f"<u{dtype.word}")
    at = _sample_positions(len(values))
    predicted = rounding.prediction(
        np.frombuffer(wide.data, f"<u{wide.dtype.word}")[at], dtype.word
    )
    return bool(np.count_nonzero(predicted == values[at]) > 0.75 * len(at))


def _as_bytes(data: memoryview) -> Encoded:
    return Encoded(Transform(Method.PLAIN, 1), pack_plane(np.frombuffer(data, np.uint8)))


def _repeats_itself(data: memoryview, share: float) -> bool:
    """Whether plain Zstandard may beat planes that took `share` of the size, as on tiled data."""
    if share < 0.25:
        return False
    window = data[len(data) // 2 :][:_REPEATS_SAMPLE]
    return len(compress(window)) < 0.8 * share * len(window)


def _trials(values: Values, layout: ChunkLayout, base: Base | None) -> Iterator[_Trial]:
    assert layout.dtype
    width, at = values.itemsize, _sample_positions(len(values))
    sample = values[at]
    if is_float(layout.dtype) and width > 1:
        yield _measured(Transform(Method.ROTATE, width), rotated(sample, 1))
    else:
        yield _measured(Transform(Method.PLAIN, width), sample)

    others = np.frombuffer(base.data, f"<u{base.dtype.word}") if base else None
    if base and others is not None and others.itemsize != width:
        if rounding := rounding_between(base.dtype, layout.dtype):
            cast = Transform(Method.CAST, width, rounding=rounding)
            yield _centred(cast, sample - rounding.prediction(others[at], width))
        return
    if others is not None:
        yield _centred(Transform(Method.DELTA, width), sample - others[at])
    if _may_be_outer_product(sample, len(values), layout):
        yield _with_grid(Method.GRID, values, layout)
        if others is not None:
            yield _with_grid(Method.GRID_DELTA, values - others, layout)


def _may_be_outer_product(sample: Values, count: int, layout: ChunkLayout) -> bool:
    """Adam's second moment nearly is one. It is never negative, and seldom zero."""
    assert layout.dtype
    if layout.dtype.kind != "float" or not _LEAST_ROWS <= layout.columns <= count // _LEAST_ROWS:
        return False
    signed = sample.view(f"<i{sample.itemsize}")
    return bool(signed.min() >= 0 and np.count_nonzero(signed) > 0.9 * len(signed))


def _with_grid(method: Method, values: Values, layout: ChunkLayout) -> _Trial:
    """Fit a term to each row and each column, in steps of an eighth of an octave."""
    assert layout.dtype
    count, (_, columns, phase) = len(values), layout
    shift, at = max(_float_facts(layout.dtype)[0] - 3, 0), _sample_positions(count)
    signed = values.view(f"<i{values.itemsize}")
    table = np.full((-(-(phase + count) // columns), columns), signed[at].mean(), np.float32)
    table.reshape(-1)[phase : phase + count] = signed
    rows, cols = (
        _as_terms(np.einsum(sums, table), table.size, shift) for sums in ("ij->i", "ij->j")
    )
    row, column = np.divmod(at + phase, columns)
    predicted = (rows[row].astype(values.dtype) + cols[column]) << shift
    transform = Transform(method, values.itemsize, grid=Grid(shift, phase, rows, cols))
    trial = _centred(transform, values[at] - predicted)
    return trial._replace(cost=trial.cost + 6 * (len(rows) + len(cols)) / count)


def _as_terms(sums: NDArray[np.float32], count: int, shift: int) -> Plane:
    means = sums * (len(sums) / count / 2**shift)
    return (means - means.mean() + 128.5).clip(0, 255).astype(np.uint8)  # type: ignore[no-any-return]


def _centred(transform: Transform, differences: Values) -> _Trial:
    """Bias the usual difference to the middle of each plane, where a small change carries none."""
    width = differences.itemsize
    few = np.sort(differences[:: len(differences) // 128 + 1].view(f"<i{width}"))
    bias = (int(few[len(few) // 2]) - int.from_bytes(b"\x80" * width, "little")) % 256**width
    return _measured(replace(transform, bias=bias), differences - differences.dtype.type(bias))


def _measured(transform: Transform, residuals: Values) -> _Trial:
    count, by_value = len(residuals), residuals.view(np.uint8).reshape(-1, residuals.itemsize)
    histograms = np.array([np.bincount(plane, minlength=256) for plane in by_value.T])
    bits = (_N_LOG_N[count] - _N_LOG_N[histograms].sum(1)) / count
    cost = float(bits.sum())
    if transform.method.has_base:
        cost = cost / _LEAST_GAIN + 0.001
    return _Trial(transform, histograms, bits, cost)


@lru_cache(64)
def _sample_positions(count: int) -> NDArray[np.intp]:
    """Spread by the golden ratio, so that they do not repeat with any row length."""
    if count <= _SAMPLE:
        return np.arange(count)
    return np.sort((np.arange(_SAMPLE) * 0.6180339887498949 % 1 * count).astype(np.intp))


@cache
def _float_facts(dtype: DType) -> tuple[int, int]:
    """The bits of its mantissa, and the bias of its exponent."""
    if dtype.name == "bfloat16":  # whose finfo needs an import that takes most of a second
        return 7, 127
    return int(dtype.finfo.nmant), 1 - int(dtype.finfo.minexp)


@cache
def rounding_between(wide: DType, narrow: DType) -> Rounding | None:
    if wide.kind != "float" or narrow.kind != "float" or wide.word <= narrow.word:
        return None
    (wide_bits, wide_bias), (bits, bias) = _float_facts(wide), _float_facts(narrow)
    if wide_bias < bias:
        return None
    return Rounding(wide_bits - bits, wide_bias - bias << wide_bits)
