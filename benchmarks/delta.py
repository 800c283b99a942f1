"""Measures deltas of bfloat16 weights beside XOR with `zstd -1`, and prints their table."""

import argparse
import os
import pickle
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import safetensors.torch
import torch
import zstandard

import tensorkeep as tk

# The size of an update that changes this share of the weights, and the least gain that is wanted.
STEPS = {"0.86%": (2.0e-7, 100), "3.3%": (9.9e-7, 40)}
SHAPE = (2048, 2048)
WORK = {
    "make": "make, live",
    "update": "apply to a live model",
    "make_files": "make, from files",
    "apply_files": "apply, file to file",
}


def weights(megabytes, update):
    """Float32 masters before and after an update, rounded. So small weights change most often."""
    generator, before, after = torch.Generator().manual_seed(0), {}, {}
    for number in range(max(megabytes // 8, 1)):
        master, noise = torch.randn(2, *SHAPE, generator=generator)
        master *= 0.02
        before[f"w{number}"] = master.bfloat16()
        after[f"w{number}"] = (master + update * noise).bfloat16()
    return before, after


def bits(tensor):
    return tensor.detach().view(torch.int16).numpy().reshape(-1)


class Xor:
    """With no check of the base. It syncs what it writes, as we do, but does not read it back."""

    @staticmethod
    def make(base, new, path):
        compressor = zstandard.ZstdCompressor(level=1)
        coded = {name: compressor.compress(bits(base[name]) ^ bits(new[name])) for name in new}
        with open(path, "wb") as file:
            pickle.dump(coded, file)
            file.flush()
            os.fsync(file.fileno())

    @staticmethod
    def change(state, path):
        decompressor = zstandard.ZstdDecompressor()
        for name, coded in pickle.loads(path.read_bytes()).items():
            values = bits(state[name])
            values ^= np.frombuffer(decompressor.decompress(coded), np.int16)

    def update(self, model, path):
        self.change(model.state_dict(), path)

    def make_files(self, base, new, path):
        self.make(safetensors.torch.load_file(base), safetensors.torch.load_file(new), path)

    def apply_files(self, base, path, dst):
        self.change(state := safetensors.torch.load_file(base), path)
        safetensors.torch.save_file(state, dst)
        with open(dst, "rb") as file:
            os.fsync(file.fileno())


class Ours:
    make = make_files = staticmethod(tk.delta)
    apply_files = staticmethod(tk.apply)
    update = staticmethod(tk.load_into)


def same(state, expected):
    return all(np.array_equal(bits(state[name]), bits(expected[name])) for name in expected)


def one_round(way, before, after, folder, clock):
    """The seconds of each kind of work, and the size of the delta."""
    base, new, live, filed, out = (
        folder / name
        for name in ("base.safetensors", "new.safetensors", "live.pt", "filed.pt", "o.safetensors")
    )
    model = torch.nn.Module()
    for name, tensor in before.items():
        model.register_buffer(name, tensor.clone())
    calls = [(before, after, live), (model, live), (base, new, filed), (base, filed, out)]
    seconds = {}
    for work, arguments in zip(WORK, calls, strict=True):
        start = clock()
        getattr(way, work)(*arguments)
        seconds[work] = clock() - start
    if not (same(model.state_dict(), after) and same(safetensors.torch.load_file(out), after)):
        raise AssertionError(f"{type(way).__name__} gave other weights")
    size = live.stat().st_size
    for path in (live, filed, out):
        path.unlink()
    return seconds, size


def rows(step, options, folder):
    update, least = STEPS[step]
    before, after = weights(options.megabytes, update)
    safetensors.torch.save_file(before, folder / "base.safetensors")
    safetensors.torch.save_file(after, folder / "new.safetensors")
    os.sync()
    size = sum(tensor.nbytes for tensor in after.values())
    share = sum(int((bits(before[name]) != bits(after[name])).sum()) for name in after) * 2 / size
    clock = time.process_time if options.cpu else time.perf_counter
    rounds = [
        [one_round(way, before, after, folder, clock) for way in (Xor(), Ours())]
        for _ in range(options.rounds + 1)
    ]
    both = list(zip(*rounds[1:], strict=True))  # the first round imports
    theirs, ours = (size / samples[0][1] for samples in both)
    yield f"{share:.2%}", "times smaller", f"{theirs:.0f}", f"{ours:.0f}", ours >= least
    for work, title in WORK.items():
        theirs, ours = (median(seconds[work] for seconds, _ in samples) for samples in both)
        yield "", f"{title}, s", f"{theirs:.2f}", f"{ours:.2f}", ours <= theirs


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.delta", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=512, help="of weights")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, on a busy machine")
    parser.add_argument("--folder", help="where the files are written")
    options = parser.parse_args()
    print("| changed | | XOR and `zstd -1` | delta |\n| --- | --- | --- | --- |", flush=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for step in STEPS:
            for *cells, holds in rows(step, options, Path(folder)):
                print(f"| {' | '.join(cells)}{'' if holds else ' **missed**'} |", flush=True)


if __name__ == "__main__":
    main()
