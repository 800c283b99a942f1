import io
import math
import random
import struct

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.errors import TruncatedError
from tensorkeep.files.sources import MemorySource
from tensorkeep.formats.opening import open_document
from tensorkeep.interop import t7_reader as reader
from tests.formats import t7_files as lua
from tests.formats.t7_files import Function, Int, Long, Object, Table, array
from tests.support import CountingFile, corpus, digest, run_python, torchfile_load

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.errors.OpaqueWarning")
each_mode = pytest.mark.parametrize("mode", lua.MODES)


def load(*objects, mode="binary"):
    return tk.loads(lua.dumps(*objects, mode=mode), framework="numpy")


def test_the_hand_made_bytes_are_torch7(tmp_path):
    (tmp_path / "net.t7").write_bytes(lua.dumps(lua.network()))
    net = torchfile_load(tmp_path / "net.t7")
    assert net.modules[0].bias.tolist() == [1, 1.125]


@each_mode
def test_a_network_reads_naturally(mode):
    net = tk.loads(lua.dumps(lua.network(), mode=mode))
    linear, norm, reshape, tied = net.modules
    assert (net.pickled.name, net.itself) == ("nn.Sequential", net)
    assert torch.equal(linear.weight, torch.arange(2, 8).reshape(2, 3) / 8)
    assert tied.weight is linear.weight
    assert linear.bias.data_ptr() == linear.weight.data_ptr() + 24
    assert linear.gradInput.shape == (0,)
    assert (norm.eps, norm.affine, norm.kwargs) == (1e-5, False, {"__version": 2})
    assert reshape.size.tolist() == [2, -1]
    assert (tied.hook.bytecode, tied.hook.upvalues) == (lua.BYTECODE, [{"name": "x", "value": 1}])
    with tk.open(io.BytesIO(lua.dumps(lua.network(), mode=mode))) as checkpoint:
        assert checkpoint.format == "t7"
        assert checkpoint.tensors["modules.0.weight"][1].numpy().tolist() == [0.625, 0.75, 0.875]


@each_mode
@pytest.mark.parametrize(
    "value",
    [3, -1.5, 0.1, -0.0, math.inf, 2.0**60, True, False, "", "a\n\nb ", "é", b"\xff\0"],
    ids=repr,
)
def test_plain_values(value, mode):
    assert repr(load(value, mode=mode)) == repr(value)
    assert repr(load(array(value, 1), mode=mode)) == repr([value, 1])


@each_mode
@pytest.mark.parametrize(("family", "dtype"), lua.FAMILIES.items())
def test_every_element_type(family, dtype, mode):
    values = np.array([[10, 32, 13], [0, -1, 100]]).astype(dtype)
    data = lua.dumps(array(*(lua.tensor(values, p + family) for p in ("", "Cuda"))), mode=mode)
    with tk.open(io.BytesIO(data)) as checkpoint:
        assert [(t.dtype, t.device) for t in checkpoint.tree] == [(dtype, "cpu"), (dtype, "cuda:0")]
        for lazy in checkpoint.tree:
            assert lazy.numpy().tobytes() == values.tobytes()
            assert lazy[1, 1:].numpy().tolist() == values[1, 1:].tolist()


def test_a_cuda_tensor_is_float32_and_can_be_mapped():
    data = lua.dumps(lua.tensor([1, 2], "Cuda"))
    assert torch.equal(tk.loads(data, map_location="cpu"), torch.tensor([1.0, 2.0]))


def test_long_ascii_storages_keep_every_bit():
    values = np.random.default_rng(0).standard_normal(30_000).astype("float32")
    values[:3] = [np.nan, np.inf, -np.inf]
    np.testing.assert_array_equal(load(lua.tensor(values), mode="ascii"), values)


def test_ascii_with_windows_line_endings():
    data = lua.dumps(Table(w=lua.tensor([1, 2]), name="net"), mode="ascii").replace(b"\n", b"\r\n")
    loaded = tk.loads(data)
    assert (loaded["w"].tolist(), loaded["name"]) == ([1, 2], "net")


