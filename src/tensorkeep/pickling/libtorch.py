"""Fits a tree to what `torch::pickle_load` reads, or says what in it stands in the way."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from typing import Any

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import GatheredStorage, Storage
from tensorkeep.core.tensors.views import Composite, Tensor
from tensorkeep.core.tree.copier import DESCEND, Copier, Steps
from tensorkeep.core.tree.nodes import Call, Global, Node, Unsavable, parts
from tensorkeep.core.tree.paths import walk
from tensorkeep.errors import TensorkeepWarning, UnsavableError, listing

_COMPLEX = Global("builtins", "complex")
_DEVICE = Global("torch", "device")
_KEYS = (str, int, float, bool, Tensor, Call)  # the calls that it reads at all, it can also hash
_MOST_NAMED = 8


def for_libtorch(tree: Node) -> Node:
    """The tree with plain dicts. Only the versions of a state dict's modules are left out."""
    fitter = _Fitter()
    fitted: Node = fitter.copy(tree)
    if fitter.refused:
        causes = [f"{path} {cause}" for path, cause in _by_path(tree, fitter.refused)]
        more = f"; and {len(causes) - _MOST_NAMED} more" if len(causes) > _MOST_NAMED else ""
        raise UnsavableError(
            f"libtorch could not read this: {'; '.join(causes[:_MOST_NAMED])}{more}",
            "Convert each to dense tensors, numbers, text, lists, tuples and dicts, or use drop=",
        )
    if fitter.lacks_metadata:
        warnings.warn(
            "libtorch has no place for a state dict's `_metadata`, so it was left out. It holds "
            "the versions of modules, and without it a few of them restore differently in Python. "
            "Pass dict(state) to accept that",
            TensorkeepWarning,
            stacklevel=4,
        )
    return fitted


class _Fitter(Copier):
    def __init__(self) -> None:
        super().__init__()
        self.refused: dict[int, str] = {}  # why, by the id of the node
        self.lacks_metadata = False
        self._open: set[int] = set()
        self._storages: dict[Storage, tuple[Storage, DType]] = {}

    def leaf(self, node: Node) -> Any:
        if type(node) is Tensor:
            return DESCEND
        if type(node) is Call and node.callee == _DEVICE:
            # libtorch reads the first argument alone, and so would lose an index.
            return Call(_DEVICE, args=(":".join(map(str, node.args)),))
        if type(node) is not Unsavable and not (type(node) is Call and node.callee == _COMPLEX):
            self.refused[id(node)] = f"is {_described(node)}"
        return node

    def copy(self, root: Node) -> Any:
        self._check_atom(root)
        return super().copy(root)

    def container(self, node: Node) -> Steps:
        if type(node) in (set, frozenset):
            self.refused[id(node)] = "is a set"
            return self.copies.setdefault(id(node), node)
        self._open.add(id(node))
        for value in chain(node, node.values()) if isinstance(node, dict) else parts(node):
            self._check_atom(value)
            if id(value) in self._open:
                self.refused[id(value)] = "contains itself"
        if isinstance(node, dict):
            for key in node:
                if type(key) not in _KEYS:
                    self.refused[id(node)] = f"has a key of type {type(key).__name__}"
        if type(node) is OrderedDict:
            self.lacks_metadata |= "_metadata" in vars(node)
            self._refuse_attributes(node, sorted(vars(node).keys() - {"_metadata"}), "dict(x)")
            copy = self.copies[id(node)] = {}
            for key, value in node.items():
                copied_key = yield key
                copy[copied_key] = yield value
        else:
            copy = yield from super().container(node)
        self._open.discard(id(node))
        return copy

    def contents(self, node: Node) -> Node:
        if type(node) is not Tensor:
            return node
        self._refuse_attributes(node, node.attributes or (), "x.detach()")
        if node.storage not in self._storages:
            self._storages[node.storage] = (_whole_elements(node.storage, node.dtype), node.dtype)
        storage, dtype = self._storages[node.storage]
        if node.is_meta:
            self.refused[id(node)] = "is a meta tensor"
        elif not node.dtype.storage_class or node.dtype.per_byte > 1:
            self.refused[id(node)] = f"has the dtype {node.dtype}"
        elif node.dtype is not dtype:
            self.refused[id(node)] = f"views as {node.dtype} a storage also used as {dtype}"
        # C++ has no parameters, and libtorch 2.6 refuses them.
        return replace(node, storage=storage, attributes=None, parameter=False)

    def _check_atom(self, value: Node) -> None:
        if type(value) is bytes:
            self.refused[id(value)] = "is bytes"
        elif type(value) is int and not -(1 << 63) <= value < 1 << 63:
            self.refused[id(value)] = "is an integer beyond 64 bits"

    def _refuse_attributes(self, node: Node, names: Collection[str], remedy: str) -> None:
        if names:
            self.refused[id(node)] = (
                f"would lose its attributes {listing(map(str, names))} ({remedy} has none)"
            )


def _whole_elements(storage: Storage, dtype: DType) -> Storage:
    """libtorch knows only storages that are a number of elements. No view reaches the rest."""
    spare = storage.nbytes % dtype.itemsize
    return GatheredStorage(storage, [Box(0, (), storage.nbytes - spare)], [0]) if spare else storage


def _described(node: Node) -> str:
    if type(node) is Composite:
        return f"a {node.layout} tensor"
    if type(node) is Call:
        return "a numpy value" if node.name.startswith("numpy.") else f"a {node.name}"
    return str(node) if type(node) is Global else "a bare storage"


def _by_path(tree: Node, facts: dict[int, str]) -> list[tuple[str, str]]:
    """Each fact once, with a path to its node. Some nodes, such as keys, have none."""
    left = dict(facts)
    found = [
        (repr(visit.path) if visit.parent else "the object", left.pop(id(visit.value)))
        for visit in walk(tree)
        if id(visit.value) in left
    ]
    return found + [("a key", fact) for fact in left.values()]
