"""The one seam between us and the file system, so that tests can fail any single operation.

Call these as `system.write(...)`, never through a name imported from here.
"""

from __future__ import annotations

import errno
import os
import signal
import stat
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

if sys.platform == "win32":
    from tensorkeep.files import windows as windows
else:
    import fcntl
    import resource

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
# What a file system answers when it will not do something, as opposed to having failed at it.
REFUSALS = UNSUPPORTED | {
    *(errno.EACCES, errno.EPERM, errno.EROFS),
    *(errno.EBUSY, errno.EEXIST, errno.ETXTBSY, errno.EXDEV),
}
UNNAMED: int = getattr(os, "O_TMPFILE", 0)  # opens a file without a name in a folder, on Linux
# Linux before 6.0 may give such a file its mode without the umask.
FORGETS_UMASK = sys.platform == "linux" and int(os.uname().release.partition(".")[0]) < 6
_NO_ACL = UNSUPPORTED | {errno.ENODATA}
_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
_LARGEST_READ = 1 << 30  # macOS refuses 2 GiB at once
_seeking = threading.Lock()


def open(path: str, flags: int, mode: int = 0o666) -> int:
    if sys.platform == "win32":
        return windows.open_shared(path, flags)
    return os.open(path, flags, mode)


def close(fd: int) -> None:
    os.close(fd)


def flush(fd: int) -> None:
    """Close a duplicate: network file systems send the last bytes then, and report failed writes.

    The descriptor itself stays open and keeps its lock.
    """
    close(os.dup(fd))


def read_at(fd: int, out: memoryview, offset: int) -> int:
    """Read once, perhaps less than fits."""
    if hasattr(os, "preadv"):
        return os.preadv(fd, [out[:_LARGEST_READ]], offset)
    with _seeking:
        os.lseek(fd, offset, os.SEEK_SET)
        data = os.read(fd, len(out))
    out[: len(data)] = data
    return len(data)


def write(fd: int, data: memoryview) -> int:
    """Write once, perhaps not everything."""
    return os.write(fd, data)


def preallocate(fd: int, size: int, after: int | None = None) -> bool:
    """Reserve space if that is cheap, and say so: writes get faster, and a full disk fails now.

    Space `after` an offset does not add to the file's length until it is written.
    """
    # Not os.posix_fallocate: where the file system lacks the call, glibc writes every block.
    allocate = libc_function("fallocate64") or libc_function("fallocate")
    if allocate is None:
        return False
    import ctypes

    mode = 0 if after is None else 1  # FALLOC_FL_KEEP_SIZE
    if allocate(fd, mode, ctypes.c_int64(after or 0), ctypes.c_int64(size)) != 0:
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))
        return False
    return True


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Let the disk begin on bytes that `sync` will wait for. Only a hint."""
    if begin := libc_function("sync_file_range"):
        import ctypes

        begin(fd, ctypes.c_int64(offset), ctypes.c_int64(size), 2)  # SYNC_FILE_RANGE_WRITE


def bypass_cache(fd: int, on: bool) -> bool:
    """Switch direct I/O, and say whether it is now on. Its writes must be page-aligned."""
    if sys.platform != "linux":
        return False
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | (os.O_DIRECT if on else 0))
    except OSError:
        return False
    return on


def sync(fd: int) -> None:
    try:
        _sync_fully(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def sync_folder(path: str) -> None:
    """Make renames in a folder durable, where the system offers a way."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows, or a folder that may be written but not listed
        return
    try:
        _sync_fully(fd)
    except OSError as error:
        if error.errno not in {*UNSUPPORTED, errno.EBADF, errno.EACCES, errno.EPERM}:
            raise
    finally:
        os.close(fd)


def _sync_fully(fd: int) -> None:
    if sys.platform == "darwin":  # where fsync stops short of the disk
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def replace(source: str, target: str) -> None:
    if sys.platform == "win32":
        windows.replace(source, target)
    else:
        os.replace(source, target)


def link(source: str, target: str) -> None:
    os.link(source, target)


def link_open(fd: int, target: str) -> None:
    """Name a file that was opened with `UNNAMED`."""
    os.link(f"/proc/self/fd/{fd}", target, src_dir_fd=fd)  # only `linkat` follows that link


