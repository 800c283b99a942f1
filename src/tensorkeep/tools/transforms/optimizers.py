"""`--drop-optimizer`: removes what is known to be optimizer state, and lists what is in doubt."""

from __future__ import annotations

import glob
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import prod
from typing import NamedTuple, TypeGuard

import numpy as np

from tensorkeep.analysis.classify import Used, classify, optimizer_fields, suggests_optimizer
from tensorkeep.core.report import Line, section, size_text
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.children import is_module
from tensorkeep.core.tree.keys import OWN_KEY
from tensorkeep.core.tree.nodes import Call, Node, is_tensor
from tensorkeep.core.tree.paths import Visit, walk_with
from tensorkeep.core.tree.selection import Matcher, Selection, select
from tensorkeep.pickling.numpy_arrays import ARRAY_MAKERS, calls
from tensorkeep.runs.header import with_dropped
from tensorkeep.runs.layouts import LIGHTNING_KEY
from tensorkeep.values.stream import (
    PIECE,
    Array,
    Values,
    Workload,
    bytes_behind,
    rounded,
    same_bits,
)

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_MOST_OPTIONS = 4
_MOST_FLOATS = 4  # in a list that is a setting, such as `betas`, and not data
_HEAD = 4  # elements by which a weight is looked up
_MOST_TRIED = 8  # of the weights that begin alike
_MOST_PADDING = 1024  # zeros that may end a flat buffer


@dataclass(frozen=True)
class Kept:
    path: str
    """A `*` stands for each parameter."""
    tensors: int
    bytes: int
    drop: list[str]
    """The patterns that would remove it, and nothing else."""


class OptimizerState:
    """Sorts the tensors in and around a tree's optimizers. Reads only what may be a copy."""

    def __init__(self, root: Node) -> None:
        self._root = root
        used = classify(root)
        weights = _StoredWeights(each.visit.value for each in used if each.use == "weight")
        self._doubts: dict[str, _UncertainTensors] = {}
        copies: set[int] = set()
        for pattern, group in _groups(used).items():
            if weights.hold([each.visit.value for each in group.members]):
                copies.update(map(id, group.members))
            else:
                self._doubts[pattern] = group
        self.used = [e._replace(use="optimizer") if id(e) in copies else e for e in used]

    def kept(self) -> list[Kept]:
        """What may be the only copy of some weights, largest first."""
        found, matcher = [], Matcher(self._doubts)
        covered = Counter(p for each in self.used for p in matcher.matching(each.visit.path))
        for pattern, (places, members) in self._doubts.items():
            paths = list(dict.fromkeys(places))
            is_short = len(paths) > 1 and covered[pattern] == len(members)
            drop = [pattern] if is_short else [glob.escape(path) for path in paths]
            distinct = {each.visit.stored for each in members}
            size = sum(bytes_behind(each) if is_tensor(each) else each.nbytes for each in distinct)
            found.append(Kept(pattern if len(paths) > 1 else paths[0], len(distinct), size, drop))
        return sorted(found, key=lambda each: -each.bytes)

    def going(self, *, loadable: bool) -> list[Visit]:
        """An optimizer that is to be `loadable` keeps a learning rate that is a tensor."""
        state = (each.visit for each in self.used if each.use == "optimizer")
        return [visit for visit in state if not (loadable and "param_groups" in visit.path)]

    def removed(self, *, loadable: bool = False) -> Selection:
        """The tree without that state, by the rules of `select`.

        An optimizer that stays `loadable` keeps an empty `state` and its `param_groups`. So it does
        in a file without weights, and in one whose trainer insists on loading it.
        """
        root = self._root
        loadable = loadable or all(each.use != "weight" for each in self.used)
        loadable |= isinstance(root, dict) and (OWN_KEY in root or LIGHTNING_KEY in root)
        state = set(map(_identity, self.going(loadable=loadable)))
        branches = [branch for _, branch in walk_with(root, _Subtree)]
        for branch in reversed(branches):
            branch.settle(state, loadable)
        going = {_identity(branch.visit) for branch in branches if branch.goes}
        tree, removed = select(root, also_drop=lambda visit: _identity(visit) in going)
        emptied = {_identity(branch.visit) for branch in branches if branch.is_emptied}
        told = (v.parent if v.parent and _identity(v.parent) in emptied else v for v in removed)
        outermost = list({id(visit): visit for visit in told}.values())
        return Selection(with_dropped(tree, [visit.path for visit in outermost]), outermost)


