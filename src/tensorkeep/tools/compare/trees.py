"""Compares two trees path by path, so that the formats they came from do not matter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, Literal

from tensorkeep.core.progress import Meter, Progress
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.files.threads import cores, run_all
from tensorkeep.tools.compare.checksums import WORTH_A_THREAD, Pair, exact_copies
from tensorkeep.tools.compare.child_order import other_order
from tensorkeep.tools.compare.distance import Comparer, TensorDistance
from tensorkeep.tools.compare.items import Content, Item, describe, list_contents, same_value
from tensorkeep.tools.compare.ties import lost_ties
from tensorkeep.values.stream import Workload, bytes_behind

DifferenceKind = Literal[
    "removed", "added", "type", "value", "dtype", "shape", "layout", "values", "sharing", "order"
]
ItemsByPath = Mapping[tuple[str, int], Item]
_MOST_THREADS = 4  # each holds a few buffers


@dataclass(frozen=True)
class Difference:
    kind: DifferenceKind
    """What is "removed" is only in the first. A "value" is plain; "values" are a tensor's."""
    path: str
    a: str
    """What the first has there, in a few words."""
    b: str


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    tensors: list[TensorDistance] = field(
        default_factory=list
    )  # each pair whose values were compared


def compare_trees(
    a: Node, b: Node, progress: Progress = False, *, just_copied: bool = False
) -> Comparison:
    """Strides, devices, `requires_grad`, the order of keys and the kind of dict do not count.

    The order of a module's children does. If `b` was `just_copied` from `a`, checksums stand in for
    values where they can, and the rest is compared on several cores.
    """
    items = list_contents(a), list_contents(b)
    return compare_contents(*items, rtol=0, atol=0, progress=progress, just_copied=just_copied)


def compare_contents(
    a: ItemsByPath,
    b: ItemsByPath,
    *,
    rtol: float,
    atol: float,
    progress: Progress,
    just_copied: bool = False,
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
    result.differences += [Difference("removed", *_words(i), "") for i in _unmatched(a, b)]
    result.differences += [Difference("added", i.path, "", _words(i)[1]) for i in _unmatched(b, a)]

    views = [view for side in tensors for tensor in side.values() for view in tensor.views()]
    workload = Workload({view.storage for view in views if not view.is_meta})
    _compare_values(*tensors, Comparer(rtol, atol, workload), progress, result, just_copied)
    for side, (before, after) in enumerate((tensors, tensors[::-1])):
        for path, other_path in lost_ties(before, after):
            words = (f"shares memory with {other_path!r}", "does not")
            result.differences.append(Difference("sharing", path, words[side], words[1 - side]))
    return result


def _compare_values(
    a: dict[str, AnyTensor],
    b: dict[str, AnyTensor],
    comparer: Comparer,
    progress: Progress,
    result: Comparison,
    just_copied: bool,
) -> None:
    sizes = {path: bytes_behind(a[path]) + bytes_behind(b[path]) for path in a}
    meter = Meter(progress, sum(sizes.values()), "comparing")
    measured: dict[Pair, TensorDistance | None] = {}
    ahead: set[str] = set()  # the paths that are measured before their turn

    def measure_ahead(pair: Pair, path: str, is_copy: bool) -> None:
        same = TensorDistance(path, prod(pair[0].shape))
        measured[pair] = same if is_copy else comparer.measure(path, *pair)
        ahead.add(path)
        meter.advance(sizes[path])

    if just_copied:
        paths = {(a[path], b[path]): path for path in a}
        copies, large = exact_copies(paths), []
        for pair, path in paths.items():
            if pair in copies:
                measure_ahead(pair, path, True)
            elif sizes[path] >= WORTH_A_THREAD and not any(map(_is_hollow, pair)):
                large.append(partial(measure_ahead, pair, path, False))
        run_all(large, min(cores(), _MOST_THREADS))
    for path, one in a.items():
        pair = (one, b[path])
        hollow = [_is_hollow(tensor) for tensor in pair]
        kind: DifferenceKind | None = "values" if hollow[0] != hollow[1] else None
        if not any(hollow):
            if pair not in measured:
                measured[pair] = comparer.measure(path, *pair)
            if gap := measured[pair]:
                result.tensors.append(replace(gap, path=path))
            kind = "shape" if not gap else "values" if gap.beyond_tolerance else None
        if kind:
            words = [describe(Content("tensor", "tensor", tensor)) for tensor in pair]
            result.differences.append(Difference(kind, path, *words))
        if path not in ahead:
            meter.advance(sizes[path])


def _is_hollow(tensor: AnyTensor) -> bool:
    return any(view.is_meta for view in tensor.views())


def _differences(a: Item, b: Item, values: dict[tuple[int, int], bool]) -> Iterator[Difference]:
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
        yield Difference(kind, a.path, describe(left), describe(right))
    if words := other_order(a.layers, b.layers):
        yield Difference("order", a.path, *words)
    siblings = a.parent and b.parent and a.parent.path == b.parent.path
    if siblings and a.key_type and b.key_type and a.key_type is not b.key_type:
        yield Difference(
            "type", a.path, *(f"a key of type {key.__name__}" for key in (a.key_type, b.key_type))
        )


def _unequal(path: str, a: Content, b: Content) -> Difference:
    """Lists may be long, so point at where they part."""
    left: Any = a.value
    right: Any = b.value
    if type(left) not in (list, tuple):
        return Difference("value", path, describe(a), describe(b))
    if len(left) != len(right):
        return Difference(
            "value", path, *(f"{len(c.value):,} items: {describe(c)}" for c in (a, b))
        )
    at = list(map(same_value, left, right)).index(False)
    words = [describe(Content("value", "", values[at])) for values in (left, right)]
    return Difference("value", f"{path}.{at}" if path else str(at), *words)


def _unmatched(items: ItemsByPath, others: ItemsByPath) -> Iterator[Item]:
    """Each tensor that `others` lack, and the outermost of everything else.

    A container counts as present if anything in it is, since one format nests what another spells
    as a dotted name. An object does not: its class is lost.
    """
    matched = {item for key, item in items.items() if key in others}
    opened: set[Item | None] = set()  # what has to be listed part by part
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


def _words(item: Item) -> tuple[str, str]:
    return item.path, describe(item.content)


def _same_shape(a: AnyTensor, b: AnyTensor) -> bool:
    return a.shape == b.shape and (a.layout == "nested") == (b.layout == "nested")
