"""Reads an archive of torch 1.0 to 1.2, whose modules and tensors are described in JSON."""

from __future__ import annotations

import json
from typing import Any

from tensorkeep.core import limits
from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.views import Quantizer, Tensor, element_span
from tensorkeep.core.tree.copier import Copier
from tensorkeep.core.tree.nodes import Call, Global, Node, Table
from tensorkeep.errors import CorruptError, TensorkeepError
from tensorkeep.formats.torchscript.modules import module_state, with_constants
from tensorkeep.formats.zip.archive import Archive
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.torch_reading import expect, ints

_RENAMED = {"FLOAT": "float32", "DOUBLE": "float64", "BYTE": "uint8"}
_MODULE = Global("__torch__", "Module")  # classes had no names yet
_BY_ID = Global("torch.jit._pickle", "build_tensor_from_id")


def read(archive: Archive, reading: Reading) -> Node:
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


def _tensor(archive: Archive, entry: dict[str, Any]) -> Tensor:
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


def _modules(main: dict[str, Any], tensors: list[Tensor], values: Node) -> Call:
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
            fields[_name(child)] = Call(_MODULE, "new")
            inner.add(_name(child))
            waiting.append((fields[_name(child)], child))
        if (index := int(entry.get("getStateAttributeId", -1))) >= 0:
            fields.setdefault("state", values[index])
        module.state = module_state(fields, parameters, buffers, inner)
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
