"""The state dict of a pickled `torch.nn.Module`, worked out without its class."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from tensorkeep.core import limits
from tensorkeep.core.tree.nodes import Call
from tensorkeep.core.tree.paths import Child, is_module, module_fields

_PACKS = ("torch.ScriptObject", "__torch__.torch.classes.")
_OBSERVERS = ("torch.ao.quantization.observer.", "torch.quantization.observer.")


def flatten_module(module: Call, prefix: str = "") -> OrderedDict[str, Any]:
    """Parameters and persistent buffers, in the order and under the names of `state_dict()`."""
    state: OrderedDict[str, Any] = OrderedDict()
    budget, path_bytes = limits.Budget(0), 0
    stack: list[tuple[str, Any, frozenset[int]]] = [(prefix, module, frozenset())]
    while stack:
        prefix, node, ancestors = stack.pop()
        node = getattr(node, "pickled", node)
        if id(node) in ancestors:
            continue
        fields = module_fields(node) or _fields_of_live_module(node)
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
            # Versions belong to classes, and so are in no file. Without theirs, these reset `eps`.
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
