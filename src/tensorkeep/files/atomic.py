"""Replaces a file by rename, so that its path always shows all of the old or all of the new."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensorkeep.files import system
from tensorkeep.files.sinks import DescriptorSink, FileSink, Sink
from tensorkeep.files.temporary import Temporary

_IN_PLACE = "To overwrite it in place, which is not atomic, pass open(path, 'wb') instead"


@contextmanager
def write_path(path: str, *, durable: bool | None = None) -> Iterator[Sink]:
    """`durable=None` syncs when a file is replaced: it must not be traded for one not on disk."""
    with _blaming(path):
        old = _stat(path)
        target = os.path.realpath(path)
        is_awaited = old is not None and _is_awaited(old)
        if is_awaited or (old and not _is_replaceable(path, target, old)):
            fd = system.open(path, os.O_WRONLY | os.O_TRUNC)
            try:
                yield DescriptorSink(fd)
                if is_awaited and durable:
                    system.sync(fd)
            except BaseException:
                if is_awaited:
                    system.truncate(fd)
                raise
            finally:
                system.close(fd)
            return
        if not os.path.basename(path):
            raise IsADirectoryError(errno.EISDIR, "The path names a folder, not a file")
        durable = old is not None if durable is None else durable
        with _staging(target, old) as temporary:
            yield FileSink(temporary.fd, temporary.path, durable=durable)
            if old:
                _inherit(temporary, old)
            if durable:
                system.sync(temporary.fd)
            _commit(temporary, target)
        if durable:
            system.sync_folder(os.path.dirname(target))


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _is_replaceable(path: str, target: str, old: os.stat_result) -> bool:
    """Devices and pipes are not, nor is a name for a descriptor that someone holds open."""
    names_descriptor = os.path.abspath(path).startswith(("/dev/fd/", "/dev/stdout", "/proc/"))
    return stat.S_ISREG(old.st_mode) and not names_descriptor and os.path.exists(target)


def _is_awaited(old: os.stat_result) -> bool:
    """Empty and open in this process, as a NamedTemporaryFile is, which a rename would bypass."""
    if not stat.S_ISREG(old.st_mode) or old.st_size or not os.path.isdir("/dev/fd"):
        return False
    for fd in os.listdir("/dev/fd"):
        with suppress(OSError):  # such as that of the listing itself
            if os.path.samestat(os.fstat(int(fd)), old):
                return True
    return False


def _staging(target: str, old: os.stat_result | None) -> Temporary:
    effective = os.access in os.supports_effective_ids
    if old and not os.access(target, os.W_OK, effective_ids=effective):
        raise PermissionError(errno.EACCES, "The file is write-protected")
    try:
        # Private until it has the old file's mode, which may be stricter than the umask.
        return Temporary(os.path.dirname(target), 0o600 if old else 0o666)
    except OSError as error:
        if old and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            cause = f"The file's folder is not writable, so it cannot be replaced. {_IN_PLACE}"
            raise OSError(error.errno, cause) from error
        raise


def _inherit(temporary: Temporary, old: os.stat_result) -> None:
    for owner in (old.st_uid, -1):  # only root may give a file away; others keep the group
        with suppress(OSError):
            system.change_owner(temporary.fd, owner, old.st_gid)
            break
    with suppress(PermissionError, NotImplementedError):  # file systems without modes
        system.change_mode(temporary.path, stat.S_IMODE(old.st_mode))


def _commit(temporary: Temporary, target: str) -> None:
    try:
        temporary.rename(target)
    except OSError as error:
        if error.errno in (errno.EBUSY, errno.EXDEV, errno.EPERM):
            cause = f"The file cannot be renamed over (is it a bind mount?). {_IN_PLACE}"
            raise OSError(error.errno, cause) from error
        raise


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    """Name the caller's path in errors, and not a temporary one or none."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or Temporary.is_named_like(error.filename)):
            raise OSError(error.errno, error.strerror, path) from error
        raise
