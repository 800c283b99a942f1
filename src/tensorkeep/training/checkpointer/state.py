"""What a save takes from the objects, in a form that stock loads with `weights_only=True`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import _weights_only_unpickler
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from tensorkeep.core.tree.copier import Copier
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, Node, Unsavable, nodes
from tensorkeep.core.tree.paths import walk
from tensorkeep.core.tree.prefixes import ModelNames
from tensorkeep.distributed.in_place import is_dtensor
from tensorkeep.errors import MismatchError, TensorkeepWarning, UnsavableError, listing, printable
from tensorkeep.frameworks.capture import capture
from tensorkeep.frameworks.materialize import Materializer
from tensorkeep.frameworks.torch.accelerators import full_tensor
from tensorkeep.frameworks.torch.digest import digests_of
from tensorkeep.pickling.numpy_arrays import SCALAR, calls
from tensorkeep.training import OWN_KEY
from tensorkeep.training.live import (
    PLAIN_CONTAINERS,
    Items,
    Keys,
    innermost,
    items_and_attributes,
    items_of,
    live_parameters,
    replace_at,
    value_at,
    walk_state,
)
from tensorkeep.training.model_writes import call_leniently
from tensorkeep.training.optimizer_matching import Models
from tensorkeep.training.optimizer_restore import optimizer_state
from tensorkeep.training.ranks import Ranks

Referent = tuple[str, str]  # an object's name, and "" or that of a module or parameter in it
References = list[tuple[Keys, Referent]]
NumpyScalars = list[tuple[Keys, str]]  # the keys that lead to each scalar, and its dtype
_KINDS = "biufcSU"
_NOT_PLAIN = frozenset({Call, Global, Unsavable, frozenset})
Digests = dict[str, str]  # by key in the state dict
_Key = TypeVar("_Key")


@dataclass
class LiveState:
    """What one call of `save` was given."""

    objects: dict[str, Any]  # those that have state
    states: dict[str, Any]  # of the objects, and the plain values
    weights: list[str]  # the names in which a NaN means that the run has diverged
    notes: dict[str, Any]  # what a restore needs to know that the states do not say

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> LiveState:
        objects = {name: obj for name, obj in given.items() if has_state(obj)}
        states = {name: _state_of(obj, objects) for name, obj in objects.items()}
        states |= {name: value for name, value in given.items() if name not in objects}
        weights = [name for name in states if name in objects or _is_weights(states[name])]
        scalars = {name: found for name in states if (found := numpy_scalars(states[name]))}
        notes = {"numpy_scalars": scalars, "references": _references(objects, states)}
        return cls(objects, states, weights, notes)

    @property
    def given(self) -> dict[str, Any]:
        """The objects and the plain values."""
        return self.states | self.objects


def has_state(obj: object) -> bool:
    has_method = callable(getattr(obj, "state_dict", None)) and not isinstance(obj, type)
    return has_method or isinstance(obj, torch.Generator)


def models_of(optimizer: Optimizer, objects: Mapping[str, Any]) -> Models:
    """The modules that it trains. Only if there are several do their names go into the names."""
    unclaimed = set(map(id, live_parameters(optimizer)))
    models = {}
    for name in sorted(name for name, obj in objects.items() if isinstance(obj, Module)):
        if own := unclaimed.intersection(map(id, objects[name].parameters())):
            models[name] = objects[name]
            unclaimed -= own
    return models if len(models) > 1 else next(iter(models.values()), None)


def _state_of(obj: Any, objects: Mapping[str, Any]) -> Any:
    if isinstance(obj, Optimizer):
        return optimizer_state(obj, models_of(obj, objects))
    if is_stateful_loader(obj):
        return _loader_state(obj)
    return obj.get_state() if isinstance(obj, torch.Generator) else obj.state_dict()


def _is_weights(value: object) -> bool:
    """Whether a plain value is a parameter, or may be a state dict."""
    return isinstance(value, Parameter | Mapping)


def live_objects(objects: Mapping[str, Any]) -> dict[Referent, Any]:
    """What a restore fills in place, and so what no other state may get a copy of."""
    found: dict[Referent, Any] = {}
    for name, obj in objects.items():
        found[name, ""] = innermost(obj) if isinstance(obj, Optimizer) else obj
        if isinstance(obj, Module):
            parts = (*obj.named_modules(), *obj.named_parameters())
            found |= {(name, key): part for key, part in parts}
    return found


def _references(objects: Mapping[str, Any], states: Mapping[str, Any]) -> dict[str, References]:
    """Where states hold live objects themselves, as a scheduler inside another holds its optimizer.

    A file can hold only copies, and nothing else tells those from copies that the program made.
    """
    others = [name for name, obj in objects.items() if not isinstance(obj, Module | Optimizer)]
    live = live_objects(objects) if others else {}
    referents = {id(obj): referent for referent, obj in live.items()}

    def items(value: Any) -> Items | None:
        if id(value) in referents or (inside := items_and_attributes(value)) is None:
            return None
        return [(key, each) for key, each in inside if type(each) not in ATOMS and _is_key(key)]

    references = {}
    for name in others:
        reached = walk_state(states[name], items, once=True)
        if found := [
            (keys, referents[id(v)]) for keys, v in reached if keys and id(v) in referents
        ]:
            references[name] = found
    return references


def _is_key(key: Any) -> bool:
    """Whether this key can be written into the checkpoint's notes."""
    return type(key) in ATOMS or isinstance(key, np.generic | tuple)


