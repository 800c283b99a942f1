"""Compares two trees path by path, for `diff` and for checking a file that was just written.

The formats that they came from do not matter. Tensors are compared by how far apart their values
are, and by which of them share memory.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from zlib_ng.zlib_ng import crc32

from tensorkeep.analysis.statistics import finite_norm
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.core.tree.paths import walk
from tensorkeep.files.stored import StoredRange
from tensorkeep.files.threads import cores, run_all
from tensorkeep.tools.items import (
    ComparedItem,
    ItemContent,
    content_text,
    list_contents,
    same_value,
)
from tensorkeep.values import sparse
from tensorkeep.values.stream import (
    Array,
    Workload,
    bytes_behind,
    in_reading_order,
    pieces,
    same_bits,
    unrepeated,
)

DifferenceKind = Literal[
    "removed", "added", "type", "value", "dtype", "shape", "layout", "values", "sharing", "order"
]
ItemsByPath = Mapping[tuple[str, int], ComparedItem]
_MOST_THREADS = 4  # each holds a few buffers
_MOST_SHOWN = 6
Pair = tuple[AnyTensor, AnyTensor]
_WORTH_A_THREAD = 1 << 20  # bytes; for fewer, the time goes to Python, which runs on one core
_NEIGHBOURS = 8  # tried for each tensor, which keeps the work linear
_MOST_WORK = 10_000  # for numpy's exact test, which is NP-hard in general


@dataclass(frozen=True)
class Difference:
    kind: DifferenceKind
    """What is "removed" is only in the first. A "value" is plain; "values" are a tensor's."""
    path: str
    a: str
    """What the first has there, in a few words."""
    b: str


@dataclass
class TensorDistance:
    """The distance between two tensors. NaN equals NaN, and is infinitely far from all else."""

    path: str
    elements: int = 0
    different: int = 0
    """Elements that are not equal."""
    beyond_tolerance: int = 0
    """Elements for which `|a - b| > atol + rtol * |b|`."""
    max_abs: float = 0.0
    """The largest `|a - b|`."""
    max_rel: float = 0.0
    """The largest `|a - b| / |b|` where `b` is not zero."""
    norm_a: float | None = None
    """The norm of the finite elements of `a`. It is measured only if the tensors differ."""
    norm_b: float | None = None
    norm_difference: float = 0.0
    """The norm of `b - a`, where that is finite."""
    relative_change: float = 0.0
    """`norm_difference / norm_a`, or 1 from zero. Infinite if a NaN or an infinity came or went."""


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    tensors: list[TensorDistance] = field(default_factory=list)  # each pair that was compared


def compare_trees(a: Node, b: Node, *, just_copied: bool = False) -> Comparison:
    """Strides, devices, `requires_grad`, the order of keys and the kind of dict do not count.

    The order of a module's children does. If `b` was `just_copied` from `a`, checksums stand in for
    values where they can, and the rest is compared on several cores.
    """
    return compare_contents(list_contents(a), list_contents(b), just_copied=just_copied)


def compare_contents(
    a: ItemsByPath, b: ItemsByPath, *, rtol: float = 0, atol: float = 0, just_copied: bool = False
) -> Comparison:
    result = Comparison()
    tensors: tuple[dict[str, AnyTensor], dict[str, AnyTensor]] = ({}, {})
    values: dict[tuple[int, int], bool] = {}  # a shared value is compared once
    for key, left in a.items():
        if (right := b.get(key)) is None:
            continue
        result.differences += _differences(left, right, values)
        if left.content.kind == right.content.kind == "tensor":
            one, other = left.content.value, right.content.value
            if _same_shape(one, other):
                path = f"{left.path}#{key[1] + 1}" if left.path in tensors[0] else left.path
                tensors[0][path], tensors[1][path] = one, other
    result.differences += [
        Difference("removed", i.path, content_text(i.content), "") for i in _unmatched(a, b)
    ]
    result.differences += [
        Difference("added", i.path, "", content_text(i.content)) for i in _unmatched(b, a)
    ]

    views = [view for side in tensors for tensor in side.values() for view in tensor.views()]
    workload = Workload({view.storage for view in views if not view.is_meta})
    _compare_values(*tensors, _Comparer(rtol, atol, workload), result, just_copied)
    for side, (before, after) in enumerate((tensors, tensors[::-1])):
        for path, other_path in lost_ties(before, after):
            words = (f"shares memory with {other_path!r}", "does not")
            result.differences.append(Difference("sharing", path, words[side], words[1 - side]))
    return result


