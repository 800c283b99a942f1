"""Whether the shapes in a parameter's saved state can be that parameter's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import combinations
from math import prod
from typing import Any

from torch import optim
from torch.nn.parameter import is_lazy

from tensorkeep.training.optimizer.matching import LiveSlot, SavedSlot
from tensorkeep.training.optimizer.reuse import tensors_in
from tensorkeep.training.optimizer.state import SCALARS, TORCH_KEYS, is_torchs
from tensorkeep.training.optimizer.wrappers import live_state

Shapes = Mapping[str, list[int]]  # by their paths in one parameter's state


class ShapeCheck:
    """Refuses what is known to be wrong, and lists in `doubts` what it cannot account for."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.doubts: list[str] = []
        self._optimizer = optimizer

    def misfit(self, live: LiveSlot, saved: SavedSlot, state: Any) -> str | None:
        """Why the state cannot be this parameter's, if there is a reason."""
        if is_lazy(live.parameter):
            return None
        shape, recorded = list(live.parameter.shape), saved.facts.get("shape")
        if recorded is not None and list(recorded) != shape:
            return f"{live.label!r} has shape {shape}, but was saved with {list(recorded)}"
        shapes = _shapes(state)
        if isinstance(self._optimizer, optim.LBFGS):  # its state is of all parameters, end to end
            parameters = self._optimizer.param_groups[0]["params"]
            shape = [sum(each.numel() * (1 + each.is_complex()) for each in parameters)]
        if is_torchs(self._optimizer):
            wrong = _wrong_for_torch(shapes, shape)
        else:
            wrong = self._wrong_for_others(live, shapes, shape) if recorded is None else []
        if not wrong:
            return None
        return (
            f"{live.label!r} needs state for shape {shape}, but {wrong[0]} has {shapes[wrong[0]]}"
        )

    def _wrong_for_others(self, live: LiveSlot, shapes: Shapes, shape: list[int]) -> list[str]:
        own = _shapes(live_state(self._optimizer).get(live.parameter))
        rank = self._optimizer.param_groups[live.group].get("rank")
        wrong = []
        for key, found in shapes.items():
            if found == own.get(key):
                continue
            if key in own and _is_row_or_column(key):  # the live state shows the orientation
                wrong.append(key)
            elif _is_factor(found, shape) or _is_projection(found, shape, rank):
                continue
            elif shape in shapes.values() or not prod(found):
                continue  # state of the right shape vouches for the rest, such as its scales
            elif own.get(key) == shape or _is_wrong(key, found, shape, rank):
                wrong.append(key)
            else:
                self.doubts.append(f"{live.label}.{key}")
        return wrong


def _shapes(state: Any) -> Shapes:
    return {
        key: list(tensor.shape)
        for key, tensor in tensors_in(state)
        if tensor.ndim and not (key in SCALARS and tensor.numel() == 1)
    }


def _wrong_for_torch(shapes: Shapes, shape: list[int]) -> list[str]:
    """Keys that are not torch's are the program's own, and may have any shape."""
    factors = {"row_var": [*shape[:-1], 1], "col_var": [*shape[:-2], 1, *shape[-1:]]}
    return [
        key
        for key, found in shapes.items()
        if key.partition(".")[0] in TORCH_KEYS and found != factors.get(key, shape)
    ]


def _is_row_or_column(key: str) -> bool:
    return not {"row", "col"}.isdisjoint(re.split("[._]", key))


def _is_wrong(key: str, found: list[int], shape: list[int], rank: object) -> bool:
    """For a shape that is no factor or projection, whether the state says that it has to be."""
    if _is_row_or_column(key):
        return prod(shape) % prod(found) != 0
    return len(found) == len(shape) and (key in TORCH_KEYS or (len(shape) == 2 and rank in found))


def _is_factor(found: list[int], shape: list[int]) -> bool:
    """Whether it could be `shape` with axes reduced or merged, or a square for one axis."""
    counts = [count for count in found if count != 1]
    axes = iter(shape)
    if all(count in axes for count in counts):  # in the same order
        return True
    merged = {prod(shape[start:end]) for start, end in combinations(range(len(shape) + 1), 2)}
    if len(counts) == 1 or (len(counts) == 2 and counts[0] == counts[1]):
        return counts[0] in merged
    return len(found) != len(shape) and prod(found) == prod(shape)


def _is_projection(found: list[int], shape: list[int], rank: object) -> bool:
    """Only the group's `rank` tells low-rank state from that of a layer that has been resized."""
    if not isinstance(rank, int) or len(shape) != 2:
        return False
    rank = min(rank, *shape)
    return any(found in ([rank, count], [count, rank]) for count in shape)
