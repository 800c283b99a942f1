"""Python 2 had one type for text and for bytes. What receives a string tells which it was."""

from __future__ import annotations

from typing import Any

from tensorkeep.core.tree.nodes import Call, Global, Node
from tensorkeep.pickling.numpy_arrays import RECONSTRUCT, SCALAR, calls

# Where such a string is binary: an index into the arguments, or into the state.
_BINARY_ARGUMENT = {
    **dict.fromkeys(SCALAR, 1),
    **{Global("datetime", name): 0 for name in ("date", "time", "datetime")},
}
_LONGEST_NAME = 4096  # since a pickle can pass the same one any number of times


class Python2Strings:
    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self._raw: dict[int, tuple[str, bytes]] = {}
        self._keys: dict[str, bytes] = {}  # how each was first spelled

    def decode(self, raw: bytes) -> str | bytes:
        if self._encoding == "bytes":
            return raw
        try:
            text = raw.decode(self._encoding or "utf-8")
        except UnicodeDecodeError:
            text = raw.decode("latin-1")  # loses nothing: encoding it again gives the bytes
        if self._raw.get(id(text), (text, raw))[1] != raw:  # Python has one object for each letter
            text = _escaped(raw)
        self._raw[id(text)] = (text, raw)
        return text

    def kept_apart(self, entries: list[Any]) -> list[Any]:
        """Two spellings of one letter were two keys, as in a vocabulary of bytes."""
        return [(self._as_key(key), value) for key, value in entries] if self._raw else entries

    def _as_key(self, key: Node) -> Node:
        if id(key) not in self._raw or key.isascii() or len(key) > _LONGEST_NAME:
            return key
        raw = self._raw[id(key)][1]
        is_first = self._keys.setdefault(key, raw) == raw
        return key if is_first else _escaped(raw)

    def restore_arguments(self, call: Call) -> None:
        if self._raw and type(call.callee) is Global and call.callee in _BINARY_ARGUMENT:
            call.args = self._as_bytes(call.args, _BINARY_ARGUMENT[call.callee])

    def restore_state(self, call: Call) -> None:
        if self._raw and calls(call, RECONSTRUCT) and type(call.state) is tuple:
            call.state = self._as_bytes(call.state, len(call.state) - 1)

    def _as_bytes(self, values: tuple[Node, ...], at: int) -> tuple[Node, ...]:
        if len(values) > 8 or not 0 <= at < len(values) or id(values[at]) not in self._raw:
            return values
        return (*values[:at], self._raw[id(values[at])][1], *values[at + 1 :])


def _escaped(raw: bytes) -> str:
    return raw.decode("ascii", "surrogateescape")


def text(value: Node) -> Node:
    """A name that the format defines, even if Python 2 strings are being read as bytes."""
    if type(value) in (str, bytes) and len(value) > _LONGEST_NAME:
        raise ValueError("a storage's key or device is absurdly long")
    return value.decode("latin-1") if type(value) is bytes else value


def storage_name(value: Node) -> str:
    """A storage's key or device."""
    if type(value) is not str or len(value) > _LONGEST_NAME:
        value = text(value)
        if type(value) is not str:
            raise TypeError("a storage's key or device is not text")
    return value
