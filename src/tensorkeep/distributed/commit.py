"""Makes the files that the ranks have written into the folder's checkpoint.

Each save writes files under new names, so the old checkpoint stays whole until one atomic
replacement of `.metadata` switches to the new one. Only then are the old files removed.
Without rename, that replacement is a copy, and a failure in it leaves the files of both.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from tensorkeep.files import places, system
from tensorkeep.files.places import StorageOptions
from tensorkeep.files.temporary import Temporary
from tensorkeep.sharded.dcp_index import METADATA, RANK_METADATA

_DATA_FILE = re.compile(r"__\d+_[0-9a-f]+\.distcp")  # ours and stock's
_PATIENCE = 60  # seconds; a commit takes far less, so such a lock is somebody else's


def new_file_name(rank: int) -> str:
    return f"__{rank}_{secrets.token_hex(8)}.distcp"


def commit(folder: str, metadata: bytes, files: Collection[str], options: StorageOptions) -> None:
    is_local = not places.is_remote(folder)
    with _turn(folder if is_local else None):
        listed = places.open_folder(folder, options)
        names = set(listed.names() if listed else ())
        for path in (places.child(folder, name) for name in files if name not in names):
            if not places.exists(path, options):  # a network file system's listing may lag
                raise FileNotFoundError(
                    errno.ENOENT,
                    "A rank's file is not there, so nothing was committed. All ranks must see the "
                    "same folder, and only one save may write to it at a time",
                    places.name_of(path),
                )
        if is_local:
            system.sync_folder(os.path.dirname(os.path.abspath(folder)))  # it may be new
        target = places.child(folder, METADATA)
        with places.open_sink(target, durable=True, storage_options=options) as sink:
            sink.write(memoryview(metadata))
        for name in names.difference(files):
            if _DATA_FILE.fullmatch(name) or RANK_METADATA.fullmatch(name):
                with suppress(OSError):  # the save has succeeded, and the next will try again
                    places.remove(places.child(folder, name), options)


@contextmanager
def _turn(folder: str | None) -> Iterator[None]:
    """Keep two commits from removing each other's files, where a folder can be locked."""
    if folder is None or os.name == "nt":
        yield
        return
    fd = system.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _PATIENCE
        if system.try_lock(fd) is False and _grants_locks(folder):
            while system.try_lock(fd) is False and time.monotonic() < deadline:
                time.sleep(0.01)
        yield
    finally:
        system.close(fd)


def _grants_locks(folder: str) -> bool:
    """Some file systems answer that every lock is taken, even that of a new file."""
    with Temporary(folder, 0o600) as probe:
        return probe.is_locked
