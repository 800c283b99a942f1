"""The load planner for `torch.distributed.checkpoint`."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from tensorkeep.api.load import load
from tensorkeep.errors import TensorkeepWarning, listing
from tensorkeep.files.sources import MemorySource


class LoadPlanner(DefaultLoadPlanner):
    """Stock's planner, except that values other than tensors are read by `tensorkeep.load`.

    It warns of saved optimizer state that the target has no place for, which stock skips silently.

    Args:
        weights_only: As for `tensorkeep.load`.
        allow: Classes and functions that the values may use.
    """

    def __init__(
        self,
        flatten_state_dict: bool = True,
        flatten_sharded_tensors: bool = True,
        allow_partial_load: bool = False,
        *,
        weights_only: bool | None = None,
        allow: Any = (),
    ) -> None:
        super().__init__(flatten_state_dict, flatten_sharded_tensors, allow_partial_load)
        self._trust = {"weights_only": weights_only, "allow": allow}

    def create_local_plan(self) -> LoadPlan:
        plan = super().create_local_plan()
        assert self.metadata
        if lost := _optimizer_state_left_out(self.metadata.state_dict_metadata, self.state_dict):
            warnings.warn(
                f"the saved optimizer state {listing(lost, 3)} is not loaded, because the target "
                "has no tensors to hold it, as in an optimizer that has not taken a step. Get the "
                "target from torch.distributed.checkpoint.state_dict.get_state_dict, or use "
                "tensorkeep.Checkpointer",
                TensorkeepWarning,
                stacklevel=2,
            )
        return plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        *steps, last = self.mappings[name] if self.flatten_state_dict else (name,)
        holder: Any = self.original_state_dict
        for step in steps:
            holder = holder[step]
        holder[last] = load_value(name, value.getvalue(), **self._trust)


def _optimizer_state_left_out(saved: Iterable[str], target: Mapping[str, Any]) -> list[str]:
    """Only for parameters that the target's groups list, since other ranks may hold the rest."""
    listed: set[str] = set()
    for name, value in target.items():
        optimizer, found, setting = f".{name}".rpartition(".param_groups.")
        owner, _, last = setting.rpartition(".")
        if found and last == "params" and isinstance(value, list | tuple):
            listed.update(f"{optimizer}.state.{parameter}" for parameter in value)
        elif found and not owner.isdigit():  # flattened, with settings under each parameter's name
            listed.add(f"{optimizer}.state.{owner}")
    absent = (name for name in saved if name not in target)
    return [name for name in absent if not listed.isdisjoint(_ancestors(f".{name}"))]


def _ancestors(path: str) -> list[str]:
    return [path[:at] for at, character in enumerate(path) if character == "."]


def load_value(name: str, data: bytes, **trust: Any) -> Any:
    source: Any = MemorySource(data, f"the value {name!r}")
    return load(source, **trust)
