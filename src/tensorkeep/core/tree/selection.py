"""`drop` and `only`: shell patterns over paths, and the tree that is left."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tensorkeep.core.tensors.views import emptied
from tensorkeep.core.tree.nodes import Call, Node, is_tensor
from tensorkeep.core.tree.paths import GONE, Visit, edit, walk
from tensorkeep.errors import UsageError, listing

Patterns = str | Iterable[str]


class Matcher:
    """Matches paths, and remembers which patterns never did."""

    def __init__(self, patterns: Patterns) -> None:
        listed = [patterns] if isinstance(patterns, str) else list(patterns)
        self._tests = {pattern: _compile(pattern) for pattern in listed}
        self.unused = dict.fromkeys(listed)

    def __bool__(self) -> bool:
        return bool(self._tests)

    def __call__(self, path: str) -> bool:
        matching = [pattern for pattern, test in self._tests.items() if test(path)]
        for pattern in matching:
            self.unused.pop(pattern, None)
        return bool(matching)

    def require_all_used(self, option: str, paths: Iterable[str]) -> None:
        for pattern in self.unused:
            cause = f"the {option} pattern {pattern!r} matches nothing"
            raise UsageError(cause, suggestion(pattern, paths))


def suggestion(wanted: str, paths: Iterable[str]) -> str:
    """Advice for a key or pattern that is not among `paths`."""
    known = [path for path in paths if 0 < len(path) < 200][:5000]
    near = difflib.get_close_matches(wanted, known, 3) or known
    return f"Paths here include {listing(near)}" if near else "There are no paths here"


class Selection(NamedTuple):
    tree: Node
    removed: list[Visit]  # each place that lost its value, outermost only


def select(
    root: Node,
    *,
    drop: Patterns = (),
    only: Patterns = (),
    also_drop: Callable[[Visit], bool] | None = None,
) -> Selection:
    """Take away what `drop` matches and what `only` does not. `root` is left as it is.

    An entry of a mapping disappears. An attribute or item keeps its place, so that its object
    still works: each tensor in it becomes an empty one. If it holds none, `drop` makes it None
    and `only` leaves it alone.
    """
    dropping, keeping = Matcher(drop), Matcher(only)
    if not (dropping or keeping or also_drop):
        return Selection(root, [])
    marks = _mark(root, dropping, keeping, also_drop)
    dropping.require_all_used("drop", (mark.visit.path for mark in marks))
    keeping.require_all_used("only", (mark.visit.path for mark in marks))

    changes: dict[object, tuple[_Mark, Node]] = {}
    staying: dict[object, _Mark] = {}
    for mark in marks:
        if mark.parent and mark.parent.gone:
            mark.gone = True
        elif (value := mark.replacement()) is not mark.visit.value:
            mark.gone = True
            changes[mark.visit.child.slot] = (mark, value)
        elif not mark.dropped and mark.wanted:
            staying[mark.visit.child.slot] = mark
    for slot in changes.keys() & staying.keys():
        mark, _ = changes.pop(slot)
        if mark.named:
            raise UsageError(
                f"{mark.visit.path!r} and {staying[slot].visit.path!r} are one place in a shared "
                "object, so one cannot go without the other",
                "Drop both, or the whole object",
            )
    edits = [(mark.visit, value) for mark, value in changes.values()]
    return Selection(edit(root, edits), [visit for visit, _ in edits])


class _Mark:
    """What the patterns say of one visit."""

    def __init__(self, visit: Visit, parent: _Mark | None) -> None:
        self.visit = visit
        self.parent = parent
        self.named = False  # a drop pattern covers it
        self.dropped = False  # by a pattern or by `also_drop`
        self.kept = False  # an `only` pattern covers it, or there is none
        self.wanted = False  # it is kept, or leads to something that is
        self.holds_tensors = is_tensor(visit.value) or not visit.entered
        self.gone = False

    def replacement(self) -> Node:
        value, role, parent = self.visit.value, self.visit.child.role, self.parent
        if role == "key" or (self.wanted and not self.dropped):
            return value
        # Inside an attribute or item that lost its tensors, the structure stays.
        outermost = parent is not None and parent.wanted and not parent.dropped
        if role == "entry" and outermost:
            return GONE
        if is_tensor(value):
            return emptied(value)
        if self.named and outermost and not self.holds_tensors:
            return value if role == "module" and type(value) is Call else None
        return value


def _mark(
    root: Node, dropping: Matcher, keeping: Matcher, also_drop: Callable[[Visit], bool] | None
) -> list[_Mark]:
    marks: list[_Mark] = []
    ancestors: list[_Mark] = []
    for visit in walk(root):
        del ancestors[visit.depth :]
        parent = ancestors[-1] if ancestors else None
        mark = _Mark(visit, parent)
        if parent or is_tensor(root):
            mark.named = dropping(visit.path) or bool(parent and parent.named)
            mark.kept = keeping(visit.path) or bool(parent and parent.kept)
        mark.dropped = mark.named or bool(parent and parent.dropped)
        mark.dropped |= bool(also_drop and parent and also_drop(visit))
        mark.wanted = mark.kept or not keeping
        marks.append(mark)
        ancestors.append(mark)
    for mark in reversed(marks):
        if mark.parent:
            mark.parent.wanted |= mark.wanted
            mark.parent.holds_tensors |= mark.holds_tensors
    return marks


def _compile(pattern: str) -> Callable[[str], bool]:
    """A pattern covers all below the branch that it names, in flat keys too."""
    regex = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")
    return lambda path: path == pattern or regex.match(path) is not None
