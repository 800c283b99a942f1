"""Zstandard, with one context for each thread, and never more output than is expected."""

from __future__ import annotations

import threading
from typing import Any

import zstandard

from tensorkeep.archiving.tka.frames import malformed


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.general = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()
        # Weights hold almost no repeats, so looking for few is both faster and smaller.
        few_matches = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6,
            search_log=1, min_match=7, target_length=0, write_content_size=1,
        )  # fmt: skip
        self.entropy = zstandard.ZstdCompressor(compression_params=few_matches)


_contexts = _Contexts()


def compress(data: Any) -> bytes:
    return _contexts.general.compress(data)


def compress_noise(data: Any) -> bytes:
    """For bytes of which some are commoner than others, in no pattern."""
    return _contexts.entropy.compress(data)


def declared_size(data: memoryview) -> int:
    try:
        return zstandard.frame_content_size(data)
    except zstandard.ZstdError as error:
        raise malformed(f"its compressed data has no header ({error})") from None


def decompress(data: memoryview, size: int) -> bytes:
    if size < 0 or declared_size(data) != size:
        raise malformed("its compressed data declares the wrong size")
    try:
        return _contexts.decompressor.decompress(data)
    except zstandard.ZstdError as error:
        raise malformed(f"its data cannot be decompressed ({error})") from None