def kept_lines(kept: list[Kept]) -> Iterator[str | Line]:
    rows = [(each.path, size_text(each.bytes), _options(each)) for each in kept]
    return section("Kept, as it may be weights that the file has nowhere else", rows, "<><")


def drop_words(patterns: Sequence[str]) -> list[str]:
    """The arguments that drop these. A pattern that begins with a dash must not pass for a flag."""
    spelled = ([f"--drop={p}"] if p.startswith("-") else ["--drop", p] for p in patterns)
    return [word for words in spelled for word in words]


def _options(kept: Kept) -> str:
    shown, rest = kept.drop[:_MOST_OPTIONS], kept.drop[_MOST_OPTIONS:]
    more = f" and {len(rest):,} more" if rest else ""
    return f"{shlex.join(drop_words(shown))}{more} would remove it"


class _UncertainTensors(NamedTuple):
    """Uncertain tensors of one kind. They go or stay together, as half a model is of no use."""

    places: list[str]
    members: list[Used]


def _groups(used: Sequence[Used]) -> dict[str, _UncertainTensors]:
    """By a pattern for the outermost branches that hold only uncertain tensors."""
    if not (uncertain := [each for each in used if each.use == "uncertain"]):
        return {}
    mixed: set[int] = set()
    for each in used:
        step = each.visit.parent if each.use != "uncertain" else None
        while step and id(step) not in mixed:
            mixed.add(id(step))
            step = step.parent
    groups: dict[str, _UncertainTensors] = {}
    for each in uncertain:
        place = each.visit
        while place.depth > each.place.depth + 1 and place.parent and id(place.parent) not in mixed:
            place = place.parent
        group = groups.setdefault(_pattern(place.path), _UncertainTensors([], []))
        group.places.append(place.path)
        group.members.append(each)
    return groups


def _pattern(path: str) -> str:
    """With a `*` for the parameter: "optimizer.state.*.master"."""
    before, state, rest = f".{glob.escape(path)}".partition(".state.")
    if "." in rest:
        return f"{before}{state}*.{rest.rpartition('.')[2]}"[1:]
    return _NUMBER.sub("*", glob.escape(path))


class _Subtree:
    """What lies below one visit."""

    def __init__(self, visit: Visit, parent: _Subtree | None) -> None:
        self.visit = visit
        self.parent = parent
        self.is_part = parent is not None and bool(optimizer_fields(parent.visit.value))
        self.is_part &= visit.child.name in ("state", "param_groups")
        self.is_inside: bool = self.is_part or (parent is not None and parent.is_inside)
        self.has_state = False
        self.must_stay = False
        self.has_data = False  # other than tensors and settings
        self.children: list[_Subtree] = []
        self.goes = False
        self.is_emptied = False  # a `state` that stays, while all in it goes
        if parent:
            parent.children.append(self)

    def settle(self, state: set[object], loadable: bool) -> None:
        """Decide whether it goes. Call this for its children first."""
        value = self.visit.value
        if is_tensor(value) or isinstance(value, Storage):
            self.goes = self.has_state = _identity(self.visit) in state
            self.must_stay = not self.goes
            return
        self._pair_groups_with_state(loadable)
        rest = [child for child in self.children if not child.goes]
        self.has_state = any(child.has_state for child in self.children)
        self.must_stay = calls(value, ARRAY_MAKERS) or is_module(value) or not self.visit.entered
        self.must_stay |= any(child.must_stay or child.is_emptied for child in rest)
        self.has_data = _is_data(value) or any(child.has_data for child in rest)
        is_named = suggests_optimizer(self.visit.child.name or "")
        is_optimizer = is_named or (type(value) is Call and bool(optimizer_fields(value)))
        only_settings = not any(child.has_data for child in rest)
        may_go = self.is_inside or not rest or (is_optimizer and only_settings)
        self.goes = self.has_state and may_go and not self.must_stay

    def _pair_groups_with_state(self, loadable: bool) -> None:
        """Drop `param_groups` with `state`, except at the root, which would be left empty."""
        parts = {child.visit.child.name: child for child in self.children if child.is_part}
        if len(parts) == 2:
            state, groups = parts["state"], parts["param_groups"]
            if state.goes and (loadable or not self.parent) and isinstance(state.visit.value, dict):
                state.goes, state.is_emptied = False, True
            groups.goes = state.goes and not groups.must_stay and self.parent is not None


