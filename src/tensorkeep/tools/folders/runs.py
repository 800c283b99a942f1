"""Tells from their paths which checkpoints are of one run, and which of those are the newest."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from tensorkeep.core.tree.keys import OWN_KEY
from tensorkeep.core.tree.nodes import is_tensor
from tensorkeep.core.tree.paths import walk
from tensorkeep.formats.document import Document
from tensorkeep.formats.search import Found
from tensorkeep.tools.transforms.optimizers import OptimizerState

_STEP_WORD = r"(?<![a-z])(?:steps?|iter(?:ation)?s?|updates?|ba)"
_EPOCH_WORD = r"(?<![a-z])(?:epochs?|ep|checkpoint|ckpt|snapshot)"
_STEP_FOLDER = re.compile(rf"(?:{_STEP_WORD}|{_EPOCH_WORD})[-_=]?\d+$", re.IGNORECASE)
# The first pattern that matches gives the step. A number with a fraction is a metric.
_STEP = [
    re.compile(rf"{_STEP_WORD}[-_=]?(\d{{1,18}})", re.IGNORECASE),
    re.compile(rf"{_EPOCH_WORD}[-_=]?(\d{{1,18}})", re.IGNORECASE),
    re.compile(r"(?:^|[-_])(\d{1,18})(?:_steps)?(?=(?:\.[a-z]\w*)*$)", re.IGNORECASE),
]
_METRIC = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")
# These tell apart files that were written side by side, and not one after another.
_VARIANT = re.compile(
    r"(?<![a-z])(?:seed|rank|fold|run|trial|version|exp|shard|part|stage|layer|lr)[-_=]?[\d.e-]*\d",
    re.IGNORECASE,
)


class Position(NamedTuple):
    """Where a checkpoint stands in its run."""

    run: str  # the path of the run's folder
    series: Hashable  # equal for the files of a run that replace one another
    step: int | None
    modified: float | None
    serial: int  # a Checkpointer counts its saves; 0 for other files


def position_of(found: Found) -> Position:
    """A folder named for a step belongs to the run above it. Any other folder is a run."""
    steps = found.path.split("/")
    numbered = [at for at, name in enumerate(steps[:-1]) if _STEP_FOLDER.search(name)]
    at = numbered[-1] if numbered else len(steps) - 1
    run, name, below = "/".join(steps[:at]), steps[at], tuple(steps[at + 1 :])
    variants = tuple(_VARIANT.findall(name))
    step, pattern = step_in(_VARIANT.sub("", name))
    modified = max((file.modified for file in found.files if file.modified), default=None)
    kind = _layout(found) if step is None else (pattern, below)
    return Position(run, (run, variants, kind), step, modified, _serial(found))


def superseded(positions: Iterable[tuple[str, Position]]) -> set[str]:
    """The paths of those that have a later one in their series, by step or else by time."""
    series: dict[Hashable, list[tuple[float, int, str]]] = {}
    for path, position in positions:
        when = position.modified if position.step is None else position.step
        if when is not None:
            series.setdefault(position.series, []).append((when, position.serial, path))
    older = set()
    for members in series.values():
        last_serial = -1  # among the later ones
        for _, tied in groupby(sorted(members, reverse=True), key=itemgetter(0)):
            serials = {path: serial for _, serial, path in tied}
            # After a rollback, a higher step that was saved earlier has been abandoned.
            older |= {path for path, serial in serials.items() if serial <= last_serial}
            last_serial = max(last_serial, *serials.values())
    return older


def has_optimizer(document: Document) -> bool:
    return any(used.use == "optimizer" for used in OptimizerState(document.tree).used)


def step_in(name: str) -> tuple[int | None, str]:
    """The step, and the name without what changes from step to step."""
    name = _METRIC.sub("#", name)
    matches = [found for pattern in _STEP if (found := pattern.search(name))]
    spans = {found.span(1) for found in matches}
    pattern = re.sub(r"\d+", lambda number: "#" if number.span() in spans else number[0], name)
    return (int(matches[0][1]) if matches else None), pattern


def _serial(found: Found) -> int:
    tree = found.document.tree if found.document else None
    own = tree.get(OWN_KEY) if isinstance(tree, dict) else None
    serial = own.get("serial") if isinstance(own, dict) else None
    return max(serial, 0) if type(serial) is int else 0


def _layout(found: Found) -> Hashable:
    """Without a number, only the same tensors show that best.pt and last.pt are of one model."""
    visits = walk(found.document.tree) if found.document else ()
    return hash(tuple((v.path, v.value.shape) for v in visits if is_tensor(v.value)))
