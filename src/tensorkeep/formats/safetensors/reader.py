"""Reads a safetensors file. The whole header is checked before any tensor is offered."""

from __future__ import annotations

import re
from math import prod
from typing import Any, NamedTuple, TypeGuard

from tensorkeep.core import limits
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import LostStorage, Storage
from tensorkeep.core.tensors.views import MOST_DIMS, Shape, Tensor
from tensorkeep.errors import FETCH_OR_RECOVER, CorruptError, FormatError, TruncatedError, listing
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.safetensors.layout import BY_CODE, FLOAT4_PAIR, LENGTH, METADATA

# There is no magic number: only a length under a terabyte, and then a JSON object.
_BEGINNING = re.compile(rb'.{5}\0\0\0\s*\{\s*(["}]|\Z)', re.DOTALL)


class _Entry(NamedTuple):
    begin: int  # counted from the end of the header
    end: int
    name: str
    dtype: DType
    shape: Shape


def matches(head: bytes, source: Source) -> bool:
    return _BEGINNING.match(head) is not None


def read(source: Source, options: ReadOptions) -> Document:
    header, start = _header(source)
    metadata = _metadata(header.pop(METADATA, None))
    limits.check("records", len(header), "tensors")
    entries = [_entry(name, fields) for name, fields in header.items()]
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


def _entry(name: str, fields: Any) -> _Entry:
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
    return _Entry(offsets[0], offsets[1], name, BY_CODE[code], tuple(shape))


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


def _faults(in_file_order: list[_Entry], available: int) -> dict[str, str]:
    """Why the bytes of some tensors cannot be trusted, by name."""
    faults = {}
    furthest: _Entry | None = None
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


def _require_sound(in_file_order: list[_Entry], faults: dict[str, str], available: int) -> None:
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
