"""The one table of element types, with the name that each format gives them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np

DTypeKind = Literal["float", "complex", "int", "bool", "quantized", "bits"]
# What numpy gets from ml_dtypes. Importing that can take most of a second, so only these do.
_ML_DTYPES = ("bfloat", "float8", "complex32")


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # as in `torch.<name>`
    itemsize: int
    kind: DTypeKind
    storage_class: str | None = None  # "Float" for torch.FloatStorage; newer types have none
    safetensors: str | None = None
    stand_in: str | None = None  # the numpy type that holds the bits, where none means the same
    per_byte: int = 1  # above 1, offsets and strides count packed values and not bytes

    @property
    def word(self) -> int:
        """The unit that byte order applies to."""
        return self.itemsize // 2 if self.kind == "complex" else self.itemsize

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_dtype(self.stand_in or self.name)

    @property
    def finfo(self) -> np.finfo[Any]:
        """The range and precision of a floating-point type."""
        if self.name.startswith(_ML_DTYPES):
            from ml_dtypes import finfo
        else:
            from numpy import finfo  # type: ignore[assignment]
        return finfo(self.numpy)  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)  # compared by identity, so a copy must be the same object

    def __repr__(self) -> str:
        return self.name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 8, "float", "Double", "F64"),
        DType("float32", 4, "float", "Float", "F32"),
        DType("float16", 2, "float", "Half", "F16"),
        DType("bfloat16", 2, "float", "BFloat16", "BF16"),
        DType("float8_e4m3fn", 1, "float", None, "F8_E4M3"),
        DType("float8_e4m3fnuz", 1, "float", None, "F8_E4M3FNUZ"),
        DType("float8_e5m2", 1, "float", None, "F8_E5M2"),
        DType("float8_e5m2fnuz", 1, "float", None, "F8_E5M2FNUZ"),
        DType("float8_e8m0fnu", 1, "float", None, "F8_E8M0"),
        DType("complex128", 16, "complex", "ComplexDouble"),
        DType("complex64", 8, "complex", "ComplexFloat", "C64"),
        DType("complex32", 4, "complex"),
        DType("int64", 8, "int", "Long", "I64"),
        DType("int32", 4, "int", "Int", "I32"),
        DType("int16", 2, "int", "Short", "I16"),
        DType("int8", 1, "int", "Char", "I8"),
        DType("uint64", 8, "int", None, "U64"),
        DType("uint32", 4, "int", None, "U32"),
        DType("uint16", 2, "int", None, "U16"),
        DType("uint8", 1, "int", "Byte", "U8"),
        DType("bool", 1, "bool", "Bool", "BOOL"),
        DType("qint32", 4, "quantized", "QInt32", stand_in="int32"),
        DType("qint8", 1, "quantized", "QInt8", stand_in="int8"),
        DType("quint8", 1, "quantized", "QUInt8", stand_in="uint8"),
        DType("quint4x2", 1, "quantized", "QUInt4x2", stand_in="uint8", per_byte=2),
        DType("quint2x4", 1, "quantized", "QUInt2x4", stand_in="uint8", per_byte=4),
        DType("float4_e2m1fn_x2", 1, "bits", None, "F4", stand_in="uint8"),
        DType("bits16", 2, "bits", stand_in="uint16"),
        *(DType(f"bits{form}", 1, "bits", stand_in="uint8") for form in ("8", "1x8", "2x4", "4x2")),
        *(DType(f"int{bits}", 1, "bits", stand_in="int8") for bits in range(1, 8)),
        *(DType(f"uint{bits}", 1, "bits", stand_in="uint8") for bits in range(1, 8)),
    )
}
BY_STORAGE_CLASS = {dtype.storage_class: dtype for dtype in DTYPES.values() if dtype.storage_class}
UINT8 = DTYPES["uint8"]


def _named(name: str) -> DType:
    return DTYPES[name]


@cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if not name.startswith(_ML_DTYPES):
        return np.dtype(name)
    import ml_dtypes

    if name == "complex32" and not hasattr(ml_dtypes, name):
        return np.dtype([("real", "<f2"), ("imag", "<f2")])
    return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
