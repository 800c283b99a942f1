"""Moves storages between the host and accelerators in batches, through two pinned buffers.

The storages are laid end to end and cut into batches. While the host works on one batch, the
device copies the other. So there is one wait for each batch, however many tensors it holds.
"""

from __future__ import annotations

import mmap
import os
import sys
import threading
import warnings
import weakref
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.gaps import MaskedStorage
from tensorkeep.core.tensors.storage import DerivedStorage, Storage
from tensorkeep.errors import TensorkeepWarning
from tensorkeep.files.filling import InParts, fill
from tensorkeep.files.memory import fresh_memory_at, memory_at
from tensorkeep.frameworks.torch.accelerators import copy_in, copy_out, device_of, queues_copies

BATCH = 64 << 20  # a power of two, to which torch would round a pinned buffer up
_BUFFERS = 2
_ALIGNMENT = 64
_WIPE_ON_FORK = 18  # advice that Linux takes since 4.14
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class BatchPart(NamedTuple):
    """The bytes of one storage that are in one batch."""

    number: int  # of the storage
    offset: int  # in the storage
    buffer: torch.Tensor

    @property
    def memory(self) -> memoryview:
        return memory_at(self.buffer.data_ptr(), self.buffer.numel())


class Ring:
    """Its copies run after all that the caller had queued when it was made.

    None is left running after the `with` block, however that ends. The caller keeps the device's
    memory alive until then, so torch's allocator needs no `record_stream`.

    Args:
        sizes: Of each storage.
        devices: The device that each is copied from or to, for which `queues_copies` holds.
    """

    def __init__(self, sizes: Sequence[int], devices: Sequence[torch.device]) -> None:
        self._sizes, self._devices = sizes, devices
        self.starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        total = self.starts.pop()
        self.batch_size = BATCH
        self.batches = range(-(-total // BATCH))
        self._buffers = [
            _pinned_tensor(min(total, BATCH), devices[0]) for _ in self.batches[:_BUFFERS]
        ]
        self._streams = {device: _Stream(device) for device in set(devices)}

    def __enter__(self) -> Ring:
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._streams.values():
            stream.finish()
        self._buffers.clear()

    def slot(self, batch: int) -> int:
        """Batches with the same slot share a buffer."""
        return batch % _BUFFERS

    def wait(self, batch: int) -> memoryview:
        """The buffer of `batch`, once no copy uses it."""
        for stream in self._streams.values():
            stream.wait(self.slot(batch))
        buffer = self._buffers[self.slot(batch)]
        return memory_at(buffer.data_ptr(), buffer.numel())

    def parts(self, batch: int) -> list[BatchPart]:
        """What `batch` is made of, in its buffer, once no copy uses that."""
        self.wait(batch)
        buffer, low = self._buffers[self.slot(batch)], batch * self.batch_size
        high, parts = low + self.batch_size, []
        for number in range(bisect_right(self.starts, low) - 1, bisect_left(self.starts, high)):
            start = self.starts[number]
            begin, end = max(start, low), min(start + self._sizes[number], high)
            if begin < end:
                parts.append(BatchPart(number, begin - start, buffer[begin - low : end - low]))
        return parts

    def start(
        self, batch: int, parts: Iterable[BatchPart], copy: Callable[[BatchPart], None]
    ) -> None:
        """Call `copy` for each part, which queues non-blocking copies on the current stream."""
        by_device = defaultdict(list)
        for part in parts:
            by_device[self._devices[part.number]].append(part)
        for device, its_parts in by_device.items():
            with self._streams[device].copying(self.slot(batch)):
                for part in its_parts:
                    copy(part)


class _Stream:
    """The stream for one device's copies: a side stream on CUDA, and elsewhere the caller's.

    Every call is made with its device current. Otherwise torch would switch back to device 0
    afterwards, which makes a context there even if the process never uses it.
    """

    def __init__(self, device: torch.device) -> None:
        self._module = getattr(torch, device.type)
        self._device = device
        self._ends: dict[int, Any] = {}  # for each slot in use, an event or stream to wait for
        with self._module.device(device):
            self._stream = callers = self._module.current_stream(device)
            # Where another package adds a backend, torch's generic calls serve only that one.
            served = getattr(torch.accelerator.current_accelerator(), "type", None)
            self._is_side = device.type == "cuda" and callers.device.type == served
            if self._is_side:
                self._stream = _side_stream(callers.device)
                self._stream.wait_stream(callers)

    @contextmanager
    def copying(self, slot: int) -> Iterator[None]:
        """Make it the current stream, on whichever thread, for copies that use `slot`."""
        with self._module.device(self._device):
            before = self._module.current_stream(self._device)
            try:
                self._make_current(self._stream)
                yield
            finally:
                self._make_current(before)
            self._ends[slot] = self._stream.record_event() if self._is_side else self._stream

    def wait(self, slot: int) -> None:
        if slot in self._ends:
            with self._module.device(self._device):
                self._ends[slot].synchronize()
                del self._ends[slot]

    def finish(self) -> None:
        with self._module.device(self._device):
            self._stream.synchronize()
            self._ends.clear()

    def _make_current(self, stream: torch.Stream) -> None:
        if self._is_side:
            torch.accelerator.set_stream(stream)
        elif stream != self._module.current_stream(self._device):
            self._module.set_stream(stream)


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    """Always the same one, since torch caches the memory of temporaries for each stream apart."""
    return torch.Stream(device)


def _pinned_tensor(size: int, device: torch.device) -> torch.Tensor:
    """From torch's cache, so that only the first transfer pays for pinning."""
    with torch.inference_mode(False), getattr(torch, device.type).device(device):
        with suppress(RuntimeError):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return torch.empty(size, dtype=torch.uint8, device="cpu")  # slower, but just as right


@contextmanager
def downloading(storages: Sequence[Storage]) -> Iterator[list[Storage]]:
    """`storages`, to be read within the block. Any order is right, and the given one is fast."""
    sources = [each.parent if type(each) is MaskedStorage else each for each in storages]
    devices: dict[Storage, torch.device] = {
        storage: device
        for storage in sources
        if (device := device_of(storage)) and storage.nbytes and queues_copies(device)
    }
    if not devices:
        yield list(storages)
        return
    with Ring([storage.nbytes for storage in devices], list(devices.values())) as ring:
        download = _Download(ring, list(devices))
        fetched = {
            storage: DownloadedStorage(storage, download, start)
            for storage, start in zip(devices, ring.starts, strict=True)
        }
        yield [
            MaskedStorage(fetched.get(source, source), storage.regions)
            if type(storage) is MaskedStorage
            else fetched.get(storage, storage)
            for storage, source in zip(storages, sources, strict=True)
        ]


class DownloadedStorage(DerivedStorage):
    __slots__ = ("_download", "_start")

    def __init__(self, parent: Storage, download: _Download, start: int) -> None:
        super().__init__(parent, parent.nbytes, parent.dtype)
        self._download, self._start = download, start

    def read_into(self, offset: int, out: memoryview) -> None:
        self._download.read_into(self._start + offset, out)


class _Download:
    def __init__(self, ring: Ring, storages: list[Storage]) -> None:
        self._ring, self._storages = ring, storages
        self._started: dict[int, int] = {}  # the batch in each slot
        self._lock = threading.Lock()

    def read_into(self, position: int, out: memoryview) -> None:
        with self._lock:
            while out:
                batch, skip = divmod(position, self._ring.batch_size)
                for wanted in self._ring.batches[batch : batch + 2]:
                    self._start(wanted)
                piece = self._ring.wait(batch)[skip : skip + len(out)]
                out[: len(piece)] = piece
                position, out = position + len(piece), out[len(piece) :]

    def _start(self, batch: int) -> None:
        slot = self._ring.slot(batch)
        if self._started.pop(slot, None) != batch:
            self._ring.start(batch, self._ring.parts(batch), self._copy)
        self._started[slot] = batch

    def _copy(self, part: BatchPart) -> None:
        copy_out(self._storages[part.number], part.offset, part.buffer, non_blocking=True)


class Upload(NamedTuple):
    storage: Storage
    dtype: torch.dtype  # of the storage's elements
    target: torch.Tensor  # takes them in row-major order; `queues_copies` holds for its device


def upload(uploads: Sequence[Upload], *, verify: bool = True, meter: Meter | None = None) -> None:
    """When this returns, the values have arrived and any stream may use them."""
    if not uploads:
        return
    readings = [InParts(each.storage) for each in uploads]

    def copy(part: BatchPart) -> None:
        _, dtype, target = uploads[part.number]
        copy_in(part.buffer.view(dtype), target, part.offset // dtype.itemsize, non_blocking=True)

    sizes = [each.storage.nbytes for each in uploads]
    with Ring(sizes, [each.target.device for each in uploads]) as ring:
        for batch in ring.batches:
            parts = ring.parts(batch)
            reads = (readings[part.number].at(part.offset, part.memory) for part in parts)
            fill(reads, verify=verify, meter=meter)
            ring.start(batch, parts, copy)


class PinnedBuffer:
    """`size` bytes for copies from CUDA devices. They are usable even if pinning fails.

    torch's own allocator would round the size up to a power of two, and keep the memory for good.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(_pages_to_pin(size), dtype=torch.uint8)
        fresh_memory_at(self.tensor.data_ptr(), size)
        self._unpin = None
        if _pin(self.tensor, device):
            self._unpin = weakref.finalize(self, _unpin, self.tensor, device, os.getpid())
            self._unpin.atexit = False  # CUDA may be gone by then

    @property
    def is_pinned(self) -> bool:
        return self._unpin is not None

    def release(self) -> None:
        """No copy may be running. The bytes stay readable for whoever still holds `tensor`."""
        if self._unpin:
            self._unpin()


def _pages_to_pin(size: int) -> mmap.mmap:
    """Private pages can be huge ones, which fill several times faster than shared ones.

    But a fork, as of a data loader's workers, would copy them, or part them from the pages that the
    device writes to. So they are private only where a child can be given zeros in their place.
    """
    if sys.platform == "linux":
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(_WIPE_ON_FORK)
            return pages
    return mmap.mmap(-1, size)


def _pin(tensor: torch.Tensor, device: torch.device) -> bool:
    if (runtime := torch.cuda.cudart()) is None:
        return False
    with torch.cuda.device(device):  # or the call would make a context on device 0
        status = int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.numel(), _PORTABLE))
    if status:
        # CUDA reports the failure once more, at the next kernel, which would be the user's.
        with suppress(RuntimeError):
            torch.ones(1, device=device)
        warnings.warn(
            f"CUDA could not pin {tensor.numel():,} bytes of memory (error {status}), so each save "
            "will pause training for longer",
            TensorkeepWarning,
            stacklevel=2,
        )
    return not status


def _unpin(tensor: torch.Tensor, device: torch.device, process: int) -> None:
    if process == os.getpid():  # a forked child must not call CUDA
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())
