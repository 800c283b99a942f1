"""What once failed on Windows alone. These run everywhere, and under `make test-windows`."""

import concurrent.futures
import os
import subprocess
import sys
import tempfile

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import system
from tensorkeep.files.temporary import Temporary

needs_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows refuses this")


@pytest.fixture
def path(tmp_path):
    tk.save(torch.ones(3), tmp_path / "模型 é.pt")
    return tmp_path / "模型 é.pt"


def test_many_writers_in_one_folder(tmp_path):
    def work(writer):
        for step in range(40):
            tk.save([writer, step], tmp_path / f"{writer}.pt", durable=False)
            assert tk.load(tmp_path / f"{writer}.pt") == [writer, step]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert sorted(os.listdir(tmp_path)) == [f"{writer}.pt" for writer in range(8)]


def test_another_save_just_before_the_rename(tmp_path, monkeypatch):
    def overtaken(source, target):
        monkeypatch.undo()
        tk.save(2, tmp_path / "second.pt")
        system.replace(source, target)

    monkeypatch.setattr(system, "replace", overtaken)
    tk.save(1, tmp_path / "first.pt", durable=True)  # which takes a temporary name
    assert [tk.load(file) for file in sorted(tmp_path.iterdir())] == [1, 2]


def test_the_temporary_file_of_a_dead_writer_is_cleared(path):
    os.close(Temporary(str(path.parent), 0o600).fd)
    assert len(os.listdir(path.parent)) == 2
    tk.save(2, path)
    assert os.listdir(path.parent) == [path.name]


def test_saving_over_a_checkpoint_that_is_open(path):
    with tk.open(path) as checkpoint:
        tk.save([checkpoint.tree, 2], path)
        assert checkpoint.tree.numpy().tolist() == [1, 1, 1]
        assert torch.load(path)[1] == 2
    assert os.listdir(path.parent) == [path.name]


def test_saving_over_a_file_that_is_mapped(path):
    mapped = tk.load(path, mmap=True, framework="numpy")
    tk.save(mapped * 2, path)
    assert (mapped.tolist(), tk.load(path).tolist()) == ([1, 1, 1], [2, 2, 2])


@needs_windows
def test_saving_over_a_file_that_another_program_has_open(path):
    with path.open("rb"), pytest.warns(tk.TensorkeepWarning, match="copied over it"):
        tk.save(2, path)
    assert (torch.load(path), os.listdir(path.parent)) == (2, [path.name])


@needs_windows
def test_the_request_for_a_rename_is_well_formed(path, monkeypatch):
    """Wine lacks FileRenameInfoEx, but has FileRenameInfo, which is laid out alike."""
    monkeypatch.setattr(system.windows, "_RENAME_INFO_EX", 3)
    tk.save(2, new := path.with_name("new.pt"))
    assert system.windows._rename_as_on_posix(str(new), str(path))
    assert (torch.load(path), os.listdir(path.parent)) == (2, [path.name])


def test_saving_to_the_name_that_mkstemp_gave(tmp_path):
    fd, name = tempfile.mkstemp(dir=tmp_path)
    with open(fd, "rb") as file:
        tk.save([1], name)
        assert torch.load(file) == [1]


def test_removing_a_checkpoint_that_is_open(path):
    with tk.open(path) as checkpoint:
        path.unlink()
        assert checkpoint.tree.numpy().tolist() == [1, 1, 1]
    assert not os.listdir(path.parent)


def test_the_null_device():
    tk.save(torch.ones(3), os.devnull)
    assert not os.path.isfile(os.devnull)


@pytest.mark.parametrize("options", [[], ["--json"]], ids=str)
def test_a_closed_pipe_is_no_error(path, options):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "tensorkeep", "inspect", path, *options]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
