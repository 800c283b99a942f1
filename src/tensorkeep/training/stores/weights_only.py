"""Keeps a checkpoint to what stock torch loads with `weights_only=True`, or says what is not."""

from __future__ import annotations

import warnings
from typing import Any

from torch import _weights_only_unpickler

from tensorkeep.core.tree.copier import Copier
from tensorkeep.core.tree.nodes import Call, Global, Node, Unsavable, nodes
from tensorkeep.core.tree.paths import walk
from tensorkeep.errors import TensorkeepWarning, UnsavableError, listing, printable
from tensorkeep.frameworks.capture import capture
from tensorkeep.frameworks.materialize import Materializer
from tensorkeep.pickling.numpy_arrays import SCALAR, calls

_NOT_PLAIN = frozenset({Call, Global, Unsavable, frozenset})


def plain_tree(obj: object) -> Node:
    """The tree of `obj`, with Python's numbers for numpy's wherever that makes it loadable."""
    tree = capture(obj)
    if not any(map(_refused_name, nodes(tree))):
        return tree
    tree = _PythonNumbers().copy(tree)
    refused: dict[str, str] = {}
    for visit in walk(tree):
        if type(visit.value) is Unsavable:
            cause = visit.value.cause
            raise UnsavableError(f"{visit.path!r} cannot be saved: {cause}") from cause
        if (name := _refused_name(visit.value)) and not _is_inside_refused(visit.parent):
            refused[visit.path] = name
    if refused:
        warnings.warn(
            f"torch.load(weights_only=True) will refuse this checkpoint because of "
            f"{listing(refused)} ({printable(', '.join(dict.fromkeys(refused.values())))}). Save "
            "tensors and Python's own numbers, strings, lists and dicts instead",
            TensorkeepWarning,
            stacklevel=4,
        )
    return tree


def _refused_name(node: Node) -> str | None:
    if type(node) not in _NOT_PLAIN:
        return None
    if type(node) not in (Call, Global):
        return type(node).__name__
    name = node.name if type(node) is Call else str(node)
    if name in _weights_only_unpickler._get_allowed_globals():
        return None
    # Libraries such as torchao allow their classes on import. Nothing does that for numpy.
    is_added = name in _weights_only_unpickler._get_user_allowed_globals()
    return None if is_added and not name.startswith("numpy.") else name


def _is_inside_refused(visit: Any) -> bool:
    while visit and not _refused_name(visit.value):
        visit = visit.parent
    return visit is not None


class _PythonNumbers(Copier):
    def leaf(self, node: Node) -> Any:
        if calls(node, SCALAR):
            scalar = Materializer().copy(node)
            if scalar.dtype.kind not in "mM":  # as a number, a time would lose its unit
                value = scalar.item()
                if type(value) in (bool, int, float, complex, str, bytes):
                    return capture(value)
        elif type(node) is Call and _refused_name(node):
            return node  # stock refuses it either way, so the numbers in it keep their types
        return super().leaf(node)
