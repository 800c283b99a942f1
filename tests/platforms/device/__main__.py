"""Runs every test that needs CUDA: `python -m tests.platforms.device simulated|real [options]`.

The simulated device changes the whole process, so it gets a run of pytest to itself.
"""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.platforms.device import simulated

TESTS = Path(__file__).parents[2]


class OnlyCuda:
    def pytest_collection_modifyitems(self, items):
        from tests.support import needs_cuda

        items[:] = [item for item in items if needs_cuda.mark in item.iter_markers()]


def main(kind, *options):
    if kind == "simulated":
        if obstacle := simulated.obstacle():
            print(f"Skipped: {obstacle}.")
            return 0
        simulated.start()
        os.environ["SIMULATED_DEVICE"] = "1"  # for the processes that tests start
    elif not torch.cuda.is_available():
        return "There is no CUDA device. `make test-device` runs these tests on a simulated one."
    files = [str(file) for file in TESTS.rglob("test_*.py") if b"needs_cuda" in file.read_bytes()]
    return pytest.main([*sorted(files), *options], [OnlyCuda()])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