def numpy_scalars(state: Any) -> NumpyScalars:
    """Where `state` has numpy's scalars. The file gets Python's numbers, for `weights_only=True`.

    A learning rate in float32 is rounded at every step, so a restore needs their types.
    """
    return [
        (keys, value.dtype.str)
        for keys, value in walk_state(state, _items_near_scalars)
        if isinstance(value, np.generic) and value.dtype.kind in _KINDS
    ]


def _items_near_scalars(value: Any) -> Items | None:
    """Those that may lead to a scalar, under keys that a file can hold."""
    if type(value) not in PLAIN_CONTAINERS:
        return None
    return [
        (key, inner)
        for key, inner in items_of(value) or ()
        if type(inner) in PLAIN_CONTAINERS or isinstance(inner, np.generic)
        if _is_key(key)
    ]


def with_numpy_scalars(
    states: dict[str, Node], noted: Mapping[str, NumpyScalars]
) -> dict[str, Node]:
    """Give the numbers that `numpy_scalars` noted their numpy types again, in place."""
    for name, found in noted.items():
        for keys, dtype in found:
            # The file may have been edited since, as by `shrink --drop`.
            with suppress(LookupError, TypeError, ValueError, OverflowError):
                value, kind = value_at(states, (name, *keys)), np.dtype(dtype)
                if type(value) in ATOMS and kind.kind in _KINDS:
                    replace_at(states, (name, *keys), capture(kind.type(value)))
    return states


def plain_tree(obj: object) -> Node:
    """The tree of `obj`, with Python's numbers for numpy's wherever that makes it loadable."""
    tree = capture(obj)
    if not any(map(_refused_name, nodes(tree))):
        return tree
    tree = _PythonNumbers().copy(tree)
    refused: dict[str, str] = {}
    for visit in walk(tree):
        if type(visit.value) is Unsavable:
            cause = visit.value.cause
            raise UnsavableError(f"{visit.path!r} cannot be saved: {cause}") from cause
        if (name := _refused_name(visit.value)) and not _is_inside_refused(visit.parent):
            refused[visit.path] = name
    if refused:
        warnings.warn(
            f"torch.load(weights_only=True) will refuse this checkpoint because of "
            f"{listing(refused)} ({printable(', '.join(dict.fromkeys(refused.values())))}). Save "
            "tensors and Python's own numbers, strings, lists and dicts instead",
            TensorkeepWarning,
            stacklevel=4,
        )
    return tree


