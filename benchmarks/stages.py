"""Where our time goes in rows of the benchmark, from a sample of the stack each millisecond."""

import argparse
import re
import signal
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import tensorkeep
from benchmarks import measure
from benchmarks.__main__ import in_a_fresh_process
from benchmarks.rows import ROWS, STATES

SOURCE = f"{Path(tensorkeep.__file__).parent}/"
# A sample counts for the first stage that is anywhere on the stack.
STAGES = {
    "importing on first use": ["<frozen importlib"],
    "compiling patterns on first use": [f"{Path(re.__file__).parent}/_compiler"],
    "checking the output": ["tools/compare"],
    "the commit, with a small file's write": ["files/commit", "files/temporary"],
    "writing the bytes": ["files/output"],
    "capturing the objects": ["frameworks/capture"],
    "writing the pickle": ["pickling/writer"],
    "the zip's headers": ["formats/zip/writer"],
    "listing the tensors and their waste": ["core/compaction"],
    "reading the pickle": ["pickling/reader"],
    "reading the zip's directory": ["formats/zip/directory"],
    "the zip's other records": ["formats/zip/reader"],
    "checking the tensors' bounds": ["formats/document"],
    "opening the file and finding its format": ["formats/detect", "formats/opening"],
    "reading the bytes": ["files/filling", "files/stored"],
    "allocating or mapping memory": ["frameworks/torch/materialize.py:read"],
    "making the objects": ["api/realize"],
    "the rest of the call": [""],
}


def stage_of(frame):
    files = []
    while frame:
        files.append(f"{frame.f_code.co_filename}:{frame.f_code.co_name}")
        frame = frame.f_back
    if not any(file.startswith(SOURCE) for file in files):
        return "the benchmark's own work"
    files = [file.removeprefix(SOURCE) for file in files]
    return next(s for s, at in STAGES.items() if any(f.startswith(tuple(at)) for f in files))


def sampled(job, seconds, clock):
    def sample(_, frame):
        nonlocal last
        now = clock()  # a long call into C delays the signal, so samples are weighed
        seconds[stage_of(frame)] += now - last
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        last = clock()

    signal.signal(signal.SIGALRM, sample)
    last = clock()
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    try:
        return job()
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)


def profile(row, state, folder, clock):
    seconds, setup = Counter(), ROWS[row].jobs["tensorkeep"]
    sampling = partial(sampled, seconds=seconds, clock=clock)
    with patch.dict(ROWS[row].jobs, tensorkeep=lambda at: partial(sampling, setup(at))):
        measure.measure(row, "tensorkeep", state, folder)
    return seconds


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stages", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS, metavar="ROW")
    parser.add_argument("--state", choices=STATES, default="unwarmed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default="build", type=Path, help="on the disk to measure")
    parser.add_argument("--cpu", action="store_true", help="count only the caller's CPU time")
    options = parser.parse_args()
    clock = time.thread_time if options.cpu else time.perf_counter
    options.folder.mkdir(exist_ok=True)
    for row in options.rows:
        with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as folder:
            if ROWS[row].prepare:
                in_a_fresh_process(measure.prepare, row, Path(folder), ["tensorkeep"])
            sample = (profile, row, options.state, Path(folder), clock)
            seconds = sum((in_a_fresh_process(*sample) for _ in range(options.rounds)), Counter())
        print(f"\n{ROWS[row].title}: {seconds.total() / options.rounds * 1e3:,.0f} ms")
        for stage, taken in seconds.most_common():
            print(f"{taken / seconds.total():5.0%}  {stage}")


if __name__ == "__main__":
    main()
