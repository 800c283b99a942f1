"""Leaves the large tensors of a saved optimizer in their file, until they have somewhere to go."""

from __future__ import annotations

import copy
from typing import Any

import torch

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.formats.document import Document
from tensorkeep.training.live.copy import Saved, dtype_of, read, read_tensor


class Unread:
    """A meta tensor stands in for each, so that every check can treat it as a live one."""

    def __init__(self) -> None:
        self._nodes: dict[torch.Tensor, Tensor] = {}

    def saved(self, tensor: torch.Tensor) -> Saved:
        """Where the values of `tensor` are."""
        return self._nodes.get(tensor, tensor)

    def read_rest(self, state: Any, document: Document | None, allow: Any, *, lazily: bool) -> Any:
        """`state` is part of the tree of `document`, or live except for its parameters' tensors."""
        places = _places(state, scalars=not document) if lazily or not document else []
        if places:
            inner = {key: copy.copy(value) for key, value in state["state"].items()}
            for key, name, _ in places:
                inner[key][name] = None
            state = {**state, "state": inner}
        if document:
            state = read(state, document, allow, weights_only=True)
        made: dict[Tensor, torch.Tensor] = {}
        for key, name, node in places:
            if node not in made:
                made[node] = self._stand_in(node) if lazily and node.shape else read_tensor(node)
            state["state"][key][name] = made[node]
        return state

    def _stand_in(self, node: Tensor) -> torch.Tensor:
        made = torch.empty_strided(node.shape, node.strides, dtype=dtype_of(node), device="meta")
        self._nodes[made] = node
        return made


def _places(state: Any, *, scalars: bool) -> list[tuple[Any, Any, Tensor]]:
    """Of the plain tensors directly in a parameter's state. Scalars are best read all at once."""
    if not (is_optimizer_state(state) and isinstance(state["state"], dict)):
        return []
    listed = {key for group in state["param_groups"] for key in group["params"]}
    return [
        (key, name, value)
        for key, entries in state["state"].items()
        if key in listed and isinstance(entries, dict)
        for name, value in entries.items()
        if _is_plain(value) and (scalars or value.shape)
    ]


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and not (
        value.quantizer or value.is_meta or value.attributes or value.parameter or value.array
    )
