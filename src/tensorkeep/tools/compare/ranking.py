"""Puts the changes that matter to a model first."""

from __future__ import annotations

from tensorkeep.core.roles.classify import USES, classify
from tensorkeep.core.roles.counters import Counters
from tensorkeep.core.tree.nodes import Node, is_tensor
from tensorkeep.tools.compare.distance import TensorDistance
from tensorkeep.tools.compare.trees import Comparison, ItemsByPath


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
