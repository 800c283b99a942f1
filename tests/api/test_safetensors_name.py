"""`save` and `create` write safetensors under that name, which is how `torch.load` reads it."""

import zipfile

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import tensorkeep as tk
from tests.support import IS_OLD_TORCH, assert_same


def create(tensors, path):
    with tk.create(path) as out:
        for name, value in tensors.items():
            out[name] = value


@pytest.mark.parametrize("write", [tk.save, create])
def test_every_kind_of_dense_tensor(write, tmp_path):
    table = torch.rand(4, 3).bfloat16()
    tk.save({"rows": table}, tmp_path / "other.pt")
    plain = {"wte": table, "head": table, "view": table.T[1:], "step": torch.tensor(3)}
    plain |= {"none": torch.ones(0, 2), "conj": torch.tensor([1j]).conj()}
    with tk.open(tmp_path / "other.pt") as other:
        rest = {
            "lazy": other.tensors["rows"][1:],
            "array": np.arange(6, dtype=">i4").reshape(2, 3).T,
        }
        write(plain | rest | {"p": torch.nn.Parameter(table)}, path := tmp_path / "x.safetensors")
    array = torch.arange(6, dtype=torch.int32).view(2, 3).T
    wanted = plain | {"lazy": table[1:], "array": array, "p": table}
    for load in (load_file, tk.load) if IS_OLD_TORCH else (load_file, tk.load, torch.load):
        torch.testing.assert_close(load(path), wanted, rtol=0, atol=0)
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_appended_rows_and_dropped_values(tmp_path):
    with tk.create(path := tmp_path / "x.safetensors") as out:
        for number in range(3):
            out.append("a", torch.full((1, 2), number))
            out.append("b", np.float32([number]))
    assert_same(load_file(path)["a"], torch.arange(3).repeat(2, 1).T.contiguous())
    assert load_file(path)["b"].tolist() == [0, 1, 2]
    tk.save({"w": torch.ones(1), "step": 3}, path, drop="step")
    assert list(load_file(path)) == ["w"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("write", [tk.save, create])
@pytest.mark.parametrize(
    "entry",
    [
        {"step": 3},
        {"model": {"w": torch.ones(1)}},
        {1: torch.ones(1)},
        {"sparse": torch.ones(1).to_sparse()},
        {"meta": torch.ones(1, device="meta")},
        {"wide": torch.ones(1, dtype=torch.complex128)},
    ],
    ids=lambda entry: str(*entry),
)
def test_what_the_format_cannot_hold_is_refused(write, entry, tmp_path):
    (path := tmp_path / "x.safetensors").write_bytes(b"old")
    with pytest.raises(
        tk.UnsavableError, match=rf"x\.safetensors: .*{str(*entry)}.*Name the file \.pt"
    ):
        write({"w": torch.ones(1), **entry}, path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


def test_under_patch_the_name_does_not_count(tmp_path):
    with tk.patch():
        torch.save({"step": 3}, tmp_path / "x.safetensors")
    assert zipfile.is_zipfile(tmp_path / "x.safetensors")
