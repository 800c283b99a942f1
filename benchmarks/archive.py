"""Measures `archive` and `extract` against single-threaded `zstd -3`, and prints their table."""

import argparse
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import zstandard

from tensorkeep import archive, extract

RUNS = {  # the title of each, and the largest share of its size that it may keep
    "bf16": ("bfloat16 weights, fine-tune", 0.22),
    "lowlr": ("the same at a learning rate of 1e-6", 0.245),
    "lora": ("LoRA, whole state dicts", 0.195),
    "master": ("float32 masters with bfloat16 copies", 0.35),
    "full": ("float32 with AdamW, fine-tune", 0.42),
    "scratch": ("float32 with AdamW, from scratch", 0.79 * 1.01),  # parity may take 1%
}
MOST_TIME = {"archive": 1.5, "extract": 1.0}  # as a multiple of zstd's
HEADER = (
    "| run | MB | zstd -3 | archive | zstd -3, s | archive, s | extract, s | peak MiB |\n"
    "| --- | --- | --- | --- | --- | --- | --- | --- |"
)


def compress(run, scratch):
    with open(scratch / "run.zst", "wb") as output:
        for path in sorted(run.iterdir()):
            with open(path, "rb") as file:
                zstandard.ZstdCompressor(level=3).copy_stream(file, output)


JOBS = {
    "zstd": compress,
    "archive": lambda run, scratch: archive(run, scratch / "run.tka"),
    "extract": lambda run, scratch: extract(scratch / "run.tka", scratch / "out"),
}


def measure(job, run, scratch):
    """Seconds, and the peak memory of the whole process."""
    os.sync()
    start = time.perf_counter()
    JOBS[job](run, scratch)
    seconds = time.perf_counter() - start
    return seconds, int(
        re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    ) << 10


def in_a_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def train(folder, name):
    from benchmarks.runs import make

    make(folder, name)


def judged(text, holds):
    return text if holds else f"{text} **missed**"


def row(name, run, rounds):
    size, samples = sum(path.stat().st_size for path in run.iterdir()), {job: [] for job in JOBS}
    for _ in range(rounds):
        scratch = Path(tempfile.mkdtemp(dir=run.parent))
        try:
            for job, taken in samples.items():
                taken.append(in_a_fresh_process(measure, job, run, scratch))
            theirs, ours = ((scratch / f).stat().st_size / size for f in ("run.zst", "run.tka"))
        finally:
            shutil.rmtree(scratch)
    title, most = RUNS[name]
    seconds = {job: median(each for each, _ in taken) for job, taken in samples.items()}
    peak = max(memory for job in MOST_TIME for _, memory in samples[job]) >> 20
    cells = [title, f"{size / 1e6:,.0f}", f"{theirs:.0%}", judged(f"{ours:.1%}", ours <= most)]
    cells.append(f"{seconds['zstd']:.2f}")
    for job, most_time in MOST_TIME.items():
        ratio = seconds[job] / seconds["zstd"]
        cells.append(judged(f"{seconds[job]:.2f} ({ratio:.2f}x)", ratio <= most_time))
    return f"| {' | '.join([*cells, judged(str(peak), peak <= 512)])} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.archive", description=__doc__)
    parser.add_argument("runs", nargs="*", help=f"by default all of: {', '.join(RUNS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default="build/runs", type=Path, help="where the runs are kept")
    options = parser.parse_args()
    names = options.runs or list(RUNS)
    for name in names:
        if not (options.folder / name).is_dir():
            in_a_fresh_process(train, options.folder, name)
    print(HEADER, flush=True)
    for name in names:
        print(row(name, options.folder / name, options.rounds), flush=True)


if __name__ == "__main__":
    main()
