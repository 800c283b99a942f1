"""What to tell the user about names in a file that are not plain data.

Nothing is imported to find out, so `allow=` is advised only for what looks like a class of a
library or of the user's own. A function, once allowed, runs on any arguments that a file chooses.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable

from tensorkeep.errors import listing

# The parts of the standard library whose classes only hold data. Any other may start a process,
# open a file or compile code, and `__main__` is the user's own.
_DATA = (
    *("__main__.", "argparse.Namespace", "array.", "collections.", "datetime.", "decimal."),
    *("enum.", "fractions.", "ipaddress.", "pathlib.", "random.", "types.SimpleNamespace", "uuid."),
    *("zoneinfo.", "typing.Any"),
)
_PYTHON_2 = ("__builtin__", "commands", "cPickle", "popen2")
# Libraries, and parts of them, whose purpose is to load or run more code.
_LOADERS = (
    *("cloudpickle.", "dill.", "joblib.", "pip.", "setuptools.", "yaml.", "pandas.io.", "IPython."),
    *("numpy.load", "numpy.f2py.", "numpy.testing.", "torch.hub.", "torch.load", "torch.package."),
    *("torch.serialization.", "torch.storage._load_from_bytes", "torch.utils.collect_env."),
    *("torch.utils.cpp_extension.", "torch.utils.bottleneck.", "torch.fx.graph_module."),
)


def reaches_the_system(name: str) -> bool:
    """Whether a file that may use this dotted name could do harm with it."""
    package = name.partition(".")[0]
    is_standard = package in sys.stdlib_module_names or package in _PYTHON_2
    is_reexported = ".subprocess." in name or ".os." in name  # by a module that imports them
    return (
        (is_standard and not name.startswith(_DATA)) or name.startswith(_LOADERS) or is_reexported
    )


def allow_advice(names: Iterable[str], advice: str, *, are_classes: bool = False) -> str:
    """`advice` on allowing, with `{}` for the classes among `names`, and warnings on the rest."""
    classes, functions, harmful = [], [], []
    for name in names:
        if reaches_the_system(name):
            harmful.append(name)
        elif are_classes or name.rpartition(".")[2].lstrip("_")[:1].isupper():
            classes.append(name)
        else:
            functions.append(name)
    sentences = []
    if harmful:
        sentences.append(f"Through {listing(harmful)} a file could run any code, so leave it inert")
    if functions:
        sentences.append(
            f"{listing(functions)} may be a function, which a file can call with any arguments"
        )
    if classes:
        sentences.append(advice.format(listing(classes)))
    return ". ".join(sentences)
