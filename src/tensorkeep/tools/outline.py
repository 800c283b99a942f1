"""Draws a tree of named things, folding what repeats until it fits a screen or two."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from tensorkeep.core.report import columns, count_text, size_text
from tensorkeep.tools.describe import shortened

_MOST_LINES = 90
_MOST_STEPS = 32  # that one dotted key is split into
_DEEPEST_INDENT = 40
_NUMBER = re.compile(r"\d+")


@dataclass(eq=False, slots=True)
class OutlineNode:
    name: str
    text: str = ""
    gist: str = ""  # what is still true of `text` among items that differ only in detail
    value: str = ""  # of a scalar tensor
    note: str = ""
    nbytes: int = 0  # with all below it, once it is drawn
    tensors: int = 0
    children: list[OutlineNode] = field(default_factory=list)
    _branches: dict[str, OutlineNode] | None = None

    def add(self, key: str) -> OutlineNode:
        """A new item below this one. A dotted key nests, so that a state dict reads as a model."""
        steps = key.split(".", _MOST_STEPS)
        *leading, last = steps if all(steps) else [key]
        holder = self
        for step in leading:
            holder._branches = holder._branches or {}
            if step not in holder._branches:
                holder._branches[step] = OutlineNode(step)
                holder.children.append(holder._branches[step])
            holder = holder._branches[step]
        holder.children.append(OutlineNode(last))
        return holder.children[-1]


class _Zoom(NamedTuple):
    """Limits on what an outline shows. A limit of None leaves out nothing."""

    forms: dict[OutlineNode, tuple[int, int]] | None  # items fold together where they have one form
    variants: int | None = None  # of one name, beyond which their rough forms decide
    widest: int | None = None
    deepest: int | None = None


def draw(root: OutlineNode, *, depth: int | None, fold: bool) -> tuple[list[str], bool]:
    """The lines below `root`, and whether detail was left out to make them fit."""
    items = [root]
    for item in items:
        items += item.children
    for item in reversed(items):
        item.nbytes += sum(child.nbytes for child in item.children)
        item.tensors += sum(child.tensors for child in item.children)
    if not fold:
        return columns(_rows(root, _Zoom(None, deepest=depth)), "<<><", ""), False
    for attempt, zoom in enumerate(_zooms(items, depth)):
        rows = list(islice(_rows(root, zoom), _MOST_LINES + 1))
        if len(rows) <= _MOST_LINES:
            return columns(rows, "<<><", ""), attempt > 0
    return columns(_rows(root, zoom), "<<><", ""), True


def _zooms(items: list[OutlineNode], depth: int | None) -> Iterator[_Zoom]:
    forms = _forms(items)
    yield _Zoom(forms, None, None, depth)
    yield _Zoom(forms, 4, None, depth)
    yield _Zoom(forms, 1, None, depth)
    yield _Zoom(forms, 1, 24, depth)
    if depth is None:
        for deepest in (8, 6, 5, 4, 3, 2):
            yield _Zoom(forms, 1, 24, deepest)
        yield _Zoom(forms, 1, _MOST_LINES // 2, 1)


def _forms(items: list[OutlineNode]) -> dict[OutlineNode, tuple[int, int]]:
    """Number each item's exact form, and its rough one, which ignores shapes and counts."""
    numbers: dict[Hashable, int] = {}
    forms: dict[OutlineNode, tuple[int, int]] = {}
    for item in reversed(items):
        inside = tuple((child.name, forms[child][0]) for child in item.children)
        exact = (item.text if item.tensors else item.gist, bool(item.note), inside)
        rough = (item.gist, frozenset((_stem(c.name), forms[c][1]) for c in item.children))
        forms[item] = (
            numbers.setdefault(exact, len(numbers)),
            numbers.setdefault(rough, len(numbers)),
        )
    return forms


