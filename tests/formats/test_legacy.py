"""The legacy stream, the tar format and bare pickles."""

import datetime
import io
import pickle
import struct
import tarfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.core.tensors.storage import LostStorage
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.errors import TruncatedError
from tensorkeep.files.sources import MemorySource
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.opening import open_document
from tests.formats.fixtures import MAGIC, legacy, pickled, tar_members, tarred, weights
from tests.support import CountingFile, assert_same, stock_dumps, stock_loads, storage_id

PYTHON_2 = Path(__file__).parent / "python2"


def lost_paths(data):
    with open_document(MemorySource(data), ReadOptions(salvage=True)) as document:
        tensors = tensors_by_path(document.tree)
        return {path for path, tensor in tensors.items() if type(tensor.storage) is LostStorage}


def stream(obj, identities, keys, payloads=b"", system=None, version=1001):
    """A stream in which each string that is a key of `identities` is that persistent id."""
    preamble = b"".join(pickle.dumps(part, 2) for part in (MAGIC, version, system or {}))
    tree = pickled(obj, lambda value: identities.get(value) if type(value) is str else None)
    return preamble + tree + pickle.dumps(keys, 2) + payloads


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def view(storage, offset, size):
    return Reduced(torch._utils._rebuild_tensor, (storage, offset, (size,), (1,)))


FOUR_FLOATS = struct.pack("<q4f", 4, 0, 1, 2, 3)
WHOLE = ("storage", torch.FloatStorage, "7", "cpu", 4, None)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_a_stream_loads_as_it_was_saved(protocol):
    base = torch.arange(12.0)
    saved = {
        "views": [base[2:8].view(2, 3).t(), base],
        "parameter": torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)),
        "newer type": torch.arange(3).to(torch.uint16),
        "empty": torch.empty(0, 3),
        "sparse": torch.eye(3).to_sparse(),
        "state": OrderedDict(step=2**40, name="é"),
    }
    got = tk.loads(legacy(saved, pickle_protocol=protocol), weights_only=True)
    assert_same(got, saved)
    assert storage_id(got["views"][0]) == storage_id(got["views"][1])


def test_protocol_0_works_where_it_can_hold_the_object():
    assert tk.loads(legacy({"a": [1, 2.5]}, pickle_protocol=0)) == {"a": [1, 2.5]}


@pytest.mark.parametrize("name", ["protocol-1", "protocol-2"])
def test_a_whole_module_from_python_2_and_2017(name):
    with pytest.warns(tk.OpaqueWarning, match="model.Net"):
        got = tk.load(PYTHON_2 / name, map_location="cpu")
    state = got.pop("net").state_dict()
    assert got == {
        **dict.fromkeys(["utf-8", "latin-1", "unicode"], "café"),
        "long": 2**70,
        "when": datetime.datetime(2017, 3, 4, 5, 6, 7),
    }
    assert_same(state["weight"], torch.arange(6.0).view(2, 3))
    assert state["tail"].tolist() == [4, 5]
    assert storage_id(state["tail"]) == storage_id(state["weight"])


def test_python_2_strings_follow_an_encoding_that_is_given():
    with pytest.warns(tk.OpaqueWarning):
        as_bytes = tk.load(PYTHON_2 / "protocol-2", map_location="cpu", encoding="bytes")
    with pytest.warns(tk.OpaqueWarning):
        as_latin = tk.load(PYTHON_2 / "protocol-2", map_location="cpu", encoding="latin1")
    assert (as_bytes[b"utf-8"], as_latin["utf-8"]) == ("café".encode(), "cafÃ©")


def test_storage_views_share_memory_as_with_stock():
    identities = {"whole": WHOLE, "part": (*WHOLE[:5], ("8", 1, 3))}
    data = stream([view("whole", 0, 4), view("part", 1, 2)], identities, ["7"], FOUR_FLOATS)
    for whole, part in (tk.loads(data), stock_loads(data)):
        whole += 10
        assert part.tolist() == [12, 13]


def test_the_writers_byte_order_is_ignored_as_by_stock():
    system = {"little_endian": False}
    data = stream(view("whole", 0, 4), {"whole": WHOLE}, ["7"], FOUR_FLOATS, system)
    assert tk.loads(data).tolist() == stock_loads(data).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dumps", [legacy, pickle.dumps, stock_dumps])
