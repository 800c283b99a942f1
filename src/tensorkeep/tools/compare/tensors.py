"""Compares tensors: how far apart their values are, and which of them share memory."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor
from tensorkeep.files.stored import StoredRange
from tensorkeep.files.threads import run_all
from tensorkeep.values import sparse
from tensorkeep.values.statistics import finite_norm
from tensorkeep.values.stream import (
    Array,
    Workload,
    in_reading_order,
    pieces,
    same_bits,
    unrepeated,
)

Pair = tuple[AnyTensor, AnyTensor]
WORTH_A_THREAD = 1 << 20  # bytes; for fewer, the time goes to Python, which runs on one core
_NEIGHBOURS = 8  # tried for each tensor, which keeps the work linear
_MOST_WORK = 10_000  # for numpy's exact test, which is NP-hard in general


@dataclass
class TensorDistance:
    """The distance between two tensors. NaN equals NaN, and is infinitely far from all else."""

    path: str
    elements: int = 0
    different: int = 0
    """Elements that are not equal."""
    beyond_tolerance: int = 0
    """Elements for which `|a - b| > atol + rtol * |b|`."""
    max_abs: float = 0.0
    """The largest `|a - b|`."""
    max_rel: float = 0.0
    """The largest `|a - b| / |b|` where `b` is not zero."""
    norm_a: float | None = None
    """The norm of the finite elements of `a`. It is measured only if the tensors differ."""
    norm_b: float | None = None
    norm_difference: float = 0.0
    """The norm of `b - a`, where that is finite."""
    relative_change: float = 0.0
    """`norm_difference / norm_a`, or 1 from zero. Infinite if a NaN or an infinity came or went."""


class Comparer:
    def __init__(self, rtol: float, atol: float, workload: Workload) -> None:
        self._rtol, self._atol = rtol, atol
        self._workload = workload
        self._skips_equal_pieces = True
        self._has_skipped = False

    def measure(self, path: str, a: AnyTensor, b: AnyTensor) -> TensorDistance | None:
        """None if they are nested tensors whose components differ in number or shape."""
        self._skips_equal_pieces, self._has_skipped = True, False
        gap = self._measure(path, a, b)
        if gap and gap.different and self._has_skipped:  # the norms need those pieces too
            self._skips_equal_pieces = False
            gap = self._measure(path, a, b)
        if gap and gap.different:
            # A bias that starts at zero must not outrank a weight that blew up.
            change = gap.norm_difference / (gap.norm_a or gap.norm_b or 1)
            gap.relative_change = change if math.isfinite(gap.max_abs) else math.inf
        elif gap:
            gap.norm_a = gap.norm_b = None
        return gap

    def _measure(self, path: str, a: AnyTensor, b: AnyTensor) -> TensorDistance | None:
        for tensor in (a, b):
            if isinstance(tensor, Composite):
                self._workload.spend(list(tensor.views()))
                _verify(tensor)
                sparse.check_indices(tensor)
        gap = TensorDistance(path, math.prod(a.shape))
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            self._add_strided(gap, a, b)
        elif isinstance(a, Composite) and isinstance(b, Composite) and a.layout == "nested":
            left, right = a.components(), b.components()
            if [part.shape for part in left] != [part.shape for part in right]:
                return None
            gap.elements = sum(math.prod(part.shape) for part in left)
            for pair in zip(left, right, strict=True):
                self._add_strided(gap, *pair)
        elif not self._add_entry_by_entry(gap, a, b):
            self._workload.spend([*a.views(), *b.views()])
            for values in sparse.aligned(a, b):
                self._add(gap, *values, 1)
        _verify(a)
        _verify(b)
        return gap

    def _add_entry_by_entry(self, gap: TensorDistance, a: AnyTensor, b: AnyTensor) -> bool:
        """The quick way for sparse tensors with the same indices, if it gives the right answer."""
        if not (isinstance(a, Composite) and isinstance(b, Composite) and a.layout == b.layout):
            return False
        repeats = a.layout == "sparse_coo" and not a.coalesced
        for name, part in a.parts.items():
            if part.shape != b.parts[name].shape:
                return False
            if name == "values" and not repeats:
                self._add_strided(gap, part, b.parts[name])
            elif self._add_strided(TensorDistance(name), part, b.parts[name]).different:
                return False
        return True

    def _add_strided(self, gap: TensorDistance, a: Tensor, b: Tensor) -> TensorDistance:
        pair, weight = unrepeated(a, b)
        self._workload.spend(pair)
        for tiles in in_reading_order(*pair):
            for left, right in zip(*map(pieces, tiles), strict=True):
                self._add(gap, left, right, weight)
        return gap

    def _add(self, gap: TensorDistance, a: Array, b: Array, weight: int) -> None:
        if self._skips_equal_pieces and same_bits(a, b):
            self._has_skipped = True
            return
        with np.errstate(all="ignore"):
            distance, size = _distance(a, b)
            size_a = np.abs(a.astype(np.complex128 if a.dtype.kind == "c" else np.float64))
            gap.norm_a = _norm_with(gap.norm_a, size_a, weight)
            gap.norm_b = _norm_with(gap.norm_b, size, weight)
            gap.norm_difference = _norm_with(gap.norm_difference, distance, weight)
            size[~np.isfinite(size)] = 1  # the distance there is zero or infinite
            beyond = (distance > self._atol + self._rtol * size) | np.isinf(distance)
            relative = np.divide(distance, size, out=np.zeros_like(size), where=size != 0)
        gap.different += weight * int(np.count_nonzero(distance))
        gap.beyond_tolerance += weight * int(np.count_nonzero(beyond))
        gap.max_abs = max(gap.max_abs, float(distance.max(initial=0)))
        gap.max_rel = max(gap.max_rel, float(relative.max(initial=0)))


def _norm_with(norm: float | None, magnitudes: Array, repeats: int) -> float:
    return math.hypot(norm or 0, finite_norm(magnitudes) * math.sqrt(repeats))


def _verify(tensor: AnyTensor) -> None:
    for view in tensor.views():
        view.storage.verify()


def _distance(a: Array, b: Array) -> tuple[Array, Array]:
    """`|a - b|` and `|b|`, as float64. The first is zero only where they are equal."""
    if "c" in (a.dtype.kind, b.dtype.kind):
        a, b = a.astype(np.complex128), b.astype(np.complex128)
        return np.hypot(_distance(a.real, b.real)[0], _distance(a.imag, b.imag)[0]), np.abs(b)
    (a, a_rest), (b, b_rest) = _as_two_floats(a), _as_two_floats(b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    distance = np.abs(np.where(same, 0, a - b) + (a_rest - b_rest))
    distance[np.isnan(distance)] = np.inf
    return distance, np.abs(b + b_rest)


def _as_two_floats(values: Array) -> tuple[Array, Array | float]:
    """Two float64 whose sum is the value. One alone would round 64-bit integers."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return values.astype(np.float64), 0.0
    rest = np.fmod(values, values.dtype.type(1 << 11))
    return (values - rest).astype(np.float64), rest.astype(np.float64)


