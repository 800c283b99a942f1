"""A folder of files that make up one checkpoint."""

from __future__ import annotations

import os
from contextlib import closing

from tensorkeep.errors import UnsafeError
from tensorkeep.files import system
from tensorkeep.files.sources import FileSource, ReopenedSource, Source, open_local


class Folder:
    def __init__(self, name: str) -> None:
        self.name = name

    def names(self) -> list[str]:
        """What is directly in it, sorted."""
        return sorted(os.listdir(self.name))

    def open(self, name: str) -> Source:
        """Open a file by a name that came from another file, and so is not to be trusted.

        Only the name is checked. A symlink was put there by the folder's owner, as a Hugging Face
        cache does, and is followed.
        """
        steps = name.replace("\\", "/").split("/")
        if not steps[0] or ".." in steps or ":" in steps[0] or "\0" in name:
            raise UnsafeError(f"it names the file {name!r:.200}, which is outside its folder")
        return self._open(name)

    def _open(self, name: str) -> Source:
        source = open_local(os.path.join(self.name, name))
        # A large job leaves more files than one process may have open. The system gives out the
        # lowest free descriptor, so this one's number tells how many are in use.
        if isinstance(source, FileSource) and source.fd >= system.most_open_files() // 2:
            with closing(source):
                return ReopenedSource(source)
        return source
