"""Small files that ask for a great deal. Run as a script, this opens each under a memory cap."""

import gzip
import io
import json
import struct
import sys
import tarfile
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import tensorkeep as tk
from tests.formats.tka import handmade as tka
from tests.handmade import tensor_opcodes, zipped

V2 = b"\x80\x02"


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value


def doubling(pair, levels=60):
    """Each level holds the one before twice, so there are 2**levels paths."""
    return b"K\x01q\x00" + (pair + b"q\x00") * levels


SHARED_TUPLES = doubling(b"h\x00\x86")
BIG_LIST = b"](" + b"K\x01" * 20_000 + b"eq\x01"
BIG_DICT = b"}(" + b"".join(text(b"%d" % key) + b"N" for key in range(8000)) + b"uq\x01"
COLLIDING = b"".join(
    b"\x8a\x0c" + (key * sys.hash_info.modulus).to_bytes(12, "little") + b"N"
    for key in range(40_000)
)


def repeated(setup, step, times=20_000):
    return zipped(V2 + b"](" + setup + step * times + b"e.")


def deflated(pickled, *records):
    return zipped(pickled, *records, method=zipfile.ZIP_DEFLATED)


def overlapping_records():
    """Many directory entries that all point at the bytes of one record."""
    count, size = 2000, 1 << 20
    tensors = (tensor_opcodes(key, size // 4, (size // 4,), (1,)) for key in range(count))
    data = bytearray(zipped(V2 + b"](" + b"".join(tensors) + b"e.", b"\1" * size, *[b""] * count))
    first = data.rindex(b"archive/data/0") - 46
    at = first
    while (at := data.find(b"PK\1\2", at + 4)) > 0:
        data[at + 16 : at + 28] = data[first + 16 : first + 28]
        data[at + 42 : at + 46] = data[first + 42 : first + 46]
    return bytes(data)


def archive(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in members.items():
            packed.writestr(name, data)
    return buffer.getvalue()


def packed_zeros():
    return gzip.compress(V2 + b"N." + bytes(30 << 20))


BOMBS = {
    "tka of a huge file": tka.huge_file,
    "tka of many large files": tka.many_large_files,
    "tka with a huge index": tka.huge_index,
    "tka with a long chain": tka.long_chain,
    "memo index": lambda: zipped(V2 + b"Nr\xff\xff\xff\x7f."),
    "declared length": lambda: zipped(b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40)),
    "declared frame": lambda: zipped(b"\x80\x04\x95" + struct.pack("<Q", 1 << 40) + b"N."),
    "long digits": lambda: zipped(b"L" + b"9" * 500_000 + b"L\n."),
    "deep lists": lambda: zipped(V2 + b"]" * 100_000 + b"a" * 99_999 + b"."),
    "deep key": lambda: zipped(V2 + b"})" + b"\x85" * 200_000 + b"Ns."),
    "shared tuples": lambda: zipped(V2 + SHARED_TUPLES + b"."),
    "shared tuples as a key": lambda: zipped(V2 + b"}" + SHARED_TUPLES + b"Ns."),
    "shared tuples in a set": lambda: zipped(b"\x80\x04(" + SHARED_TUPLES + b"\x91."),
    "shared tuples in a slice key": lambda: zipped(
        V2 + b"}cbuiltins\nslice\n" + SHARED_TUPLES + b"\x85RNs."
    ),
    "shared tensors": lambda: zipped(
        V2 + tensor_opcodes(0, 1, (1,), (1,)) + b"q\x00" + b"h\x00\x86q\x00" * 60 + b".", bytes(4)
    ),
    "long paths": lambda: zipped(
        V2 + b"}" + text(b"k" * 50_000) + b"q\x00" + b"}h\x00" * 9000 + b"N" + b"s" * 9001 + b"."
    ),
    "colliding keys": lambda: zipped(V2 + b"}(" + COLLIDING + b"u."),
    "copied lists": lambda: repeated(b"cbuiltins\nlist\nq\x00" + BIG_LIST, b"h\x00h\x01\x85R"),
    "copied deques": lambda: repeated(b"ccollections\ndeque\nq\x00" + BIG_LIST, b"h\x00h\x01\x85R"),
    "copied bytes": lambda: repeated(
        b"c_codecs\nencode\nq\x00" + text(b"a" * 100_000) + text(b"latin1") + b"\x86q\x01",
        b"h\x00h\x01R",
    ),
    "shared state": lambda: repeated(b"cm\nC\nq\x00" + BIG_DICT, b"h\x00)\x81h\x01b"),
    "many sets": lambda: zipped(b"\x80\x04](" + b"\x8f" * 1_000_000 + b"e."),
    "deflated objects": lambda: deflated(V2 + b"](" + b"]" * 30_000_000 + b"e."),
    "deflated opcodes": lambda: deflated(V2 + b"N0" * 20_000_000 + b"N."),
    "deflated storage": lambda: deflated(
        V2 + tensor_opcodes(0, 1 << 26, (1 << 26,), (1,)) + b".", bytes(1 << 28)
    ),
    "gzip": lambda: gzip.compress(bytes(1 << 24), 9) * 200,
    "declared storage": lambda: zipped(
        V2 + tensor_opcodes(0, 1 << 40, (1,), (1,)) + b".", bytes(4)
    ),
    "stride 0": lambda: zipped(
        V2 + b"}" + text(b"w") + tensor_opcodes(0, 1, (10**15,), (0,)) + b"s.", bytes(4)
    ),
    "overlapping records": overlapping_records,
    "safetensors header": lambda: struct.pack("<Q", 1 << 40) + b'{"a":',
    "nested json": lambda: struct.pack("<Q", 200_005) + b'{"a":' + b"[" * 200_000,
    "many members": lambda: gzip.compress(tarfile.TarInfo("a").tobuf() * 50_000, 1),
    "deep member": lambda: archive({"a/" * 30_000 + "b": b""}),
    "costly members": lambda: archive(
        {f"{n}.pt": V2 + b"]0" * 400_000 + b"N." for n in range(300)}
    ),
    "packed members": lambda: archive(dict.fromkeys(map(str, range(300)), packed_zeros())),
}

ENTRY_POINTS = {
    "load": lambda path: tk.load(path, framework="numpy"),
    "open": lambda path: dict(tk.open(path).tensors),
    "inspect": lambda path: str(tk.inspect(path)),
    "explain": lambda path: str(tk.explain(path)),
    "verify": lambda path: str(tk.verify(path, finite=True)),
    "diff": lambda path: str(tk.diff(path, path)),
    "shrink": lambda path: tk.shrink(path, f"{path}.small", force=True),
    "convert": lambda path: tk.convert(path, f"{path}.safetensors", force=True),
    "recover": lambda path: tk.recover(path, f"{path}.saved", force=True),
}


def attempt(entry_point, path):
    start = time.process_time()
    try:
        ENTRY_POINTS[entry_point](path)
        outcome = "a result"
    except tk.TensorkeepError as error:
        outcome = type(error).__name__
    except Exception as error:
        outcome = f"unexpected {error!r:.200}"
    return outcome, round(time.process_time() - start, 2)


def main(entry_points):
    """Print the outcome and CPU seconds of each attempt, with 256 MiB to spare for each."""
    import resource  # which Windows lacks

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name) for name in BOMBS}
        for name, path in paths.items():
            path.write_bytes(BOMBS[name]())
        for entry_point in entry_points:
            attempt(entry_point, paths["memo index"])  # so that imports do not count
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (256 << 20), resource.RLIM_INFINITY))
        for name, path in paths.items():
            for entry_point in entry_points:
                print(json.dumps([name, entry_point, *attempt(entry_point, path)]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ENTRY_POINTS)
