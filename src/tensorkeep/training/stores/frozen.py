"""Leaves a model's frozen base out of its checkpoints, and recognises that base again.

The base is what was frozen when the model was first seen. It only ever shrinks: a parameter that is
found trainable, or changed, is stored in every checkpoint from then on.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tensorkeep.core.tree.prefixes import ModelNames
from tensorkeep.distributed.in_place import is_dtensor
from tensorkeep.errors import MismatchError, listing
from tensorkeep.frameworks.torch.accelerators import full_tensor
from tensorkeep.frameworks.torch.digest import digests_of
from tensorkeep.training.model.dry_run import call_leniently
from tensorkeep.training.stores.ranks import Ranks
from tensorkeep.training.stores.state import LiveState

Digests = dict[str, str]  # by key in the state dict
_Key = TypeVar("_Key")


class BaseParameter(NamedTuple):
    digest: str  # of the whole, so that it is recognised on another number of ranks
    local_digest: str  # of this rank's part


BaseParameters = dict[str, BaseParameter]  # of one model, by key in its state dict


class FrozenBase:
    def __init__(self, ranks: Ranks) -> None:
        self.of_models: dict[str, BaseParameters] = {}  # by their names
        self._ranks = ranks

    def observe(self, objects: Mapping[str, Any]) -> None:
        """Note the base of each model that is seen for the first time."""
        optimizers = [obj for obj in objects.values() if isinstance(obj, Optimizer)]
        stepped = {id(key) for each in optimizers for key, state in each.state.items() if state}
        frozen = {}
        for name, model in objects.items():
            if not isinstance(model, Module) or name in self.of_models:
                continue
            parameters = _parameters(model)
            if any(each.is_meta for each in parameters.values()):
                continue  # its base has not been loaded yet
            self.of_models[name] = {}
            for key, each in parameters.items():
                if not (each.requires_grad or each.grad is not None or id(each) in stepped):
                    frozen[name, key] = each
        for (name, key), found in _digested(frozen).items():
            self.of_models[name][key] = found

    def leave_out(self, live: LiveState) -> None:
        """Take the base out of the states, and put its digests into the notes."""
        with self._ranks.all_or_none():
            changed = self._changed(live.objects)
            self.observe(live.objects)
        # Every rank has to store its part of a sharded parameter, or none.
        for name, key in {each for theirs in self._ranks.gather(changed) for each in theirs}:
            self.of_models.get(name, {}).pop(key, None)
        live.notes["frozen"] = {}
        for name in (name for name in live.objects if name in self.of_models):
            state = live.states[name] = copy.copy(live.states[name])
            base = self.of_models[name]
            digests = {key: base[key].digest for key in base if key in state}
            for key in digests:
                del state[key]
            live.notes["frozen"][name] = digests

    def _changed(self, objects: Mapping[str, Any]) -> list[tuple[str, str]]:
        """The model and the key of each parameter that is no longer as in the base.

        Only its bits can tell: torch counts no writes through `.data` or by fused optimizers.
        """
        changed, frozen = [], {}
        for name in (name for name in objects if name in self.of_models):
            parameters, base = _parameters(objects[name]), self.of_models[name]
            # The model may have been wrapped since.
            renames = ModelNames(parameters).align(base).renames(base)
            self.of_models[name] = {renames[key]: each for key, each in base.items()}
            for key in self.of_models[name]:
                if (each := parameters.get(key)) is None or each.requires_grad or each.is_meta:
                    changed.append((name, key))
                else:
                    frozen[name, key] = each
        for (name, key), digest in zip(frozen, digests_of(frozen.values()), strict=True):
            if digest != self.of_models[name][key].local_digest:
                changed.append((name, key))
        return changed


def compare_base(
    model: Module, recorded: Digests, strict: bool
) -> tuple[BaseParameters, list[str]]:
    """The model's parameters that are as `recorded`, and unless `strict`, those that are not."""
    if not recorded:
        return {}, []
    parameters = _parameters(model)
    renames = ModelNames(parameters).align(recorded).renames(recorded)
    wanted = {renames[key]: digest for key, digest in recorded.items()}
    real = {key: each for key, each in parameters.items() if key in wanted and not each.is_meta}
    same = {key: found for key, found in _digested(real).items() if found.digest == wanted[key]}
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


def _digested(parameters: Mapping[_Key, torch.Tensor]) -> dict[_Key, BaseParameter]:
    sharded = [key for key, each in parameters.items() if is_dtensor(each)]
    # Together, the whole tensors may not fit.
    digests = digests_of(parameters.values(), (full_tensor(parameters[key]) for key in sharded))
    local = dict(zip(parameters, digests, strict=False))
    whole = local | dict(zip(sharded, digests[len(local) :], strict=True))
    return {key: BaseParameter(whole[key], local[key]) for key in parameters}
