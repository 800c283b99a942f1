"""What a Checkpointer records with each step, and which steps its rollbacks have abandoned."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tensorkeep.core.tree.keys import OWN_KEY
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import FormatError, TensorkeepError, UsageError
from tensorkeep.files.sources import Source

STEP_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})(\.pt)?")
RECORD_NAME = re.compile(r"rollback-[0-9a-f]{16}\.json")
_VERSION = 1
OWN_FIELDS: tuple[str, ...]
OWN_FIELDS = ("version", "id", "objects", "rollbacks", "non_finite", "serial", "abandoned")
OWN_FIELDS += ("ranking", "dropped")  # which older steps lack
SERIAL, DROPPED = f"{OWN_KEY}.serial", f"{OWN_KEY}.dropped"  # as entries of a folder

# For a checkpoint's id, how often it was abandoned or resumed after that. Odd means abandoned.
# Counts only grow, so records from several folders merge by their maximum, without any clock.
Rollbacks = dict[str, int]
_Step = TypeVar("_Step")


class Ranking(NamedTuple):
    """How a run tells its best steps."""

    metric: str
    mode: str
    keep_best: int

    def best_first(self, headers: Mapping[_Step, Header]) -> list[_Step]:
        """Those that have a number for the metric. Of equals, the earlier is the better."""
        sign, scores = 1 if self.mode == "min" else -1, {}
        for step, header in headers.items():
            value = header.metrics.get(self.metric)
            if isinstance(value, int | float) and not math.isnan(value):
                scores[step] = sign * value
        return sorted(scores, key=scores.__getitem__)

    def kept(
        self, ranked: list[_Step], is_abandoned: Callable[[_Step], bool]
    ) -> tuple[list[_Step], list[_Step]]:
        """The best of all, and the best of those that no rollback has abandoned."""
        live = [step for step in ranked if not is_abandoned(step)]
        return ranked[: self.keep_best], live[: self.keep_best]


@dataclass(frozen=True)
class Header:
    step: int
    metrics: dict[str, Any]
    id: str  # the same in every copy of it, in whatever folder
    objects: tuple[str, ...]  # the names that hold state; the other names are plain values
    rollbacks: Rollbacks | None  # all that were known when it was saved; None from version 0.1.0
    serial: int  # counts the saves in its folder
    abandoned: tuple[int, ...]  # serials, which is how 0.1.0 records a rollback
    non_finite: int = 0  # how many tensors of its weights hold a NaN or an infinity
    ranking: Ranking | None = None
    dropped: tuple[str, ...] = ()  # the paths of the optimizer state that it has lost since

    def entries(self) -> dict[str, Any]:
        """As plain data, to stand beside the user's entries."""
        fields = {"version": _VERSION, **vars(self), "ranking": tuple(self.ranking or ())}
        own = {name: fields[name] for name in OWN_FIELDS}
        return {"step": self.step, "metrics": self.metrics, OWN_KEY: own}

    @classmethod
    def of(cls, entries: Any) -> Header | None:
        """The reverse of `entries`, or None if a Checkpointer did not write them."""
        own = entries.get(OWN_KEY) if isinstance(entries, dict) else None
        if not isinstance(own, dict) or "serial" not in own:
            return None
        if own.get("version") != _VERSION:
            raise UsageError("a newer tensorkeep wrote this checkpoint", "Upgrade to restore it")
        try:
            step, serial = int(entries["step"]), int(own["serial"])
            metric, mode, count = own.get("ranking") or ("", "", 0)
            return cls(
                step=step,
                metrics=dict(entries["metrics"]),
                id=str(own.get("id", f"{step}-{serial}")),
                objects=tuple(map(str, own["objects"])),
                rollbacks=checked_rollbacks(own["rollbacks"]) if "rollbacks" in own else None,
                serial=serial,
                abandoned=tuple(map(int, own["abandoned"])),
                non_finite=int(own.get("non_finite", 0)),
                ranking=Ranking(str(metric), str(mode), int(count)) if metric else None,
                dropped=tuple(map(str, own.get("dropped", ()))),
            )
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise FormatError(f"its step and metrics cannot be read ({error!r})") from None


def with_dropped(tree: Node, paths: list[str]) -> Node:
    """A Checkpointer's file says what it has lost, so that a restore can."""
    own = tree.get(OWN_KEY) if paths and isinstance(tree, dict) else None
    if not (isinstance(tree, dict) and isinstance(own, dict) and "serial" in own):
        return tree
    return {**tree, OWN_KEY: {**own, "dropped": tuple(paths)}}


def checked_rollbacks(saved: Any) -> Rollbacks:
    return {str(name): int(count) for name, count in dict(saved).items()}


def read_record(file: Source) -> Rollbacks | None:
    """None if it is damaged. Closes `file`."""
    with closing(file):
        try:
            return checked_rollbacks(json.loads(file.read(0, file.size)))
        except (TensorkeepError, TypeError, ValueError, OverflowError, RecursionError):
            return None


def all_rollbacks(headers: Collection[Header], records: Iterable[Rollbacks]) -> Rollbacks:
    """From the records of a folder and the headers of its steps."""
    merged: Rollbacks = dict.fromkeys(abandoned_by_serial(headers), 1)
    noted: Rollbacks = {}
    for record in (*records, *(header.rollbacks or {} for header in headers)):
        if not record.items() <= noted.items():  # as a rule, it repeats the one before
            noted |= {name: max(count, noted.get(name, 0)) for name, count in record.items()}
    return merged | noted


def abandoned_by_serial(headers: Iterable[Header]) -> set[str]:
    """The ids that version 0.1.0 has abandoned. What an abandoned header lists does not count."""
    old = sorted((h for h in headers if h.rollbacks is None), key=lambda header: -header.serial)
    serials: set[int] = set()
    for header in old:
        if header.serial not in serials:
            serials.update(header.abandoned)
    return {header.id for header in old if header.serial in serials}
