"""Tells single numbers that are bookkeeping, such as a step or a best loss, from weights."""

from __future__ import annotations

import re
from math import prod

from tensorkeep.core.tree.nodes import is_tensor
from tensorkeep.core.tree.paths import Visit

_COUNTER = re.compile(
    r"(^|_)(steps?|epochs?|iters?|iterations?|counts?|counter|updates|seen|tracked)$|^(n|num)_"
)


class Counters:
    """`visit in counters`, for a visit to a tensor."""

    def __init__(self) -> None:
        self._state_dicts: dict[int, bool] = {}

    def __contains__(self, visit: Visit) -> bool:
        tensor, holder = visit.value, visit.child.holder
        is_single = tensor.layout != "nested" and prod(tensor.shape) == 1
        if not is_single or tensor.parameter or visit.child.role == "parameter":
            return False
        if _COUNTER.search(visit.path.rpartition(".")[2]):
            return True
        if tensor.shape or not isinstance(holder, dict):
            return not tensor.shape and visit.parent is not None
        if id(holder) not in self._state_dicts:
            has_weights = any(is_tensor(value) and value.shape for value in holder.values())
            only_tensors = all(is_tensor(value) or value is None for value in holder.values())
            is_state_dict = hasattr(holder, "_metadata") or (has_weights and only_tensors)
            self._state_dicts[id(holder)] = is_state_dict
        return visit.child.role != "buffer" and not self._state_dicts[id(holder)]
