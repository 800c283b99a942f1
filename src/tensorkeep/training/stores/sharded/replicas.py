"""Tells which ranks hold the same state, so that it is stored once and nothing else is lost."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from tensorkeep.errors import UnsavableError
from tensorkeep.frameworks.torch.digest import tensor_digests, value_digest
from tensorkeep.training.stores.devices import parameters_of
from tensorkeep.training.stores.sharded.flatten import Entries, is_sharded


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
