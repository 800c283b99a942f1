"""`python -m fuzz TARGET [libFuzzer's arguments]`. Anything but a TensorkeepError is a finding."""

import contextlib
import io
import pkgutil
import re
import sys
import warnings

import atheris
import ml_dtypes  # noqa: F401 - imported here so that it is not instrumented
import numpy.random  # noqa: F401

with atheris.instrument_imports(include=["tensorkeep"]):
    import tensorkeep

    for module in pkgutil.walk_packages(tensorkeep.__path__, "tensorkeep."):
        if re.match(
            r"tensorkeep\.(core|pickling|formats|frameworks\.(gate|constructors|numpy))",
            module.name,
        ):
            __import__(module.name)
    from tensorkeep import dumps, loads
    from tensorkeep.archiving.tka.archive import TkaArchive
    from tensorkeep.archiving.tka.contents import TkaContents
    from tensorkeep.files.sources import MemorySource
    from tensorkeep.files.stored import StoredRange

from tests.formats.tka.handmade import resealed
from tests.handmade import zipped
from tests.pickling.runs import compare_paths

# A mutation almost never has the right checksum, which would hide all that lies behind the check.
StoredRange.confirm = lambda self, crc: None
_STORAGE = re.compile(rb"X.\0\0\0(\d)(?:q.)?(?:X\x03\0\0\0cpu)?(?:[qh].)K(.)t", re.DOTALL)


def as_checkpoint(pickled):
    """A zip around the pickle, with records of the sizes that it is likely to ask for."""
    counts = {int(key): count[0] for key, count in _STORAGE.findall(pickled)}
    widths = {b"Long": 8, b"Double": 8, b"Float": 4, b"QInt32": 4, b"QInt8": 1, b"QUInt8": 1}
    found = [widths.get(name, 4) for name in re.findall(rb"torch\n(\w+)Storage", pickled)] or [4]
    return zipped(
        pickled,
        *(
            bytes(counts.get(key, 0) * found[-1 if key == len(counts) - 1 else 0])
            for key in range(len(counts))
        ),
    )


def exercise(data):
    with contextlib.suppress(tensorkeep.TensorkeepError):
        loads(data, framework="numpy")
    with contextlib.suppress(tensorkeep.TensorkeepError), tensorkeep.open(io.BytesIO(data)) as file:
        repr((list(file.tensors.values())[:9], type(file.tree)))
        dumps(file.tree)


def exercise_archive(data):
    with contextlib.suppress(tensorkeep.TensorkeepError):
        archive = TkaArchive(TkaContents(MemorySource(resealed(data))))
        archive.find_damage()
        for name, item in list(archive.contents.items.items())[:9]:
            if item.is_file:
                archive.open(name).peek(item.size // 3, 1 << 16)


TARGETS = {
    "pickle": lambda data: exercise(as_checkpoint(data)),
    "runs": compare_paths,
    "tka": exercise_archive,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    target = TARGETS.get(sys.argv.pop(1), exercise)
    atheris.Setup(sys.argv, target)
    atheris.Fuzz()
