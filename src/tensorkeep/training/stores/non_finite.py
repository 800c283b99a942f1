"""Finds the tensors of a snapshot that hold a NaN or an infinity, from their bits."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.core.tree.paths import paths_by_storage

# The bits of infinity. Without the sign, every finite number is below that and every NaN above.
_INFINITY = {
    "float8_e5m2": 0x7C,
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    **dict.fromkeys(("float32", "complex64"), 0x7F80 << 16),
    **dict.fromkeys(("float64", "complex128"), 0x7FF0 << 48),
}
_CHUNK = 1 << 20  # small enough to stay in the cache between the passes over it


@dataclass(frozen=True)
class NonFinite:
    """The paths of such tensors."""

    nan: frozenset[str] = frozenset()
    infinite: frozenset[str] = frozenset()

    @property
    def count(self) -> int:
        return len(self.nan | self.infinite)

    @classmethod
    def among(cls, trees: Iterable[tuple[str, Node]]) -> NonFinite:
        nan: set[str] = set()
        infinite: set[str] = set()
        for name, tree in trees:
            excesses = {view: _excess(view) for view in Table.of(tree).views}
            found = {view: excess for view, excess in excesses.items() if excess >= 0}
            paths = paths_by_storage({name: tree}) if found else {}
            for view, excess in found.items():
                (nan if excess else infinite).add(paths.get(view.storage, [name])[0])
        return cls(frozenset(nan), frozenset(infinite))

    @classmethod
    def joined(cls, parts: list[NonFinite]) -> NonFinite:
        nan = frozenset(path for part in parts for path in part.nan)
        return cls(nan, frozenset(path for part in parts for path in part.infinite))


def _excess(tensor: Tensor) -> int:
    """Negative if all values are finite, 0 if there is an infinity, and positive for a NaN."""
    infinity, word = _INFINITY.get(tensor.dtype.name), tensor.dtype.word
    if infinity is None or tensor.is_meta:
        return -1
    largest = 0
    for chunk in tensor.row_major().chunks(_CHUNK):
        bits = np.frombuffer(chunk, f"u{word}")
        bits &= np.iinfo(bits.dtype).max >> 1
        largest = max(largest, int(bits.max()))
    return largest - infinity