def _compare_values(
    a: dict[str, AnyTensor],
    b: dict[str, AnyTensor],
    comparer: _Comparer,
    result: Comparison,
    just_copied: bool,
) -> None:
    sizes = {path: bytes_behind(a[path]) + bytes_behind(b[path]) for path in a}
    meter = Meter(sum(sizes.values()), "comparing")
    measured: dict[Pair, TensorDistance | None] = {}
    ahead: set[str] = set()  # the paths that are measured before their turn

    def measure_ahead(pair: Pair, path: str, is_copy: bool) -> None:
        same = TensorDistance(path, prod(pair[0].shape))
        measured[pair] = same if is_copy else comparer.measure(path, *pair)
        ahead.add(path)
        meter.advance(sizes[path])

    if just_copied:
        paths = {(a[path], b[path]): path for path in a}
        copies, large = _exact_copies(paths), []
        for pair, path in paths.items():
            if pair in copies:
                measure_ahead(pair, path, True)
            elif sizes[path] >= _WORTH_A_THREAD and not any(map(_is_meta, pair)):
                large.append(partial(measure_ahead, pair, path, False))
        run_all(large, min(cores(), _MOST_THREADS))
    for path, one in a.items():
        pair = (one, b[path])
        meta = [_is_meta(tensor) for tensor in pair]
        kind: DifferenceKind | None = "values" if meta[0] != meta[1] else None
        if not any(meta):
            if pair not in measured:
                measured[pair] = comparer.measure(path, *pair)
            if gap := measured[pair]:
                result.tensors.append(replace(gap, path=path))
            kind = "shape" if not gap else "values" if gap.beyond_tolerance else None
        if kind:
            words = [content_text(ItemContent("tensor", "tensor", tensor)) for tensor in pair]
            result.differences.append(Difference(kind, path, *words))
        if path not in ahead:
            meter.advance(sizes[path])


def _is_meta(tensor: AnyTensor) -> bool:
    return any(view.is_meta for view in tensor.views())


def _differences(
    a: ComparedItem, b: ComparedItem, values: dict[tuple[int, int], bool]
) -> Iterator[Difference]:
    """All but those in the values of tensors."""
    left, right = a.content, b.content
    kinds: list[DifferenceKind] = []
    if left.kind == right.kind == "tensor":
        one, other = left.value, right.value
        facts: dict[DifferenceKind, bool] = {
            "type": left.type == right.type,
            "dtype": one.dtype is other.dtype,
            "layout": one.layout == other.layout,
            "shape": one.shape == other.shape,
        }
        kinds = [kind for kind, same in facts.items() if not same]
    elif left.type != right.type:
        kinds = ["type"]
    elif left.kind == right.kind == "value":
        pair = (id(left.value), id(right.value))
        if pair not in values:
            values[pair] = same_value(left.value, right.value)
        if not values[pair]:
            yield _unequal(a.path, left, right)
    elif left.kind != right.kind or left.value != right.value:
        kinds = ["sharing" if "link" in (left.kind, right.kind) else "value"]
    for kind in kinds:
        yield Difference(kind, a.path, content_text(left), content_text(right))
    if words := _other_order(a.layers, b.layers):
        yield Difference("order", a.path, *words)
    siblings = a.parent and b.parent and a.parent.path == b.parent.path
    if siblings and a.key_type and b.key_type and a.key_type is not b.key_type:
        yield Difference(
            "type", a.path, *(f"a key of type {key.__name__}" for key in (a.key_type, b.key_type))
        )


