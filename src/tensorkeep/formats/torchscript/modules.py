"""Gives scripted modules the shape of a pickled `torch.nn.Module`, which the rest understands."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tensorkeep.core.tree.nodes import Call, Node


def module_state(
    fields: Mapping[str, Node],
    parameters: Collection[str],
    buffers: Collection[str],
    modules: Collection[str],
) -> dict[str, Node]:
    registries = {"_parameters": parameters, "_buffers": buffers, "_modules": modules}
    state: dict[str, Node] = {registry: {} for registry in registries}
    for name, value in fields.items():
        home = next((key for key, names in registries.items() if name in names), None)
        if home:
            state[home][name] = value
        else:
            state[_unused(name, fields) if name in registries else name] = value
    return state


def with_constants(root: Node, constants: Mapping[int, Node]) -> Node:
    """Tracing and freezing move tensors into the code, which calls them `CONSTANTS.c0` etc."""
    if not constants:
        return root
    named = {f"c{index}": value for index, value in constants.items()}
    if type(root) is not Call:
        return {"data": root, "CONSTANTS": named}
    if type(root.state) is not dict:
        root.state = {"state": root.state}
    root.state[_unused("CONSTANTS", root.state)] = named
    return root


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name
