"""Opens files on Windows so that they can be renamed and removed while open, as on POSIX."""

from __future__ import annotations

import ctypes
import msvcrt
import os
import struct
import sys
from ctypes import wintypes

assert sys.platform == "win32"  # type checkers elsewhere skip the rest

_READ, _WRITE, _DELETE = 0x8000_0000, 0x4000_0000, 0x1_0000
_SHARE_ALL, _SHARE_WRITE, _SHARE_NOTHING = 7, 2, 0
_NORMAL, _DELETE_ON_CLOSE = 0x80, 0x400_0000
_ACCESS = {os.O_RDONLY: _READ, os.O_WRONLY: _WRITE, os.O_RDWR: _READ | _WRITE}
_DISPOSITION = {
    os.O_CREAT | os.O_EXCL: 1,  # CREATE_NEW
    os.O_CREAT | os.O_TRUNC: 2,  # CREATE_ALWAYS
    0: 3,  # OPEN_EXISTING
    os.O_CREAT: 4,  # OPEN_ALWAYS
    os.O_TRUNC: 5,  # TRUNCATE_EXISTING
}

_RENAME_INFO_EX = 22  # the request that takes these two flags
_REPLACE_IF_EXISTS, _POSIX_SEMANTICS = 1, 2

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_set_information = _kernel.SetFileInformationByHandle
_set_information.argtypes = [wintypes.HANDLE, ctypes.c_int, ctypes.c_char_p, wintypes.DWORD]
_create_file = _kernel.CreateFileW
_create_file.restype = wintypes.HANDLE
_create_file.argtypes = [
    *(wintypes.LPCWSTR, wintypes.DWORD, wintypes.DWORD, wintypes.LPVOID),
    *(wintypes.DWORD, wintypes.DWORD, wintypes.HANDLE),
]


def open_shared(path: str, flags: int) -> int:
    """As `os.open`, which offers no FILE_SHARE_DELETE."""
    access = _ACCESS[flags & (os.O_WRONLY | os.O_RDWR)]
    disposition = _DISPOSITION[flags & (os.O_CREAT | os.O_EXCL | os.O_TRUNC)]
    return _open(path, access, _SHARE_ALL, disposition, _NORMAL)


def replace(source: str, target: str) -> None:
    """As `os.replace`, and onto a file that `open_shared` has open too, where NTFS allows that."""
    try:
        os.replace(source, target)
    except PermissionError:
        if not _rename_as_on_posix(source, target):
            raise


def open_alone(path: str, flags: int = 0) -> int:
    """Raises `PermissionError` if any process has the file open. Closing it removes it."""
    return _open(path, _READ | _DELETE, _SHARE_NOTHING, _DISPOSITION[flags], _DELETE_ON_CLOSE)


def is_open_for_writing(path: str) -> bool:
    try:
        os.close(_open(path, _READ, _SHARE_ALL & ~_SHARE_WRITE, _DISPOSITION[0], _NORMAL))
    except PermissionError:
        return True
    return False


def _rename_as_on_posix(source: str, target: str) -> bool:
    name = os.path.abspath(target).encode("utf-16-le", "surrogatepass")
    # A FILE_RENAME_INFO has flags, a folder's handle, the name's length, and the name.
    request = struct.pack("IPI", _REPLACE_IF_EXISTS | _POSIX_SEMANTICS, 0, len(name))
    request += name + bytes(4)
    fd = _open(source, _READ | _DELETE, _SHARE_ALL, _DISPOSITION[0], _NORMAL)
    try:
        handle = msvcrt.get_osfhandle(fd)
        return bool(_set_information(handle, _RENAME_INFO_EX, request, len(request)))
    finally:
        os.close(fd)


def _open(path: str, access: int, sharing: int, disposition: int, attributes: int) -> int:
    handle = _create_file(path, access, sharing, None, disposition, attributes, None)
    if handle == wintypes.HANDLE(-1).value:
        code = ctypes.WinError(ctypes.get_last_error()).errno or 0
        raise OSError(code, os.strerror(code), path)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
