"""Pinned memory of an exact size, which goes back to the system when it is released.

torch's own allocator rounds a size up to a power of two, and keeps the memory for good.
"""

from __future__ import annotations

import mmap
import os
import warnings
import weakref
from contextlib import suppress

import torch

from tensorkeep.errors import TensorkeepWarning

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class PinnedBuffer:
    """`size` bytes for copies from CUDA devices. They are usable even if pinning fails."""

    def __init__(self, size: int, device: torch.device) -> None:
        # Shared pages, like those that CUDA allocates itself. Private ones would be copied by each
        # fork, as of a data loader's workers, or would part from those that the device writes to.
        pages = mmap.mmap(-1, size)
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(pages, dtype=torch.uint8)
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
