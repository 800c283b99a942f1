"""Finds, among the streams so far, those that a new one may be coded against."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkeep.archiving.order import series_of
from tensorkeep.archiving.recent import Recent
from tensorkeep.archiving.streams import Stream
from tensorkeep.archiving.tka.transforms import WIDTHS

_File = dict[int, Stream]  # by name and dtype


class Relatives(NamedTuple):
    previous: Stream | None  # the same tensor in the neighbouring checkpoint
    master: Stream | None  # wider floats, of which it may be a cast


class Neighbours:
    """Its keys are hashes. Two that collide only make for a poor base."""

    def __init__(self) -> None:
        self._by_series: Recent[_File] = Recent(40_000)  # which counts the streams
        self._by_name: Recent[Stream] = Recent(20_000)
        self._by_signs: Recent[Stream] = Recent(20_000)

    def take(self, name: str, streams: list[Stream]) -> list[Relatives]:
        """Gives the relatives of each stream of a file, which is then a neighbour of later ones."""
        series = [hash(pattern) for pattern in series_of(name)]
        files = [file for file in map(self._by_series.get, series) if file]
        relatives = []
        for stream in streams:
            relatives.append(Relatives(self._previous(stream, files), self._master_of(stream)))
            self._by_name.put(_name_key(stream), stream)
            if stream.dtype and stream.dtype.kind == "float":
                self._by_signs.put(hash((stream.dtype.word, _signs(stream))), stream)
        file = {_name_key(stream): stream for stream in streams}
        for at, key in enumerate(series):
            self._by_series.put(key, file, weight=0 if at else len(streams))
        return relatives

    def _previous(self, stream: Stream, files: list[_File]) -> Stream | None:
        key = _name_key(stream)
        found = dict.fromkeys([*(file.get(key) for file in files), self._by_name.get(key)])
        earlier = [each for each in found if each and each.dtype is stream.dtype]
        # The ranks of one step have the same names, so the values have to decide.
        if len(earlier) > 1 and stream.dtype:
            return min(earlier, key=lambda other: _distance(stream, other))
        return earlier[0] if earlier else None

    def _master_of(self, stream: Stream) -> Stream | None:
        """A cast keeps each sign, whatever the two are called."""
        if not stream.dtype or stream.dtype.kind != "float":
            return None
        signs, wider = _signs(stream), [width for width in WIDTHS if width > stream.dtype.word]
        return next(filter(None, (self._by_signs.get(hash((w, signs))) for w in wider)), None)


def _name_key(stream: Stream) -> int:
    return hash((stream.name, stream.dtype))


def _signs(stream: Stream) -> tuple[int, bytes]:
    assert stream.dtype
    width = stream.dtype.word
    return stream.size // width, (np.frombuffer(stream.probe, f"<i{width}") < 0).tobytes()


def _distance(a: Stream, b: Stream) -> float:
    """About the bits that the differences between their probes would take."""
    assert a.dtype
    if a.size != b.size or len(a.probe) != len(b.probe):
        return np.inf
    ours, theirs = (np.frombuffer(each.probe, f"<i{a.dtype.word}") for each in (a, b))
    return float(np.log2(np.abs((ours - theirs).astype(np.float64)) + 1).sum())
