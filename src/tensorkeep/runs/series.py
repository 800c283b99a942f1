"""Puts the steps of one folder in order, and notes all that they tell of each other."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from functools import cmp_to_key

from tensorkeep.errors import listing
from tensorkeep.files.folders import Folder
from tensorkeep.runs import header
from tensorkeep.runs.layouts import LAST_FILES, RANDOM_STATES, matching
from tensorkeep.runs.names import StepName, compare, in_natural_order
from tensorkeep.runs.step import Step
from tensorkeep.sharded.step_words import pointer_text

_HABIT = 3  # steps in a row with the same files, which no crash explains


def settled(folder: Folder, steps: list[Step]) -> list[Step]:
    """Oldest first."""
    if any(step.number is not None for step in steps):  # then final.pt is a model, and no step
        steps = [s for s in steps if s.number is not None or s.has_optimizer or s.status != "sound"]
    names = folder.whole().names() if steps else []
    _note_rollbacks(folder, names, steps)
    steps.sort(key=lambda s: (s.name.counters, s.has_optimizer, in_natural_order(s.path)))
    steps.sort(key=cmp_to_key(_order))
    by_pattern: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        step.series = by_pattern[step.name.pattern]
        step.series.append(step)
    best: set[str] = set()
    for series in by_pattern.values():
        _note_unfinished(series, pointed_at := _pointed_at(folder, names, series))
        if len(series) == 1 and not pointed_at:  # so that no other step shows what a whole one has
            _note_missing_pointer(folder, series[0])
            _note_missing_main_rank(series[0])
        best.update(_named_best(series))
    for step in steps:
        step.is_best |= posixpath.basename(step.path) in best
    return steps


def _order(a: Step, b: Step) -> int:
    """Without evidence, this only arranges a listing."""
    if signs := a.evidence(b):
        return next(filter(None, signs), 0) or compare(int(a.resumable), int(b.resumable))
    return compare(*((step.number is None, step.number or 0) for step in (a, b)))


def _note_rollbacks(folder: Folder, names: list[str], steps: list[Step]) -> None:
    if headers := [step.header for step in steps if step.header]:
        files = map(folder.open, filter(header.RECORD_NAME.fullmatch, names))
        rollbacks = header.all_rollbacks(headers, filter(None, map(header.read_record, files)))
        for step in steps:
            step.is_abandoned = bool(step.header and rollbacks.get(step.header.id, 0) % 2)


def _named_best(series: list[Step]) -> list[str]:
    """The newest step has the say. A Checkpointer's says by which metric."""
    finished = [step for step in series if step.is_finished]
    headers = {step: step.header for step in finished if step.header}
    rankings = [each.ranking for each in headers.values() if each.ranking]
    for ranking in rankings[-1:]:
        at_least_one = ranking._replace(keep_best=max(ranking.keep_best, 1))
        best, live = at_least_one.kept(ranking.best_first(headers), lambda step: step.is_abandoned)
        finished[-1].names_as_best = [posixpath.basename(step.path) for step in (*best, *live)]
    return next((step.names_as_best for step in reversed(finished) if step.names_as_best), [])


def _pointed_at(folder: Folder, names: list[str], series: list[Step]) -> Step | None:
    """The step that its trainer would resume, by the file in which it notes that."""
    for pointer in {step.layout.pointer for step in series}.intersection(names):
        text = re.split(r"[/\\]", pointer_text(folder, pointer))[-1]
        for step in reversed(series) if text else ():
            if text in (posixpath.basename(step.path), str(step.name.number)):
                for later in series[series.index(step) + 1 :]:
                    later.status = "unfinished"
                    later.cause = f"it lacks its place in {pointer!r}, which names {text}"
                step.is_linked_to = True
                return step
    return None


def _note_unfinished(series: list[Step], pointed_at: Step | None) -> None:
    _note_missing_files(series)
    series[-1].check_records()  # those of the others only once they are read
    finished = [at for at, step in enumerate(series) if step.is_finished]
    # A job that saved again had something to go on from. If none is left, it was lost since.
    for step in series[finished[-1] + 1 :] if finished else series[-1:]:
        # A file without a number replaced one, and ours get their names only once they are whole.
        is_ours = step.has_own_end or header.STEP_NAME.fullmatch(posixpath.basename(step.path))
        has_ended = is_ours or pointed_at or matching(LAST_FILES, step.paths)
        if step.ends_early and step.name.counters and not has_ended:
            step.status, step.cause = "unfinished", f"it lacks its end ({step.cause})"
    if pointed_at and not finished:
        pointed_at.status = "damaged"


def _note_missing_pointer(folder: Folder, step: Step) -> None:
    """A whole step may have been copied here without the pointer, so it must lack more."""
    layout, number = step.layout, step.name.number
    if not (layout.always_points and step.path) or number is None:
        return
    text = pointer_text(folder, layout.pointer)
    named = StepName.of(text).number
    if text and (named is None or named > number):
        return
    if not step.has_optimizer:
        step.fail("unfinished", f"it lacks its optimizer, and its place in {layout.pointer!r}")
    if layout.last_file and not matching(layout.last_file, step.paths):
        step.fail("unfinished", f"it lacks its last file, and its place in {layout.pointer!r}")
    # verl may delete the old step first. That run must not begin again as if it never had one.
    if text and step.status == "unfinished":
        step.status, step.cause = "damaged", f"{step.cause}, and the step {text} is gone"


def _note_missing_main_rank(step: Step) -> None:
    """Accelerate's other ranks do not wait for rank 0, which writes all but their random state.

    On its own disk, a later node has the state as well, and a whole block of ranks, as 8 to 15.
    """
    ranks = [int(found[1]) for found in map(RANDOM_STATES.fullmatch, step.paths) if found]
    if ranks and 0 not in ranks and not step.has_own_end:
        is_node = step.has_optimizer and len(ranks) > 1 and min(ranks) % len(ranks) == 0
        if not is_node:
            step.fail("unfinished", "it lacks random_states_0.pkl")


def _note_missing_files(series: list[Step]) -> None:
    """Where no file marks the end of a save, a step should have the files of those before it."""
    before: list[Step] = []
    for at, step in enumerate(series):
        alike = (s for s in before[-2:] if (s.layout, s.is_folder) == (step.layout, step.is_folder))
        usual = [each.kinds_of_files for each in alike]
        lacking = set.intersection(*usual) - step.kinds_of_files if usual else set()
        if (needed := step.layout.loaded_with) in lacking and step.has_optimizer:
            step.fail("damaged", f"it lacks {needed}, without which its optimizer is not loaded")
        if lacking and not step.has_own_end:
            later = [each.kinds_of_files for each in series[at + 1 :]]
            # People delete the optimizer of an older step.
            lacking -= {k for k in lacking if "optim" in k and any(k in each for each in later)}
            if lacking and later[: _HABIT - 1] != [step.kinds_of_files] * (_HABIT - 1):
                cause = f"it lacks {listing(sorted(lacking), 3)}, which earlier steps have"
                step.fail("unfinished", cause)
        before += [step] * step.is_finished
