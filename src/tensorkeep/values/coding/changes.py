"""Codes a chunk as what has changed in it: the gaps between those values, and then the values."""

from __future__ import annotations

import struct

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.values.coding import encoder
from tensorkeep.values.coding.fields import Fields, malformed
from tensorkeep.values.coding.transforms import (
    Transform,
    method_of,
    pack_noise,
    read_plane,
    read_values,
)

_HEAD = struct.Struct("<BBI")  # the method, the width, and the length of the gaps, if any
_FAR = 255  # a gap that goes on in the next byte
_MOST_CHANGED = 0.25  # beyond this share, coding every value is faster and hardly larger


def encode_changes(new: memoryview, old: memoryview, dtype: DType) -> bytes:
    """Nothing, if the two are equal."""
    ours, theirs = (np.frombuffer(data, f"<u{dtype.word}") for data in (new, old))
    marks = np.packbits(ours != theirs, bitorder="little")  # eight times fewer to search
    if not len(octets := np.flatnonzero(marks != 0)):
        return b""
    differs = np.unpackbits(marks.take(octets), bitorder="little").view(bool)
    if np.count_nonzero(differs) > _MOST_CHANGED * len(ours):
        size, gaps = 0, b""
        transform, planes = encoder.encode(
            new, encoder.ChunkLayout(dtype), encoder.Base(old, dtype)
        )
    else:
        bits = np.flatnonzero(differs)
        at = octets.take(bits >> 3) << 3 | bits & 7
        plane = _gaps_of(at)
        size, gaps = len(plane), pack_noise(plane)
        transform, planes = encoder.encode_difference(ours.take(at), theirs.take(at))
    head = _HEAD.pack(transform.method, transform.width, size)
    return b"".join([head, gaps, transform.pack_parameters(), planes])


def apply_changes(coded: memoryview, data: memoryview) -> None:
    """Turn the old bytes in `data` into the new ones."""
    if not coded:
        return
    fields = Fields(coded)
    number, width, size = fields.unpack(_HEAD)
    method = method_of(number, width, len(data))
    values = np.frombuffer(data, f"<u{width}")
    at = _positions_in(fields, size, len(values)) if size else slice(None)
    old = values[at]
    transform = Transform.read(fields, method, width, len(old))
    residuals = read_values(fields, len(old), width)
    values[at] = transform.undo(residuals, old.data.cast("B") if method.has_base else None)


def _gaps_of(at: NDArray[np.intp]) -> NDArray[np.uint8]:
    gaps = at.astype(np.uint32)
    gaps[1:] -= gaps[:-1] + 1
    far = gaps // _FAR
    ends = np.cumsum(far + 1, dtype=np.intp)
    plane = np.full(ends[-1], _FAR, np.uint8)
    plane[ends - 1] = (gaps - far * _FAR).astype(np.uint8)
    return plane


def _positions_in(fields: Fields, size: int, count: int) -> NDArray[np.intp]:
    if size <= count:
        gaps = read_plane(fields, size)
        is_last = gaps != _FAR
        at = np.cumsum(gaps + is_last, dtype=np.intp)
        at -= 1
        if is_last[-1] and at[-1] < count:
            return at[is_last]  # type: ignore[no-any-return]
    raise malformed("its changes lie outside their chunk")
