"""`average`: the mean of the weights of several checkpoints, in any mix of formats."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, count_text, listed, size_text, table
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Node
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.errors import UsageError, about, listing
from tensorkeep.files.places import Place, StorageOptions, path_of, resolve
from tensorkeep.formats.document import Document
from tensorkeep.tools.compare.tensors import lost_ties
from tensorkeep.tools.rewrite import Rewrite, RewriteReport
from tensorkeep.tools.transforms.mean import Term, mean_of
from tensorkeep.tools.transforms.optimizers import OptimizerState
from tensorkeep.tools.transforms.state_dicts import without_modules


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
    places = (
        [] if path_of(sources) is not None else [resolve(each, storage_options) for each in sources]
    )
    if not places:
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
        terms = list(map(_term, documents, trees, factors))
        tree, averaged = mean_of(terms)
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
            sources=[document.name for document in documents],
            weights=[factor / sum(factors) for factor in factors],
            file_bytes=job.nbytes,
            averaged=averaged,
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


def _term(document: Document, tree: Node, weight: float) -> Term:
    with about(document.name):
        return Term(document.name, OptimizerState(tree).removed().tree, weight)
