"""Raw memory as `memoryview`s."""

from __future__ import annotations

import ctypes
import mmap
import sys
from time import perf_counter

from tensorkeep.files import system

# Slicing one view of the whole address space is several times cheaper than making a view through
# ctypes for each tensor. Only slices over memory that the caller keeps alive are ever touched.
_ADDRESS_SPACE = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(0)).cast("B")
_HUGE_PAGE = 2 << 20
_WINDOW = 32 << 20  # a rate is measured over this many bytes
_LEAST_RATE = 1.5e9  # bytes a second for one thread, which is less than small pages usually reach
_HUGE, _NOT_HUGE = 14, 15
_POPULATE_WRITE = 23  # advice that Linux takes since 5.14, and refuses harmlessly before


def memory_at(address: int, size: int) -> memoryview:
    """A view of memory that the caller must keep alive for as long as the view."""
    view = _ADDRESS_SPACE[address : address + size]
    if len(view) == size:
        return view
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")  # a tagged pointer


def fresh_memory_at(address: int, size: int) -> memoryview:
    """As `memory_at`, for memory about to be filled: page faults cost more than the filling."""
    memory = memory_at(address, size)
    if size >= _HUGE_PAGE:
        _advise(memory, _HUGE)
    return memory


class Prefaulter:
    """Gets the pages of memory that is about to be filled in one call, and not by a fault each.

    Huge pages are usually the cheapest. Where the system must first assemble them, or ask its host
    for them, small ones come sooner. So once they are slow, the `with` block does without them.
    """

    def __init__(self) -> None:
        self._large: list[memoryview] = []
        self._bytes, self._seconds = 0, 0.0  # an estimate, so threads share them without a lock
        self._is_slow = False

    def expect(self, memory: memoryview) -> None:
        """Note memory whose pages `prefault` will be asked for."""
        if len(memory) >= _HUGE_PAGE:
            self._large.append(memory)

    def prefault(self, memory: memoryview) -> None:
        began = perf_counter()
        _advise(memory, _POPULATE_WRITE)
        self._seconds += perf_counter() - began
        self._bytes += len(memory)
        size, seconds = self._bytes, self._seconds
        if size < _WINDOW or self._is_slow:
            return
        self._bytes, self._seconds = 0, 0.0
        if size < seconds * _LEAST_RATE:
            self._is_slow = True
            for large in self._large:
                _advise(large, _NOT_HUGE)

    def __enter__(self) -> Prefaulter:
        return self

    def __exit__(self, *_: object) -> None:
        for large in self._large if self._is_slow else ():
            _advise(large, _HUGE)  # so that the system may merge the small pages later


def _advise(memory: memoryview, advice: int) -> None:
    if memory and (advise := system.libc_function("madvise")):
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        before = address % mmap.PAGESIZE
        advise(ctypes.c_void_p(address - before), ctypes.c_size_t(before + len(memory)), advice)
