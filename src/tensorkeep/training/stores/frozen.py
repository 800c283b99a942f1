"""Leaves a model's frozen base out of its checkpoints, and recognises that base again.

The base is what was frozen when the model was first seen. It only ever shrinks: a parameter that is
found trainable, or changed, is stored in every checkpoint from then on.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tensorkeep.distributed.in_place import is_dtensor, memory_order
from tensorkeep.errors import MismatchError, listing
from tensorkeep.frameworks.torch.digest import tensor_digests
from tensorkeep.training.live.names import LiveNames
from tensorkeep.training.model.dry_run import call_leniently
from tensorkeep.training.stores.ranks import Ranks
from tensorkeep.training.stores.state import LiveState

Digests = dict[str, str]  # by key in the state dict
_SAMPLES = 256


@dataclass
class _Known:
    digest: str  # of the whole parameter, however it is sharded
    local_digest: str  # of this rank's part
    stamp: object


class FrozenBase:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._models: dict[str, dict[str, _Known]] = {}

    def observe(self, objects: Mapping[str, Any]) -> None:
        """Note the base of each model that is seen for the first time."""
        optimizers = [obj for obj in objects.values() if isinstance(obj, Optimizer)]
        stepped = {id(key) for each in optimizers for key, state in each.state.items() if state}
        for name, model in objects.items():
            if not isinstance(model, Module) or name in self._models:
                continue
            parameters = _parameters(model)
            if any(each.is_meta for each in parameters.values()):
                continue  # its base has not been loaded yet
            frozen = {
                key: each
                for key, each in parameters.items()
                if not (each.requires_grad or each.grad is not None or id(each) in stepped)
            }
            self.adopt(name, model, _digests(frozen))

    def adopt(self, name: str, model: Module, digests: Digests) -> None:
        """Take the parameters that have just been found to have `digests` for the base."""
        parameters = _parameters(model)
        known = self._models[name] = {}
        for key, digest in digests.items():
            parameter = parameters[key]
            local = tensor_digests([parameter])[0] if is_dtensor(parameter) else digest
            known[key] = _Known(digest, local, _stamp(parameter))

    def leave_out(self, live: LiveState) -> None:
        """Take the base out of the states, and put its digests into the notes."""
        with self._ranks.all_or_none():
            self.observe(live.objects)
            names = [name for name in live.objects if name in self._models]
            changed = {name: self._changed(name, live.objects[name]) for name in names}
        # Every rank has to store its part of a sharded parameter, or none.
        every = self._ranks.gather(changed)
        live.notes["frozen"] = {}
        for name in names:
            known = self._models[name]
            for key in {key for theirs in every for key in theirs.get(name, ())}:
                known.pop(key, None)
            state = live.states[name] = copy.copy(live.states[name])
            digests = {key: known[key].digest for key in known if key in state}
            for key in digests:
                del state[key]
            live.notes["frozen"][name] = digests

    def _changed(self, name: str, model: Module) -> list[str]:
        parameters, known = _parameters(model), self._models[name]
        renames = (
            LiveNames(parameters).align(known).renames(known)
        )  # it may have been wrapped since
        known = self._models[name] = {renames[key]: each for key, each in known.items()}
        return [key for key in known if not _is_as_known(parameters.get(key), known[key])]


def compare_base(model: Module, recorded: Digests, strict: bool) -> tuple[Digests, list[str]]:
    """The model's parameters that are as `recorded`, and unless `strict`, those that are not."""
    if not recorded:
        return {}, []
    parameters = _parameters(model)
    renames = LiveNames(parameters).align(recorded).renames(recorded)
    wanted = {renames[key]: digest for key, digest in recorded.items()}
    real = {key: each for key, each in parameters.items() if key in wanted and not each.is_meta}
    same = {key: digest for key, digest in _digests(real).items() if digest == wanted[key]}
    others = [key for key in wanted if key not in same]
    if others and strict:
        raise MismatchError(
            f"it was saved without its frozen parameters, and this model has another base: "
            f"{listing(others)} {'differs' if len(others) == 1 else 'differ'}",
            "Load the weights that the run began with, in the same dtype, and then restore",
            paths=others,
        )
    return same, others


def _parameters(model: Module) -> dict[str, torch.Tensor]:
    """With the parts of frozen ones, such as "weight.absmax" of a bitsandbytes layer."""
    state = call_leniently(model.state_dict, keep_vars=True)
    found: dict[str, torch.Tensor] = {}
    for key, each in state.items() if isinstance(state, dict) else ():
        if type(key) is not str or not isinstance(each, torch.Tensor) or is_lazy(each):
            continue
        owners = (found.get(key[:at]) for at, char in enumerate(key) if char == ".")
        if isinstance(each, Parameter) or any(
            o is not None and not o.requires_grad for o in owners
        ):
            found[key] = each
    return found


def _is_as_known(parameter: torch.Tensor | None, known: _Known) -> bool:
    if parameter is None or parameter.requires_grad or parameter.is_meta:
        return False
    if (stamp := _stamp(parameter)) == known.stamp:
        return True
    known.stamp = stamp  # it may only have moved to another device
    return tensor_digests([parameter]) == [known.local_digest]


def _stamp(tensor: Any) -> object:
    """Changes with the values, at a cost that does not grow with their number.

    torch counts writes, but not those through `.data`, so some of the values are part of it.
    """
    version = None if tensor.is_inference() else tensor._version
    if hasattr(tensor, "__tensor_flatten__"):  # a DTensor, or quantized weights
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return id(tensor), version, [_stamp(e) for e in inner if isinstance(e, torch.Tensor)]
    if tensor.layout is not torch.strided or tensor.is_quantized or not tensor.numel():
        return id(tensor), version
    with torch._C.DisableTorchFunctionSubclass():
        flat = tensor.detach().permute(memory_order(tensor.stride())).reshape(-1)
        # An odd step, so that the samples do not all fall into one column.
        sample = flat[:: len(flat) // _SAMPLES | 1].clone(memory_format=torch.contiguous_format)
        values = sample.cpu().view(torch.uint8).numpy().tobytes()
    return version, tensor.data_ptr(), tensor.shape, tensor.stride(), values


def _digests(parameters: Mapping[str, Any]) -> Digests:
    """Of their whole values, so that the base is recognised on another number of ranks."""
    whole = {key: each for key, each in parameters.items() if not is_dtensor(each)}
    digests = dict(zip(whole, tensor_digests(list(whole.values())), strict=True))
    for key, each in parameters.items():
        if key not in whole:  # one at a time, since together they may not fit
            digests[key] = tensor_digests([each.detach().full_tensor()])[0]
    return digests
