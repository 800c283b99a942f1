"""`prune`: deletes the older steps of a run, or only their optimizer state."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, Report, count_text, left_unchanged, size_text, table
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.errors import TensorkeepError, UsageError
from tensorkeep.files import places, system
from tensorkeep.files.places import Path, StorageOptions
from tensorkeep.files.versions import Version
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.opening import open_document
from tensorkeep.runs import manifest, retention
from tensorkeep.runs.layouts import matching
from tensorkeep.runs.run import read_run
from tensorkeep.runs.step import Step
from tensorkeep.sharded.dcp import METADATA
from tensorkeep.tools import drop_optimizer
from tensorkeep.tools.folders import failure_text
from tensorkeep.tools.steps import place_of_run

Action = Literal["delete", "drop optimizer", "keep", "failed"]
_MOST_ROWS = 200


@dataclass(frozen=True)
class PrunedStep:
    path: str
    number: int | None
    action: Action
    freed_bytes: int = 0
    reason: str = ""
    """Why it is kept, or what failed."""


@dataclass(frozen=True, repr=False)
class PruneReport(Report):
    run: str
    steps: list[PrunedStep]
    freed_bytes: int
    dry_run: bool
    ok: bool
    """Whether nothing failed."""

    def _lines(self) -> Iterator[str | Line]:
        verb = "Would free" if self.dry_run else "Freed"
        count = count_text(len(self.steps), "step")
        yield Line(f"{verb} {size_text(self.freed_bytes)} of {count} in {self.run}", "heading")
        rows = [
            (s.action, s.path, size_text(s.freed_bytes) if s.freed_bytes else "", s.reason)
            for s in self.steps
            if s.action != "keep"
        ]
        yield from table(rows, "<<><", _MOST_ROWS)
        kept = {s.path: s.reason for s in self.steps if s.action == "keep"}
        yield from left_unchanged("step", kept)
        if self.dry_run:
            yield "Dry run: nothing was deleted"


def prune(
    run: Path,
    *,
    keep_last: int | None = None,
    keep_every: int | None = None,
    keep_optimizer: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> PruneReport:
    """Free the disk of a run. The best step stays, and so does the last that can be resumed.

    That one is read in full before anything goes.

    Args:
        keep_last: Delete the steps that have this many finished ones after them.
        keep_every: Spare the steps whose numbers are multiples of this.
        keep_optimizer: Keep optimizer state only in so many of the newest steps.
        force: Consent to the loss. Without it, only a dry run is allowed.
    """
    policy = retention.Policy(keep_last, keep_every, keep_optimizer)
    if policy == retention.Policy():
        raise UsageError("say what to keep", "Give --keep-last, --keep-every or --keep-optimizer")
    if not (force or dry_run):
        advice = "See what would go with --dry-run. With --force it is gone for good"
        raise UsageError("this deletes steps or their optimizer state", advice)
    with reporting(progress), read_run(place_of_run(run, storage_options)) as found:
        if found.is_archived:
            raise UsageError("it is an archive", "Extract the steps that you want with --only")
        if not found.steps:
            raise UsageError("it holds no steps", "See what it holds with `tensorkeep list`")
        outcomes = carry_out(retention.plan(found.steps, policy), dry_run=dry_run)
        steps = [outcomes[step] for step in found.steps]
    freed, ok = sum(s.freed_bytes for s in steps), all(s.action != "failed" for s in steps)
    return PruneReport(found.name, steps, freed, dry_run, ok)


def carry_out(plan: retention.Plan, *, dry_run: bool = False) -> dict[Step, PrunedStep]:
    """What became of each step. A failure is reported, and the rest go on."""
    outcomes = {step: _outcome(step, "keep", 0, reason) for step, reason in plan.reasons.items()}
    if not dry_run:
        plan.sync()
    for step in (*plan.going, *plan.losing_optimizer):
        try:
            if not dry_run:
                plan.require_current()
            free = _delete if step in plan.going else _drop_optimizer
            outcomes[step] = free(step, dry_run)
        except UsageError as error:
            outcomes[step] = _outcome(step, "keep", 0, error.cause)
        except (TensorkeepError, OSError) as error:
            outcomes[step] = _outcome(step, "failed", 0, failure_text(error))
    return outcomes


def _outcome(step: Step, action: Action, freed: int, reason: str = "") -> PrunedStep:
    return PrunedStep(places.name_of(step.place), step.number, action, freed, reason)


def _delete(step: Step, dry_run: bool) -> PrunedStep:
    if not dry_run:
        _remove(step, [step.place] if step.is_folder else list(map(step.place_of, step.paths)))
    return _outcome(step, "delete", 0 if step.is_link else step.nbytes)


def _remove(step: Step, going: list[str]) -> None:
    """The versions are taken first, so that a write between the two looks shows in one of them."""
    versions: list[Version | None] = [
        None if places.is_remote(place) else places.version_of(place) for place in going
    ]
    is_removed = step.is_unchanged() and all(
        places.remove(place, folder=True, expected=version)
        for place, version in zip(going, versions, strict=True)
    )
    if not is_removed:
        raise UsageError("it is being written")


def _drop_optimizer(step: Step, dry_run: bool) -> PrunedStep:
    """Files that its trainer does without are deleted, and the others are rewritten."""
    layout, own = step.layout, [file.name for file in step.files if not file.is_link]
    whole = matching(layout.optimizer, own)
    if matching(layout.emptied, whole) or not _has_weights_without(step, whole):
        whole = []
    freed = sum(file.size for file in step.files if file.name in whole)
    if whole and not dry_run:
        going = list(map(step.place_of, whole))
        with manifest.changing(going, deleting=True):
            _remove(step, going)
        _remove_empty_folders(step, whole)
    if not (whole or dry_run or step.is_unchanged()):
        raise UsageError("it is being written")
    for path in () if whole else step.optimizer_files:
        if path in own:
            freed += drop_optimizer.from_file(step.place_of(path), dry_run=dry_run)
        elif posixpath.join(path, METADATA) in own:
            folder = step.folder.child(path) if path else step.folder
            freed += drop_optimizer.from_dcp(step.place_of(path), folder, dry_run=dry_run)
    if not freed:
        raise UsageError("none of its optimizer state can go without a risk to its weights")
    return _outcome(step, "drop optimizer", freed)


def _has_weights_without(step: Step, going: list[str]) -> bool:
    """Under ZeRO stage 3, a model's file may be empty, or hold only placeholders."""
    weights = matching(step.layout.weights, set(step.paths) - set(going)) if going else []
    if not any(path.endswith("_states.pt") for path in going):
        return bool(weights)
    shapes: dict[str, object] = {}
    for path in weights:
        with open_document(step.place_of(path), ReadOptions()) as document:
            shapes |= {name: each.shape for name, each in tensors_by_path(document.tree).items()}
    return bool(shapes) and all(shapes[name] != (0,) for name in shapes if name.endswith("weight"))


def _remove_empty_folders(step: Step, paths: list[str]) -> None:
    """A Trainer takes an empty optimizer_0/ for a saved optimizer."""
    folders = {str(each) for path in paths for each in PurePosixPath(path).parents} - {"."}
    for name in sorted(folders, reverse=True):
        if os.path.isdir(folder := step.place_of(name)) and not os.listdir(folder):
            system.remove_empty_folder(folder)
