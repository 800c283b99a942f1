"""A plane is one byte of each value. Planes are stored apart, since some are noise and some not."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.archiving.tka import zstd
from tensorkeep.archiving.tka.frames import Fields, malformed

Plane = NDArray[np.uint8]
Values = NDArray[Any]  # unsigned integers: the bits of a tensor's elements
_HEAD = struct.Struct("<BI")  # the coding, and the length of what follows
# Huffman coding spends at least a bit on each byte, which is too much where one byte prevails.
_SPARSE_SHARE = 0.65
_NOISE_BITS = 7.85  # a sample of uniform bytes shows a little less than 8


class Coding(IntEnum):
    RAW = 0
    CONSTANT = 1
    ZSTD = 2
    SPARSE = 3


def split(values: Values) -> Plane:
    """One row for each plane, least significant first."""
    return np.ascontiguousarray(values.view(np.uint8).reshape(-1, values.itemsize).T)


def read_values(fields: Fields, count: int, width: int) -> Values:
    low_to_high = [read_plane(fields, count) for _ in range(width)]
    values = low_to_high.pop().astype(f"<u{width}")
    for plane in reversed(low_to_high):
        values <<= 8
        values |= plane
    return values


def pack_plane(plane: Plane) -> bytes:
    """For bytes of which nothing is known."""
    return _smaller(plane, zstd.compress(plane))


def pack_sampled(plane: Plane, histogram: NDArray[np.intp], bits: float) -> bytes:
    """For a plane of floats, given the histogram of a sample and its entropy for each byte."""
    if bits > _NOISE_BITS:
        return _coded(Coding.RAW, plane.data)
    usual = int(histogram.argmax())
    if histogram[usual] < _SPARSE_SHARE * histogram.sum():
        return _smaller(plane, zstd.compress_noise(plane))
    is_unusual = plane != usual
    if not is_unusual.any():
        return _coded(Coding.CONSTANT, bytes([usual]))
    parts = (np.packbits(is_unusual, bitorder="little"), plane.compress(is_unusual))
    packed = (_smaller(part, zstd.compress_noise(part)) for part in parts)
    return _coded(Coding.SPARSE, b"".join([bytes([usual]), *packed]))


def read_plane(fields: Fields, count: int, *, is_nested: bool = False) -> Plane:
    coding, length = fields.unpack(_HEAD)
    data = fields.take(length)
    if coding == Coding.RAW and length == count:
        return np.frombuffer(data, np.uint8)
    if coding == Coding.CONSTANT and length == 1:
        return np.full(count, data[0], np.uint8)
    if coding == Coding.ZSTD:
        return np.frombuffer(zstd.decompress(data, count), np.uint8)
    if coding == Coding.SPARSE and not is_nested:
        return _read_sparse(Fields(data), count)
    raise malformed(f"a plane of {count:,} bytes has coding {coding} and length {length:,}")


def _read_sparse(fields: Fields, count: int) -> Plane:
    plane = np.full(count, fields.take(1)[0], np.uint8)
    bitmap = read_plane(fields, (count + 7) // 8, is_nested=True)
    unusual = np.flatnonzero(np.unpackbits(bitmap, count=count, bitorder="little").view(bool))
    plane[unusual] = read_plane(fields, len(unusual), is_nested=True)
    return plane


def _smaller(plane: Plane, compressed: bytes) -> bytes:
    if len(compressed) < len(plane):
        return _coded(Coding.ZSTD, compressed)
    return _coded(Coding.RAW, plane.data)


def _coded(coding: Coding, data: bytes | memoryview) -> bytes:
    return _HEAD.pack(coding, len(data)) + data
