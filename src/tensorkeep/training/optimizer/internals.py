"""What torch.optim keeps inside an optimizer, and how other libraries wrap or extend one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tensorkeep.distributed.in_place import is_strided
from tensorkeep.training.live import Items, inner_tensors, items_of, walk_state

PRE_HOOKS = "_optimizer_load_state_dict_pre_hooks"
POST_HOOKS = "_optimizer_load_state_dict_post_hooks"
_PASSING_ON = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
SCALAR_KEYS = frozenset({"step", "mu_product", "eta", "mu"})
# All that the classes of torch.optim keep for a parameter.
TORCH_KEYS = SCALAR_KEYS | {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "acc_delta", "grad_avg"),
    *("sum", "ax", "prev", "step_size", "momentum_buffer", "row_var", "col_var", "variance"),
    *("d", "t", "al", "ro", "H_diag", "old_dirs", "old_stps", "prev_flat_grad"),
}


def is_optimizer(obj: object) -> bool:
    """Many wrappers act as one without being an `Optimizer`."""
    needed = ("param_groups", "state_dict", "load_state_dict")
    return not isinstance(obj, type) and all(hasattr(obj, name) for name in needed)


def is_from_torch(optimizer: Optimizer) -> bool:
    """A subclass is not: it may keep state of any shape and dtype."""
    return type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]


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


def runs_own_code_on_load(optimizer: Optimizer) -> bool:
    """Whether code that we do not know gets the new state, and so may read or refuse it."""
    inner = innermost(optimizer)
    if has_own_load(optimizer) or vars(inner).get(POST_HOOKS):
        return True
    return not is_from_torch(inner) and type(inner).__setstate__ is not Optimizer.__setstate__


def live_parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def live_state(optimizer: Optimizer) -> Mapping[Any, Any]:
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, Mapping) else {}


def tensors_in(state: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for keys, value in walk_state(state):
        if isinstance(value, torch.Tensor):
            names = ("parameter" if isinstance(key, torch.Tensor) else str(key) for key in keys)
            yield ".".join(names), value


class OptimizerBackup:
    """What an optimizer's attributes and containers hold now.

    With `values`, its state tensors are also copied to the CPU, for code that may write into them.
    """

    def __init__(self, optimizer: Optimizer, *, values: bool = False) -> None:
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
        parameters = set(map(id, live_parameters(optimizer)))
        tensors = (e for e in held if isinstance(e, torch.Tensor) and id(e) not in parameters)
        parts = (part for each in tensors for part in inner_tensors(each)) if values else ()
        self._values = [
            (part.detach(), part.detach().to("cpu", copy=True))
            for part in parts
            if _is_writable(part)
        ]

    def restore(self) -> None:
        for part, old in self._values:
            part.copy_(old)
        for holder, contents in self._contents:
            if _identities(holder) == _identities(contents):  # it may even be immutable
                continue
            holder.clear()
            if isinstance(holder, dict):
                holder.update(contents)
            else:
                holder.extend(contents)


def _is_writable(tensor: torch.Tensor) -> bool:
    if is_lazy(tensor) or tensor.is_meta or tensor.is_inference() or not is_strided(tensor):
        return False
    return 0 not in tensor.stride()  # or it is expanded


def _identities(holder: dict[Any, Any] | list[Any]) -> list[int]:
    return [*map(id, holder), *map(id, holder.values() if isinstance(holder, dict) else ())]
