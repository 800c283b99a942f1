"""What `inspect` says of each tensor."""

from __future__ import annotations

import struct
from dataclasses import dataclass

from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.errors import CorruptError

_LARGEST_STORAGE = 64  # bytes, all of which are read for their checksum
_STRUCT_CODES = {
    "float64": "d", "float32": "f", "float16": "e", "bfloat16": "f", "bool": "?",
    "int64": "q", "int32": "i", "int16": "h", "int8": "b",
    "uint64": "Q", "uint32": "I", "uint16": "H", "uint8": "B",
}  # fmt: skip


@dataclass(frozen=True)
class TensorInfo:
    path: str
    dtype: str
    shape: tuple[int, ...]
    layout: str
    device: str
    bytes: int
    tied_to: str | None  # the first path that has the very same elements
    shares_storage_with: str | None  # the first path on its storage, if that is another view
    value: complex | None = None  # of a tensor without dimensions, if it was read

    @property
    def value_text(self) -> str:
        return str(self.value) if isinstance(self.value, int) else f"{self.value:.7g}"


def scalar_value(tensor: AnyTensor) -> float | None:
    """The value of an ordinary scalar, read without numpy, which is slow to import."""
    code = _STRUCT_CODES.get(tensor.dtype.name)
    if type(tensor) is not Tensor or tensor.shape or not code or tensor.is_meta or tensor.neg:
        return None
    if tensor.storage.nbytes > _LARGEST_STORAGE:
        return None
    try:
        raw = tensor.storage.read()[tensor.box.start : tensor.end]
    except CorruptError:  # the rest can still be listed, and `verify` names the damage
        return None
    # A bfloat16 is the upper half of a float32.
    return struct.unpack(f"<{code}", raw.rjust(struct.calcsize(code), b"\0"))[0]  # type: ignore[no-any-return]
