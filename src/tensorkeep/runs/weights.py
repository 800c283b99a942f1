"""Finds the model in a step of a run, apart from the training state around it."""

from __future__ import annotations

import posixpath
import re
from contextlib import suppress
from typing import NamedTuple

from tensorkeep.errors import CorruptError, FormatError, UsageError, listing
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place
from tensorkeep.formats import shards
from tensorkeep.formats.catalog import TKA
from tensorkeep.formats.document import NotAssembledError
from tensorkeep.formats.wrong_files import is_named_as_checkpoint
from tensorkeep.interop.paths import open_folder
from tensorkeep.runs.layouts import MODEL_CONFIG, MODEL_PLACE, POINTERS, matching
from tensorkeep.runs.run import Wanted, read_run, run_in
from tensorkeep.runs.step import Step
from tensorkeep.sharded.zero import WHOLE_FILE


class Weights(NamedTuple):
    step: str  # its name, for messages
    place: str  # of the checkpoint that holds them
    home: str | None = None  # the folder with their config


def weights_in(run: Place, wanted: Wanted) -> Weights:
    """Those of a sound step, which has been read in full."""
    if (path := places.path_of(run)) is None:
        raise UsageError("a file object has no steps", "Give the path of the run")
    with read_run(path) as found:
        return _weights_of(found.choose(wanted))


def latest_if_pointed(place: Place) -> Weights | None:
    """A run with a pointer would open as the step that it names, even one that has diverged."""
    path = places.path_of(place)
    if path is None or not (folder := _folder_or_archive(path)):
        return None
    with folder:
        if POINTERS.isdisjoint(names := folder.names()) or shards.is_model_folder(names):
            return None
        run = run_in(folder, path)
        has_choice = any(step.is_linked_to and len(step.series) > 1 for step in run.steps)
        return _weights_of(run.choose("latest")) if has_choice else None


def _folder_or_archive(path: str) -> Folder | None:
    if is_named_as_checkpoint(path) and not path.endswith(TKA.suffixes):
        return None
    with suppress(CorruptError, FormatError):  # it may be a checkpoint, whose reader says more
        return open_folder(path)
    return None


def latest_instead(place: Place, error: FormatError) -> Weights:
    """A run stands for its latest step. If `place` is none, `error` says why it did not open."""
    path = places.path_of(place)
    if path is None or isinstance(error, NotAssembledError) or not (folder := open_folder(path)):
        raise error
    with folder:
        run = run_in(folder, path)
        if all(step.number is None for step in run.steps):
            raise error
        return _weights_of(run.choose("latest"))


def _weights_of(step: Step) -> Weights:
    name, top = places.name_of(step.place), [path for path in step.paths if "/" not in path]
    if not step.is_folder or "model_index.json" in top or shards.is_model_folder(top):
        return Weights(name, step.place)
    found = sorted(set(step.weight_files))
    found = matching(MODEL_PLACE, found) or found
    if len(found) != 1:
        raise UsageError(
            f"it holds {'several models: ' + listing(found) if found else 'no weights'}",
            "Give the path of the one that you mean",
            file=name,
        )
    (path,) = found
    if posixpath.basename(path) == WHOLE_FILE:  # whose folder gives the float32 weights
        path = posixpath.dirname(path)
    configs = filter(None, map(re.compile(f"(.*?/)??({MODEL_CONFIG})").fullmatch, step.paths))
    homes = [home for each in configs if f"{path}/".startswith(home := each[1] or "")]
    home = step.place_of(max(homes, key=len).rstrip("/")) if homes else None
    return Weights(name, step.place_of(path), home)
