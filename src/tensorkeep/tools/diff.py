"""`diff`: whether two checkpoints, of any formats, hold the same thing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

from tensorkeep.analysis.classify import USES, Counters, classify
from tensorkeep.analysis.damage import RECOVERY_MARK, has_one_stream, is_padding
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, Report, count_text, note_lines, size_text, table
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.children import is_module
from tensorkeep.core.tree.nodes import Node, Unsavable, is_tensor, nodes
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.core.tree.prefixes import align
from tensorkeep.core.tree.selection import Matcher, Patterns
from tensorkeep.errors import FormatError, UsageError, about, listing
from tensorkeep.files.places import StorageOptions, resolve
from tensorkeep.files.sources import SliceSource
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats.document import Document, Unused
from tensorkeep.formats.held import open_held
from tensorkeep.formats.opening import open_document
from tensorkeep.tools.compare import (
    Comparison,
    Difference,
    ItemsByPath,
    TensorDistance,
    compare_contents,
    state_dict_order_notes,
)
from tensorkeep.tools.items import list_contents
from tensorkeep.tools.live import LIVE, open_or_capture
from tensorkeep.tools.transforms.state_dicts import without_modules

_MOST_SHOWN = 20  # of each kind
_RESPELLED = "names were matched across a prefix"
_HEADINGS = {
    "values": "Tensors with other values",
    "shape": "Other shapes",
    "dtype": "Other dtypes",
    "layout": "Other layouts",
    "sharing": "Other sharing",
    "order": "Modules whose children are in another order",
    "removed": "Only in A",
    "added": "Only in B",
    "value": "Other plain values",
    "type": "Other types",
}


@dataclass(frozen=True, repr=False)
class DiffReport(Report):
    a: str
    b: str
    same: bool
    """Whether there are no differences, within the tolerances."""
    rtol: float
    atol: float
    differences: list[Difference]
    """Those in values come first: weights before other tensors, by relative change."""
    tensors: list[TensorDistance]
    """The distance between each pair of tensors whose values could be compared, in that order."""
    notes: list[str]
    """What else differs or was not compared, without counting as a difference."""

    def _lines(self) -> Iterator[str | Line]:
        yield from (Line(f"A: {self.a}", "faint"), Line(f"B: {self.b}", "faint"))
        gaps = {gap.path: gap for gap in self.tensors}
        for kind, heading in _HEADINGS.items():
            found = [difference for difference in self.differences if difference.kind == kind]
            if not found:
                continue
            yield from ("", Line(f"{heading} ({len(found):,})", "heading"))
            yield from table([_row(d, gaps.get(d.path)) for d in found], "<<", _MOST_SHOWN)
        yield ""
        yield from note_lines(self.notes)
        yield self._verdict()

    def _verdict(self) -> Line:
        states = Counter(
            "beyond" if gap.beyond_tolerance else "within" if gap.different else "equal"
            for gap in self.tensors
        )
        facts = f"{states['equal']:,} of {count_text(len(self.tensors), 'compared tensor')} equal"
        if states["within"]:
            facts += f", {states['within']:,} within rtol={self.rtol:g}, atol={self.atol:g}"
        if states["within"] or states["beyond"]:
            worst = next(gap for gap in self.tensors if gap.different)
            facts += f"; {_shown(worst.path)} changed most"
        if self.same:
            is_partial = any(note.startswith("not compared") for note in self.notes)
            scope = " in what was compared" * is_partial
            scope += ", but for a prefix" * any(note.startswith(_RESPELLED) for note in self.notes)
            return Line(f"The same{scope}: {facts}.", "good")
        return Line(f"{count_text(len(self.differences), 'difference')}: {facts}.", "bad")


def diff(
    a: object,
    b: object,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    key: str | None = None,
    only: Patterns = (),
    ignore: Patterns = (),
    tensors_only: bool = False,
    ignore_dtype: bool = False,
    ignore_sharing: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> DiffReport:
    """Compare two checkpoints path by path, without torch and without running their code.

    Each is a path, a URL, a binary file or a live object. A live module is compared with a state
    dict by its tensors alone. Prefixes such as "module." are matched, and paths are those of `a`.

    Args:
        rtol, atol: Elements of tensors and numpy arrays may be `atol + rtol * |b|` apart. NaN
            equals NaN. Plain values must be equal.
        key: Compare this branch of whichever checkpoints have it, as `convert` would take it.
        only, ignore: Shell patterns over the paths to compare, and over those not to.
        tensors_only: Leave out plain values and classes, as between a module and its state dict.
        ignore_dtype: Judge tensors of two dtypes by their values alone.
        ignore_sharing: Let tensors that are tied in one checkpoint be copies in the other.
    """
    if not (rtol >= 0 and atol >= 0):
        raise UsageError(f"tolerances must be zero or more, not rtol={rtol} and atol={atol}")
    with (
        reporting(progress),
        closing(open_or_capture(resolve(a, storage_options))) as first,
        closing(open_or_capture(resolve(b, storage_options))) as second,
        ExitStack() as stack,
    ):
        modules = [d for d in (first, second) if is_module(d.tree)]
        tensors_only |= len(modules) == 1 and modules[0].format is LIVE
        # Comparing the bytes is stricter, so a held checkpoint is opened only for its tensors.
        roots = [open_held(d).tree if tensors_only or key else d.tree for d in (first, second)]
        trees = keys.branch_of_each(roots, key or "")
        is_whole, is_alike = not (tensors_only or key), first.format is second.format
        sides: list[ItemsByPath] = []
        for document, tree in zip((first, second), trees, strict=True):
            with about(document.name):
                beside = _beside_the_tree(document, is_alike, stack) if is_whole else {}
                others = {at: item for at, item in list_contents(beside).items() if at[0]}
                sides.append(list_contents(tree) | others)
        if spare := _beside_a_state_dict(trees) if tensors_only else set():
            sides = [{at: side[at] for at in side if at[0] not in spare} for side in sides]
        sides[1], in_b = _spelled_as(*sides)
        left, right = _selected(sides, Matcher(only), Matcher(ignore), tensors_only, in_b)
        found = compare_contents(left, right, rtol=rtol, atol=atol)
        found = _ranked(found, trees[0], left)
        notes = [*_tensor_notes(left, right), *_file_notes(first, second, is_whole)]
        notes += state_dict_order_notes(*trees)
        for path in list(in_b)[:1]:
            notes.append(f"{_RESPELLED}: {path!r} in A is {in_b[path]!r} in B")
        if spare:
            notes.append(
                f"not compared, as no state dict would have them: {listing(sorted(spare))}"
            )
        if is_whole and is_module(first.tree) != is_module(second.tree):
            notes.append("only one is a whole module; --tensors-only leaves out its plain values")
    ignored = {"dtype": ignore_dtype, "sharing": ignore_sharing, "type": tensors_only}
    differences = [one for one in found.differences if not ignored.get(one.kind)]
    return DiffReport(
        first.name, second.name, not differences, rtol, atol, differences, found.tensors, notes
    )


def _beside_the_tree(document: Document, with_own_parts: bool, stack: ExitStack) -> dict[str, Node]:
    """The checkpoints that follow in the same file, and the parts that only its format has."""
    found: dict[str, Node] = {}
    if with_own_parts:
        found |= {f"<record {name}>": record for name, record in _records(document).items()}
        found |= {f"<{each.path}>": each.value for each in _unjoined(document)}
    source, left, number = document.sources[0], document.trailing_bytes, 1
    while left and has_one_stream(document):
        start = source.size - left
        try:
            rest = stack.enter_context(open_document(SliceSource(source, start, left)))
        except FormatError:
            if not is_padding(document, left):
                found["<rest>"] = StoredRange(source, start, left)
            break
        number += 1
        found[f"<checkpoint {number}>"], left = rest.tree, rest.trailing_bytes
    return found


def _records(document: Document) -> dict[str, Storage]:
    """Without those that only tell where the file came from."""
    origins = (".debug_pkl", RECOVERY_MARK)
    return {name: each for name, each in document.extras.items() if not name.endswith(origins)}


def _unjoined(document: Document) -> list[Unused]:
    """What the files of a checkpoint in pieces hold besides its tree and copies of that."""
    return [each for each in document.unused if each.kind in ("optimizer", "other")]


def _beside_a_state_dict(trees: list[Node]) -> set[str]:
    """Where only one side has modules, those of their tensors that the other could not have."""
    changed = [(tree, flat) for tree in trees if (flat := without_modules(tree).tree) is not tree]
    if len(changed) != 1 or not tensors_by_path(changed[0][1]):  # frozen, so all are constants
        return set()
    tree, flat = changed[0]
    other = trees[1] if tree is trees[0] else trees[0]
    return tensors_by_path(tree).keys() - tensors_by_path(flat) - tensors_by_path(other).keys()


def _spelled_as(a: ItemsByPath, b: ItemsByPath) -> tuple[ItemsByPath, dict[str, str]]:
    """`b` with the paths that its tensors have in `a`, and the old path for each new one."""
    names_a, names_b = (
        dict.fromkeys(item.path for item in side.values() if item.content.kind == "tensor")
        for side in (a, b)
    )
    matches = align(names_b, names_a).matches(names_b).items()
    new = {old: path for old, path in matches if (path, 0) not in b}
    for item in b.values():
        item.path = new.get(item.path, item.path)
    moved = {(new.get(path, path), number): item for (path, number), item in b.items()}
    return moved, {path: old for old, path in new.items()}


def _selected(
    sides: list[ItemsByPath],
    only: Matcher,
    ignore: Matcher,
    tensors_only: bool,
    in_b: dict[str, str],
) -> list[ItemsByPath]:
    def is_wanted(path: str) -> bool:
        spellings = {path, in_b.get(path, path)}
        is_ignored = sum(map(ignore, spellings))  # each is asked, so that patterns count as used
        return bool(not only or sum(map(only, spellings))) and not is_ignored

    kept: list[ItemsByPath] = [
        {
            key: item
            for key, item in side.items()
            if is_wanted(item.path) and (item.content.kind == "tensor" or not tensors_only)
        }
        for side in sides
    ]
    for option, matcher in (("only", only), ("ignore", ignore)):
        matcher.require_all_used(option, (path for side in sides for path, _ in side))
    return kept


def _tensor_notes(a: ItemsByPath, b: ItemsByPath) -> Iterator[str]:
    pairs = [
        (item.content.value, b[key].content.value)
        for key, item in a.items()
        if key in b and item.content.kind == b[key].content.kind == "tensor"
    ]
    if count := sum(one.is_meta and other.is_meta for one, other in pairs):
        yield f"there are no values to compare in {count_text(count, 'meta tensor')}"
    for fact, words in (("device", "the saved device"), ("requires_grad", "requires_grad")):
        if count := sum(getattr(one, fact) != getattr(other, fact) for one, other in pairs):
            yield f"{words} differs for {count_text(count, 'tensor')}"


def _file_notes(a: Document, b: Document, is_whole: bool) -> Iterator[str]:
    # Writers add that entry to safetensors on their own, so it says nothing beside another format.
    usual = {} if a.format == b.format else {"format": "pt"}
    if usual | a.metadata != usual | b.metadata:
        yield "the safetensors metadata differs"
    for side, document in (("A", a), ("B", b)):
        parts = nodes(document.tree) if document.format is LIVE else ()
        if count := sum(type(part) is Unsavable for part in parts):
            yield f"not compared: {count_text(count, 'object')} in {side} that cannot be pickled"
        if document.passed_over:
            yield f"not compared: {listing(document.passed_over)}, beside the model in {side}"
        own_parts = [*_records(document), *(each.path for each in _unjoined(document))]
        if own_parts and not (is_whole and a.format is b.format):
            yield f"not compared: {listing(own_parts, 3)}, beside the checkpoint in {side}"
        if document.trailing_bytes and not (is_whole and has_one_stream(document)):
            size = size_text(document.trailing_bytes)
            yield f"not compared: {size} after the first checkpoint in {side}"


def _row(difference: Difference, gap: TensorDistance | None) -> tuple[str, str]:
    text = " -> ".join(filter(None, (difference.a, difference.b)))
    if difference.kind == "sharing":
        text = f"A {difference.a}; B {difference.b}"
    elif difference.kind == "values" and gap:
        where = f"in {gap.beyond_tolerance:,} of {count_text(gap.elements, 'element')}"
        if math.isinf(gap.max_abs):
            text = f"NaN or infinity on one side; they differ {where}"
        else:
            text = f"{_change_text(gap)}; up to {gap.max_abs:.3g} apart, {where}"
    return _shown(difference.path), text


def _change_text(gap: TensorDistance) -> str:
    before, after = gap.norm_a or 0, gap.norm_b or 0
    norms = f"norm {before:.4g} -> {after:.4g}"
    if not (before and after):
        return norms
    if after >= 2 * before:
        return f"{norms} ({after / before:,.0f} times as large)"
    if before >= 2 * after:
        return f"{norms} ({before / after:,.0f} times smaller)"
    return f"{norms}, changed by {100 * gap.relative_change:.3g}%"


def _shown(path: str) -> str:
    return path[:200] or "(the whole)"


def _ranked(found: Comparison, tree: Node, items: ItemsByPath) -> Comparison:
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