def test_the_objects_of_one_stream_load_in_turn(dumps):
    saved = [weights(), {"epoch": 3}, torch.ones(5), torch.zeros(5)]
    parts = [dumps(obj) for obj in saved]
    file = io.BytesIO(b"".join(parts))
    with open_document(MemorySource(file.getvalue())) as document:
        assert document.trailing_bytes == sum(map(len, parts[1:]))
    assert_same([tk.load(file) for _ in saved], saved)
    with pytest.raises(EOFError):
        tk.load(file)


@pytest.mark.parametrize("dumps", [legacy, lambda tensors: tarred(tar_members(tensors))])
def test_opening_does_not_read_tensors(dumps):
    file = CountingFile(dumps({str(at): torch.full((250_000,), float(at)) for at in range(8)}))
    with tk.open(file) as checkpoint:
        assert file.count < 64_000
        opened = file.count
        assert checkpoint.tensors["5"][1000:1010].numpy().tolist() == [5] * 10
        assert file.count - opened < 100


@pytest.mark.parametrize(
    ("identity", "keys", "payload", "message"),
    [
        (WHOLE, [], b"", "tensor 'w' is damaged: its bytes are not in the file"),
        (WHOLE, ["7"], FOUR_FLOATS[:-3], "tensor 'w' .* truncated, and has 13 of its 16 bytes"),
        (WHOLE, ["7"], b"\5" + FOUR_FLOATS[1:], "tensor 'w' .* has 5 elements where 4 are"),
        (WHOLE, ["7", "7"], FOUR_FLOATS * 2, "does not match"),
        (WHOLE, ["7", "8"], FOUR_FLOATS * 2, "does not match"),
        (WHOLE, [["7"]], FOUR_FLOATS, "list of storages is damaged"),
        ((*WHOLE[:4], 2**60, None), ["7"], FOUR_FLOATS, "tensor 'w' .* truncated"),
        ((*WHOLE[:4], -4, None), ["7"], FOUR_FLOATS, "negative"),
        ((*WHOLE[:5], ("8", 2, 4)), ["7"], FOUR_FLOATS, "view covers bytes 8 to 24 of 16"),
        (("other",), [], b"", "neither a storage nor a class"),
    ],
)
def test_a_damaged_stream_is_explained(identity, keys, payload, message):
    with pytest.raises(tk.CorruptError, match=message):
        tk.loads(stream({"w": view("it", 0, 4)}, {"it": identity}, keys, payload))


def test_an_unknown_version_or_magic_number_is_refused():
    with pytest.raises(tk.FormatError, match="version 1001"):
        tk.loads(stream(1, {}, [], version=1002))
    with pytest.raises(tk.CorruptError, match="magic number"):
        tk.loads(legacy(weights()).replace(b"\x6c\xfc", b"\x6d\xfc", 1))


def test_salvaging_a_stream_keeps_what_is_before_the_cut():
    identities = {"A": WHOLE, "B": (*WHOLE[:2], "8", *WHOLE[3:])}
    obj = {"a": view("A", 0, 4), "b": view("B", 0, 4)}
    data = stream(obj, identities, ["7", "8"], FOUR_FLOATS * 2)
    assert lost_paths(data) == set()
    assert lost_paths(data[:-1]) == {"b"}
    assert lost_paths(data[:-25]) == lost_paths(data[:-50]) == {"a", "b"}
    assert lost_paths(data.replace(FOUR_FLOATS, b"\xff" * 24, 1)) == {"a"}


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_a_tar_loads_as_with_stock(form, tmp_path):
    members = tar_members(weights())
    # A tensor on a view of the weight's storage.
    members["storages"] = members["storages"][:-6] + pickle.dumps([(200, 101, 2, 3)], 2)
    members["tensors"] = b"".join((
        pickle.dumps(4, 2), members["tensors"][5:],
        pickle.dumps((9, 200, torch.FloatTensor), 2), struct.pack("<4q", 1, 2, 1, 1),
    ))  # fmt: skip
    members["pickle"] = pickled([0, 1, 2, 9], lambda key: str(key) if type(key) is int else None)
    (path := tmp_path / "old.t7").write_bytes(tarred(members, form))
    got = tk.load(path, weights_only=True)
    assert_same(got, [*weights().values(), torch.tensor([3.25, 4.25])])
    assert storage_id(got[1]) == storage_id(got[3])
    assert_same(got, torch.load(path, weights_only=False))


