import io

import numpy as np
import pytest
import torch
import torchfile

import tensorkeep as tk
from tensorkeep.core.compaction import compact
from tensorkeep.core.tree.selection import select
from tensorkeep.errors import UnsavableError
from tensorkeep.files.sinks import StreamSink
from tensorkeep.formats.opening import open_document
from tensorkeep.frameworks.capture import capture
from tensorkeep.interop.t7_writer import T7File
from tests.formats import t7_files as lua
from tests.formats.t7_files import Function, Long, Object, Table, array
from tests.support import corpus, digest, torchfile_load

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.errors.OpaqueWarning")


def written(tree):
    buffer = io.BytesIO()
    file = T7File(tree)
    file.write(StreamSink(buffer))
    assert file.size == buffer.tell()
    return buffer.getvalue()


def rewritten(data, change=lambda tree: tree):
    with open_document(io.BytesIO(data)) as document:
        return written(change(document.tree))


@pytest.fixture
def oracle(tmp_path):
    def load(data):
        (tmp_path / "written.t7").write_bytes(data)
        return torchfile_load(tmp_path / "written.t7", use_list_heuristic=False)

    return load


def everything():
    key, closure = array("key"), Function(Table())
    closure.upvalues.pairs.append((1, Table(name="self", value=closure)))
    return (
        lua.network(),
        Table((key, key), (1, "one"), (True, b"\xff"), (lua.tensor([1], "Long"), -0.0)),
        array(closure, Function(array(2.5), tag=7)),
        Object("nn.GPU", array("torch.CudaTensor", 1), Table(w=lua.tensor([1, 2], "Cuda"))),
        array(lua.empty("CudaHalf"), lua.tensor([3], "Cl"), lua.storage([], "Int")),
        lua.view(lua.storage([1, 2, 3]), (), (), 1),
        Object("tds.Hash", Long(1), "v", Object("tds.Vec", Long(1), 4, version=0), version=0),
        Object("Blah", Table()),
        None,
    )


@pytest.mark.parametrize("mode", lua.MODES)
def test_every_mode_comes_out_as_the_binary_that_lua_writes(mode):
    assert rewritten(lua.dumps(*everything(), mode=mode)) == lua.dumps(*everything())


def test_a_copy_of_the_tree_has_all_that_the_writer_needs():
    data = lua.dumps(*everything())
    assert rewritten(data, capture) == data


def test_a_trip_through_a_pt_file_loses_nothing():
    norm = Object("nn.BatchNormalization", Table(size=lua.storage([2], "Long")), version=2)
    data = lua.dumps(norm, *everything()[1:4], *everything()[6:])
    with tk.open(io.BytesIO(data)) as checkpoint:
        saved = tk.dumps(checkpoint.tree, compact=False)
    with open_document(io.BytesIO(saved)) as document:
        assert written(document.tree) == data


def test_the_oldest_functions_gain_an_index(oracle):
    function = oracle(rewritten(lua.dumps(Function(array(9), tag=6))))
    assert (function.dumped, function.upvalues[1]) == (lua.BYTECODE, 9)


def test_compacted_trees(oracle):
    grid = np.arange(10_000).reshape(100, 100)
    flat = lua.storage(grid, "Short")
    row, column = lua.view(flat, (100,), (1,), 303), lua.view(flat, (99,), (100,), 7)
    stale = lua.view(lua.storage(grid, "Cuda"), (), ())
    data = rewritten(lua.dumps(Table(row=row, stale=stale)), compact)
    assert len(data) < 600
    assert oracle(data).row.tolist() == list(range(303, 403))
    assert b"torch.CudaTensor" in data
    assert oracle(rewritten(lua.dumps(column), compact)).tolist() == grid[:99, 7].tolist()


def test_selected_trees(oracle):
    data = lua.dumps(lua.network())
    net = oracle(rewritten(data, lambda tree: compact(select(tree, drop="*.output").tree)))
    first, norm = net.modules[1], net.modules[2]
    assert (first.output.size, first.output.dtype) == (0, np.float32)
    assert first.weight.tolist() == [[0.25, 0.375, 0.5], [0.625, 0.75, 0.875]]
    assert net.modules[4].weight is first.weight
    assert net.itself is net
    assert norm._version_number == 2


def test_deep_trees():
    tree = 1
    for _ in range(5000):
        tree = [tree]
    data = written(tree)
    assert rewritten(data) == data


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.ones(2, dtype=torch.bfloat16), "no bfloat16 tensors"),
        (torch.ones(2, device="meta"), "device meta"),
        (torch.tensor(1.0), "without dimensions"),
        (torch.ones(2)._neg_view(), "negated"),
        (2**53 + 1, "no Lua value equals this int"),
        (range(3), "not a Lua value"),
    ],
)
def test_what_torch7_cannot_hold_is_named(value, cause):
    with pytest.raises(UnsavableError, match=f"'a.0' cannot be written: .*{cause}"):
        T7File(capture({"a": [value]}))


def test_mixed_dtypes_on_one_storage_are_refused():
    floats = torch.ones(2)
    with pytest.raises(UnsavableError, match=r"'1'.*several dtypes"):
        T7File(capture([floats, floats.view(torch.int32)]))


@pytest.mark.parametrize("entry", corpus(lambda entry: entry["format"].startswith("t7")))
def test_corpus_files_keep_their_digests(entry, oracle):
    data = rewritten(entry["file"].read_bytes(), compact)
    with tk.open(io.BytesIO(data)) as checkpoint:
        found = {digest(t.dtype, t.numpy()) for t in checkpoint.tensors.values()}
    assert found >= set(entry["tensors"])
    assert rewritten(data) == data
    assert _digests(oracle(data)) >= set(entry["tensors"])


def _digests(root):
    found, seen, stack = set(), set(), [root]
    while stack:
        if id(value := stack.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray):
            found.add(digest(value.dtype.name, value))
        elif isinstance(value, torchfile.TorchObject):
            stack.append(value._obj)
        elif isinstance(value, dict):
            stack += [*value, *value.values()]
    return found
