import io
import random
import zipfile
import zlib

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files.sources import MemorySource
from tensorkeep.formats.zip.directory import read_zip
from tensorkeep.interop import salvage
from tensorkeep.interop.salvage import scan_records
from tests.support import corpus, stock_dumps

STATE = {f"w{n}": torch.arange(100.0) + n for n in range(6)} | {"none": torch.empty(0)}


class Pipe(io.BytesIO):
    def seek(self, *_):
        raise OSError("zipfile writes descriptors where it cannot seek")


def repacked(stream, method, zip64=False):
    original = zipfile.ZipFile(io.BytesIO(stock_dumps(STATE)))
    with zipfile.ZipFile(stream, "w", method) as packed:
        for name in original.namelist():
            with packed.open(name, "w", force_zip64=zip64) as record:
                record.write(original.read(name))
    return stream.getvalue()


FILES = {
    "stock": lambda: stock_dumps(STATE),
    "ours": lambda: tk.dumps(STATE),
    "sizes in front": lambda: repacked(io.BytesIO(), zipfile.ZIP_STORED),
    "wide sizes in front": lambda: repacked(io.BytesIO(), zipfile.ZIP_DEFLATED, zip64=True),
    "deflated": lambda: repacked(Pipe(), zipfile.ZIP_DEFLATED),
    "wide descriptors": lambda: repacked(Pipe(), zipfile.ZIP_STORED, zip64=True),
}


def facts(records):
    return [record[:-1] for record in records]


def scanned(data):
    return facts(scan_records(MemorySource(data)))


def listed(data):
    return facts(read_zip(MemorySource(data))[0])


@pytest.mark.parametrize("window", [61, 1 << 20])
@pytest.mark.parametrize("kind", FILES)
def test_it_finds_what_the_directory_lists(kind, window, monkeypatch):
    monkeypatch.setattr(salvage, "CHUNK", window)
    data = FILES[kind]()
    assert scanned(data) == listed(data)


@pytest.mark.parametrize("entry", corpus(lambda entry: entry["format"] == "zip"))
def test_it_finds_the_records_of_real_files(entry):
    data = entry["file"].read_bytes()
    if data.startswith(b"PK"):
        assert scanned(data) == listed(data)


def test_a_descriptor_needs_no_mark():
    data = FILES["ours"]()
    found = scanned(data.replace(b"PK\x07\x08", b""))
    assert [record[1:] for record in found] == [record[1:] for record in listed(data)]


def test_it_carries_on_after_a_hole():
    data = bytearray(FILES["stock"]())
    whole = listed(data)
    hole = next(record[0] for record in whole if record[1].endswith(b"data/2"))
    data[hole - 40 : hole + 40] = bytes(80)
    assert scanned(data) == [r for r in whole if not r[1].endswith((b"data/1", b"data/2"))]


@pytest.mark.parametrize("cut", [0.5, 0.8, 1.0])
def test_a_checkpoint_inside_a_tensor_lends_no_records(cut):
    inner = torch.frombuffer(bytearray(stock_dumps(STATE)), dtype=torch.uint8)
    data = stock_dumps({"inner": inner, "after": torch.ones(100)})
    assert set(scanned(data[: int(len(data) * cut)])) <= set(listed(data))


def test_two_records_of_one_name_are_both_left_out():
    data = FILES["stock"]().replace(b"data/1", b"data/3", 1)
    assert not any(record[1].endswith((b"data/1", b"data/3")) for record in scanned(data))


def test_nothing_is_recovered_without_the_pickle():
    with pytest.raises(tk.CorruptError, match="nothing can be recovered"):
        scanned(FILES["stock"]()[:200])


@pytest.mark.parametrize("kind", FILES)
def test_damage_never_gives_overlapping_records_or_another_error(kind):
    rng, whole, successes = random.Random(zlib.crc32(kind.encode())), FILES[kind](), 0
    for _ in range(100):
        data = bytearray(whole[: rng.randrange(1, len(whole))])
        for _ in range(5):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            records = scan_records(MemorySource(data))
        except tk.CorruptError:
            continue
        successes += 1
        assert [r.limit for r in records] == [r.header for r in records[1:]] + [len(data)]
    assert successes > 50
