"""A FUSE file system that passes calls on to a folder, but lacks things that a disk has.

    python poor_file_system.py FOLDER MOUNT KIND [CALL=ERRNO ...]

KIND is a key of `KINDS`. None of them has fallocate. End it with `fusermount -u MOUNT`.
"""

import ctypes
import errno
import fcntl
import os
import sys

import fuse

STAT_FIELDS = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_atime", "st_mtime")


def require(condition, code):
    if not condition:
        raise fuse.FuseOSError(code)


class Disk(fuse.Operations):
    def __init__(self, folder, refused):
        self.folder, self.refused = folder, refused

    def __call__(self, call, path, *args):
        require(call not in self.refused, self.refused.get(call))
        return super().__call__(call, path and self.folder + path, *args)

    def getattr(self, path, fd=None):
        found = os.fstat(fd) if fd else os.lstat(path)
        return {field: getattr(found, field) for field in STAT_FIELDS}

    def readdir(self, path, fd):
        return [".", "..", *os.listdir(path)]

    def create(self, path, mode):
        return os.open(path, os.O_RDWR | os.O_CREAT, mode)

    def open(self, path, flags):
        return os.open(path, flags & ~os.O_DIRECT)

    def read(self, path, size, offset, fd):
        return os.pread(fd, size, offset)

    def write(self, path, data, offset, fd):
        return os.pwrite(fd, data, offset)

    def truncate(self, path, size, fd=None):
        os.truncate(path, size)

    def flock(self, path, fd, operation):
        fcntl.flock(fd, operation | fcntl.LOCK_NB)

    def release(self, path, fd):
        os.close(fd)

    def rename(self, old, new):
        os.rename(old, self.folder + new)

    def link(self, new, old):
        os.link(self.folder + old, new)

    chmod, chown, mkdir, rmdir, unlink = os.chmod, os.chown, os.mkdir, os.rmdir, os.unlink


class Sftp(Disk):
    """Renames only onto a free name."""

    def rename(self, old, new):
        require(not os.path.exists(self.folder + new), errno.EPERM)
        super().rename(old, new)


class Smb(Disk):
    """A lock keeps every other descriptor from reading and writing the file."""

    def __init__(self, *args):
        super().__init__(*args)
        self.locked = {}  # inodes by descriptor

    def flock(self, path, fd, operation):
        super().flock(path, fd, operation)
        self.locked[fd] = None if operation & fcntl.LOCK_UN else os.fstat(fd).st_ino

    def read(self, path, size, offset, fd):
        self._require_unlocked(fd)
        return super().read(path, size, offset, fd)

    def write(self, path, data, offset, fd):
        self._require_unlocked(fd)
        return super().write(path, data, offset, fd)

    def release(self, path, fd):
        self.locked.pop(fd, None)
        super().release(path, fd)

    def _require_unlocked(self, fd):
        inode = os.fstat(fd).st_ino
        require(inode not in self.locked.values() or self.locked.get(fd) == inode, errno.EACCES)


class ObjectStore(Disk):
    """Follows Mountpoint for Amazon S3's doc/SEMANTICS.md, with overwriting and deleting allowed.

    A file is written once and in order. Until fsync or close ends that, it cannot be opened or
    removed. A descriptor that has written cannot read.
    """

    def __init__(self, folder, refused):
        lacking = dict.fromkeys(("rename", "link", "chmod", "chown"), errno.ENOSYS)
        super().__init__(folder, lacking | refused)
        self.uploads = {}  # paths by descriptor
        self.writers = set()

    def create(self, path, mode):
        return self._begin(super().create(path, mode), path)

    def open(self, path, flags):
        require(path not in self.uploads.values(), errno.EPERM)
        if not flags & os.O_ACCMODE:
            return super().open(path, flags)
        require(flags & os.O_TRUNC, errno.EPERM)
        return self._begin(super().open(path, flags), path)

    def read(self, path, size, offset, fd):
        require(fd not in self.writers, errno.EBADF)
        return super().read(path, size, offset, fd)

    def write(self, path, data, offset, fd):
        require(fd in self.uploads, errno.EPERM)
        require(offset == os.fstat(fd).st_size, errno.EINVAL)
        return super().write(path, data, offset, fd)

    def truncate(self, path, size, fd=None):
        raise fuse.FuseOSError(errno.EPERM)

    def fsync(self, path, datasync, fd):
        self.uploads.pop(fd, None)

    def flush(self, path, fd):
        if os.fstat(fd).st_size:
            self.uploads.pop(fd, None)

    def release(self, path, fd):
        self.uploads.pop(fd, None)
        self.writers.discard(fd)
        super().release(path, fd)

    def unlink(self, path):
        require(path not in self.uploads.values(), errno.EPERM)
        os.unlink(path)

    def _begin(self, fd, path):
        self.uploads[fd] = path
        self.writers.add(fd)
        return fd


KINDS = {"disk": Disk, "sftp": Sftp, "smb": Smb, "object-store": ObjectStore}


class Mount(fuse.FUSE):
    def flock(self, path, info, operation):
        return self.operations("flock", path and path.decode(), info.contents.fh, operation)


class OperationsWithFlock(ctypes.Structure):
    """fusepy's table ends before libfuse's does."""

    _file = ctypes.POINTER(fuse.fuse_file_info)
    _fields_ = (
        *fuse.fuse_operations._fields_,
        *((name, ctypes.c_void_p) for name in ("poll", "write_buf", "read_buf")),
        ("flock", ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, _file, ctypes.c_int)),
    )


if __name__ == "__main__":
    folder, mount, kind, *lacking = sys.argv[1:]
    refused = {call: getattr(errno, name) for call, name in (each.split("=") for each in lacking)}
    operations = KINDS[kind](folder, refused)
    fuse.fuse_operations = OperationsWithFlock
    options = {"big_writes": True, "atomic_o_trunc": True, "foreground": True, "nothreads": True}
    # Unless told otherwise, libfuse removes a file that is open by renaming it.
    Mount(operations, mount, hard_remove="rename" in operations.refused, **options)
