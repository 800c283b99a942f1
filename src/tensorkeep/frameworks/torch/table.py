"""Turns storages into the flat tensors of a tensor table and back, on their own devices."""

from __future__ import annotations

import ctypes
import pickle
from functools import partial
from typing import Any

import torch

from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.storage import GatheredStorage, Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.errors import UsageError
from tensorkeep.files.filling import fill
from tensorkeep.files.memory import fresh_memory_at
from tensorkeep.frameworks.torch import to_torch
from tensorkeep.frameworks.torch.accelerators import copy_out, live_source


def flat_tensor(storage: Storage, views: list[Tensor]) -> torch.Tensor:
    """All of `storage`, typed as its first view if every way of sending tensors knows that type."""
    dtype = views[0].dtype if views else UINT8
    if not dtype.storage_class or dtype.kind == "quantized" or storage.nbytes % dtype.itemsize:
        dtype = UINT8
    live = live_source(storage)
    if live is None:
        live = _read(storage)
    elif isinstance(storage, GatheredStorage):
        packed = torch.empty(storage.nbytes, dtype=torch.uint8, device=live.device)
        copy_out(storage, 0, packed)
        live = packed.untyped_storage()
    return torch.empty(0, dtype=to_torch(dtype), device=live.device).set_(live)


def storage_of(entry: object, number: int, word: int) -> torch.UntypedStorage:
    """Exactly the bytes of a table's entry, aligned to `word`. It is copied only if it must be."""
    if not isinstance(entry, torch.Tensor):
        raise UsageError(f"entry {number} of the table is a {type(entry).__name__}, not a tensor")
    if entry.layout is not torch.strided or entry.is_quantized or entry.is_nested:
        raise UsageError(f"entry {number} of the table is not an ordinary dense tensor")
    tensor = entry.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.data_ptr() % word and not tensor.is_meta:
        tensor = tensor.clone()
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size()
    if tensor.nbytes == storage.nbytes():
        return storage
    if tensor.is_meta or not tensor.nbytes:
        return torch.UntypedStorage(tensor.nbytes, device=tensor.device)
    return storage[start : start + tensor.nbytes]  # type: ignore[no-any-return]


def offer_as_buffer(entry: torch.Tensor) -> None:
    """Have pickle's protocol 5 take a new table entry as a buffer, which may go out of band.

    It stays an exact `torch.Tensor`. The picklers of RPC and multiprocessing look at the type
    first, and so still send it in their own, better ways.
    """
    if entry.is_cpu and entry.nbytes:
        vars(entry)["__reduce_ex__"] = partial(_reduce_to_buffer, entry.untyped_storage())


def from_buffer(buffer: Any) -> torch.Tensor:
    """Pickles name this function."""
    memory = pickle.PickleBuffer(buffer).raw()
    return torch.frombuffer(bytearray(memory) if memory.readonly else memory, dtype=torch.uint8)


def _reduce_to_buffer(storage: torch.UntypedStorage, _protocol: int) -> tuple[Any, ...]:
    # Not through `numpy()`, which would forbid resizing the caller's storage for good.
    memory: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    return from_buffer, (pickle.PickleBuffer(memory),)


def _read(storage: Storage) -> torch.UntypedStorage:
    """For a tensor that is still in its file."""
    made = torch.UntypedStorage(storage.nbytes, device="cpu")
    fill([(storage, fresh_memory_at(made.data_ptr(), storage.nbytes))])
    return made
