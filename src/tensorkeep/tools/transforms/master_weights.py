"""Proves, value by value, that master weights are a more precise copy of a file's weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from math import prod

import numpy as np

from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.values.cast import rounded
from tensorkeep.values.stream import PIECE, Array, Values, Workload

_HEAD = 4  # elements by which a weight is looked up
_MOST_TRIED = 8  # of the weights that begin alike
_MOST_PADDING = 1024  # zeros that may end a flat buffer


class StoredWeights:
    """The weights that a checkpoint has outside its optimizers."""

    def __init__(self, weights: Iterable[Node]) -> None:
        self._weights = dict.fromkeys(filter(_is_comparable, weights))
        self._workload = Workload({weight.storage for weight in self._weights})

    def hold(self, masters: Sequence[Node]) -> bool:
        """Whether each of `masters`, once rounded, is one weight or several laid end to end.

        Tensors that all hold one value prove nothing: any two fresh biases are equal.
        """
        others = [master for master in masters if not self._has(master)]
        if not (self._weights and all(map(_is_comparable, others))):
            return False
        is_telling = len(others) < len(masters) or any(map(_varies, others))
        return is_telling and all(map(self._cover, others))

    def _has(self, master: Node) -> bool:
        return type(master) is Tensor and master in self._weights

    def _cover(self, master: Tensor) -> bool:
        values, start = Values(master), 0
        while start < values.size:
            tried = islice(self._candidates(values, start), _MOST_TRIED)
            weight = next((each for each in tried if self._equals(each, values, start)), None)
            if weight is None:
                is_short = start > 0 and values.size - start <= _MOST_PADDING
                return is_short and not values.read(start, values.size).any()
            start += prod(weight.shape)
        return True

    def _candidates(self, values: Values, start: int) -> Iterator[Tensor]:
        """The weights that begin as `values` do from `start` on, and fit there. Longest first."""
        head, room = values.read(start, start + _HEAD), values.size - start
        for count in range(len(head), 0, -1):
            for dtype, by_head in self._index.items():
                alike = by_head.get(_as(head[:count], dtype).tobytes(), ())
                yield from (weight for weight in alike if prod(weight.shape) <= room)

    @cached_property
    def _index(self) -> dict[DType, dict[bytes, list[Tensor]]]:
        index: dict[DType, dict[bytes, list[Tensor]]] = defaultdict(dict)
        for weight in sorted(self._weights, key=lambda weight: -prod(weight.shape)):
            head = Values(weight).read(0, _HEAD).tobytes()
            index[weight.dtype].setdefault(head, []).append(weight)
        return index

    def _equals(self, weight: Tensor, master: Values, start: int) -> bool:
        self._workload.spend([weight])
        stored = Values(weight)
        for at in range(0, stored.size, PIECE):
            piece = stored.read(at, at + PIECE)
            expected = _as(master.read(start + at, start + at + len(piece)), weight.dtype)
            if piece.tobytes() != expected.tobytes():
                return False
        return True


def _is_comparable(node: Node) -> bool:
    """Eight bits are too few to stand in for a master weight."""
    if type(node) is not Tensor or node.is_meta:
        return False
    is_wide_float = node.dtype.kind == "float" and node.dtype.itemsize > 1
    return is_wide_float and 0 < node.nbytes <= node.storage.nbytes


def _varies(tensor: Tensor) -> bool:
    piece = Values(tensor).read(0, PIECE)
    return bool(np.any(piece != piece[0]))


def _as(values: Array, dtype: DType) -> Array:
    return values if values.dtype == dtype.numpy else rounded(values, dtype)
