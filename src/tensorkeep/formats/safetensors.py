"""Reads and writes safetensors. The whole header is checked before any tensor is offered."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple, TypeGuard

from tensorkeep.core import limits
from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.storage import LostStorage, MappedStorage, Storage
from tensorkeep.core.tensors.views import MOST_DIMS, AnyTensor, Shape, Tensor
from tensorkeep.core.tree.nodes import Node, expect_dict
from tensorkeep.errors import (
    FETCH_OR_RECOVER,
    CorruptError,
    FormatError,
    TruncatedError,
    UnsavableError,
    listing,
)
from tensorkeep.files.output import Output
from tensorkeep.files.sinks import Sink
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.catalog import Annex
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.json_header import read_json

LENGTH = struct.Struct("<Q")
METADATA = "__metadata__"
BY_CODE = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}
# The header counts 4-bit values along the last dimension, where torch counts pairs of them.
FLOAT4_PAIR = BY_CODE["F4"]
_ALIGNMENT = 8  # of the first tensor: the widest dtype that the format has
_LONGEST_HEADER = 100_000_000  # that the safetensors library accepts


class _Declared(NamedTuple):
    begin: int  # counted from the end of the header
    end: int
    name: str
    dtype: DType
    shape: Shape


def read(source: Source, options: ReadOptions) -> Document:
    header, start = _header(source)
    metadata = _metadata(header.pop(METADATA, None))
    limits.check("records", len(header), "tensors")
    entries = [_declared(name, fields) for name, fields in header.items()]
    available = source.size - start
    in_file_order = sorted(entries, key=lambda entry: (entry.begin, entry.end))
    faults = _faults(in_file_order, available)
    if not options.salvage:
        _require_sound(in_file_order, faults, available)
    tree = {}
    for begin, _, name, dtype, shape in entries:
        nbytes = prod(shape) * dtype.itemsize
        storage: Storage
        if name in faults:
            storage = LostStorage(nbytes, "cpu", dtype, faults[name])
        else:
            storage = StoredRange(source, start + min(begin, available), nbytes, "cpu", dtype)
        tree[name] = Tensor.contiguous(storage, dtype, shape)
    source.consumed(source.size)
    return Document(
        catalog.SAFETENSORS,
        tree,
        [source],
        options.reading(source),
        structure_bytes=start,
        metadata=metadata,
        trailing_bytes=max(available - max((entry.end for entry in entries), default=0), 0),
    )


def _header(source: Source) -> tuple[dict[str, Any], int]:
    """The header, and where it ends."""
    (size,) = LENGTH.unpack(source.read(0, LENGTH.size))
    limits.check("header_bytes", size, "bytes of header")
    if LENGTH.size + size > source.size:
        raise TruncatedError(
            f"the file is truncated: expected a header of {size:,} bytes, found "
            f"{source.size - LENGTH.size:,}",
            "No tensor is left in it, so fetch it again",
        )
    return read_json(source, LENGTH.size, size, "header"), LENGTH.size + size


def _metadata(found: Any) -> dict[str, str]:
    if found is None:
        return {}
    if not isinstance(found, dict) or not all(type(value) is str for value in found.values()):
        raise CorruptError(f"its {METADATA} must map text to text, but is {found!r:.200}")
    return found


def _declared(name: str, fields: Any) -> _Declared:
    if not isinstance(fields, dict):
        raise _misdescribed(name, "its entry", fields)
    code, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if type(code) is not str:
        raise _misdescribed(name, "its dtype", code)
    if not _are_counts(shape):
        raise _misdescribed(name, "its shape", shape)
    if not _are_counts(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise _misdescribed(name, "its data_offsets", offsets)
    if code not in BY_CODE:
        raise FormatError(
            f"tensor {name!r:.200} has the dtype {code!r:.40}, which cannot be read",
            f"Those that can are {', '.join(BY_CODE)}",
        )
    if BY_CODE[code] is FLOAT4_PAIR:
        if not shape or shape[-1] % 2:
            raise FormatError(
                f"tensor {name!r:.200} has 4-bit values in the shape {shape}",
                "They can be read only in pairs, which needs an even last dimension",
            )
        shape[-1] //= 2
    return _Declared(offsets[0], offsets[1], name, BY_CODE[code], tuple(shape))


def _are_counts(values: Any) -> TypeGuard[list[int]]:
    return (
        type(values) is list
        and len(values) <= MOST_DIMS
        and all(type(value) is int and 0 <= value < 1 << 64 for value in values)
    )


def _misdescribed(name: str, part: str, found: Any) -> CorruptError:
    return CorruptError(
        f"the header is damaged at tensor {name!r:.200}: {part} cannot be {found!r:.200}",
        "Fetch the file again",
    )


def _faults(in_file_order: list[_Declared], available: int) -> dict[str, str]:
    """Why the bytes of some tensors cannot be trusted, by name."""
    faults = {}
    furthest: _Declared | None = None
    for entry in in_file_order:
        begin, end, name, dtype, shape = entry
        if (needed := prod(shape) * dtype.itemsize) != end - begin:
            faults[name] = f"{dtype}{list(shape)} takes {needed:,} bytes, not {end - begin:,}"
        elif needed and end > available:
            faults[name] = f"the file ends {end - available:,} bytes before the tensor does"
        elif needed and furthest and begin < furthest.end:
            faults[name] = f"its bytes overlap those of {furthest.name!r:.200}"
            faults.setdefault(furthest.name, f"its bytes overlap those of {name!r:.200}")
        if needed and needed == end - begin and (not furthest or end > furthest.end):
            furthest = entry
    return faults


def _require_sound(in_file_order: list[_Declared], faults: dict[str, str], available: int) -> None:
    """The format has the tensors cover the rest of the file exactly, so that nothing can hide."""
    if cut := [entry for entry in in_file_order if entry.end > available]:
        raise TruncatedError(
            f"the file is truncated: expected {max(entry.end for entry in cut):,} bytes of "
            f"tensors, found {available:,}, which cuts off {listing(entry.name for entry in cut)}",
            FETCH_OR_RECOVER,
        )
    for name, fault in faults.items():
        raise CorruptError(f"tensor {name!r:.200} is damaged: {fault}", FETCH_OR_RECOVER)
    if spare := available - sum(entry.end - entry.begin for entry in in_file_order):
        raise CorruptError(
            f"{spare:,} of its bytes belong to no tensor, which the format forbids",
            FETCH_OR_RECOVER,
        )


def why_not(name: str, tensor: AnyTensor) -> str | None:
    """Why safetensors cannot carry `tensor` under `name`, if there is a reason."""
    if name == METADATA:
        return "safetensors reserves that name"
    if not _is_text(name):
        return "its name is not valid Unicode text"
    if not isinstance(tensor, Tensor) or tensor.quantizer:
        return f"safetensors has no {tensor.layout} tensors"
    if tensor.is_meta:
        return "it is a meta tensor, which has no values"
    if tensor.dtype.safetensors is None:
        return f"safetensors has no dtype {tensor.dtype}"
    if tensor.dtype is FLOAT4_PAIR and not tensor.shape:
        return f"safetensors cannot describe a {tensor.dtype} tensor without dimensions"
    if tensor.neg and tensor.dtype.kind in ("bool", "bits"):
        return f"it is marked as negated, which means nothing for {tensor.dtype}"
    return None


class SafetensorsFile:
    """A file that is laid out, and so has a `size`, but is not yet written."""

    def __init__(
        self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
    ) -> None:
        for name, tensor in tensors.items():
            if reason := why_not(name, tensor):
                raise UnsavableError(
                    f"tensor {name!r:.200} cannot be written: {reason}",
                    "Leave it out, or write a .pt file",
                )
        for key, value in (metadata or {}).items():
            if not (_is_text(key) and _is_text(value)):
                raise UnsavableError(
                    f"safetensors metadata maps text to text, not {key!r:.80} to {value!r:.80}"
                )
        header: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
        header.update(dict.fromkeys(tensors))  # in the caller's order, whatever the bytes' order
        self.storages: list[Storage] = []
        offset = 0
        # Padding is forbidden, but going from wide dtypes to narrow ones aligns every tensor.
        for name, tensor in sorted(tensors.items(), key=lambda named: -named[1].dtype.itemsize):
            header[name] = _describe(tensor, offset)
            self.storages.append(_values(tensor))
            offset += tensor.nbytes
        self._header = _encode(header)
        self.size = len(self._header) + offset

    def write(self, sink: Sink) -> None:
        with Output(sink, self.size) as output:
            output.write(self._header)
            for storage in self.storages:
                output.copy(storage)


def _is_text(value: object) -> bool:
    """Python's strings can hold lone surrogates, which UTF-8 cannot."""
    return isinstance(value, str) and value.encode("utf-8", "replace").decode() == value


