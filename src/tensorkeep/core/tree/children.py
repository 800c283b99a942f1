"""What a user would call the contents of one node, each with the step that it adds to a path.

An object that stands for a tensor, a module or a container is recognised by its form alone, and no
class is imported. Whatever fits none of those forms keeps the paths that its pickle gives it.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeGuard

from tensorkeep.core import limits
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import (
    ATOMS,
    SEQUENCES,
    Call,
    Global,
    Inert,
    Node,
    expect_dict,
    is_tensor,
)

# A "key" is a dict key, or another part of its holder that edits leave alone.
Role = Literal["root", "entry", "key", "item", "attribute", "parameter", "buffer", "module"]
MODULE_REGISTRIES: dict[str, Role] = {
    "_parameters": "parameter",
    "_buffers": "buffer",
    "_modules": "module",
}
# torch.compile's wrapper, whose first argument is the module that it runs.
_COMPILED = Global("torch._dynamo.eval_frame", "OptimizedModule")
_NDARRAY = Global("numpy", "ndarray")
# Attributes by which a container and its entries refer to each other. They get no paths.
_LINKS = ("_parent", "_metadata", "_flags_cache")
WRAPPER_SUBCLASS = Global("torch._utils", "_rebuild_wrapper_subclass")
# Calls that only move their first argument or make it a parameter.
_MOVERS = {
    Global("torch._utils", f"_rebuild_{name}")
    for name in ("device_tensor_from_cpu_tensor", "device_tensor_from_numpy", "parameter")
}
_MOST_ARGUMENTS = 16
_MOST_FIELDS = 32
_CONTAINER_CLASS = re.compile(r"Dict|Map|(List)")
_BOXED = ("_val", "_value", "_content")
_PACKS = ("torch.ScriptObject", "__torch__.torch.classes.")
_OBSERVERS = ("torch.ao.quantization.observer.", "torch.quantization.observer.")


class Child(NamedTuple):
    """One step of a path: `value` is `holder[key]`, or a field of `holder` if that is a Call."""

    name: str | None  # None where the step adds nothing to the path
    value: Node
    role: Role
    holder: Node
    key: Any

    @property
    def slot(self) -> tuple[int, Any]:
        """The same for every path that leads through this place."""
        return id(self.holder), (self.role == "key", self.key)

    @property
    def entry_key(self) -> Node:
        """The key of an entry, of a dict or of an object."""
        key: Node = self.holder.entries[self.key[1]][0] if type(self.holder) is Call else self.key
        return key


class Slot(NamedTuple):
    """The place `holder[key]`."""

    holder: Mapping[Any, Node] | Sequence[Node]
    key: Any

    @property
    def value(self) -> Node:
        return self.holder[self.key]


def children(node: Node) -> list[Child]:
    """What a user would call the contents of `node`."""
    if isinstance(node, dict):
        return _named(node, "entry")
    if type(node) in SEQUENCES:
        return _numbered(node)
    if type(node) is Call:
        return _call_children(node)
    if is_tensor(node) and node.attributes:
        return _named(node.attributes, "attribute")
    return []


def module_fields(node: Node) -> dict[Any, Node]:
    """The attributes of what was a `torch.nn.Module`, of whatever class. Of other nodes, none."""
    if type(node) is not Call:
        return {}
    if _is_compiled(node):
        return {"_parameters": {}, "_modules": {"_orig_mod": node.args[0]}}
    if is_module_dict(node.state):
        return node.state
    slot = module_slot(node) if node.args else None
    return expect_dict(slot.value) if slot else {}


def is_module(node: Node) -> TypeGuard[Call]:
    return bool(module_fields(node))


def contents(call: Call) -> list[Child] | None:
    """The entries or items of an object that stands for a dict or a list. Of any other, None."""
    if not (slot := contents_slot(call)):
        return None
    found = children(slot.value)
    for at, child in enumerate(found):
        if box := boxed_slot(child.value):
            found[at] = Child(child.name, box.value, "attribute", *box)
    return found


def _named(mapping: dict[Any, Node], role: Role) -> list[Child]:
    found: list[Child] = []
    for index, (key, value) in enumerate(mapping.items()):
        if type(key) is str:
            found.append(Child(key, value, role, mapping, key))
        else:
            found += _entry(index, key, Child(None, value, role, mapping, key))
    if type(mapping) is OrderedDict:
        extra = [(name, value) for name, value in vars(mapping).items() if name != "_metadata"]
        found += [Child(name, value, "key", mapping, name) for name, value in extra]
    return found


def _entry(index: int, key: Node, child: Child) -> tuple[Child, ...]:
    """Name an entry by its key. A key that is no plain value gets a path of its own."""
    if (name := key if type(key) is str else _key_name(key)) is not None:
        return (child._replace(name=name),)
    own_path = child._replace(name=f"<key {index}>", value=key, role="key")
    return own_path, child._replace(name=f"<{index}>")


def _key_name(key: Node) -> str | None:
    if type(key) is bytes:
        return key.decode("utf-8", "backslashreplace")
    values = key if type(key) is tuple else (key,)
    if all(type(v) in ATOMS and not (type(v) is int and v.bit_length() > 256) for v in values):
        return str(key) if len(values) <= 16 else None
    return None


def _numbered(values: Any, prefix: str = "") -> list[Child]:
    return [Child(f"{prefix}{at}", value, "item", values, at) for at, value in enumerate(values)]


def _is_compiled(call: Call) -> bool:
    return bool(call.args) and type(call.callee) is Global and call.callee == _COMPILED


def _call_children(call: Call) -> list[Child]:
    if (found := _container_children(call) or _object_array_children(call)) is not None:
        return found
    attribute_dicts, module = call.attribute_dicts(), is_module(call)
    tensor = None if module else tensor_slot(call)
    if tensor:
        found = [Child(None, tensor.value, "item", *tensor), *_other_arguments(call, tensor)]
    elif _is_compiled(call):
        found = [Child("_orig_mod", call.args[0], "item", call.args, 0)]
        found += _other_arguments(call, Slot(call.args, 0))
    elif module and (slot := module_slot(call)) and slot.value is module_fields(call):
        attribute_dicts, found = [slot.value, *attribute_dicts], _other_arguments(call, slot)
    else:
        # The arguments of a named tuple are its items.
        has_more = call.items or call.entries or isinstance(call.state, Inert) or call.state
        found = _numbered(call.args, "args." if has_more else "")
    found += _named(call.kwargs or {}, "attribute")
    found += [Child(str(at), v, "item", call, ("items", at)) for at, v in enumerate(call.items)]
    for at, (key, value) in enumerate(call.entries):
        found += _entry(at, key, Child(None, value, "entry", call, ("entries", at)))
    for attributes in attribute_dicts:
        found += [child for child in _attributes(attributes, module) if not _is_at(child, tensor)]
    if call.state is not None and not attribute_dicts:
        found.append(Child("state", call.state, "attribute", call, "state"))
    if type(call.callee) is not Global:
        found.append(Child("callee", call.callee, "key", call, "callee"))
    return found


def _attributes(attributes: dict[Any, Node], of_module: bool) -> list[Child]:
    found: list[Child] = []
    for child in _named(attributes, "attribute"):
        role = MODULE_REGISTRIES.get(child.name or "") if of_module else None
        found += _named(child.value, role) if role and isinstance(child.value, dict) else [child]
    return found


def _other_arguments(call: Call, taken: Slot) -> list[Child]:
    """All that the arguments hold beside what is at `taken`."""
    if call.how == "subclass" or call.name.startswith("torch._utils."):
        return []  # they only spell out the tensor
    found: list[Child] = []
    for child in _numbered(call.args[2:] if call.how == "rebuilt" else call.args, "args."):
        if child.value is taken.holder:
            inside = _named(expect_dict(child.value), "attribute")
            found += [each._replace(name=f"{child.name}.{each.name}") for each in inside]
        elif call.how == "rebuilt":
            found.append(child._replace(holder=call.args, key=child.key + 2))
        else:
            found.append(child)
    return [child for child in found if not _is_at(child, taken)]


def _is_at(child: Child, slot: Slot | None) -> bool:
    return slot is not None and child.holder is slot.holder and child.key == slot.key


def _container_children(call: Call) -> list[Child] | None:
    """Its contents, and then its private attributes, such as a batch size."""
    if not (slot := contents_slot(call)):
        return None
    fields = expect_dict(slot.holder)
    private = [name for name in fields if name != slot.key and name not in _LINKS]
    own = [Child(name, fields[name], "key", fields, name) for name in private]
    return [*(contents(call) or ()), *own] or [Child(None, slot.value, "key", *slot)]


def _object_array_children(call: Call) -> list[Child] | None:
    """numpy saves a dict as an array of objects without dimensions."""
    state = call.state
    if type(state) is not tuple or len(state) != 5 or call.args[:1] != (_NDARRAY,):
        return None
    shape, objects = state[1], state[4]
    if type(objects) is not list or type(shape) is not tuple:
        return None
    if not shape and len(objects) == 1:
        return [Child(None, objects[0], "item", objects, 0)]
    return [*_numbered(objects), Child("_shape", shape, "key", state, 1)]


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
    inner = node.args[0] if type(node) is Call and node.how == "subclass" and node.args else node
    if type(inner) is not Call or inner.callee != WRAPPER_SUBCLASS or len(inner.args) < 3:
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


def is_module_dict(fields: Node) -> TypeGuard[dict[Any, Node]]:
    return (
        isinstance(fields, dict)
        and isinstance(fields.get("_parameters"), dict)
        and isinstance(fields.get("_modules"), dict)
    )


def contents_slot(call: Call) -> Slot | None:
    """Where an object keeps its contents, if its class has Dict, Map or List in its name.

    That is its only private attribute of that type, as in a TensorDict or a config of OmegaConf.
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
    """Its class's name and its attributes, if those are all private."""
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
    significant = [at for at, argument in enumerate(call.args) if not _is_label(argument)]
    argument = call.args[significant[0]] if len(significant) == 1 else None
    is_data = is_tensor(argument) and not getattr(argument, "array", None)
    return Slot(call.args, significant[0]) if is_data else None


