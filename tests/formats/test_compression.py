"""gzip, bzip2 and xz around a checkpoint."""

import bz2
import gzip
import lzma
import random
import struct
import zlib
from functools import partial

import pytest
import torch

import tensorkeep as tk
from tensorkeep.errors import TruncatedError
from tensorkeep.files.sources import MemorySource
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.opening import open_document
from tests.formats.fixtures import FIXTURES, legacy, weights
from tests.support import assert_same, stock_dumps

COMPRESSORS = {
    "gzip": partial(gzip.compress, compresslevel=1),
    "bzip2": partial(bz2.compress, compresslevel=1),
    "xz": partial(lzma.compress, preset=0),
}
every_wrapper = pytest.mark.parametrize(
    ("wrapper", "compress"), COMPRESSORS.items(), ids=COMPRESSORS
)
SALVAGE = ReadOptions(salvage=True)


@every_wrapper
@pytest.mark.parametrize(
    "name", ["zip", "legacy", "tar", "pickle", "torchscript", "safetensors", "t7"]
)
def test_any_format_can_be_wrapped(name, wrapper, compress, tmp_path):
    plain = FIXTURES[name](tmp_path).read_bytes()
    with open_document(MemorySource(data := compress(plain))) as document:
        assert (document.format.name, document.codec.name) == (name, wrapper)
        assert document.checksummed
        assert (document.file_bytes, document.sources[0].stored_size) == (len(plain), len(data))
        assert tk.Checkpoint(document).tensors["steps"].numpy().tolist() == [7, -(2**40)]


@every_wrapper
@pytest.mark.parametrize("between", [0, 4, 10_000])
def test_several_streams_and_padding(wrapper, compress, between):
    plain = stock_dumps(weights())
    parts = [compress(part) for part in (plain[:700], b"", plain[700:])]
    assert_same(tk.loads(bytes(between).join(parts) + bytes(512)), weights())


@every_wrapper
def test_content_beyond_one_chunk_and_the_spools_memory(wrapper, compress):
    saved = torch.zeros(5 << 20)
    saved[::100_003] = 1
    assert torch.equal(tk.loads(compress(legacy(saved))), saved)


@every_wrapper
def test_expansion_is_limited(wrapper, compress):
    data = compress(legacy(torch.zeros(100_000)))
    with tk.limits(expansion=2, expansion_floor=1000), pytest.raises(tk.LimitError, match=wrapper):
        tk.loads(data)


def test_wrappers_nest_only_so_far():
    twice = gzip.compress(bz2.compress(legacy(weights())))
    assert_same(tk.loads(twice), weights())
    with pytest.raises(tk.FormatError, match="over and over"):
        tk.loads(gzip.compress(twice))


def test_an_xz_file_cannot_ask_for_gigabytes():
    data = bytearray(lzma.compress(legacy(weights())))
    data[16] = 40  # the dictionary's size in the block header: 4 GiB
    data[20:24] = struct.pack("<I", zlib.crc32(data[12:20]))
    with pytest.raises(tk.LimitError, match="dictionary"):
        tk.loads(data)


def test_xz_without_a_check_has_no_checksums():
    data = lzma.compress(legacy(weights()), check=lzma.CHECK_NONE, preset=0)
    with open_document(MemorySource(data)) as document:
        assert not document.checksummed


@every_wrapper
def test_what_precedes_a_cut_is_salvaged(wrapper, compress):
    noise = bytearray(random.Random(0).randbytes(300_000))
    saved = {"first": torch.ones(3), "last": torch.frombuffer(noise, dtype=torch.uint8)}
    cut = compress(stock_dumps(saved))[:250_000]
    with pytest.raises(TruncatedError, match=wrapper):
        tk.loads(cut)
    with tk.Checkpoint(open_document(MemorySource(cut), SALVAGE)) as checkpoint:
        assert checkpoint.tensors["first"].numpy().tolist() == [1, 1, 1]
        with pytest.raises(tk.CorruptError, match="'last'"):
            checkpoint.tensors["last"].numpy()


def test_content_that_failed_its_only_checksum_is_not_salvaged():
    noise = bytearray(random.Random(0).randbytes(50_000))
    saved = [torch.frombuffer(noise, dtype=torch.uint8)]
    data = bytearray(gzip.compress(legacy(saved), 0))
    data[data.index(noise[:16])] ^= 1
    with pytest.raises(tk.CorruptError, match="gzip compression is damaged"):
        open_document(MemorySource(data), SALVAGE)
