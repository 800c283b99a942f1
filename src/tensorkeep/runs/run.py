"""Finds the steps of a run, on a disk, at a URL or in an archive, and puts them in order."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cmp_to_key, reduce
from typing import Literal

from tensorkeep.core.progress import Meter
from tensorkeep.errors import (
    CorruptError,
    EmptyFileError,
    FormatError,
    TruncatedError,
    UsageError,
    about,
    listing,
)
from tensorkeep.files import places
from tensorkeep.files.folders import Entry, Folder, files_below
from tensorkeep.files.sources import Source
from tensorkeep.formats import shards
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.folders import RecordingFolder, pattern_of
from tensorkeep.formats.opening import open_content
from tensorkeep.formats.wrong_files import likely_checkpoints
from tensorkeep.interop.archives.paths import open_place
from tensorkeep.interop.search import Found, find_checkpoints
from tensorkeep.runs import header, layouts, manifest
from tensorkeep.runs.layouts import layout_of, matching
from tensorkeep.runs.names import StepName, compare, in_natural_order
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
        if several := next((each for each in (by_folder, by_line) if len(each) > 1), None):
            raise UsageError(
                f"it holds several runs, with steps such as {listing(several.values(), 4)}",
                "Name the folder of one, or its files by a pattern such as 'runs/adam_*.pt'",
                file=self.name,
            )
        return steps

    def _require_order(self, newest: Step, steps: list[Step]) -> None:
        for other in steps:
            if other is not newest and other.status == "sound" and not [*newest.evidence(other)]:
                raise UsageError(
                    f"nothing in {other.path!r} and {newest.path!r} says which is the later",
                    "Name the one that you mean",
                    file=self.name,
                )


def _line(step: Step) -> tuple[str, str]:
    """Equal for the steps that are known to come from one run."""
    return step.parent, "" if step.layout.one_run or step.name.role else step.name.pattern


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
            steps = _file_steps(beside, at, "", [places.base_name(place)])
            yield Run(places.name_of(place), _settled(beside, steps), beside.archive is not None)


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
            found, others = _steps_in(folder, at, path)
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


def _steps_in(folder: Folder, place: str, path: str) -> tuple[list[Step], list[Entry]]:
    """The steps directly in a folder, and its other folders."""
    entries = [entry for entry in folder.entries() if not _is_hidden(entry.name)]
    if not path and (own := _folder_step(folder, place, "")):
        return _settled(folder, _read([own])), []
    real = {entry.identity for entry in entries if not entry.is_link} - {None}
    linked_to = {entry.identity for entry in entries if entry.is_link} & real
    entries = [entry for entry in entries if not (entry.is_link and entry.identity in real)]
    steps, others = [], []
    for entry in entries:
        if entry.kind == "folder":
            below = places.child(place, entry.name), posixpath.join(path, entry.name)
            with suppress(FileNotFoundError):  # as a running job deletes old ones
                if step := _folder_step(folder.child(entry), *below):
                    steps.append(step)
                else:
                    others.append(entry)
    names = likely_checkpoints(entry.name for entry in entries if entry.kind == "file")
    if shards.is_model_folder(names):
        names = [name for name in names if StepName.of(name).is_labelled]
    steps = _read(steps) + _file_steps(folder, place, path, names)
    by_name = {entry.name: entry for entry in entries}
    for step in steps:
        if own_entry := by_name.get(posixpath.basename(step.path)):
            step.is_link, step.is_linked_to = own_entry.is_link, own_entry.identity in linked_to
    return _settled(folder, steps), others


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or ".tensorkeep-" in name


def _folder_step(folder: Folder, place: str, path: str) -> Step | None:
    """A folder is a step if its name says so, or if it holds a trainer's state."""
    name, entries = StepName.of(places.base_name(place)), folder.entries()
    names = [entry.name for entry in entries]
    layout = layout_of(names)
    folders = (e.name for e in entries if e.kind == "folder" and StepName.of(e.name).is_labelled)
    inner: Iterable[StepName] = map(StepName.of, {*likely_checkpoints(names), *folders})
    # Without a layout to say otherwise, model_2.pt and last.pt are steps too.
    inner = (n for n in inner if n.is_labelled or (not layout and (n.counters or n.role)))
    is_wrapper = layout is layouts.TRAINER and "latest" in names  # of DeepSpeed's global_step7
    if not is_wrapper and any(each.counters != name.counters for each in inner):
        return None  # it is a run, though a Trainer leaves its final state there too
    # A Trainer's final model, or one from the Hub, has the marks too.
    has_state = layout and (layout is not layouts.TRAINER or matching(layout.optimizer, names))
    if not (name.is_labelled or has_state or manifest.NAME in names):
        return None
    files = [file for file in files_below(folder, entries) if ".tensorkeep-" not in file.name]
    below = (
        part for f in files if manifest.holds_tensors(f.name) for part in f.name.split("/")[1:]
    )
    if not layout and any(StepName.of(part).is_labelled for part in below):
        return None  # as in from_step500/checkpoints/epoch_1.pt
    step = Step(place, path, folder, files, is_folder=True, name=name)
    step.layout = layout_of(step.paths) or layouts.LOOSE
    return step