def test_tables_become_lists_only_when_keyed_from_one():
    assert load(Table((2, "b"), (3, "c"), (1, "a"))) == ["a", "b", "c"]
    assert load(Table((0, "a"), (1, "b"))) == {0: "a", 1: "b"}
    assert load(Table((1, "a"), (3, "c"), (0.5, "d"))) == {1: "a", 3: "c", 0.5: "d"}
    assert load(Table()) == {}
    ring = array("first")
    ring.pairs.append((2, ring))
    loaded = load(ring)
    assert loaded[1] is loaded


def test_any_value_can_be_a_key():
    data = Table(name="node")
    loaded = load(array(data, Table((data, "found")), Table((1, "one"), (True, "true"))))
    assert (loaded[0]["name"], loaded[1][loaded[0]]) == ("node", "found")
    assert (loaded[2][1], loaded[2][True]) == ("one", "true")
    [(key, value)] = load(Table((lua.tensor([4]), 5))).items()
    assert (key.tolist(), value) == ([4], 5)


@each_mode
@pytest.mark.parametrize("tag", [6, 7, 8])
def test_functions_stay_opaque(tag, mode):
    function, after = load(array(Function(array(lua.tensor([3])), tag), "after"), mode=mode)
    assert (function.upvalues[0].tolist(), after) == ([3], "after")
    with pytest.raises(tk.UnsafeError):
        function()


@each_mode
def test_tds_containers(mode):
    vec = Object("tds.Vec", Long(2), "a", lua.tensor([1]), version=0)
    loaded = load(Object("tds.Hash", Long(2), "vec", vec, 7, 8, version=0), mode=mode)
    assert (loaded[7], loaded["vec"][0], loaded["vec"][1].tolist()) == (8, "a", [1])


@each_mode
def test_a_run_of_objects_is_a_tuple(mode):
    shared = lua.tensor([1, 2])
    count, first, nothing, table = load(2, shared, None, Table(again=shared), mode=mode)
    assert (count, nothing) == (2, None)
    assert table["again"] is first


def test_classes_from_before_versions():
    loaded = load(Object("nn.Tanh", Table(n=1), version=None))
    assert (loaded.n, loaded.kwargs) == (1, {"__version": 0})


@each_mode
@pytest.mark.parametrize("name", ["nn.GPU", "nn.DataParallelTable", "my.Wrapper"])
def test_classes_that_write_a_table_before_their_fields(name, mode):
    wrapper = Object(name, array(1, 2), Table(weight=lua.tensor([5])), version=3)
    net = load(Table(modules=array(wrapper), train=True), mode=mode)
    assert net["train"] is True
    assert (net["modules"][0].args, net["modules"][0].weight.tolist()) == (([1, 2],), [5])


def test_a_class_that_writes_bare_numbers_is_named():
    with pytest.raises(tk.CorruptError, match=r"tag 77.*'my\.Grid' writes itself"):
        load(array(Object("my.Grid", Int(77), Int(78))))


def test_the_nul_that_serialize_appends():
    assert tk.loads(lua.dumps(array(1)) + b"\0") == [1]


def nested(depth):
    one = struct.pack("<id", 1, 1)
    opening = (struct.pack("<iii", 3, index, 1) + one for index in range(1, depth + 1))
    return b"".join(opening) + one


def test_depth_is_bounded_by_the_limit_alone():
    loaded = tk.loads(nested(5000))
    for _ in range(5000):
        [loaded] = loaded
    assert loaded == 1
    with tk.limits(nesting=100), pytest.raises(tk.LimitError, match="nesting"):
        tk.open(io.BytesIO(nested(101)))


