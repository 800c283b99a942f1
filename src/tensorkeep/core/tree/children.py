"""What a user would call the contents of one node, each with the step that it adds to a path."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Literal, NamedTuple

from tensorkeep.core.tree import disguises
from tensorkeep.core.tree.disguises import Slot
from tensorkeep.core.tree.nodes import ATOMS, SEQUENCES, Call, Global, Node, is_tensor

# A "key" is a dict key, or another part of its holder that edits leave alone.
Role = Literal["root", "entry", "key", "item", "attribute", "parameter", "buffer", "module"]
MODULE_REGISTRIES: dict[str, Role] = {
    "_parameters": "parameter",
    "_buffers": "buffer",
    "_modules": "module",
}
# It keeps the module that it runs in its first argument.
_COMPILED = Global("torch._dynamo.eval_frame", "OptimizedModule")
_NDARRAY = Global("numpy", "ndarray")
# What a container and its entries know of their own place in it.
_LINKS = ("_parent", "_metadata", "_flags_cache")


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
    if disguises.is_module_dict(node.state):
        return node.state  # type: ignore[no-any-return]
    slot = disguises.module_slot(node) if node.args else None
    return slot.value if slot else {}


def is_module(node: Node) -> bool:
    return bool(module_fields(node))


def contents(call: Call) -> list[Child] | None:
    """The entries or items of an object that stands for a dict or a list. Of any other, None."""
    if not (slot := disguises.contents_slot(call)):
        return None
    found = children(slot.value)
    for at, child in enumerate(found):
        if box := disguises.boxed_slot(child.value):
            found[at] = Child(child.name, box.value, "attribute", *box)
    return found


def _named(mapping: dict[Any, Node], role: Role) -> list[Child]:
    found: list[Child] = []
    for index, (key, value) in enumerate(mapping.items()):
        found += _entry(index, key, Child(key, value, role, mapping, key))
    if type(mapping) is OrderedDict:
        extra = [(name, value) for name, value in vars(mapping).items() if name != "_metadata"]
        found += [Child(name, value, "key", mapping, name) for name, value in extra]
    return found


def _entry(index: int, key: Node, child: Child) -> tuple[Child, ...]:
    """Name an entry by its key. A key that is no plain value gets a path of its own."""
    if type(key) is str:
        return (child,)
    if (name := _key_name(key)) is not None:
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
    tensor = None if module else disguises.tensor_slot(call)
    if tensor:
        found = [Child(None, tensor.value, "item", *tensor), *_other_arguments(call, tensor)]
    elif _is_compiled(call):
        found = [Child("_orig_mod", call.args[0], "item", call.args, 0)]
        found += _other_arguments(call, Slot(call.args, 0))
    elif module and (slot := disguises.module_slot(call)) and slot.value is module_fields(call):
        attribute_dicts, found = [slot.value, *attribute_dicts], _other_arguments(call, slot)
    else:
        # The arguments of a named tuple are its items.
        found = _numbered(call.args, "args." if call.items or call.entries or call.state else "")
    found += _named(call.kwargs or {}, "attribute")
    found += [Child(str(at), v, "item", call, ("items", at)) for at, v in enumerate(call.items)]
    for at, (key, value) in enumerate(call.entries):
        found += _entry(at, key, Child(key, value, "entry", call, ("entries", at)))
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
            inside = _named(child.value, "attribute")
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
    if not (slot := disguises.contents_slot(call)):
        return None
    private = [name for name in slot.holder if name != slot.key and name not in _LINKS]
    own = [Child(name, slot.holder[name], "key", slot.holder, name) for name in private]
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
