"""Raw memory as `memoryview`s."""

from __future__ import annotations

import ctypes
import mmap
import sys

from tensorkeep.files import system

# Slicing one view of the whole address space is several times cheaper than making a view through
# ctypes for each tensor. Only slices over memory that the caller keeps alive are ever touched.
_ADDRESS_SPACE = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(0)).cast("B")
_HUGE_PAGE = 2 << 20
_POPULATE_WRITE = 23  # advice that Linux takes since 5.14, and refuses harmlessly before


def memory_at(address: int, size: int) -> memoryview:
    """A view of memory that the caller must keep alive for as long as the view."""
    view = _ADDRESS_SPACE[address : address + size]
    if len(view) == size:
        return view
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")  # a tagged pointer


def fresh_memory_at(address: int, size: int) -> memoryview:
    """As `memory_at`, for memory about to be filled: page faults cost more than the filling."""
    if size >= _HUGE_PAGE and (advise := system.libc_function("madvise")):
        skip = -address % mmap.PAGESIZE
        advise(ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE)
    return memory_at(address, size)


def prefault(memory: memoryview) -> None:
    """Get the pages of memory that is about to be filled in one call, and not by a fault each.

    Huge pages cover neither the ends of a tensor nor a small one, and some systems have none.
    """
    if memory and (advise := system.libc_function("madvise")):
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        before = address % mmap.PAGESIZE
        size = ctypes.c_size_t(before + len(memory))
        advise(ctypes.c_void_p(address - before), size, _POPULATE_WRITE)
