"""Adds the hazards that were found to the report of `verify`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from tensorkeep.core.tree.opaque import allow_advice
from tensorkeep.tools.verify.audit import FileProblem, FolderVerifyReport, Problem, VerifyReport
from tensorkeep.tools.verify.safety.search import Hazard

_R = TypeVar("_R", bound=VerifyReport)


def without_checkpoint(name: str) -> VerifyReport:
    """The report for what `verify` alone cannot read."""
    return VerifyReport(name, None, "readable", True, False, 0, [], [])


def with_hazards(report: VerifyReport, hazards: Sequence[Hazard]) -> VerifyReport:
    if not isinstance(report, FolderVerifyReport):
        return _judged(report, hazards)
    files = {each.file: each for each in report.files}
    by_file: dict[str, list[Hazard]] = {name: [] for name in files}
    for hazard in hazards:
        owner = max((n for n in files if _lies_in(hazard.file, n)), key=len, default=hazard.file)
        files.setdefault(owner, without_checkpoint(owner))
        by_file.setdefault(owner, []).append(hazard)
    judged = [_judged(files[name], found) for name, found in by_file.items()]
    problems: list[Problem] = [
        FileProblem(**vars(problem), file=each.file) for each in judged for problem in each.problems
    ]
    notes = list(report.notes)
    if report.not_looked_at:
        notes.append("the other files were searched for code, though not for damage")
    return replace(_judged(report, hazards), files=judged, problems=problems, notes=notes)


def _judged(report: _R, hazards: Sequence[Hazard]) -> _R:
    if not hazards:
        return replace(report, safe=True)
    problems = [
        Problem("unsafe", hazard.file.removeprefix(report.file).lstrip("/\\ "), hazard.cause)
        for hazard in hazards
    ]
    names = dict.fromkeys(hazard.name for hazard in hazards if hazard.name)
    advice = allow_advice(names, "If you trust {}, name each with --allow")
    return replace(
        report,
        status="unsafe",
        ok=False,
        safe=False,
        problems=[*problems, *report.problems],
        notes=[*report.notes, advice] if advice else report.notes,
    )


def _lies_in(name: str, outer: str) -> bool:
    return name.startswith(outer) and name[len(outer) :][:1] in ("", "/", "\\", " ")
