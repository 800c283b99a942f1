"""Lazy tensors as a DataLoader uses them."""

import copy
import io
import os
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

import tensorkeep as tk
from tests.support import CountingFile, assert_same, needs_new_torch, stock_dumps

BASE = torch.arange(9 * 7 * 5.0).view(9, 7, 5)
INDICES = [
    [3, 1, 1, -1],
    [],
    range(2, 5),
    np.array([[0, 6], [2, 2]]),
    torch.tensor([4, 0], dtype=torch.int32),
    (slice(1, None, 2), [2, 0]),
    (..., torch.tensor([4, 1])),
    ([5, 2], slice(1, 4), 3),
    (2, slice(None), [1, 3]),
    (None, [1]),
    (torch.tensor(2), torch.tensor([True, False, True, False, False, False, True])),
]


@pytest.mark.parametrize("saved", [BASE, BASE.permute(2, 1, 0).contiguous().permute(2, 1, 0)])
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_lists_and_tensors_index_as_in_torch(saved, index):
    wanted = saved[list(index) if isinstance(index, range) else index]
    with tk.open(io.BytesIO(stock_dumps([saved]))) as checkpoint:
        taken = checkpoint.tensors["0"][index]
        assert_same(taken.torch(), wanted)
        assert_same(taken[1:].torch(), wanted[1:])
        assert_same(tk.loads(tk.dumps(taken)), wanted)


@pytest.mark.parametrize(
    ("index", "error"),
    [
        ([9], IndexError),
        ([-10], IndexError),
        ([0.5], TypeError),
        ([True], IndexError),
        (([0], [0]), TypeError),
    ],
)
def test_wrong_lists(index, error):
    with tk.open(io.BytesIO(stock_dumps([BASE]))) as checkpoint, pytest.raises(error):
        checkpoint.tensors["0"][index]


def test_neighbouring_rows_are_read_together_and_the_rest_not_at_all():
    class File(CountingFile):
        reads = 0

        def readinto(self, buffer):
            self.reads += 1
            return super().readinto(buffer)

    rows = torch.rand(20_000, 64)
    with tk.open(file := File(stock_dumps([rows]))) as checkpoint:
        index = [*range(15_099, 14_999, -1), *range(0, 200, 2)]
        file.reads = file.count = 0
        assert torch.equal(checkpoint.tensors["0"][index].torch(), rows[index])
    assert file.reads <= 4
    assert file.count < rows.nbytes / 20


WRITERS = {"pt": torch.save, "safetensors": safetensors.torch.save_file}


@pytest.mark.parametrize("suffix", WRITERS)
def test_pickling_reopens_the_file_and_refuses_another(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    WRITERS[suffix]({"rows": BASE}, name := f"rows.{suffix}")
    with tk.open(name) as checkpoint:
        rows = checkpoint.tensors["rows"]
        assert_same(copy.deepcopy(rows[1]).torch(), BASE[1])
        pickled = pickle.dumps([rows, rows[2:][[1, 0]], checkpoint])
    assert len(pickled) < BASE.nbytes
    monkeypatch.chdir("..")
    whole, part, checkpoint = pickle.loads(pickled)
    with checkpoint:
        assert_same([whole.torch(), part.torch()], [BASE, BASE[[3, 2]]])
        assert list(checkpoint.tensors) == ["rows"]
    WRITERS[suffix]({"rows": -BASE}, tmp_path / name)
    os.utime(tmp_path / name, (1, 1))
    with pytest.raises(tk.CorruptError, match=f"{name}: the file has changed"):
        pickle.loads(pickled)


def test_what_cannot_be_opened_again_or_would_lose_the_values_is_refused(tmp_path):
    torch.save([BASE], tmp_path / "rows.pt")
    with (
        tk.open(tmp_path / "rows.pt") as checkpoint,
        pytest.raises(tk.UnsavableError, match=r"tensorkeep\.save"),
    ):
        torch.save(checkpoint.tree, io.BytesIO())
    with (
        tk.open(io.BytesIO(stock_dumps([BASE]))) as checkpoint,
        pytest.raises(tk.UnsavableError, match="file object"),
    ):
        pickle.dumps(checkpoint.tree)


@needs_new_torch
def test_as_tensor():
    with tk.open(io.BytesIO(stock_dumps([BASE.bfloat16().requires_grad_()]))) as checkpoint:
        assert_same(torch.as_tensor(checkpoint.tensors["0"][1]), BASE[1].bfloat16())
        assert torch.as_tensor(checkpoint.tensors["0"], dtype=torch.float64).dtype is torch.float64


def test_a_data_loader_with_a_spawned_worker(tmp_path):
    torch.save({"rows": BASE}, tmp_path / "rows.pt")
    with tk.open(tmp_path / "rows.pt") as checkpoint:
        order = [8, 0, 3, 4, 5]
        options = {"sampler": order, "num_workers": 1, "multiprocessing_context": "spawn"}
        batches = list(DataLoader(checkpoint.tensors["rows"], 2, **options))
    assert_same(torch.cat(batches), BASE[order])
