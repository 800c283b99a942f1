"""Reads a run, on a disk, at a URL or in an archive, and chooses among its steps."""

from __future__ import annotations

import posixpath
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal

from tensorkeep.core.progress import Meter
from tensorkeep.errors import (
    CorruptError,
    FormatError,
    UsageError,
    about,
    listing,
)
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.files.sources import Source
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.opening import open_content
from tensorkeep.interop.paths import open_place
from tensorkeep.runs.finding import file_steps, steps_in
from tensorkeep.runs.series import settled
from tensorkeep.runs.step import Step

Wanted = int | Literal["latest", "best"]
_DEEPEST_RUN = 8  # folders below the one that was named


@dataclass
class Run:
    name: str
    steps: list[Step]  # oldest first, folder by folder
    is_archived: bool
    top: Folder | None = None  # unless a file was named

    def check(self) -> None:
        """Read every step in full."""
        meter = Meter(sum(step.nbytes for step in self.steps), "checking")
        for step in self.steps:
            with meter.part(step.nbytes):
                step.check()

    def latest(self) -> Step | None:
        """The newest step that is sound and finite, read in full. None if none was finished."""
        candidates = self._one_run([step for step in self.steps if step.status == "sound"])
        for step in reversed(candidates):
            if step.check():
                self._require_order(step, candidates)
                return step
        if faults := [
            step for step in reversed(self.steps) if step.status not in ("sound", "unfinished")
        ]:
            causes = "; ".join(f"{places.base_name(s.place)}: {s.cause}" for s in faults[:3])
            raise CorruptError(
                f"none of its finished steps is sound ({causes})",
                "Fetch or recover one. To start again from nothing, move them away",
                file=self.name,
            )
        return None

    def choose(self, wanted: Wanted) -> Step:
        """A sound step, read in full."""
        if wanted == "latest":
            found = [step] if (step := self.latest()) else []
        elif wanted == "best":
            found = self._one_run(self._best())
        elif type(wanted) is int:
            found = self._one_run([step for step in self.steps if step.number == wanted])
        else:
            raise UsageError(f"step is 'latest', 'best' or a number, not {wanted!r:.80}")
        if not found:
            numbers = [str(step.number) for step in self.steps if step.is_finished]
            lack = {"latest": "has no finished step", "best": "records no best step"}
            raise UsageError(
                f"it {lack.get(str(wanted), f'has no step {wanted}')}",
                f"Choose by number: it has {', '.join(numbers[-20:])}" if numbers else "",
                file=self.name,
            )
        for step in reversed(found):
            if step.check():
                return step
        raise CorruptError(
            f"the step is {found[-1].status}: {found[-1].cause}",
            "Choose another",
            file=places.name_of(found[-1].place),
        )

    def _best(self) -> list[Step]:
        """The one that the newest step names, or else those that are called so."""
        finished = self._one_run([step for step in self.steps if step.is_finished])
        named = next((s.names_as_best[0] for s in reversed(finished) if s.names_as_best), "")
        if not named:
            return [step for step in self.steps if step.is_best]
        if found := [step for step in self.steps if posixpath.basename(step.path) == named]:
            return found
        raise UsageError(f"its best step, {named!r}, is gone", "Choose another", file=self.name)

    def _one_run(self, steps: list[Step]) -> list[Step]:
        """Beside a run that can be resumed, exports and averaged weights are not meant."""
        if lines := {_line(step) for step in steps if step.has_optimizer}:
            steps = [s for s in steps if s.has_optimizer or (_line(s) in lines and not s.name.role)]
        by_folder = {step.parent: step.path for step in steps}
        by_line = {_line(step): step.path for step in steps if not step.name.role}
        by_last = {_line(s): s.path for s in steps if s.name.role != "best" and s.name.stem}
        for several in (each for each in (by_folder, by_line, by_last) if len(each) > 1):
            raise UsageError(
                f"it holds several runs, with steps such as {listing(several.values(), 4)}",
                "Name the folder of one, or its files by a pattern such as 'runs/adam_*.pt'",
                file=self.name,
            )
        return steps

    def _require_order(self, newest: Step, steps: list[Step]) -> None:
        for other in steps:
            if other is not newest and other.status == "sound" and not newest.evidence(other):
                raise UsageError(
                    f"nothing in {other.path!r} and {newest.path!r} says which is the later",
                    "Name the one that you mean",
                    file=self.name,
                )


def _line(step: Step) -> tuple[str, str]:
    """Equal for the steps that are known to come from one run."""
    return step.parent, step.series[-1].settings if step.layout.one_run else step.name.stem


@contextmanager
def read_run(place: str, *, nested: bool = False) -> Iterator[Run]:
    """The steps in a folder, or else in the folders below it. With `nested`, both.

    No tensor is read. The place of one step gives a run of only that.
    """
    with about(places.name_of(place)):
        with _folder_at(place) as folder:
            if folder is not None:
                yield run_in(folder, place, nested=nested)
                return
        with _folder_at(at := places.parent(place)) as beside:
            assert beside
            steps = file_steps(beside, at, "", [places.base_name(place)])
            yield Run(places.name_of(place), settled(beside, steps), beside.archive is not None)


@contextmanager
def _folder_at(place: str) -> Iterator[Folder | None]:
    """None for a file, unless that is an archive of a folder."""
    content: Folder | Source | Document | None = open_place(place)
    if isinstance(content, Source):
        try:
            content = open_content(content, ReadOptions())
        except (CorruptError, FormatError):
            content = None
    with closing(content) if content else nullcontext():
        yield content if isinstance(content, Folder) else None


def run_in(top: Folder, place: str, *, nested: bool = False) -> Run:
    """As `read_run`, for a folder that is open."""
    if top.whole() is not top:  # a pattern
        place = places.parent(place)
    steps: list[Step] = []
    seen = top.enclosing()
    waiting = deque([(top, place, "")])
    while waiting:
        folder, at, path = waiting.popleft()
        try:
            found, others = steps_in(folder, at, path)
            found = settled(folder, found)
        except (FileNotFoundError, PermissionError):
            if folder is top:
                raise
            continue
        steps += found
        if (nested or not found) and path.count("/") < _DEEPEST_RUN:
            for entry in others:
                if entry.identity is None or entry.identity not in seen:
                    seen.add(entry.identity)
                    below = places.child(at, entry.name), posixpath.join(path, entry.name)
                    waiting.append((folder.child(entry), *below))
    return Run(top.name, steps, top.archive is not None, top)
