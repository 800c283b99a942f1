"""What `archive` takes of a folder whose job may still be running, and what it may then remove."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

from tensorkeep.archiving.originals import UNFINISHED, Originals
from tensorkeep.core.tree.selection import Matcher
from tensorkeep.runs import retention
from tensorkeep.runs.layouts import POINTERS
from tensorkeep.runs.step import Step


def exclusions(patterns: str | Iterable[str]) -> Matcher:
    """As in tar, a pattern may begin at any depth, and a folder stands for all below it."""
    given = [patterns] if isinstance(patterns, str) else patterns
    bare = (each.removeprefix("./").rstrip("/") for each in given)
    return Matcher([form for each in bare for form in (each, f"*/{each}")], "/")


class OlderSteps:
    """The steps that `prune --keep-last` would delete, but for the unfinished and the damaged."""

    def __init__(self, steps: list[Step], keep_last: int) -> None:
        self.plan = retention.plan(steps, retention.Policy(keep_last))
        faults = {s: f"it is {s.status}: {s.cause}" for s in steps if not s.is_finished}
        self._reasons = self.plan.reasons | faults
        self.staying = {step.path: self._reasons[step] for step in steps if step in self._reasons}
        self._steps = {
            path: step
            for step in steps
            for path in ([step.path] if step.is_folder else step.paths_from_top)
        }

    def __contains__(self, name: str) -> bool:
        step = self._step_of(name)
        return step is not None and step not in self._reasons

    def narrow(self, originals: Originals) -> None:
        """Leave out the other steps and what points to them. Logs and configs are still copied."""
        for name, original in list(originals.by_name.items()):
            is_pointer = original.item.is_link or posixpath.basename(name) in POINTERS
            is_left = self._step_of(name) or is_pointer or UNFINISHED.search(name)
            if is_left and name not in self:
                del originals.by_name[name]

    def _step_of(self, name: str) -> Step | None:
        while name and name not in self._steps:
            name = posixpath.dirname(name)
        return self._steps.get(name)
