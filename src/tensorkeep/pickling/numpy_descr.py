"""Arrays of text, times or records, whose type is known by a `descr`, as a `.npy` file has it."""

from __future__ import annotations

import re
from math import prod
from typing import Any, NamedTuple

from tensorkeep.core.tree.nodes import Call, Global, Node
from tensorkeep.pickling.numpy_arrays import FROM_BUFFER, FROM_DESCR, are_counts, calls

_SIMPLE = re.compile(r"[<>|=]?([biufcmMOSUV])(\d{0,9})(\[\w{1,12}\])?", re.ASCII)
_MOST_FIELDS = 10_000


class Described(NamedTuple):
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
        return Call(Global("numpy._core.numeric", "_frombuffer"), args=args)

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
