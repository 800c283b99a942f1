"""Each library's save and load of a flat dict of tensors, and the machine's own limit."""

import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorkeep
from tensorkeep.files.memory import fresh_memory_at, memory_at
from tensorkeep.files.threads import cores

warnings.filterwarnings("ignore", message="torch.distributed is")


def save_raw(state, path):
    with open(path, "wb", buffering=0) as file:
        os.posix_fallocate(file.fileno(), 0, sum(tensor.nbytes for tensor in state.values()))
        for tensor in state.values():
            file.write(memory_at(tensor.data_ptr(), tensor.nbytes))


def load_raw(path):
    size, step = os.path.getsize(path), 16 << 20
    whole = torch.empty(size, dtype=torch.uint8)
    memory = fresh_memory_at(whole.data_ptr(), size)
    with open(path, "rb") as file, ThreadPoolExecutor(cores()) as pool:
        starts = range(0, size, step)
        list(pool.map(lambda at: os.preadv(file.fileno(), [memory[at : at + step]], at), starts))
    return {"all": whole}


def save_tensorizer(state, path):
    from tensorizer import TensorSerializer

    serializer = TensorSerializer(str(path))
    serializer.write_state_dict(state)
    serializer.close()


def load_tensorizer(path):
    from tensorizer import TensorDeserializer

    with TensorDeserializer(str(path), device="cpu") as reader:
        return dict(reader)


def save_dcp(state, path):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, sync_files=False), no_dist=True)


def load_dcp(path):
    listed = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {name: torch.empty(t.size, dtype=t.properties.dtype) for name, t in listed.items()}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def load_safetensors(path):
    """Cloned, since what it returns is only a map of the file."""
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


SAVE = {
    "tensorkeep": tensorkeep.save,
    "torch": torch.save,
    "safetensors": safetensors.torch.save_file,
    "tensorizer": save_tensorizer,
    "dcp": save_dcp,
    "raw": save_raw,
}
LOAD = {
    "tensorkeep": tensorkeep.load,
    "torch": torch.load,
    "safetensors": load_safetensors,
    "tensorizer": load_tensorizer,
    "dcp": load_dcp,
    "raw": load_raw,
}
if not find_spec("tensorizer"):
    del SAVE["tensorizer"], LOAD["tensorizer"]


def files_of(path):
    return sorted(Path(path).iterdir()) if os.path.isdir(path) else [Path(path)]


def sync(path, *, evict=False):
    for file in files_of(path):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            if evict:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(path):
    if os.path.isdir(path):
        shutil.rmtree(path)
    else:
        Path(path).unlink(missing_ok=True)


def touch(loaded):
    """Read one byte of every page, so that no one is timed for data that it never fetched."""
    if isinstance(loaded, dict):
        for value in loaded.values():
            touch(value)
    elif isinstance(loaded, torch.Tensor):
        bytes(memory_at(loaded.data_ptr(), loaded.nbytes)[::4096])
    return loaded
