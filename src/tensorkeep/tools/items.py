"""Lists what a tree holds by path, in terms that do not depend on the format it came from."""

from __future__ import annotations

import datetime
import decimal
import fractions
import pathlib
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeGuard

import numpy as np

from tensorkeep.core.gc import collector_paused
from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Tensor, flat_view
from tensorkeep.core.tree.children import children, module_fields
from tensorkeep.core.tree.copier import Copier, Steps
from tensorkeep.core.tree.nodes import (
    ATOMS,
    Call,
    Global,
    Node,
    expect_dict,
    is_array,
    is_sequence,
    is_tensor,
    nodes,
    parts,
)
from tensorkeep.core.tree.paths import Visit, walk_with
from tensorkeep.errors import TensorkeepError
from tensorkeep.frameworks.gate import ordinary_names
from tensorkeep.frameworks.materialize import Materializer
from tensorkeep.frameworks.stand_ins import TorchName, TorchSize
from tensorkeep.pickling.numpy_arrays import as_array, modern_name
from tensorkeep.tools.describe import object_text

# A "branch" holds other items. A "link" is a branch whose items are listed under another path.
ContentKind = Literal["tensor", "value", "branch", "link"]
# Past both of these, a shared branch becomes a link, or a tiny file could have a vast listing.
_MOST_LISTINGS, _FEW_ITEMS = 1000, 10_000
_VALUE_PACKAGES = {"builtins", "datetime", "decimal", "fractions", "numpy", "pathlib", "torch"}
_VALUE_TYPES = (
    *(np.ndarray, np.generic, np.dtype, TorchName, TorchSize, complex, bytearray, range),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, pathlib.PurePath),
)
_SETS = (set, frozenset)
_MOST_PARTS = 64  # of a member that decide its place


class ItemContent(NamedTuple):
    kind: ContentKind
    type: str
    value: Any  # a tensor node, a Python value, or for a link the path that it leads to


@dataclass(slots=True, eq=False)
class ComparedItem:
    path: str
    content: ItemContent
    parent: ComparedItem | None
    key_type: type | None  # if it is an entry of a mapping, since a path spells 1 and "1" alike
    layers: Sequence[str] = ()  # the names of a module's children, in order


@collector_paused()
def list_contents(root: Node) -> dict[tuple[str, int], ComparedItem]:
    """Items by path, parents first. The number tells apart those that spell their paths alike."""
    root = _with_ordered_sets(root)
    classifier = _Classifier(root)
    items: list[ComparedItem] = []
    homes: dict[int, str] = {}
    listings: Counter[int] = Counter()

    def item_of(visit: Visit, parent: ComparedItem | None) -> ComparedItem:
        content = classifier.content_of(visit.value)
        if content.kind == "branch":
            listings[id(visit.value)] += 1
            endless = listings[id(visit.value)] > _MOST_LISTINGS and len(items) > _FEW_ITEMS
            if visit.entered and not endless:
                homes.setdefault(id(visit.value), visit.path)
            else:
                content = ItemContent("link", content.type, id(visit.value))
        if parent and visit.child.name is None:  # the tensor of a subclass keeps the path
            parent.path = f"{parent.path}.__class__".removeprefix(".")
        is_entry = visit.child.role == "entry" and isinstance(visit.child.holder, dict)
        return ComparedItem(
            visit.path, content, parent, type(visit.child.key) if is_entry else None
        )

    for visit, item in walk_with(root, item_of):
        items.append(item)
        visit.pruned = _is_leaf(item)
        if item.content.kind == "branch":
            item.layers = list(expect_dict(module_fields(visit.value).get("_modules", {})))
    taken: Counter[str] = Counter()
    by_path = {}
    for item in items:
        if item.content.kind == "link":
            item.content = item.content._replace(value=homes.get(item.content.value, ""))
        by_path[item.path, taken[item.path]] = item
        taken[item.path] += 1
    return by_path


def same_value(a: Any, b: Any) -> bool:
    """Of one type and equal, where NaN equals NaN."""
    if type(a) is not type(b):
        return False
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    if isinstance(a, np.ndarray | np.generic):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        return bool(a.tobytes() == b.tobytes() or np.all(a == b))
    if isinstance(a, float | complex | decimal.Decimal):
        return repr(a) == repr(b) or (type(a) is not decimal.Decimal and a == b)
    return bool(a == b)


def content_text(content: ItemContent) -> str:
    """A few words for a report."""
    kind, name, value = content
    if kind == "tensor":
        shape = "" if value.layout == "nested" else list(value.shape)
        notes = [note for note in (name, value.layout) if note not in ("tensor", "strided")]
        return " ".join([f"{value.dtype}{shape}", *notes, *(["meta"] if value.is_meta else [])])
    if kind == "value":
        return object_text(value)
    return f"the {name[:200]} at {value[:200]!r}" if kind == "link" else name[:200]


