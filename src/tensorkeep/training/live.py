"""What live state is made of: nested containers, tensor subclasses, placeholders and optimizers."""

from __future__ import annotations

import copy
import copyreg
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, Literal

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy
from torch.optim import Optimizer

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
