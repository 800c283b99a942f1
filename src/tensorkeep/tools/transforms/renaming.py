"""`--rename`: gives paths new names, whether the tree spells them nested, flat or both."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tensorkeep.core.report import Line, count_text, section
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.children import Child, children
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.keys import OWN_KEY, joined
from tensorkeep.core.tree.nodes import Call, Node, expect_dict, is_tensor
from tensorkeep.core.tree.paths import Visit, tensors_by_path, walk, walk_with
from tensorkeep.errors import UsageError, listing

Renames = Mapping[Any, str]  # from a path, or from a compiled regular expression over paths


@dataclass(frozen=True)
class Renamed:
    old: str
    new: str


def rename(root: Node, renames: Renames) -> tuple[Node, list[Renamed], list[str]]:
    """The new tree, the outermost paths that were renamed, and notes on them.

    All renames apply at once, so two names can swap. The records under `OWN_KEY` keep their names.
    """
    if not renames:
        return _with_records_updated(root, root, {})[0], [], []
    rules = _RenameRules(renames)
    steps = _plan(root, rules)
    rules.require_all_used(root)
    _refuse_clashes(steps)
    _refuse_disagreement(steps)
    new_paths = {step.visit.path: step.path for step in steps}
    tree, notes = _with_records_updated(root, substitute(root, _versions(steps, rules)), new_paths)
    return tree, [Renamed(step.visit.path, step.path) for step in steps if step.is_renamed], notes


class _RenameRules:
    def __init__(self, renames: Renames) -> None:
        self._expressions = {k: v for k, v in renames.items() if isinstance(k, re.Pattern)}
        plain = {old: new for old, new in renames.items() if old not in self._expressions}
        self._by_prefix = keys.Renamer(plain)
        self._unused = dict.fromkeys(self._expressions)

    def __call__(self, path: str) -> str | None:
        """Its new path, or None if no rule matches it."""
        new = self._by_prefix.find(path)
        for expression, replacement in self._expressions.items():
            try:
                result, count = expression.subn(replacement, path if new is None else new)
            except (re.error, IndexError) as error:
                raise UsageError(f"the replacement {replacement!r} is wrong: {error}") from None
            if count:
                self._unused.pop(expression, None)
                new = result
        return new

    def of_branch(self, path: str) -> str | None:
        """An expression for the names below a branch may end in the dot that follows it."""
        new = self(f"{path}.")
        if new is not None and (not new or new.endswith(".")):
            return new.removesuffix(".")
        return self(path)

    def require_all_used(self, root: Node) -> None:
        paths = (visit.path for visit in walk(root))
        self._by_prefix.require_all_used(p for p in paths if not p.startswith(f"{keys.OWN_KEY}."))
        for expression in self._unused:
            cause = f"the expression {expression.pattern!r} matches no path"
            raise UsageError(cause, keys.suggest(expression.pattern, root))


@dataclass(eq=False)
class _NewPlace:
    """A visit, and where it ends up."""

    visit: Visit
    parent: _NewPlace | None
    path: str
    is_renamed: bool  # or else it only follows its parent
    in_own_record: bool  # tensorkeep's, whose names stay


def _plan(root: Node, rules: _RenameRules) -> list[_NewPlace]:
    def step(visit: Visit, parent: _NewPlace | None) -> _NewPlace:
        name = visit.child.name
        in_own_record = name == keys.OWN_KEY or bool(parent and parent.in_own_record)
        is_leaf = is_tensor(visit.value) or not (visit.entered and children(visit.value))
        path = following = keys.joined(parent.path if parent else "", name or "")
        if parent and name is not None and not in_own_record:
            old = keys.joined(parent.visit.path, name)
            new = rules(old) if is_leaf else rules.of_branch(old)
            path = following if new is None else new
        if path != following and not path:
            advice = "`tensorkeep convert --key` writes one branch by itself"
            raise UsageError(f"{visit.path!r} would have no name", advice, paths=[visit.path])
        return _NewPlace(visit, parent, path, path != following, in_own_record)

    return [each for _, each in walk_with(root, step)]


def _refuse_clashes(steps: list[_NewPlace]) -> None:
    """Two values may have one new path only if they had one old path."""
    # An empty key adds nothing to its path, so it does not clash with the dict that holds it.
    named = [step for step in steps if step.visit.child.name and step.path]
    sources: dict[str, dict[str, None]] = defaultdict(dict)
    for step in named:
        sources[step.path][step.visit.path.partition("#")[0]] = None
    for path, old in sources.items():
        if len(old) > 1:
            cause = f"{listing(old)} would both be named {path!r}"
            raise UsageError(cause, "Choose another name, or drop one of them", paths=old)


def _refuse_disagreement(steps: list[_NewPlace]) -> None:
    """Refuse to rename an entry in two ways, where one mapping is saved under two paths."""
    first: dict[object, tuple[str, str]] = {}
    for step in steps:
        if step.parent and step.visit.child.name is not None:
            name = _relative(step.path, step.parent) or step.path
            other_name, other = first.setdefault(step.visit.child.slot, (name, step.visit.path))
            if name != other_name:
                cause = f"{other!r} and {step.visit.path!r} are one place in a shared object"
                raise UsageError(cause, "Rename both alike", paths=[other, step.visit.path])


@dataclass
class _Change:
    """What becomes of one mapping."""

    holder: Node
    owner: _NewPlace  # whose entries or attributes it holds
    names: dict[str, str | None] = field(default_factory=dict)  # None for an entry that leaves
    arrivals: dict[str, Node] = field(default_factory=dict)


def _versions(steps: list[_NewPlace], rules: _RenameRules) -> dict[int, Node]:
    mappings = {step.path: step for step in reversed(steps) if isinstance(step.visit.value, dict)}
    changes: dict[int, _Change] = {}
    for step in steps:
        if not (step.is_renamed and step.parent):
            continue
        child, home = step.visit.child, _home(step, step.parent, mappings)
        name = _relative(step.path, home) or ""
        _require_renamable(step, name if home is step.parent else None)
        change = changes.setdefault(id(child.holder), _Change(child.holder, step.parent))
        change.names[child.name or ""] = name if home is step.parent else None
        if home is not step.parent:
            into = home.visit.value
            changes.setdefault(id(into), _Change(into, home)).arrivals[name] = child.value
    return {key: _changed(change, rules) for key, change in changes.items()}


def _home(step: _NewPlace, parent: _NewPlace, mappings: dict[str, _NewPlace]) -> _NewPlace:
    """The innermost mapping that its new path leads through. The rest becomes a dotted name."""
    above = step.path
    while above:
        above = above.rpartition(".")[0]
        if above == parent.path:
            return parent
        if home := mappings.get(above):
            was_beside = step.visit.path.startswith(f"{home.visit.path}.") and home.parent is parent
            if not was_beside:
                return home
    raise UsageError(f"there is no mapping that could hold {step.path!r}", paths=[step.visit.path])


def _require_renamable(step: _NewPlace, name: str | None) -> None:
    """`name` is its new one in the same holder, or None if it leaves that."""
    child, path = step.visit.child, step.visit.path
    key = child.entry_key if _is_entry_of_call(child) else child.key
    if type(key) is not str or child.role == "key" or not _is_in_mapping(child):
        raise UsageError(f"{path!r} cannot be renamed, as its key is not text", paths=[path])
    if child.role != "entry" and (name is None or "." in name):
        raise UsageError(
            f"{path!r} is an attribute of an object, so it can only get another name there",
            "`tensorkeep convert --rename` turns modules into state dicts first",
            paths=[path],
        )


def _is_entry_of_call(child: Child) -> bool:
    return type(child.holder) is Call and child.role == "entry"


def _is_in_mapping(child: Child) -> bool:
    return isinstance(child.holder, dict) or _is_entry_of_call(child)


def _changed(change: _Change, rules: _RenameRules) -> Node:
    holder, owner = change.holder, change.owner

    def new_name(name: str) -> str | None:
        if name in change.names or not name.endswith("."):
            return change.names.get(name, name)
        path = rules.of_branch(keys.joined(owner.visit.path, name[:-1]))  # a module in `_metadata`
        if path is None or path == owner.path:
            return name if path is None else ""
        return (relative := _relative(path, owner)) and f"{relative}."

    if type(holder) is Call:
        return replace(holder, entries=list(keys.rename(dict(holder.entries), new_name).items()))
    renamed = keys.rename(expect_dict(holder), new_name)
    renamed.update(change.arrivals)
    return renamed


def _relative(path: str, holder: _NewPlace) -> str | None:
    prefix = f"{holder.path}." if holder.path else ""
    return path[len(prefix) :] if path.startswith(prefix) else None


def renamed_lines(renamed: list[Renamed]) -> Iterator[str | Line]:
    rows = [(each.old, f"-> {each.new}") for each in renamed]
    return section(f"Renamed {count_text(len(renamed), 'path')}", rows, "<<", 20)


def _with_records_updated(
    old: Node, new: Node, new_paths: Mapping[str, str]
) -> tuple[Node, list[str]]:
    """`new` with the names that optimizers and Checkpointers record brought up to date."""
    tensors = tensors_by_path(old) if new_paths else {}
    versions: dict[int, Node] = {}
    notes = []
    for visit in walk(new) if new_paths else ():
        if isinstance(visit.value, dict) and (names := list(_parameter_names(visit.value))):
            model = _model_of(names, tensors)
            renamed = {name: _below(model, name, new_paths) for name in names}
            if count := sum(name != renamed[name] for name in renamed):
                versions |= _with_names(visit.value, renamed)
                where = f"{visit.path!r}" if visit.path else "The optimizer"
                notes.append(f"{where} now has the new names of {count:,} of its parameters")
    record = _own_record(new)
    if isinstance(new, dict) and isinstance(objects := record.get("objects"), tuple):
        # A Checkpointer lists which of its entries hold the state of objects.
        names = [new_paths.get(name, name) for name in objects if type(name) is str]
        kept = tuple(name for name in names if name in new)
        if kept != objects:
            versions[id(record)] = {**record, "objects": kept}
    return substitute(new, versions), notes


def _own_record(state: Node) -> dict[Any, Node]:
    record = state.get(OWN_KEY) if isinstance(state, dict) else None
    return record if type(record) is dict else {}


def _holders_of_names(optimizer: dict[Any, Node]) -> Iterator[tuple[dict[Any, Node], str]]:
    """As `optimizer_state` records them, and as torch does when it is given named parameters."""
    for listed, key in (
        (_own_record(optimizer).get("parameters"), "name"),
        (optimizer.get("param_groups"), "param_names"),
    ):
        if type(listed) is list:
            yield from ((each, key) for each in listed if type(each) is dict and each.get(key))


def _parameter_names(optimizer: dict[Any, Node]) -> Iterator[str]:
    for holder, key in _holders_of_names(optimizer):
        names = held if type(held := holder[key]) is list else [held]
        yield from (name for name in names if type(name) is str)


def _with_names(optimizer: dict[Any, Node], renamed: dict[str, str]) -> dict[int, Node]:
    def new(name: Node) -> Node:
        return renamed[name] if type(name) is str else name

    return {
        id(holder): {**holder, key: list(map(new, old)) if type(old) is list else new(old)}
        for holder, key in _holders_of_names(optimizer)
        for old in [holder[key]]
    }


def _model_of(names: list[str], tensors: Mapping[str, object]) -> str:
    """The path of the branch that has most of `names`. In a tie, the first."""
    endings = tuple(f".{name}" for name in names[:8])
    candidates = {
        f".{path}".removesuffix(ending)[1:]: None
        for path in tensors
        for ending in endings
        if f".{path}".endswith(ending)
    }

    def fit(model: str) -> tuple[int, bool]:
        return sum(joined(model, name) in tensors for name in names), model == "model"

    return max(candidates, key=fit, default="")


def _below(model: str, name: str, new_paths: Mapping[str, str]) -> str:
    path = new_paths.get(joined(model, name))
    return name if path is None else path.removeprefix(f"{new_paths.get(model, model)}.")
