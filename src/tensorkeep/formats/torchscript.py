"""TorchScript, libtorch and mobile archives: zip files of a module, whose code is never run."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeGuard

from tensorkeep.core import limits
from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.views import Quantizer, Tensor, element_span
from tensorkeep.core.tree.children import is_module
from tensorkeep.core.tree.copier import Copier
from tensorkeep.core.tree.nodes import (
    Call,
    Global,
    Node,
    Table,
    expect,
    expect_dict,
    is_tensor,
    nodes,
)
from tensorkeep.errors import CorruptError, TensorkeepError
from tensorkeep.formats.zip.records import TorchZip
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.torch_reading import ints

_CLASS = re.compile(
    r"^class (\w+)(\(Module\))?.*\n"
    r"(?:  __parameters__ = \[(.*)\n)?"
    r"(?:  __buffers__ = \[(.*)\n)?",
    re.MULTILINE,
)
_QUOTED = re.compile(r'"([^"]*)"')
_RENAMED = {"FLOAT": "float32", "DOUBLE": "float64", "BYTE": "uint8"}
_MODULE = Global("__torch__", "Module")  # classes had no names yet
_BY_ID = Global("torch.jit._pickle", "build_tensor_from_id")


def read_pickles(archive: TorchZip, data: bytes, reading: Reading, *, salvage: bool) -> Node:
    """An archive from torch 1.3 on: `data` is the module, and another pickle has its constants."""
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
        elif classes.declares_no_weights(module):
            module.state = _module_state({"state": module.state}, (), (), ())
    return with_constants(root, dict(enumerate(constants)))


class _Declaration(NamedTuple):
    is_module: bool = True
    parameters: frozenset[str] | None = None
    buffers: frozenset[str] | None = None


class _Classes:
    """Only the code says which tensors are parameters or buffers. It is searched as text."""

    def __init__(self, archive: TorchZip, budget: Budget, salvage: bool) -> None:
        self._budget = budget
        self._archive = archive
        self._salvage = salvage
        self._files: dict[str, dict[str, _Declaration]] = {}

    def is_module(self, node: Node) -> TypeGuard[Call]:
        return (
            type(node) is Call
            and node.how == "new"
            and type(node.callee) is Global
            and node.callee.module.startswith("__torch__")
            and not node.callee.module.startswith("__torch__.torch.classes")  # written in C++
            and self._declaration(node.callee).is_module
        )

    def sorted_state(self, module: Call) -> dict[str, Node]:
        fields = expect_dict(module.state)
        _, parameters, buffers = self._declaration(expect(module.callee, Global, "a class"))
        tensors = {name: value for name, value in fields.items() if is_tensor(value)}
        if parameters is None:
            parameters = frozenset(name for name in tensors if tensors[name].requires_grad)
        inner = {name for name, value in fields.items() if self.is_module(value)}
        # Before buffers were declared, every other tensor was one.
        return _module_state(fields, parameters, tensors if buffers is None else buffers, inner)

    def declares_no_weights(self, module: Call) -> bool:
        _, parameters, buffers = self._declaration(expect(module.callee, Global, "a class"))
        return parameters == buffers == frozenset() and not any(
            map(self.is_module, nodes(module.state))
        )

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


def read_model_json(archive: TorchZip, reading: Reading) -> Node:
    """An archive of torch 1.0 to 1.2, whose modules and tensors are described in JSON."""
    reading.torchscript = True
    limits.check("header_bytes", archive.size_of("model.json") or 0, "bytes in its model.json")
    data = archive.read("model.json")
    reading.budget.spend(sum(map(data.count, b"{[,")) // 2)
    try:
        model = json.loads(data)
        tensors = [_tensor(archive, entry) for entry in model.get("tensors", ())]
        values: Node = ()
        if "attributes.pkl" in archive:
            pickled, _ = read_pickle(archive.read("attributes.pkl"), reading)
            values = _TensorResolver(tensors).copy(pickled)
        root = _modules(model["mainModule"], tensors, values)
    except TensorkeepError:
        raise
    except RecursionError:
        raise limits.exceeded("nesting", "its model.json is nested too deeply") from None
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if type(error) is KeyError else str(error)
        raise CorruptError(f"the record 'model.json' is damaged: {cause:.300}") from None
    used = set(Table.of(root).views)
    return with_constants(root, {at: t for at, t in enumerate(tensors) if t not in used})


def _tensor(archive: TorchZip, entry: dict[str, Any]) -> Tensor:
    """Protobuf's JSON writes 64-bit numbers as strings, and leaves out empty lists."""
    quantized = bool(entry.get("isQuantized"))
    name = _RENAMED.get(entry["dataType"]) or entry["dataType"].lower()
    dtype = DTYPES[f"q{name}" if quantized else name]
    shape, strides = (
        ints([*map(int, expect(entry.get(key, []), list, key))]) for key in ("dims", "strides")
    )
    offset = expect(int(entry.get("offset", 0)), int, "an offset")
    record = expect(entry["data"]["key"], str, "a record's name")
    size = archive.size_of(record)
    count = offset + element_span(shape, strides) if size is None else size // dtype.itemsize
    device = expect(entry.get("device", "cpu"), str, "a device")
    storage = archive.storage(record, dtype, count, device)
    tensor = Tensor(storage, dtype, shape, strides, offset, bool(entry.get("requiresGrad")))
    if quantized:
        zero_point = expect(int(entry.get("zeroPoint", 0)), int, "a zero point")
        tensor.quantizer = Quantizer("per_tensor_affine", float(entry["scale"]), zero_point)
    return tensor


