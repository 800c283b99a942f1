"""Zip files as other writers and other tools leave them."""

import io
import zipfile

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files.sources import MemorySource
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.opening import open_document
from tests.formats.fixtures import big_endian, records_of, weights, zipped
from tests.support import assert_same, stock_dumps, stock_loads

STOCK = stock_dumps(weights())
RECORDS = records_of(STOCK)
MINIMAL = {name: data for name, data in RECORDS.items() if name.startswith("data")}


def with_backslashes(data):
    return data.replace(b"archive/data/", b"archive\\data\\").replace(b"archive/", b"archive\\")


def in_directory(data, old, new):
    front, _, back = data.rpartition(old)
    return front + new + back


def salvaged(data):
    with tk.Checkpoint(open_document(MemorySource(data), ReadOptions(salvage=True))) as checkpoint:
        return {name: tensor.torch() for name, tensor in checkpoint.tensors.items()}


VARIANTS = {
    "only pickle and storages": zipped(MINIMAL),
    "version 10": zipped(MINIMAL | {".data/version": b"10\n"}),
    "no root folder": zipped(RECORDS, root=""),
    "nested root folder": zipped(RECORDS, root="runs/é 1/model/"),
    "folder entries": zipped({"": b"", "data/": b"", **RECORDS}),
    "long comment": zipped(RECORDS, comment=b"x" * 0xFFFF),
    "zipped by macOS": zipped(
        {"m/" + name: data for name, data in RECORDS.items()} | {"__MACOSX/m/._data.pkl": b"\0"},
        root="",
    ),
    "zipped by PowerShell": with_backslashes(zipped(RECORDS, method=zipfile.ZIP_DEFLATED)),
    "another pickle among the extras": zipped(RECORDS | {"extra/data.pkl": b"N."}),
    "padded to a block": STOCK + bytes(4096),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_loads(name):
    assert_same(tk.loads(VARIANTS[name]), weights())


def test_big_endian_is_read_as_by_stock():
    saved = {
        str(dtype): torch.arange(1, 5).to(dtype)
        for dtype in (torch.int16, torch.float16, torch.float64, torch.complex64, torch.bool)
    }
    assert_same(tk.loads(big_endian(saved)), saved)
    assert_same(stock_loads(big_endian(saved)), saved)


def test_big_endian_types_that_stock_leaves_unswapped():
    saved = {"wide": torch.arange(1, 5).to(torch.uint32)}
    assert_same(tk.loads(big_endian(saved)), saved)


def test_a_damaged_name_cannot_hide_the_byte_order():
    with pytest.raises(tk.CorruptError, match="name"):
        tk.loads(in_directory(big_endian(weights()), b"byteorder", b"byteordes"))


def test_a_tensor_that_holds_a_zip_is_not_taken_for_the_file():
    data = stock_dumps({"inner": torch.frombuffer(bytearray(STOCK), dtype=torch.uint8)})
    assert tk.loads(data)["inner"].numpy().tobytes() == STOCK
    with pytest.raises(tk.CorruptError, match="truncated"):
        tk.loads(data[: data.index(STOCK) + len(STOCK)])


@pytest.mark.parametrize(("record", "checksummed"), [("version", True), ("data/1", False)])
def test_only_a_tensor_without_a_checksum_makes_the_file_unchecked(record, checksummed):
    data = zipped(RECORDS)
    crc = zipfile.ZipFile(io.BytesIO(data)).getinfo(f"archive/{record}").CRC.to_bytes(4, "little")
    with open_document(MemorySource(data.replace(crc, bytes(4)))) as document:
        assert document.checksummed == checksummed


@pytest.mark.parametrize(
    "data",
    [
        STOCK[: STOCK.index(b"PK\1\2")],
        STOCK.replace(b"PK\1\2", b"PK\0\0"),
        in_directory(STOCK, b"data/1", b"data/9"),
        in_directory(STOCK, b"data.pkl", b"data.pkm"),
        STOCK.replace(b"little", b"littlf"),
        big_endian(weights()).replace(b"big", b"bif"),
    ],
    ids=["no directory", "no entries", "storage's name", "pickle's name", "little", "big"],
)
def test_salvaging_gets_past_damage_outside_the_tensors(data):
    pytest.importorskip("tensorkeep.interop")
    with pytest.raises(tk.CorruptError):
        tk.loads(data)
    assert_same(salvaged(data), weights())


def test_a_zip_whose_mark_is_damaged_counts_as_damaged():
    with pytest.raises(tk.CorruptError, match="header"):
        tk.loads(b"QK" + STOCK[2:])


def test_zips_that_cannot_be_read_say_why():
    two = {f"{root}/{name}": data for root in "ab" for name, data in RECORDS.items()}
    with pytest.raises(tk.FormatError, match="several checkpoints, 'a/', 'b/'"):
        tk.loads(zipped(two, root=""))
    with pytest.raises(tk.FormatError, match="zip method 14"):
        tk.loads(zipped(RECORDS, method=zipfile.ZIP_LZMA))
