"""Runs the core's tests on a copy of the package from which every other folder is deleted.

It is also the pytest plugin of that run. Arguments replace the list of tests.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CORE = {"api", "core", "files", "formats", "frameworks", "pickling"}
TESTS = [
    "tests/api",
    *(f"tests/formats/test_{name}.py" for name in ("legacy", "safetensors", "shards")),
    *(f"tests/formats/test_{name}.py" for name in ("torchscript", "zip_reading", "zip_stream")),
    "tests/frameworks/test_safe_types.py",
]


def outer_folders(package):
    return {init.parent.name for init in package.glob("*/__init__.py")} - CORE


def pytest_configure():
    """Skip a test from where it asks for a command. An import that the core tries still fails."""
    import tensorkeep

    outer = outer_folders(ROOT / "src" / "tensorkeep")
    if present := [name for name in outer if importlib.util.find_spec(f"tensorkeep.{name}")]:
        raise pytest.UsageError(f"these folders can still be imported: {present}")
    find = tensorkeep.__getattr__

    def find_or_skip(name):
        homes = [module for module, names in tensorkeep._HOMES.items() if name in names]
        if homes and homes[0].partition(".")[0] in outer:
            pytest.skip("it goes on to use a command")
        return find(name)

    tensorkeep.__getattr__ = find_or_skip


def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(ROOT / "src" / "tensorkeep", Path(folder, "tensorkeep"))
        for name in outer_folders(package):
            shutil.rmtree(package / name)
        command = [sys.executable, "-m", "pytest", "-q", "-rfE", "-p", "tests.core_alone"]
        environment = {**os.environ, "PYTHONPATH": folder}
        return subprocess.call([*command, *(arguments or TESTS)], cwd=ROOT, env=environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
