"""Reshapes a tree: modules as state dicts, tensors by name, names without a prefix."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import NamedTuple, TypeGuard

from tensorkeep.analysis.classify import ArrayWeights, classify
from tensorkeep.core.report import size_text
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor, Tensor, without_array_form
from tensorkeep.core.tree.children import (
    children,
    contents_slot,
    flatten_module,
    is_module,
    is_packed,
    tensor_slot,
    wrapper_form,
)
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.keys import MODEL_KEYS, rename
from tensorkeep.core.tree.nodes import Call, Node, is_array, is_tensor, nodes
from tensorkeep.core.tree.paths import Visit, edit, walk, walk_with
from tensorkeep.errors import UsageError, listing
from tensorkeep.pickling.numpy_arrays import is_in_a_record
from tensorkeep.tools.items import ComparedItem, content_text, list_contents


@dataclass(frozen=True)
class LeftOut:
    path: str
    reason: str
    is_tensor: bool = False


_Enclosing = tuple[Visit | None, Visit | None]  # the outermost module, and packed weights in that


class Flattened(NamedTuple):
    tree: Node
    unregistered: list[str]  # the tensors that no state dict has, and so are gone
    packed: list[str]  # those that keep their paths, since only a class knows their names


def without_modules(root: Node) -> Flattened:
    """The tree with each outermost module as its `state_dict()`."""
    detacher = _Detacher()
    changes: list[tuple[Visit, Node]] = []
    states: dict[int, dict[str, Node]] = {}
    unregistered, packed = [], []
    for visit, (module, pack) in walk_with(root, _module_and_pack):
        if module is visit and is_module(visit.value):
            if id(visit.value) not in states:
                states[id(visit.value)] = detacher.state_dict(visit.value)
            changes.append((visit, states[id(visit.value)]))
        elif not module or pack is visit:
            continue
        elif pack and is_tensor(visit.value):
            states[id(module.value)][visit.path.removeprefix(f"{module.path}.")] = visit.value
            packed.append(visit.path)
        elif detacher.lacks(visit):
            unregistered.append(visit.path)
    return Flattened(edit(root, changes), unregistered, packed)


def _module_and_pack(visit: Visit, outer: _Enclosing | None) -> _Enclosing:
    module, pack = outer or (None, None)
    if not module:
        return visit if is_module(visit.value) else None, None
    return module, pack or (visit if is_packed(visit.child) else None)


def without_containers(root: Node) -> tuple[Node, list[str]]:
    """The tree with a flat dict for each TensorDict or the like, and the paths of those."""
    changes: list[tuple[Visit, Node]] = []
    for visit in walk(root):
        if _stands_for_a_dict(visit.value):
            visit.pruned, flat = True, _flat_entries(visit.value)
            if any(map(is_tensor, flat.values())):
                changes.append((visit, flat))
    return edit(root, changes), [visit.path for visit, _ in changes]


def flat_tensors(root: Node, left_out: list[LeftOut]) -> dict[str, AnyTensor]:
    """Every tensor by its path, with numpy arrays and bare storages as tensors."""
    left_out += _wrappers_of_parts(root)
    items = list(list_contents(root).values())
    holders: set[ComparedItem | None] = {None}
    for item in reversed(items):
        if item.content.kind == "tensor" or item in holders:
            holders.update((item, item.parent))
    tensors: dict[str, AnyTensor] = {}
    for item in items:
        if item.content.kind == "tensor":
            name, number = item.path or "tensor", 1
            while name in tensors:
                number += 1
                name = f"{item.path}#{number}"
            tensors[name] = without_array_form(item.content.value)
        elif item not in holders and item.parent in holders:
            left_out.append(
                LeftOut(item.path or "<all>", f"it is not a tensor: {content_text(item.content)}")
            )
    return tensors


def with_torch_weights(root: Node) -> tuple[Node, list[str]]:
    """The tree with tensors for the arrays that `load_state_dict` would be given, and their paths.

    Those of a .npy or .npz file become tensors too, since a pickle would hold them in memory.
    """
    weights = ArrayWeights()
    arrays = [(visit, visit.value) for visit in walk(root) if is_array(visit.value)]
    chosen = [(v.path, array) for v, array in arrays if v in weights or _is_from_numpys_file(array)]
    versions = {id(array): without_array_form(array) for _, array in chosen}
    return substitute(root, versions), [path for path, _ in chosen]


def _is_from_numpys_file(array: Tensor) -> bool:
    return not (array.is_pickled_array or is_in_a_record(array))


def model_key(root: Node) -> str:
    """The path of the model's state dict in a checkpoint of training."""
    visits = (each.visit for each in classify(root) if each.use == "weight")
    weights = [v for v in visits if is_tensor(v.value) and v.value.shape and v.parent]
    holders = {visit.parent.path for visit in weights if visit.parent}
    key = ""
    while True:
        inside = (h.removeprefix(key) for h in holders if f"{h}.".startswith(key) and h != key[:-1])
        branches = sorted({path.partition(".")[0] for path in inside})
        usual = [name for name in MODEL_KEYS if name in branches]
        if not usual and (key[:-1] in holders or key[:-1].rpartition(".")[2] in MODEL_KEYS):
            return key[:-1]
        if not usual and len(branches) != 1:
            cause = f"several models: {listing(key + b for b in branches)}" if branches else ""
            raise UsageError(f"it holds {cause or 'no weights'}", "Choose a branch with --key")
        key += f"{(usual or branches)[0]}."