def exact_copies(pairs: Iterable[Pair]) -> set[Pair]:
    """The pairs that are the same view of two storages with the same size and CRC-32.

    The first storage's CRC is known from when it was copied, and the second is read. A tensor that
    was compacted, cast or rearranged is never among them, so its values are still compared.
    """
    candidates: dict[Pair, tuple[Storage, StoredRange]] = {}
    for old, new in pairs:
        if not (type(old) is Tensor and type(new) is Tensor and _is_same_view(old, new)):
            continue
        source, copy = old.storage, new.storage
        is_known = source.nbytes == copy.nbytes and source.confirmed_crc is not None
        if is_known and isinstance(copy, StoredRange):
            candidates[old, new] = (source, copy)
    copies = dict.fromkeys(copy for _, copy in candidates.values())
    large = [copy for copy in copies if copy.nbytes >= WORTH_A_THREAD]
    run_all([partial(_confirm_crc, copy) for copy in copies if copy.nbytes < WORTH_A_THREAD], 1)
    run_all(
        [partial(_confirm_crc, copy) for copy in large], large[0].source.workers if large else 1
    )
    return {pair for pair, (a, b) in candidates.items() if a.confirmed_crc == b.confirmed_crc}


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    if a.quantizer or b.quantizer:
        return False
    return a.identity[1:] == b.identity[1:]  # all but the storage


def _confirm_crc(storage: StoredRange) -> None:
    crc = 0
    for chunk in storage.chunks(storage.source.request_bytes, verify=False):
        crc = crc32(chunk, crc)
    storage.confirm(crc)


def lost_ties(
    before: Mapping[str, AnyTensor], after: Mapping[str, AnyTensor]
) -> Iterator[tuple[str, str]]:
    """Pairs of paths that overlap only `before`. Both mappings have the same paths.

    Only bytes in common count. Views that lie side by side in one storage behave as separate
    tensors do, and formats without storages do not keep that.
    """
    order = {path: number for number, path in enumerate(before)}
    for pair in _ties(before):
        one, other = (_data(after[path]) for path in pair)
        if one.storage is not other.storage or _overlap(one.box, other.box) is False:
            first, second = sorted(pair, key=order.__getitem__)
            yield second, first


def _ties(tensors: Mapping[str, AnyTensor]) -> Iterator[tuple[str, str]]:
    """For each tensor that overlaps one lower in memory, the nearest such."""
    groups: dict[Storage, list[str]] = defaultdict(list)
    for path, tensor in tensors.items():
        groups[_data(tensor).storage].append(path)
    for paths in groups.values():
        if len(paths) < 2:
            continue
        boxes = {path: _data(tensors[path]).box for path in paths}
        paths.sort(key=lambda path: (boxes[path].start, -boxes[path].nbytes, boxes[path]))
        recent: deque[str] = deque(paths[:1], _NEIGHBOURS)
        widest = paths[0]
        for path in paths[1:]:
            for other in (*recent, widest):
                if _overlap(boxes[path], boxes[other]):
                    yield path, other
                    break
            recent.appendleft(path)
            widest = max(widest, path, key=lambda name: boxes[name].end)


def _data(tensor: AnyTensor) -> Tensor:
    return tensor.parts["values"] if isinstance(tensor, Composite) else tensor


def _overlap(one: Box, other: Box) -> bool | None:
    """Whether they have a byte in common, or None if that is too hard to tell."""
    if not (one.run and other.run and one.start < other.end and other.start < one.end):
        return False
    if one.start == other.start or not (one.dims or other.dims):
        return True
    try:
        return np.shares_memory(_array_at(one), _array_at(other), max_work=_MOST_WORK)  # type: ignore[arg-type]
    except (RuntimeError, ValueError, OverflowError):
        return None


def _array_at(box: Box) -> Any:
    """An array over no real memory. Only its addresses are ever looked at."""
    shape, strides = zip(*box.dims, (box.run, 1), strict=True)
    facts = {"data": (1 + box.start, True), "shape": shape, "strides": strides, "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__={**facts, "version": 3}))