def _refused_name(node: Node) -> str | None:
    if type(node) not in _NOT_PLAIN:
        return None
    if type(node) not in (Call, Global):
        return type(node).__name__
    name = node.name if type(node) is Call else str(node)
    if name in _weights_only_unpickler._get_allowed_globals():
        return None
    # Libraries such as torchao allow their classes on import. Nothing does that for numpy.
    is_added = name in _weights_only_unpickler._get_user_allowed_globals()
    return None if is_added and not name.startswith("numpy.") else name


def _is_inside_refused(visit: Any) -> bool:
    while visit and not _refused_name(visit.value):
        visit = visit.parent
    return visit is not None


class _PythonNumbers(Copier):
    def leaf(self, node: Node) -> Any:
        if calls(node, SCALAR):
            scalar = Materializer().copy(node)
            if scalar.dtype.kind not in "mM":  # as a number, a time would lose its unit
                value = scalar.item()
                if type(value) in ATOMS or type(value) is complex:
                    return capture(value)
        elif type(node) is Call and _refused_name(node):
            return node  # stock refuses it either way, so the numbers in it keep their types
        return super().leaf(node)


def is_stateful_loader(obj: object) -> bool:
    return isinstance(obj, DataLoader) and "next_iter_state" in vars(unwrap_loader(obj))


def plain_loader_faults(objects: Mapping[str, object]) -> Iterator[str]:
    for name, obj in objects.items():
        if isinstance(obj, DataLoader) and not hasattr(unwrap_loader(obj), "state_dict"):
            yield (
                f"{name!r} cannot be restored, since a plain DataLoader does not know its "
                "position. Use torchdata's StatefulDataLoader, or Accelerate's "
                "use_stateful_dataloader=True"
            )


def _loader_state(loader: Any) -> dict[str, Any]:
    state: dict[str, Any] = loader.state_dict()
    if loader.generator is None:
        return state
    # The loader records its generator only as it was at the start of the epoch, if at all.
    return {**state, OWN_KEY: {"generator": loader.generator.get_state()}}


def unwrap_loader(loader: Any) -> Any:
    """The loader that does the work, if Accelerate has prepared this one."""
    return getattr(loader, "base_dataloader", loader)


class BaseParameter(NamedTuple):
    digest: str  # of the whole, so that it is recognised on another number of ranks
    local_digest: str  # of this rank's part


BaseParameters = dict[str, BaseParameter]  # of one model, by key in its state dict


class FrozenBase:
    """Leaves a model's frozen base out of its checkpoints, and recognises that base again.

    The base is what was frozen when the model was first seen. It only ever shrinks: a parameter
    that is found trainable, or changed, is stored in every checkpoint from then on.
    """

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
    """Its parameters, and the parts of frozen ones, such as bitsandbytes' "weight.absmax"."""
    state = call_leniently(model.state_dict, keep_vars=True)
    found: dict[str, torch.Tensor] = {}
    for key, each in state.items() if isinstance(state, dict) else ():
        if type(key) is not str or not isinstance(each, torch.Tensor) or is_lazy(each):
            continue
        above = (key[:at] for at, char in enumerate(key) if char == ".")
        is_part = any(path in found and not found[path].requires_grad for path in above)
        if isinstance(each, Parameter) or is_part:
            found[key] = each
    return found


def _digested(parameters: Mapping[_Key, torch.Tensor]) -> dict[_Key, BaseParameter]:
    sharded = [key for key, each in parameters.items() if is_dtensor(each)]
    # Together, the whole tensors may not fit.
    digests = digests_of(parameters.values(), (full_tensor(parameters[key]) for key in sharded))
    local = dict(zip(parameters, digests, strict=False))
    whole = local | dict(zip(sharded, digests[len(local) :], strict=True))
    return {key: BaseParameter(whole[key], local[key]) for key in parameters}
