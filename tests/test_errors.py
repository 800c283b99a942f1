"""Errors are data, and they blame the file that is at fault."""

import pickle

import pytest
import torch

import tensorkeep as tk
from tests.support import needs_posix, run_python, stock_dumps

MARKED = torch.full((5000,), 1.5)


@pytest.fixture
def damaged(tmp_path):
    data = bytearray(stock_dumps({"sound": torch.ones(3), "w": MARKED}))
    data[data.index(MARKED.numpy().tobytes()) + 1] ^= 1
    (path := tmp_path / "source.pt").write_bytes(data)
    return path


@pytest.mark.parametrize("index", [..., slice(10, None), slice(None, None, 2)])
def test_saving_a_damaged_lazy_tensor_names_its_source(damaged, index, tmp_path):
    with tk.open(damaged) as checkpoint, pytest.raises(tk.CorruptError) as caught:
        tk.save({"renamed": checkpoint.tensors["w"][index]}, tmp_path / "new.pt")
    error = caught.value
    assert (error.file, error.paths) == (str(damaged), ("w",))
    assert "CRC-32" in error.cause
    assert str(error) == f"{damaged}: tensor 'w' is damaged: {error.cause}. {error.advice}"
    assert list(tmp_path.iterdir()) == [damaged]


def test_diff_blames_the_damaged_side(damaged, tmp_path):
    torch.save({"sound": torch.ones(3), "w": MARKED}, sound := tmp_path / "sound.pt")
    for pair in ((sound, damaged), (damaged, sound)):
        with pytest.raises(tk.CorruptError) as caught:
            tk.diff(*pair)
        assert (caught.value.file, caught.value.paths) == (str(damaged), ("w",))


def test_an_error_crosses_to_another_process_whole(damaged):
    with pytest.raises(tk.CorruptError) as caught:
        tk.load(damaged)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), vars(copy)) == (
        tk.CorruptError,
        str(caught.value),
        vars(caught.value),
    )


def test_python_without_lzma_and_bz2_converts(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "in.pt")
    run_python(f"""
        import sys
        sys.modules.update(dict.fromkeys(("_lzma", "lzma", "_bz2", "bz2")))
        import tensorkeep as tk
        tk.convert({str(tmp_path / "in.pt")!r}, {str(tmp_path / "out.pt")!r})
    """)
    assert torch.load(tmp_path / "out.pt")["w"].tolist() == [1, 1]


@needs_posix
def test_more_shards_than_descriptors(tmp_path):
    pytest.importorskip("resource")
    saved = {f"w{number}": torch.tensor([float(number)]) for number in range(300)}
    torch.save(saved, tmp_path / "in.pt")
    tk.convert(tmp_path / "in.pt", shards := f"{tmp_path}/shards/", max_shard_size=4)
    run_python(f"""
        import resource
        import tensorkeep as tk
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for mmap in (False, True):
            loaded = tk.load({shards!r}, framework="numpy", mmap=mmap)
            assert [value.item() for value in loaded.values()] == list(range(300))
        del loaded
        assert tk.diff({shards!r}, {shards!r}).same
    """)
