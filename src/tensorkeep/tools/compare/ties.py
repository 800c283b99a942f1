"""Finds tensors that share memory in one tree and not in another.

Only bytes in common count. Views that merely lie side by side in one storage cannot be told from
separate tensors by reading or writing them, and formats without storages do not keep that.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor

_NEIGHBOURS = 8  # tried for each tensor, which keeps the work linear
_MOST_WORK = 10_000  # for numpy's exact test, which is NP-hard in general


def lost_ties(
    before: Mapping[str, AnyTensor], after: Mapping[str, AnyTensor]
) -> Iterator[tuple[str, str]]:
    """Pairs of paths that overlap only `before`. Both mappings have the same paths."""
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
        return np.shares_memory(_outline(one), _outline(other), max_work=_MOST_WORK)  # type: ignore[arg-type]
    except (RuntimeError, ValueError, OverflowError):
        return None


def _outline(box: Box) -> Any:
    """An array over no real memory. Only its addresses are ever looked at."""
    shape, strides = zip(*box.dims, (box.run, 1), strict=True)
    facts = {"data": (1 + box.start, True), "shape": shape, "strides": strides, "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__={**facts, "version": 3}))
