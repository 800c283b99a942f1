"""What names suggest about a run. A wrong guess here costs space, and nothing else."""

from __future__ import annotations

import math
import re
from typing import Any

from tensorkeep.archiving.tka.listing import Item
from tensorkeep.tools.folders import in_natural_order, step_in

_NUMBER = re.compile(r"[0-9a-f]{16,}|[0-9]+(?:\.[0-9]+)?")  # a long one is some random name


def step_order(item: Item) -> list[tuple[Any, ...]]:
    """A key that sorts the files of each run by step.

    Within one step, larger files come first, so that masters precede their narrower copies.
    Files without a step, such as `last.pt`, follow the others in the order of their times.
    """
    *folders, file = item.name.split("/")
    step = _step_of(file)
    time = item.mtime_ns if step == math.inf else 0
    way = [(_step_of(folder), 0, 0, in_natural_order(folder)) for folder in folders]
    return [*way, (step, -item.size.bit_length(), time, in_natural_order(file))]


def series_of(name: str) -> list[str]:
    """Patterns that the same file of another step may share, the most telling first.

    In `step-20/rank-1.pt`, either number may be the step, and in a name with a metric, several
    change at once. The empty pattern fits any file.
    """
    numbers = list(_NUMBER.finditer(name))[-4:]
    one_free = [f"{name[: each.start()]}*{name[each.end() :]}" for each in numbers]
    one_fixed = [_freed(name[: n.start()]) + n[0] + _freed(name[n.end() :]) for n in numbers]
    return list(dict.fromkeys([*one_free, *one_fixed, _freed(name), name.rpartition("/")[2], ""]))


def _freed(name: str) -> str:
    return _NUMBER.sub("*", name)


def _step_of(name: str) -> float:
    step, _ = step_in(name)
    return math.inf if step is None else step