def _is_label(node: Node) -> bool:
    """A class, a flag, a name, or attributes."""
    return node is None or type(node) in (Global, bool, str) or isinstance(node, dict)


def flatten_module(
    module: Call, prefix: str = "", unreadable: list[str] | None = None
) -> OrderedDict[str, Any]:
    """Parameters and persistent buffers, in the order and under the names of `state_dict()`.

    `unreadable` gets the paths of the layers that were saved in a form of their own.
    """
    state: OrderedDict[str, Any] = OrderedDict()
    budget, path_bytes = limits.Budget(0), 0
    stack: list[tuple[str, Any, frozenset[int]]] = [(prefix, module, frozenset())]
    while stack:
        prefix, node, ancestors = stack.pop()
        node = getattr(node, "pickled", node)
        if id(node) in ancestors:
            continue
        fields = module_fields(node) or _fields_of_live_module(node)
        if not fields and unreadable is not None:
            unreadable.append(prefix[:-1])
        skipped = fields.get("_non_persistent_buffers_set")
        skipped = skipped if isinstance(skipped, set) else ()
        buffers = [entry for entry in _entries(fields, "_buffers") if entry[0] not in skipped]
        own = _entries(fields, "_parameters") + buffers
        inner = _entries(fields, "_modules")
        budget.spend(1 + len(own) + len(inner) + len(ancestors) // 8)
        path_bytes += sum(len(prefix) + len(name) for name, _ in own + inner)
        limits.check("path_bytes", path_bytes, "bytes of names in one module")
        state.update((prefix + name, value) for name, value in own)
        if type(node) is Call and node.name.startswith(_OBSERVERS) and "min_val" in dict(own):
            # A pickled module has no version, and an observer that loads without one resets `eps`.
            vars(state).setdefault("_metadata", OrderedDict())[prefix[:-1]] = {"version": 3}
        below = ancestors | {id(node)}
        stack += [(f"{prefix}{name}.", child, below) for name, child in reversed(inner)]
    return state


def is_packed(child: Child) -> bool:
    """Whether it holds weights in a form of its own, as quantized layers do."""
    node = child.value
    if type(node) is not Call or is_module(node):
        return False
    return child.role == "module" or node.name.startswith(_PACKS)


def _fields_of_live_module(node: Any) -> dict[str, Any]:
    """An allowed class inside one that was not: a real module, with the same fields."""
    return getattr(node, "__dict__", {})


def _entries(fields: dict[str, Any], registry: str) -> list[tuple[str, Any]]:
    found = fields.get(registry)
    entries = found.items() if isinstance(found, dict) else ()
    return [(name, value) for name, value in entries if type(name) is str and value is not None]
