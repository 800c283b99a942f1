"""Scratch state: the work buffers that modules keep between calls, and the tree without them.

Nothing here guesses. A tensor is scratch because its module says so, or because it has one of the
names below; any other plain attribute may be a mask, an anchor or an unregistered weight.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from tensorkeep.core.tensors.views import emptied
from tensorkeep.core.tree.children import is_module, module_fields
from tensorkeep.core.tree.copier import Copier
from tensorkeep.core.tree.nodes import SEQUENCES, Call, Global, Node, is_tensor, nodes
from tensorkeep.core.tree.paths import Visit, edit, walk
from tensorkeep.core.tree.selection import Selection

DECLARATION = "_scratch_attributes"
PYTORCH_NAMES = frozenset(
    {"output", "outputs", "_output", "grad_input", "grad_output", "gradInput"}
    | {"finput", "fgradInput"}
)

_LUA_PACKAGES = ("nn", "cunn", "cudnn", "inn", "fbnn", "nngraph")
_LUA_NAMES = "output gradInput finput fgradInput _input _output _gradInput _gradOutput"
# What each layer's own clearState empties, by the end of its class name.
_LUA_LAYER_NAMES = {
    "Add": "_ones",
    "BatchNormalization": "buffer buffer2 centered std normalized save_mean save_std",
    "Bilinear": "buff1 buff2",
    "CAdd": "_bias _gradBias _expand _repeat",
    "CMul": "_weight _gradWeight _expand _repeat _sum",
    "CMulTable": "tout",
    "Cosine": "_weight _sum _inputNorm _weightNorm",
    "CosineDistance": "buffer w1 w22 w w32 ones",
    "CrossMapLRN": "scale paddedRatio accumRatio",
    "DivisiveNormalization": "ones _coef",
    "DotProduct": "buffer",
    "Dropout": "noise",
    "Euclidean": "_weight _div _sum _expand _expand2 _expand3 _repeat _repeat2",
    "Linear": "addBuffer",
    "LogSigmoid": "buffer",
    "LookupTable": "_count _sorted _indices",
    "LSTM": "cell gates buffer1 buffer2 buffer3 grad_c0 grad_h0 grad_x",
    "Max": "_indices indices",
    "MaxPooling": "indices",
    "Min": "_indices indices",
    "Normalize": "_indices buffer norm normp cross",
    "PairwiseDistance": "diff outExpand grad ones",
    "PReLU": "gradWeightBuf gradWeightBuf2",
    "RReLU": "noise",
    "SubtractiveNormalization": "ones _coef",
    "VanillaRNN": "buffer1 buffer2 grad_h grad_h0 grad_x",
}
_GRAPH_NODE_NAMES = frozenset({"input", "gradOutput", "gradOutputBuffer"})


class Scratch:
    """Knows which places of one tree hold scratch."""

    def __init__(self, root: Node) -> None:
        self._names: dict[int, Collection[str]] = {}  # by the id of the dict that has them
        self._held: list[Node] = []  # so that those ids stay theirs
        for node in nodes(root):
            if type(node) is not Call:
                continue
            if fields := module_fields(node):
                self._held.append(fields)
                self._names[id(fields)] = PYTORCH_NAMES | _declared(node)
            elif not isinstance(node.state, dict):
                continue
            elif node.name in ("nngraph.Node", "graph.Node"):
                self._names[id(node.state.get("data"))] = _GRAPH_NODE_NAMES
            elif is_lua_module(node):
                self._names[id(node.state)] = _lua_names(node.name)

    def begins_at(self, visit: Visit) -> bool:
        child = visit.child
        return child.role != "key" and child.name in self._names.get(id(child.holder), ())

    def place_of(self, visit: Visit) -> Visit | None:
        """The scratch attribute that holds the visited tensor, if one does."""
        if not is_tensor(visit.value) or visit.value.parameter:
            return None
        step = visit
        while not self.begins_at(step):
            if step.parent is None or not _is_container(step.parent.value):
                return None
            step = step.parent
        return step


def without_scratch(root: Node) -> Selection:
    """A tree in which each scratch tensor is an empty one. `root` is left as it is."""
    scratch = Scratch(root)
    places: dict[object, Visit] = {}
    removed: dict[object, Visit] = {}
    for visit in walk(root):
        if (place := scratch.place_of(visit)) and visit.stored.nbytes:
            places.setdefault(place.child.slot, place)
            removed.setdefault((place.child.slot, visit.child.slot), visit)
    # Each place gets a copy, so that a list which something else holds too stays whole there.
    emptier = _Emptier()
    changes = [(place, emptier.copy(place.value)) for place in places.values()]
    return Selection(edit(root, changes), list(removed.values()))


def is_lua_module(node: Node) -> bool:
    """Whether `node` was a layer or criterion of Torch7, or of its port `torch.legacy.nn`."""
    if type(node) is not Call or not isinstance(node.state, dict) or is_module(node):
        return False
    known = node.name.partition(".")[0] in _LUA_PACKAGES
    return "gradInput" in node.state or (known and "output" in node.state)


class _Emptier(Copier):
    def leaf(self, node: Node) -> Any:
        if is_tensor(node):
            return node if node.parameter else emptied(node)
        return super().leaf(node) if _is_container(node) else node


def _is_container(node: Node) -> bool:
    """Lists, dicts, their subclasses, named tuples and tensor subclasses, but no other object."""
    if type(node) is not Call:
        return isinstance(node, dict) or type(node) in SEQUENCES
    if is_module(node) or is_lua_module(node):
        return False
    named_tuple = node.how == "new" and node.state is None
    return bool(node.items or node.entries or named_tuple or node.how == "subclass")


def _lua_names(class_name: str) -> frozenset[str]:
    own = [names for ending, names in _LUA_LAYER_NAMES.items() if class_name.endswith(ending)]
    return frozenset(" ".join([_LUA_NAMES, *own]).split())


def _declared(module: Call) -> set[str]:
    """The names that the module declares itself, and those of its class and the class's bases."""
    owners = [module_fields(module), *(vars(base) for base in _imported_classes(module))]
    found: list[Any] = [owner.get(DECLARATION) for owner in owners]
    listed = [names if type(names) in SEQUENCES else [names] for names in found]
    return {name for names in listed for name in names if type(name) is str}


def _imported_classes(module: Call) -> Iterator[type]:
    """Its class and bases, if they are imported already. Dictionaries are read, so nothing runs."""
    name = module.callee if module.how == "new" else next(iter(module.args), module.callee)
    if type(name) is not Global:
        return
    found: object = sys.modules.get(name.module)
    for step in name.name.split("."):
        if issubclass(type(found), ModuleType):
            found = object.__getattribute__(found, "__dict__").get(step)
        elif issubclass(type(found), type):
            found = vars(found).get(step)
    if issubclass(type(found), type):
        yield from found.__mro__  # type: ignore[attr-defined]