def _unequal(path: str, a: ItemContent, b: ItemContent) -> Difference:
    """Lists may be long, so this names the first item that differs."""
    left: Any = a.value
    right: Any = b.value
    if type(left) not in (list, tuple):
        return Difference("value", path, content_text(a), content_text(b))
    if len(left) != len(right):
        return Difference(
            "value", path, *(f"{len(c.value):,} items: {content_text(c)}" for c in (a, b))
        )
    at = list(map(same_value, left, right)).index(False)
    words = [content_text(ItemContent("value", "", values[at])) for values in (left, right)]
    return Difference("value", f"{path}.{at}" if path else str(at), *words)


def _unmatched(items: ItemsByPath, others: ItemsByPath) -> Iterator[ComparedItem]:
    """Each tensor that `others` lack, and the outermost of everything else.

    A container counts as present if anything in it is, since one format nests what another spells
    as a dotted name. An object does not: its class is lost.
    """
    matched = {item for key, item in items.items() if key in others}
    opened: set[ComparedItem | None] = set()  # what has to be listed part by part
    for item in reversed(list(items.values())):
        if item in matched or item in opened or item.content.kind == "tensor":
            opened.add(item.parent)
    listed = set(items.values())
    for item in items.values():
        if item in matched:
            continue
        if item in opened and item.content.type in ("dict", "list", "tuple"):
            continue
        if item.parent in opened or item.parent in matched or item.parent not in listed:
            yield item


def _same_shape(a: AnyTensor, b: AnyTensor) -> bool:
    return a.shape == b.shape and (a.layout == "nested") == (b.layout == "nested")


def _other_order(a: Sequence[object], b: Sequence[object]) -> tuple[str, str] | None:
    """The children that both have, from the first that is out of order. None if none is."""
    if a == b:
        return None
    shared = set(a) & set(b)
    left, right = ([name for name in side if name in shared] for side in (a, b))
    if left == right:
        return None
    start = next(at for at, name in enumerate(left) if name != right[at])
    return _names_from(left, start), _names_from(right, start)


def state_dict_order_notes(a: Node, b: Node) -> Iterator[str]:
    """A state dict lists the modules that it came from. It loads in any order, hence a note."""
    others = _listed_modules(b)
    for path, modules in _listed_modules(a).items():
        if words := _other_order(modules, others.get(path, ())):
            which = f"the state dicts at {path!r}" if path else "the state dicts"
            yield f"{which} come from modules in another order: {words[0]} -> {words[1]}"


def _listed_modules(root: Node) -> dict[str, list[object]]:
    found = ((visit.path, getattr(visit.value, "_metadata", None)) for visit in walk(root))
    return {path: list(listed) for path, listed in found if isinstance(listed, dict)}


def _names_from(names: list[object], start: int) -> str:
    shown = [str(name)[:80] for name in names[start : start + _MOST_SHOWN]]
    more = start + _MOST_SHOWN < len(names)
    return ", ".join(["..."] * bool(start) + shown + ["..."] * more)


