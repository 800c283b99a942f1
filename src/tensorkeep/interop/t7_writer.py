"""Writes a tree as binary Torch7 with 8-byte longs. All that the reader yields is kept."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from tensorkeep.core.tensors.dtypes import UINT8, DType
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Call, Global, Node, Table, expect
from tensorkeep.core.tree.paths import walk
from tensorkeep.errors import UnsavableError
from tensorkeep.files.output import Output
from tensorkeep.files.sinks import Sink
from tensorkeep.formats.catalog import Annex
from tensorkeep.interop import t7_layout as layout
from tensorkeep.interop.t7_layout import FAMILY_NAMES, Elements, Tag

_Steps = Iterator[Node]  # yields each node to be written at that point
_FUNCTION_TAGS = {layout.FUNCTION: Tag.FUNCTION, layout.LEGACY_FUNCTION: Tag.LEGACY_FUNCTION}


def lay_out(tree: Node, annex: Annex) -> T7File:
    return T7File(tree)


class T7File:
    """A file that is laid out, and so has a `size`, but is not yet written."""

    def __init__(self, tree: Node) -> None:
        encoder = _Encoder(tree)
        try:
            encoder.encode(tree if type(tree) is tuple else (tree,))
        except _NotLuaError as error:
            node, cause = error.args
            path = next((visit.path for visit in walk(tree) if visit.value is node), "")
            what = repr(path) if path else "part of the object"
            raise UnsavableError(
                f"{what} cannot be written: {cause}", "Convert the file to .pt instead"
            ) from None
        self._pieces, self._rest = encoder.pieces, encoder.out
        self.size = sum(len(text) + data.nbytes for text, data in self._pieces) + len(self._rest)

    def write(self, sink: Sink) -> None:
        with Output(sink, self.size) as output:
            for structure, storage in self._pieces:
                output.write(structure)
                output.copy(storage)
            output.write(memoryview(self._rest))


class _NotLuaError(Exception):
    """Its arguments are the node that Torch7 cannot hold, and why."""


class _Encoder:
    def __init__(self, tree: Node) -> None:
        self.pieces: list[tuple[bytes, Storage]] = []  # each storage, after the bytes before it
        self.out = bytearray()  # since the last storage
        self._views = Table.of(tree).by_storage()
        self._references: dict[int, bytes] = {}
        self._branches: dict[type, Callable[[Any], _Steps]] = {
            list: lambda items: self._table(items, enumerate(items, 1), len(items)),
            dict: lambda entries: self._table(entries, entries.items(), len(entries)),
            Call: self._call,
            Tensor: self._tensor,
        }

    def encode(self, roots: Iterable[Node]) -> None:
        stack: list[_Steps] = [iter(roots)]
        while stack:
            for node in stack[-1]:
                if id(node) in self._references:
                    self.out += self._references[id(node)]
                elif branch := self._branches.get(type(node)):
                    stack.append(branch(node))
                    break
                elif isinstance(node, Storage):
                    self._storage(node)
                else:
                    self.out += _atom(node)
            else:
                stack.pop()

    def _introduce(self, node: Node, tag: int) -> None:
        reference = self._references[id(node)] = _ints(tag, len(self._references) + 1)
        self.out += reference

    def _introduce_object(self, node: Node, name: str, version: int = 1) -> None:
        self._introduce(node, Tag.OBJECT)
        self.out += _string(b"V %d" % version) + _string(name.encode())

    def _table(self, node: Node, pairs: Iterable[tuple[Node, Node]], count: int) -> _Steps:
        self._introduce(node, Tag.TABLE)
        self.out += _ints(count)
        return chain.from_iterable(pairs)

    def _call(self, call: Call) -> _Steps:
        if type(call.callee) is not Global:
            raise _NotLuaError(call, "it is not a Lua value")
        if call.how == "new":
            return self._instance(call)
        if call.callee == layout.TABLE:
            pairs = [*enumerate(call.items, 1), *call.entries]
            return self._table(call, pairs, len(pairs))
        if call.callee not in _FUNCTION_TAGS:
            raise _NotLuaError(call, f"{call.name} is not a Lua value")
        if type(call.state) is not dict or type(call.state.get("bytecode")) is not bytes:
            raise _NotLuaError(call, "the function has lost its bytecode")
        self._introduce(call, _FUNCTION_TAGS[call.callee])
        self.out += _string(call.state["bytecode"])
        return iter((call.state.get("upvalues"),))

    def _instance(self, call: Call) -> _Steps:
        usual = layout.usual_version(expect(call.callee, Global, "a class"))
        version = (call.kwargs or {}).get(layout.VERSION, usual)
        if type(version) is not int:
            raise _NotLuaError(call, "the object has lost the version of its class")
        self._introduce_object(call, str(call.callee), version)
        if call.callee == layout.VEC:
            self.out += _longs(len(call.items))
            return iter(call.items)
        if call.callee == layout.HASH:
            self.out += _longs(len(call.entries))
            return chain.from_iterable(call.entries)
        if call.items or call.entries:
            raise _NotLuaError(call, f"{call.name} is not a Lua value")
        return iter((*call.args, call.state))

    def _tensor(self, tensor: Tensor) -> _Steps:
        if not tensor.shape:
            raise _NotLuaError(tensor, "Torch7 has no tensors without dimensions")
        if tensor.conj or tensor.neg:
            raise _NotLuaError(tensor, "Torch7 has no lazily negated tensors")
        self._introduce_object(tensor, _family(tensor, tensor.storage, tensor.dtype) + "Tensor")
        shape, strides = ((), ()) if tensor.shape == (0,) else (tensor.shape, tensor.strides)
        self.out += _ints(len(shape)) + _longs(*shape, *strides, tensor.offset + 1)
        storage = tensor.storage
        return iter((storage if storage.nbytes or storage.dtype else None,))

    def _storage(self, storage: Storage) -> None:
        # Compaction leaves storages untyped, so it is the views that tell.
        views = self._views[storage]
        for view in views:
            if view.dtype is not views[0].dtype:
                raise _NotLuaError(view, "Torch7 has no storages that several dtypes share")
        dtype = views[0].dtype if views else storage.dtype or UINT8
        count, spare = divmod(storage.nbytes, dtype.itemsize)
        if spare:
            raise _NotLuaError(views[0] if views else storage, "its storage ends within an element")
        self._introduce_object(storage, _family(storage, storage, dtype) + "Storage")
        self.pieces.append((bytes(self.out + _longs(count)), storage))
        self.out.clear()


def _family(node: Node, storage: Storage, dtype: DType) -> str:
    location = "cuda:0" if storage.location.startswith("cuda") else storage.location
    if name := FAMILY_NAMES.get(Elements(dtype, location)):
        return name
    raise _NotLuaError(node, f"Torch7 has no {dtype} tensors on the device {location}")


def _atom(value: Node) -> bytes:
    if type(value) is str:
        return _ints(Tag.STRING) + _string(value.encode("utf-8", "surrogateescape"))
    if type(value) is bytes:
        return _ints(Tag.STRING) + _string(value)
    if type(value) is float or (type(value) is int and abs(value) <= layout.EXACT):
        return struct.pack("<id", Tag.NUMBER, value)
    if type(value) is bool:
        return _ints(Tag.BOOLEAN, value)
    if value is None:
        return _ints(Tag.NIL)
    raise _NotLuaError(value, f"no Lua value equals this {type(value).__name__}")


def _string(data: bytes) -> bytes:
    return _ints(len(data)) + data


def _ints(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def _longs(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)
