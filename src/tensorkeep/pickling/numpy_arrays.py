"""numpy's pickled names, and its arrays as tensor nodes and back. numpy itself is not imported.

An array of numbers is a `Tensor` with an `ArrayForm`. One of objects, text, times or records has no
counterpart among tensors, and stays the `Call` that makes it.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any, NamedTuple, TypeGuard

from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.storage import MemoryStorage, Storage, SwappedStorage
from tensorkeep.core.tensors.views import ArrayForm, Shape, Tensor, row_major_strides
from tensorkeep.core.tree.copier import Copier
from tensorkeep.core.tree.nodes import Call, Global, Node

DTYPE = Global("numpy", "dtype")
NDARRAY = Global("numpy", "ndarray")
FROM_DESCR = Global("numpy.lib.format", "descr_to_dtype")  # see `Described`
LEAST_BYTES = 64 << 10  # a smaller array stays in the pickle
IN_A_RECORD = ArrayForm(in_record=True)
_BYTEARRAY = Global("builtins", "bytearray")
BY_TYPE_CODE = {"b1": DTYPES["bool"]} | {
    f"{kind[0]}{size}": DTYPES[f"{kind}{8 * size}"]
    for kind, sizes in {
        "float": (2, 4, 8), "int": (1, 2, 4, 8), "uint": (1, 2, 4, 8), "complex": (8, 16),
    }.items()
    for size in sizes
}  # fmt: skip
TYPE_CODES = {dtype: code for code, dtype in BY_TYPE_CODE.items()}
NUMPY_MOST_DIMS = 64
_ML_DTYPES = {
    Global("ml_dtypes", name): dtype
    for name, dtype in DTYPES.items()
    if name.startswith(("bfloat", "float8"))
}
_SIMPLE = re.compile(r"[<>|=]?([biufcmMOSUV])(\d{0,9})(\[\w{1,12}\])?", re.ASCII)
_MOST_FIELDS = 10_000


@cache
def installed_core() -> str:
    """For an array that came from no pickle: numpy before 1.26 cannot import `_core`."""
    from importlib.metadata import version

    return "numpy.core" if version("numpy").startswith("1.") else "numpy._core"


def _in_both_cores(module: str, name: str) -> frozenset[Global]:
    """numpy 2 renamed `core` to `_core`."""
    return frozenset(Global(f"numpy.{core}.{module}", name) for core in ("core", "_core"))


RECONSTRUCT = _in_both_cores("multiarray", "_reconstruct")
FROM_BUFFER = _in_both_cores("numeric", "_frombuffer")  # from protocol 5 on
SCALAR = _in_both_cores("multiarray", "scalar")
ARRAY_MAKERS = RECONSTRUCT | FROM_BUFFER
DATA_NAMES = ARRAY_MAKERS | SCALAR | {DTYPE, NDARRAY, FROM_DESCR}


def calls(node: Node, names: frozenset[Global]) -> TypeGuard[Call]:
    return type(node) is Call and type(node.callee) is Global and node.callee in names


def modern_name(name: Global) -> Global:
    return name._replace(module=name.module.replace("numpy.core.", "numpy._core.", 1))


def array_on(
    storage: Storage, dtype: DType, shape: tuple[int, ...], form: ArrayForm, *, fortran: bool
) -> Tensor:
    strides = row_major_strides(shape[::-1])[::-1] if fortran else row_major_strides(shape)
    return Tensor(storage, dtype, shape, strides, array=form)


def as_array(call: Node, *, as_text: bool = False) -> Tensor | None:
    """The tensor that a finished call stands for, if it makes an array of numbers."""
    if not calls(call, ARRAY_MAKERS) or call.items or call.entries or call.kwargs:
        return None
    if call.setter or call.effects:
        return None
    axes: Node = None
    match call.callee in RECONSTRUCT, call.args, call.state:
        case True, (Global("numpy", "ndarray"), *_), (1, shape, described, fortran, data):
            keeps_byte_order = False  # numpy swaps the bytes as it unpickles them
        case False, (data, described, shape, "C" | "F" as order), None:
            fortran, keeps_byte_order = order == "F", True
        case False, (data, described, shape, "K", axes), None:
            fortran, keeps_byte_order = False, True
        case _:
            return None
    dtype, is_big_endian = _element_type(described)
    data = _bytes_of(data)
    if not dtype or data is None or not are_counts(shape) or type(fortran) not in (bool, int):
        return None
    if prod(shape) * dtype.itemsize != len(data):
        return None
    storage: Storage = MemoryStorage(memoryview(data), dtype=dtype, owner=data)
    package = call.name.rsplit(".", 2)[0]
    form = ArrayForm(package, is_big_endian and keeps_byte_order, as_text)
    storage = SwappedStorage(storage) if is_big_endian else storage
    array = array_on(storage, dtype, shape, form, fortran=bool(fortran))
    return array if axes is None else _transposed(array, axes)


def with_arrays(root: Node) -> Node:
    """A captured tree with its arrays as tensors, as it would be read back from a file."""
    return _ArrayFinder().copy(root)


def array_call(array: Tensor) -> Call:
    """The call by which numpy pickles such an array. It reads the array's values."""
    assert array.array
    package, is_big_endian = array.array.package, array.array.big_endian
    stored, fortran = saved_bytes(array), is_fortran(array)
    dtype = _dtype_call(array.dtype, is_big_endian)
    if is_big_endian:
        data = Call(_BYTEARRAY, args=(stored.read(),))
        args = (data, dtype, array.shape, "F" if fortran else "C")
        return Call(Global(f"{package}.numeric", "_frombuffer"), args=args)
    owner = stored.owner if type(stored) is MemoryStorage else None
    raw = owner if type(owner) is bytes and len(owner) == stored.nbytes else stored.read()
    state = (1, array.shape, dtype, fortran, raw)
    callee = Global(f"{package}.multiarray", "_reconstruct")
    return Call(callee, args=(NDARRAY, (0,), b"b"), state=state)


