"""`drop` and `only`: shell patterns over paths, and the tree that is left."""

from __future__ import annotations

import fnmatch
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tensorkeep.core.tensors.storage import MemoryStorage, Storage
from tensorkeep.core.tensors.views import emptied
from tensorkeep.core.tree.nodes import Call, Node, is_tensor
from tensorkeep.core.tree.paths import GONE, Visit, edit, walk_with
from tensorkeep.errors import UsageError, listing

Patterns = str | Iterable[str]
_WILD = re.compile(r"\[.*\]|[*?\[]", re.DOTALL)  # all that may not be literal text


class Branches:
    """Names, each of which stands for a path and for all that lie below it."""

    def __init__(self, names: Iterable[str], separator: str = ".") -> None:
        self._names, self._ends = set(names), ("", separator)
        self._lengths = sorted(set(map(len, self._names)))

    def holding(self, path: str) -> list[str]:
        """Those that are `path` or lie above it, the shortest first."""
        lengths = self._lengths[: bisect_right(self._lengths, len(path))]
        above = (path[:length] for length in lengths if path[length : length + 1] in self._ends)
        return [name for name in above if name in self._names]


class Matcher:
    """Matches paths, and remembers which patterns never did.

    A pattern covers all below the branch that it names, in flat keys too. Each is filed under a
    piece of its text that a path must contain, so that a path is tried against only a few.
    """

    def __init__(self, patterns: Patterns, separator: str = ".") -> None:
        self.unused = dict.fromkeys([patterns] if isinstance(patterns, str) else patterns)
        self._numbers = {pattern: number for number, pattern in enumerate(self.unused)}
        self._separator = separator
        self._branches = Branches(self._numbers, separator)
        self._tests: dict[str, Callable[[str], object]] = {}
        globs = {each: _WILD.split(each) for each in self._numbers if _WILD.search(each)}
        uses = Counter(piece for pieces in globs.values() for piece in pieces)
        self._globs: dict[str, list[str]] = {}
        for glob, pieces in globs.items():
            rarest = min(pieces, key=lambda piece: (not piece, uses[piece], -len(piece)))
            self._globs.setdefault(rarest, []).append(glob)
        self._lengths = set(map(len, self._globs))

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def __call__(self, path: str) -> bool:
        return bool(self._numbers and self.matching(path))

    def matching(self, path: str) -> list[str]:
        """The patterns that cover `path`, in the order in which they were given."""
        found = set(self._branches.holding(path))
        for piece in self._pieces_in(path):
            found.update(glob for glob in self._globs[piece] if self._test(glob)(path))
        for pattern in found:
            self.unused.pop(pattern, None)
        return sorted(found, key=self._numbers.__getitem__)

    def _pieces_in(self, path: str) -> Iterable[str]:
        if len(self._globs) <= len(path) * len(self._lengths):
            return [piece for piece in self._globs if piece in path]
        cuts = {path[at : at + length] for length in self._lengths for at in range(len(path) + 1)}
        return cuts & self._globs.keys()

    def _test(self, glob: str) -> Callable[[str], object]:
        if glob not in self._tests:
            forms = (glob, f"{glob}{self._separator}*")
            self._tests[glob] = re.compile("|".join(map(fnmatch.translate, forms))).match
        return self._tests[glob]

    def require_all_used(self, option: str, paths: Iterable[str]) -> None:
        for pattern in self.unused:
            cause = f"the {option} pattern {pattern!r} matches nothing"
            raise UsageError(cause, suggestion(pattern, paths))


def suggestion(wanted: str, paths: Iterable[str]) -> str:
    """Advice for a key or pattern that is not among `paths`."""
    import difflib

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
    # An object in a cycle is entered under one path only. If that path goes, so must the object.
    listed = {id(mark.visit.value) for mark in marks if mark.visit.entered and not mark.gone}
    for mark in marks:
        if mark.named and not (mark.gone or id(mark.visit.value) in listed):
            changes[mark.visit.child.slot] = (mark, None)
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
        if role == "entry" and (outermost or is_tensor(self.visit.child.entry_key)):
            return GONE
        if is_tensor(value):
            return emptied(value)
        if isinstance(value, Storage) and self.named and not outermost:
            return MemoryStorage(memoryview(b""), value.location, value.dtype)
        if self.named and outermost and not self.holds_tensors:
            return value if role == "module" and type(value) is Call else None
        return value


def _mark(
    root: Node, dropping: Matcher, keeping: Matcher, also_drop: Callable[[Visit], bool] | None
) -> list[_Mark]:
    marks: list[_Mark] = []
    for visit, mark in walk_with(root, _Mark):
        parent = mark.parent
        if parent or is_tensor(root):
            mark.named = dropping(visit.path) or bool(parent and parent.named)
            mark.kept = keeping(visit.path) or bool(parent and parent.kept)
        mark.dropped = mark.named or bool(parent and parent.dropped)
        mark.dropped |= bool(also_drop and parent and also_drop(visit))
        mark.wanted = mark.kept or not keeping
        marks.append(mark)
    for mark in reversed(marks):
        if mark.parent:
            mark.parent.wanted |= mark.wanted
            mark.parent.holds_tensors |= mark.holds_tensors
    return marks
