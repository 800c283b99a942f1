"""Writes each parser's first inputs, made by the tests' own generators."""

import io
import pickle
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

from tests.frameworks.test_plain import VALUES

import tensorkeep
from tests.api.test_round_trip import SAFE, TRUSTED
from tests.formats.fixtures import FIXTURES
from tests.support import stock_dumps


def pickles():
    for make in (SAFE | TRUSTED).values():
        archive = zipfile.ZipFile(io.BytesIO(stock_dumps(make())))
        yield "pickle", archive.read("archive/data.pkl")
    for value in VALUES:
        for protocol in (0, 2, 5):
            yield "pickle", pickle.dumps(value, protocol)


def files():
    for make in FIXTURES.values():
        with tempfile.TemporaryDirectory() as folder:
            if (path := make(Path(folder))).is_file():
                with tensorkeep.open(path) as checkpoint:
                    yield checkpoint.format.replace("torchscript", "zip"), path.read_bytes()


def main(root):
    warnings.simplefilter("ignore")
    for number, (target, data) in enumerate([*pickles(), *files()]):
        if len(data) <= 16_384:
            (root / target).mkdir(parents=True, exist_ok=True)
            (root / target / f"seed-{number}").write_bytes(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
