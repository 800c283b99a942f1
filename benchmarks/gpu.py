"""Times saving from a GPU and loading onto it, against stock and against the hardware's limit."""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.files.memory import memory_at

BLOCK = 64 << 20


def model_of(count, size):
    tensors = (torch.ones(size // 2, dtype=torch.bfloat16, device="cuda") for _ in range(count))
    return nn.ParameterList(tensors)


def seconds(job, rounds, before=lambda: None):
    """The median, after one round that pays for starting up."""
    taken = []
    for _ in range(rounds + 1):
        before()
        torch.cuda.synchronize()
        start = time.perf_counter()
        job()
        torch.cuda.synchronize()
        taken.append(time.perf_counter() - start)
    return statistics.median(taken[1:])


def limits(size, file, rounds):
    """For saving and for loading, the seconds that the bus alone and the disk alone would take."""
    block = min(size, BLOCK)
    host, starts = torch.ones(block, dtype=torch.uint8).pin_memory(), range(0, size, block)
    device, memory = host.cuda(), memory_at(host.data_ptr(), block)
    scale = size / (block * len(starts))

    def cross(target, source):
        for _ in starts:
            target.copy_(source, non_blocking=True)

    def write():
        with open(file, "wb", buffering=0) as output:
            for _ in starts:
                output.write(memory)

    def read():
        step = block // 8
        with open(file, "rb") as source, ThreadPoolExecutor(8) as pool:
            for start in starts:
                shares = [(memory[at : at + step], start + at) for at in range(0, block, step)]
                list(
                    pool.map(lambda share: os.preadv(source.fileno(), share[:1], share[1]), shares)
                )

    saving = seconds(lambda: cross(host, device), rounds), seconds(write, rounds, removing(file))
    loading = seconds(lambda: cross(device, host), rounds), seconds(read, rounds)
    return [scale * each for each in saving], [scale * each for each in loading]


def removing(file):
    return lambda: file.unlink(missing_ok=True)


def rows(model, folder, rounds):
    """Each job's name, its seconds for us and for stock, and those of the bus and of the disk."""
    state, file = model.state_dict(), folder / "checkpoint.pt"
    saving, loading = limits(sum(tensor.nbytes for tensor in state.values()), file, rounds)
    stock_save = seconds(lambda: torch.save(state, file), rounds, removing(file))
    yield "save", seconds(lambda: tk.save(state, file), rounds, removing(file)), stock_save, saving
    stock_load = seconds(lambda: torch.load(file), rounds)
    yield "load", seconds(lambda: tk.load(file), rounds), stock_load, loading
    stock_load = seconds(lambda: model.load_state_dict(torch.load(file, "cpu", mmap=True)), rounds)
    yield "load_into", seconds(lambda: tk.load_into(model, file), rounds), stock_load, loading
    file.unlink()
    with tk.Checkpointer(folder / "run", keep_last=1) as checkpointer:
        steps = iter(range(rounds + 1))
        pause = seconds(
            lambda: checkpointer.save(next(steps), model=model), rounds, checkpointer.wait
        )
    yield "Checkpointer's pause", pause, stock_save, [saving[0], 0]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="the size of the large model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default="build", type=Path, help="on the disk to measure")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "There is no CUDA device.\n")
    options.folder.mkdir(exist_ok=True)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, through the page cache\n")
    print("| tensors | job | seconds | times stock's speed | of the limit | the limit is |")
    print("| --- | --- | ---: | ---: | ---: | --- |")
    for count, size in ((64, (options.mib << 20) // 64), (1000, 4096)):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for job, ours, stock, (bus, disk) in rows(
                model_of(count, size), Path(folder), options.rounds
            ):
                figures = f"{ours:.3f} | {stock / ours:.1f} | {max(bus, disk) / ours:.0%}"
                limit = "the bus" if bus > disk else "the disk"
                print(
                    f"| {count} of {size >> 10:,} KiB | {job} | {figures} | {limit} |", flush=True
                )


if __name__ == "__main__":
    main()
