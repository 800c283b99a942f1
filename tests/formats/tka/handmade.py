"""Archives that no honest writer makes. Their checksums are right."""

import io
import stat
import struct
import zlib
from pathlib import Path

import numpy as np

from tensorkeep.archiving.tka import frames
from tensorkeep.archiving.tka.chunks import CHUNK_ROW, PIECE_ROW, ChunkRef, Link, pack_chunk
from tensorkeep.archiving.tka.contents import ArchiveWriter, Item
from tensorkeep.archiving.tka.frames import FrameKind
from tensorkeep.files.sinks import StreamSink
from tensorkeep.values.coding import transforms
from tensorkeep.values.coding.transforms import Method, Transform
from tests.formats.tka.decoder import Decoder

FIXTURE = Path(__file__).with_name("version-1.tka")


class Handmade:
    def __init__(self):
        self._stream = io.BytesIO()
        self.writer = ArchiveWriter(StreamSink(self._stream), self)

    def read_into(self, offset, out):
        out[:] = self._stream.getvalue()[offset : offset + len(out)]

    def zeros(self, size=8, base=None, depth=0):
        transform = Transform(Method.DELTA if base else Method.PLAIN, 1)
        crc, plane = zlib.crc32(bytes(size)), struct.pack("<BIB", 1, 1, 0)
        body = pack_chunk(transform, Link(base, depth), size, crc, plane)
        return ChunkRef(*self.writer.frame(FrameKind.CHUNK, body), size, crc)

    def file(self, name, refs=None, pieces=None):
        refs = refs or [self.zeros()]
        pieces = pieces or [(index, ref.size) for index, ref in enumerate(refs)]
        tables = np.array(refs, CHUNK_ROW).tobytes() + np.array(pieces, PIECE_ROW).tobytes()
        body = transforms.compress(struct.pack("<II", len(refs), len(pieces)) + tables)
        size, span = sum(size for _, size in pieces), self.writer.frame(FrameKind.MAP, body)
        return self.item(Item(name, stat.S_IFREG | 0o644, 0, size, span))

    def link(self, name, target):
        return self.item(Item(name, stat.S_IFLNK | 0o777, 0, target=str(target)))

    def item(self, item):
        self.writer.items[item.name] = item
        return self

    def finish(self):
        self.writer.finish()
        return self._stream.getvalue()


def huge_file():
    archive = Handmade()
    return archive.file("model.pt", [archive.zeros(2 << 20)] * 100_000).finish()


def many_large_files():
    archive = Handmade()
    item = archive.file("0", [archive.zeros(2 << 20)] * 60).writer.items["0"]
    for number in range(3000):
        archive.item(item._replace(name=str(number)))
    return archive.finish()


def huge_index():
    archive = Handmade()
    index = archive.writer.frame(FrameKind.INDEX, transforms.compress(bytes(90_000_000)))
    archive.writer.frame(FrameKind.END, frames.END_BODY.pack(1, *index))
    return archive._stream.getvalue()


def many_open_chunks():
    archive = Handmade()
    pieces = [(index, 1 << 20) for index in range(60)] * 2
    return archive.file("model.pt", [archive.zeros(2 << 20)] * 60, pieces).finish()


def long_chain():
    archive = Handmade()
    ref = archive.zeros()
    for depth in range(1, 9):
        ref = archive.zeros(base=ref, depth=depth)
    return archive.file("model.pt", [ref]).finish()


def without_parity(data):
    """A small archive as 0.2.0 wrote it, with its end right after its index."""
    end = next(at + length for kind, at, length in Decoder(data).frames() if kind == "I")
    return resealed(data[:end] + data[-frames.END_LENGTH :])


def resealed(data):
    """`data` with the checksums of its frames made right, so that damage reaches the parsers."""
    data, offset = bytearray(data), len(frames.SIGNATURE)
    while offset + frames.HEAD_SIZE <= len(data):
        kind, length = struct.unpack_from("<BI", data, offset + 4)
        body = bytes(data[offset + frames.HEAD_SIZE :][:length])
        data[offset : offset + frames.HEAD_SIZE] = frames.head_of(kind, body, offset)
        offset += frames.HEAD_SIZE + length
    return bytes(data)
