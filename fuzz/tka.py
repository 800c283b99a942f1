"""First inputs for the fuzzer of `.tka` archives, with each transform in a few kilobytes."""

import io
import struct
import tempfile
from pathlib import Path
from unittest import mock

import zstandard

import tensorkeep
from tests.formats.tka.runs import write_every_transform


def stored(data):
    """Zstandard with one raw block, so that a mutation reaches the table inside."""
    header = struct.pack("<IBI", zstandard.MAGIC_NUMBER, 0xA0, len(data))
    return header + (len(data) << 3 | 1).to_bytes(3, "little") + bytes(data)


def archives():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("tensorkeep.archiving.tka.contents.compress", stored),
        mock.patch("tensorkeep.archiving.tka.chunks.compress", stored),
        mock.patch("tensorkeep.archiving.streams._SMALL_VALUES", 16),
        mock.patch("tensorkeep.archiving.streams.WORTH_OPENING", 0),
    ):
        tensorkeep.archive(write_every_transform(Path(folder), (16, 16)), stream := io.BytesIO())
    yield "tka", stream.getvalue()
    yield "tka", stream.getvalue()[:-1]
