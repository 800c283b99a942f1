"""The flat entries of a sharded checkpoint: their names, which rank stores each, and their copies.

Entries get the names that stock's planner would give them. That flattening forgets integer keys,
empty dicts and a state dict's `_metadata`, so the containers are kept too, as an *outline*: the
same nesting, with each entry's name in its place.
"""

from __future__ import annotations

import io
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint._dedup_save_plans import dedup_save_plans
from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_global_save_plan,
)
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from tensorkeep.api.save import save
from tensorkeep.core.tree.copier import Copier, Steps
from tensorkeep.core.tree.nodes import Global, Node, Table
from tensorkeep.distributed.writer import capture_shard
from tensorkeep.errors import CorruptError, UnsavableError
from tensorkeep.frameworks.torch.digest import tensor_digests, value_digest
from tensorkeep.sharded.assembly import Chunk, coverage_fault
from tensorkeep.training import OWN_KEY
from tensorkeep.training.background import Snapshots
from tensorkeep.training.live.walk import PLAIN_CONTAINERS, Items, items_of, walk_state
from tensorkeep.training.stores.devices import parameters_of
from tensorkeep.training.stores.state import plain_tree

KeyPath = tuple[str | int, ...]


def is_sharded(value: object) -> bool:
    """Whether each rank has a part of it, as of a DTensor."""
    return hasattr(type(value), "__create_write_items__") or isinstance(value, ShardedTensor)


class Entries:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.paths: dict[str, KeyPath] = {}

    def add(self, path: KeyPath, value: Any) -> str:
        """Add `value` whole, and return its name."""
        while (name := ".".join(map(str, path))) in self.values:  # such as the keys 1 and "1"
            path = (*path[:-1], f"{path[-1]}_")
        self.values[name], self.paths[name] = value, path
        return name

    def spread(self, path: KeyPath, state: Any, holders: tuple[int, ...] = ()) -> Any:
        """Add the parts of `state`, and return its outline."""
        # Our own records are many small dicts, which no other reader looks for one by one.
        if path[-1] == OWN_KEY or id(state) in holders or not _is_spread(state):
            return self.add(path, state)
        holders = (*holders, id(state))
        if not isinstance(state, dict):
            parts = (self.spread((*path, at), part, holders) for at, part in enumerate(state))
            return type(state)(parts)
        outline = type(state)()
        for key, part in state.items():
            outline[key] = self.spread((*path, str(key)), part, holders)
        if type(state) is OrderedDict:
            vars(outline).update(vars(state))
        return outline


def filled(outline: Any, entries: Mapping[str, Any]) -> Any:
    """The state that was spread."""
    return _Filler(entries).copy([outline])[0]


class _Filler(Copier):
    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__()
        self._entries = entries

    def container(self, node: Any) -> Steps:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        parts = []
        for key in keys:
            if type(part := node[key]) is str and part not in self._entries:
                raise CorruptError(f"it lacks its entry {part!r:.200}")
            parts.append(self._entries[part] if type(part) is str else (yield part))
        made = type(node)(zip(keys, parts, strict=True) if isinstance(node, dict) else parts)
        if type(node) is OrderedDict:
            vars(made).update(vars(node))
        return self.copies.setdefault(id(node), made)


def _is_spread(state: Any) -> bool:
    if type(state) in (dict, OrderedDict):
        return all(type(key) in (str, int) for key in state)
    if type(state) is list:
        return _holds(state, lambda part: isinstance(part, torch.Tensor | Mapping))
    return type(state) is tuple and _holds(state, is_sharded)


def _holds(sequence: Any, wanted: Callable[[Any], bool]) -> bool:
    def items(value: Any) -> Items | None:
        return items_of(value) if type(value) in PLAIN_CONTAINERS else None

    return any(wanted(value) for _, value in walk_state(sequence, items, once=True))


class Fingerprint(NamedTuple):
    identity: str  # equal on the ranks whose state is one and the same, or parts of one
    unsharded: str = ""  # of the whole parameters beside sharded ones, which are stored only once


def fingerprint(owner: object, state: Any) -> Fingerprint:
    entries = Entries()
    entries.spread(("",), state)
    values = list(entries.values.values())
    layout = [
        (name, str(value.dtype), tuple(value.shape)) if isinstance(value, torch.Tensor) else name
        for name, value in entries.values.items()
    ]
    # Not a module's buffers: DDP lets them drift until its next forward pass takes rank 0's.
    parameters = parameters_of(owner)
    whole = [p for p in parameters if not (is_sharded(p) or is_lazy(p))]
    if sharded := [value for value in values if is_sharded(value)]:
        meshes = {value.device_mesh for value in sharded if isinstance(value, DTensor)}
        # Pipeline stages look alike, but are on different ranks.
        first_rank = min((int(mesh.mesh.min()) for mesh in meshes), default=0)
        return Fingerprint(value_digest((layout, first_rank)), value_digest(tensor_digests(whole)))
    if isinstance(owner, torch.optim.Optimizer):
        whole += [value for value in values if isinstance(value, torch.Tensor)]
    return Fingerprint(value_digest((layout, tensor_digests(whole) if parameters else state)))


def homes_of(own: Mapping[str, Fingerprint], every: list[dict[str, Fingerprint]]) -> dict[str, int]:
    """For each name, the lowest rank that has the same as this one."""
    homes = {}
    for name, mine in own.items():
        found = {rank: theirs[name] for rank, theirs in enumerate(every) if name in theirs}
        alike = [rank for rank in found if found[rank].identity == mine.identity]
        if len({found[rank] for rank in alike}) > 1:
            raise UnsavableError(
                f"{name!r} has sharded parameters, and others that differ between the ranks",
                "Shard those too, or save their layers as an object of their own",
            )
        homes[name] = alike[0]
    return homes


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