def test_the_nodes_of_a_graph_are_listed_once():
    """In an nngraph, each node has the one before it both as a value and as a key."""
    nodes = [Table(mapindex=Table())]
    for number in range(40):
        inputs = Table((1, nodes[-1]), (nodes[-1], 1))
        nodes.append(Table(mapindex=inputs, module=Table(weight=lua.tensor([number]))))
    with tk.open(io.BytesIO(lua.dumps(array(*nodes)))) as checkpoint:
        assert list(checkpoint.tensors) == [f"{at}.module.weight" for at in range(1, 41)]


def test_opening_reads_structure_only_and_in_few_reads():
    class Counting(CountingFile):
        calls = 0

        def readinto(self, buffer):
            self.calls += 1
            return super().readinto(buffer)

    layers = [
        lua.module("nn.Linear", weight=lua.tensor(np.ones(1 << 18), "Byte")) for _ in range(20)
    ]
    file = Counting(lua.dumps(Table(modules=array(*layers), words=array(*range(5000)))))
    with open_document(file) as document:
        assert document.file_bytes - document.structure_bytes == 20 << 18
        assert file.count < document.structure_bytes + (100 << 10)
        assert file.calls < 100


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Object("torch.FloatStorage", Long(1 << 60)), "truncated"),
        (Object("torch.FloatStorage", Long(-1)), "length is -1"),
        (Object("torch.FloatTensor", Int(1 << 30)), "dimensions"),
        (Object("torch.FloatTensor", Int(0), Long(1), "text"), "not followed by a storage"),
        (Object("torch.IntTensor", Int(0), Long(1), lua.storage([1])), "storage of its type"),
        (Object("tds.Vec", Long(1 << 40)), "truncated"),
        (Object("a\nb", Table()), "name of a class"),
        (Table((None, 1)), "key"),
        (lua.view(lua.storage([1, 2]), (3,), (1,)), "tensor 'bad' is damaged"),
        (lua.view(lua.storage([1, 2]), (2,), (-1,)), "tensor 'bad' is damaged"),
    ],
)
def test_refusals(value, message):
    with pytest.raises(tk.CorruptError, match=message):
        load(Table(sound=lua.tensor([1]), bad=value))


@pytest.mark.parametrize(
    "data",
    [bytes(64), b"1,2,3\n", b"3 little pigs\n", b"4\n", b"\3\0\0\0" * 9, b"\2" + bytes(7) + b"{}"],
)
def test_other_files_are_not_mistaken_for_torch7(data):
    assert not reader.matches(data, MemorySource(data))


@each_mode
def test_every_truncation_is_noticed(mode):
    data = lua.dumps(
        Table(net=lua.module("nn.Add", bias=lua.tensor([1, 2])), loss=0.125), mode=mode
    )
    for size in range(12, len(data)):
        with pytest.raises(TruncatedError):
            tk.loads(data[:size], framework="numpy")


@each_mode
def test_bit_flips_give_a_result_or_our_error(mode):
    data, rng, refused = lua.dumps(lua.network(), mode=mode), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            tk.loads(damaged, framework="numpy")
        except tk.TensorkeepError:
            refused += 1
    assert 0 < refused < 300


def test_a_lua_class_is_never_a_python_name(tmp_path):
    (tmp_path / "a.t7").write_bytes(lua.dumps(Object("this.Zen", Table())))
    code = """
        import sys, tensorkeep as tk
        loaded = tk.load(sys.argv[1], framework="numpy", weights_only=False)
        print(type(loaded).__name__, "this" in sys.modules, "torch" in sys.modules)
    """
    assert run_python(code, tmp_path / "a.t7").split() == ["Opaque", "False", "False"]


@pytest.mark.parametrize("entry", corpus(lambda entry: entry["format"].startswith("t7")))
def test_corpus_files_yield_their_digests_also_once_saved(entry):
    saved = tk.dumps(tk.load(entry["file"], map_location="cpu"))
    for file in (entry["file"], io.BytesIO(saved)):
        with tk.open(file) as checkpoint:
            found = {digest(t.dtype, t.numpy()) for t in checkpoint.tensors.values()}
        assert found >= set(entry["tensors"])
