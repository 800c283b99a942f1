import io
import json
import random
import struct

import pytest
import safetensors
import safetensors.torch
import torch

import tensorkeep as tk
from tensorkeep.core.tensors.storage import LostStorage
from tensorkeep.errors import TruncatedError, UnsavableError
from tensorkeep.files.sinks import StreamSink
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.opening import open_document
from tensorkeep.formats.safetensors import BY_CODE, SafetensorsFile, why_not
from tensorkeep.frameworks.capture import capture
from tests.support import CountingFile, assert_same, bits, corpus, digest, stock_dumps


def of_every_dtype():
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), 'é\n"': torch.ones(1)}
    for dtype in (each for each in reversed(BY_CODE.values()) if hasattr(torch, each.name)):
        raw = torch.arange(15 * dtype.itemsize, dtype=torch.uint8).reshape(3, -1)
        raw = raw % 2 if dtype.kind == "bool" else raw
        tensors[dtype.name] = raw.view(getattr(torch, dtype.name))
    return tensors


def written(tree, **options):
    buffer = io.BytesIO()
    file = SafetensorsFile(tree, **options)
    file.write(StreamSink(buffer))
    assert file.size == buffer.tell()
    return buffer.getvalue()


def by_hand(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(begin, end, shape=None, dtype="U8"):
    shape = [end - begin] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize("mmap", [False, True])
def test_we_read_what_the_library_writes(tmp_path, mmap):
    tensors, path = of_every_dtype(), tmp_path / "weights"
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    assert_same(sorted(tk.load(path, mmap=mmap).items()), sorted(tensors.items()))
    with tk.open(path) as checkpoint:
        assert (checkpoint.format, checkpoint.metadata) == ("safetensors", {"format": "pt"})


def test_the_library_reads_what_we_write(tmp_path):
    tensors, path = of_every_dtype(), tmp_path / "weights.safetensors"
    path.write_bytes(written(capture(tensors), metadata={"note": "é"}))
    assert_same(sorted(safetensors.torch.load_file(path).items()), sorted(tensors.items()))
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"note": "é"}


def test_written_tensors_are_aligned_and_keep_their_order():
    tensors = of_every_dtype()
    data = written(capture(tensors))
    with open_document(io.BytesIO(data)) as document:
        assert list(document.tree) == list(tensors)
        assert all(t.storage.start % t.dtype.itemsize == 0 for t in document.tree.values())
        assert document.structure_bytes + sum(t.nbytes for t in tensors.values()) == len(data)
        assert written(document.tree) == data


def test_views_are_written_by_value():
    grid = torch.arange(24.0).reshape(4, 6)
    z = torch.complex(grid + 1, grid + 2)
    tensors = {
        "grid": grid,
        "tied": grid,
        "turned": grid.T,
        "part": grid[1:, ::2],
        "expanded": grid[0].expand(3, 6),
        "conj": z.conj().T,
        "neg": z.conj().imag,
        "both": z.conj()._neg_view(),
        "ints": grid.int()._neg_view(),
        "narrow": grid.bfloat16()._neg_view(),
    }
    loaded = safetensors.torch.load(written(capture(tensors)))
    for name, tensor in tensors.items():
        assert (loaded[name].shape, bits(loaded[name])) == (tensor.shape, bits(tensor)), name


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("w", torch.ones(2, dtype=torch.complex128), "no dtype complex128"),
        ("w", torch.ones(2, device="meta"), "meta tensor"),
        ("w", torch.eye(2).to_sparse(), "no sparse_coo tensors"),
        ("__metadata__", torch.ones(2), "reserves"),
        ("\ud800", torch.ones(2), "not valid Unicode"),
    ],
    ids=["dtype", "meta", "sparse", "reserved", "surrogate"],
)
def test_what_cannot_be_carried(name, tensor, reason):
    assert reason in why_not(name, capture(tensor))
    with pytest.raises(UnsavableError, match=reason):
        SafetensorsFile(capture({name: tensor}))


def test_metadata_must_be_text():
    with pytest.raises(UnsavableError, match="'step' to 3"):
        SafetensorsFile({}, {"step": 3})


def test_a_damaged_source_is_not_copied():
    data = stock_dumps({"w": torch.full((4, 4), 65, dtype=torch.uint8).T})
    with (
        open_document(io.BytesIO(data.replace(b"A" * 16, b"B" * 16))) as document,
        pytest.raises(tk.CorruptError, match="CRC"),
    ):
        written(document.tree)


def test_a_vast_expanded_tensor_is_refused():
    with pytest.raises(tk.LimitError, match="expansion"):
        SafetensorsFile(capture({"w": torch.ones(1).expand(10**15)}))


@pytest.mark.parametrize(
    "data",
    [
        by_hand({}),
        by_hand(b"{}      "),
        by_hand(b'\n { "__metadata__": null }'),
        by_hand({"b": entry(1, 3), "e": entry(1, 1), "a": {**entry(0, 1), "more": 1}}, b"abc"),
        # Its length spells the start of a pickle, of a JSON object, and of a Torch7 table.
        *(by_hand(b"{}".ljust(size)) for size in (0x280, 0x227B, 3)),
    ],
    ids=range(7),
)
def test_unusual_files_that_the_library_accepts(data):
    assert_same(sorted(tk.loads(data).items()), sorted(safetensors.torch.load(data).items()))


