"""Values that stand for torch's where torch is not used, and that save as what they stand for."""

from __future__ import annotations

from typing import Any

from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.nodes import Node


class StandIn:
    _node: Node

    def _saved_as_(self) -> Node:
        return self._node

    def _standing_for_(self, node: Node) -> Any:
        self._node = node
        return self


class TorchName(StandIn, str):
    """A dtype, device, layout, quantization scheme or version, as text."""


class TorchSize(StandIn, tuple[int, ...]):
    """A `torch.Size`."""


class MetaArray(StandIn):
    """A meta tensor under numpy, which has no arrays without values."""

    def __init__(self, tensor: AnyTensor) -> None:
        self._node = tensor
        self.dtype = tensor.dtype.numpy
        self.shape = tensor.shape

    def __repr__(self) -> str:
        return f"<meta array {self.dtype}{list(self.shape)}>"
