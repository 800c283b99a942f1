"""Writes each parser's first inputs, made by the tests' own generators."""

import io
import pickle
import sys
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np

import tensorkeep
from fuzz.tka import archives
from tests.api.samples import SAFE, TRUSTED
from tests.formats.arrays import OTHERS, TENSORS, written
from tests.formats.fixtures import FIXTURES, PIECES, legacy, tarred, weights, zipped
from tests.frameworks.samples import VALUES
from tests.support import stock_dumps

_SHARED_FUZZERS = {"torchscript": "zip", "npz": "numpy", "pt2": "exported", "package": "exported"}


def pickles():
    for make in (SAFE | TRUSTED).values():
        archive = zipfile.ZipFile(io.BytesIO(stock_dumps(make())))
        yield "pickle", archive.read("archive/data.pkl")
    for value in VALUES:
        for protocol in (0, 2, 5):
            yield "pickle", pickle.dumps(value, protocol)


def tables():
    rows = [{"id": at, "size": (at % 2, "px"), "box": [0.5, None]} for at in range(6)]
    for value in (rows, dict(enumerate(rows)), [0.5] * 9):
        yield "runs", pickle.dumps(value, 2)[2:-1]


def files():
    for name, make in FIXTURES.items():
        with tempfile.TemporaryDirectory() as folder:
            if (path := make(Path(folder))).is_file():
                with tensorkeep.open(path) as checkpoint:
                    target = "archive" if "-in-" in name else checkpoint.format
                    yield _SHARED_FUZZERS.get(target, target), path.read_bytes()


def arrays():
    for array in (TENSORS | OTHERS).values():
        yield "numpy", written(np.save, array)


def nested():
    members = {"a/one.pt": stock_dumps(weights()), "held.pkl": pickle.dumps([legacy(weights())])}
    yield "pickle", pickle.dumps({"held": legacy(weights())})
    yield "archive", tarred({"long" * 30 + ".zip": zipped(members)}, tarfile.GNU_FORMAT)
    for method in (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        yield "archive", zipped(members, method=method)


def pieces():
    """A set is fuzzed as a zip of its files."""
    for name in PIECES:
        with tempfile.TemporaryDirectory() as folder:
            files = sorted(FIXTURES[name](Path(folder)).iterdir())
            yield "pieces", zipped({file.name: file.read_bytes() for file in files}, root="")


def main(root):
    warnings.simplefilter("ignore")
    seeds = [*pickles(), *tables(), *files(), *arrays(), *nested(), *pieces(), *archives()]
    for number, (target, data) in enumerate(seeds):
        if len(data) <= 16_384:
            (root / target).mkdir(parents=True, exist_ok=True)
            (root / target / f"seed-{number}").write_bytes(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
