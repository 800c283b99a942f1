"""Floating-point values in another width, rounded bit for bit as torch rounds them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.storage import DerivedStorage, Storage
from tensorkeep.errors import UsageError

_PIECE = 1 << 18  # elements
# float8_e8m0fnu holds powers of two, without a sign or a zero: it is for scales, not for weights.
_TARGETS = {
    name: dtype
    for name, dtype in DTYPES.items()
    if dtype.kind == "float" and name != "float8_e8m0fnu"
}
_ALIASES = {
    **{dtype.safetensors.lower(): name for name, dtype in _TARGETS.items() if dtype.safetensors},
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "double": "float64",
    "float": "float32",
    "half": "float16",
}


def floating_dtype(name: object) -> DType:
    """The dtype that a name, a torch dtype or a numpy dtype stands for."""
    text = str(getattr(name, "__name__", name)).strip().lower().removeprefix("torch.")
    if (dtype := _TARGETS.get(_ALIASES.get(text, text))) is None:
        raise UsageError(f"cannot cast to {text!r}", f"The dtypes are {', '.join(_TARGETS)}")
    return dtype


def rounded(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """What does not fit becomes infinity, or NaN in a dtype that has no infinity."""
    with np.errstate(all="ignore"):
        # torch converts through float32, so from float64 it rounds twice where numpy rounds once.
        return values.astype(np.float32, copy=False).astype(dtype.numpy, copy=False)


class CastStorage(DerivedStorage):
    """The elements of another storage in a different dtype, converted as they are read."""

    __slots__ = ("_new", "_old")

    def __init__(self, parent: Storage, old: DType, new: DType) -> None:
        super().__init__(parent, parent.nbytes // old.itemsize * new.itemsize, new)
        self._old, self._new = old, new

    def read_into(self, offset: int, out: memoryview) -> None:
        old, new = self._old, self._new
        done = 0
        while done < len(out):
            first, skip = divmod(offset + done, new.itemsize)
            size = min(len(out) - done, _PIECE * new.itemsize - skip)
            raw = np.empty(-(-(skip + size) // new.itemsize) * old.itemsize, np.uint8)
            self.parent.read_into(first * old.itemsize, raw.data)
            cast = rounded(raw.view(old.numpy), new).view(np.uint8)
            out[done : done + size] = cast.data[skip : skip + size]
            done += size
