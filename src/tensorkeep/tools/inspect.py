"""`inspect`: what a checkpoint holds, and with `--stats` which of its tensors look wrong."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING

from tensorkeep.core.gc import collector_paused
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import (
    Line,
    Report,
    count_text,
    headed_table,
    note_lines,
    number_text,
    size_text,
)
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.core.tree.children import is_module
from tensorkeep.core.tree.nodes import Call, Global, Node, Table, is_tensor
from tensorkeep.core.tree.paths import Visit, walk
from tensorkeep.core.tree.scratch import is_lua_module
from tensorkeep.core.tree.selection import Matcher, Patterns
from tensorkeep.errors import CorruptError, UsageError
from tensorkeep.files.places import StorageOptions, resolve
from tensorkeep.formats.document import Document
from tensorkeep.formats.held import open_held
from tensorkeep.pickling import numpy_arrays
from tensorkeep.tools.describe import Texts, kind_text, shortened, tensor_text, value_text
from tensorkeep.tools.live import open_or_capture
from tensorkeep.tools.outline import OutlineNode, draw

if TYPE_CHECKING:
    from tensorkeep.analysis.statistics import Statistics

_LARGEST_STORAGE = 64  # bytes, all of which are read for their checksum
_STRUCT_CODES = {
    "float64": "d", "float32": "f", "float16": "e", "bfloat16": "f", "bool": "?",
    "int64": "q", "int32": "i", "int16": "h", "int8": "b",
    "uint64": "Q", "uint32": "I", "uint16": "H", "uint8": "B",
}  # fmt: skip
_MOST_METADATA = 12
_MOST_SCALARS = 1000  # that are read without being asked for
_LONGEST_TEXT = 1000  # that JSON gives whole
_OUTLIER = 100  # times the size of comparable weights
_LARGEST_FLOAT16 = 65504
_MOST_ROWS = 200
_HEADER = ("tensor", "", "min", "max", "mean", "std", "norm", "")


@dataclass(frozen=True)
class TensorInfo:
    path: str
    dtype: str
    shape: tuple[int, ...]
    layout: str
    device: str
    bytes: int
    tied_to: str | None  # the first path that has the very same elements
    shares_storage_with: str | None  # the first path on its storage, if that is another view
    value: complex | None = None  # of a tensor without dimensions, if it was read

    @property
    def value_text(self) -> str:
        return str(self.value) if isinstance(self.value, int) else f"{self.value:.7g}"


def _scalar_value(tensor: AnyTensor) -> float | None:
    """The value of an ordinary scalar, read without numpy, which is slow to import."""
    code = _STRUCT_CODES.get(tensor.dtype.name)
    if type(tensor) is not Tensor or tensor.shape or not code or tensor.is_meta or tensor.neg:
        return None
    if tensor.storage.nbytes > _LARGEST_STORAGE:
        return None
    try:
        raw = tensor.storage.read()[tensor.box.start : tensor.end]
    except CorruptError:  # the rest can still be listed, and `verify` names the damage
        return None
    # A bfloat16 is the upper half of a float32.
    return struct.unpack(f"<{code}", raw.rjust(struct.calcsize(code), b"\0"))[0]  # type: ignore[no-any-return]


@dataclass(frozen=True, repr=False)
class InspectReport(Report):
    file: str
    format: str
    file_bytes: int
    checksummed: bool
    tensors: list[TensorInfo]
    values: dict[str, object]  # plain values by path; all but numbers and text as a summary
    metadata: dict[str, str]
    classes: list[str]  # and functions, that a full unpickle would run besides torch's for tensors
    foreign_classes: list[str]  # those of them that are not plain data, and so load as `Opaque`
    _python: bool
    _outline: Sequence[str | Line]
    _remarks: list[str]
    notes: list[str] = field(default_factory=list)

    def _lines(self) -> Iterator[str | Line]:
        own = [tensor for tensor in self.tensors if tensor.tied_to is None]
        facts = [self.format, size_text(self.file_bytes), count_text(len(self.tensors), "tensor")]
        if len(own) < len(self.tensors):
            facts[-1] += f" ({len(self.tensors) - len(own):,} tied)"
        if own:
            facts.append(count_text(sum(prod(tensor.shape) for tensor in own), "element"))
        yield Line(f"{self.file}: {', '.join(facts)}", "heading")
        yield from ("", *self._outline)
        if self.metadata:
            yield from ("", Line("Metadata", "heading"))
            for key, text in list(self.metadata.items())[:_MOST_METADATA]:
                yield f"  {shortened(key)}: {shortened(text)}"
            if len(self.metadata) > _MOST_METADATA:
                yield f"  ... {len(self.metadata) - _MOST_METADATA:,} more, listed by --json"
        yield ""
        if self.classes:
            title = "A full unpickle would import and run:" if self._python else "Classes:"
            yield Line(title, "heading")
            plain = set(self.classes) - set(self.foreign_classes)
            for name in self.classes:
                text = f"  {shortened(name, 200)}"
                yield Line(f"{text} (plain data)", "faint") if name in plain else text
        else:
            yield Line("It holds only tensors, containers and plain values.", "good")
        yield from (Line(remark, "faint") for remark in self._remarks)
        yield from note_lines(self.notes)


def inspect(
    f: object,
    patterns: Patterns = (),
    *,
    depth: int | None = None,
    fold: bool = True,
    stats: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> InspectReport:
    """List what a checkpoint of any format holds, or a live object. It runs no file's code.

    Args:
        patterns: Shell patterns over the paths to list. By default, all.
        depth: How many levels of the tree the text shows.
        fold: Whether the text folds repeated layers and leaves out modules' plain attributes.
        stats: Read the listed tensors, and give each its min, max, mean, std, norm, nans and infs.
            Otherwise only scalars are read.
    """
    if depth is not None and depth < 1:
        raise UsageError("the depth must be at least 1")
    f = resolve(f, storage_options)
    with reporting(progress), open_or_capture(f) as document, collector_paused():
        held = open_held(document)
        # Elsewhere a read may cost a request, or decompressing much more than the scalar.
        reads_are_cheap = not (document.archive or any(each.slow for each in document.sources))
        scalars = _MOST_SCALARS if reads_are_cheap else 0
        listing = _Listing(held.tree, Matcher(patterns), brief=fold, scalars=scalars)
        tensors = [info for info, _ in listing.tensors]
        outline: Sequence[str | Line]
        if stats:
            tensors = _measured(held.tree, listing.tensors)
            outline, abridged = list(_statistics_lines(tensors, fold=fold)), False
        else:
            outline, abridged = draw(listing.root, depth=depth, fold=fold)
        table = Table.of(held.tree) if held.paths else document.table
        others = table.others + Table.of(document.reading.side_effects).others
        names = {name for name in others if type(name) is Global}
        if document.format.language == "lua":  # "lua" names its own tables and functions
            names = {name for name in names if name.module != "lua"}
        foreign = _foreign(names) if document.python else names
        return InspectReport(
            document.name,
            document.format.name,
            document.stored_bytes,
            document.checksummed,
            tensors,
            listing.values,
            dict(document.metadata),
            sorted(map(str, names)),
            sorted(map(str, foreign)),
            document.python,
            outline,
            list(_remarks(document, abridged)),
            [*document.notes, *document.passed_over_notes, *held.notes],
        )


class _Listing:
    """The tensors and plain values that the patterns match, both flat and as an outline."""

    def __init__(self, tree: Node, matcher: Matcher, *, brief: bool, scalars: int) -> None:
        self.root = OutlineNode("")
        self.tensors: list[tuple[TensorInfo, AnyTensor]] = []
        self._scalars_left = scalars
        self.values: dict[str, object] = {}
        self._brief = brief and not matcher
        self._items: dict[int, OutlineNode] = {}  # by the id of a visit
        self._first_paths: dict[Hashable, str] = {}
        visits = list(self._outside_values(tree))
        self._homes = {id(visit.value): visit.path for visit, _ in visits[::-1] if visit.entered}
        for visit, text in visits:
            info = self._tensor_info(visit) if is_tensor(visit.value) else None
            if not matcher or matcher(visit.path):
                self._add(visit, text, info)
        matcher.require_all_used("path", (visit.path for visit, _ in visits))

    @staticmethod
    def _outside_values(tree: Node) -> Iterator[tuple[Visit, str | None]]:
        """Each visit that is not within a plain value, with its text if it is one itself."""
        known: Texts = {}
        for visit in walk(tree):
            text = value_text(visit.value, known)
            visit.pruned = text is not None
            yield visit, text

    def _add(self, visit: Visit, text: str | None, info: TensorInfo | None) -> None:
        value, holder = visit.value, visit.parent.value if visit.parent else None
        in_lua_layer = self._brief and is_lua_module(holder)
        if text is not None:
            self.values[visit.path] = value if _fits_json(value) else text
            if not (in_lua_layer or (self._brief and is_module(holder))):
                item = self._item(visit)
                item.text, item.gist = text, "value"
        elif info and is_tensor(value):
            if not info.shape and self._scalars_left:
                self._scalars_left -= 1
                info = replace(info, value=_scalar_value(value))
            self.tensors.append((info, value))
            if in_lua_layer and not info.bytes:
                return
            item = self._item(visit)
            item.text, item.gist, item.tensors = tensor_text(value), info.dtype, 1
            item.value = "" if info.value is None else info.value_text
            if info.tied_to is not None:
                item.note = f"tied to {shortened(info.tied_to)}"
            else:
                item.nbytes = info.bytes
                if info.shares_storage_with is not None:
                    item.note = f"shares storage with {shortened(info.shares_storage_with)}"
        elif isinstance(value, Storage):
            item = self._item(visit)
            item.text = item.gist = tensor_text(value)
            item.nbytes = value.nbytes
        elif visit.parent or type(value) is Call:
            item = self._item(visit)
            if not visit.entered:
                item.note = f"same as {shortened(self._homes.get(id(value), '')) or 'the root'}"

    def _item(self, visit: Visit) -> OutlineNode:
        """The visit's item, made along with those that lead to it."""
        missing = []
        step: Visit | None = visit
        while step and id(step) not in self._items:
            missing.append(step)
            step = step.parent
        item = self._items[id(step)] if step else self.root
        for step in reversed(missing):
            if step.parent is None:
                if not isinstance(step.value, dict | list | tuple) or step is visit:
                    item = item.add("(root)")
            elif step.child.name is not None:
                item = item.add(step.child.name)
            if type(step.value) is Call:
                item.text = item.gist = kind_text(step.value)
            self._items[id(step)] = item
        return item

    def _tensor_info(self, visit: Visit) -> TensorInfo:
        tensor = visit.tensor
        tied_to = sharer = None
        if tensor.nbytes:
            tied_to = self._earlier(tensor.identity, visit.path)
            if tied_to is None and type(tensor) is Tensor:
                sharer = self._earlier(tensor.storage, visit.path)
        facts = (tensor.dtype.name, tensor.shape, tensor.layout, tensor.device, tensor.nbytes)
        return TensorInfo(visit.path, *facts, tied_to, sharer)

    def _earlier(self, key: Hashable, path: str) -> str | None:
        first = self._first_paths.setdefault(key, path)
        return None if first == path else first


