"""Tensor subclasses, such as quantized weights, whose values only their own code can copy."""

from __future__ import annotations

import copy
import copyreg
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from tensorkeep.frameworks.gate import allow_classes_of

_COPYING = ("__torch_dispatch__", "__torch_function__", "copy_")
_PLAIN = (torch.Tensor, torch.nn.Parameter, UninitializedParameter, UninitializedBuffer)


def has_own_copy(cls: type) -> bool:
    """Whether the class may do more in `copy_` than move bytes."""
    if cls in _PLAIN or not issubclass(cls, torch.Tensor):
        return False
    own = (vars(base) for base in cls.__mro__ if base not in (*_PLAIN, torch._C.TensorBase))
    disabled = torch._C._disabled_torch_function_impl
    return any(fields.get(name, disabled) is not disabled for fields in own for name in _COPYING)


def is_dtensor(tensor: object) -> bool:
    """Told without importing torch.distributed."""
    return hasattr(tensor, "device_mesh")


def is_custom(value: Any) -> bool:
    """Whether it is a tensor that we know nothing about."""
    return has_own_copy(type(value)) and not (is_dtensor(value) or is_lazy(value))


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The ordinary tensors that hold its values, which for most is just itself."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return [tensor]
    flatten = getattr(tensor, "__tensor_flatten__", None)
    parts = (getattr(tensor, name) for name in (flatten()[0] if flatten else sorted(vars(tensor))))
    return [
        leaf for each in parts if isinstance(each, torch.Tensor) for leaf in inner_tensors(each)
    ]


def duplicate(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of the same class, with its attributes."""
    source = tensor if tensor.is_leaf else tensor.detach()
    if type(source).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        made = copy.deepcopy(source)
    else:  # a wrapper need not implement `clone`, but one that can be saved can be rebuilt
        made = copy.copy(source)
        for name in _attribute_names(source):
            part = getattr(source, name)
            is_tensor = isinstance(part, torch.Tensor)
            setattr(made, name, duplicate(part, part.device) if is_tensor else copy.deepcopy(part))
    return made if made.device == device else made.to(device)


def _attribute_names(tensor: torch.Tensor) -> list[str]:
    slots = copyreg._slotnames(type(tensor))  # type: ignore[attr-defined]
    return [name for name in (*vars(tensor), *slots) if hasattr(tensor, name)]


def allowed_for(tensors: Iterable[Any], allow: Any) -> list[Any]:
    """`allow`, and the classes that these live tensors are made of, which the program trusts."""
    return allow_classes_of(filter(is_custom, tensors), allow)
