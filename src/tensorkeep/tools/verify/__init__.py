"""`verify`: reads all of a checkpoint, or of each in a folder, and names whatever is damaged."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import Any

from tensorkeep.core.progress import Progress, reporting
from tensorkeep.errors import FormatError, TensorkeepError, UsageError, about
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place, StorageOptions, name_of, path_of, resolve
from tensorkeep.files.sources import SliceSource, Source
from tensorkeep.frameworks.gate import Permissions
from tensorkeep.interop.paths import open_place
from tensorkeep.tools.verify.audit import Audit, Reopen, VerifyReport, verify_folder
from tensorkeep.tools.verify.safety import HazardSearch, with_hazards, without_checkpoint

__all__ = ["VerifyReport", "verify"]


def verify(
    f: Place,
    *,
    finite: bool = False,
    safe: bool = False,
    allow: Any = (),
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> VerifyReport:
    """Check structure, bounds, sparse indices and checksums, without torch or running any code.

    Damage is reported, not raised. A file that is no checkpoint at all raises `FormatError`.
    For a folder or an archive, `report.files` has the report of each checkpoint below it.
    A run fails if a step is unfinished.

    Args:
        finite: Also look for NaN and infinity in tensors and numpy arrays.
        safe: Also fail if a full unpickle of any part would run anything but plain data. What
            cannot be parsed then fails too, and does not raise.
        allow: Dotted names, classes or functions that `safe` accepts. None is imported, and what
            was given to `torch.serialization.add_safe_globals` does not count.
    """
    if allow and not safe:
        raise UsageError("allow has no effect without safe", "Pass --safe, or safe=True, too")
    f = resolve(f, storage_options)
    with reporting(progress), about(name_of(f)), closing(open_place(f)) as opened:
        if not safe:
            return _check_for_damage(f, opened, finite)
        search = HazardSearch(Permissions(allow, torch_list=False))
        search.start(opened)
        try:
            report = _check_for_damage(f, opened, finite)
        except TensorkeepError as error:
            report = without_checkpoint(name_of(f))
            if not (search.hazards or (search.has_arrays and isinstance(error, FormatError))):
                search.could_not_check(name_of(f), error)
        return with_hazards(report, list(search.hazards))


def _check_for_damage(f: Place, opened: Source | Folder, finite: bool) -> VerifyReport:
    if isinstance(opened, Folder):
        return verify_folder(opened, f, finite)
    again: Reopen = lambda: f  # noqa: E731
    if path_of(f) is None:  # it may have to be opened twice, and a pipe gives its bytes once
        again = partial(SliceSource, opened, 0, opened.size)
        opened = SliceSource(opened, 0, opened.size)
    audit = Audit(finite)
    if isinstance(content := audit.open(opened, again), Folder):
        with content:
            return verify_folder(content, f, finite)
    if content and not content.checksummed:
        audit.use_manifest_beside(content)
    return audit.finish(name_of(f), content)
