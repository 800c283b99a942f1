"""The one commit of a local file or folder, and the one way to delete.

A file is replaced by rename, so that its path always shows all of the old or all of the new. Where
the system refuses that, `without_rename.py` has the next best ways. The last look at the old file
and the rename happen under a lock that every writer of ours takes.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from tensorkeep.files import access, system
from tensorkeep.files.sinks import DescriptorSink, FileSink, Sink
from tensorkeep.files.temporary import HIDDEN, Temporary, doubtful_devices, locked, may_have_dead
from tensorkeep.files.threads import Workers
from tensorkeep.files.versions import ABSENT, Version, local_version, superseded

REMOVED = f"{HIDDEN}-removed"  # a folder while it is deleted; the next deletion there finishes it
_REPLACED = ".replaced"  # beside a staged folder, the one that it is taking the place of


class Terms(NamedTuple):
    """How a new file takes its place."""

    durable: bool | None = None  # None syncs only a replacement, which must not be a worse copy
    expected: Version | None = None  # what has to be there still; None replaces anything
    widest_mode: int = access.ANYONE
    replaces: Sequence[str] = ()  # files of other names that it stands in for, such as old shards


_PLAIN_TERMS = (Terms(), Terms(durable=False))
_SMALL_FILE = 256 << 10
_SLOW_TO_FREE = 64 << 20


def write_path(path: str, terms: Terms, size: int | None = None) -> AbstractContextManager[Sink]:
    is_small = size is not None and size <= _SMALL_FILE and terms in _PLAIN_TERMS
    is_new = is_small and system.UNNAMED and not os.access(path, os.F_OK)
    return _SmallNewFile(path, terms) if is_new else _through_a_temporary(path, terms)


class _SmallNewFile(Sink):
    """Has no name until it is whole, and so needs no lock and can leave nothing behind."""

    def __init__(self, path: str, terms: Terms) -> None:
        self._path, self._terms, self._data = path, terms, bytearray()

    def write(self, data: memoryview) -> None:
        self._data += data

    def __enter__(self) -> Sink:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None and not self._try_unnamed():
            with _through_a_temporary(self._path, self._terms) as sink:
                sink.write(memoryview(self._data))

    def _try_unnamed(self) -> bool:
        folder = self._path[: self._path.rfind("/") + 1] or "."
        if may_have_dead(folder):
            return False
        try:
            fd = system.open(folder, system.UNNAMED | os.O_WRONLY)
            try:
                if system.FORGETS_UMASK and os.fstat(fd).st_mode & stat.S_IWOTH:
                    return False
                DescriptorSink(fd).write(memoryview(self._data))
                system.flush(fd)
                system.link_open(fd, self._path)
            finally:
                system.close(fd)
        except OSError:  # it is not offered here, or the name is taken; a real failure will recur
            return False
        return True


@contextmanager
def _through_a_temporary(path: str, terms: Terms) -> Iterator[Sink]:
    with _blaming(path), _writer(path, terms) as sink:
        yield sink


def temporary_for(path: str, stem: str) -> Temporary | None:
    """A file that `commit` can put in the place of `path`, if that can be replaced at all."""
    with _blaming(path):
        old, target = _stat(path), os.path.realpath(path)
        if old and (_is_empty_and_open(old) or not _is_replaceable(path, target, old)):
            return None
        _require_writable(path, target, old)
        return _temporary_beside(target, access.first_mode([target] if old else []), stem)


def commit(temporary: Temporary, sink: FileSink, path: str, terms: Terms) -> None:
    with _blaming(path):
        _commit(temporary, sink, os.path.realpath(path), terms, path)


def commit_folder(staged: str, path: str, last: str) -> None:
    """Sync the folder `staged`, and put it in the place of `path`.

    Folders cannot be renamed over each other, so an old one steps aside first. If the process dies
    just then, `restore_replaced` brings it back. Where folders cannot be renamed at all, the files
    are copied, and the one named `last`, without which no reader takes the folder, is the last.
    """
    _sync_all(staged)
    aside, parent = staged + _REPLACED, os.path.dirname(os.path.abspath(path))
    try:
        if os.path.lexists(path):
            system.replace(path, aside)
        system.replace(staged, path)
    except OSError as error:
        restore_replaced(os.path.dirname(staged), parent)
        if error.errno not in system.REFUSALS:
            raise
        _copy_folder(staged, path, last)
    system.sync_folder(parent)
    remove(aside)
    remove(staged)


def restore_replaced(staging: str, folder: str) -> None:
    """Put back into `folder` what a commit from `staging` had moved aside and never replaced."""
    with suppress(FileNotFoundError):  # nothing is staged, or another process was quicker
        for name in os.listdir(staging):
            path = os.path.join(folder, name.removesuffix(_REPLACED))
            if name.endswith(_REPLACED) and not os.path.lexists(path):
                system.replace(os.path.join(staging, name), path)


def _sync_all(folder: str) -> None:
    for top, _, names in os.walk(folder):
        for path in filter(os.path.isfile, (os.path.join(top, name) for name in names)):
            fd = system.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
            try:
                system.sync(fd)
            finally:
                system.close(fd)
        system.sync_folder(top)


def _copy_folder(staged: str, path: str, last: str) -> None:
    import shutil

    remove(os.path.join(path, last))
    remove(path)
    names = (os.path.relpath(file, staged) for file in _files_below(staged))
    for name in sorted(names, key=lambda name: name == last):
        if name == last:
            _sync_all(path)
        system.make_folders(os.path.dirname(copy := os.path.join(path, name)))
        shutil.copyfile(os.path.join(staged, name), copy)
    _sync_all(path)


def remove(path: str, expected: Version | None = None) -> bool:
    """Delete a file, a symlink, or a folder with all in it, and say whether it is gone.

    With `expected`, it stays if it has changed since, or if a process has it open for writing.
    """
    with suppress(FileNotFoundError):
        if expected is None:
            _remove_whole(path)
            return True
        with locked(path):
            files = [each for each in _files_below(path) if not os.path.islink(each)]
            if any(map(system.is_open_for_writing, filter(os.path.isfile, files))):
                return False
            # A symlink may have been seen as itself, or as what it leads to.
            if all(local_version(path, follow_symlinks=each) != expected for each in (True, False)):
                return not os.path.lexists(path)
            _remove_whole(path)
    return not os.path.lexists(path)


def _files_below(path: str) -> list[str]:
    tree = () if os.path.islink(path) else os.walk(path)
    return [os.path.join(top, name) for top, _, names in tree for name in names] or [path]


def _remove_whole(path: str) -> None:
    """A folder loses its name first, so that a kill never leaves half of it under that name."""
    if os.path.isdir(path) and not os.path.islink(path):
        hidden = os.path.join(os.path.dirname(os.path.abspath(path)), REMOVED)
        with suppress(OSError):  # then it goes, or fails to, under its own name
            with suppress(FileNotFoundError):
                _remove_all(hidden)
            system.replace(path, hidden)
            try:
                _remove_all(hidden)
                return
            except OSError:
                system.replace(hidden, path)
    _remove_all(path)


def _remove_all(path: str) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        system.unlink(path)
        return
    for name in os.listdir(path):
        with suppress(FileNotFoundError):
            _remove_all(os.path.join(path, name))
    system.remove_empty_folder(path)


def _writer(path: str, terms: Terms) -> AbstractContextManager[Sink]:
    old, target = _stat(path), os.path.realpath(path)
    if old and not _is_replaceable(path, target, old):
        return _streaming(path)
    _require_expected(target, terms, path)
    if old and _is_empty_and_open(old):
        return _filling(path, durable=bool(terms.durable))
    _require_writable(path, target, old)
    durable = old is not None if terms.durable is None else terms.durable
    mode = access.first_mode([target] if old else terms.replaces, terms.widest_mode)
    may_rename = old or not (doubtful_devices and _lacks_rename(os.path.dirname(target)))
    if may_rename and (temporary := _temporary_beside(target, mode)):
        return _replacing(temporary, target, terms, path, durable=durable)
    from tensorkeep.files import without_rename

    if old:
        return without_rename.staging_elsewhere(
            target, old, lambda: _require_expected(target, terms, path), durable=durable
        )
    return without_rename.creating(target, mode, terms.expected == ABSENT, durable=durable)


def _lacks_rename(folder: str) -> bool:
    from tensorkeep.files.without_rename import is_known_of

    return is_known_of(folder)


def _require_expected(target: str, terms: Terms, name: str) -> None:
    if terms.expected is not None and local_version(target) != terms.expected:
        raise superseded(name)


def _require_writable(path: str, target: str, old: os.stat_result | None) -> None:
    if not os.path.basename(path):
        raise IsADirectoryError(errno.EISDIR, "The path names a folder, not a file")
    if old and _is_write_protected(target):
        raise PermissionError(errno.EACCES, "The file is write-protected")


def _temporary_beside(target: str, mode: int, stem: str = HIDDEN) -> Temporary | None:
    try:
        return Temporary(os.path.dirname(target), mode, stem)
    except OSError as error:
        if error.errno not in system.REFUSALS:
            raise
        return None


@contextmanager
def _replacing(
    temporary: Temporary, target: str, terms: Terms, name: str, *, durable: bool
) -> Iterator[Sink]:
    with temporary:
        sink = FileSink(temporary.fd, temporary.path, durable=durable)
        yield sink
        _commit(temporary, sink, target, terms, name)


def _commit(temporary: Temporary, sink: FileSink, target: str, terms: Terms, name: str) -> None:
    exists = (old := _stat(target)) is not None
    durable = exists if terms.durable is None else terms.durable
    if replaced := [target] * exists + [*terms.replaces]:
        with suppress(FileNotFoundError):  # it is gone, and the first mode is narrow enough
            access.inherit(temporary.fd, temporary.path, replaced, terms.widest_mode)
    if durable:
        system.sync(temporary.fd)
    with _freeing_later(target, old):
        if exists or not _try_new_name(temporary, target, terms):
            with locked(target):
                system.flush(temporary.fd)  # which may take long, so before the last look
                _require_expected(target, terms, name)
                if not temporary.try_rename(target):
                    from tensorkeep.files import without_rename

                    without_rename.commit(temporary, sink, target, durable=durable)
        if durable:
            system.sync_folder(os.path.dirname(target))
    temporary.clear_kept_for(target)


@contextmanager
def _freeing_later(path: str, old: os.stat_result | None) -> Iterator[None]:
    """Hold a large file while it is replaced, and let a thread wait for its blocks to be freed.

    Only on a local disk, since NFS would keep it under another name, and only if there is room to
    save again meanwhile.
    """
    fd = None
    if sys.platform == "linux" and old and old.st_size >= _SLOW_TO_FREE and os.major(old.st_dev):
        with suppress(OSError):
            if (disk := os.statvfs(path)).f_bavail * disk.f_frsize > 4 * old.st_size:
                fd = os.open(path, os.O_PATH)
    try:
        yield
    finally:
        if fd is not None:
            closer = Workers(1)
            closer.submit(partial(os.close, fd))
            closer.end_when_idle()


def _try_new_name(temporary: Temporary, target: str, terms: Terms) -> bool:
    """A name that is free needs no lock, since a writer that expects it free never renames."""
    if terms.expected is None:
        return temporary.try_rename(target)
    if terms.expected == ABSENT:
        system.flush(temporary.fd)
        with suppress(OSError):  # it is taken, or there are no hard links: the lock decides
            system.link(temporary.path, target)
            temporary.discard()
            return True
    return False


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


def _is_empty_and_open(old: os.stat_result) -> bool:
    """Whether it is empty and open here, as a NamedTemporaryFile is. That is not renamed over."""
    return stat.S_ISREG(old.st_mode) and not old.st_size and system.is_open_here(old)


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    """Name the caller's path in errors, and not a temporary one or none."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or Temporary.is_named_like(error.filename)):
            raise OSError(error.errno, error.strerror, path) from error
        raise
