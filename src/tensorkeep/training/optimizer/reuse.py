"""Which of an optimizer's state tensors can be overwritten, so that a restore needs no new ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tensorkeep.training.live.meta import is_strided
from tensorkeep.training.live.subclasses import inner_tensors, is_dtensor
from tensorkeep.training.live.walk import walk_state


class Reuse:
    """A tensor is free if nothing else that matters lies in its memory."""

    def __init__(
        self, live: Mapping[Any, Any], saved: Mapping[Any, Any], parameters: Iterable[torch.Tensor]
    ) -> None:
        self._live = live
        self._uses = Counter(start for _, each in tensors_in(live) for start in _starts(each))
        self._sources = {start[0] for _, each in tensors_in(saved) for start in _starts(each)}
        others = [each for parameter in parameters for each in (parameter, parameter.grad)]
        self._model = {start[0] for each in others if each is not None for start in _starts(each)}

    def free_tensors(self, parameter: torch.Tensor, saved: Any) -> dict[str, torch.Tensor]:
        """By their paths in the parameter's state, of which `saved` is the replacement."""
        sources = dict(tensors_in(saved))
        return {
            path: tensor
            for path, tensor in tensors_in(self._live.get(parameter))
            if path in sources and self._is_free(tensor, sources[path])
        }

    def _is_free(self, tensor: torch.Tensor, source: torch.Tensor) -> bool:
        starts = _starts(tensor)
        if not starts or tensor.requires_grad or tensor.is_inference():
            return False
        if any(self._uses[start] > 1 or start[0] in self._model for start in starts):
            return False
        # A state dict in memory may hold the optimizer's own tensors, perhaps in another order.
        is_its_own_source = starts == _starts(source) and layout(tensor) == layout(source)
        return is_its_own_source or self._sources.isdisjoint(storage for storage, _ in starts)


def layout(tensor: Any, dtype: torch.dtype | None = None) -> object:
    """Equal for two tensors if copying the one's memory into the other's is all that it takes."""
    facts = [type(tensor), tensor.shape, dtype or tensor.dtype]
    if is_dtensor(tensor):
        return [*facts, tensor.device_mesh, tensor.placements]
    if is_strided(tensor):
        return [*facts, tensor.stride()]
    if not hasattr(tensor, "__tensor_flatten__"):
        return object()
    return [*facts, tensor.__tensor_flatten__(), [layout(each) for each in inner_tensors(tensor)]]


def tensors_in(state: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for keys, value in walk_state(state):
        if isinstance(value, torch.Tensor):
            names = ("parameter" if isinstance(key, torch.Tensor) else str(key) for key in keys)
            yield ".".join(names), value


def _starts(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The storage and the offset of each tensor inside it."""
    parts = [] if is_lazy(tensor) else filter(is_strided, inner_tensors(tensor))
    return [(part.untyped_storage()._cdata, int(part.storage_offset())) for part in parts]
