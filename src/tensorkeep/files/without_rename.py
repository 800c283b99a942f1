"""Commits a file where one rename cannot, so that a whole copy exists at every moment.

| the system refuses | as on | so we |
| --- | --- | --- |
| a rename onto a file | SFTP; Windows if it is open, without NTFS | move the old file aside first |
| any rename | object stores, a bind-mounted file | copy the finished file over the old one |
| a new file in the folder | a read-only folder | finish it in the temporary folder, then copy |
"""

from __future__ import annotations

import errno
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cache

from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import TensorkeepWarning, printable
from tensorkeep.files import system
from tensorkeep.files.sinks import FileSink, Sink
from tensorkeep.files.temporary import Temporary, doubtful_devices

# On Windows a virus scanner or a reader often holds a file for a moment. In seconds:
_PAUSES = (0, 0.01, 0.03, 0.1, 0.3) if sys.platform == "win32" else (0,)

_warned_folders: set[str] = set()


def is_known_of(folder: str) -> bool:
    """Whether `folder` lacks rename. It is asked only once its file system has refused one."""
    return os.stat(folder).st_dev in doubtful_devices and _refuses_an_empty_file(folder)


def commit(temporary: Temporary, finished: FileSink, target: str, *, durable: bool) -> None:
    """Give `target` the content of `temporary`, after a rename was refused."""
    for pause in _PAUSES:
        time.sleep(pause)
        if (pause and temporary.try_rename(target)) or _rename_in_two_steps(temporary, target):
            return
    if os.path.exists(target):
        _overwrite(temporary, finished, target, durable=durable)
    else:
        doubtful_devices.add(os.stat(temporary.path).st_dev)
        mode = os.fstat(temporary.fd).st_mode & 0o777
        with creating(target, mode, False, durable=durable) as sink:
            _copy(finished, sink)
    temporary.discard()
    if os.path.exists(temporary.path):
        _warn(f"{temporary.path} is a spare copy of {target}, and could not be removed")


@contextmanager
def creating(target: str, mode: int, must_be_new: bool, *, durable: bool) -> Iterator[Sink]:
    """Write a new file under its own name, and remove it after a failure."""
    fd = system.open(
        target, os.O_WRONLY | os.O_CREAT | (os.O_EXCL if must_be_new else os.O_TRUNC), mode
    )
    try:
        with _finishing(fd, target, durable=durable) as sink:
            # Without the path, so that Python shows it once for a run with many folders.
            _warn_once(
                target,
                "this file system cannot rename a finished file into place, so new files are "
                "written under their own names. If the process is killed, one may be incomplete",
            )
            yield sink
    except BaseException as failure:
        try:
            system.unlink(target)
        except OSError:
            _tell_what_is_left(failure, target, "The file is incomplete, and could not be removed")
        raise
    if durable:
        system.sync_folder(os.path.dirname(target))


def staging_elsewhere(
    target: str, old: os.stat_result, last_look: Callable[[], None], *, durable: bool
) -> AbstractContextManager[Sink]:
    """Replace a file in a folder that takes no new files."""
    import shutil
    import tempfile

    with suppress(OSError):
        if shutil.disk_usage(folder := tempfile.gettempdir()).free > old.st_size:
            return _staged(Temporary(folder, 0o600), target, last_look, durable=durable)
    if system.is_open_here(old):  # what is being saved may be read from it
        raise OSError(
            errno.ENOSPC,
            "The file is open, and there is nowhere to finish the new one before it is "
            "overwritten. Set TMPDIR to a folder with room for it",
        )
    return _unstaged(target, durable=durable)


@contextmanager
def _staged(
    temporary: Temporary, target: str, last_look: Callable[[], None], *, durable: bool
) -> Iterator[Sink]:
    with temporary:
        sink = FileSink(temporary.fd, temporary.path, durable=durable)
        try:
            yield sink
            if durable:
                system.sync(temporary.fd)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            where = os.path.dirname(temporary.path)
            cause = f"{error.strerror} in {where}, so the file is unchanged. Set TMPDIR elsewhere"
            raise OSError(error.errno, cause) from error
        last_look()
        _overwrite(temporary, sink, target, durable=durable)
    temporary.clear_kept_for(target)


