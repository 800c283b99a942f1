"""Padding that is too short for a field of its own costs no further block."""

import zipfile

import torch

import tensorkeep as tk
from tests.support import assert_same


def test_many_tiny_tensors_take_no_more_room_than_under_stock(tmp_path):
    saved = {f"w{at}": torch.full((16,), float(at)) for at in range(1200)}
    ours, theirs = tmp_path / "ours.pt", tmp_path / "a.pt"
    tk.save(saved, ours)
    torch.save(saved, theirs)
    assert ours.stat().st_size <= theirs.stat().st_size
    with zipfile.ZipFile(ours) as archive:
        assert archive.testzip() is None
    mapped = torch.load(ours, mmap=True)
    assert_same(mapped, saved)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in mapped.values())
