"""Tells the numpy arrays that are a model's weights from those that are data."""

from __future__ import annotations

import re

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node, is_tensor
from tensorkeep.core.tree.paths import Visit

# As torch, Keras, Flax and Caffe2 name a layer's matrix and its bias.
_MATRIX = re.compile(r"(^|[._/])(weight|kernel|embeddings?|w\d*)(_\w+|:0)?$|/weights(:0)?$", re.I)
_BIAS = re.compile(r"(^|[./])bias(es)?(:0)?$")
_MODEL = re.compile(r"(.*[._])?(model|state_dict|params)|(model_)?weights|blobs|variables")
_LONGEST_KEY = 300  # that is worth a regular expression's time
_DEEPEST_LAYER = 16


def is_array(node: Node) -> bool:
    return type(node) is Tensor and node.array is not None


class ArrayWeights:
    """The visits of arrays that lie beside a layer's matrix or bias, or in a model's branch."""

    def __init__(self) -> None:
        self._has_layer: dict[int, bool] = {}

    def __contains__(self, visit: Visit) -> bool:
        holder = visit.child.holder
        if visit.child.role not in ("entry", "item") or "_extra_state" in visit.path:
            return False
        if id(holder) not in self._has_layer:
            entries = holder.items() if isinstance(holder, dict) else ()
            self._has_layer[id(holder)] = any(_is_of_layer(*entry) for entry in entries)
        return self._has_layer[id(holder)] or _is_in_model(visit)


def _is_of_layer(key: Node, value: Node) -> bool:
    if type(key) is not str or not is_tensor(value):
        return False
    key = key[-_LONGEST_KEY:]
    return bool(_BIAS.search(key) or (len(value.shape) > 1 and _MATRIX.search(key)))


def _is_in_model(visit: Visit) -> bool:
    """Only through plain containers: what an object under such a name holds is its own affair."""
    branch = visit.parent
    while branch and visit.depth - branch.depth <= _DEEPEST_LAYER:
        if not isinstance(branch.value, dict | list | tuple):
            return False
        if _MODEL.fullmatch((branch.child.name or "")[-_LONGEST_KEY:]):
            return True
        branch = branch.parent
    return False
