"""`explain`: where the bytes of a checkpoint or a folder go, and how to get them back."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from tensorkeep.core.gc import collector_paused
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.errors import about
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place, StorageOptions, is_remote, name_of, path_of, resolve
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.opening import open_content
from tensorkeep.interop.paths import open_place
from tensorkeep.tools.explain.folder import explain_folder
from tensorkeep.tools.explain.report import ExplainReport, explain_document, explain_live
from tensorkeep.tools.live import is_live

__all__ = ["ExplainReport", "explain"]


def explain(
    f: object, *, progress: Progress = False, storage_options: StorageOptions = None
) -> ExplainReport:
    """Account for every byte of a checkpoint, and say what would make it smaller.

    `f` is a path, URL or binary file of any format, none of whose code is run. Any other object
    is measured as `torch.save` would write it. Only what may be a copy is read.

    For a folder or an archive, the report sums the checkpoints below it. It then also has `files`,
    `runs`, `reclaimable`, `unreadable` and `not_looked_at`.
    """
    if is_live(f):
        with reporting(progress), collector_paused():
            return explain_live(f)
    place = resolve(cast("Place", f), storage_options)
    with reporting(progress), about(name := name_of(place)):
        report = _explain_stored(place, ReadOptions())
    if is_remote(place) and (storage_options or name != path_of(place)):
        note = "Commands show the URL without its login, query or storage options. Add yours."
        return replace(report, notes=[*report.notes, note])
    return report


def _explain_stored(place: Place, options: ReadOptions) -> ExplainReport:
    opened = open_place(place)
    with opened if isinstance(opened, Folder) else open_content(opened, options) as content:
        if isinstance(content, Folder):
            return explain_folder(content, place, options)
        with collector_paused():
            return explain_document(content, set())
