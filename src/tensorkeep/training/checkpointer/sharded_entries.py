"""The flat entries of a sharded checkpoint: their names, which rank stores each, and their copies.

Entries get the names that stock's planner would give them. That flattening forgets integer keys,
empty dicts and a state dict's `_metadata`, so the containers are kept too, as an *outline*: the
same nesting, with each entry's name in its place.
"""

from __future__ import annotations

import hashlib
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

from tensorkeep.api.save import save
from tensorkeep.core.tree.copier import Copier, Steps
from tensorkeep.core.tree.nodes import Node, expect, expect_dict, expect_sequence
from tensorkeep.distributed.objects import holds_sharded_tensor
from tensorkeep.distributed.storage import capture_shard, repeats_values
from tensorkeep.errors import CorruptError, UnsavableError
from tensorkeep.frameworks.torch.digest import digests_of
from tensorkeep.runs.header import DROPPED
from tensorkeep.sharded.assembly import Chunk, coverage_fault
from tensorkeep.training import OWN_KEY
from tensorkeep.training.background import Snapshots
from tensorkeep.training.checkpointer.state import plain_tree
from tensorkeep.training.live import PLAIN_CONTAINERS, Items, items_of, walk_state
from tensorkeep.training.ranks import Ranks

KeyPath = tuple[str | int, ...]


def is_sharded_tensor(value: object) -> bool:
    """Whether each rank has a part of it, as of a DTensor."""
    return hasattr(type(value), "__create_write_items__") or isinstance(value, ShardedTensor)


class Entries:
    """Values by their flat names, and the path in the nested state that each name stands for."""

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


def from_outline(outline: Any, entries: Mapping[str, Any]) -> Any:
    """The state that `spread` took apart, from its outline and its entries."""
    return expect(_Filler(entries).copy([outline]), list, "an outline")[0]


class _Filler(Copier):
    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__()
        self._entries = entries
        self._dropped = set(entries.get(DROPPED, ()))

    def container(self, node: Any) -> Steps:
        keys = list(node if isinstance(node, dict) else range(len(node)))
        keys = [key for key in keys if type(node[key]) is not str or node[key] not in self._dropped]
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
    return type(state) is tuple and _holds(state, is_sharded_tensor)


def _holds(sequence: Any, wanted: Callable[[Any], bool]) -> bool:
    def items(value: Any) -> Items | None:
        return items_of(value) if type(value) in PLAIN_CONTAINERS else None

    return any(wanted(value) for _, value in walk_state(sequence, items, once=True))


class Placement(NamedTuple):
    """Which ranks store an object's state for this one."""

    home: int  # the lowest rank that has the same object
    exceptions: dict[int, int]  # for the entries that differ from the home's, by position


class _ObjectDigests(NamedTuple):
    """What the ranks compare to tell whether they have the same object."""

    identity: str  # equal on the ranks that have the same object, or parts of the same
    whole_parameters: str  # of the parameters that are not sharded, if others are
    rest: str  # of the other entries, such as buffers, which may differ between replicas


def placements(
    states: dict[str, Any], objects: Mapping[str, Any], ranks: Ranks
) -> dict[str, Placement]:
    """Compare the ranks' states, so that what is equal is stored once and nothing else is lost."""
    with ranks.all_or_none():
        flat = {name: _flattened(name, state) for name, state in states.items()}
        digests = _digests({name: entries for name, (_, entries) in flat.items()})
        compared = {
            name: _object_digests(objects.get(name), *flat[name], digests[name]) for name in flat
        }
    every = ranks.gather({name: own for name, (own, _) in compared.items()})
    replicas = {
        name: {
            rank: theirs[name]
            for rank, theirs in enumerate(every)
            if name in theirs and theirs[name].identity == own.identity
        }
        for name, (own, _) in compared.items()
    }
    # A digest for each entry is much to send, so that is done only for objects that differ.
    differing = [name for name, found in replicas.items() if len(set(found.values())) > 1]
    rests = ranks.gather({name: compared[name][1] for name in differing})
    found = {name: Placement(min(replicas[name]), {}) for name in states}
    with ranks.all_or_none():
        for name in differing:
            if len({each.whole_parameters for each in replicas[name].values()}) > 1:
                raise UnsavableError(
                    f"{name!r} has sharded parameters, and others that differ between the ranks",
                    "Shard those too, or save their layers as an object of their own",
                )
            for at, digest in compared[name][1].items():
                holder = next(rank for rank in replicas[name] if rests[rank][name][at] == digest)
                if holder != found[name].home:
                    found[name].exceptions[at] = holder
    return found


