"""The header of a `.npy` file: a Python literal with the array's type, order and shape."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.pickling.numpy_arrays import are_counts, item_size

MARK = b"\x93NUMPY"
_LENGTH_AT = len(MARK) + 2  # after the version
_LONGEST = 1 << 16
_ALIGNMENT = 64
_PYTHON_2_LONG = re.compile(r"(?<=\d)L(?=[,)])")


class Header(NamedTuple):
    descr: Any  # such as "<f4", or a list of fields
    fortran: bool
    shape: tuple[int, ...]

    @property
    def data_bytes(self) -> int | None:
        """None for an array with objects, whose data is a pickle."""
        size = item_size(self.descr)
        return None if size is None else size * prod(self.shape)

    def encode(self) -> bytes:
        text = repr({"descr": self.descr, "fortran_order": self.fortran, "shape": self.shape})
        version, width = (1, 2) if text.isascii() and len(text) < _LONGEST // 2 else (3, 4)
        data = text.encode()
        data += b" " * (-(_LENGTH_AT + width + len(data) + 1) % _ALIGNMENT) + b"\n"
        return MARK + bytes([version, 0]) + len(data).to_bytes(width, "little") + data


def read_header(first_bytes: Callable[[int], bytes]) -> tuple[Header, bytes]:
    """The header and its bytes. `first_bytes` gives up to so many from the start of the file."""
    start = first_bytes(_LENGTH_AT + 4)
    if not start.startswith(MARK) or len(start) < _LENGTH_AT + 4:
        raise _damaged("it does not begin as a .npy file does")
    if (version := start[len(MARK)]) not in (1, 2, 3):
        raise FormatError(f"it is of version {version} of the .npy format", "Use numpy.load")
    text_at = _LENGTH_AT + (2 if version == 1 else 4)
    size = text_at + int.from_bytes(start[_LENGTH_AT:text_at], "little")
    if size > text_at + _LONGEST or len(raw := first_bytes(size)) < size:
        raise _damaged(f"it claims to have {size:,} bytes")
    try:
        return _parse(raw[text_at:].decode("utf-8" if version == 3 else "latin-1")), raw
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
        raise _damaged(f"{error!s:.100}") from None


def _parse(text: str) -> Header:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about escapes in damaged text
        fields = ast.literal_eval(_PYTHON_2_LONG.sub("", text).strip())
    match fields:
        case {"descr": descr, "fortran_order": bool(fortran), "shape": shape} if are_counts(shape):
            item_size(descr)
            return Header(descr, fortran, shape)
    raise ValueError("it lacks a type, an order or a shape")


def _damaged(cause: str) -> CorruptError:
    return CorruptError(f"an array's header is damaged: {cause}", "Fetch the file again")
