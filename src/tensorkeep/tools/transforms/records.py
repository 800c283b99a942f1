"""Keeps what saved training state says about names true after an edit, so that it resumes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.keys import OWN_KEY, joined
from tensorkeep.core.tree.nodes import Node
from tensorkeep.core.tree.paths import tensors_by_path, walk


def follow_edits(old: Node, new: Node, new_paths: Mapping[str, str]) -> tuple[Node, list[str]]:
    """The tree `new` with the recorded names that `new_paths` implies, and notes on that."""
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
    if isinstance(objects := _own_record(new).get("objects"), tuple):
        # A Checkpointer lists which of its entries hold the state of objects.
        names = [new_paths.get(name, name) for name in objects if type(name) is str]
        kept = tuple(name for name in names if name in new)
        if kept != objects:
            versions[id(new[OWN_KEY])] = {**new[OWN_KEY], "objects": kept}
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
        names = holder[key] if type(holder[key]) is list else [holder[key]]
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
    """The path that has most of `names`. Of equals, such as a model and its average, the first."""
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
