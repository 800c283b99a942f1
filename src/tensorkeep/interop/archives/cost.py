"""Holds all members of an archive to the limits together, since each alone may be within them."""

from __future__ import annotations

from collections.abc import Callable

from tensorkeep.core import limits
from tensorkeep.errors import LimitError
from tensorkeep.files.sources import Source
from tensorkeep.formats.document import Document
from tensorkeep.interop.archives.folder import ArchiveFolder

_ALLOWANCE = 4  # times a file's objects, since like checkpoints compress well together


class ArchiveCost:
    def __init__(self, archive: Source) -> None:
        self._stored, self._grown = archive.stored_size, 0
        self._budget = limits.Budget(archive.stored_size)

    def charge(
        self, member: Source, read: Callable[[], Document | ArchiveFolder]
    ) -> Document | ArchiveFolder:
        """Read a member, unless those before it have used up what the archive may cost."""
        self._budget.spend(0)
        limits.check_expansion(
            self._stored, self._grown, "the files that are packed in its members"
        )
        allowed = limits.Budget(member.stored_size).left
        try:
            content = read()
        except LimitError:
            self._budget.left -= allowed // _ALLOWANCE
            self._grown += limits.most_expanded(member.stored_size)
            raise
        if isinstance(content, ArchiveFolder):
            self._grown += sum(each.size for each in content.contents.members.values())
        else:
            self._budget.left -= max(allowed - content.reading.budget.left, 0) // _ALLOWANCE
            self._grown += content.file_bytes if content.codec else 0
        return content
