"""Replaces a file by rename, so that its path always shows all of the old or all of the new.

Where the system refuses that, `without_rename.py` has the next best ways.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tensorkeep.files import system, without_rename
from tensorkeep.files.sinks import DescriptorSink, FileSink, Sink
from tensorkeep.files.temporary import HIDDEN, Temporary

_READABLE_BY_ALL = stat.S_IRGRP | stat.S_IROTH


@contextmanager
def write_path(path: str, *, durable: bool | None = None) -> Iterator[Sink]:
    """`durable=None` syncs when a file is replaced: it must not be traded for one not on disk."""
    with _blaming(path), _writer(path, durable) as sink:
        yield sink


def temporary_for(path: str, stem: str) -> Temporary | None:
    """A file that `commit` can put in the place of `path`, if that can be replaced at all."""
    with _blaming(path):
        old, target = _stat(path), os.path.realpath(path)
        if old and (_is_awaited(old) or not _is_replaceable(path, target, old)):
            return None
        _require_writable(path, target, old)
        return _temporary_beside(target, old, stem)


def commit(temporary: Temporary, sink: FileSink, path: str, durable: bool | None) -> None:
    with _blaming(path):
        old = _stat(path)
        durable = old is not None if durable is None else durable
        _commit(temporary, sink, os.path.realpath(path), old, durable=durable)


def _writer(path: str, durable: bool | None) -> AbstractContextManager[Sink]:
    old = _stat(path)
    target = os.path.realpath(path)
    if old and _is_awaited(old):
        return _filling(path, durable=bool(durable))
    if old and not _is_replaceable(path, target, old):
        return _streaming(path)
    _require_writable(path, target, old)
    durable = old is not None if durable is None else durable
    may_rename = old or not without_rename.is_known_of(os.path.dirname(target))
    if may_rename and (temporary := _temporary_beside(target, old)):
        return _replacing(target, old, temporary, durable=durable)
    if old:
        return without_rename.staging_elsewhere(target, old, durable=durable)
    return without_rename.creating(target, durable=durable)


def _require_writable(path: str, target: str, old: os.stat_result | None) -> None:
    if not os.path.basename(path):
        raise IsADirectoryError(errno.EISDIR, "The path names a folder, not a file")
    if old and _is_write_protected(target):
        raise PermissionError(errno.EACCES, "The file is write-protected")


def _temporary_beside(
    target: str, old: os.stat_result | None, stem: str = HIDDEN
) -> Temporary | None:
    try:
        return Temporary(os.path.dirname(target), _first_mode(old), stem)
    except OSError as error:
        if error.errno not in without_rename.REFUSALS:
            raise
        return None


@contextmanager
def _replacing(
    target: str, old: os.stat_result | None, temporary: Temporary, *, durable: bool
) -> Iterator[Sink]:
    with temporary:
        sink = FileSink(temporary.fd, temporary.path, durable=durable)
        yield sink
        _commit(temporary, sink, target, old, durable=durable)


def _commit(
    temporary: Temporary, sink: FileSink, target: str, old: os.stat_result | None, *, durable: bool
) -> None:
    if old:
        _inherit(temporary, old)
    if durable:
        system.sync(temporary.fd)
    if not without_rename.try_rename(temporary, target):
        without_rename.commit(temporary, sink, target, durable=durable)
    if durable:
        system.sync_folder(os.path.dirname(target))
    temporary.clear_kept_for(target)


@contextmanager
def _streaming(path: str) -> Iterator[DescriptorSink]:
    fd = system.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        yield DescriptorSink(fd)
    finally:
        system.close(fd)


@contextmanager
def _filling(path: str, *, durable: bool) -> Iterator[Sink]:
    """Write into an empty file, which is empty again after a failure."""
    with _streaming(path) as sink:
        try:
            yield sink
            if durable:
                system.sync(sink.fd)
        except BaseException:
            system.truncate(sink.fd)
            raise


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _is_replaceable(path: str, target: str, old: os.stat_result) -> bool:
    """Devices and pipes are not, nor is a name for a descriptor that someone holds open."""
    names_descriptor = os.path.abspath(path).startswith(("/dev/fd/", "/dev/stdout", "/proc/"))
    if not stat.S_ISREG(old.st_mode) or names_descriptor:
        return False
    # A link to a descriptor can lead to a file that has no name any more.
    return os.path.exists(target) or not os.path.islink(path)


def _is_write_protected(target: str) -> bool:
    effective = os.access in os.supports_effective_ids
    # Another writer may have moved it aside just now.
    return not os.access(target, os.W_OK, effective_ids=effective) and os.path.exists(target)


def _is_awaited(old: os.stat_result) -> bool:
    """Empty and open in this process, as a NamedTemporaryFile is, which a rename would bypass."""
    return stat.S_ISREG(old.st_mode) and not old.st_size and system.is_open_here(old)


def _first_mode(old: os.stat_result | None) -> int:
    """No more open than the old file, and near it in case the mode cannot be changed later."""
    if not old:
        return 0o666
    return 0o644 if old.st_mode & _READABLE_BY_ALL == _READABLE_BY_ALL else 0o600


def _inherit(temporary: Temporary, old: os.stat_result) -> None:
    for owner in (old.st_uid, -1):  # only root may give a file away; others keep the group
        try:
            system.change_owner(temporary.fd, owner, old.st_gid)
            break
        except OSError:
            continue
    try:
        system.change_mode(temporary.path, stat.S_IMODE(old.st_mode))
    except OSError as error:
        if error.errno not in without_rename.REFUSALS:  # as on a file system without modes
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
