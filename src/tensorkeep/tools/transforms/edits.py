"""`--drop`, `--set` and `--add`: takes parts of a tree away, replaces values, and adds branches."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from math import prod
from typing import Any, TypeGuard

import numpy as np

from tensorkeep.core.report import Line, count_text, section, size_text
from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.children import is_module
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Call, Node, Table, expect_dict, is_tensor
from tensorkeep.core.tree.paths import Visit, edit, tensors_by_path, walk, walk_with
from tensorkeep.core.tree.selection import Matcher, Selection, suggestion
from tensorkeep.errors import UsageError, listing
from tensorkeep.frameworks.capture import capture
from tensorkeep.pickling.numpy_arrays import with_arrays
from tensorkeep.tools.describe import kind_text, tensor_text, value_text
from tensorkeep.tools.transforms.state_dicts import without_modules
from tensorkeep.values.stream import all_values, bytes_behind

Selector = Callable[[Node], Selection]


@dataclass(frozen=True)
class Dropped:
    path: str
    reason: str
    """One of "pattern", "scratch" and "optimizer"."""
    tensors: int
    bytes: int
    """Of those tensors. The file shrinks by less where they shared memory with one that stays."""


def remove(root: Node, reason: str, selector: Selector) -> tuple[Node, list[Dropped], list[str]]:
    """The tree that `selector` leaves, what it took, and notes on that."""
    tree, removed = selector(root)
    taken: dict[object, set[AnyTensor]] = {visit.child.slot: set() for visit in removed}

    def outermost_taken(visit: Visit, outer: set[AnyTensor] | None) -> set[AnyTensor] | None:
        return taken.get(visit.child.slot) if outer is None else outer

    for visit, place in walk_with(root, outermost_taken):
        if place is not None and is_tensor(visit.value):
            place.add(visit.value)
    dropped = [
        Dropped(visit.path, reason, len(found), sum(map(bytes_behind, found)))
        for visit in removed
        for found in [taken[visit.child.slot]]
    ]
    notes = [] if removed or reason == "pattern" else [f"It has no {reason} state to drop"]
    gone = {tensor for found in taken.values() for tensor in found}
    if same := _sharing_memory(tensors_by_path(tree), gone):
        notes.append(f"Some dropped bytes stay, as they are also {listing(same, 3)}")
    return tree, dropped, notes


def dropped_lines(dropped: list[Dropped]) -> Iterator[str | Line]:
    count = count_text(sum(each.tensors for each in dropped), "tensor")
    rows = [(d.path, size_text(d.bytes) if d.tensors else "", d.reason) for d in dropped]
    return section(f"Dropped, with {count}", rows, "<><")


def _sharing_memory(kept: dict[str, AnyTensor], gone: set[AnyTensor]) -> list[str]:
    """The paths of the tensors that cover the same bytes as a dropped one."""
    reached = {(v.storage, v.box) for tensor in gone for v in tensor.views() if v.nbytes}
    return [
        p for p, each in kept.items() if any((v.storage, v.box) in reached for v in each.views())
    ]


@dataclass(frozen=True)
class Changed:
    path: str
    old: str
    new: str


def set_values(root: Node, values: Mapping[str, object]) -> tuple[Node, list[Changed]]:
    """Each key is a path, or a pattern for several. Only what is there already can be set."""
    visits = [visit for visit in walk(root) if visit.child.name is not None] if values else []
    changes: dict[object, tuple[Visit, Node]] = {}
    matcher, covered = Matcher(values), {pattern: list[Visit]() for pattern in values}
    for visit in visits:
        for pattern in matcher.matching(visit.path):
            covered[pattern].append(visit)
    for pattern, value in values.items():
        found = [visit for visit in covered[pattern] if visit.path == pattern]
        found = found or [visit for visit in covered[pattern] if fnmatchcase(visit.path, pattern)]
        if not found:
            advice = suggestion(pattern, (visit.path for visit in visits))
            raise UsageError(f"there is no value {pattern!r} to set", advice, paths=[pattern])
        changes.update((visit.child.slot, (visit, _like(visit, value))) for visit in found)
    listed = [Changed(v.path, _text(v.value), _text(new)) for v, new in changes.values()]
    return edit(root, changes.values()), listed


def _like(visit: Visit, value: object) -> Node:
    """`value` in the form that the code which loads it expects."""
    old, new = visit.value, with_arrays(capture(value))
    if _is_scalar(old) and isinstance(new, int | float):
        return _scalar(visit.path, old, new)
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


def _is_scalar(node: Node) -> TypeGuard[Tensor]:
    """Optimizers keep their step, and sometimes their learning rate, as such a tensor."""
    if type(node) is not Tensor or node.dtype.kind not in ("float", "int", "bool"):
        return False
    return prod(node.shape) == 1 and not node.is_meta


def _scalar(path: str, old: Tensor, number: float) -> Tensor:
    with np.errstate(all="ignore"):
        made = np.array([number], np.float64 if abs(number) >= 1 << 63 else None)
        made = made.astype(old.dtype.numpy)
    stored = made.tolist()[0]
    if stored != number and not (old.dtype.kind == "float" and 0 < abs(stored) < np.inf):
        cause = f"{path!r} is a {old.dtype} tensor, which cannot hold {number!r}"
        raise UsageError(cause, paths=[path])
    storage = MemoryStorage(made.view(np.uint8).data, old.device)
    return replace(old, storage=storage, offset=0, neg=False)


def _text(node: Node) -> str:
    if _is_scalar(node):
        return f"tensor({all_values(node).item():.9g})"
    return tensor_text(node) if type(node) is Tensor else value_text(node) or kind_text(node)


def graft(root: Node, path: str, part: Node, *, flat: bool = False) -> tuple[Node, list[str]]:
    """The tree with `part` at `path`, and the tensors of a module that were left out for that.

    In a state dict, or with `flat` anywhere, a state dict is added as dotted names, which is how
    `load_state_dict` expects it. With an empty `path`, the entries of `part` join those of `root`.
    """
    home = _home(root, path)
    name = path.removeprefix(f"{home.path}." if home.path else "")
    holder = expect_dict(home.value)
    unregistered: list[str] = []
    spreads = flat or not name or _is_state_dict(holder)
    if spreads and is_module(part):
        part, unregistered, _ = without_modules(part)
    added: dict[Any, Node] = {name: part}
    if isinstance(part, dict) and (not name or (spreads and _is_state_dict(part))):
        added = keys.rename(part, keys.Renamer({"": name}))
    elif not name:
        raise UsageError("only a mapping can be added without a path", "Give the path to put it at")
    if flat and (others := [str(key) for key, value in added.items() if not is_tensor(value)]):
        cause = f"{listing(others)} cannot be added to a file that holds only tensors"
        raise UsageError(cause, "Write a .pt file, or add a branch of tensors", paths=others)
    _refuse_clashes(root, [keys.joined(home.path, str(each)) for each in added])
    extended = copy.copy(holder)
    extended.update(added)
    if type(extended) is OrderedDict and (versions := getattr(added, "_metadata", None)):
        own = getattr(holder, "_metadata", {})
        vars(extended)["_metadata"] = OrderedDict({**versions, **own})
    return substitute(root, {id(holder): extended}), unregistered


def _home(root: Node, path: str) -> Visit:
    """The innermost container that `path` leads through, which has to be a mapping."""
    above = [v for v in walk(root) if not v.parent or path.startswith(f"{v.path}.")]
    home = max((visit for visit in above if not is_tensor(visit.value)), key=_length, default=None)
    if home is None or not isinstance(home.value, dict):
        where = repr(home.path) if home and home.path else "the checkpoint"
        raise UsageError(f"{path!r} cannot be added, as {where} is not a mapping", paths=[path])
    return home


def _length(visit: Visit) -> int:
    return len(visit.path)


def _is_state_dict(mapping: dict[Any, Node]) -> bool:
    """Its values are tensors, some perhaps of a subclass."""
    values = mapping.values()
    are_tensors = all(is_tensor(v) or (type(v) is Call and v.how == "subclass") for v in values)
    return hasattr(mapping, "_metadata") or (bool(mapping) and are_tensors)


def _refuse_clashes(root: Node, paths: list[str]) -> None:
    taken = {visit.path for visit in walk(root)}
    if len(paths) == 1:  # a branch also clashes with the dotted names that go on from it
        taken.update(paths[0] for path in list(taken) if path.startswith(f"{paths[0]}."))
    if clashes := [path for path in paths if path in taken]:
        advice = "Choose another path, or --drop what is there"
        raise UsageError(f"it has {listing(clashes)} already", advice, paths=clashes)