def without_prefixes(root: Node, prefixes: Sequence[str]) -> Node:
    """Take each prefix in turn off the keys of every mapping that holds tensors."""
    for given in prefixes:
        holders = [node for node in nodes(root) if isinstance(node, dict)]
        holders = [holder for holder in holders if any(map(_is_weight, holder.values()))]
        keys = [key for holder in holders for key in holder if type(key) is str]
        spellings = (f"{given}.",) if given[-1:].isalnum() else (f"{given}.", given)
        prefix = next((p for p in spellings if any(_begins(key, p) for key in keys)), None)
        if not prefix:
            raise UsageError(
                f"no name begins with the prefix {given!r}", f"The names include {listing(keys, 4)}"
            )
        strip = methodcaller("removeprefix", prefix)
        root = substitute(root, {id(holder): rename(holder, strip) for holder in holders})
    return root


def _stands_for_a_dict(node: Node) -> TypeGuard[Call]:
    slot = contents_slot(node) if type(node) is Call else None
    return slot is not None and isinstance(slot.value, dict)


def _flat_entries(container: Call) -> dict[str, Node]:
    flat: dict[str, Node] = {}
    for visit in walk(container):
        if visit.child.role == "key":
            visit.pruned = True
        elif not (visit.entered and _stands_for_a_dict(visit.value)):
            visit.pruned = True
            flat[f"{visit.path}#{len(flat)}" if visit.path in flat else visit.path] = visit.value
    return flat


def unknown_bytes(root: Node) -> list[LeftOut]:
    """The storages that only the code of a class can make sense of."""
    found = []
    for visit, maker in walk_with(root, _nearest_object):
        value = visit.value
        # As an argument it has only a position, where an attribute would have a name.
        is_argument = type(visit.child.holder) is tuple
        if maker and is_argument and isinstance(value, Storage) and value.nbytes:
            reason = (
                f"only {maker.name:.200} knows what its {size_text(value.nbytes)} of bytes mean"
            )
            found.append(LeftOut(visit.path, reason, True))
    return found


def _nearest_object(visit: Visit, outer: Call | None) -> Call | None:
    """The object that a visit lies in, unless that is a module."""
    value = visit.value
    if type(value) is not Call or _stands_for_a_dict(value):
        return outer
    return None if is_module(value) else value


def _wrappers_of_parts(root: Node) -> Iterator[LeftOut]:
    for visit in walk(root):
        if type(value := visit.value) is Call and (form := _form_of_several_parts(value)):
            reason = f"only {value.name:.200} knows how its parts, which are kept, make a {form}"
            yield LeftOut(visit.path, reason, True)


def _form_of_several_parts(node: Node) -> str | None:
    """Of a wrapper subclass that does not stand for one tensor."""
    form = wrapper_form(node) if type(node) is Call and node.how == "subclass" else None
    if not form or is_tensor(children(node)[0].value):
        return None
    return f"{form[0]:.40}{list(form[1])}"


class _Detacher:
    """Gives plain tensors for parameters, as `state_dict()` does. Tied ones stay tied."""

    def __init__(self) -> None:
        self._plain: dict[int, Node] = {}

    def state_dict(self, module: Call) -> OrderedDict[str, Node]:
        state = flatten_module(module)
        state.update({name: self._detached(value) for name, value in state.items()})
        return state

    def lacks(self, visit: Visit) -> bool:
        """Whether a tensor with elements is here that no state dict has."""
        if not (is_tensor(visit.value) and visit.value.nbytes):
            return False
        while visit.parent and not is_module(visit.parent.value):  # such as a part of a subclass
            visit = visit.parent
        return id(visit.value) not in self._plain

    def _detached(self, value: Node) -> Node:
        if is_tensor(value) and id(value) not in self._plain:
            plain = replace(value, parameter=False, requires_grad=False, attributes=None)
            self._plain[id(value)] = plain
        return self._plain.setdefault(id(value), value)


def _is_weight(value: Node) -> bool:
    is_disguised = type(value) is Call and tensor_slot(value) is not None
    return is_tensor(value) or is_disguised or isinstance(value, Storage)


def _begins(key: object, prefix: str) -> bool:
    return type(key) is str and key.startswith(prefix) and key != prefix
