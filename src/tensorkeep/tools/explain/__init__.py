"""`explain`: where the bytes of a checkpoint or a folder go, and how to get them back."""

from __future__ import annotations

from typing import cast

from tensorkeep.core.gc import collector_paused
from tensorkeep.core.progress import Progress
from tensorkeep.errors import about
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place, StorageOptions, name_of
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.opening import open_content
from tensorkeep.interop.archives.paths import open_place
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
        with collector_paused():
            return explain_live(f, progress)
    place, options = cast("Place", f), ReadOptions(storage_options=storage_options)
    with about(name_of(place)):
        opened = open_place(place, storage_options)
        content = opened if isinstance(opened, Folder) else open_content(opened, options)
        with content:
            if isinstance(content, Folder):
                return explain_folder(content, options, progress)
            with collector_paused():
                return explain_document(content, progress)
