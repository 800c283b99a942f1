"""Tells which of the files and folders in one folder are steps."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from difflib import SequenceMatcher

from tensorkeep.files import places
from tensorkeep.files.folders import Entry, Folder, files_below
from tensorkeep.formats import shards
from tensorkeep.formats.folders import RecordingFolder, pattern_of
from tensorkeep.formats.wrong_files import likely_checkpoints
from tensorkeep.interop.search import find_checkpoints
from tensorkeep.runs import layouts, manifest
from tensorkeep.runs.layouts import LOOSE, TRAINER, Layout, layout_of, matching
from tensorkeep.runs.names import StepName
from tensorkeep.runs.step import Step


def steps_in(folder: Folder, place: str, path: str) -> tuple[list[Step], list[Entry]]:
    """The steps directly in a folder, in no order, and its other folders."""
    entries = [e for e in folder.entries() if e.name[0] != "." and ".tensorkeep-" not in e.name]
    if not path and (own := _folder_step(folder, place, "")) and (found := _read([own])):
        return found, []
    aliases = _aliases(entries)
    folders = [entry for entry in aliases if entry.kind == "folder"]
    steps: list[Step] = []
    for entry in folders:
        below = places.child(place, entry.name), posixpath.join(path, entry.name)
        with suppress(FileNotFoundError):  # as a running job deletes old ones
            steps += filter(None, [_folder_step(folder.child(entry), *below)])
    names = likely_checkpoints(entry.name for entry in aliases if entry.kind == "file")
    if shards.is_model_folder(names):
        names = [name for name in names if StepName.of(name).is_labelled]
    steps = _without_data(_read(steps) + file_steps(folder, place, path, names))
    by_name = {posixpath.basename(step.path): step for step in steps}
    linked = {file.identity for step in steps for file in step.files if file.is_link} - {None}
    for entry, others in aliases.items():
        if step := by_name.get(entry.name):
            own_files = (file.identity for file in step.files if not file.is_link)
            step.is_link = entry.is_link
            step.is_linked_to = bool(others) or not linked.isdisjoint(own_files)
            step.is_best = any(StepName.of(name).role == "best" for name in (entry.name, *others))
    return steps, [entry for entry in folders if entry.name not in by_name]


def _aliases(entries: list[Entry]) -> dict[Entry, list[str]]:
    """Each file or folder once, with its other names. timm makes model_best a hard link."""
    same: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry in entries:
        same[entry.identity or entry.name].append(entry)
    found = {}
    for links in same.values():
        first, *others = sorted(links, key=lambda e: (e.is_link, not StepName.of(e.name).counters))
        found[first] = [other.name for other in others]
    return found


def _folder_step(folder: Folder, place: str, path: str) -> Step | None:
    """A folder is a step if its name says so, or if it holds a trainer's state."""
    name, entries = StepName.of(places.base_name(place)), folder.entries()
    names = [entry.name for entry in entries]
    layout = layout_of(names)
    if _holds_steps(name, entries, layout):
        return None
    # A Trainer's final model, or one from the Hub, has the marks too.
    has_state = layout and (layout is not TRAINER or matching(layout.optimizer, names))
    is_step = name.is_labelled or has_state or manifest.NAME in names
    if not (is_step or name.is_bare or place.rstrip("/").endswith(".ckpt")):
        return None
    files = [file for file in files_below(folder, entries) if ".tensorkeep-" not in file.name]
    step = Step(place, path, folder, files, is_folder=True, name=name)
    step.layout = layout_of(step.paths) or LOOSE
    inside = [each.split("/") for each in step.paths if manifest.holds_tensors(each)]
    if not layout and any(StepName.of(part).is_labelled for each in inside for part in each[1:]):
        return None  # as in from_step500/checkpoints/epoch_1.pt
    return step if is_step or any("optim" in part for each in inside for part in each) else None


def _holds_steps(name: StepName, entries: list[Entry], layout: Layout | None) -> bool:
    """Whether the folder is a run, though a Trainer leaves its final state there too."""
    names = (entry.name for entry in entries if not layouts.NUMBERED_PART.fullmatch(entry.name))
    inner = list(map(StepName.of, likely_checkpoints(names)))
    folders = [entry.name for entry in entries if entry.kind == "folder"]
    if layout is TRAINER and any(entry.name == "latest" for entry in entries):
        return False  # around DeepSpeed's global_step7
    labelled = (each for each in (*inner, *map(StepName.of, folders)) if each.is_labelled)
    if any(each.counters != name.counters for each in labelled):
        return True
    # Without a layout to say otherwise, model_2.pt and last.pt are steps too.
    numbers = {each.counters for each in inner if each.counters or each.role} - {name.counters}
    are_ranks = name.is_labelled and numbers <= {(rank,) for rank in range(len(numbers) + 1)}
    return bool(numbers) and not layout and not are_ranks


