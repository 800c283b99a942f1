"""Saving while training goes on: a snapshot of the state, a thread that writes it, and SIGTERM.

None of these knows the Checkpointer, so that an integration can use them alone.
"""

from __future__ import annotations

import io
import os
import signal
import sys
import threading
import traceback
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
from tensorkeep.files.threads import Workers
from tensorkeep.frameworks.torch.accelerators import copy_out, device_of, live_source
from tensorkeep.frameworks.torch.transfers import PinnedBuffer, downloading

_ALIGNMENT = 64
_WORTH_THREADS = 256 << 10  # below this, a call into torch costs more than it gains
_UNSAVED = "tensorkeep could not save the last checkpoint"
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
            room = _with_room_to_grow(size)  # pages that are never touched cost nothing
            with torch.inference_mode(False):
                self._buffer = torch.empty(room, dtype=torch.uint8, device="cpu")
            fresh_memory_at(self._buffer.data_ptr(), room)
        return self._buffer

    def _reserve_pinned(self, device: torch.device, size: int) -> torch.Tensor:
        if self._pinned is None or len(self._pinned.tensor) < size:
            # Every pinned page costs memory, so there is room only once the state has grown.
            room = size if self._pinned is None else _with_room_to_grow(size)
            self._release_pinned()
            self._pinned = PinnedBuffer(room, device)
        return self._pinned.tensor

    def _release_pinned(self) -> None:
        pinned, self._pinned = self._pinned, None
        if pinned:
            pinned.release()


def _with_room_to_grow(size: int) -> int:
    """With room to grow, as a history of metrics does from save to save."""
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
    """Runs one job at a time. Python waits for it at exit, and fails if nobody saw it fail."""

    def __init__(self) -> None:
        self._job: _PendingWrite | None = None

    def start(self, job: Callable[[], None]) -> None:
        """Run `job`, which must be the only one. It runs here if Python is already exiting."""
        if _exiting.is_set():
            job()
            return
        started = _PendingWrite()
        try:
            _unsettled.add(started)
            started.workers.submit(partial(started.run, job))
            started.workers.end_when_idle()
            self._job = started
        except BaseException as interruption:
            _unsettled.discard(started)
            started.workers.abandon(interruption)
            raise

    def finish(self) -> BaseException | None:
        """Wait for the job, and hand over its failure. A forked child has neither."""
        self.join()
        job, self._job = self._job, None
        if job is None or job not in _unsettled:
            return None
        _unsettled.remove(job)
        return job.failure

    def join(self) -> None:
        if self._job and self._job.process == os.getpid():
            self._job.done.wait()  # Ctrl-C ends this wait, and the job goes on
            self._job.workers.finish()


class _PendingWrite:
    def __init__(self) -> None:
        self.workers, self.done, self.process = Workers(1), threading.Event(), os.getpid()
        self.failure: BaseException | None = None

    def run(self, job: Callable[[], None]) -> None:
        try:
            job()
            _unsettled.discard(self)
        except BaseException as error:
            self.failure = error
        finally:
            self.done.set()


class _FailingAtExit:
    """Stands for stderr. An exit handler cannot set the status, but a failed last flush does.

    That makes it 120, or 1 under multiprocessing. `os._exit` would lose the program's open files.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing() or sys._getframe(1).f_code.co_name == "_flush_std_streams":
            raise OSError(_UNSAVED)


def _finish_at_exit() -> None:
    _exiting.set()
    for job in [*_unsettled]:
        try:
            job.done.wait()
        except BaseException as interruption:
            job.failure = interruption
        if job.failure:
            is_open = sys.stderr and not sys.stderr.closed
            sys.stderr = _FailingAtExit(sys.stderr if is_open else io.StringIO())
            with suppress(OSError):
                traceback.print_exception(job.failure)
                print(_UNSAVED, file=sys.stderr)


_unsettled: set[_PendingWrite] = set()  # running, or failed and not yet seen
_exiting = threading.Event()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unsettled.clear)
try:
    # Unlike `atexit`, this runs while thread pools still work, and in multiprocessing's children.
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
except RuntimeError:
    _exiting.set()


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
        elif hasattr(signal, "SIGCHLD"):
            # A loader's workers may die of the same signal, for which torch would raise mid-step.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _shield_loader_worker() -> None:
    """torchrun and Slurm signal every process of a job, but the last step may need its data.

    So a DataLoader's worker that is forked under a `Termination` heeds only its parent's SIGTERM.
    """
    if not isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Termination):
        return
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    if "torch.utils.data.dataloader" in callers:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        Workers(1).submit(_exit_when_parent_asks)


def _exit_when_parent_asks() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


if hasattr(signal, "sigwaitinfo"):
    os.register_at_fork(after_in_child=_shield_loader_worker)
