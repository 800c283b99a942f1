"""`verify`: reads all of a checkpoint, or of each in a folder, and names whatever is damaged."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from tensorkeep.core.progress import Progress
from tensorkeep.errors import about
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place, StorageOptions, name_of, path_of
from tensorkeep.files.sources import SliceSource, Source
from tensorkeep.formats.archives.paths import open_place
from tensorkeep.formats.document import ReadOptions
from tensorkeep.tools.verify.file import Audit, VerifyReport
from tensorkeep.tools.verify.folder import verify_folder

__all__ = ["VerifyReport", "verify"]


def verify(
    f: Place,
    *,
    finite: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> VerifyReport:
    """Check structure, bounds, sparse indices and checksums, without torch or running any code.

    Damage is reported, not raised. A file that is no checkpoint at all raises `FormatError`.
    For a folder or an archive, `report.files` has the report of each checkpoint below it.

    Args:
        finite: Also look for NaN and infinity in tensors and numpy arrays.
    """
    options = ReadOptions(storage_options=storage_options)
    new_audit = partial(Audit, finite, options)
    with ExitStack() as stack, about(name_of(f)):
        opened = stack.enter_context(closing(open_place(f, storage_options)))
        if isinstance(opened, Folder):
            return verify_folder(opened, options, new_audit, progress)
        again: Callable[[], Place | Source] = lambda: f  # noqa: E731
        if path_of(f) is None:  # it may have to be opened twice, and a pipe gives its bytes once
            again = partial(SliceSource, opened, 0, opened.size)
            opened = SliceSource(opened, 0, opened.size)
        audit = new_audit(progress)
        if isinstance(content := audit.open(opened, again), Folder):
            with content:
                return verify_folder(content, options, new_audit, progress)
        return audit.finish(name_of(f), content)
