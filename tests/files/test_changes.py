"""A checkpoint stays readable when its file is touched, and refuses when it is rewritten."""

import os
import time

import pytest
import torch
from safetensors.torch import save as safetensors_bytes

import tensorkeep as tk
from tensorkeep.files import system
from tests.support import needs_posix, stock_dumps

WRITERS = {
    "zip": stock_dumps,
    "safetensors": safetensors_bytes,
    "legacy": lambda state: stock_dumps(state, _use_new_zipfile_serialization=False),
}


def state(size, first=1.0, last=1.0):
    return {"a": torch.full((size,), first), "b": torch.full((size,), last)}


def rewrite(path, data):
    assert len(data) == path.stat().st_size
    path.write_bytes(data)
    os.utime(path, (2, 2))


@pytest.mark.parametrize(
    ("kind", "size"), [("zip", 9), ("zip", 9000), ("safetensors", 9), ("legacy", 9)]
)
def test_the_whole_content_is_known_to_be_the_same_or_not(kind, size, tmp_path):
    (path := tmp_path / "model").write_bytes(WRITERS[kind](state(size)))
    with tk.open(path) as checkpoint:
        os.utime(path, (1, 1))
        assert checkpoint.tensors["a"].numpy().sum() == size
        rewrite(path, WRITERS[kind](state(size, first=2.0)))
        with pytest.raises(tk.CorruptError, match="model: the file has changed since"):
            checkpoint.tensors["a"][:1].numpy()


@pytest.mark.parametrize("kind", ["safetensors", "legacy"])
@pytest.mark.parametrize("keeps_time", [False, pytest.param(True, marks=needs_posix)])
def test_a_large_file_without_checksums_never_gives_two_versions(kind, keeps_time, tmp_path):
    (path := tmp_path / "model").write_bytes(WRITERS[kind](state(9000)))
    os.utime(path, (2, 2) if keeps_time else (1, 1))
    time.sleep(0.02)  # until the file system's clock has ticked
    with tk.open(path) as checkpoint:
        assert checkpoint.tensors["b"].numpy().sum() == 9000
        with open(path, "r+b") as file:
            file.seek(path.stat().st_size // 4)
            file.write(bytes(8))
        os.utime(path, (2, 2))
        with pytest.raises(tk.CorruptError, match="has changed since"):
            checkpoint.tensors["a"].numpy()


@needs_posix
def test_a_file_stays_readable_through_all_that_is_no_write(tmp_path):
    (path := tmp_path / "model").write_bytes(safetensors_bytes(state(9000)))
    with tk.open(path) as checkpoint:
        for change in (
            lambda: path.chmod(0o600),
            lambda: os.link(path, tmp_path / "backup"),
            lambda: path.rename(tmp_path / "moved"),
            lambda: tk.save({}, tmp_path / "moved"),
            (tmp_path / "backup").unlink,
        ):
            time.sleep(0.01)
            change()
            assert checkpoint.tensors["a"].numpy().sum() == 9000


def test_shards_that_hold_no_descriptor(tmp_path, monkeypatch):
    torch.save(state(9000), tmp_path / "model.pt")
    tk.convert(tmp_path / "model.pt", out := tmp_path / "out", to="pt", max_shard_size=36_000)
    monkeypatch.setattr(system, "most_open_files", lambda: 0)
    with tk.open(out) as checkpoint:
        first, second = sorted(out.glob("*.bin"))
        os.utime(first, (1, 1))
        assert checkpoint.tensors["a"].numpy().sum() == 9000
        rewrite(second, tk.dumps({"b": torch.zeros(9000)}).ljust(second.stat().st_size, b"\0"))
        with pytest.raises(tk.CorruptError, match="has changed since"):
            checkpoint.tensors["b"][:1].numpy()
