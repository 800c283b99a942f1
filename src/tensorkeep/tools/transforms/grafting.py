"""`--add`: puts one tree into another."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

from tensorkeep.core.tree import keys
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Call, Node, is_tensor
from tensorkeep.core.tree.paths import Visit, is_module, walk
from tensorkeep.errors import UsageError, listing
from tensorkeep.tools.transforms.state_dicts import without_modules


def graft(root: Node, path: str, part: Node, *, flat: bool = False) -> tuple[Node, list[str]]:
    """The tree with `part` at `path`, and the tensors of a module that were left out for that.

    In a state dict, or with `flat` anywhere, a state dict is added as dotted names, which is how
    `load_state_dict` expects it. With an empty `path`, the entries of `part` join those of `root`.
    """
    home = _home(root, path)
    name = path.removeprefix(f"{home.path}." if home.path else "")
    holder = home.value
    unregistered: list[str] = []
    spreads = flat or not name or _is_state_dict(holder)
    if spreads and is_module(part):
        part, unregistered, _ = without_modules(part)
    added: dict[Any, Node] = {name: part}
    if isinstance(part, dict) and (not name or (spreads and _is_state_dict(part))):
        added = keys.rename(part, keys.Renamer({"": name}))
    elif not name:
        raise UsageError("only a mapping can be added without a path", "Give the path to put it at")
    if flat and (others := [str(key) for key, value in added.items() if not is_tensor(value)]):
        cause = f"{listing(others)} cannot be added to a file that holds only tensors"
        raise UsageError(cause, "Write a .pt file, or add a branch of tensors", paths=others)
    _refuse_clashes(root, [keys.joined(home.path, str(each)) for each in added])
    extended = copy.copy(holder)
    extended.update(added)
    if type(extended) is OrderedDict and (versions := getattr(added, "_metadata", None)):
        own = getattr(holder, "_metadata", {})
        vars(extended)["_metadata"] = OrderedDict({**versions, **own})
    return substitute(root, {id(holder): extended}), unregistered


def _home(root: Node, path: str) -> Visit:
    """The innermost container that `path` leads through, which has to be a mapping."""
    above = [v for v in walk(root) if not v.parent or path.startswith(f"{v.path}.")]
    home = max((visit for visit in above if not is_tensor(visit.value)), key=_length, default=None)
    if home is None or not isinstance(home.value, dict):
        where = repr(home.path) if home and home.path else "the checkpoint"
        raise UsageError(f"{path!r} cannot be added, as {where} is not a mapping", paths=[path])
    return home


def _length(visit: Visit) -> int:
    return len(visit.path)


def _is_state_dict(mapping: dict[Any, Node]) -> bool:
    """Its values are tensors, some perhaps of a subclass."""
    values = mapping.values()
    are_tensors = all(is_tensor(v) or (type(v) is Call and v.how == "subclass") for v in values)
    return hasattr(mapping, "_metadata") or (bool(mapping) and are_tensors)


def _refuse_clashes(root: Node, paths: list[str]) -> None:
    taken = {visit.path for visit in walk(root)}
    if len(paths) == 1:  # a branch also clashes with the dotted names that go on from it
        taken.update(paths[0] for path in list(taken) if path.startswith(f"{paths[0]}."))
    if clashes := [path for path in paths if path in taken]:
        advice = "Choose another path, or --drop what is there"
        raise UsageError(f"it has {listing(clashes)} already", advice, paths=clashes)
