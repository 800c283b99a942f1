"""Temporary files and locks, which the next writer clears away if their owner has died.

Names are numbered from 0, so finding the dead takes no listing of a folder that may be huge.
An owner holds a lock, which the system releases when it dies. On Windows it just holds the file
open. Names include the machine's, because the locks of a network file system may not reach other
machines.

While a temporary file is copied over its target, it is the only whole copy. A note beside it then
names the target, and it is not cleared until that target has been saved again.
"""

from __future__ import annotations

import itertools
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from zlib_ng.zlib_ng import crc32

from tensorkeep.files import system
from tensorkeep.files.sinks import DescriptorSink

HIDDEN = ".tensorkeep"
_NAME = re.compile(r"(\.tensorkeep|.*\.partial)-[0-9a-f]{8}(-\d+\.tmp(\.\w+)?|\.lock)")
_NOTE = ".whole"
_FREE_IN_A_ROW = 8  # where the search for the dead ends
_LOCK_PAUSES = (0.001, 0.004, 0.016, 0.064)  # seconds; a writer that clears needs far less
_NEW = os.O_RDWR | os.O_CREAT | os.O_EXCL

doubtful_devices: set[int] = set()  # on which a rename to a free name has been refused
_holders: set[tuple[int, int, str]] = set()  # the process, the thread and the lock


class Temporary:
    """A new file that is removed at the end of its `with` block, unless it was renamed or kept."""

    def __init__(self, folder: str, mode: int, stem: str = HIDDEN) -> None:
        """It clears away only dead files of the same `stem`."""
        self._stem = os.path.join(folder, stem + _host_tag())
        self._saw_kept = _clear_dead(self._stem)
        self._is_kept = self.is_locked = False
        self._owner = os.getpid()
        for number in itertools.count():
            self.path = f"{self._stem}-{number}.tmp"
            try:
                self.fd = system.open(self.path, _NEW, mode)
            except FileExistsError:
                continue
            except PermissionError:
                # Windows also answers so for a name whose file is still being deleted.
                if sys.platform == "win32" and number < 8 * _FREE_IN_A_ROW:
                    continue
                raise
            self._open = True
            try:
                if self._claim():
                    return
            except BaseException:
                self.discard()
                raise
            self._close()

    @staticmethod
    def is_named_like(path: object) -> bool:
        return isinstance(path, str) and bool(_NAME.fullmatch(os.path.basename(path)))

    def try_rename(self, target: str) -> bool:
        """If the system refuses, the file is still open and can be used."""
        try:
            system.flush(self.fd)
            system.replace(self.path, target)
            self._close()
        except OSError as error:
            if error.errno not in system.REFUSALS:
                raise
            return False
        return True

    def keep_for(self, target: str) -> None:
        """From now on the file outlives a failure and its owner, as the whole copy of `target`."""
        with suppress(FileNotFoundError):
            system.unlink(self.path + _NOTE)
        fd = system.open(self.path + _NOTE, _NEW)
        try:
            DescriptorSink(fd).write(memoryview(os.fsencode(target)))
            system.sync(fd)
        finally:
            system.close(fd)
        system.sync_folder(os.path.dirname(self.path))
        self._is_kept = True

    def keep(self) -> None:
        """Leave the file where it is, until another with its stem is made."""
        self._is_kept = True

    def stop_keeping(self) -> None:
        self._is_kept = False
        with suppress(OSError):
            system.unlink(self.path + _NOTE)

    def clear_kept_for(self, target: str) -> None:
        """Remove what earlier failures have left for `target`, which is whole again."""
        if self._saw_kept:
            _clear_dead(self._stem, saved=target)

    def __enter__(self) -> Temporary:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def discard(self) -> None:
        """In a forked child, this leaves the file to its parent."""
        is_unwanted = self._open and not self._is_kept and self._owner == os.getpid()
        try:
            with suppress(OSError):
                if is_unwanted and system.is_at(self.fd, self.path):
                    system.unlink(self.path)
        finally:
            with suppress(OSError):
                self._close()
        # An object store refuses to remove a file that is being written, or uploads it on close.
        if is_unwanted and os.path.lexists(self.path):
            with suppress(OSError):  # the next writer will try again
                _remove_if_dead(self.path)

    def _claim(self) -> bool:
        """Lock the new file, and say whether it is still ours: another writer may take it for dead.

        That writer holds the lock for a moment only. A lock that stays busy means that the file
        system grants none, and then nobody can clear the file either.
        """
        for pause in _LOCK_PAUSES:
            if (locked := system.try_lock(self.fd)) is not False:
                break
            time.sleep(pause)
        self.is_locked = bool(locked)
        return system.is_at(self.fd, self.path)

    def _close(self) -> None:
        if self._open:
            self._open = False
            system.close(self.fd)


