"""Hands a trusted file's pickle to the C unpickler, as long as it is nothing but plain data."""

from __future__ import annotations

import io
import pickle
from typing import NoReturn

from tensorkeep.core.tree.nodes import Node


def read_if_plain(data: bytes) -> tuple[Node, int] | None:
    """The value and the pickle's length. It gives up at the first name or storage."""
    file = io.BufferedReader(io.BytesIO(data))  # the unpickler reads ahead only if it can peek
    try:
        return _Unpickler(file).load(), file.tell()
    except Exception:  # the reader says what is wrong, if anything is
        return None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it is not plain data")
