"""A folder is committed and deleted whole, wherever the process dies."""

import errno
import itertools
import os

import pytest

from tensorkeep.files import commit, system
from tests.reliability.faults import Saboteur, refusal

OLD, NEW = {"a": "old", "stale": "old"}, {"a": "new", "part/b": "new", "mark": "new"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return str(folder)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def dies_at(number, action):
    with pytest.MonkeyPatch.context() as patch:
        Saboteur(patch, "interrupt", number, persistent=True)
        try:
            action()
        except KeyboardInterrupt:
            return True
    return False


def test_a_replaced_folder_is_the_old_one_or_the_new(tmp_path):
    seen = []
    for number in itertools.count(1):
        run = tmp_path / str(number)
        places = fill(run / "staging" / "step", NEW), fill(run / "step", OLD)
        died = dies_at(number, lambda at=places: commit.commit_folder(*at, "mark"))
        commit.restore_replaced(str(run / "staging"), str(run))
        seen.append([OLD, NEW].index(contents(run / "step")))
        if not died:
            break
    assert (seen[0], seen[-1], sorted(seen)) == (0, 1, seen)
    assert os.listdir(run / "staging") == []


def test_all_is_synced_before_the_rename_and_the_name_after(tmp_path, monkeypatch):
    calls = []
    for name in ("sync", "sync_folder"):
        monkeypatch.setattr(system, name, lambda _, name=name: calls.append(name))
    monkeypatch.setattr(system, "replace", lambda *paths: calls.append(os.replace(*paths)))
    commit.commit_folder(fill(tmp_path / "staging" / "step", NEW), str(tmp_path / "step"), "mark")
    assert sorted(calls[:-2]) == ["sync"] * 3 + ["sync_folder"] * 2
    assert calls[-2:] == [None, "sync_folder"]


def test_without_rename_the_mark_comes_last(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "replace", refusal(errno.ENOSYS))
    for number in itertools.count(1):
        run = tmp_path / str(number)
        places = fill(run / "staging" / "step", NEW), fill(run / "step", OLD)
        died = dies_at(number, lambda at=places: commit.commit_folder(*at, "mark"))
        assert (found := contents(run / "step")) == NEW or ("mark" not in found and died)
        if not died:
            break


def test_a_deleted_folder_is_whole_or_gone_and_the_next_deletion_finishes_it(tmp_path):
    for number in itertools.count(1):
        step = fill(tmp_path / "step", NEW)
        died = dies_at(number, lambda at=step: commit.remove(at))
        assert not os.path.exists(step) or contents(tmp_path / "step") == NEW
        assert commit.remove(fill(tmp_path / "step", OLD))
        assert os.listdir(tmp_path) == []
        if not died:
            break
    assert number > len(NEW)
