"""Writes a file to any store, and believes that it is there only after reading it back.

A store's word is not enough. WebHDFS reports success for a move that it refused, SMB and DBFS
refuse to move onto a file, and a copy may still be running when its request returns.
"""

from __future__ import annotations

import errno
import secrets
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from fsspec import AbstractFileSystem

from tensorkeep.errors import TensorkeepWarning
from tensorkeep.files.sinks import Sink

if TYPE_CHECKING:
    from tensorkeep.remote.store import Info, Store

# These show nothing of a file until it is closed, and then all of it, so they need no draft.
_ATOMIC_ON_CLOSE = {"abfs", "hf"}
_SAMPLE = 64 << 10
_COPY_SECONDS = 60  # to wait for a copy, and more for a large one
_SLOWEST_COPY = 5 << 20  # bytes a second


@contextmanager
def write_and_confirm(target: Store, old: Info | None) -> Iterator[Sink]:
    """`old` describes the file that is being replaced."""
    if target.connection.protocol in _ATOMIC_ON_CLOSE:
        with _writing(target, target) as sink:
            yield sink
        with suppress(PermissionError):  # a job may be allowed only to write
            if not _Commit(target, old, sink).has_arrived():
                raise not_stored(target)
        return
    draft = target.parent().child(f".tensorkeep-{secrets.token_hex(8)}.tmp")
    try:
        with _writing(draft, target) as sink:
            yield sink
        if (found := draft.info()) is None or found["size"] not in (sink.size, None):
            raise not_stored(target)
    except BaseException:
        _discard(draft)
        raise
    _Commit(target, old, sink).publish(draft)


def not_stored(target: Store) -> OSError:
    message = "The store reported success, but does not have the new file. Save it again"
    return OSError(errno.EIO, message, target.name)


class _FileSink(Sink):
    """Keeps the last bytes, by which the file is known when it is read back."""

    def __init__(self, store: Store, file: Any) -> None:
        self._store, self._file = store, file
        self.size, self.end = 0, b""

    def write(self, data: memoryview) -> None:
        with self._store.accessing():
            self._file.write(bytes(data))
        self.size += len(data)
        self.end = (self.end + data[-_SAMPLE:])[-_SAMPLE:]


@contextmanager
def _writing(place: Store, target: Store) -> Iterator[_FileSink]:
    with target.accessing():
        file = place.fs.open(place.path, "wb")
    try:
        yield _FileSink(target, file)
    except BaseException:
        with suppress(OSError), target.accessing():
            if place is target:
                file.closed = True  # or collecting it would close it, which publishes it
                file.discard()
            else:
                file.close()
        raise
    with target.accessing():
        file.close()


class _Commit:
    def __init__(self, target: Store, old: Info | None, written: _FileSink) -> None:
        self._target, self._old, self._written = target, old, written
        self._draft: Store | None = None

    def publish(self, draft: Store) -> None:
        self._draft = draft
        try:
            if type(draft.fs).mv is AbstractFileSystem.mv:  # it copies, and expands patterns
                self._copy(draft)
            else:
                self._move(draft)
        except OSError as error:
            if self._is_as_before():
                _discard(draft)
                raise
            if not _may_exist(draft):
                raise
            message = f"{error.strerror}. The new file is whole at {draft.name!r}"
            raise OSError(error.errno, message, self._target.name) from error
        except BaseException:
            if self._is_as_before():
                _discard(draft)
            raise
        _discard(draft)

    def has_arrived(self) -> bool:
        """Whether the target is our file, or one that another job has saved over it since."""
        target, written = self._target, self._written
        if (now := target.info()) is None:
            return False
        size = written.size if now["size"] is None else now["size"]
        end = self._read(max(size - _SAMPLE, 0), size, target)
        if (size, end) == (written.size, written.end):
            return True
        if not any(end) or target.is_version(now, self._old):
            return False
        return not self._is_part_of_draft(size, end)

    def _is_part_of_draft(self, size: int, end: bytes) -> bool:
        """Whether a file that ends so is a copy that has got only so far."""
        if size >= self._written.size or not (self._draft and self._draft.exists()):
            return False
        return end == self._read(size - len(end), size, self._draft)

    def _read(self, start: int, end: int, file: Store) -> bytes:
        with self._target.accessing():
            return file.fs.cat_file(file.path, start=start, end=end) if end else b""

    def _copy(self, draft: Store) -> None:
        with self._target.accessing():
            draft.fs.cp_file(draft.path, self._target.path)
        deadline = time.monotonic() + _COPY_SECONDS + self._written.size / _SLOWEST_COPY
        pause = 0.05
        while not self.has_arrived():
            if time.monotonic() > deadline:
                raise OSError(errno.EIO, "The store did not finish its copy", self._target.name)
            time.sleep(pause)
            pause = min(2 * pause, 5)

    def _move(self, draft: Store) -> None:
        try:
            self._rename(draft, self._target)
        except OSError:
            if not (draft.exists() and self._target.exists()):
                raise
            self._swap(draft)
        if not self.has_arrived():
            raise not_stored(self._target)

    def _swap(self, draft: Store) -> None:
        """Move the old file aside first, so that there is a whole copy at every moment."""
        target = self._target
        aside = target.parent().child(
            f"{target.path.rpartition('/')[2]}.{secrets.token_hex(4)}.old"
        )
        try:
            self._rename(target, aside)
            self._rename(draft, target)
        except BaseException as error:
            with suppress(OSError):
                if not target.exists():
                    self._rename(aside, target)
            if isinstance(error, OSError) and _may_exist(aside):
                message = f"{error.strerror}. The old file is whole at {aside.name!r}"
                raise OSError(error.errno, message, target.name) from error
            raise
        if not self.has_arrived():
            message = f"The store lost the new file. The old file is whole at {aside.name!r}"
            raise OSError(errno.EIO, message, target.name)
        _discard(aside)
        _warn_once(target.name.rpartition("::")[2].partition("://")[0])

    def _rename(self, source: Store, destination: Store) -> None:
        try:
            with self._target.accessing():
                source.fs.mv(source.path, destination.path)
        except OSError:
            if source.exists() or not destination.exists():
                raise
            return  # only the reply was lost
        if source.exists():
            raise OSError(errno.EIO, "The store refused to move the file", self._target.name)

    def _is_as_before(self) -> bool:
        with suppress(OSError):
            return self._target.is_version(self._target.info(), self._old)
        return False


def _may_exist(file: Store) -> bool:
    with suppress(OSError):
        return file.exists()
    return True


def _discard(file: Store) -> None:
    with suppress(OSError):
        file.remove(folder=False)


@cache
def _warn_once(protocol: str) -> None:
    warnings.warn(
        f"{protocol}:// cannot replace a file in one step, so the old one is moved aside first. "
        "If the process is killed just then, the old file is left with a name that ends in .old",
        TensorkeepWarning,
        stacklevel=2,
    )
