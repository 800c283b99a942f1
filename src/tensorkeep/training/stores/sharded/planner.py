"""One rank's part of a sharded checkpoint, copied so that training can go on."""

from __future__ import annotations

import io
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint._dedup_save_plans import dedup_save_plans
from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_global_save_plan,
)
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from tensorkeep.api.save import save
from tensorkeep.core.tree.nodes import Global, Node, Table
from tensorkeep.distributed.writer import capture_shard
from tensorkeep.errors import UnsavableError
from tensorkeep.sharded.assembly import Chunk, coverage_fault
from tensorkeep.training.stores.sharded.flatten import Entries, is_sharded
from tensorkeep.training.stores.snapshot import Snapshots
from tensorkeep.training.stores.weights_only import plain_tree


class SnapshotPlanner(DefaultSavePlanner):
    """Plans and copies when it is made. Afterwards it touches nothing that is live."""

    def __init__(self, entries: Entries, snapshots: Snapshots) -> None:
        super().__init__()
        tensors = {name: value for name, value in entries.values.items() if _is_shard(name, value)}
        stock = DefaultSavePlanner(flatten_state_dict=False)
        stock.set_up_planner({name: tensors.get(name) for name in entries.values})
        self._plan = replace(stock.create_local_plan(), planner_data=entries.paths)
        rest = plain_tree({k: v for k, v in entries.values.items() if k not in tensors})
        _refuse_hidden_shards(rest)
        trees = [
            rest[item.index.fqn]
            if item.type is WriteItemType.BYTE_IO
            else capture_shard(item.index.fqn, stock.lookup_object(item.index))
            for item in self._plan.items
        ]
        indices = (item.index for item in self._plan.items)
        self._copies = dict(zip(indices, snapshots.take(trees), strict=True))

    def copies_of(self, names: Container[str]) -> list[tuple[str, Node]]:
        return [(index.fqn, tree) for index, tree in self._copies.items() if index.fqn in names]

    def set_value(self, name: str, value: int) -> None:
        """Replace a value that was planned, if this rank is the one that writes it."""
        self._copies.update({index: value for index in self._copies if index.fqn == name})

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        pass

    def create_local_plan(self) -> SavePlan:
        return self._plan

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """As stock's, whose check for overlaps may compare every pair of a tensor's shards."""
        plans, metadata = create_default_global_save_plan(dedup_save_plans(all_plans))
        for name, entry in metadata.state_dict_metadata.items():
            if isinstance(entry, TensorStorageMetadata):
                chunks = [Chunk(each.offsets, each.sizes) for each in entry.chunks]
                if fault := coverage_fault(entry.size, [c for c in chunks if 0 not in c.sizes]):
                    raise UnsavableError(f"tensor {name!r} cannot be saved: {fault}", paths=[name])
        paths = {name: path for plan in all_plans[::-1] for name, path in plan.planner_data.items()}
        return plans, replace(metadata, planner_data=paths)

    def resolve_data(self, write_item: WriteItem) -> Any:
        tree = self._copies[write_item.index]
        if write_item.type is not WriteItemType.BYTE_IO:
            return tree
        save(tree, buffer := io.BytesIO())
        return buffer


def _is_shard(name: str, value: Any) -> bool:
    """Whether it is stored as a tensor. Anything else is stored as a value, which keeps more."""
    if is_sharded(value) and any(p.is_partial() for p in getattr(value, "placements", ())):
        raise UnsavableError(f"tensor {name!r} awaits a reduction", "Redistribute it first")
    return is_sharded(value) or (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta or value.requires_grad)
        and not vars(value)
    )


def _refuse_hidden_shards(values: dict[str, Node]) -> None:
    for name, tree in values.items():
        others = Table.of(tree).others
        if any(type(o) is Global and o.name in ("DTensor", "ShardedTensor") for o in others):
            raise UnsavableError(
                f"{name!r} holds a sharded tensor, of which only one rank's part would be saved",
                "Keep such tensors in plain dicts, lists and tuples",
            )
