"""`average`: the mean of the weights of several checkpoints, in any mix of formats."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from tensorkeep.analysis.classify import Counters, QuantizedLayers, classify
from tensorkeep.analysis.statistics import count_non_finite
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, count_text, listed, size_text, table
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import MappedStorage, Storage
from tensorkeep.core.tensors.views import Tensor, row_major_strides
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Node, is_tensor
from tensorkeep.core.tree.paths import Visit, edit, tensors_by_path
from tensorkeep.core.tree.prefixes import align
from tensorkeep.errors import MismatchError, UsageError, about, listing
from tensorkeep.files.places import Place, StorageOptions, path_of, resolve
from tensorkeep.tools.compare import lost_ties
from tensorkeep.tools.rewrite import Rewrite, RewriteReport
from tensorkeep.tools.transforms.optimizers import OptimizerState
from tensorkeep.tools.transforms.state_dicts import without_modules
from tensorkeep.values.stream import Array, Values, rounded, same_values

# Constants that older releases of transformers saved with a model, and newer ones do not.
_STALE = re.compile(r"(^|\.)((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)$")


@dataclass(frozen=True, repr=False)
class AverageReport(RewriteReport):
    sources: list[str]
    weights: list[float]
    """The share of each source. They add up to 1."""
    file_bytes: int
    averaged: list[str]
    from_last: list[str]
    """Tensors that are not weights, such as integers and counters."""

    def _lines(self) -> Iterator[str | Line]:
        what = f"{count_text(len(self.averaged), 'tensor')} into {self.files[-1]}"
        verb = "Would average" if self.dry_run else "Averaged"
        yield Line(f"{verb} {what} ({self.format}, {size_text(self.file_bytes)})", "heading")
        shares = zip(self.weights, self.sources, strict=True)
        yield from table([(f"{weight:.1%}", source) for weight, source in shares], "><")
        yield from listed("Not weights, and so taken from the last", self.from_last)
        yield from super()._lines()


def average(
    sources: Iterable[Place],
    dst: Place,
    *,
    weights: Iterable[float] | None = None,
    key: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> AverageReport:
    """Write the mean of the floating-point weights, summed in float64, in the last one's dtypes.

    Integers and plain values come from the last source, and optimizer state is left out.

    Args:
        dst: As for `convert`.
        weights: One for each source. They are divided by their sum, and some may be negative.
        key: Average this branch of whichever sources have it.
        force: Replace `dst` if it exists.
    """
    given = list(sources) if path_of(sources) is None else []
    if not (places := [resolve(each, storage_options) for each in given]):
        raise UsageError("average takes a list of checkpoints")
    factors = _checked_weights(weights, len(places))
    dst = resolve(dst, storage_options)
    with reporting(progress), Rewrite(places[-1], dst, force=force, dry_run=dry_run) as job:
        documents = [*map(job.read, places[:-1]), job.source]
        conversion = job.convert()
        *earlier, last = keys.branch_of_each([document.tree for document in documents], key or "")
        trees = [
            *(without_modules(tree).tree for tree in earlier),
            conversion.without_modules(last),
        ]
        names = [document.name for document in documents]
        terms = list(map(Term, names, trees, factors))
        tree = _mean_of(terms)
        job.notes += [note for term in terms for note in term.notes]
        if gone := tensors_by_path(trees[-1]).keys() - tensors_by_path(tree).keys():
            count = count_text(len(gone), "tensor")
            job.notes.append(
                f"The optimizer state ({count}) is left out, as it would not fit the mean"
            )
        if untied := [path for path, _ in lost_ties(*map(tensors_by_path, (terms[-1].tree, tree)))]:
            job.notes.append(
                f"These no longer share memory, as the sources differ: {listing(untied)}"
            )
        job.tree = tree
        return AverageReport(
            **vars(job.write()),
            sources=names,
            weights=[factor / sum(factors) for factor in factors],
            file_bytes=job.nbytes,
            averaged=list(terms[-1].floats),
            from_last=terms[-1].others,
        )


def _checked_weights(weights: Iterable[float] | None, count: int) -> list[float]:
    factors = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(factors) != count:
        raise UsageError(f"there are {len(factors):,} weights for {count_text(count, 'source')}")
    if not 1e-9 * sum(map(abs, factors)) < sum(factors) < math.inf:  # 0.1 + 0.2 - 0.3 is not 0
        raise UsageError(
            f"weights are divided by their sum, which must be more than zero, unlike {factors}",
            "To add w times a task vector to the base, give the base 1 - w and the tuned model w",
        )
    return factors


class Term:
    """One of the trees: its weight in the mean, and its tensors that can be averaged."""

    def __init__(self, file: str, tree: Node, weight: float) -> None:
        with about(file):
            tree = OptimizerState(tree).removed().tree
            used = [each for each in classify(tree) if is_tensor(each.visit.value)]
        self.file, self.tree, self.weight = file, tree, weight
        self.floats: dict[str, Tensor] = {}
        self.visits: dict[str, Visit] = {}  # of those
        self.others: list[str] = []  # integers, counters and random state
        self.notes: list[str] = []
        layers, counters = QuantizedLayers([each.visit for each in used]), Counters()
        for visit, use, _ in used:
            tensor, is_weight = visit.tensor, use in ("weight", "uncertain")
            if use == "weight" and (tensor.layout == "quantized" or layers.is_codes(visit)):
                raise self._refusal(
                    visit, "is quantized, and a mean of codes is no code", "quantize"
                )
            if not is_weight or tensor.dtype.kind not in ("float", "complex") or visit in counters:
                self.others.append(visit.path)
            elif not isinstance(tensor, Tensor) or tensor.quantizer or tensor.is_meta:
                kind = "meta" if tensor.is_meta else tensor.layout
                raise self._refusal(visit, f"is a {kind} tensor", "convert")
            else:
                self.floats[visit.path], self.visits[visit.path] = tensor, visit

    def spell_as(self, last: Term) -> None:
        """Give its weights their names in `last`, where a prefix is all that differs."""
        new = align(self.floats, last.floats).matches(self.floats)
        self.floats = {new.get(path, path): visit for path, visit in self.floats.items()}
        for old in list(new)[:1]:
            self.notes.append(f"In {self.file}, names such as {old!r} were taken for {new[old]!r}")

    def _refusal(self, visit: Visit, cause: str, step: str) -> UsageError:
        advice = f"Average dense floating-point weights, and {step} the result"
        return UsageError(f"{visit.path!r} {cause}", advice, file=self.file, paths=[visit.path])


def _mean_of(terms: Sequence[Term]) -> Node:
    """The last tree, with each weight replaced by its mean. Its ties stay where all trees agree."""
    last = terms[-1]
    if not last.floats:
        raise UsageError("it has no floating-point weights to average", file=last.file)
    for term in terms[:-1]:
        term.spell_as(last)
    _leave_out_extras(terms)
    columns = [_counterparts(term, last) for term in terms]
    weights = [term.weight for term in terms]
    by_storage: dict[Storage, list[str]] = defaultdict(list)
    for path, tensor in last.floats.items():
        by_storage[tensor.storage].append(path)
    means: dict[str, Tensor] = {}
    for paths in by_storage.values():
        rows = {path: [column[path] for column in columns] for path in paths}
        means |= (
            _of_storages(rows, weights) if _have_one_layout(rows) else _of_tensors(rows, weights)
        )
    return edit(last.tree, [(last.visits[path], means[path]) for path in means])


def _leave_out_extras(terms: Sequence[Term]) -> None:
    """Stale buffers, and a head beside the shared backbone that only one has, are not averaged."""
    owners = Counter(path for term in terms for path in term.floats)
    shared = {path for path in owners if owners[path] == len(terms)}
    backbone = tuple({f"{path.partition('.')[0]}." for path in shared})
    for term in terms:
        tensors = term.floats
        inside = {t.identity: t.nbytes for p, t in tensors.items() if p.startswith(backbone)}
        extras = [p for p in tensors if owners[p] == 1 and tensors[p].identity not in inside]
        if len(backbone) != 1 or sum(tensors[p].nbytes for p in extras) >= sum(inside.values()):
            extras = []
        extras += [p for p in tensors if p not in shared and _STALE.search(p)]
        if extras:
            term.floats = {path: tensors[path] for path in tensors if path not in extras}
            fate = "kept as they are" if term is terms[-1] else "left out"
            term.notes.append(f"Others lack {listing(extras, 4)} of {term.file}, which are {fate}")


def _counterparts(term: Term, last: Term) -> dict[str, Tensor]:
    """Its tensor for each path of `last`. safetensors may have only one of a tensor's names."""
    aliases = {
        tensor.identity: term.floats[path]
        for path, tensor in last.floats.items()
        if path in term.floats
    }
    found: dict[str, Tensor] = {}
    for path, wanted in last.floats.items():
        if tensor := term.floats.get(path) or aliases.get(wanted.identity):
            found[path] = tensor
    taken = {tensor.identity for tensor in found.values()}
    spare = [p for p, v in term.floats.items() if p not in found and v.identity not in taken]
    advice = "Average checkpoints of one model, or choose the model in them with --key"
    if lacking := [path for path in last.floats if path not in found]:
        cause = f"it has no weights for {listing(lacking, 4)}, which {last.file} has"
        raise MismatchError(cause, advice, file=term.file, paths=lacking)
    if spare:
        cause = f"it has weights for {listing(spare, 4)}, which {last.file} lacks"
        raise MismatchError(cause, advice, file=term.file, paths=spare)
    for path, tensor in found.items():
        wanted = last.floats[path]
        if (tensor.shape, tensor.dtype.kind) != (wanted.shape, wanted.dtype.kind):
            cause = f"{path!r} is {_form(tensor)} here, and {_form(wanted)} in {last.file}"
            raise MismatchError(cause, advice, file=term.file, paths=[path])
    return found


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _have_one_layout(rows: dict[str, list[Tensor]]) -> bool:
    """Whether every tree has these views in the same places of one storage."""
    first = next(iter(rows.values()))
    return len({t.storage.nbytes // t.dtype.itemsize for t in first}) == 1 and all(
        (tensor.storage, tensor.dtype) == (reference.storage, reference.dtype)
        and (tensor.offset, tensor.strides) == (row[-1].offset, row[-1].strides)
        and not (tensor.conj or tensor.neg)
        for row in rows.values()
        for tensor, reference in zip(row, first, strict=True)
    )


def _of_storages(rows: dict[str, list[Tensor]], weights: list[float]) -> dict[str, Tensor]:
    """The mean of whole storages keeps every view of them, and reads each from front to back."""
    flat = [
        Tensor.contiguous(t.storage, t.dtype, (t.storage.nbytes // t.dtype.itemsize,))
        for t in next(iter(rows.values()))
    ]
    storage = _mean_storage(next(iter(rows)), flat, weights)
    moved = {row[-1]: replace(row[-1], storage=storage) for row in rows.values()}
    return {path: moved[row[-1]] for path, row in rows.items()}


def _of_tensors(rows: dict[str, list[Tensor]], weights: list[float]) -> dict[str, Tensor]:
    means: dict[str, Tensor] = {}
    earlier: dict[Hashable, str] = {}
    for path, row in rows.items():
        twin = earlier.setdefault(row[-1].identity, path)
        is_tied = twin != path and all(map(same_values, row, rows[twin]))
        storage = means[twin].storage if is_tied else _mean_storage(path, row, weights)
        strides = row_major_strides(row[-1].shape)
        means[path] = replace(
            row[-1], storage=storage, strides=strides, offset=0, conj=False, neg=False
        )
        if is_tied and row[-1] is rows[twin][-1]:
            means[path] = means[twin]
    return means


def _mean_storage(path: str, tensors: list[Tensor], weights: list[float]) -> Storage:
    # A term of weight zero is left out, or an infinity in it would make the mean NaN.
    terms = [
        (Values(tensor), weight) for tensor, weight in zip(tensors, weights, strict=True) if weight
    ]
    dtype, total = tensors[-1].dtype, sum(weights)
    wide = np.complex128 if dtype.kind == "complex" else np.float64

    def compute(*runs: Array) -> Array:
        arrays = [values.decode(run.data, 0) for (values, _), run in zip(terms, runs, strict=True)]
        parts = (
            each.astype(wide) * weight for each, (_, weight) in zip(arrays, terms, strict=True)
        )
        exact = sum(parts, next(parts)) / total
        if min(weights) < 0:  # or an infinity that all have, as in a mask, would become NaN
            agree = reduce(np.logical_and, (each == arrays[0] for each in arrays))
            exact = np.where(agree, arrays[0].astype(wide), exact)
        mean = _narrowed(exact, dtype)
        if any(count_non_finite(mean)):
            is_finite = np.isfinite(mean).reshape(len(arrays[0]), -1).all(axis=1)
            if (reduce(np.logical_and, map(np.isfinite, arrays)) & ~is_finite).any():
                raise UsageError(
                    f"the mean of {path!r} would overflow {dtype}, its dtype in the last source",
                    "Put a source of a wider dtype last",
                    paths=[path],
                )
        return mean

    inputs = [(values.stored, values.itemsize) for values, _ in terms]
    return MappedStorage(inputs, dtype.itemsize, compute, dtype)


def _narrowed(mean: Array, dtype: DType) -> Array:
    if dtype.name == "complex32":
        return mean.view(np.float64).astype(np.float16)
    is_wide = dtype.kind == "complex" or dtype.itemsize == 8
    return mean.astype(dtype.numpy) if is_wide else rounded(mean, dtype)
