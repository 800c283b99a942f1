"""A command replaces only what it saw, syncs it, and shows it to nobody new."""

import os
import struct
import sys
import threading
from contextlib import suppress

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import places, system
from tests.support import needs_linux

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="an open file stays as it is there")
ACL = "system.posix_acl_access"
REWRITES = {
    "shrink": lambda src, dst: tk.shrink(src, dst, force=True),
    "edit": lambda src, dst: tk.edit(src, dst, drop="w*", force=True),
    "convert": lambda src, dst: tk.convert(src, dst, force=True),
    "average": lambda src, dst: tk.average([src, src], dst, force=True),
}
each_rewrite = pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)


@pytest.fixture
def last(tmp_path):
    state = {"weight": torch.zeros(1000)[:10], "bias": torch.zeros(10), "step": 1}
    torch.save(state, tmp_path / "last.pt")
    umask = os.umask(0o022)
    yield tmp_path / "last.pt"
    os.umask(umask)


def before_first(monkeypatch, operation, action):
    real, actions = getattr(os, operation), [action]

    def delayed(*args):
        if actions:
            actions.pop()()
        return real(*args)

    monkeypatch.setattr(os, operation, delayed)


@each_rewrite
@pytest.mark.parametrize("save", [torch.save, tk.save], ids=["overwritten", "renamed"])
@pytest.mark.parametrize("name", ["last.pt", "new.pt"])
def test_a_save_during_the_last_sync_is_not_replaced(save, rewrite, name, last, monkeypatch):
    before_first(monkeypatch, "fsync", lambda: save({"step": 2}, last.with_name(name)))
    with pytest.raises(tk.UsageError, match="another process"):
        rewrite(last, last.with_name(name))
    assert torch.load(last.with_name(name)) == {"step": 2}
    assert set(os.listdir(last.parent)) == {last.name, name}


def test_a_save_waits_between_the_last_look_and_the_rename(last, monkeypatch):
    trainer = threading.Thread(target=tk.save, args=({"step": 2}, last))
    before_first(monkeypatch, "replace", lambda: (trainer.start(), trainer.join(0.3)))
    tk.shrink(last, last)
    trainer.join()
    assert torch.load(last) == {"step": 2}
    assert os.listdir(last.parent) == [last.name]


def test_a_handler_may_save_in_the_middle_of_a_commit(last, monkeypatch):
    before_first(monkeypatch, "replace", lambda: tk.save({"step": 2}, last))
    tk.save({"step": 3}, last)
    assert torch.load(last) == {"step": 3}


def test_a_lock_of_the_users_own_holds_nothing_up(last):
    with open(last) as held:
        assert system.try_lock(held.fileno())
        tk.save({"step": 2}, last)
    assert torch.load(last) == {"step": 2}


def test_shards_do_not_replace_a_model_that_was_saved_meanwhile(last, monkeypatch):
    (out := last.with_name("out")).mkdir()
    before_first(monkeypatch, "fsync", lambda: (out / "model.safetensors").write_text("theirs"))
    with pytest.raises(tk.UsageError, match="another process"):
        tk.convert(last, out, max_shard_size=40)
    assert {path.name: path.read_text() for path in out.iterdir()} == {
        "model.safetensors": "theirs"
    }


def test_a_checkpoint_that_was_pruned_does_not_come_back(last, monkeypatch):
    before_first(monkeypatch, "fsync", last.unlink)
    report = tk.shrink_in_place(last.parent)
    assert (report.files, len(report.skipped)) == ([], 1)
    assert os.listdir(last.parent) == []


@needs_linux
@each_rewrite
def test_a_new_file_is_synced_with_its_folder(rewrite, last, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    rewrite(last, new := last.with_name("new.pt"))
    assert synced == [new.stat().st_ino, new.parent.stat().st_ino]


@each_rewrite
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_a_new_file_is_as_private_as_its_source(rewrite, mode, last):
    last.chmod(mode)
    rewrite(last, new := last.with_name("new.pt"))
    assert new.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize(("before", "after"), [(40, 40), (None, 40), (40, None)])
def test_shards_are_as_private_as_those_they_replace(before, after, last):
    tk.convert(last, out := f"{last.parent}/out/", max_shard_size=before)
    os.chmod(out + sorted(os.listdir(out))[0], 0o600)
    tk.convert(last, out, max_shard_size=after, force=True)
    assert {os.stat(out + name).st_mode & 0o777 for name in os.listdir(out)} == {0o600}


def acl(user_rights, group_rights):
    """For the owner, the user 4242, the group, the mask and others."""
    entries = [(1, 6, -1), (2, user_rights, 4242), (4, group_rights, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@needs_linux
def test_a_replacement_has_the_old_acl_and_no_other(last):
    last.chmod(0o640)
    try:
        os.setxattr(last.parent, "system.posix_acl_default", acl(4, 4))
    except OSError:
        pytest.skip("this file system has no ACLs")
    tk.save({}, last)
    assert ACL not in os.listxattr(last)
    os.setxattr(last, ACL, acl(4, 0))
    tk.save({}, last)
    assert os.getxattr(last, ACL) == acl(4, 0)


def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(last, monkeypatch):
    with suppress(PermissionError):
        os.chown(last, -1, 4242)
    if last.stat().st_gid != 4242:
        pytest.skip("only root can choose any group")
    last.chmod(0o660)
    monkeypatch.setattr(os, "fchown", lambda *_: os.close(-1))
    tk.save({}, last)
    assert last.stat().st_mode & 0o777 == 0o600


@needs_linux
def test_removal_spares_what_has_changed_or_is_open_for_writing(last):
    for path in (last, last.parent):
        torch.save({}, last)
        seen = places.version_of(path)
        with open(last, "ab") as writer:
            assert not places.remove(path, folder=True, expected=seen)
            writer.write(b"more")
        assert not places.remove(path, folder=True, expected=seen)
        with open(last, "rb"):
            assert places.remove(path, folder=True, expected=places.version_of(path))
        assert not path.exists()


def test_a_forked_child_leaves_a_create_block_to_its_parent(tmp_path):
    for leave in (lambda out: out.close(), lambda out: out.__exit__(None, SystemExit(), None)):
        with tk.create(tmp_path / "rows.pt") as out:
            out.append("rows", torch.ones(2, 2))
            if not (child := os.fork()):
                try:
                    leave(out)
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
            out.append("rows", torch.ones(2, 2))
        assert torch.load(tmp_path / "rows.pt")["rows"].shape == (4, 2)
