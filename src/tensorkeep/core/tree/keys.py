"""`--key`: the part of a tree at a path, whether its names are nested or flat."""

from __future__ import annotations

import difflib

from tensorkeep.core.tree.nodes import Node
from tensorkeep.core.tree.paths import walk
from tensorkeep.errors import listing


def parts_at(root: Node, key: str) -> dict[str, Node]:
    """What is at the path `key`, under "", and the dotted names that go on from it, less `key`."""
    start = f"{key}."
    found: dict[str, Node] = {}
    for visit in walk(root):
        above = f"{visit.parent.path}." if visit.parent else ""
        if f"{visit.path}.".startswith(start) and not above.startswith(start):
            found.setdefault(visit.path[len(start) :], visit.value)
    return found


def suggestion(key: str, *roots: Node) -> str:
    """For a key that is not there."""
    paths = (visit.path for root in roots for visit in walk(root) if visit.depth <= 2)
    known = [path for path in dict.fromkeys(paths) if 0 < len(path) < 200][:5000]
    near = difflib.get_close_matches(key, known, 3) or sorted(known, key=lambda p: p.count("."))
    return f"Paths here include {listing(near)}" if near else "There are no paths here"
