"""The digests of the corpus's manifest, worked out without importing torch."""

import hashlib
import sys
import warnings

import numpy as np

import tensorkeep as tk


class _NoTorch:
    @staticmethod
    def find_spec(name, *_):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name=name)


def block_torch():
    """Make this process behave as if torch were not installed."""
    assert "torch" not in sys.modules
    sys.meta_path.insert(0, _NoTorch)


def digest(array):
    shape = ",".join(map(str, array.shape))
    return f"{array.dtype}[{shape}]:{hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def reachable(root):
    """Every value in a loaded checkpoint, found without the walk that is under test."""
    seen, waiting = {}, [root]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, tk.Opaque):
            call = value.pickled
            waiting += [call.args, call.kwargs, call.items, call.entries, call.state]
        elif isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, list | tuple | set):
            waiting += value
        elif not isinstance(value, type) and hasattr(value, "__dict__"):
            waiting.append(vars(value))
    return seen.values()


def load_quietly(path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tk.OpaqueWarning)
        return tk.load(path, **options)


def through_open(path):
    with tk.open(path) as checkpoint:
        tensors = checkpoint.tensors.values()
        return {digest(t.numpy()) for t in tensors if t.layout == "strided" and t.nbytes}


def through_numpy(path):
    values = reachable(load_quietly(path, framework="numpy"))
    return {digest(value) for value in values if isinstance(value, np.ndarray)}