def _describe(tensor: Tensor, offset: int) -> dict[str, Any]:
    shape = list(tensor.shape)
    if tensor.dtype is FLOAT4_PAIR:
        shape[-1] *= 2
    offsets = [offset, offset + tensor.nbytes]
    return {"dtype": tensor.dtype.safetensors, "shape": shape, "data_offsets": offsets}


def _encode(header: dict[str, Any]) -> bytes:
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    if len(text) > _LONGEST_HEADER:
        raise UnsavableError(
            f"the header would take {len(text):,} bytes, and safetensors allows "
            f"{_LONGEST_HEADER:,}",
            "Write several shards, or a .pt file",
        )
    return LENGTH.pack(len(text)) + text


def _values(tensor: Tensor) -> Storage:
    """With a lazy conjugation or negation carried out, since the format has no such flags."""
    if not (tensor.conj or tensor.neg):
        return tensor.row_major()
    dtype = tensor.dtype

    def resolve(raw: Any) -> Any:
        values = raw.view(dtype.numpy)
        values = values.conjugate() if tensor.conj and dtype.kind == "complex" else values
        return -values if tensor.neg else values

    return MappedStorage([(tensor.row_major(), dtype.itemsize)], dtype.itemsize, resolve, dtype)


def lay_out(tree: Node, annex: Annex) -> SafetensorsFile:
    tensors: dict[str, Any] = expect_dict(tree)  # the caller has flattened it
    return SafetensorsFile(tensors, annex.metadata)
