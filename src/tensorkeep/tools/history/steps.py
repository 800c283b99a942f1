"""Finds the checkpoints of one run, and measures the weights of each."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkeep.core.progress import Meter, Progress
from tensorkeep.core.roles.classify import classify
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.nodes import is_tensor
from tensorkeep.core.tree.selection import Matcher
from tensorkeep.errors import CorruptError, UsageError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.held import open_held
from tensorkeep.formats.search import find_checkpoints
from tensorkeep.tools.folders.runs import Position, position_of
from tensorkeep.tools.folders.survey import Survey, failure_text
from tensorkeep.tools.statistics import measure
from tensorkeep.values.statistics import Statistics

_STEP_KEYS = ("global_step", "step", "iteration", "epoch")


@dataclass
class Run:
    files: dict[int, list[str]] = field(default_factory=dict)  # by step, in order
    layers: dict[str, dict[int, Statistics]] = field(default_factory=dict)  # by path, then by step
    matrices: set[str] = field(default_factory=set)  # the layers with two dimensions or more
    unreadable: dict[str, str] = field(default_factory=dict)  # the cause, by path
    notes: list[str] = field(default_factory=list)


class _Candidate(NamedTuple):
    path: str
    position: Position
    saved_step: int | None  # as the checkpoint itself says
    nbytes: int


def read_run(folder: Folder, options: ReadOptions, matcher: Matcher, progress: Progress) -> Run:
    """The structures are read first, so that no tensor of another run is."""
    run = Run()
    candidates = _candidates(folder, options, matcher, run)
    steps = _steps(candidates, run)
    chosen = {each.path: each for each in candidates if each.path in steps}
    has_several_series = len({each.position.series for each in chosen.values()}) > 1
    meter = Meter(progress, sum(each.nbytes for each in chosen.values()), "measuring")
    for found in find_checkpoints(folder, options):
        if found.path not in chosen or not found.document:
            continue
        step, weights = steps[found.path], _weights(found.document, matcher)
        try:
            with meter.part(found.nbytes) as part:
                measured = measure(weights.values(), part)
        except CorruptError as error:
            run.unreadable[found.path] = failure_text(error)
            continue
        run.files.setdefault(step, []).append(found.path)
        pattern = re.sub(rf"(?<!\d)0*{step}(?!\d)|\d+\.\d+", "*", found.path)
        for path, tensor in weights.items():
            layer = f"{pattern}: {path}" if has_several_series else path
            run.layers.setdefault(layer, {})[step] = measured[tensor]
            run.matrices.update([layer] if len(tensor.shape) > 1 else [])
    run.files = dict(sorted(run.files.items()))
    return run


def _candidates(
    folder: Folder, options: ReadOptions, matcher: Matcher, run: Run
) -> list[_Candidate]:
    survey, candidates, paths = Survey(folder, options), [], set[str]()
    for found in survey:
        if found.error:
            run.unreadable[found.path] = failure_text(found.error)
        elif found.document:
            paths.update(_weights(found.document, Matcher(())))
            if _weights(found.document, matcher):
                facts = (position_of(found), _saved_step(found.document), found.nbytes)
                candidates.append(_Candidate(found.path, *facts))
    if survey.format == "folder" and not (paths or run.unreadable):
        raise survey.nothing_found()
    matcher.require_all_used("path", sorted(paths))
    return candidates


def _steps(candidates: list[_Candidate], run: Run) -> dict[str, int]:
    """The step of each checkpoint that is one of a series. Those numbered by name go first."""
    by_series: dict[Hashable, list[_Candidate]] = {}
    for each in sorted(candidates, key=lambda each: (each.position.modified or 0, each.path)):
        by_series.setdefault(each.position.series, []).append(each)
    series = [members for members in by_series.values() if len(members) > 1]
    series = [members for members in series if members[0].position.step is not None] or series
    if len(runs := sorted({members[0].position.run or "." for members in series})) > 1:
        raise UsageError(f"it holds several runs: {listing(runs)}", "Name the folder of one")
    if not series:
        found = f"only {listing(each.path for each in candidates)}" if candidates else "none"
        damage = "".join(f"; {path!r}: {cause}" for path, cause in [*run.unreadable.items()][:1])
        raise UsageError(
            f"it has no two checkpoints with the weights of one model, but {found}{damage}",
            "For one checkpoint, use `tensorkeep inspect --stats`",
        )
    steps: dict[str, int] = {}
    for members in series:
        by_step = dict(zip(_numbers(members, run), members, strict=True))
        steps.update((each.path, step) for step, each in by_step.items())
    if others := [each.path for each in candidates if each.path not in steps]:
        run.notes.append(f"left out, as they have no step of their own here: {listing(others, 4)}")
    return steps


def _numbers(members: list[_Candidate], run: Run) -> list[int]:
    named = [each.position.step for each in members if each.position.step is not None]
    saved = [each.saved_step for each in members if each.saved_step is not None]
    if len(named) == len(members) or len(set(saved)) == len(members):
        return named or saved
    run.notes.append("the files name no steps, so they are numbered in the order of their times")
    return list(range(1, len(members) + 1))


def _saved_step(document: Document) -> int | None:
    fields = document.tree if isinstance(document.tree, dict) else {}
    return next((fields[key] for key in _STEP_KEYS if type(fields.get(key)) is int), None)


def _weights(document: Document, matcher: Matcher) -> dict[str, AnyTensor]:
    """The floating-point parameters and buffers. A scalar among them is usually a metric."""
    return {
        visit.path: visit.value
        for visit, use, _ in classify(open_held(document).tree)
        if use == "weight"
        and is_tensor(visit.value)
        and visit.value.dtype.kind in ("float", "complex", "quantized")
        and (visit.value.shape or visit.value.parameter or "." in visit.path)
        and not any(view.is_meta for view in visit.value.views())
        and (not matcher or matcher(visit.path))
    }
