"""Makes operation N of the I/O seam fail, and works out what a power cut would leave."""

import errno
import itertools
import os
import threading
from pathlib import Path

from tensorkeep.files import system

OPERATIONS = [
    *("open", "close", "read_at", "write", "preallocate", "sync", "sync_folder"),
    *("replace", "link", "link_open", "unlink", "try_lock"),
    *("truncate", "change_owner", "change_mode", "make_folders", "remove_empty_folder"),
    *("change_time", "make_symlink", "change_acl"),
]
FAULTS = {
    "no space": lambda: OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
    "io error": lambda: OSError(errno.EIO, os.strerror(errno.EIO)),
    "interrupt": KeyboardInterrupt,
    "short": None,
}


def refusal(code):
    """A stand-in for an operation that the file system lacks."""

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    return refuse


class Saboteur:
    """From operation `at` on if `persistent`, else at that one alone."""

    def __init__(self, patch, fault, at, persistent):
        self.fault, self.at, self.persistent = FAULTS[fault], at, persistent
        self.struck = []
        self._numbers = itertools.count(1)
        for name in OPERATIONS:
            patch.setattr(system, name, self._wrap(name, getattr(system, name)))

    def _wrap(self, name, real):
        def operation(*args):
            number = next(self._numbers)
            if number != self.at and not (self.persistent and number > self.at):
                return real(*args)
            self.struck.append(name)
            if self.fault is None:
                if name in ("write", "read_at"):
                    args = (args[0], args[1][: max(len(args[1]) // 2, 1)], *args[2:])
                return real(*args)
            if name == "close":
                real(*args)  # the system frees a descriptor even when closing it fails
            raise self.fault()

        return operation


class PowerCuts:
    """Calls `check({name: bytes})` with what could be on disk after each operation.

    A file keeps only the content that was synced. The folder may have kept all its changes or none
    since it was last synced.
    """

    def __init__(self, patch, folder, check):
        self.folder, self.check = Path(folder), check
        self._held = []  # so that no inode number is used twice
        self._names = self._listing()
        self._content = {
            node: (self.folder / name).read_bytes() for name, node in self._names.items()
        }
        self._lock = threading.Lock()
        for name in OPERATIONS:
            patch.setattr(system, name, self._wrap(name, getattr(system, name)))

    def certain(self):
        return self._files(self._names)

    def close(self):
        for file in self._held:
            file.close()

    def _listing(self):
        files = [path for path in self.folder.rglob("*") if path.is_file()]
        self._held += [path.open("rb") for path in files]
        return {str(path.relative_to(self.folder)): path.stat().st_ino for path in files}

    def _files(self, names):
        return {name: self._content.get(node, b"") for name, node in names.items()}

    def _wrap(self, name, real):
        def operation(*args):
            result = real(*args)
            with self._lock:
                if name == "sync":
                    content = Path(f"/proc/self/fd/{args[0]}").read_bytes()
                    self._content[os.fstat(args[0]).st_ino] = content
                if name == "sync_folder":
                    self._names = self._listing()
                if name in ("sync", "sync_folder", "replace", "link", "link_open", "unlink"):
                    self.check(self.certain())
                    self.check(self._files(self._listing()))
            return result

        return operation
