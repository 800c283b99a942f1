"""Times one job in a process of its own, which has imported everything and run nothing large."""

import gc
import mmap
import os
import re
import time
from pathlib import Path

import torch

import tensorkeep
from benchmarks.contestants import LOAD, SAVE, remove
from benchmarks.rows import ROWS
from benchmarks.workloads import OwnTime


def _memory(field, file="/proc/self/status"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(file).read_text())[1]) << 10


def _wake_memory(size):
    """A virtual machine may hand idle pages back to its host, and pay up to 4x to get them again.

    Which contestant meets such pages is luck, so use and free some just before a warmed sample.
    """
    size = min(size, _memory("MemAvailable", "/proc/meminfo") * 4 // 5)
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        bytes_ = torch.frombuffer(memory, dtype=torch.uint8)
        bytes_[::4096] = 1
        del bytes_


def prepare(row, folder, contestants):
    ROWS[row].prepare(folder, contestants)


def measure(row, contestant, state, folder):
    """Seconds, and the peak of resident memory beyond the job's input and result."""
    library = contestant.split(",")[0]
    if state == "warmed" and library in SAVE:  # so that first-use imports do not count
        SAVE[library]({"w": torch.ones(4)}, folder / "warm")
        LOAD[library](folder / "warm")
        if library == "tensorkeep":
            tensorkeep.open(folder / "warm").close()
        remove(folder / "warm")
    job = ROWS[row].jobs[contestant](folder)
    os.sync()
    gc.collect()
    if state == "warmed":
        _wake_memory(ROWS[row].working_bytes)
    else:
        time.sleep(ROWS[row].idle_seconds)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _memory("VmRSS"), time.perf_counter()
    result = job()
    seconds = float(result) if type(result) is OwnTime else time.perf_counter() - start
    extra = _memory("VmHWM") - before - ROWS[row].loaded_bytes
    del result
    if checkpointer := getattr(getattr(job, "func", None), "__self__", None):
        checkpointer.wait()
    for output in folder.glob("output*"):
        remove(output)
    return seconds, max(extra, 0)
