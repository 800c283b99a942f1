"""The pickle opcodes for values that refer to nothing."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorkeep.core.tree.nodes import Global
from tensorkeep.errors import UnsavableError

_SMALL_INTEGERS = [b"K%c" % value for value in range(256)]
_pack_short, _pack_int = struct.Struct("<cH").pack, struct.Struct("<ci").pack


def integer(value: int) -> bytes:
    if 0 <= value < 1 << 8:
        return _SMALL_INTEGERS[value]
    if 0 <= value < 1 << 16:
        return _pack_short(b"M", value)
    if -(1 << 31) <= value < 1 << 31:
        return _pack_int(b"J", value)
    # libtorch reads exactly 8 bytes here, and no other length.
    size = max(8, (value + (value < 0)).bit_length() // 8 + 1)
    head = pickle.LONG1 + bytes([size]) if size < 256 else pickle.LONG4 + size.to_bytes(4, "little")
    return head + value.to_bytes(size, "little", signed=True)


def numbers(values: list[Any]) -> bytes | None:
    """The opcodes of many floats or many integers at once, or None for any other values."""
    kinds = set(map(type, values))
    is_narrow = kinds == {int} and min(values) >= -(1 << 31) and max(values) < 1 << 31
    if len(values) < 4 or not (is_narrow or kinds == {float}):
        return None
    # Before them come PROTO 2 and MARK, and after them TUPLE, BINPUT 0 and STOP.
    return pickle.dumps(tuple(values), 2)[3:-4]


def text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    size = len(data)
    return b"X%c\0\0\0%b" % (size, data) if size < 256 else _counted(pickle.BINUNICODE, data)


def binary(value: bytes) -> bytes:
    """From protocol 3 on."""
    return _counted(pickle.BINBYTES, value)


def name(value: Global) -> bytes:
    return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()


def put(slot: int) -> bytes:
    return b"q%c" % slot if slot < 256 else pickle.LONG_BINPUT + slot.to_bytes(4, "little")


def get(slot: int) -> bytes:
    return b"h%c" % slot if slot < 256 else pickle.LONG_BINGET + slot.to_bytes(4, "little")


def _counted(opcode: bytes, data: bytes) -> bytes:
    if len(data) >> 32:
        raise UnsavableError(
            "a string, bytes or numpy array of 4 GiB or more does not fit in a pickle that stock "
            "torch reads",
            "Save it as a tensor",
        )
    return opcode + len(data).to_bytes(4, "little") + data


UNSHARED: dict[type, Callable[[Any], bytes]] = {
    type(None): {None: pickle.NONE}.__getitem__,
    bool: (pickle.NEWFALSE, pickle.NEWTRUE).__getitem__,
    int: integer,
    float: partial(struct.Struct(">cd").pack, pickle.BINFLOAT),
}
