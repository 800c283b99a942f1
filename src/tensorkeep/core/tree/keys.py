"""The one meaning of `key=`, and the one way to rename the entries of a state dict."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from tensorkeep.core.tree.children import children, contents, flatten_module, is_module
from tensorkeep.core.tree.nodes import Call, Node
from tensorkeep.core.tree.paths import tensors_by_path, walk
from tensorkeep.core.tree.selection import Branches, suggestion
from tensorkeep.errors import UsageError, listing

OWN_KEY = "tensorkeep"  # in saved state: what is ours, beside what is the user's
MODEL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "weights")

EntriesOf = Callable[[Node], Mapping[str, Node]]


def entries(node: Node) -> Mapping[str, Node]:
    """What `node` holds, by the names that paths give it."""
    if isinstance(node, Mapping) and all(type(name) is str for name in node):
        return node
    found: dict[str, Node] = {}
    stands_for = contents(node) if type(node) is Call else None
    for child in children(node) if stands_for is None else stands_for:
        inside = entries(child.value) if child.name is None else {child.name: child.value}
        for name, value in inside.items():
            found[f"{name}#{len(found)}" if name in found else name] = value  # such as 1 and "1"
    return found


def branch(root: Node, key: str, entries_of: EntriesOf = entries) -> Node:
    """All that has the path `key` or lies below it, whether the names are nested, flat or both."""
    parts = list(_parts(root, key, entries_of)) if key else [root]
    if not parts:
        raise UsageError(f"there is nothing at the key {key!r}", suggest(key, root), paths=[key])
    return parts[0] if len(parts) == 1 else _merged(parts, key, entries_of)


def branch_of_each(roots: Sequence[Node], key: str) -> list[Node]:
    """For checkpoints that hold one model in several ways: one that lacks `key` is taken whole."""
    have = [not key or any(True for _ in _parts(root, key, entries)) for root in roots]
    if not any(have):
        which = "neither checkpoint" if len(roots) == 2 else "no checkpoint"
        raise UsageError(f"{which} has the key {key!r}", suggest(key, *roots), paths=[key])
    return [branch(root, key) if has else root for root, has in zip(roots, have, strict=True)]


def rename(mapping: Mapping[Any, Node], new_name: Callable[[str], str | None]) -> dict[Any, Node]:
    """The entries under new names, with the versions of their modules. None leaves one out."""
    renamed: dict[Any, Node] = OrderedDict() if isinstance(mapping, OrderedDict) else {}
    for old, value in mapping.items():
        new = new_name(old) if type(old) is str else old
        if new is None and old is not None:
            continue
        new = old if new == "" else new
        if new in renamed:
            raise UsageError(f"two entries would be named {new!r}", paths=[str(old)])
        renamed[new] = value
    if isinstance(renamed, OrderedDict):
        vars(renamed).update(vars(mapping))
        if isinstance(versions := vars(renamed).get("_metadata"), dict):
            vars(renamed)["_metadata"] = _renamed_versions(versions, new_name)
    return renamed


class Renamer:
    """`{old: new}` for names and for branches, which end at a dot. The longest `old` decides.

    An empty `new` takes a prefix off, and an empty `old` puts one in front of every name.
    """

    def __init__(self, renames: Mapping[str, str]) -> None:
        for old, new in renames.items():
            if type(old) is not str or type(new) is not str:
                raise UsageError(f"rename maps old names to new ones, not {old!r} to {new!r}")
        self._new = {old.removesuffix("."): new.removesuffix(".") for old, new in renames.items()}
        self._unused = dict.fromkeys(self._new)
        self._branches = Branches(filter(None, self._new))

    def __call__(self, name: str) -> str:
        return name if (new := self.find(name)) is None else new

    def find(self, name: str) -> str | None:
        """The new name, or None if no rename covers it."""
        matching = [""] * ("" in self._new) + self._branches.holding(name)
        for old in matching:
            self._unused.pop(old, None)
        if not matching:
            return None
        old = matching[-1]
        new, rest = self._new[old], name[len(old) :] if old else f".{name}"
        return new + rest if new else rest.removeprefix(".")

    def require_all_used(self, names: Iterable[str]) -> None:
        for old in self._unused:
            names = list(names)
            inside = (name for name in names if f".{old}." in f"{name}.")
            longer = next((name[: f"{name}.".index(f".{old}.")] for name in inside), None)
            advice = f"Give the whole path, as in {f'{longer}.{old}'!r}" if longer else ""
            cause = f"there is nothing named {old!r} to rename"
            raise UsageError(cause, advice or suggestion(old, names), paths=[old])


def joined(*steps: str) -> str:
    return ".".join(filter(None, steps))


def suggest(key: str, *roots: Node) -> str:
    """Advice for a key that is not there."""
    paths = {visit.path: None for root in roots for visit in walk(root) if visit.depth <= 2}
    return suggestion(key, sorted(paths, key=lambda path: path.count(".")))


def _renamed_versions(
    versions: dict[Any, Node], new_name: Callable[[str], str | None]
) -> dict[Any, Node]:
    """A state dict's `_metadata` under the new names. In a clash the renamed one stays."""
    staying, moved = {}, {}
    for path, facts in versions.items():
        prefix = f"{path}." if path else ""
        new = new_name(prefix) if type(path) is str else prefix
        if new == prefix:
            staying[path] = facts
        elif new is not None:
            moved[new.removesuffix(".")] = facts
    return type(versions)(staying | moved)


def _parts(root: Node, key: str, entries_of: EntriesOf) -> Iterator[Node]:
    """Each value whose path is `key`, and each mapping's dotted names that go on from it."""
    inside, has_yielded_below = entries_of(root), False
    for name, value in inside.items():
        if name == key:
            yield value
        elif key.startswith(f"{name}."):
            yield from _parts(value, key[len(name) + 1 :], entries_of)
        elif name.startswith(f"{key}.") and not has_yielded_below:
            has_yielded_below = True
            yield _below(inside, f"{key}.")


def _below(mapping: Mapping[str, Node], prefix: str) -> dict[str, Node]:
    return rename(mapping, lambda name: name[len(prefix) :] if name.startswith(prefix) else None)


def _merged(parts: list[Node], key: str, entries_of: EntriesOf) -> OrderedDict[str, Node]:
    merged: OrderedDict[str, Node] = OrderedDict()
    for part in parts:
        inside = entries_of(part)
        if is_module(part):
            inside = flatten_module(part) | tensors_by_path(part)
        elif not inside and not isinstance(part, Mapping):  # such as "w", beside "w.scale"
            inside = {key.rpartition(".")[2]: part}
        if clashes := [f"{key}.{name}" for name in inside if name in merged]:
            cause = f"several values have the path {listing(clashes)}"
            raise UsageError(cause, "Choose a key above or below it", paths=clashes)
        merged.update(inside)
        if isinstance(versions := getattr(inside, "_metadata", None), dict):
            vars(merged).setdefault("_metadata", OrderedDict()).update(versions)
    return merged


def is_optimizer_state(state: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether it has `state` and `param_groups`, as `Optimizer.state_dict()` does."""
    if not isinstance(state, Mapping):
        return False
    per_parameter, groups = state.get("state"), state.get("param_groups")
    # A tree has a call where the optimizer itself was pickled, with its defaultdict.
    is_pickled = type(per_parameter) is Call and per_parameter.name == "collections.defaultdict"
    return (
        (is_pickled or isinstance(per_parameter, Mapping))
        and isinstance(groups, list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
    )
