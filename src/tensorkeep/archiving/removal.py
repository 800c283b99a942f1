"""Deletes the originals that an archive is proven to hold."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from tensorkeep.archiving.originals import LocalOriginal, Original
from tensorkeep.files import system


def remove_originals(proven: Iterable[Original]) -> list[str]:
    """Delete each that is still untouched, and then the folders left empty. Gives files' names."""
    local = [each for each in proven if isinstance(each, LocalOriginal)]
    # Removing one hard link touches the file, so all of its links are looked at first.
    links: dict[object, list[LocalOriginal]] = {}
    for original in local:
        if not original.item.is_folder:
            links.setdefault(original.identity or original, []).append(original)
    removed = []
    for same_file in links.values():
        for original in [each for each in same_file if each.is_untouched()]:
            system.unlink(original.path)
            removed.append(original.item.name)
    for path in sorted((each.path for each in local if each.item.is_folder), reverse=True):
        with suppress(OSError):  # it is not empty
            system.remove_empty_folder(path)
    return sorted(removed)
