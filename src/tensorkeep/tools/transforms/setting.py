"""`--set`: new plain values in place of old ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from math import prod

import numpy as np

from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.core.tree.paths import Visit, edit, walk
from tensorkeep.core.tree.selection import suggestion
from tensorkeep.errors import UsageError
from tensorkeep.frameworks.capture import capture
from tensorkeep.pickling.numpy_arrays import with_arrays
from tensorkeep.tools.describe import kind_text, tensor_text, value_text
from tensorkeep.values.stream import all_values


@dataclass(frozen=True)
class Changed:
    path: str
    old: str
    new: str


def set_values(root: Node, values: Mapping[str, object]) -> tuple[Node, list[Changed]]:
    """Each key is a path, or a pattern for several. Only what is there already can be set."""
    visits = [visit for visit in walk(root) if visit.child.name is not None] if values else []
    changes: dict[object, tuple[Visit, Node]] = {}
    for pattern, value in values.items():
        found = [visit for visit in visits if visit.path == pattern]
        found = found or [visit for visit in visits if fnmatchcase(visit.path, pattern)]
        if not found:
            advice = suggestion(pattern, (visit.path for visit in visits))
            raise UsageError(f"there is no value {pattern!r} to set", advice, paths=[pattern])
        changes.update((visit.child.slot, (visit, _like(visit, value))) for visit in found)
    listed = [Changed(v.path, _text(v.value), _text(new)) for v, new in changes.values()]
    return edit(root, changes.values()), listed


def _like(visit: Visit, value: object) -> Node:
    """`value` in the form that the code which loads it expects."""
    old, new = visit.value, with_arrays(capture(value))
    if _is_scalar(old) and type(new) in (bool, int, float):
        return _scalar(visit, new)
    if type(old) is Tensor and type(new) is Tensor and old.shape == new.shape:
        form = {name: getattr(old, name) for name in ("parameter", "requires_grad", "array")}
        return replace(new, **form)
    if Table.of(old).by_storage() or visit.child.role == "key":
        raise UsageError(
            f"{visit.path!r} is {_text(old)}, and not a plain value that can become {_text(new)}",
            "To replace it, --drop it and --add another",
            paths=[visit.path],
        )
    return float(new) if type(old) is float and type(new) is int else new


def _is_scalar(node: Node) -> bool:
    """Optimizers keep their step, and sometimes their learning rate, as such a tensor."""
    is_numeric = type(node) is Tensor and node.dtype.kind in ("float", "int", "bool")
    return is_numeric and prod(node.shape) == 1 and not node.is_meta


def _scalar(visit: Visit, number: float) -> Tensor:
    old: Tensor = visit.value
    with np.errstate(all="ignore"):
        made = np.array([number], np.float64 if abs(number) >= 1 << 63 else None)
        made = made.astype(old.dtype.numpy)
    stored = made.tolist()[0]
    if stored != number and not (old.dtype.kind == "float" and 0 < abs(stored) < np.inf):
        cause = f"{visit.path!r} is a {old.dtype} tensor, which cannot hold {number!r}"
        raise UsageError(cause, paths=[visit.path])
    storage = MemoryStorage(made.view(np.uint8).data, old.device)
    return replace(old, storage=storage, offset=0, neg=False)


def _text(node: Node) -> str:
    if _is_scalar(node):
        return f"tensor({all_values(node).item():.9g})"
    return tensor_text(node) if type(node) is Tensor else value_text(node) or kind_text(node)