def test_a_tar_tensor_without_dimensions_is_empty():
    members = tar_members({"none": torch.ones(1)})
    members["tensors"] = members["tensors"][:5] + pickle.dumps((0, None, torch.LongTensor), 2)
    members["tensors"] += bytes(16)
    assert_same(tk.loads(tarred(members)), {"none": torch.empty(0, dtype=torch.int64)})


def test_a_tar_member_may_have_its_size_in_a_pax_header():
    members, buffer = tar_members(weights()), b""
    for name, data in members.items():
        entry = tarfile.TarInfo(name)
        entry.pax_headers = {"size": str(len(data))}
        buffer += entry.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)
    assert_same(tk.loads(buffer), weights())


def test_a_truncated_tar_names_and_salvages_its_tensors():
    data = tarred(tar_members(weights()))
    cut = data[: data.index(weights()["linear.weight"].numpy().tobytes()) + 4]
    with pytest.raises(tk.CorruptError, match=r"tensor 'linear\.weight' .* truncated"):
        tk.loads(cut)
    assert lost_paths(cut) == {"linear.weight", "linear.bias"}
    with pytest.raises(TruncatedError):
        tk.loads(data[:2000])


@pytest.mark.parametrize(
    ("member", "content", "message"),
    [
        ("storages", pickle.dumps(2**62, 2), "truncated"),
        ("storages", pickle.dumps("three", 2), "'storages' is damaged"),
        ("storages", pickle.dumps(0, 2) + pickle.dumps([], 2), "'tensors' .* missing key"),
        ("tensors", pickle.dumps(0, 2), "never defined"),
        ("tensors", None, "lacks its member 'tensors'"),
    ],
)
def test_a_damaged_tar_is_explained(member, content, message):
    members = tar_members(weights()) | {member: content}
    with pytest.raises(tk.CorruptError, match=message):
        tk.loads(tarred({name: data for name, data in members.items() if data}))


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    "saved",
    [
        torch.arange(4.0)[1:],
        [torch.nn.Parameter(torch.ones(2)), torch.ones(2, dtype=torch.bfloat16)],
        OrderedDict(array=np.arange(6).reshape(2, 3).T, scalar=np.float32(2)),
        np.arange(3.0),
        (torch.ones(1), 2),
        (1, "a", torch.ones(1)),
        ("name", torch.ones(1)),
    ],
    ids=lambda saved: type(saved).__name__,
)
def test_a_bare_pickle_loads(saved, protocol):
    assert_same(tk.loads(pickle.dumps(saved, protocol), weights_only=True), saved)


@pytest.mark.parametrize("protocol", [2, 4])  # the usual spelling, and another
@pytest.mark.parametrize("size", [3, 300, 70_000])
def test_a_pickled_storage_inside_a_checkpoint_loads(size, protocol):
    inner = legacy(torch.arange(float(size))._typed_storage(), pickle_protocol=protocol)
    saved = view(Reduced(torch.storage._load_from_bytes, (inner,)), 1, 2)
    for dumps in (stock_dumps, legacy):
        assert tk.loads(dumps(saved), weights_only=True).tolist() == [1, 2]


@pytest.mark.parametrize("depth", [1, 2, 5])
@pytest.mark.parametrize("dumps", [pickle.dumps, legacy, stock_dumps])
def test_nothing_runs_from_inside_a_pickled_storage(depth, dumps, tmp_path):
    saved = Reduced(open, (str(marker := tmp_path / "marker"), "w"))
    for _ in range(depth):
        saved = Reduced(torch.storage._load_from_bytes, (legacy(saved),))
    with pytest.warns(tk.OpaqueWarning, match="_load_from_bytes"):
        assert isinstance(tk.loads(dumps(saved)), tk.Opaque)
    with pytest.raises(tk.UnsafeError, match="_load_from_bytes"):
        tk.loads(dumps(saved), weights_only=True)
    assert not marker.exists()


def test_a_pickled_storage_that_is_cut_short_is_refused():
    inner = legacy(torch.arange(3.0)._typed_storage())[:-1]
    with pytest.raises(tk.CorruptError, match="11 of its 12 bytes"):
        tk.loads(pickle.dumps(Reduced(torch.storage._load_from_bytes, (inner,))))


def test_a_storage_pickled_as_a_list_loads():
    saved = [view(Reduced(torch.HalfStorage, ([0.5, 1.5, 2.5],)), 1, 2)]
    assert_same(tk.loads(pickle.dumps(saved, 2)), [torch.tensor([1.5, 2.5]).half()])
