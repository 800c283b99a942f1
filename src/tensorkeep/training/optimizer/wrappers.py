"""Optimizers that hold other optimizers, or that load their state with code of their own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from tensorkeep.training.live.walk import Items, items_of, walk_state

PRE_HOOKS = "_optimizer_load_state_dict_pre_hooks"
POST_HOOKS = "_optimizer_load_state_dict_post_hooks"
_PASSING_ON = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


def is_optimizer(obj: object) -> bool:
    """Many wrappers act as one without being an `Optimizer`."""
    needed = ("param_groups", "state_dict", "load_state_dict")
    return not isinstance(obj, type) and all(hasattr(obj, name) for name in needed)


def innermost(optimizer: Optimizer) -> Optimizer:
    """Lightning and Accelerate wrap an optimizer in another that only passes calls on."""
    while "param_groups" not in vars(optimizer) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def has_own_load(optimizer: Optimizer) -> bool:
    """Whether anything but torch's `load_state_dict` gets to see the state."""
    while type(optimizer).__module__.partition(".")[0] in _PASSING_ON:
        if not hasattr(optimizer, "optimizer"):
            break
        optimizer = optimizer.optimizer
    return getattr(optimizer.load_state_dict, "__func__", None) is not Optimizer.load_state_dict


def live_parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def live_state(optimizer: Optimizer) -> Mapping[Any, Any]:
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, Mapping) else {}


class Snapshot:
    """What an optimizer's attributes and containers hold now. No tensor is copied."""

    def __init__(self, optimizer: Optimizer) -> None:
        def items(value: Any) -> Items | None:
            if value is optimizer or isinstance(value, Optimizer):
                return [("__dict__", vars(value))]
            return items_of(value) if isinstance(value, dict | list | tuple) else None

        held = {id(value): value for _, value in walk_state(optimizer, items, once=True)}.values()
        # It, and those inside it.
        self.optimizers = [e for e in held if e is optimizer or isinstance(e, Optimizer)]
        self._contents: list[tuple[Any, Any]] = [
            (each, dict(each) if isinstance(each, dict) else list(each))
            for each in held
            if isinstance(each, dict | list)
        ]

    def restore(self) -> None:
        for holder, contents in self._contents:
            if _identities(holder) == _identities(contents):  # it may even be immutable
                continue
            holder.clear()
            if isinstance(holder, dict):
                holder.update(contents)
            else:
                holder.extend(contents)


def _identities(holder: dict[Any, Any] | list[Any]) -> list[int]:
    return [*map(id, holder), *map(id, holder.values() if isinstance(holder, dict) else ())]
