"""Saving where a rename is refused. tests/platforms/test_mounts.py does it on real mounts."""

import contextlib
import errno
import itertools
import os
import shutil
import tempfile
import warnings

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import commit, system, without_rename
from tests.reliability.faults import Saboteur, refusal
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.TensorkeepWarning")


@pytest.fixture(autouse=True)
def nothing_learned_and_no_waiting(monkeypatch):
    doubtful = set()
    for module in (commit, without_rename):
        monkeypatch.setattr(module, "doubtful_devices", doubtful)
    monkeypatch.setattr(without_rename, "_warned_folders", set())
    monkeypatch.setattr(without_rename, "_PAUSES", (0,))
    monkeypatch.setattr(system, "UNNAMED", 0)  # which such file systems lack too
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "run").mkdir()
    tk.save(1, folder / "model.pt")
    return folder / "model.pt"


def lack_rename(patch):
    patch.setattr(os, "replace", refusal(errno.ENOSYS))


def rename_only_to_free_names(patch):
    def replace(source, target, real=os.replace):
        (refusal(errno.EPERM) if os.path.exists(target) else real)(source, target)

    patch.setattr(os, "replace", replace)


def take_no_new_files(patch):
    class InReadOnlyFolder(commit.Temporary):
        __init__ = refusal(errno.EROFS)

    patch.setattr(commit, "Temporary", InReadOnlyFolder)


def whole_copies(folder):
    found = {}
    for file in filter(os.path.isfile, folder.rglob("*")):
        with contextlib.suppress(tk.TensorkeepError):
            found[file] = tk.load(file)
    return found


@pytest.mark.parametrize("lack", [lack_rename, rename_only_to_free_names, take_no_new_files])
@pytest.mark.parametrize("fault", ["io error", "interrupt"])
@pytest.mark.parametrize("persistent", [False, True], ids=["once", "persistently"])
def test_a_failure_leaves_a_whole_copy_and_names_it(
    lack, fault, persistent, path, tmp_path, monkeypatch, record_property
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    lack(monkeypatch)
    old, torn = path.read_bytes(), 0
    for at in itertools.count(1):
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            saboteur, said = Saboteur(patch, fault, at, persistent), ""
            try:
                tk.save(2, path)
            except (OSError, KeyboardInterrupt) as error:
                said = " ".join([getattr(error, "strerror", ""), *(str(w.message) for w in caught)])
        if path not in (copies := whole_copies(tmp_path)):
            torn += 1
            assert any(str(copy) in said for copy in copies), (at, said)
        assert said or not saboteur.struck or copies[path] in (1, 2)
        if not saboteur.struck:
            break
        for file in filter(os.path.isfile, tmp_path.rglob("*")):
            file.unlink()
        path.write_bytes(old)
    assert whole_copies(tmp_path) == {path: 2}
    assert torn or (lack is rename_only_to_free_names and not persistent)
    record_property("faults", at - 1)


def test_the_only_whole_copy_outlives_a_kill_until_its_file_is_saved_again(path):
    code = """
        import errno, os, sys, tensorkeep as tk
        from tensorkeep.files import without_rename
        def refuse(*_): raise OSError(errno.ENOSYS, "no rename")
        os.replace, without_rename._copy = refuse, lambda *_: os._exit(0)
        tk.save(2, sys.argv[1])
    """
    run_python(code, path)
    tk.save(3, other := path.with_name("other.pt"))
    copies = whole_copies(path.parent)
    assert (path in copies, sorted(copies.values())) == (False, [2, 3])
    tk.save(4, path)
    assert sorted(path.parent.iterdir()) == [path, other]


@pytest.mark.parametrize("lack", [lack_rename, take_no_new_files])
def test_it_warns_once_and_before_it_changes_anything(lack, path, monkeypatch):
    lack(monkeypatch)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(tk.TensorkeepWarning, match=r"model\.pt cannot be replaced by rename"):
            tk.save(2, path)
    assert whole_copies(path.parent) == {path: 1}
    with pytest.warns(tk.TensorkeepWarning) as caught:
        [tk.save(value, path) for value in (2, 3, 4)]
    assert (len(caught), whole_copies(path.parent)) == (1, {path: 4})


def test_only_the_first_new_file_is_written_twice(tmp_path, monkeypatch):
    lack_rename(monkeypatch)
    written = []
    monkeypatch.setattr(
        system, "write", lambda *a, real=system.write: written.append(len(a[1])) or real(*a)
    )
    for step in "123":
        (tmp_path / step).mkdir()
        tk.save(torch.ones(1000), tmp_path / step / "model.pt")
    assert [n for n in written if n > 1] == 4 * [(tmp_path / "1" / "model.pt").stat().st_size]


def test_a_file_that_is_written_under_its_name_is_never_longer_than_its_content(path, monkeypatch):
    lack_rename(monkeypatch)
    tk.save(0, path.with_name("first.pt"))
    new, sizes = path.with_name("new.pt"), []
    tk.save(torch.ones(600_000), new, progress=lambda *_: sizes.append(new.stat().st_size))
    assert sizes[0] < new.stat().st_size


def test_with_nowhere_to_finish_the_file_it_is_overwritten_unless_it_is_open(path, monkeypatch):
    take_no_new_files(monkeypatch)
    monkeypatch.setattr(shutil, "disk_usage", refusal(errno.ENOENT))
    with pytest.warns(tk.TensorkeepWarning, match="no second copy"):
        tk.save(torch.ones(3), path)
    with tk.open(path) as checkpoint, pytest.raises(OSError, match="Set TMPDIR"):
        tk.save(checkpoint.tree, path)
    assert torch.load(path).tolist() == [1, 1, 1]


def test_a_torn_index_keeps_the_shards_that_its_whole_copy_names(tmp_path, monkeypatch):
    def convert(version):
        tk.save({name: torch.full((9,), version) for name in "ab"}, source := tmp_path / "in.pt")
        tk.convert(source, out, max_shard_size=80, force=True)

    def copy_all_but_the_index(finished, sink, real=without_rename._copy):
        if (out / "model.safetensors.index.json").stat().st_size == 0:
            raise OSError(errno.EIO, "Input/output error")
        real(finished, sink)

    out = tmp_path / "out"
    convert(1)
    lack_rename(monkeypatch)
    monkeypatch.setattr(without_rename, "_copy", copy_all_but_the_index)
    with pytest.raises(OSError, match=r"The file is incomplete\. Copy .* over it"):
        convert(2)
    (whole,) = out.glob("*.tmp")
    shutil.copyfile(whole, out / "model.safetensors.index.json")
    assert [tensor[0] for tensor in tk.load(out).values()] == [2, 2]


def test_a_lock_that_is_always_busy(path, monkeypatch):
    monkeypatch.setattr(system, "try_lock", lambda fd: False)
    tk.save(2, path)
    assert (tk.load(path), list(path.parent.iterdir())) == (2, [path])