def _read(steps: list[Step]) -> list[Step]:
    """A step that was cut short before its mark is of the layout of those named like it."""
    marked = {s.name.pattern: s.layout for s in steps if s.layout is not layouts.LOOSE}
    known = []
    for step in steps:
        if step.layout is layouts.LOOSE and step.name.pattern in marked:
            step.layout = marked[step.name.pattern]
        elif step.layout is layouts.LOOSE and len(steps) == 1 and _begins_trainer_run(step):
            step.layout = layouts.TRAINER
        with suppress(FileNotFoundError):
            step.read_structure()
            known.append(step)
    # Folders of pictures or logs are named for steps too.
    series = {s.name.pattern for s in known if s.has_weights or s.status != "sound"}
    for step in known:
        if not step.has_weights and step.layout is layouts.LOOSE:
            step.fail("unfinished", "it lacks the weights")
    return [s for s in known if s.name.pattern in series or s.layout is not layouts.LOOSE]


def _begins_trainer_run(step: Step) -> bool:
    written = list(filter(manifest.holds_tensors, step.paths))
    is_named = matching(layouts.TRAINER_STEP, [places.base_name(step.place)])
    # Named by itself, a lone model is one that `save_pretrained` wrote.
    is_export = not step.path and written and "optimizer.pt" not in written
    return bool(is_named) and not is_export and matching(layouts.TRAINER_START, written) == written


def _file_steps(folder: Folder, place: str, path: str, names: list[str]) -> list[Step]:
    """An optimizer's file, such as optimizer_5.pt, belongs to the model of the same number."""
    steps = []
    for found in find_checkpoints(RecordingFolder(folder, names)) if names else ():
        if found.is_checkpoint and found.files and "/" not in found.path:
            name = found.path or pattern_of([file.name for file in found.files])
            at = places.child(place, name)
            step = Step(
                at, posixpath.join(path, name), folder, found.files, False, StepName.of(name)
            )
            _learn_file(step, found)
            steps.append(step)
    models = {step.name.counters: step for step in steps if step.has_weights}
    of_models = {step.name.pattern for step in steps if step.has_weights}
    of_optimizers = {step.name.pattern for step in steps if step.has_optimizer} - of_models
    for part in steps:
        if part.name.pattern in of_optimizers and (model := models.get(part.name.counters)):
            model.absorb(part)
    return [
        step
        for step in steps
        if step.has_weights or (step.status != "sound" and step.name.pattern not in of_optimizers)
    ]


def _learn_file(step: Step, found: Found) -> None:
    """A file with a number of its own replaced nothing, so if it ends early, its save did."""
    is_cut = isinstance(found.error, TruncatedError | EmptyFileError)
    if is_cut and step.name.counters and not header.STEP_NAME.fullmatch(found.path):
        step.fail("unfinished", "it lacks its end")
    step.learn(found)


def _settled(folder: Folder, steps: list[Step]) -> list[Step]:
    """In order, and with all that the steps of one folder tell of each other."""
    if any(step.number is not None for step in steps):  # then final.pt is a model, and no step
        steps = [s for s in steps if s.number is not None or s.has_optimizer or s.status != "sound"]
    _note_rollbacks(folder, steps)
    steps.sort(
        key=lambda step: (step.name.counters, step.has_optimizer, in_natural_order(step.path))
    )
    steps.sort(key=cmp_to_key(_order))
    series: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        step.series = series[step.name.pattern]
        step.series.append(step)
    for members in series.values():
        _note_unfinished(folder, members)
    finished = [step for step in steps if step.is_finished]
    best = next((step.names_as_best for step in reversed(finished) if step.names_as_best), [])
    for step in steps:
        step.is_best |= posixpath.basename(step.path) in best or step.name.role == "best"
    return steps


def _order(a: Step, b: Step) -> int:
    """Without evidence, this only arranges a listing."""
    if signs := list(a.evidence(b)):
        return next(filter(None, signs), 0) or compare(int(a.resumable), int(b.resumable))
    return compare(*((step.number is None, step.number or 0) for step in (a, b)))


def _note_rollbacks(folder: Folder, steps: list[Step]) -> None:
    if headers := [step.header for step in steps if step.header]:
        names = filter(header.RECORD_NAME.fullmatch, folder.names())
        records = [header.read_record(folder.open(name)) for name in names]
        rollbacks = header.all_rollbacks(headers, filter(None, records))
        for step in steps:
            step.is_abandoned = bool(step.header and rollbacks.get(step.header.id, 0) % 2)


def _note_unfinished(folder: Folder, series: list[Step]) -> None:
    newest = series[-1]
    if pointer := newest.layout.pointer:
        with suppress(FileNotFoundError, IsADirectoryError), closing(folder.open(pointer)) as file:
            text = file.peek(0, 256).decode(errors="replace").strip()
            named = [s for s in series if text in (posixpath.basename(s.path), str(s.name.number))]
            for step in series[series.index(named[-1]) + 1 :] if named else ():
                step.status = "sound" if step.status == "damaged" else step.status
                step.fail("unfinished", f"it lacks its place in {pointer!r}, which names {text}")
    before = [s for s in series[:-1] if s.is_finished and s.is_folder == newest.is_folder][-2:]
    if before and not newest.has_own_end:
        usual = reduce(set.intersection, map(_kinds_of_files, before))
        if lacking := sorted(usual - _kinds_of_files(newest)):
            newest.fail("unfinished", f"it lacks {listing(lacking, 3)}, which earlier steps have")


def _kinds_of_files(step: Step) -> set[str]:
    """Without their numbers, since the ranks may change. Its own file has a step's whole name."""
    paths: Iterable[str] = step.paths if step.is_folder else step.parts
    kept = (path for path in paths if "/" not in path or manifest.holds_tensors(path))
    return {re.sub(r"\d+", "*", path) for path in kept if not _is_hidden(path)} - {manifest.NAME}
