"""Reads an archive from torch 1.3 on: a pickle of the module, and one of its code's constants."""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorkeep.core.limits import Budget
from tensorkeep.core.tree.nodes import Call, Global, Node, is_tensor, nodes
from tensorkeep.core.tree.paths import is_module
from tensorkeep.errors import CorruptError
from tensorkeep.formats.torchscript.modules import module_state, with_constants
from tensorkeep.formats.zip.archive import Archive
from tensorkeep.pickling.reader import Reading, read_pickle

_CLASS = re.compile(
    r"^class (\w+)(\(Module\))?.*\n"
    r"(?:  __parameters__ = \[(.*)\n)?"
    r"(?:  __buffers__ = \[(.*)\n)?",
    re.MULTILINE,
)
_QUOTED = re.compile(r'"([^"]*)"')


def matches(archive: Archive, data: bytes) -> bool:
    return "constants.pkl" in archive or data.startswith(b"\x80\x02c__torch__")


def read(archive: Archive, data: bytes, reading: Reading, *, salvage: bool) -> Node:
    reading.torchscript = True
    root, _ = read_pickle(data, reading, archive.persistent_loader("data/"))
    constants: Node = ()
    try:
        if "constants.pkl" in archive or archive.has_code:
            loader = archive.persistent_loader("constants/")
            constants, _ = read_pickle(archive.read("constants.pkl"), reading, loader)
        if type(constants) is not tuple:
            raise CorruptError("the record 'constants.pkl' does not hold a tuple")
    except CorruptError:
        if not salvage:
            raise
        constants = ()
    classes = _Classes(archive, reading.budget, salvage)
    for module in [node for node in nodes(root) if classes.is_module(node)]:
        if is_module(module) and not archive.has_code:  # we have read and saved it before
            continue
        if type(module.state) is dict:  # and not whatever its own __getstate__ returned
            reading.budget.spend(len(module.state))
            if all(type(name) is str for name in module.state):
                module.state = classes.sorted_state(module)
    return with_constants(root, dict(enumerate(constants)))


class _Declaration(NamedTuple):
    is_module: bool = True
    parameters: frozenset[str] | None = None
    buffers: frozenset[str] | None = None


class _Classes:
    """Only the code says which tensors are parameters or buffers. It is searched as text."""

    def __init__(self, archive: Archive, budget: Budget, salvage: bool) -> None:
        self._budget = budget
        self._archive = archive
        self._salvage = salvage
        self._files: dict[str, dict[str, _Declaration]] = {}

    def is_module(self, node: Node) -> bool:
        return (
            type(node) is Call
            and node.how == "new"
            and type(node.callee) is Global
            and node.callee.module.startswith("__torch__")
            and not node.callee.module.startswith("__torch__.torch.classes")  # written in C++
            and self._declaration(node.callee).is_module
        )

    def sorted_state(self, module: Call) -> dict[str, Node]:
        fields = module.state
        _, parameters, buffers = self._declaration(module.callee)
        tensors = frozenset(name for name, value in fields.items() if is_tensor(value))
        if parameters is None:
            parameters = frozenset(name for name in tensors if fields[name].requires_grad)
        inner = {name for name, value in fields.items() if self.is_module(value)}
        # Before buffers were declared, every other tensor was one.
        return module_state(fields, parameters, tensors if buffers is None else buffers, inner)

    def _declaration(self, name: Global) -> _Declaration:
        if name.module not in self._files:
            code = self._code(name.module) + "\n"
            self._budget.spend(len(code) // 64 + code.count('"') + 4 * code.count("\nclass "))
            self._files[name.module] = {
                found[1]: _Declaration(bool(found[2]), _names(found[3]), _names(found[4]))
                for found in _CLASS.finditer(code)
            }
        return self._files[name.module].get(name.name, _Declaration())

    def _code(self, module: str) -> str:
        record = f"code/{module.replace('.', '/')}.py"
        try:
            if self._archive.has_code:
                return self._archive.peek(record).decode("utf-8", "replace")
        except CorruptError:
            if not self._salvage:
                raise
        return ""


def _names(listed: str | None) -> frozenset[str] | None:
    return None if listed is None else frozenset(_QUOTED.findall(listed))
