"""`history`: each layer's norm over the steps of a run, and where that went wrong."""

from __future__ import annotations

import math
import os

from tensorkeep.core.progress import Progress
from tensorkeep.core.tree.selection import Matcher, Patterns
from tensorkeep.errors import UsageError, about
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import StorageOptions, name_of
from tensorkeep.formats.detect import open_content
from tensorkeep.formats.document import ReadOptions
from tensorkeep.interop.archives.paths import open_place
from tensorkeep.tools.history.divergence import divergences
from tensorkeep.tools.history.report import HistoryReport
from tensorkeep.tools.history.steps import read_run
from tensorkeep.values.statistics import Statistics

__all__ = ["HistoryReport", "history"]


def history(
    run: str | os.PathLike[str],
    patterns: Patterns = (),
    *,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> HistoryReport:
    """Follow each weight through a run's folder or archive, and name the first that went wrong.

    Wrong is a NaN or an infinity, or a norm that leaps, keeps growing or collapses.

    Args:
        patterns: Shell patterns over the paths of the weights to follow. By default, all.
    """
    options = ReadOptions(storage_options=storage_options)
    with about(name_of(run)):
        opened = open_place(run, storage_options)
        with opened if isinstance(opened, Folder) else open_content(opened, options) as folder:
            if not isinstance(folder, Folder):
                raise UsageError(
                    "it is one checkpoint, and not a run",
                    "Name the folder or archive that it is in, or use `tensorkeep inspect --stats`",
                )
            found = read_run(folder, options, Matcher(patterns), progress)
    wrong = divergences(found)
    norms = {
        name: [_norm(steps.get(step)) for step in found.files]
        for name, steps in found.layers.items()
    }
    return HistoryReport(
        run=folder.name,
        ok=not (wrong or found.unreadable),
        steps=list(found.files),
        files=list(found.files.values()),
        norms=norms,
        first_wrong=wrong[0] if wrong else None,
        wrong=wrong,
        unreadable=found.unreadable,
        notes=found.notes,
    )


def _norm(found: Statistics | None) -> float | None:
    if found is None:
        return None
    return math.nan if found.nans else math.inf if found.infs else found.norm