def saved_bytes(array: Tensor) -> Storage:
    """Its elements in the order, and the byte order, in which numpy would save them."""
    flipped = replace(array, shape=array.shape[::-1], strides=array.strides[::-1])
    stored = (flipped if is_fortran(array) else array).row_major()
    if not (array.array and array.array.big_endian):
        return stored
    swapped = SwappedStorage(stored)
    swapped.word = array.dtype.word
    return swapped


def is_fortran(array: Tensor) -> bool:
    column_major = row_major_strides(array.shape[::-1])[::-1]
    return array.strides == column_major != row_major_strides(array.shape)


class _ArrayFinder(Copier):
    def leaf(self, node: Node) -> Node:
        return as_array(node, as_text=True) or super().leaf(node)


def _element_type(described: Node) -> tuple[DType | None, bool]:
    """Also whether it is big-endian. A dtype with fields or metadata is none of ours."""
    if type(described) is not Call or described.callee != DTYPE or not described.args:
        return None, False
    code = described.args[0]
    if type(code) is str:
        dtype = BY_TYPE_CODE.get(code)
    else:
        dtype = _ML_DTYPES.get(code) if type(code) is Global else None
    match described.state:
        case None:
            return dtype, False
        case (3, "<" | ">" | "|" | "=" as order, None, None, None, *_):
            return dtype, order == ">" and dtype is not None and dtype.itemsize > 1
    return None, False


@cache
def _dtype_call(dtype: DType, is_big_endian: bool) -> Call:
    if dtype not in TYPE_CODES:
        return Call(DTYPE, args=(Global("ml_dtypes", dtype.name), False, True))
    order = "|" if dtype.itemsize == 1 else ">" if is_big_endian else "<"
    state = (3, order, None, None, None, -1, -1, 0)
    return Call(DTYPE, args=(TYPE_CODES[dtype], False, True), state=state)


def _bytes_of(data: Node) -> bytes | None:
    if type(data) is Call and data.callee == _BYTEARRAY and len(data.args) < 2:
        data = data.args[0] if data.args else b""
    return data if type(data) is bytes else None


def are_counts(values: Node) -> TypeGuard[Shape]:
    return (
        type(values) is tuple
        and len(values) <= NUMPY_MOST_DIMS
        and all(type(count) is int and 0 <= count < 1 << 59 for count in values)
    )


def _transposed(array: Tensor, axes: Node) -> Tensor | None:
    if not are_counts(axes) or sorted(axes) != list(range(len(array.shape))):
        return None
    shape, strides = (tuple(each[axis] for axis in axes) for each in (array.shape, array.strides))
    return replace(array, shape=shape, strides=strides)


def is_in_a_record(array: Tensor) -> bool:
    """Whether it is to be written so. A cast may have left a type that torch gives no array of."""
    return array.array == IN_A_RECORD and array.dtype in TYPE_CODES


class Described(NamedTuple):
    """An array of text, times or records, whose type is a `descr`, as in a `.npy` file."""

    data: bytes
    descr: Any
    shape: tuple[int, ...]
    fortran: bool

    def call(self) -> Call:
        data = Call(Global("builtins", "bytearray"), args=(self.data,))
        args = (
            data,
            Call(FROM_DESCR, args=(self.descr,)),
            self.shape,
            "F" if self.fortran else "C",
        )
        return Call(Global(f"{installed_core()}.numeric", "_frombuffer"), args=args)

    @classmethod
    def of(cls, node: Node) -> Described | None:
        """The reverse of `call`."""
        match node.args if calls(node, FROM_BUFFER) else None:
            case (Call(args=(bytes(data),)), Call(args=(descr,)) as dtype, shape, str(order)):
                if dtype.callee == FROM_DESCR and are_counts(shape) and _is_sound(descr):
                    return cls(data, descr, shape, order == "F")
        return None


def item_size(descr: Any) -> int | None:
    """The bytes of one element, or None if it holds objects. A bad `descr` is a ValueError."""
    pending, size, has_objects = [(descr, 1)], 0, False
    for _ in range(_MOST_FIELDS):
        descr, count = pending.pop()
        if type(descr) is list and len(descr) <= _MOST_FIELDS and count < 1 << 64:
            pending += [_field(field, count) for field in descr]
        elif type(descr) is str and (simple := _SIMPLE.fullmatch(descr)):
            size += count * int(simple[2] or 0) * (4 if simple[1] == "U" else 1)
            has_objects |= simple[1] == "O"
        else:
            break
        if not pending:
            return None if has_objects else size
        if len(pending) > _MOST_FIELDS:
            break
    raise ValueError("it describes no type of numpy's")


def _is_sound(descr: Any) -> bool:
    try:
        return item_size(descr) is not None
    except ValueError:
        return False


def _field(field: Any, count: int) -> tuple[Any, int]:
    match field:
        case (str() | (str(), str()), descr):
            return descr, count
        case (str() | (str(), str()), descr, shape) if are_counts(shape):
            return descr, count * prod(shape)
    raise ValueError("a field has no name or no type")