class _Comparer:
    def __init__(self, rtol: float, atol: float, workload: Workload) -> None:
        self._rtol, self._atol = rtol, atol
        self._workload = workload
        self._skips_equal_pieces = True
        self._has_skipped = False

    def measure(self, path: str, a: AnyTensor, b: AnyTensor) -> TensorDistance | None:
        """None if they are nested tensors whose components differ in number or shape."""
        self._skips_equal_pieces, self._has_skipped = True, False
        gap = self._measure(path, a, b)
        if gap and gap.different and self._has_skipped:  # the norms need those pieces too
            self._skips_equal_pieces = False
            gap = self._measure(path, a, b)
        if gap and gap.different:
            # A bias that starts at zero must not outrank a weight that blew up.
            change = gap.norm_difference / (gap.norm_a or gap.norm_b or 1)
            gap.relative_change = change if math.isfinite(gap.max_abs) else math.inf
        elif gap:
            gap.norm_a = gap.norm_b = None
        return gap

    def _measure(self, path: str, a: AnyTensor, b: AnyTensor) -> TensorDistance | None:
        for tensor in (a, b):
            if isinstance(tensor, Composite):
                self._workload.spend(list(tensor.views()))
                _verify(tensor)
                sparse.check_indices(tensor)
        gap = TensorDistance(path, math.prod(a.shape))
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            self._add_strided(gap, a, b)
        elif isinstance(a, Composite) and isinstance(b, Composite) and a.layout == "nested":
            left, right = a.components(), b.components()
            if [part.shape for part in left] != [part.shape for part in right]:
                return None
            gap.elements = sum(math.prod(part.shape) for part in left)
            for pair in zip(left, right, strict=True):
                self._add_strided(gap, *pair)
        elif not self._add_entry_by_entry(gap, a, b):
            self._workload.spend([*a.views(), *b.views()])
            for values in sparse.aligned(a, b):
                self._add(gap, *values, 1)
        _verify(a)
        _verify(b)
        return gap

    def _add_entry_by_entry(self, gap: TensorDistance, a: AnyTensor, b: AnyTensor) -> bool:
        """The quick way for sparse tensors with the same indices, if it gives the right answer."""
        if not (isinstance(a, Composite) and isinstance(b, Composite) and a.layout == b.layout):
            return False
        repeats = a.layout == "sparse_coo" and not a.coalesced
        for name, part in a.parts.items():
            if part.shape != b.parts[name].shape:
                return False
            if name == "values" and not repeats:
                self._add_strided(gap, part, b.parts[name])
            elif self._add_strided(TensorDistance(name), part, b.parts[name]).different:
                return False
        return True

    def _add_strided(self, gap: TensorDistance, a: Tensor, b: Tensor) -> TensorDistance:
        pair, weight = unrepeated(a, b)
        self._workload.spend(pair)
        for tiles in in_reading_order(*pair):
            for left, right in zip(*map(pieces, tiles), strict=True):
                self._add(gap, left, right, weight)
        return gap

    def _add(self, gap: TensorDistance, a: Array, b: Array, weight: int) -> None:
        if self._skips_equal_pieces and same_bits(a, b):
            self._has_skipped = True
            return
        with np.errstate(all="ignore"):
            distance, size = _distance(a, b)
            size_a = np.abs(a.astype(np.complex128 if a.dtype.kind == "c" else np.float64))
            gap.norm_a = _norm_with(gap.norm_a, size_a, weight)
            gap.norm_b = _norm_with(gap.norm_b, size, weight)
            gap.norm_difference = _norm_with(gap.norm_difference, distance, weight)
            size[~np.isfinite(size)] = 1  # the distance there is zero or infinite
            beyond = (distance > self._atol + self._rtol * size) | np.isinf(distance)
            relative = np.divide(distance, size, out=np.zeros_like(size), where=size != 0)
        gap.different += weight * int(np.count_nonzero(distance))
        gap.beyond_tolerance += weight * int(np.count_nonzero(beyond))
        gap.max_abs = max(gap.max_abs, float(distance.max(initial=0)))
        gap.max_rel = max(gap.max_rel, float(relative.max(initial=0)))


def _norm_with(norm: float | None, magnitudes: Array, repeats: int) -> float:
    return math.hypot(norm or 0, finite_norm(magnitudes) * math.sqrt(repeats))


def _verify(tensor: AnyTensor) -> None:
    for view in tensor.views():
        view.storage.verify()


