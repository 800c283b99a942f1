"""Reads, for each DTensor of a live object, only the saved shards that overlap this rank's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.distributed.planner import LoadPlanner
from tensorkeep.distributed.reader import Reader
from tensorkeep.frameworks.torch.dtypes import to_torch
from tensorkeep.training.stores.devices import parameters_of


def read_shards(
    reader: Reader, entries: dict[str, Node], objects: Mapping[str, Any], saved: dict[str, Node]
) -> dict[str, torch.Tensor]:
    """This rank's part of each tensor that will go into a DTensor, by its name in `entries`."""
    names = {id(node): name for name, node in entries.items()}
    shards = {
        names[id(node)]: torch.empty_like(like.detach(), dtype=to_torch(node.dtype))
        for name, owner in objects.items()
        for node, like in _counterparts(owner, saved[name])
        if isinstance(like, DTensor) and type(node) is Tensor and node.shape == like.shape
        if id(node) in names
    }
    if shards:
        planner = LoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(shards, reader.read_metadata())
        reader.read_data(planner.create_local_plan(), planner)
    return shards


def _counterparts(owner: Any, saved: Node) -> Iterator[tuple[Node, Any]]:
    """Pairs of a saved value and a live one whose sharding it should get."""
    if isinstance(owner, torch.optim.Optimizer):
        state = saved.get("state", {}) if isinstance(saved, dict) else {}
        for index, parameter in enumerate(parameters_of(owner)):
            yield from ((node, parameter) for node in state.get(index, {}).values())
        return
    pairs = [(saved, owner.state_dict() if hasattr(owner, "state_dict") else None)]
    while pairs:
        node, live = pairs.pop()
        if isinstance(node, dict) and isinstance(live, Mapping):
            pairs += [(value, live.get(key)) for key, value in node.items()]
        elif isinstance(node, list | tuple) and isinstance(live, list | tuple):
            pairs += zip(node, live, strict=False)
        else:
            yield node, live