def _rows(root: OutlineNode, zoom: _Zoom) -> Iterator[tuple[str, str, str, str]]:
    """Each row stands for a group of items, whose children are merged by name."""
    stack: list[Iterator[tuple[str, list[OutlineNode]]]] = [iter(_groups([root], zoom))]
    while stack:
        for label, group in stack[-1]:
            indent = "  " * min(len(stack) - 1, _DEEPEST_INDENT)
            if not label:
                yield indent + "...", _rest_text(group), _size(group), ""
                continue
            inside = _groups(group, zoom)
            levels = zoom.deepest is None or len(stack) < zoom.deepest
            # A branch of one child costs a line and says nothing, so it joins that child.
            times = len({item.name for item in group})
            while zoom.deepest is None and len(inside) == 1 and not group[0].text:
                label, group = f"{label}.{inside[0][0]}", inside[0][1]
                times *= len({item.name for item in group})
                inside = _groups(group, zoom)
            label += f" (x{times:,})" if times > 1 else ""
            text = _common(group)
            if inside and not levels:
                tensors = sum(item.tensors for item in group)
                below = count_text(tensors, "tensor") if tensors else "plain values"
                text = f"{text} ({below})".strip()
            notes = {item.note for item in group}
            note = notes.pop() if len(notes) == 1 else "with ties"
            yield indent + label, text, _size(group), note
            if inside and levels:
                stack.append(iter(inside))
                break
        else:
            stack.pop()


def _groups(parents: list[OutlineNode], zoom: _Zoom) -> list[tuple[str, list[OutlineNode]]]:
    """The rows directly below `parents`. One without a label holds what did not fit."""
    groups = _folded(parents, zoom)
    rest: list[list[OutlineNode]] = []
    if zoom.widest is not None and len(groups) > zoom.widest + 1:
        # The largest stay, and so do plain values beside tensors, such as the epoch.
        order = sorted(groups, key=lambda group: -sum(item.nbytes for item in group))
        plain = [group for group in groups if not group[0].tensors][: zoom.widest // 2]
        kept = set(islice(dict.fromkeys(map(id, plain + order)), zoom.widest))
        rest = [group for group in groups if id(group) not in kept]
        groups = [group for group in groups if id(group) in kept]
    rows = [(_label(item.name for item in group), group) for group in groups]
    return [*rows, ("", [item for group in rest for item in group])] if rest else rows


def _folded(parents: list[OutlineNode], zoom: _Zoom) -> list[list[OutlineNode]]:
    children = [child for parent in parents for child in parent.children]
    if (forms := zoom.forms) is None:
        return [[child] for child in children]
    stems = [_stem(child.name) for child in children]
    variants: dict[str, set[int]] = defaultdict(set)
    for stem, child in zip(stems, children, strict=True):
        variants[stem].add(forms[child][0])
    most = 1 if len({forms[parent][0] for parent in parents}) > 1 else zoom.variants
    groups: dict[Hashable, list[OutlineNode]] = defaultdict(list)
    for stem, child in zip(stems, children, strict=True):
        exact, rough = forms[child]
        groups[stem, rough if most and len(variants[stem]) > most else exact].append(child)
    return list(groups.values())


def _stem(name: str) -> str:
    return _NUMBER.sub("0", name)


def _label(all_names: Iterable[str]) -> str:
    """One name, or a pattern such as `layer[1-4]` or `[0,2,4]`."""
    names = list(dict.fromkeys(all_names))
    if len(names) == 1:
        return shortened(names[0]) or "''"
    fields = zip(*(_NUMBER.findall(name) for name in names), strict=True)
    spans = iter([_spans(list(dict.fromkeys(numbers))) for numbers in fields])
    return shortened(_NUMBER.sub(lambda _: next(spans), names[0]))


def _spans(digits: list[str]) -> str:
    if len(digits) == 1:
        return digits[0]
    numbers = sorted({int(text[:30]) for text in digits})
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    texts = ["-".join(map(str, run)) for run in runs]
    spans = ",".join(texts if len(texts) <= 4 else [*texts[:2], "...", texts[-1]])
    return f"[{spans}]" if len(spans) <= 24 else "*"


def _common(group: list[OutlineNode]) -> str:
    texts = list(dict.fromkeys(item.text for item in group))
    if len(texts) == 1:
        values = list(dict.fromkeys(item.value for item in group))
        return f"{texts[0]} = {_first_two(values)}" if all(values) else texts[0]
    if group[0].tensors and not group[0].children:
        return f"{group[0].gist}, {len(texts):,} shapes"
    return _first_two(texts)


def _first_two(texts: list[str]) -> str:
    return shortened(", ".join(texts[:2]) + (", ..." if len(texts) > 2 else ""))


def _size(group: list[OutlineNode]) -> str:
    nbytes = sum(item.nbytes for item in group)
    return size_text(nbytes) if nbytes else ""


def _rest_text(group: list[OutlineNode]) -> str:
    tensors = sum(item.tensors for item in group)
    return f"{len(group):,} more" + (f", with {count_text(tensors, 'tensor')}" if tensors else "")
