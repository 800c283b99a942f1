"""A second decoder, written from docs/archive-format.md alone. It shares no code with the product,
and uses Python's integers where the product uses numpy's."""

import io
import struct
import zlib
from collections import namedtuple

import zstandard

Item = namedtuple("Item", "mode mtime_ns target content")


def take(stream, layout):
    return struct.unpack("<" + layout, stream.read(struct.calcsize("<" + layout)))


class Decoder:
    def __init__(self, data):
        assert data[:8] == bytes.fromhex("89 54 4B 41 0D 0A 1A 0A")
        self.data = data
        self.transforms, self.codings, self.longest_chain = set(), set(), 0
        self._chunks = {}
        assert take(self.frame("S", 8, 19), "H") == (1,)

    def frame(self, kind, offset, length):
        head, body = self.data[offset : offset + 17], self.data[offset + 17 : offset + length]
        seal = zlib.crc32(struct.pack("<Q", offset) + head[:13])
        fields = (bytes.fromhex("89 54 4B 46"), ord(kind), len(body), zlib.crc32(body), seal)
        assert struct.unpack("<4sBIII", head) == fields
        return io.BytesIO(zstandard.decompress(body) if kind in "LMI" else body)

    def frames(self):
        """The kind, offset and length of each."""
        offset = 8
        while offset < len(self.data):
            kind, length = struct.unpack_from("<cI", self.data, offset + 4)
            yield kind.decode(), offset, 17 + length
            offset += 17 + length

    def healed(self, damaged):
        """`damaged`, which has this archive's parity frames, with its bad sectors rebuilt."""
        data = bytearray(damaged)
        for body in (self.frame(*frame) for frame in self.frames() if frame[0] == "R"):
            start, size, lanes = take(body, "QIB")
            group = damaged[start : start + size]
            sectors = [group[at : at + 4096] for at in range(0, size, 4096)]
            checksums, xor = take(body, f"{len(sectors)}I"), body.read()
            for bad in (n for n, each in enumerate(sectors) if zlib.crc32(each) != checksums[n]):
                lane, length = bad % lanes, len(sectors[bad])
                value = int.from_bytes(xor[4096 * lane :][:4096], "little")
                for other in set(range(lane, len(sectors), lanes)) - {bad}:
                    value ^= int.from_bytes(sectors[other], "little")
                at = start + 4096 * bad
                data[at : at + length] = value.to_bytes(4096, "little")[:length]
        return bytes(data)

    def items(self):
        version, *index = take(self.frame("E", len(self.data) - 31, 31), "HQI")
        assert version == 1
        return self._items(self.frame("I", *index))

    def items_without_the_index(self):
        listings = [self.frame(*frame) for frame in self.frames() if frame[0] == "L"]
        return {name: item for each in listings for name, item in self._items(each).items()}

    def _items(self, stream):
        items = {}
        while stream.tell() < len(stream.getvalue()):
            mode, seconds, nanoseconds, size, offset, length, *lengths = take(stream, "IqIQQIHH")
            name, target = (stream.read(n).decode("utf-8", "surrogateescape") for n in lengths)
            content = self._file(self.frame("M", offset, length)) if length else b""
            assert len(content) == size or not length
            items[name] = Item(mode, seconds * 10**9 + nanoseconds, target, content)
        return items

    def _file(self, stream):
        references, pieces = take(stream, "II")
        chunks = [io.BytesIO(self._chunk(*take(stream, "QIII"))[0]) for _ in range(references)]
        pieces = [take(stream, "II") for _ in range(pieces)]
        content = b"".join(chunks[index].read(size) for index, size in pieces)
        assert not any(chunk.read() for chunk in chunks)
        return content

    def _chunk(self, offset, length, size, crc):
        """Its bytes, and the number of chunks in its chain."""
        if offset not in self._chunks:
            self._chunks[offset] = self._decode(self.frame("C", offset, length))
        data, chain = self._chunks[offset]
        assert (len(data), zlib.crc32(data)) == (size, crc)
        self.longest_chain = max(self.longest_chain, chain)
        return data, chain

    def _decode(self, stream):
        transform, w, _, _, size, _ = take(stream, "BBBBII")
        self.transforms.add((transform, w))
        n, b, chain = size // w, [0] * (size // w), 0
        if transform in (2, 4, 5):
            base, chain = self._chunk(*take(stream, "QIII"))
            wide = len(base) // n
            b = [int.from_bytes(base[i * wide : (i + 1) * wide], "little") for i in range(n)]
        (bias,) = take(stream, "Q") if transform >= 2 else (0,)
        if transform in (3, 4):
            shift, c, phase = take(stream, "BII")
            rows, columns = self._plane(stream, -(-(phase + n) // c)), self._plane(stream, c)
            g = ((rows[(i + phase) // c] + columns[(i + phase) % c]) << shift for i in range(n))
            b = [x + y for x, y in zip(b, g, strict=True)]
        if transform == 5:
            shift, rebias = take(stream, "BQ")
            for i in range(n):
                s, rest = divmod(b[i], 1 << (8 * wide - 1))
                m = max(rest - rebias, 0)
                rounded = (m + (1 << (shift - 1)) - 1 + ((m >> shift) & 1)) >> shift
                b[i] = (s << (8 * w - 1)) + rounded
        planes = [self._plane(stream, n) for _ in range(w)]
        r = [int.from_bytes(bytes(each), "little") for each in zip(*planes, strict=True)]
        if transform == 1:
            r = [x >> 1 | (x & 1) << (8 * w - 1) for x in r]
        values = ((r[i] + bias + b[i]) % (1 << 8 * w) for i in range(n))
        return b"".join(value.to_bytes(w, "little") for value in values), chain + 1

    def _plane(self, stream, n):
        coding, length = take(stream, "BI")
        data = stream.read(length)
        self.codings.add(coding)
        if coding < 3:
            return [lambda: data, lambda: data * n, lambda: zstandard.decompress(data)][coding]()
        inner = io.BytesIO(data)
        plane = bytearray(inner.read(1) * n)
        bitmap = self._plane(inner, (n + 7) // 8)
        places = [i for i in range(n) if bitmap[i // 8] >> (i % 8) & 1]
        for i, byte in zip(places, self._plane(inner, len(places)), strict=True):
            plane[i] = byte
        return plane