def _modules(main: dict[str, Any], tensors: list[Tensor], values: Any) -> Call:
    root = Call(_MODULE, "new")
    waiting = [(root, main)]
    while waiting:
        module, entry = waiting.pop()
        fields: dict[str, Node] = {}
        parameters, buffers, inner = set[str](), set[str](), set[str]()
        for attribute in entry.get("attributes", ()):
            index = int(attribute.get("id", 0))
            fields[_name(attribute)] = values[index] if index >= 0 else None
            if attribute.get("type") == "Tensor":
                buffers.add(_name(attribute))
        for parameter in entry.get("parameters", ()):
            fields[_name(parameter)] = _numbered(tensors, parameter.get("tensorId", 0))
            (buffers if parameter.get("isBuffer") else parameters).add(_name(parameter))
        for child in entry.get("submodules", ()):
            fields[_name(child)] = submodule = Call(_MODULE, "new")
            inner.add(_name(child))
            waiting.append((submodule, child))
        if (index := int(entry.get("getStateAttributeId", -1))) >= 0:
            fields.setdefault("state", values[index])
        module.state = _module_state(fields, parameters, buffers, inner)
    return root


class _TensorResolver(Copier):
    """The pickle of attributes refers to tensors by number, in either of two spellings."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def leaf(self, node: Node) -> Any:
        if type(node) is Call and node.callee == _BY_ID:
            return _numbered(self._tensors, node.args[0])
        if type(node) is Call and node.callee == Global("__main__", "TensorID"):
            return _numbered(self._tensors, node.state)
        if type(node) is Call and node.callee == Global("__main__", "IntList"):
            return node.state
        return super().leaf(node)


def _numbered(tensors: list[Tensor], number: Any) -> Tensor:
    if not 0 <= int(number) < len(tensors):
        raise ValueError(f"it refers to a tensor that is not among its {len(tensors)}")
    return tensors[int(number)]


def _name(entry: dict[str, Any]) -> str:
    return expect(entry["name"], str, "a name")


def _module_state(
    fields: Mapping[str, Node],
    parameters: Collection[str],
    buffers: Collection[str],
    modules: Collection[str],
) -> dict[str, Node]:
    """The shape of a pickled `torch.nn.Module`, which the rest of the package understands."""
    registries = {"_parameters": parameters, "_buffers": buffers, "_modules": modules}
    state: dict[str, Node] = {registry: {} for registry in registries}
    for name, value in fields.items():
        home = next((key for key, names in registries.items() if name in names), None)
        if home:
            expect_dict(state[home])[name] = value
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