def _identity(visit: Visit) -> object:
    """A key for the visit that holds across walks. A path alone may be ambiguous."""
    return visit.path, visit.child.slot


def _is_data(node: Node) -> bool:
    if type(node) is list or type(node) is tuple:
        return sum(type(item) is float for item in node) > _MOST_FLOATS
    return type(node) in (Call, bytes)


class _StoredWeights:
    """Proves, value by value, that master weights are a more precise copy of these weights."""

    def __init__(self, weights: Iterable[Node]) -> None:
        self._weights = dict.fromkeys(filter(_is_comparable, weights))
        self._workload = Workload({weight.storage for weight in self._weights})

    def hold(self, masters: Sequence[Node]) -> bool:
        """Whether each of `masters`, once rounded, is one weight or several laid end to end.

        Tensors that all hold one value prove nothing: any two fresh biases are equal.
        """
        others = [master for master in masters if not self._has(master)]
        comparable = list(filter(_is_comparable, others))
        if not self._weights or len(comparable) < len(others):
            return False
        is_telling = len(others) < len(masters) or any(map(_varies, comparable))
        return is_telling and all(map(self._cover, comparable))

    def _has(self, master: Node) -> bool:
        return type(master) is Tensor and master in self._weights

    def _cover(self, master: Tensor) -> bool:
        values, start = Values(master), 0
        while start < values.size:
            tried = islice(self._candidates(values, start), _MOST_TRIED)
            weight = next((each for each in tried if self._equals(each, values, start)), None)
            if weight is None:
                is_short = start > 0 and values.size - start <= _MOST_PADDING
                return is_short and not values.read(start, values.size).any()
            start += prod(weight.shape)
        return True

    def _candidates(self, values: Values, start: int) -> Iterator[Tensor]:
        """The weights that begin as `values` do from `start` on, and fit there. Longest first."""
        head, room = values.read(start, start + _HEAD), values.size - start
        for count in range(len(head), 0, -1):
            for dtype, by_head in self._index.items():
                alike = by_head.get(_as(head[:count], dtype).tobytes(), ())
                yield from (weight for weight in alike if prod(weight.shape) <= room)

    @cached_property
    def _index(self) -> dict[DType, dict[bytes, list[Tensor]]]:
        index: dict[DType, dict[bytes, list[Tensor]]] = defaultdict(dict)
        for weight in sorted(self._weights, key=lambda weight: -prod(weight.shape)):
            head = Values(weight).read(0, _HEAD).tobytes()
            index[weight.dtype].setdefault(head, []).append(weight)
        return index

    def _equals(self, weight: Tensor, master: Values, start: int) -> bool:
        self._workload.spend([weight])
        stored = Values(weight)
        for at in range(0, stored.size, PIECE):
            piece = stored.read(at, at + PIECE)
            expected = _as(master.read(start + at, start + at + len(piece)), weight.dtype)
            if not same_bits(piece, expected):
                return False
        return True


def _is_comparable(node: Node) -> TypeGuard[Tensor]:
    """Eight bits are too few to stand in for a master weight."""
    if type(node) is not Tensor or node.is_meta:
        return False
    is_wide_float = node.dtype.kind == "float" and node.dtype.itemsize > 1
    return is_wide_float and 0 < node.nbytes <= node.storage.nbytes


def _varies(tensor: Tensor) -> bool:
    piece = Values(tensor).read(0, PIECE)
    return bool(np.any(piece != piece[0]))


def _as(values: Array, dtype: DType) -> Array:
    return values if values.dtype == dtype.numpy else rounded(values, dtype)