def _distance(a: Array, b: Array) -> tuple[Array, Array]:
    """`|a - b|` and `|b|`, as float64. The first is zero only where they are equal."""
    if "c" in (a.dtype.kind, b.dtype.kind):
        a, b = a.astype(np.complex128), b.astype(np.complex128)
        return np.hypot(_distance(a.real, b.real)[0], _distance(a.imag, b.imag)[0]), np.abs(b)
    (a, a_rest), (b, b_rest) = _as_two_floats(a), _as_two_floats(b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    distance = np.abs(np.where(same, 0, a - b) + (a_rest - b_rest))
    distance[np.isnan(distance)] = np.inf
    return distance, np.abs(b + b_rest)


def _as_two_floats(values: Array) -> tuple[Array, Array | float]:
    """Two float64 whose sum is the value. One alone would round 64-bit integers."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return values.astype(np.float64), 0.0
    rest = np.fmod(values, values.dtype.type(1 << 11))
    return (values - rest).astype(np.float64), rest.astype(np.float64)


def _exact_copies(pairs: Iterable[Pair]) -> set[Pair]:
    """The pairs that are the same view of two storages with the same size and CRC-32.

    The first storage's CRC is known from when it was copied, and the second is read. A tensor that
    was compacted, cast or rearranged is never among them, so its values are still compared.
    """
    candidates: dict[Pair, tuple[Storage, StoredRange]] = {}
    for old, new in pairs:
        if not (type(old) is Tensor and type(new) is Tensor and _is_same_view(old, new)):
            continue
        source, copy = old.storage, new.storage
        is_known = source.nbytes == copy.nbytes and source.confirmed_crc is not None
        if is_known and isinstance(copy, StoredRange):
            candidates[old, new] = (source, copy)
    copies = dict.fromkeys(copy for _, copy in candidates.values())
    large = [copy for copy in copies if copy.nbytes >= _WORTH_A_THREAD]
    run_all([partial(_confirm_crc, copy) for copy in copies if copy.nbytes < _WORTH_A_THREAD], 1)
    run_all(
        [partial(_confirm_crc, copy) for copy in large], large[0].source.workers if large else 1
    )
    return {pair for pair, (a, b) in candidates.items() if a.confirmed_crc == b.confirmed_crc}


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    if a.quantizer or b.quantizer:
        return False
    return a.identity[1:] == b.identity[1:]  # all but the storage


def _confirm_crc(storage: StoredRange) -> None:
    crc = 0
    for chunk in storage.chunks(storage.source.request_bytes, verify=False):
        crc = crc32(chunk, crc)
    storage.confirm(crc)


def lost_ties(
    before: Mapping[str, AnyTensor], after: Mapping[str, AnyTensor]
) -> Iterator[tuple[str, str]]:
    """Pairs of paths that overlap only `before`. Both mappings have the same paths.

    Only bytes in common count. Views that lie side by side in one storage behave as separate
    tensors do, and formats without storages do not keep that.
    """
    order = {path: number for number, path in enumerate(before)}
    for pair in _ties(before):
        one, other = (_data(after[path]) for path in pair)
        if one.storage is not other.storage or _overlap(one.box, other.box) is False:
            first, second = sorted(pair, key=order.__getitem__)
            yield second, first


def _ties(tensors: Mapping[str, AnyTensor]) -> Iterator[tuple[str, str]]:
    """For each tensor that overlaps one lower in memory, the nearest such."""
    groups: dict[Storage, list[str]] = defaultdict(list)
    for path, tensor in tensors.items():
        groups[_data(tensor).storage].append(path)
    for paths in groups.values():
        if len(paths) < 2:
            continue
        boxes = {path: _data(tensors[path]).box for path in paths}
        paths.sort(key=lambda path: (boxes[path].start, -boxes[path].nbytes, boxes[path]))
        recent: deque[str] = deque(paths[:1], _NEIGHBOURS)
        widest = paths[0]
        for path in paths[1:]:
            for other in (*recent, widest):
                if _overlap(boxes[path], boxes[other]):
                    yield path, other
                    break
            recent.appendleft(path)
            widest = max(widest, path, key=lambda name: boxes[name].end)


def _data(tensor: AnyTensor) -> Tensor:
    return tensor.parts["values"] if isinstance(tensor, Composite) else tensor


def _overlap(one: Box, other: Box) -> bool | None:
    """Whether they have a byte in common, or None if that is too hard to tell."""
    if not (one.run and other.run and one.start < other.end and other.start < one.end):
        return False
    if one.start == other.start or not (one.dims or other.dims):
        return True
    try:
        return np.shares_memory(_array_at(one), _array_at(other), max_work=_MOST_WORK)  # type: ignore[arg-type]
    except (RuntimeError, ValueError, OverflowError):
        return None


def _array_at(box: Box) -> Any:
    """An array over no real memory. Only its addresses are ever looked at."""
    shape, strides = zip(*box.dims, (box.run, 1), strict=True)
    facts = {"data": (1 + box.start, True), "shape": shape, "strides": strides, "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__={**facts, "version": 3}))