def may_have_dead(folder: str) -> bool:
    """A quick look at the first name only, which is where a lone writer leaves its file."""
    return os.access(f"{folder}/{HIDDEN}{_host_tag()}-0.tmp", os.F_OK)


@cache
def _host_tag() -> str:
    return f"-{crc32(socket.gethostname().encode()):08x}"


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Wait until no other writer of ours holds `path`, and hold it. A thread may do so twice.

    The lock is on a file of its own, since users lock their checkpoints and folders themselves.
    Where the folder takes no new file or has no locks, nobody is excluded.
    """
    folder, name = os.path.split(os.path.abspath(path))
    lock = os.path.join(os.path.realpath(folder), f"{HIDDEN}-{crc32(os.fsencode(name)):08x}.lock")
    holder = (os.getpid(), threading.get_ident(), lock)
    if holder in _holders:
        yield
        return
    fd = None
    try:
        _holders.add(holder)
        if (fd := _acquire(lock)) is not None:
            # An object store removes a file only once it is uploaded, and uploads an empty one
            # only after it is closed.
            with suppress(OSError):
                system.write(fd, memoryview(b"\n"))
                system.flush(fd)
        yield
    finally:
        _holders.discard(holder)
        if fd is not None:
            try:
                with suppress(OSError):  # the next writer will; on Windows, closing does
                    system.unlink(lock)
            finally:
                with suppress(OSError):
                    system.close(fd)


def _acquire(lock: str) -> int | None:
    grants_locks = False
    for attempt in itertools.count():
        try:
            fd = _open_to_lock(lock, os.O_CREAT)
        except OSError as error:
            if error.errno not in system.REFUSALS:
                raise
            # Windows refuses while another holds the file, and while it is being removed.
            if sys.platform != "win32" or (attempt > 3 and not os.path.lexists(lock)):
                return None
        else:
            with ExitStack() as unless_held:
                unless_held.callback(system.close, fd)
                is_busy = system.try_lock(fd) is False
                if is_busy and not grants_locks:
                    with Temporary(os.path.dirname(lock), 0o600) as probe:
                        is_busy = grants_locks = probe.is_locked
                if not is_busy and (sys.platform == "win32" or system.is_at(fd, lock)):
                    unless_held.pop_all()
                    return fd
        time.sleep(_LOCK_PAUSES[min(attempt, len(_LOCK_PAUSES) - 1)])
    return None


def _open_to_lock(path: str, flags: int = 0) -> int:
    if sys.platform == "win32":
        return system.windows.open_alone(path, flags)
    flags |= os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        return system.open(path, os.O_WRONLY | flags)  # NFS locks only what is open for writing
    except PermissionError:
        return system.open(path, os.O_RDONLY | flags)


def _clear_dead(stem: str, saved: str | None = None) -> bool:
    """Say whether any file was spared as the whole copy of a target other than `saved`."""
    free, spared = 0, False
    numbers = itertools.count()
    while free < _FREE_IN_A_ROW:
        path = f"{stem}-{next(numbers)}.tmp"
        free = 0 if os.path.lexists(path) else free + 1
        if not free:
            with suppress(OSError):
                if (target := _kept_for(path)) not in (None, saved):
                    spared = True
                elif _remove_if_dead(path) and target:
                    system.unlink(path + _NOTE)
    return spared


def _kept_for(path: str) -> str | None:
    if not os.path.isfile(path + _NOTE):
        return None
    with open(path + _NOTE, "rb") as note:
        return os.fsdecode(note.read(1 << 16))


def _remove_if_dead(path: str) -> bool:
    fd = _open_to_lock(path)
    try:
        if sys.platform == "win32":
            return True
        is_dead = bool(system.try_lock(fd)) and system.is_at(fd, path)
        if is_dead:
            system.unlink(path)
        return is_dead
    finally:
        system.close(fd)
