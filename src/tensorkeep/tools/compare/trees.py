"""Compares two trees path by path, so that the formats they came from do not matter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, Literal

from tensorkeep.analysis.classify import USES, Counters, classify
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.nodes import Node, is_tensor
from tensorkeep.core.tree.paths import walk
from tensorkeep.files.threads import cores, run_all
from tensorkeep.tools.compare.items import (
    ComparedItem,
    ItemContent,
    content_text,
    list_contents,
    same_value,
)
from tensorkeep.tools.compare.tensors import (
    WORTH_A_THREAD,
    Comparer,
    Pair,
    TensorDistance,
    exact_copies,
    lost_ties,
)
from tensorkeep.values.stream import Workload, bytes_behind

DifferenceKind = Literal[
    "removed", "added", "type", "value", "dtype", "shape", "layout", "values", "sharing", "order"
]
ItemsByPath = Mapping[tuple[str, int], ComparedItem]
_MOST_THREADS = 4  # each holds a few buffers
_MOST_SHOWN = 6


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
    tensors: list[TensorDistance] = field(default_factory=list)  # each pair that was compared


def compare_trees(a: Node, b: Node, *, just_copied: bool = False) -> Comparison:
    """Strides, devices, `requires_grad`, the order of keys and the kind of dict do not count.

    The order of a module's children does. If `b` was `just_copied` from `a`, checksums stand in for
    values where they can, and the rest is compared on several cores.
    """
    items = list_contents(a), list_contents(b)
    return compare_contents(*items, rtol=0, atol=0, just_copied=just_copied)


def compare_contents(
    a: ItemsByPath,
    b: ItemsByPath,
    *,
    rtol: float,
    atol: float,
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
    result.differences += [
        Difference("removed", i.path, content_text(i.content), "") for i in _unmatched(a, b)
    ]
    result.differences += [
        Difference("added", i.path, "", content_text(i.content)) for i in _unmatched(b, a)
    ]

    views = [view for side in tensors for tensor in side.values() for view in tensor.views()]
    workload = Workload({view.storage for view in views if not view.is_meta})
    _compare_values(*tensors, Comparer(rtol, atol, workload), result, just_copied)
    for side, (before, after) in enumerate((tensors, tensors[::-1])):
        for path, other_path in lost_ties(before, after):
            words = (f"shares memory with {other_path!r}", "does not")
            result.differences.append(Difference("sharing", path, words[side], words[1 - side]))
    return result


def _compare_values(
    a: dict[str, AnyTensor],
    b: dict[str, AnyTensor],
    comparer: Comparer,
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
        copies, large = exact_copies(paths), []
        for pair, path in paths.items():
            if pair in copies:
                measure_ahead(pair, path, True)
            elif sizes[path] >= WORTH_A_THREAD and not any(map(_is_meta, pair)):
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


def ranked(found: Comparison, tree: Node, items: ItemsByPath) -> Comparison:
    """Weights, then optimizer state, then the rest, each by relative change.

    The norms of counters and of integers, such as random state, mean nothing, so they come last.
    """
    if not any(gap.different for gap in found.tensors):
        return found
    classified, counters = classify(tree), Counters()
    uses = {used.visit.path: USES.index(used.use) for used in classified}
    visits = [used.visit for used in classified if is_tensor(used.visit.value)]
    bookkeeping = {visit.path for visit in visits if visit in counters} | {
        item.path
        for item in items.values()
        if item.content.kind == "tensor" and item.content.value.dtype.kind in ("int", "bool")
    }

    def rank(gap: TensorDistance) -> tuple[bool, bool, int, float]:
        use = uses.get(gap.path, len(USES))
        return not gap.different, gap.path in bookkeeping, use, -gap.relative_change

    tensors = sorted(found.tensors, key=rank)
    places = {gap.path: at for at, gap in enumerate(tensors)}
    last = len(places)
    differences = sorted(
        found.differences, key=lambda d: places.get(d.path, last) if d.kind == "values" else last
    )
    return Comparison(differences, tensors)