def _fits_json(value: Node) -> bool:
    if type(value) is str:
        return len(value) <= _LONGEST_TEXT
    return (
        value is None
        or type(value) in (bool, float)
        or (type(value) is int and abs(value) < 1 << 256)
    )


def _foreign(names: set[Global]) -> set[Global]:
    # Asking about numpy's own would import it, which takes longer than all the rest.
    if not (doubtful := names - numpy_arrays.DATA_NAMES):
        return set()
    from tensorkeep.frameworks.gate import is_foreign

    return set(filter(is_foreign, doubtful))


def _remarks(document: Document, abridged: bool) -> Iterator[str]:
    if codec := document.codec:
        yield f"It is compressed with {codec.name}, from {size_text(document.file_bytes)}."
    if document.extras:
        names = ", ".join(shortened(name) for name in list(document.extras)[:4])
        more = ", ..." if len(document.extras) > 4 else ""
        yield f"It also has {count_text(len(document.extras), 'other record')}: {names}{more}"
    if document.trailing_bytes:
        yield f"{size_text(document.trailing_bytes)} follow this checkpoint in the same file."
    if abridged:
        yield "The tree is abridged. Narrow it with a pattern, or see all of it with --all."


@dataclass(frozen=True)
class MeasuredTensor(TensorInfo):
    """The first five are of its finite values, and None if it has none."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    norm: float | None = None
    nans: int | None = None  # None for a tensor without values, such as a meta tensor
    infs: int | None = None
    suspicious: str | None = None  # why, if it is


def _measured(tree: Node, listed: Sequence[tuple[TensorInfo, AnyTensor]]) -> list[TensorInfo]:
    # Only `--stats` pays for importing these, and numpy with them.
    from tensorkeep.analysis.classify import classify
    from tensorkeep.analysis.statistics import measure

    found = measure(tensor for _, tensor in listed)
    weight_paths = {used.visit.path for used in classify(tree) if used.use == "weight"}
    weights = {
        info.path: (tensor, found[tensor])
        for info, tensor in listed
        if info.path in weight_paths and tensor.dtype.kind == "float" and tensor in found
    }
    doubts = dict(_suspicious_weights(weights))
    return [
        _with_statistics(info, tensor, found.get(tensor), doubts.get(info.path))
        for info, tensor in listed
    ]


def _statistics_lines(tensors: Sequence[TensorInfo], *, fold: bool) -> Iterator[str | Line]:
    """Suspicious tensors come first, so that abridging never hides them."""
    rows = [tensor for tensor in tensors if isinstance(tensor, MeasuredTensor)]
    marked = sum(bool(tensor.suspicious) for tensor in rows)
    rows.sort(key=lambda tensor: not tensor.suspicious)
    most = _MOST_ROWS if fold else len(rows)
    yield from headed_table(_HEADER, list(map(_row, rows)), "<<>>>>><", most, marked)
    read = count_text(sum(tensor.nans is not None for tensor in rows), "tensor")
    yield ""
    if marked:
        yield Line(f"Suspicious: {marked:,} of {read}.", "bad")
    else:
        yield Line(f"Nothing looks wrong in {read}.", "good")


def _suspicious_weights(
    weights: Mapping[str, tuple[AnyTensor, Statistics]],
) -> Iterator[tuple[str, str]]:
    """A matrix is compared with all matrices, and a vector with its like in the other layers."""
    from statistics import median_low

    peers: dict[str | None, dict[str, float]] = defaultdict(dict)
    for path, (tensor, found) in weights.items():
        is_matrix = len(tensor.shape) > 1
        if max(-found.min, found.max) > _LARGEST_FLOAT16 and tensor.shape:
            yield path, "too large for float16"
        if found.rms:
            peers[None if is_matrix else re.sub(r"\d+", "0", path)][path] = found.rms
        elif is_matrix and found.finite:
            yield path, "all zeros"
    matrices = median_low(peers[None].values()) if peers.get(None) else 0
    for sizes in peers.values():
        usual = max(median_low(sizes.values()), matrices)  # or a bias near zero would set the scale
        for path, size in sizes.items():
            if size > _OUTLIER * usual:
                yield path, f"{number_text(size / usual)} times as large as similar weights"


def _with_statistics(
    info: TensorInfo, tensor: AnyTensor, found: Statistics | None, doubt: str | None
) -> MeasuredTensor:
    from tensorkeep.values.stream import all_values

    facts = vars(info).copy()
    if found is None:
        return MeasuredTensor(**facts)
    if found.finite:
        facts |= {name: getattr(found, name) for name in ("min", "max", "mean", "std", "norm")}
    if not tensor.shape and tensor.layout in ("strided", "quantized"):
        facts["value"] = all_values(next(tensor.views())).item()
    doubt = found.non_finite_text or doubt
    return MeasuredTensor(**facts, nans=found.nans, infs=found.infs, suspicious=doubt)


def _row(tensor: MeasuredTensor) -> list[str]:
    kind = f"{tensor.dtype}{list(tensor.shape)}"
    numbers = [tensor.min, tensor.max, tensor.mean, tensor.std, tensor.norm]
    if tensor.value is not None:
        kind, numbers = f"{kind} = {tensor.value_text}", [None] * len(numbers)
    remark = f"tied to {shortened(tensor.tied_to)}" if tensor.tied_to is not None else ""
    remark = f"! {tensor.suspicious}" if tensor.suspicious else remark
    return [shortened(tensor.path, 200) or "(root)", kind, *map(number_text, numbers), remark]
