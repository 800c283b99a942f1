"""Reads, for each DTensor of a live object, only the saved shards that overlap this rank's.

Most stay in their files until the load of their model or optimizer copies them into place. The
rest go to code that expects a DTensor, and so are read into new ones first.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.distributed.planner import LoadPlanner
from tensorkeep.distributed.reader import Reader
from tensorkeep.errors import FormatError
from tensorkeep.frameworks.torch import to_torch
from tensorkeep.training.live.shards import local_parts
from tensorkeep.training.model.dry_run import call_leniently
from tensorkeep.training.optimizer.internals import PRE_HOOKS, innermost
from tensorkeep.training.stores.devices import parameters_of


def read_shards(
    reader: Reader, entries: dict[str, Node], objects: Mapping[str, Any], saved: dict[str, Node]
) -> dict[str, torch.Tensor]:
    """This rank's part of each tensor that needs a new DTensor, by its name in `entries`."""
    names = {id(node): name for name, node in entries.items()}
    in_place = {name: set(map(id, _filled_in_place(owner))) for name, owner in objects.items()}
    shards = {
        names[id(node)]: torch.empty_like(like.detach(), dtype=to_torch(node.dtype))
        for name, owner in objects.items()
        for node, like in _counterparts(owner, saved[name])
        if isinstance(like, DTensor) and type(node) is Tensor and node.shape == like.shape
        if id(node) in names and not (id(like) in in_place[name] and _can_stream(node, like))
    }
    if shards:
        planner = LoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(shards, reader.read_metadata())
        reader.read_data(planner.create_local_plan(), planner)
    return shards


def _filled_in_place(owner: Any) -> list[torch.Tensor]:
    """A model's tensors, or the parameters whose state an optimizer's load streams."""
    if isinstance(owner, torch.nn.Module):
        return [*owner.parameters(), *owner.buffers()]
    if isinstance(owner, torch.optim.Optimizer) and not vars(innermost(owner)).get(PRE_HOOKS):
        return parameters_of(owner)
    return []


def _can_stream(node: Tensor, like: DTensor) -> bool:
    try:
        return local_parts(like, node) is not None
    except FormatError:  # its shards are of a class that only torch can read
        return False


def _counterparts(owner: Any, saved: Node) -> Iterator[tuple[Node, Any]]:
    """Pairs of a saved value and a live one whose sharding it should get."""
    if isinstance(owner, torch.optim.Optimizer):
        state = saved.get("state", {}) if isinstance(saved, dict) else {}
        for index, parameter in enumerate(parameters_of(owner)):
            yield from ((node, parameter) for node in state.get(index, {}).values())
        return
    if isinstance(owner, torch.nn.Module):
        pairs = [(saved, call_leniently(owner.state_dict, keep_vars=True))]
    else:
        pairs = [(saved, owner.state_dict() if hasattr(owner, "state_dict") else None)]
    while pairs:
        node, live = pairs.pop()
        if isinstance(node, dict) and isinstance(live, Mapping):
            pairs += [(value, live.get(key)) for key, value in node.items()]
        elif isinstance(node, list | tuple) and isinstance(live, list | tuple):
            pairs += zip(node, live, strict=False)
        else:
            yield node, live
