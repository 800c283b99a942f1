"""What names suggest about a run. A wrong guess here costs space, and nothing else."""

from __future__ import annotations

import math
import re
from typing import Any

from tensorkeep.formats.tka.listing import Item

_NUMBER = re.compile(r"[0-9a-f]{16,}|[0-9]+(?:\.[0-9]+)?")  # a long one is some random name
_DIGITS = re.compile(r"([0-9]{1,18})")
_STEPS = [
    re.compile(rf"{word}[-_=]?([0-9]{{1,18}})", re.IGNORECASE)
    for word in (r"(?:steps?|iter(?:ation)?|updates?)", "epoch", "")
]


def step_order(item: Item) -> list[tuple[Any, ...]]:
    """A key that sorts the files of each run by step.

    Within one step, larger files come first, so that masters precede their narrower copies.
    Files without a number, such as `last.pt`, follow the others in the order of their times.
    """
    *folders, file = item.name.split("/")
    time = 0 if _DIGITS.search(file) else item.mtime_ns
    steps = [(_step_in(folder), 0, 0, _natural(folder)) for folder in folders]
    return [*steps, (_step_in(file), -item.size.bit_length(), time, _natural(file))]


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


def _step_in(name: str) -> float:
    return next((int(found[1]) for step in _STEPS if (found := step.search(name))), math.inf)


def _natural(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(_DIGITS.split(name))]
