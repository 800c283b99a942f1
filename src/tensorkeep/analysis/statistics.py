"""The one pass that takes the statistics of tensors, on all cores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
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
from tensorkeep.values.statistics import Statistics
from tensorkeep.values.stream import PIECE, Array, Values, Workload, in_reading_order, unrepeated

_SPAN = 32 * PIECE  # elements in one job, so that one large tensor also uses all cores
_MOST_WORKERS = 24  # each needs about 6 MB
Summary = Callable[[Array], Statistics]  # of one piece, for a caller that needs less than all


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
