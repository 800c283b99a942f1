"""What the storage reader and writer have in common: the folder that they are pointed at."""

from __future__ import annotations

import errno
import os

from tensorkeep.errors import UsageError
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Path, StorageOptions, resolve
from tensorkeep.interop.archives.paths import open_folder


class FolderStorage:
    def __init__(self, path: Path, storage_options: StorageOptions) -> None:
        self._path = _folder_path(resolve(path, storage_options))
        self._options = storage_options

    @property
    def checkpoint_id(self) -> str:
        return places.name_of(self._path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return bool(places.path_of(checkpoint_id))

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._path = _folder_path(resolve(checkpoint_id, self._options))


def existing_folder(path: str) -> Folder:
    if (folder := open_folder(path)) is None:
        raise FileNotFoundError(errno.ENOENT, "There is no such folder", places.name_of(path))
    return folder


def _folder_path(path: Path) -> str:
    if not (text := places.path_of(path)):
        raise UsageError(f"a sharded checkpoint needs the path or URL of a folder, not {path!r}")
    # A save in the background must not follow a later change of the working directory.
    return text if places.is_remote(text) else os.path.abspath(text)
