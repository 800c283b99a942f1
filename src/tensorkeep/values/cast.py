"""Floating-point values in another width, rounded bit for bit as torch rounds them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.storage import MappedStorage, Storage
from tensorkeep.errors import UsageError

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


def cast_storage(parent: Storage, old: DType, new: DType) -> Storage:
    """The elements of another storage in a different dtype, converted as they are read."""
    inputs = [(parent, old.itemsize)]
    return MappedStorage(inputs, new.itemsize, lambda raw: rounded(raw.view(old.numpy), new), new)
