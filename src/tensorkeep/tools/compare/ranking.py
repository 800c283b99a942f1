"""Puts the changes that matter to a model first."""

from __future__ import annotations

from tensorkeep.core.roles.classify import USES, classify
from tensorkeep.core.tree.nodes import Node
from tensorkeep.tools.compare.distance import TensorDistance
from tensorkeep.tools.compare.trees import Comparison, ItemsByPath


def ranked(found: Comparison, tree: Node, items: ItemsByPath) -> Comparison:
    """Weights, then optimizer state, then the rest, each by relative change.

    Counters and random state are integers, whose norms mean nothing, so they come last.
    """
    if not any(gap.different for gap in found.tensors):
        return found
    uses = {used.visit.path: USES.index(used.use) for used in classify(tree)}
    integers = {
        item.path
        for item in items.values()
        if item.content.kind == "tensor" and item.content.value.dtype.kind in ("int", "bool")
    }

    def rank(gap: TensorDistance) -> tuple[bool, bool, int, float]:
        use = uses.get(gap.path, len(USES))
        return not gap.different, gap.path in integers, use, -gap.relative_change

    tensors = sorted(found.tensors, key=rank)
    places = {gap.path: at for at, gap in enumerate(tensors)}
    last = len(places)
    differences = sorted(
        found.differences, key=lambda d: places.get(d.path, last) if d.kind == "values" else last
    )
    return Comparison(differences, tensors)
