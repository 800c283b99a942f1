"""Finds the tensors of quantized layers, whose kernels need each in the dtype that it has."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from tensorkeep.analysis.classify import LONGEST_NAME
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.children import WRAPPER_SUBCLASS
from tensorkeep.core.tree.nodes import Call, Global, Node, is_tensor
from tensorkeep.core.tree.paths import Visit

_DEEPEST_PART = 8  # steps below its layer; a key of endless dots must not take quadratic time
_WEIGHT = re.compile(r"weight|^(W_q|qdata|trellis|Qidxs)$")
_SCALE = re.compile(r"scale|zero|absmax|amax|quant|code|offset|alpha|^(lut|s)$", re.IGNORECASE)
# These are spared even alone, since their weight may be in another shard.
_ONLY_IN_QUANTIZED_LAYERS = re.compile(
    r"\w*(weight|input|output)_(global_)?scale(_inv|_2|_ub)?|[qkv]_scale|kv_scale|SCB"
    r"|scale_(weight|input)|\w*zero_points?|(nested_)?(absmax|quant_map)|_?amax"
)
# bitsandbytes can pack its codes into floating-point words, so only these parts give them away.
_PARTS_OF_A_WEIGHT = ("absmax", "quant_map", "quant_state")


class QuantizedLayers:
    """A layer is quantized if its weight is stored as integers or in eight bits or fewer."""

    def __init__(self, visits: Sequence[Visit]) -> None:
        self._codes: set[str] = set()  # the paths of the stored weights
        self._layers: set[str] = set()  # in which such a tensor is the weight
        self._suspects: set[str] = set()  # in which it may as well be a mask or an image
        self._torch_layers: set[str] = set()  # whose kernels take the bias only in float32
        for visit in visits:
            if is_tensor(visit.value):
                self._learn(visit)

    def is_codes(self, visit: Visit) -> bool:
        """Whether it is the stored weight of such a layer."""
        return _outer_path(visit) in self._codes

    def layer_of(self, visit: Visit) -> str | None:
        """The path of the quantized layer that needs this tensor as it is, if one does."""
        path = _outer_path(visit)
        layer, _, name = path.rpartition(".")
        name = name[:LONGEST_NAME]
        for branch in islice(_branches(path), _DEEPEST_PART):
            owner, _, step = branch.rpartition(".")
            if branch in self._codes or (owner in self._layers and "quant" in step.lower()):
                return owner
        if layer in self._torch_layers and (name in ("scale", "bias") or name.isdigit()):
            return layer
        is_plain = name.endswith(("weight", "bias"))
        is_part = (
            (layer in self._layers and not is_plain)
            or (layer in self._suspects and _SCALE.search(name))
            or _ONLY_IN_QUANTIZED_LAYERS.fullmatch(name)
        )
        return layer if is_part else None

    def _learn(self, visit: Visit) -> None:
        tensor, path = visit.tensor, _outer_path(visit)
        layer, _, name = path.rpartition(".")
        if name == "zero_point" or (tensor.dtype.kind == "quantized" and name.isdigit()):
            self._torch_layers.add(layer)
        for part in _PARTS_OF_A_WEIGHT:
            weight, found, _ = f"{path}.".partition(f".{part}.")
            if found and "weight" in weight.rpartition(".")[2]:
                self._codes.add(weight)
        # Deeper inside a subclass are such things as the ranks of a DTensor's mesh.
        is_data = path == visit.path or (visit.parent and _is_subclass(visit.parent.value))
        if not (is_data and _may_be_codes(tensor)):
            return
        is_narrow_float = tensor.dtype.kind == "float"
        if is_narrow_float or path != visit.path:
            self._codes.add(path)
        if layer.rpartition(".")[2] == "weight":  # which was flattened into its parts
            self._codes.add(layer)
        if _WEIGHT.search(name[:LONGEST_NAME]) and tensor.shape:
            self._codes.add(path)
            self._layers.add(layer)
        if is_narrow_float or len(tensor.shape) > 1:
            self._suspects.add(layer)


def _may_be_codes(tensor: AnyTensor) -> bool:
    kind, size = tensor.dtype.kind, tensor.dtype.itemsize
    return (
        kind in ("quantized", "bits")
        or (kind == "float" and size == 1)
        or (kind == "int" and size < 8)
    )


def _outer_path(visit: Visit) -> str:
    """A subclass that wraps tensors, as those of torchao do, is one tensor with one path."""
    path, step = visit.path, visit.parent
    while step:
        path = step.path if _is_subclass(step.value) else path
        step = step.parent
    return path


def _is_subclass(node: Node) -> bool:
    if type(node) is not Call or type(node.callee) is not Global:
        return False
    return node.how == "subclass" or node.callee == WRAPPER_SUBCLASS


def _branches(path: str) -> Iterator[str]:
    yield path
    while "." in path:
        path = path.rpartition(".")[0]
        yield path
