"""Live state, as a restore meets it: nested containers, tensor subclasses, and placeholders."""

from __future__ import annotations

import copy
import copyreg
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, Literal

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from tensorkeep.api.realize import realize
from tensorkeep.core.compaction import compact
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.distributed.in_place import Saved, dtype_of, is_dtensor, is_strided
from tensorkeep.formats.document import Document
from tensorkeep.frameworks.gate import Trust, allow_classes_of

Keys = tuple[Any, ...]  # the keys and indices that lead from the root to a value
Items = Iterable[tuple[Any, Any]]
PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, tuple})
_ATTRIBUTES = "__dict__"  # the key from an object to its attributes
_CODE = (type, ModuleType, FunctionType)  # pickled by name, without their attributes
_COPYING = ("__torch_dispatch__", "__torch_function__", "copy_")
_PLAIN = (torch.Tensor, torch.nn.Parameter, UninitializedParameter, UninitializedBuffer)


def items_of(value: Any) -> Items | None:
    """The keys and values of a mapping, list, tuple or deque. None for anything else."""
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, (list, tuple, deque)) else None


def items_and_attributes(value: Any) -> Items | None:
    """As `items_of`, and for an object that keeps its state in attributes, the dict of those."""
    if (items := items_of(value)) is not None:
        return items
    is_instance = isinstance(getattr(value, "__dict__", None), dict)
    return [(_ATTRIBUTES, vars(value))] if is_instance and not isinstance(value, _CODE) else None


def value_at(root: Any, keys: Keys) -> Any:
    for key in keys:
        root = vars(root) if key == _ATTRIBUTES and items_of(root) is None else root[key]
    return root


def replace_at(root: Any, keys: Keys, value: Any) -> None:
    """Put `value` in the place of what `keys` lead to. A tuple that holds that is made anew."""
    holder, key = value_at(root, keys[:-1]), keys[-1]
    if isinstance(holder, tuple):
        remake = getattr(holder, "_make", type(holder))
        replace_at(root, keys[:-1], remake((*holder[:key], value, *holder[key + 1 :])))
    else:
        holder[key] = value


def walk_state(
    root: Any, items: Callable[[Any], Items | None] = items_of, *, once: bool = False
) -> Iterator[tuple[Keys, Any]]:
    """`root` and every value inside it, depth first and in order. Cycles are not followed.

    Args:
        items: Gives what is inside a value, or None for a value that is not to be entered.
        once: Enter a shared container only under its first path, and not under each.
    """
    entered: dict[int, Any] = {}  # holds each container, so that its id is not reused
    stack: list[tuple[Keys | None, int, Iterator[tuple[Any, Any]]]] = [(None, 0, iter([(0, root)]))]
    while stack:
        above, holder, rest = stack[-1]
        for key, value in rest:
            keys = () if above is None else (*above, key)
            yield keys, value
            if id(value) not in entered and (inside := items(value)) is not None:
                entered[id(value)] = value
                stack.append((keys, id(value), iter(inside)))
                break
        else:
            stack.pop()
            if not once:
                entered.pop(holder, None)


def has_own_copy(cls: type) -> bool:
    """Whether the class may do more in `copy_` than move bytes."""
    if cls in _PLAIN or not issubclass(cls, torch.Tensor):
        return False
    own = (vars(base) for base in cls.__mro__ if base not in (*_PLAIN, torch._C.TensorBase))
    disabled = torch._C._disabled_torch_function_impl
    return any(fields.get(name, disabled) is not disabled for fields in own for name in _COPYING)


def is_custom(value: Any) -> bool:
    """Whether it is a tensor subclass that we know nothing about."""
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


class Placeholder(torch.Tensor):
    """A saved tensor's shape and dtype, on the memory of one element."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class Placeholders:
    """Stands live tensors in for saved ones, so that all can be checked before any is read."""

    def __init__(self) -> None:
        self._nodes: dict[object, Tensor] = {}  # by memory, which a placeholder's aliases share

    def make(self, node: Tensor) -> torch.Tensor:
        element = torch.zeros((), dtype=dtype_of(node), device="cpu")
        self._nodes[memory_key(element)] = node
        return element.expand(node.shape).as_subclass(Placeholder)

    def __contains__(self, value: object) -> bool:
        return memory_key(value) in self._nodes

    def source(self, tensor: torch.Tensor) -> Saved:
        """Where the values of `tensor` are: in the node that it stands for, or in itself."""
        return self._nodes.get(memory_key(tensor), tensor)


def can_have_placeholder(node: object) -> bool:
    """Whether it is a plain tensor, whose values `copy_all` can stream."""
    return type(node) is Tensor and not (node.quantizer or node.is_meta or node.array)


def memory_key(value: object) -> object:
    """The same for a tensor and its views."""
    if not isinstance(value, torch.Tensor):
        return None
    return value.untyped_storage() if not is_lazy(value) and is_strided(value) else id(value)


def read(
    node: Node,
    document: Document,
    allow: Any = (),
    *,
    device: str | dict[str, str] | None = "cpu",
    weights_only: Literal[True] | None = None,
) -> Any:
    """The live value of a part of `document`, verified."""
    return realize(
        compact(node, zero_gaps=False), Trust(weights_only, allow), document, map_location=device
    )