def _parameter_test(model: torch.nn.Module) -> Callable[[str], bool]:
    """Tells the name of a parameter's entry by its last part, which no wrapper changes."""
    names = {name.rpartition(".")[2] for name, _ in model.named_parameters(remove_duplicate=False)}
    return lambda entry: entry.rpartition(".")[2] in names


def _flattened(name: str, state: Any) -> tuple[Any, dict[str, Any]]:
    entries = Entries()
    return entries.spread((name,), state), entries.values


def _digests(objects: dict[str, dict[str, Any]]) -> dict[str, dict[str, str]]:
    """A digest of each object's entries that are not sharded, taken in one pass."""
    whole = {
        # In a dict, so that more than its bits counts, and an error has its name.
        (name, key): value if _is_stored_as_tensor(key, value) else {key: value}
        for name, entries in objects.items()
        for key, value in entries.items()
        if not is_sharded_tensor(value)
    }
    digests: dict[str, dict[str, str]] = {name: {} for name in objects}
    for (name, key), digest in zip(whole, digests_of(whole.values()), strict=True):
        digests[name][key] = digest
    return digests


def _object_digests(
    owner: object, outline: Any, entries: dict[str, Any], digests: dict[str, str]
) -> tuple[_ObjectDigests, dict[int, str]]:
    """What ranks compare to find replicas, and the other entries' digests by position."""
    sharded = [value for key, value in entries.items() if key not in digests]
    if isinstance(owner, torch.nn.Module):
        defining = set(filter(_parameter_test(owner), digests))
    else:
        defining = set() if sharded else set(digests)
    defining_digests = [digest for key, digest in digests.items() if key in defining]
    others = digests.keys() - defining
    rest = {at: digests[key] for at, key in enumerate(entries) if key in others}
    if not sharded:
        return _ObjectDigests(_hashed(outline, defining_digests), "", _hashed(rest)), rest
    layout = [(value.dtype, value.shape) for value in sharded]
    # Pipeline stages look alike, but are on different ranks.
    meshes = {value.device_mesh for value in sharded if isinstance(value, DTensor)}
    first_rank = min((int(mesh.mesh.min()) for mesh in meshes), default=0)
    identity = _hashed(outline, list(digests), layout, first_rank)
    return _ObjectDigests(identity, _hashed(defining_digests), _hashed(rest)), rest


def _hashed(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class SnapshotPlanner(DefaultSavePlanner):
    """Plans and copies when it is made. Afterwards it touches nothing that is live."""

    def __init__(self, entries: Entries, snapshots: Snapshots) -> None:
        super().__init__()
        tensors = {
            name: value
            for name, value in entries.values.items()
            if _is_stored_as_tensor(name, value)
        }
        stock = DefaultSavePlanner(flatten_state_dict=False)
        stock.set_up_planner({name: tensors.get(name) for name in entries.values})
        self._plan = replace(stock.create_local_plan(), planner_data=entries.paths)
        others = {name: value for name, value in entries.values.items() if name not in tensors}
        rest = expect_dict(plain_tree(others))
        _refuse_hidden_shards(rest)
        trees = [
            rest[item.index.fqn]
            if item.type is WriteItemType.BYTE_IO
            else capture_shard(item.index.fqn, stock.lookup_object(item.index))
            for item in self._plan.items
        ]
        indices = (item.index for item in self._plan.items)
        copies = expect_sequence(snapshots.take(trees), "a snapshot")
        self._copies = dict(zip(indices, copies, strict=True))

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


def _is_stored_as_tensor(name: str, value: Any) -> bool:
    """Anything else is pickled as a value, which keeps its class, attributes and strides."""
    if is_sharded_tensor(value) and any(p.is_partial() for p in getattr(value, "placements", ())):
        raise UnsavableError(f"tensor {name!r} awaits a reduction", "Redistribute it first")
    return is_sharded_tensor(value) or (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta or value.requires_grad)
        and not (vars(value) or repeats_values(value))
    )


def _refuse_hidden_shards(values: dict[str, Node]) -> None:
    for name, tree in values.items():
        if holds_sharded_tensor(tree):
            raise UnsavableError(
                f"{name!r} holds a sharded tensor, of which only one rank's part would be saved",
                "Keep such tensors in plain dicts, lists and tuples",
            )
