"""Estimates what `archive` would make of some checkpoints, from a few megabytes of them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import Any, NamedTuple

from tensorkeep.archiving.coder import series_of, step_order
from tensorkeep.archiving.tka.contents import Item
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tree.paths import paths_by_storage
from tensorkeep.errors import TensorkeepError
from tensorkeep.files.folders import Folder
from tensorkeep.formats.document import Document
from tensorkeep.formats.opening import open_document
from tensorkeep.values.coding import encoder

_FILES = 4  # that are sampled among the first of their series, and again among the later ones
_SHARE_READ = 0.02  # of a small folder
_BYTES_FOR_A_VALUE = 12  # as a rule, with its bases


class _Sampling(NamedTuple):
    windows: int  # for each file
    values: int  # in each window

    @classmethod
    def of(cls, total: int) -> _Sampling:
        values = int(total * _SHARE_READ) // (2 * _FILES * _BYTES_FOR_A_VALUE)
        windows = min(max(values // 384, 2), 24)
        return cls(windows, min(max(values // windows, 256), 2048))


class FolderFile(NamedTuple):
    path: str  # from the top of the folder
    size: int
    modified: float | None
    is_folder: bool


class _TypedStorage(NamedTuple):
    storage: Storage
    dtype: DType

    @property
    def length(self) -> int:
        return self.storage.nbytes // self.dtype.word

    def window(self, first: int, count: int) -> encoder.Base:
        data = memoryview(bytearray(count * self.dtype.word))
        self.storage.read_into(first * self.dtype.word, data)
        return encoder.Base(data, self.dtype)


def estimate_archived(top: Folder, checkpoints: Sequence[FolderFile]) -> int:
    """Their size in an archive. The cost of this does not grow with their number or their size."""
    first: list[list[FolderFile]] = []  # each with its neighbours after it
    later: list[list[FolderFile]] = []
    newest: dict[str, FolderFile] = {}
    for each in sorted(checkpoints, key=_order):
        series = series_of(each.path)
        earlier = [newest[pattern] for pattern in series if pattern in newest]
        alike = [other for other in dict.fromkeys(earlier) if abs(other.size / each.size - 1) < 0.1]
        (later if alike else first).append([each, *alike[:2]])
        newest.update(dict.fromkeys(series, each))
    sampling = _Sampling.of(sum(each.size for each in checkpoints))
    return round(sum(_estimate(top, group, sampling) for group in (first, later) if group))


def _order(each: FolderFile) -> list[tuple[Any, ...]]:
    name = f"{each.path}/" if each.is_folder else each.path
    return step_order(Item(name, 0, round((each.modified or 0) * 1e9), each.size))


def _estimate(top: Folder, group: list[list[FolderFile]], sampling: _Sampling) -> float:
    sizes = [files[0].size for files in group]
    picks = [index for index, _ in _spread(sizes, _FILES)]
    # Files are alike, so each is sampled at other places. The same ones would repeat one error.
    points = {
        index: [n for n in range(_FILES * sampling.windows) if picks[n % _FILES] == index]
        for index in picks
    }
    shares = (
        _share(top, group[index], points[index], sampling) * picks.count(index) for index in points
    )
    return sum(sizes) * sum(shares) / _FILES


def _share(top: Folder, files: list[FolderFile], points: list[int], sampling: _Sampling) -> float:
    """Of the first file, given its neighbours. What cannot be read is taken not to shrink."""
    with suppress(TensorkeepError, OSError), ExitStack() as stack:
        places = (top.child(f.path or ".") if f.is_folder else top.open(f.path) for f in files)
        document, *others = (stack.enter_context(open_document(place)) for place in places)
        tensors, neighbours = _tensors(document), [_tensors(other) for other in others]
        names, sizes = list(tensors), [each.storage.nbytes for each in tensors.values()]
        if not sizes or document.codec:
            return 1.0
        shares, spread = [], list(_spread(sizes, _FILES * sampling.windows))
        for index, offset in map(spread.__getitem__, points):
            name = names[index]
            bases = [each[name] for each in neighbours if name in each]
            bases += _possible_masters(name, tensors)
            shares.append(_window_share(tensors[name], offset, sampling.values, bases))
        in_tensors = min(sum(sizes) / files[0].size, 1)
        return in_tensors * sum(shares) / len(shares) + 1 - in_tensors
    return 1.0


def _window_share(
    values: _TypedStorage, offset: int, count: int, bases: list[_TypedStorage]
) -> float:
    count = min(count, values.length)
    first = min(offset // values.dtype.word, values.length - count)
    data = values.window(first, count).data
    windows = [base.window(first, count) for base in bases if base.length == values.length]
    return min(encoder.estimate(data, values.dtype, base) for base in [None, *windows]) / len(data)


def _possible_masters(name: str, tensors: dict[str, _TypedStorage]) -> list[_TypedStorage]:
    """Wider tensors that it may be a cast of, going by their order in the file."""
    values, by_dtype = tensors[name], dict[DType, list[_TypedStorage]]()
    for other in tensors.values():
        if other.length == values.length:
            by_dtype.setdefault(other.dtype, []).append(other)
    rank = by_dtype[values.dtype].index(values)
    wider = (group for dtype, group in by_dtype.items() if dtype.word > values.dtype.word)
    return [group[rank] for group in wider if rank < len(group)]


def _tensors(document: Document) -> dict[str, _TypedStorage]:
    paths = paths_by_storage(document.tree)
    return {
        paths[storage][0]: _TypedStorage(storage, views[0].dtype)
        for storage, views in document.table.by_storage().items()
        if views and storage in paths and not views[0].is_meta and views[0].nbytes
    }


def _spread(sizes: list[int], count: int) -> Iterator[tuple[int, int]]:
    """One point in each of `count` equal parts of things laid end to end: which thing, and where.

    The golden ratio keeps the points from falling in step with layers of equal size.
    """
    starts = list(accumulate(sizes, initial=0))
    for part in range(count):
        position = int((part + (0.5 + part * 0.618) % 1) * starts[-1] / count)
        index = bisect_right(starts, position) - 1
        yield index, position - starts[index]
