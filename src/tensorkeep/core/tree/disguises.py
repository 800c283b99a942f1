"""Recognises, by their form alone, objects that stand for a tensor, a module or a container.

No class is known here and none is imported. Whatever fits none of these forms keeps the paths that
its pickle gives it.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Call, Global, Node, is_tensor

_WRAPPER_SUBCLASS = Global("torch._utils", "_rebuild_wrapper_subclass")
# Calls that only move their first argument or make it a parameter.
_MOVERS = {
    Global("torch._utils", f"_rebuild_{name}")
    for name in ("device_tensor_from_cpu_tensor", "device_tensor_from_numpy", "parameter")
}
_MOST_ARGUMENTS = 16
_MOST_FIELDS = 32
_CONTAINER_CLASS = re.compile(r"Dict|Map|(List)")
_BOXED = ("_val", "_value", "_content")


class Slot(NamedTuple):
    """The place `holder[key]`."""

    holder: Node
    key: Any

    @property
    def value(self) -> Node:
        return self.holder[self.key]


def tensor_slot(call: Call) -> Slot | None:
    """Where the tensor is that the object stands for, and that takes over its path."""
    if not call.args:
        return None
    if call.how == "subclass":
        return _only_part(call) or Slot(call.args, 0)
    if call.how == "rebuilt" or (type(call.callee) is Global and call.callee in _MOVERS):
        return Slot(call.args, 0)
    return _only_argument(call)


def wrapper_form(node: Node) -> tuple[str, tuple[int, ...]] | None:
    """The dtype and shape that a wrapper subclass declares. It has no values but its parts'."""
    is_subclass = type(node) is Call and node.how == "subclass" and node.args
    inner = node.args[0] if is_subclass else node
    if type(inner) is not Call or inner.callee != _WRAPPER_SUBCLASS or len(inner.args) < 3:
        return None
    dtype, shape = inner.args[1:3]
    shape = shape.args[0] if type(shape) is Call and shape.args else shape
    if type(dtype) is not Global or type(shape) is not tuple or len(shape) > _MOST_FIELDS:
        return None
    is_shape = all(type(count) is int and count.bit_length() < 64 for count in shape)
    return (dtype.name, shape) if is_shape else None


def module_slot(call: Call) -> Slot | None:
    """Where a function that rebuilds a module is given the module's `__dict__`.

    That is one of its arguments, or an entry of one.
    """
    for at, argument in enumerate(call.args[:_MOST_ARGUMENTS]):
        if is_module_dict(argument):
            return Slot(call.args, at)
        if isinstance(argument, dict) and len(argument) <= _MOST_FIELDS:
            for key, value in argument.items():
                if is_module_dict(value):
                    return Slot(argument, key)
    return None


def is_module_dict(fields: Node) -> bool:
    return (
        isinstance(fields, dict)
        and isinstance(fields.get("_parameters"), dict)
        and isinstance(fields.get("_modules"), dict)
    )


def contents_slot(call: Call) -> Slot | None:
    """Where a class that calls itself a dict or a list keeps its contents, as its one private such.

    A TensorDict is one, and so are the configs of OmegaConf.
    """
    name, fields = _class_and_fields(call)
    if not fields or not (found := _CONTAINER_CLASS.search(name)):
        return None
    kind = list if found[1] else dict
    keys = [key for key, value in fields.items() if isinstance(value, kind)]
    keys = [key for key in keys if fields[key]] or keys
    if len(keys) != 1 or any(map(is_tensor, fields.values())):
        return None
    return Slot(fields, keys[0])


def boxed_slot(node: Node) -> Slot | None:
    """Where an entry of such a container has its value, if it only adds a link to its parent."""
    if type(node) is not Call or contents_slot(node):
        return None
    _, fields = _class_and_fields(node)
    keys = [key for key in _BOXED if key in fields] if "_parent" in fields else []
    return Slot(fields, keys[0]) if len(keys) == 1 else None


def _class_and_fields(call: Call) -> tuple[str, dict[str, Node]]:
    """The attributes if all are private. They are its state, or follow its class as arguments."""
    subject, fields = call.callee, call.state
    if fields is None and len(call.args) == 2:
        subject, fields = call.args
    if type(fields) is not dict or len(fields) > _MOST_FIELDS or call.items or call.entries:
        return "", {}
    if not all(type(key) is str and key.startswith("_") for key in fields):
        return "", {}
    subject = getattr(getattr(subject, "pickled", None), "callee", subject)  # inside an Opaque
    return subject.name if type(subject) is Global else "", fields


def _only_part(call: Call) -> Slot | None:
    """A wrapper subclass stands for its one tensor, if that has the wrapper's dtype and shape."""
    fields = call.state
    if type(fields) is not dict or len(fields) > _MOST_FIELDS or not (form := wrapper_form(call)):
        return None
    # A float beside the tensor may be its scale.
    keys = [key for key, value in fields.items() if is_tensor(value) or type(value) is float]
    part = fields[keys[0]] if len(keys) == 1 else None
    is_whole = type(part) is Tensor and (part.dtype.name, part.shape) == form
    return Slot(fields, keys[0]) if is_whole else None


def _only_argument(call: Call) -> Slot | None:
    """A call of one tensor, with no number or further tensor that could change its meaning."""
    if call.how != "call" or call.items or call.entries or len(call.args) > _MOST_ARGUMENTS:
        return None
    telling = [at for at, argument in enumerate(call.args) if not _is_label(argument)]
    argument = call.args[telling[0]] if len(telling) == 1 else None
    is_data = is_tensor(argument) and not getattr(argument, "array", None)
    return Slot(call.args, telling[0]) if is_data else None


def _is_label(node: Node) -> bool:
    """A class, a flag, a name, or attributes."""
    return node is None or type(node) in (Global, bool, str) or isinstance(node, dict)