@contextmanager
def _unstaged(target: str, *, durable: bool) -> Iterator[Sink]:
    _warn_once(
        target,
        f"{target} is overwritten with no second copy, since neither its folder nor TMPDIR has "
        "room for one. If that is interrupted, the old and the new content are both lost",
    )
    fd = system.open(target, os.O_WRONLY | os.O_TRUNC)
    try:
        with _finishing(fd, target, durable=durable) as sink:
            yield sink
    except BaseException as failure:
        _tell_what_is_left(failure, target, "The file is incomplete, and its old content is lost")
        raise


def _rename_in_two_steps(temporary: Temporary, target: str) -> bool:
    """Between the steps nothing is at `target`, and the old file is whole beside it."""
    aside = f"{target}.{os.urandom(4).hex()}.old"
    try:
        try:
            system.replace(target, aside)
        except OSError:
            return False
        if sys.platform != "win32":  # where it happens only while the file is open
            _warn_once(
                target,
                f"{target} cannot be replaced in one step, so the old file is moved aside first. "
                "If the process is killed just then, that file's name ends in .old",
            )
        return temporary.try_rename(target)
    finally:
        if os.path.exists(aside):
            _remove_or_restore(aside, target)


def _remove_or_restore(aside: str, target: str) -> None:
    """Remove the old file if a new one is in its place, and otherwise put it back."""
    try:
        if os.path.exists(target):
            system.unlink(aside)
        else:
            system.replace(aside, target)
    except BaseException as failure:
        _warn(f"the old content of {target} is left in {aside}")
        if not isinstance(failure, OSError):
            raise


def _overwrite(temporary: Temporary, finished: FileSink, target: str, *, durable: bool) -> None:
    _warn_once(
        target,
        f"{target} cannot be replaced by rename, so the new file is finished first and then "
        "copied over it. If that is interrupted, a file .tensorkeep-*.tmp in "
        f"{os.path.dirname(temporary.path)} holds the whole new content",
    )
    old_size, is_truncated = os.path.getsize(target), False
    try:
        temporary.keep_for(target)
        fd = system.open(target, os.O_WRONLY | os.O_TRUNC)
        is_truncated = True
        with _finishing(fd, target, durable=durable) as sink:
            _copy(finished, sink)
    except BaseException as failure:
        # Ctrl-C can arrive between the truncation and the line after it.
        if is_truncated or os.path.getsize(target) < old_size:
            left = f"The file is incomplete. Copy {temporary.path} over it, which is whole and new"
            _tell_what_is_left(failure, target, left)
        else:
            temporary.stop_keeping()
        raise
    temporary.stop_keeping()


@contextmanager
def _finishing(fd: int, path: str, *, durable: bool) -> Iterator[Sink]:
    try:
        # A file of full length whose end was never written could pass for a whole one.
        yield FileSink(fd, path, durable=durable, preallocate=False)
        if durable:
            system.sync(fd)
    finally:
        system.close(fd)


def _copy(finished: FileSink, sink: Sink) -> None:
    buffer = memoryview(bytearray(CHUNK))
    with closing(finished.read_back()) as source:
        for offset in range(0, source.size, CHUNK):
            source.read_into(offset, piece := buffer[: source.size - offset])
            sink.write(piece)


@cache
def _refuses_an_empty_file(folder: str) -> bool:
    with Temporary(folder, 0o600) as probe:
        if not probe.try_rename(renamed := f"{probe.path}.{os.urandom(4).hex()}"):
            return True
    system.unlink(renamed)
    return False


def _tell_what_is_left(failure: BaseException, target: str, left: str) -> None:
    if isinstance(failure, OSError) and failure.errno:
        raise OSError(failure.errno, f"{failure.strerror}. {left}") from failure
    _warn(f"{target}: {left}")


def _warn_once(target: str, message: str) -> None:
    if (folder := os.path.dirname(target)) not in _warned_folders:
        _warn(message)
        _warned_folders.add(folder)


def _warn(message: str) -> None:
    warnings.warn(printable(message), TensorkeepWarning, stacklevel=1)
