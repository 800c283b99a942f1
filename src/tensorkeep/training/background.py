"""Saving while training goes on: a snapshot of the state, a thread that writes it, and SIGTERM.

None of these knows the Checkpointer, so that an integration can use them alone.
"""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch

from tensorkeep.core.compaction import compact_with_table, on_storages
from tensorkeep.core.tensors.storage import MemoryStorage, MetaStorage, Storage
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.errors import UsageError
from tensorkeep.files.memory import fresh_memory_at, memory_at
from tensorkeep.frameworks.torch.accelerators import copy_out, device_of, live_source
from tensorkeep.frameworks.torch.transfers import PinnedBuffer, downloading

_ALIGNMENT = 64
_WORTH_THREADS = 256 << 10  # below this, a call into torch costs more than it gains
_Places = dict[Storage, tuple[torch.Tensor, int]]  # the buffer and the offset of each copy


class Snapshots:
    """Each snapshot overwrites the one before, since fresh memory is slower than the copy."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._pinned: PinnedBuffer | None = None  # for what comes from CUDA

    def take(self, tree: Node) -> Node:
        """`tree`, compacted, on the buffer."""
        return self.begin(tree)()

    def begin(self, tree: Node) -> Callable[[], Node]:
        """As `take`. The bytes are copied now; what is returned does the rest, on any thread."""
        tree, table = compact_with_table(tree)
        storages = [storage for storage in table.by_storage() if type(storage) is not MetaStorage]
        devices = {storage: device for storage in storages if (device := device_of(storage))}
        on_cuda = {s: device for s, device in devices.items() if device.type == "cuda" and s.nbytes}
        others = [storage for storage in storages if storage not in on_cuda]
        places = _lay_out(others, self._reserve)
        if on_cuda:
            places |= _lay_out(on_cuda, partial(self._reserve_pinned, next(iter(on_cuda.values()))))
        if self._pinned and not self._pinned.is_pinned:  # then each direct copy would wait
            others, on_cuda = storages, {}
        try:
            for storage in on_cuda:
                buffer, start = places[storage]
                copy_out(storage, 0, buffer[start : start + storage.nbytes], non_blocking=True)
            with downloading(others) if devices else nullcontext(others) as sources:
                for storage, source in zip(others, sources, strict=True):  # while the GPUs copy
                    _copy(source, *places[storage])
        finally:
            for device in set(on_cuda.values()):
                torch.cuda.current_stream(device).synchronize()
        return partial(_on_copies, tree, table, places)

    def release(self) -> None:
        self._buffer = None
        self._release_pinned()

    def _reserve(self, size: int) -> torch.Tensor:
        if self._buffer is None or len(self._buffer) < size:
            self._buffer = None
            room = _with_room(size)  # pages that are never touched cost nothing
            with torch.inference_mode(False):
                self._buffer = torch.empty(room, dtype=torch.uint8, device="cpu")
            fresh_memory_at(self._buffer.data_ptr(), room)
        return self._buffer

    def _reserve_pinned(self, device: torch.device, size: int) -> torch.Tensor:
        if self._pinned is None or len(self._pinned.tensor) < size:
            # Every pinned page costs memory, so there is room only once the state has grown.
            room = size if self._pinned is None else _with_room(size)
            self._release_pinned()
            self._pinned = PinnedBuffer(room, device)
        return self._pinned.tensor

    def _release_pinned(self) -> None:
        pinned, self._pinned = self._pinned, None
        if pinned:
            pinned.release()


def _with_room(size: int) -> int:
    """For a history that grows with each save."""
    return size + size // 64 + 1


def _lay_out(storages: Iterable[Storage], reserve: Callable[[int], torch.Tensor]) -> _Places:
    starts, size = {}, 0
    for storage in storages:
        starts[storage] = size
        size += storage.nbytes + -storage.nbytes % _ALIGNMENT
    buffer = reserve(size)
    return {storage: (buffer, start) for storage, start in starts.items()}


def _copy(storage: Storage, buffer: torch.Tensor, start: int) -> None:
    is_large = type(storage) is MemoryStorage and storage.nbytes >= _WORTH_THREADS
    if is_large and live_source(storage) is not None:  # torch copies these faster than we would
        copy_out(storage, 0, buffer[start : start + storage.nbytes])
    else:
        storage.verify()  # in case it is a lazy tensor's, and so in a file
        storage.read_into(0, memory_at(buffer.data_ptr() + start, storage.nbytes))


def _on_copies(tree: Node, table: Table, places: _Places) -> Node:
    copies: dict[Storage, Storage] = {}
    for storage, (buffer, start) in places.items():
        memory = memory_at(buffer.data_ptr() + start, storage.nbytes)
        copies[storage] = MemoryStorage(memory, storage.location, storage.dtype, buffer)
    return on_storages(tree, table, copies)


class Background:
    def __init__(self) -> None:
        self._running: tuple[threading.Thread, threading.Event] | None = None
        self._owner = os.getpid()
        self._failures: list[tuple[int, BaseException]] = []
        weakref.finalize(self, _raise_unseen, self._failures)  # at the latest when Python exits

    def start(self, job: Callable[[], None]) -> None:
        """Run `job`, which must be the only one. It runs here if Python is already exiting."""
        done = threading.Event()

        def work() -> None:
            try:
                job()
            except BaseException as error:
                self._failures.append((os.getpid(), error))
            finally:
                done.set()

        # Not a daemon, so that exit waits for it; but exit looks for such threads only once.
        thread = threading.Thread(target=work, name="tensorkeep-checkpoint", daemon=False)
        if threading.main_thread().is_alive():
            with suppress(RuntimeError):
                thread.start()
                self._running, self._owner = (thread, done), os.getpid()
                return
        job()

    def finish(self) -> BaseException | None:
        """Wait for the job, and hand over its failure. A forked child has neither."""
        self.join()
        return _take(self._failures)

    def join(self) -> None:
        if self._running and self._owner == os.getpid():
            thread, done = self._running
            done.wait()  # after Ctrl-C in `join`, Python takes a running thread for finished
            thread.join()
        self._running = None


def _take(failures: list[tuple[int, BaseException]]) -> BaseException | None:
    process, failure = failures.pop() if failures else (None, None)
    return failure if process == os.getpid() else None


def _raise_unseen(failures: list[tuple[int, BaseException]]) -> None:
    if failure := _take(failures):
        raise RuntimeError("tensorkeep could not save the last checkpoint") from failure


class Termination:
    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("only the main thread can handle SIGTERM")
        self.requested = False
        self._owner = os.getpid()
        self._before: Any = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        signal.signal(signal.SIGTERM, self._note)

    def close(self) -> None:
        """Put the earlier handler back, and let it have a signal that nobody has acted on."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._before)
            if self.requested:
                signal.raise_signal(signal.SIGTERM)

    def _note(self, _: int, __: FrameType | None) -> None:
        self.requested = True
        if os.getpid() != self._owner:  # a forked worker has no loop that would notice
            self.close()
