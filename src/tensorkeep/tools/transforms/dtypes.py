"""`--dtype`: which tensors change their floating-point type, and what that does to their values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from tensorkeep.analysis.classify import ArrayWeights, Counters, QuantizedLayers, Use, classify
from tensorkeep.core.progress import Meter
from tensorkeep.core.report import Line, count_text, table
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import MetaStorage, Storage
from tensorkeep.core.tensors.views import Composite, Tensor
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, Table, is_tensor
from tensorkeep.core.tree.selection import Matcher
from tensorkeep.errors import UsageError, listing
from tensorkeep.pickling.numpy_arrays import TYPE_CODES
from tensorkeep.values.stream import (
    Workload,
    cast_storage,
    floating_dtype,
    in_reading_order,
    pieces,
    rounded,
    unrepeated,
)


@dataclass(frozen=True)
class Cast:
    path: str
    old: str
    new: str
    flushed: int
    """Values that were not zero, and are now."""


class Rules:
    """A dtype for the weights, and dtypes for whatever patterns name. The last match wins."""

    def __init__(self, dtype: object) -> None:
        self.default: DType | None = None
        self.named: dict[str, DType] = {}
        for pattern, name in _pairs(dtype):
            if pattern:
                self.named.pop(pattern, None)
                self.named[pattern] = floating_dtype(name)
            else:
                self.default = floating_dtype(name)
        self.matcher = Matcher(self.named)

    def __bool__(self) -> bool:
        return bool(self.default or self.named)

    def by_pattern(self, path: str, is_counter: bool, layer: str | None = None) -> DType | None:
        """A branch does not cover its counters: in float16, step 2049 is step 2048.

        Nor does a branch above it cover the parts of a quantized `layer`.
        """
        name = path.rpartition(".")[2]
        matching = [(pattern, self.named[pattern]) for pattern in self.matcher.matching(path)]
        if layer is not None:
            matching = [each for each in matching if _names_within(each[0], path, layer)]
        dtypes = [dtype for pattern, dtype in matching if not is_counter or pattern.endswith(name)]
        return dtypes[-1] if dtypes else None


class _Request(NamedTuple):
    path: str
    dtype: DType
    named: bool  # by a pattern, which outranks the dtype for all weights


def cast(root: Node, rules: Rules, *, lua: bool) -> tuple[Node, list[Cast], list[str]]:
    """The tree on storages that convert as they are read, the casts, and notes on them.

    Views and ties stay what they were. The values are read once here, to refuse any that would
    overflow. A Torch7 layer computes in its work buffers, so with `lua` they follow its weights.
    """
    if not rules:
        return root, [], []
    requests = _Requests(root, rules, ("weight", "gradient", "scratch") if lua else ("weight",))
    paths = requests.paths
    contents = Table.of(root)
    bare = set(contents.bare)
    targets: dict[Tensor, DType] = {}
    stuck: list[str] = []
    for storage, views in contents.by_storage().items():
        for group in _overlapping(views):
            dtype = requests.dtype_for(group)
            if dtype is None or all(view.dtype is dtype for view in group):
                continue
            if storage in bare or len({view.dtype for view in group}) > 1:
                stuck += [paths[view] for view in group if view in requests.by_view]
            else:
                targets.update(dict.fromkeys(group, dtype))
    casts = _survey(targets, paths)
    notes = list(requests.notes(targets, rules.default))
    if foreign := [paths[v] for v in targets if v.array and targets[v] not in TYPE_CODES]:
        notes.append(
            "numpy lacks the new dtype, so wherever these stay arrays, loading them needs the "
            f"package ml_dtypes: {listing(foreign, 3)}"
        )
    if stuck:
        notes.append(f"Not cast, as their memory is also saved as another type: {listing(stuck)}")
    elif not casts and not notes:
        notes.append("No tensor needed casting")
    return substitute(root, _versions(targets)), casts, notes


def cast_lines(casts: list[Cast]) -> Iterator[str | Line]:
    for old, new in dict.fromkeys((each.old, each.new) for each in casts):
        count = sum((each.old, each.new) == (old, new) for each in casts)
        yield f"Cast {count_text(count, 'tensor')} from {old} to {new}"
    if flushed := [each for each in casts if each.flushed]:
        total = count_text(sum(each.flushed for each in flushed), "value")
        yield Line(f"Flushed to zero, as too small for the new type: {total}", "bad")
        yield from table([(each.path, f"{each.flushed:,}") for each in flushed], "<>")


def _pairs(dtype: object) -> list[tuple[str, object]]:
    if isinstance(dtype, Mapping):
        return list(dtype.items())
    given = [] if dtype is None else dtype if isinstance(dtype, list | tuple) else [dtype]
    return [each.rpartition("=")[::2] if isinstance(each, str) else ("", each) for each in given]


class _Requests:
    """What the rules ask of each view, and which views they pass over."""

    def __init__(self, root: Node, rules: Rules, uses: tuple[Use, ...]) -> None:
        self.by_view: dict[Tensor, list[_Request]] = {}
        self.paths: dict[Tensor, str] = {}
        self.quantized: dict[Tensor, str] = {}
        self.uncertain: dict[Tensor, str] = {}
        self.data_arrays: dict[Tensor, str] = {}
        counters, array_weights = Counters(), ArrayWeights()
        used = classify(root)
        layers = QuantizedLayers([each.visit for each in used])
        for visit, use, _ in used:
            tensor, path = visit.value, visit.path
            if not is_tensor(tensor) or tensor.dtype.kind != "float":
                continue
            view = tensor.parts["values"] if isinstance(tensor, Composite) else tensor
            self.paths.setdefault(view, path)
            is_counter = visit in counters
            layer = layers.layer_of(visit)
            if named := rules.by_pattern(path, is_counter, layer):
                self.by_view.setdefault(view, []).append(_Request(path, named, named=True))
            elif not rules.default:
                continue
            elif view.array and use in ("weight", "array") and visit not in array_weights:
                self.data_arrays.setdefault(view, path)
            elif layer is not None and use in uses:
                self.quantized.setdefault(view, path)
            elif use == "uncertain" and not is_counter:
                self.uncertain.setdefault(view, path)
            elif use in uses and not is_counter:
                self.by_view.setdefault(view, []).append(_Request(path, rules.default, named=False))
        rules.matcher.require_all_used("dtype", self.paths.values())

    def dtype_for(self, group: list[Tensor]) -> DType | None:
        """A quantized layer keeps what it shares with another tensor, unless that is named."""
        requests = [request for view in group for request in self.by_view.get(view, ())]
        if any(view in self.quantized for view in group):
            requests = [request for request in requests if request.named]
        return _agreed(requests)

    def notes(self, targets: dict[Tensor, DType], default: DType | None) -> Iterator[str]:
        for views, reason in (
            (self.quantized, "they are quantized weights or belong to them"),
            (self.uncertain, "they may be an optimizer's state or master weights"),
            (self.data_arrays, "they are numpy arrays that may be data and not weights"),
        ):
            left = [view for view in views if view not in targets and view.dtype is not default]
            if left:
                names = listing((views[view] for view in left), 4)
                yield f"Not cast without a pattern that names them, as {reason}: {names}"


def _names_within(pattern: str, path: str, layer: str) -> bool:
    """Whether the pattern names the layer itself, or a branch of it on the way to `path`."""
    ends = [at for at in range(len(layer), len(path)) if path[at] == "."]
    branches = [path[:end] for end in (*ends, len(path))]
    return any(branch == pattern or fnmatchcase(branch, pattern) for branch in branches)


def _overlapping(views: list[Tensor]) -> Iterator[list[Tensor]]:
    """Views of one storage in groups that have to be cast together to stay tied."""
    group: list[Tensor] = []
    reach = 0
    for view in sorted(views, key=lambda view: view.box.start):
        if not view.nbytes:
            yield [view]
            continue
        if group and view.box.start >= reach:
            yield group
            group = []
        group.append(view)
        reach = max(reach, view.end)
    yield group


def _agreed(requests: list[_Request]) -> DType | None:
    deciding = [request for request in requests if request.named] or requests
    for request in deciding:
        if request.dtype is not deciding[0].dtype:
            raise UsageError(
                f"{deciding[0].path!r} and {request.path!r} share memory, so they cannot become "
                f"{deciding[0].dtype} and {request.dtype}",
                "Give both the same dtype",
            )
    return deciding[0].dtype if deciding else None


def _versions(targets: dict[Tensor, DType]) -> dict[int, Tensor]:
    storages: dict[tuple[Storage, DType, DType], Storage] = {}
    versions = {}
    for view, dtype in targets.items():
        key = (view.storage, view.dtype, dtype)
        if key not in storages:
            converted = cast_storage(*key)
            storages[key] = MetaStorage(converted.nbytes) if view.is_meta else converted
        form = view.array and view.array._replace(big_endian=False)
        versions[id(view)] = replace(view, storage=storages[key], dtype=dtype, array=form)
    return versions


def _survey(targets: dict[Tensor, DType], paths: dict[Tensor, str]) -> list[Cast]:
    """Goes by views and not by storages, since what no view reaches may hold anything."""
    distinct = {view: unrepeated(view) for view in targets if not view.is_meta}
    stored = [views[0] for views, _ in distinct.values()]
    Workload({view.storage for view in stored}).spend(stored)
    meter = Meter(sum(view.nbytes for view in stored), "checking")
    casts = []
    for view, dtype in targets.items():
        path, flushed = paths.get(view, ""), 0
        if view in distinct:
            views, repeats = distinct[view]
            for (tile,) in in_reading_order(*views):
                flushed += repeats * _flushed(path, tile, dtype, meter)
            view.storage.verify()
        casts.append(Cast(path, view.dtype.name, dtype.name, flushed))
    return casts


def _flushed(path: str, view: Tensor, dtype: DType, meter: Meter) -> int:
    facts, flushed = dtype.finfo, 0
    largest, least = float(facts.max), float(facts.smallest_subnormal)
    for piece in pieces(view):
        meter.advance(piece.nbytes)
        with np.errstate(all="ignore"):
            sizes = np.abs(piece.astype(np.float64 if piece.itemsize == 8 else np.float32))
            doubtful = sizes[(sizes > largest) | ((sizes < least) & (sizes > 0))]
            results = rounded(doubtful, dtype).astype(np.float64)
        ruined = doubtful[~np.isfinite(results) & (results != doubtful)]
        if ruined.size:
            view.storage.verify()  # damage is the likelier cause of an absurd value
            raise UsageError(
                f"tensor {path!r} would overflow: it holds a value of size {ruined.max():.6g}, "
                f"and {dtype} ends at {largest:.6g}",
                "Choose a dtype of wider range, or spare this tensor by adding the dtype "
                f"{f'{path}={view.dtype}'!r}",
            )
        flushed += int(np.count_nonzero(results == 0))
    return flushed
