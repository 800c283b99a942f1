"""Statistics of values that arrive in pieces, and the one pass that takes them on all cores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
from zlib_ng.zlib_ng import crc32

from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor
from tensorkeep.files.filling import InParts
from tensorkeep.files.threads import cores, run_all
from tensorkeep.values import sparse
from tensorkeep.values.stream import PIECE, Array, Values, Workload, in_reading_order, unrepeated

_SQUARES_WELL = (1e-140, 1e140)  # beyond these, a square in float64 could vanish or overflow
_SPAN = 32 * PIECE  # elements in one job, so that one large tensor also uses all cores
_MOST_WORKERS = 24  # each needs about 6 MB
Summary = Callable[[Array], "Statistics"]  # of one piece, for a caller that needs less than all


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


def measure(
    tensors: Iterable[AnyTensor], of: Summary = Statistics.of
) -> dict[AnyTensor, Statistics]:
    """Of each tensor that has numbers. Checksums are confirmed on the way."""
    wanted = list(filter(_has_numbers, dict.fromkeys(tensors)))
    storages = {view.storage for tensor in wanted for view in tensor.views()}
    plan = _MeasuringPlan(Workload(storages))
    parts = {tensor: list(plan.parts_of(tensor)) for tensor in wanted}
    meter = Meter(sum(span.nbytes for span in plan.spans), "measuring")
    run_all((partial(span.run, meter, of) for span in plan.spans), min(cores(), _MOST_WORKERS))
    for storage in storages:  # one that no tensor covers whole is read again for its checksum
        plan.readings.get(storage, InParts(storage)).confirm()
    return {
        tensor: sum((part.statistics for part in parts[tensor]), Statistics()) for tensor in wanted
    }


class _ElementRange:
    """Some neighbouring elements of a tensor, each of which stands for `repeats` equal ones."""

    def __init__(self, values: Values, start: int, repeats: int, reading: InParts | None) -> None:
        self.values, self._start, self._repeats, self._reading = values, start, repeats, reading
        self._stop = min(start + _SPAN, values.size)
        self.nbytes = (self._stop - start) * values.itemsize
        self.statistics = Statistics()

    def run(self, meter: Meter, of: Summary) -> None:
        values, total = self.values, Statistics()
        buffer = memoryview(bytearray(min(PIECE * values.itemsize, self.nbytes)))
        for at in range(self._start, self._stop, PIECE):
            raw = buffer[: (self._stop - at) * values.itemsize]
            values.stored.read_into(at * values.itemsize, raw)
            if self._reading:
                self._reading.add(at * values.itemsize, len(raw), crc32(raw))
            total += of(values.decode(raw, at))
            meter.advance(len(raw))
        self.statistics = total.repeated(self._repeats)


class _Sparse:
    """Repeated positions are summed, and the positions that are not stored count as zeros."""

    def __init__(self, tensor: Composite) -> None:
        pieces = (Statistics.of(values) for values, _ in sparse.aligned(tensor, tensor))
        stored = sum(pieces, Statistics())
        zeros = prod(tensor.shape) - stored.finite - stored.nans - stored.infs
        self.statistics = stored + Statistics.of(np.zeros(1)).repeated(zeros)


class _MeasuringPlan:
    def __init__(self, workload: Workload) -> None:
        self.spans: list[_ElementRange] = []
        self._workload = workload
        self._by_view: dict[object, list[_ElementRange]] = {}  # so that a tied weight is read once
        self.readings: dict[Storage, InParts] = {}  # of the storages that a tensor covers whole

    def parts_of(self, tensor: AnyTensor) -> Iterator[_ElementRange | _Sparse]:
        if isinstance(tensor, Tensor):
            yield from self._strided(tensor)
            return
        self._workload.spend(list(tensor.views()))
        for view in tensor.views():
            view.storage.verify()
        sparse.check_indices(tensor)
        if tensor.layout != "nested":
            yield _Sparse(tensor)
            return
        for component in tensor.components():
            yield from self._strided(component)

    def _strided(self, view: Tensor) -> list[_ElementRange]:
        if (key := view.identity) not in self._by_view:
            distinct, repeats = unrepeated(view)
            self._workload.spend(distinct)
            self._by_view[key] = []
            for (tile,) in in_reading_order(*distinct):
                values, reading = Values(tile), None
                if values.whole and values.stored.checksummed:
                    reading = self.readings[values.stored] = InParts(values.stored)
                starts = range(0, values.size, _SPAN)
                spans = [_ElementRange(values, start, repeats, reading) for start in starts]
                self._by_view[key] += spans
                self.spans += spans
        return self._by_view[key]


def _has_numbers(tensor: AnyTensor) -> bool:
    return tensor.dtype.kind != "bits" and not any(view.is_meta for view in tensor.views())