def _read(steps: list[Step]) -> list[Step]:
    by_pattern: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        by_pattern[step.name.pattern].append(step)
    found: list[Step] = []
    for series in by_pattern.values():
        _settle_layouts(series, is_alone=len(steps) == 1)
        for remains in {step.layout.remains for step in series} - {""}:
            series = [s for s in series if not s.paths or matching(remains, s.paths) != s.paths]
        is_marked, known = any(step.layout is not LOOSE for step in series), []
        for step in series:
            with suppress(FileNotFoundError):
                step.read_structure()
                known.append(step)
        # Folders of pictures or logs are named for steps too.
        if is_marked or any(step.has_weights or step.status != "sound" for step in known):
            found += known if all(map(_may_count_steps, known)) else ()
    for step in found:
        if not step.has_weights and step.layout is LOOSE:
            step.fail("unfinished", "it lacks the weights")
    return found


def _may_count_steps(step: Step) -> bool:
    """The folders 1/ and 2/ may as well be the seeds of a sweep."""
    if step.name.is_labelled or step.layout is not LOOSE or step.status != "sound":
        return True
    recorded = (step.recorded_step, step.recorded_epoch, step.optimizer_step)
    return step.name.number in (*recorded, None) or not (step.has_optimizer and step.path)


def _settle_layouts(series: list[Step], *, is_alone: bool) -> None:
    """A step that was cut short before its mark is of the layout of those named like it."""
    marked = next((step.layout for step in series if step.layout is not LOOSE), None)
    if marked is None and is_alone:
        marked = next((each for each in layouts.FOLDERS if _begins_run(series[0], each)), None)
    # Scripts that began as Hugging Face's examples write training_args.bin, and never the rest.
    if marked and marked.is_marked_late and len(series) > 1:
        is_uniform = all(step.kinds_of_files == series[0].kinds_of_files for step in series)
        if is_uniform and not matching(layouts.LAST_FILES, series[0].paths):
            for step in series:
                step.layout = LOOSE
            return
    for step in series if marked else ():
        is_empty = not any(map(manifest.holds_tensors, step.paths))
        if marked and step.layout is LOOSE and (marked.is_marked_late or is_empty):
            step.layout = marked


def _begins_run(step: Step, layout: Layout) -> bool:
    """Whether it looks like a first save that was cut short before the mark of that layout."""
    path = places.name_of(step.place).replace("\\", "/")
    if not (layout.usual_place and re.search(rf"(^|/){layout.usual_place}/?$", path)):
        return False
    written = list(filter(manifest.holds_tensors, step.paths))
    # Named by itself, a lone model is one that `save_pretrained` wrote.
    is_export = not step.path and written and "optimizer.pt" not in written
    return not is_export and matching(layout.first_files, written) == written


def file_steps(folder: Folder, place: str, path: str, names: list[str]) -> list[Step]:
    """An optimizer's file, such as optimizer_5.pt, belongs to the model of the same number."""
    steps = []
    for found in find_checkpoints(RecordingFolder(folder, names)) if names else ():
        if found.is_checkpoint and found.files and "/" not in found.path:
            name = found.path or pattern_of([file.name for file in found.files])
            at = places.child(place, name), posixpath.join(path, name)
            steps.append(step := Step(*at, folder, found.files, False, StepName.of(name)))
            step.learn(found)
    of_models = {step.name.pattern for step in steps if step.has_weights}
    parts = [step for step in steps if step.has_optimizer or "optim" in step.name.pattern]
    of_optimizers = {step.name.pattern for step in parts} - of_models
    models: dict[tuple[int, ...], list[Step]] = defaultdict(list)
    for step in steps:
        if step.name.pattern not in of_optimizers and (step.has_weights or step.status != "sound"):
            models[step.name.counters].append(step)
    for part in steps:
        if part.name.pattern in of_optimizers and (same := models.get(part.name.counters)):
            _owner_of(part, same).absorb(part)
    return [step for same in models.values() for step in same]


def _owner_of(part: Step, models: list[Step]) -> Step:
    """The one whose name is most like its own."""
    own = layouts.OPTIMIZER_WORD.sub("model", part.name.pattern)
    return max(models, key=lambda model: SequenceMatcher(None, own, model.name.pattern).ratio())


def _without_data(steps: list[Step]) -> list[Step]:
    """Beside models, features_epoch_3.pt is no step, though it has tensors and a number."""
    sure = {s.name.pattern for s in steps if s.is_model or s.has_optimizer or s.layout is not LOOSE}
    data = {step.name.pattern for step in steps if sure and step.has_weights} - sure
    return [step for step in steps if step.name.pattern not in data]