def _is_leaf(item: ComparedItem) -> bool:
    """Whether its contents need no items of their own. A tensor's attributes do."""
    return item.content.kind in ("value", "link") or item.content.type == "numpy array"


class _Classifier:
    def __init__(self, root: Node) -> None:
        self._root = root
        self._known: dict[int, ItemContent] = {}

    def content_of(self, node: Node) -> ItemContent:
        if type(node) in ATOMS:
            return ItemContent("value", type(node).__name__, node)
        if id(node) not in self._known:
            self._known[id(node)] = self._classify(node)
        return self._known[id(node)]

    def _classify(self, node: Node) -> ItemContent:
        kind = type(node)
        array = node if is_array(node) else as_array(node)  # a captured one is still a call
        if array:
            return ItemContent("tensor", "numpy array", array)
        if is_tensor(node):
            return ItemContent("tensor", "tensor", node)
        if isinstance(node, Storage):
            return ItemContent("tensor", "storage", flat_view(node))
        if type(node) is Global:
            return ItemContent("value", "name", modern_name(node))
        if type(node) is Call:
            return self._ordinary(node) or ItemContent("branch", _class_name(node), None)
        if isinstance(node, dict):
            return ItemContent("branch", "dict", None)
        if is_sequence(node) and node and ATOMS.issuperset(map(type, node)):
            return ItemContent("value", kind.__name__, node)
        if kind in (set, frozenset):
            return ItemContent("value", kind.__name__, node)
        return ItemContent("branch", kind.__name__, None)

    def _ordinary(self, call: Call) -> ItemContent | None:
        """An array of text, a date, a path or the like, whichever way its pickle spelled it."""
        name = call.callee
        if type(name) is not Global or name.module.partition(".")[0] not in _VALUE_PACKAGES:
            return None
        if name not in ordinary_names(name).constructors:
            return None
        made = self._maker.copy(call)
        if not isinstance(made, _VALUE_TYPES):
            return None
        if type(made) is np.ndarray and made.dtype.hasobject:
            return None
        return ItemContent("value", type(made).__name__, made)

    @cached_property
    def _maker(self) -> Materializer:
        """Builds ordinary values. Its budget limits how often one buffer can be copied."""
        inside = (part for node in nodes(self._root) for part in parts(node))
        sizes = {id(part): len(part) for part in inside if isinstance(part, bytes | str)}
        return Materializer(budget=Budget(sum(sizes.values())))


def _class_name(call: Call) -> str:
    return str(modern_name(Global.parse(call.name)))


def _with_ordered_sets(root: Node) -> Node:
    """The tree, in which each set that `==` cannot compare has become a call with sorted items.

    Objects and tensors hash by address, so two readings of one set give them in different orders.
    """
    if not any(_needs_order(node) for node in nodes(root)):
        return root
    return _Orderer(_ranks(root)).copy(root)


class _Orderer(Copier):
    def __init__(self, ranks: dict[int, int]) -> None:
        super().__init__()
        self._ranks = ranks

    def container(self, node: Node) -> Steps:
        if not _needs_order(node):
            return (yield from super().container(node))
        copy = self.copies[id(node)] = Call(Global("", type(node).__name__))
        members = sorted(
            node, key=lambda member: (self._ranks.get(id(member), -1), _sort_key(member))
        )
        copy.items = yield from self.each(members)
        return copy


def _needs_order(node: Node) -> TypeGuard[Collection[Node]]:
    return isinstance(node, _SETS) and not all(map(_equals_its_copy, node))


def _equals_its_copy(member: Node) -> bool:
    if type(member) in ATOMS:
        return bool(member == member)
    return all(type(node) in (tuple, frozenset, Global) for node in nodes(member))


def _ranks(root: Node) -> dict[int, int]:
    """Numbers what can be reached without entering a set, such as the parameters of a model."""
    ranks, queue = {id(root): 0}, deque([root])
    while queue:
        node = queue.popleft()
        for child in () if type(node) in _SETS else children(node):
            if type(child.value) not in ATOMS and id(child.value) not in ranks:
                ranks[id(child.value)] = len(ranks)
                queue.append(child.value)
    return ranks


def _sort_key(member: Node) -> list[str]:
    found = [member]
    for node in found:
        if type(node) not in _SETS:
            found += islice(parts(node), _MOST_PARTS - len(found))
    return [_sort_text(node) for node in found]


def _sort_text(node: Node) -> str:
    if type(node) is int:
        return hex(node % (1 << 256))
    if type(node) is str or type(node) is bytes:
        return repr(node[:256])
    if type(node) in ATOMS or type(node) is Global:
        return repr(node)
    return f"{node!r}{_first_bytes(node)!r}" if type(node) is Tensor else type(node).__name__


def _first_bytes(tensor: Tensor) -> bytes:
    head = bytearray(min(tensor.nbytes, 64))
    try:
        if not tensor.fault():
            tensor.row_major().read_into(0, memoryview(head))
    except TensorkeepError:
        pass  # it is meta, or else the comparison itself will say what is wrong
    return bytes(head)
