import concurrent.futures
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep as tk
from tests import classes
from tests.api.samples import SAFE
from tests.support import CountingFile, assert_same, stock_dumps

BASE = torch.arange(6 * 7 * 8.0).view(6, 7, 8).transpose(0, 2)


def opened(obj):
    return tk.open(io.BytesIO(stock_dumps(obj)))


def test_structure_and_slices_read_only_their_own_bytes():
    state = {f"layer{index}": torch.rand(500, 500) for index in range(8)}
    with tk.open(file := CountingFile(stock_dumps(state))) as checkpoint:
        lazy = checkpoint.tensors["layer3"]
        assert (lazy.dtype, lazy.shape, lazy.layout) == ("float32", (500, 500), "strided")
        assert checkpoint.tree["layer3"] is lazy
        assert file.count < 8000
        assert torch.equal(lazy[10:12].torch(), state["layer3"][10:12])
        assert file.count < 8000 + 4100


@given(
    st.lists(st.integers(-6, 5) | st.slices(6) | st.none(), max_size=3),
    st.booleans(),
)
def test_indexing_agrees_with_numpy(steps, from_the_end):
    steps = [slice(s.start, s.stop, abs(s.step or 1)) if type(s) is slice else s for s in steps]
    index = (..., *steps) if from_the_end else tuple(steps)
    with opened(BASE) as checkpoint:
        assert np.array_equal(checkpoint.tree[index].numpy(), BASE.numpy()[index])


@pytest.mark.parametrize("index", [(slice(None), 3), (slice(None, None, 7), slice(5, 900, 3))])
def test_strided_reads_of_a_large_tensor(index, tmp_path):
    for tensor in (torch.rand(1500, 1000), torch.rand(8000, 200).T):
        torch.save(tensor, tmp_path / "big.pt")
        with tk.open(tmp_path / "big.pt") as checkpoint:
            assert torch.equal(checkpoint.tree[index].torch(), tensor[index])


@pytest.mark.parametrize("name", [name for name in SAFE if isinstance(SAFE[name](), torch.Tensor)])
def test_every_kind_of_tensor_has_values(name):
    tensor = SAFE[name]()
    vars(tensor).clear()
    with opened(tensor) as checkpoint:
        lazy = checkpoint.tensors[""]
        assert_same(lazy.torch(), tensor)
        if tensor.is_meta:
            with pytest.raises(tk.UsageError, match="no values"):
                lazy.numpy()
        elif tensor.is_nested:
            assert [row.tolist() for row in lazy.numpy()] == [row.tolist() for row in tensor]
        else:
            dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
            np.testing.assert_allclose(lazy.numpy(), dense.numpy(force=True), rtol=1e-6)


def test_paths_read_as_in_a_state_dict():
    model = classes.Net()
    with opened({"model": model}) as checkpoint:
        assert set(checkpoint.tensors) == {
            f"model.{name}" for name in [*model.state_dict(), "mask"]
        }
        assert checkpoint.tensors["model.head.weight"] is checkpoint.tensors["model.embed.weight"]


def test_no_two_tensors_get_one_path():
    tensors = [torch.tensor(index) for index in range(7)]
    obj = {"a.b": tensors[0], "a": {"b": tensors[1]}, 1: tensors[2], "1": tensors[3]}
    with opened({**obj, "1#2": tensors[4], tensors[5]: tensors[6]}) as checkpoint:
        assert sorted(int(lazy.numpy()) for lazy in checkpoint.tensors.values()) == [*range(7)]


def test_several_threads(tmp_path):
    tensors = [torch.rand(50_000) for _ in range(16)]
    torch.save(tensors, tmp_path / "all.pt")
    for place in (tmp_path / "all.pt", io.BytesIO(stock_dumps(tensors))):
        with tk.open(place) as checkpoint, concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert_same(list(pool.map(tk.LazyTensor.torch, checkpoint.tree)), tensors)


def test_a_closed_changed_or_replaced_file(tmp_path):
    tk.save(torch.ones(3), path := tmp_path / "w.pt")
    with tk.open(path) as checkpoint:
        tk.save(torch.zeros(3), path)
        assert checkpoint.tree.numpy().tolist() == [1, 1, 1]
    with pytest.raises(tk.UsageError, match=r"w.pt: the checkpoint is closed"):
        checkpoint.tree.numpy()
    with tk.open(path) as checkpoint:
        torch.save(torch.ones(3), path)
        with pytest.raises(tk.CorruptError, match="changed since it was opened"):
            checkpoint.tree.numpy()


def test_a_saved_tree_keeps_what_tensors_attributes_share():
    layer = torch.nn.Linear(2, 2)
    layer.weight.owner, layer.weight.rate = layer, 0.1
    with tk.open(io.BytesIO(stock_dumps(layer))) as checkpoint:
        again = torch.load(io.BytesIO(tk.dumps(checkpoint.tree)), weights_only=False)
    assert (again.weight.owner, again.weight.rate) == (again, 0.1)


@pytest.mark.filterwarnings("ignore:indexing with dtype")
def test_a_lazy_tensor_answers_as_a_tensor_or_raises():
    rows, mask = torch.tensor([10, 20, 0, 40]), torch.tensor([0, 0, 1, 1], dtype=torch.uint8)
    with tk.open(io.BytesIO(tk.dumps({"rows": rows}))) as checkpoint:
        lazy = checkpoint.tensors["rows"]
        for index in (mask, mask.numpy(), mask.tolist()):
            assert torch.equal(lazy[index].torch(), rows[index])
        assert (bool(lazy[0]), bool(lazy[2])) == (True, False)
        for question in (lambda: lazy[mask[2]], lambda: lazy[0] == 10, lambda: 10 in lazy):
            with pytest.raises(TypeError):
                question()
        with pytest.raises(tk.UsageError, match="neither true nor false"):
            bool(lazy)
