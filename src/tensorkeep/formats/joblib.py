"""Tells joblib's files for what they are. They are pickles with raw arrays in between."""

from __future__ import annotations

import re
from contextlib import suppress
from importlib import import_module

from zlib_ng import zlib_ng

from tensorkeep.errors import FormatError

_ZLIB = re.compile(rb"\x78[\x01\x5e\x9c\xda]")
_LZMA = b"\x5d\0\0"
_BEFORE_2016 = b"ZF0x"
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_MOST_MEMORY = 200 << 20


def refusal(what: str = "a joblib file") -> FormatError:
    return FormatError(f"it is {what}, not a checkpoint", "If you trust it, use joblib.load")


def compressed_refusal(head: bytes) -> FormatError | None:
    """For the compressions that only joblib uses. Inside the others it is met as a pickle."""
    if head.startswith(_BEFORE_2016) or (_ZLIB.match(head) and _PICKLE.match(_inflated(head))):
        return refusal("a joblib file, compressed with zlib")
    if head.startswith(_LZMA) and _PICKLE.match(_unpacked(head)):
        return refusal("a joblib file, compressed with lzma")
    return None


def _inflated(head: bytes) -> bytes:
    with suppress(zlib_ng.error):  # type: ignore[arg-type]
        return zlib_ng.decompressobj().decompress(head, 2)
    return b""


def _unpacked(head: bytes) -> bytes:
    with suppress(Exception):  # Python can be built without lzma, and so without its error
        lzma = import_module("lzma")
        return bytes(lzma.LZMADecompressor(lzma.FORMAT_ALONE, _MOST_MEMORY).decompress(head, 2))
    return b""
