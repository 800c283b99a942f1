"""Runs the benchmarks, and prints the tables of both READMEs and the targets that were missed."""

import argparse
import compileall
import json
import multiprocessing
import shlex
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import tensorkeep
from benchmarks import measure, report
from benchmarks.rows import EVERYDAY, EVERYONE, ROWS, STATES


def in_a_fresh_process(function, *args):
    multiprocessing.set_forkserver_preload(["benchmarks.measure"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *args).result()


def run(name, options):
    """The samples of one row, by state and contestant."""
    row = ROWS[name]
    order = list(row.jobs)
    if options.against and order == EVERYONE:
        order = [each for each in order if each in ("tensorkeep", *options.against)]
    states = [state for state in row.states if options.only in (None, state)]
    results = {s: {each: {"seconds": [], "extra_bytes": []} for each in order} for s in states}
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as folder:
        if row.prepare:
            in_a_fresh_process(measure.prepare, name, Path(folder), order)
        for state in states:
            for _ in range(min(options.rounds, 3) if row.large else options.rounds):
                for each in order:
                    sample = (name, each, state, Path(folder))
                    seconds, extra = in_a_fresh_process(measure.measure, *sample)
                    results[state][each]["seconds"].append(seconds)
                    results[state][each]["extra_bytes"].append(extra)
                order = order[1:] + order[:1]  # going first or last can be worth 1.4x
    return results


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all of: {', '.join(ROWS)}")
    parser.add_argument("--everyday", action="store_true", help=f"run {', '.join(EVERYDAY)}")
    parser.add_argument(
        "--against", nargs="+", default=(), metavar="RIVAL", help="in the rows that have them all"
    )
    parser.add_argument("--only", choices=STATES, help="by default both")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="skip the rows that need 22 GB")
    parser.add_argument("--folder", default="build", type=Path, help="on the disk to measure")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    names = [*(EVERYDAY if options.everyday else ()), *options.rows] or ROWS
    options.folder.mkdir(exist_ok=True)
    # As pip does for the rivals. A checkout may have no bytecode, and first calls would compile it.
    compileall.compile_dir(Path(tensorkeep.__file__).parent, quiet=1)
    results, states = {}, [options.only] if options.only else STATES
    command = shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]])
    print(report.caption(command, options.rounds), report.header(states), sep="\n\n", flush=True)
    for name in [name for name in names if not (options.quick and ROWS[name].large)]:
        results[name] = run(name, options)
        print(report.line(ROWS[name], results[name], states), flush=True)
        (options.folder / "performance.json").write_text(json.dumps(results))
    print("", "Targets that this run missed:", "", *report.misses(results), sep="\n")
    print("", "For the project's README:", "", *report.headlines(results), sep="\n")
    if find_spec("matplotlib"):
        report.chart(results, options.folder / "performance.svg")


if __name__ == "__main__":
    main()
