"""Opens files on Windows so that they can be renamed and removed while open, as on POSIX."""

from __future__ import annotations

import ctypes
import msvcrt
import os
import sys
from ctypes import wintypes

assert sys.platform == "win32"  # type checkers elsewhere skip the rest

_READ, _WRITE, _DELETE = 0x8000_0000, 0x4000_0000, 0x1_0000
_SHARE_ALL, _SHARE_NOTHING = 7, 0
_NORMAL, _DELETE_ON_CLOSE = 0x80, 0x400_0000
_ACCESS = {os.O_RDONLY: _READ, os.O_WRONLY: _WRITE, os.O_RDWR: _READ | _WRITE}
_DISPOSITION = {
    os.O_CREAT | os.O_EXCL: 1,  # CREATE_NEW
    os.O_CREAT | os.O_TRUNC: 2,  # CREATE_ALWAYS
    0: 3,  # OPEN_EXISTING
    os.O_CREAT: 4,  # OPEN_ALWAYS
    os.O_TRUNC: 5,  # TRUNCATE_EXISTING
}

_create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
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


def remove_unless_open(path: str) -> None:
    """Raises `PermissionError` if any process has the file open."""
    os.close(_open(path, _READ | _DELETE, _SHARE_NOTHING, _DISPOSITION[0], _DELETE_ON_CLOSE))


def _open(path: str, access: int, sharing: int, disposition: int, attributes: int) -> int:
    handle = _create_file(path, access, sharing, None, disposition, attributes, None)
    if handle == wintypes.HANDLE(-1).value:
        code = ctypes.WinError(ctypes.get_last_error()).errno or 0
        raise OSError(code, os.strerror(code), path)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