def unlink(path: str) -> None:
    os.unlink(path)


def truncate(fd: int) -> None:
    os.ftruncate(fd, 0)


def change_owner(fd: int, user: int, group: int) -> None:
    if hasattr(os, "fchown"):
        os.fchown(fd, user, group)


def change_mode(file: str | int, mode: int) -> None:
    os.chmod(file, mode)


def read_acl(path: str, *, default: bool = False) -> bytes | None:
    """A file's POSIX ACL, or the `default` one that a folder gives to new files."""
    if sys.platform != "linux":
        return None
    try:
        return os.getxattr(path, _DEFAULT_ACL if default else _ACL)
    except OSError as error:
        if not _means_no_acl(error, path):
            raise
        return None


def change_acl(fd: int, acl: bytes | None) -> None:
    if sys.platform != "linux":
        return
    try:
        if acl:
            os.setxattr(fd, _ACL, acl)
        else:
            os.removexattr(fd, _ACL)
    except OSError as error:
        if acl or not _means_no_acl(error, fd):
            raise


def _means_no_acl(error: OSError, file: str | int) -> bool:
    if error.errno == errno.EIO:  # which is rclone's answer, and from a disk a real failure
        return not os.major(os.stat(file).st_dev)
    return error.errno in _NO_ACL | REFUSALS


def change_time(path: str, modified_ns: int) -> None:
    """Of a symlink itself, where that can be done, and never of what it leads to."""
    times = (modified_ns, modified_ns)
    if os.utime in os.supports_follow_symlinks:
        os.utime(path, ns=times, follow_symlinks=False)
    elif not os.path.islink(path):
        os.utime(path, ns=times)


def make_symlink(target: str, path: str) -> None:
    os.symlink(target, path)


def make_folders(path: str) -> None:
    os.makedirs(path, exist_ok=True)


def make_durable_folders(path: str) -> None:
    """A synced file is only as durable as the folders that lead to it."""
    if not os.path.isdir(path := os.path.abspath(path)):
        make_durable_folders(os.path.dirname(path))
        make_folders(path)
        sync_folder(os.path.dirname(path))


def remove_empty_folder(path: str) -> None:
    os.rmdir(path)


def most_open_files() -> int:
    if sys.platform == "win32":
        return 8192  # its C runtime's limit on descriptors
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def is_same_file(a: os.stat_result, b: os.stat_result) -> bool:
    # On Windows, a path and a descriptor do not always report the same device.
    return a.st_ino == b.st_ino and (a.st_dev == b.st_dev or sys.platform == "win32")


def is_at(fd: int, path: str) -> bool:
    """Whether `path` still names the open file."""
    try:
        return is_same_file(os.fstat(fd), os.lstat(path))
    except FileNotFoundError:
        return False


def is_open_here(file: os.stat_result) -> bool:
    """Whether this process has a descriptor of the file."""
    is_listed = sys.platform != "win32" and os.path.isdir("/dev/fd")
    for fd in map(int, os.listdir("/dev/fd")) if is_listed else range(1024):
        with suppress(OSError):  # such as that of the listing itself
            if is_same_file(os.fstat(fd), file):
                return True
    return False


def is_open_for_writing(path: str) -> bool:
    """Whether a process of this machine may yet write to the file. macOS does not tell."""
    if sys.platform == "win32":
        return windows.is_open_for_writing(path)
    if sys.platform != "linux":
        return False
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        file = os.fstat(fd)
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # the usual notice would kill us
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)  # granted only without writers
        return False
    except OSError as refusal:
        # A network file system refuses for its own reasons, and any refuses for another's file.
        if refusal.errno == errno.EAGAIN and os.major(file.st_dev):
            return True
    finally:
        os.close(fd)
    import glob

    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            is_writer = os.lstat(link).st_mode & stat.S_IWUSR and os.readlink(link).startswith("/")
            if is_writer and is_same_file(os.stat(link), file):
                return True
    return False


def try_lock(fd: int) -> bool | None:
    """Take a lock that ends with the process. None where the file system has no locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@cache
def libc_function(name: str) -> Any:
    """A call of Linux's that Python does not wrap, or None."""
    if sys.platform != "linux":
        return None
    import ctypes

    return getattr(ctypes.CDLL(None, use_errno=True), name, None)
