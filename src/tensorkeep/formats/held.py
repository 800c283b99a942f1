"""Checkpoints that a pickle holds as bytes, as skorch holds its module.

Whatever loads or rewrites the file keeps those bytes. Whatever lists its tensors looks inside.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tensorkeep.core.limits import Budget
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Call, Node, expect_dict, nodes
from tensorkeep.core.tree.paths import walk
from tensorkeep.errors import CorruptError, FormatError, UnsafeError, listing
from tensorkeep.files.sources import MemorySource
from tensorkeep.formats import catalog, detect
from tensorkeep.formats.document import Document, ReadOptions

_SHORTEST = 64
_HELD = (catalog.SAFETENSORS, catalog.LEGACY, catalog.NPY, catalog.ZIP, catalog.PICKLE)
_DEEPEST = 3  # checkpoints within one another


@dataclass
class Held:
    tree: Node  # with each held checkpoint's tree in place of its bytes
    paths: list[str] = field(default_factory=list)
    tensor_bytes: int = 0
    damaged: dict[str, CorruptError] = field(default_factory=dict)  # by path; these stay bytes

    @property
    def notes(self) -> list[str]:
        notes = [f"The checkpoint held as bytes at {path!r} is damaged" for path in self.damaged]
        if self.paths:
            notes.append(f"What is below {listing(self.paths, 3)} is a checkpoint held as bytes")
        return notes


def open_held(document: Document, depth: int = 1) -> Held:
    held = Held(document.tree)
    holders = _holders(document.tree)
    unread = {id(value) for holder in holders for value in _values(holder) if _may_be_one(value)}
    trees: dict[int, Node] = {}  # by the id of their bytes
    for visit in walk(document.tree) if unread else ():
        # load_state_dict hands a module its extra state as it is, so its form must not change.
        data = visit.value
        if type(data) is not bytes or id(data) not in unread or "_extra_state" in visit.path:
            continue
        unread.remove(id(data))
        try:
            inner = _read(data, f"{document.name}: {visit.path}", document, depth)
        except CorruptError as error:
            held.damaged[visit.path] = error
            continue
        if inner and _has_tensors(inner):
            trees[id(data)] = inner.tree
            held.paths.append(visit.path)
            held.tensor_bytes += sum(storage.nbytes for storage in inner.table.by_storage())
    if held.paths:
        held.tree = substitute(document.tree, {id(n): _with_trees(n, trees) for n in holders})
    return held


def _holders(tree: Node) -> list[Node]:
    """The containers that hold bytes. An object's arguments and state do not count."""
    found = list(nodes(tree))
    makings = (part for node in found if type(node) is Call for part in (node.args, node.state))
    skipped = {id(part) for part in makings if type(part) is tuple}
    with_bytes = (node for node in found if bytes in map(type, _values(node)))
    return [node for node in with_bytes if id(node) not in skipped]


def _values(node: Node) -> Iterable[Node]:
    if type(node) is dict or type(node) is OrderedDict:
        return node.values()
    return node if type(node) is list or type(node) is tuple else ()


def _may_be_one(value: Node) -> bool:
    if type(value) is not bytes or len(value) < _SHORTEST:
        return False
    format = catalog.format_of(value[: catalog.HEAD], MemorySource(value), _HELD)
    if format is catalog.PICKLE:  # any bytes may begin as a pickle does
        return b"torch" in value or b"numpy" in value
    return format is not None


def _has_tensors(inner: Document) -> bool:
    """A pickle of integer arrays alone is more likely a random state, which must stay bytes."""
    if inner.format is catalog.PICKLE:
        return any(not view.array or view.dtype.kind == "float" for view in inner.table.views)
    return bool(inner.table.by_storage())


def _read(data: bytes, name: str, outer: Document, depth: int) -> Document | None:
    """None if the bytes are something else. All that one file holds draws on its budget."""
    source = MemorySource(data, name)
    source.stored_size = min(len(data), outer.stored_bytes)
    budget = outer.reading.budget
    budget.spend_bytes(len(data))
    try:
        inner = detect.read_content(source, ReadOptions(outer.reading.encoding))
    except (FormatError, UnsafeError):
        return None
    if not isinstance(inner, Document):
        inner.close()
        return None
    if depth < _DEEPEST and (within := open_held(inner, depth + 1)).paths:
        inner = replace(inner, tree=within.tree)
    budget.spend(Budget(source.stored_size).left - inner.reading.budget.left)
    return inner


def _with_trees(holder: Node, trees: dict[int, Node]) -> Node:
    if type(holder) is tuple:
        return tuple(trees.get(id(value), value) for value in holder)
    if type(holder) is list:
        return [trees.get(id(value), value) for value in holder]
    edited = copy.copy(expect_dict(holder))
    for key, value in edited.items():
        if type(value) is bytes:
            edited[key] = trees.get(id(value), value)
    return edited