BAD = {
    "gap": (by_hand({"a": entry(0, 1), "b": entry(2, 3)}, b"abc"), "1 of its bytes belong to no"),
    "trailing": (by_hand({"a": entry(0, 1)}, b"abc"), "2 of its bytes belong to no"),
    "overlap": (by_hand({"a": entry(0, 2), "b": entry(1, 3)}, b"abc"), "'b'.*overlap.*'a'"),
    "cut": (by_hand({"a": entry(0, 4)}, b"abc"), "expected 4 bytes.*found 3.*'a'"),
    "size": (by_hand({"a": entry(0, 3, [3], "F32")}, b"abc"), "'a'.*takes 12 bytes, not 3"),
    "huge": (by_hand({"a": entry(0, 0, [0, 2**62, 2**62])}), "'a' is damaged"),
    "negative": (by_hand({"a": entry(0, 1, [-1, -1])}, b"a"), "'a': its shape"),
    "boolean": (by_hand({"a": entry(0, 1, [True])}, b"a"), "'a': its shape"),
    "backwards": (by_hand({"a": entry(1, 0, [1])}, b"a"), "'a': its data_offsets"),
    "no dtype": (by_hand({"a": {}}), "'a': its dtype"),
    "no entry": (by_hand({"a": 1}), "'a': its entry"),
    "metadata": (by_hand({"__metadata__": {"a": 1}}), "text to text"),
    "not json": (by_hand(b'{"a": }'), "header is damaged"),
    "not utf-8": (by_hand(b'{"\xff": 1}'), "header is damaged"),
    "deep": (by_hand(b'{"a":' + b"[" * 100_000), "header is"),
    "short header": (by_hand({"a": entry(0, 0)})[:20], "expected a header of"),
}


@pytest.mark.parametrize(("data", "message"), BAD.values(), ids=BAD)
def test_refusals(data, message):
    with pytest.raises(tk.CorruptError, match=message):
        tk.open(io.BytesIO(data))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data.replace(b"[0, 4611", b"[1, 4611"))


def test_a_repeated_name_is_refused():
    one = json.dumps(entry(0, 1)).encode()
    with pytest.raises(tk.CorruptError, match="repeats 'a'"):
        tk.loads(by_hand(b'{"a":%b,"a":%b}' % (one, one), b"a"))


@pytest.mark.parametrize(("dtype", "shape"), [("F6_E2M3", [4]), ("F4", [2, 3])])
def test_types_that_torch_lacks_are_not_called_damage(dtype, shape):
    with pytest.raises(tk.FormatError, match="tensor 'a' has"):
        tk.loads(by_hand({"a": entry(0, 3, shape, dtype)}, b"abc"))


def test_limits():
    with pytest.raises(tk.LimitError, match="header_bytes"):
        tk.loads(struct.pack("<Q", 1 << 39) + b'{"a"')
    with tk.limits(records=1), pytest.raises(tk.LimitError, match="records"):
        tk.loads(by_hand({"a": entry(0, 0), "b": entry(0, 0)}))


def test_salvage_keeps_what_is_whole():
    header = {"a": entry(0, 2), "wrong": entry(2, 4, [3]), "b": entry(4, 6), "cut": entry(6, 9)}
    with open_document(io.BytesIO(by_hand(header, b"aaxxbbc")), ReadOptions(salvage=True)) as file:
        lost = {name for name, t in file.tree.items() if type(t.storage) is LostStorage}
        assert lost == {"wrong", "cut"}
        assert file.tree["cut"].shape == (3,)
        assert [file.tree[name].storage.read() for name in "ab"] == [b"aa", b"bb"]


def test_opening_reads_the_header_only():
    file = CountingFile(safetensors.torch.save({"a": torch.ones(1 << 18), "b": torch.ones(4)}))
    with tk.open(file) as checkpoint:
        assert checkpoint.tensors["b"].numpy().tolist() == [1] * 4
    assert file.count < 4096


def test_damage_gives_a_result_or_our_error():
    data = safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.arange(3)}, {"k": "v"})
    for size in range(9, len(data)):
        with pytest.raises(TruncatedError):
            tk.loads(data[:size])
    rng, refused = random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            tk.loads(damaged)
        except tk.TensorkeepError:
            refused += 1
    assert 0 < refused < 500


@pytest.mark.parametrize("entry", corpus(lambda entry: entry["format"] == "safetensors"))
def test_corpus_files_yield_their_digests_also_once_rewritten(entry):
    with open_document(entry["file"]) as document:
        metadata = document.metadata
        data = written(document.tree, metadata=metadata)
    assert len(safetensors.deserialize(data)) == len(document.tree)
    for file in (entry["file"], io.BytesIO(data)):
        with tk.open(file) as checkpoint:
            found = {digest(t.dtype, t.numpy()) for t in checkpoint.tensors.values()}
            assert checkpoint.metadata == metadata
        assert found >= set(entry["tensors"])
