"""Every writer, on mounted file systems that lack things. Run by `make test-mounts`."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint as dcp

import tensorkeep as tk
from tests.support import assert_same

pytestmark = [
    pytest.mark.mounts,
    pytest.mark.skipif(sys.platform != "linux", reason="these mount file systems, as on Linux"),
    pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)"),
    pytest.mark.filterwarnings("ignore::tensorkeep.TensorkeepWarning"),
]

ATOMIC = {
    "no fallocate": "disk",
    "chmod ENOSYS": "disk chmod=ENOSYS chown=ENOSYS",
    "chmod EOPNOTSUPP": "disk chmod=EOPNOTSUPP",
    "chmod EPERM": "disk chmod=EPERM chown=EPERM",
    "no locks or links": "disk flock=ENOLCK link=EPERM",
    "locks always busy": "disk flock=EAGAIN",
    "no fsync": "disk fsync=EINVAL fsyncdir=EINVAL",
    "smb": "smb link=EOPNOTSUPP",
}
NOT_ATOMIC = {
    "rename ENOSYS": "disk rename=ENOSYS",
    "rename EOPNOTSUPP": "disk rename=EOPNOTSUPP",
    "rename EPERM": "disk rename=EPERM",
    "sftp": "sftp link=ENOSYS",
    "smb without rename": "smb rename=EACCES",
    "object store": "object-store",
}


def state(version):
    return {name: torch.full((300_000,), float(version))[:150_000] for name in "abc"}


def run_or_skip(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{command[0]} cannot run here: {done.stderr.strip()}")
    return done.stdout.strip()


@contextlib.contextmanager
def served(mount, *command):
    """Run a FUSE server that stays in the foreground."""
    for program in (command[0], "fusermount"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("/dev/fuse cannot be opened")
    mount.mkdir()
    log = mount.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        while not os.path.ismount(mount):
            if server.poll() is not None:
                said = log.read_text()
                assert "fusermount" in said or "libfuse" in said or "fuse: " in said, said
                pytest.skip(f"FUSE cannot mount here: {said.strip()[-300:]}")
            time.sleep(0.02)
        try:
            yield mount
        finally:
            subprocess.run(["fusermount", "-uz", mount], check=True)
            server.terminate()


def simulated(folder, description):
    if not importlib.util.find_spec("fuse"):
        pytest.skip("fusepy is not installed")
    script = Path(__file__).with_name("poor_file_system.py")
    (backing := folder / "backing").mkdir()
    mount = folder / "mount"
    return served(mount, sys.executable, script, backing, mount, *description.split())


@contextlib.contextmanager
def exfat(folder):
    with (image := folder / "image").open("wb") as file:
        file.truncate(256 << 20)
    run_or_skip("mkfs.exfat", image)
    device = run_or_skip("losetup", "--find", "--show", image)
    try:
        with served(folder / "mount", "mount.exfat-fuse", "-d", device, folder / "mount") as mount:
            yield mount
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


def rclone(folder):
    """With its default of no cache, as on a cloud drive. A local folder stands behind it."""
    (backing := folder / "backing").mkdir()
    return served(folder / "mount", "rclone", "mount", "--config=", backing, folder / "mount")


REAL = {"exfat": exfat, "rclone": rclone}


@pytest.fixture(scope="module", params=[*ATOMIC, *NOT_ATOMIC, *REAL])
def mount(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("fuse")
    mounted = REAL[name](folder) if name in REAL else simulated(folder, (ATOMIC | NOT_ATOMIC)[name])
    with mounted as path:
        yield name, path


@pytest.fixture
def folder(mount, request):
    (path := mount[1] / request.function.__name__).mkdir()
    yield path
    assert not [*path.rglob(".tensorkeep-*"), *path.rglob("*.old")]


@contextlib.contextmanager
def our_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", tk.TensorkeepWarning)
        yield caught


def test_save(folder, mount):
    torch.save(state(0), folder / "stock.pt")
    mode = (folder / "stock.pt").stat().st_mode
    with our_warnings() as caught:
        for version, name in enumerate(["stock.pt", "new.pt", "new.pt", "other.pt"], 1):
            tk.save(state(version), folder / name)
            assert_same(torch.load(folder / name), state(version))
    assert len(caught) == (mount[0] in NOT_ATOMIC)
    assert (folder / "stock.pt").stat().st_mode == mode
    assert_same(tk.load(folder / "new.pt", mmap=True), state(3))


def test_a_save_that_fails_changes_nothing(folder):
    def interrupt(done, total):
        raise KeyboardInterrupt

    tk.save(state(1), folder / "model.pt")
    for name in ("model.pt", "new.pt"):
        with pytest.raises(KeyboardInterrupt):
            tk.save(state(2), folder / name, progress=interrupt)
    assert os.listdir(folder) == ["model.pt"]
    assert_same(torch.load(folder / "model.pt"), state(1))


def test_shrink(folder):
    torch.save(state(1), path := folder / "model.pt")
    before = path.stat().st_size
    for destination in (folder / "small.pt", path):
        tk.shrink(path, destination)
        assert destination.stat().st_size < 0.6 * before
        assert_same(torch.load(destination), state(1))


def test_convert_to_shards(folder, tmp_path):
    for version, size in enumerate(["700kB", "700kB", "5GB", "1.3MB"]):
        torch.save(state(version), tmp_path / "model.pt")
        report = tk.convert(tmp_path / "model.pt", f"{folder}/", max_shard_size=size, force=True)
        assert_same(dict(tk.load(folder)), state(version))
        assert sorted(os.listdir(folder)) == sorted(map(os.path.basename, report.files))


def test_recover(folder):
    torch.save(state(1), folder / "whole.pt")
    (folder / "cut.pt").write_bytes((folder / "whole.pt").read_bytes()[:-30])
    for _ in range(2):
        tk.recover(folder / "cut.pt", folder / "recovered.pt", force=True)
        assert_same(torch.load(folder / "recovered.pt"), state(1))


def test_checkpointer(folder):
    with tk.Checkpointer(folder, keep_last=1) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, tensors=state(step))
    assert [path.name for path in folder.glob("step-*")] == ["step-00000003.pt"]
    assert_same(tk.Checkpointer(folder).restore().values["tensors"], state(3))


def test_distributed_writer(folder):
    for version in (1, 2):
        dcp.save(state(version), storage_writer=tk.distributed.Writer(folder), no_dist=True)
        dcp.load(loaded := state(0), checkpoint_id=folder, no_dist=True)
        assert_same(loaded, state(version))
    assert len(os.listdir(folder)) == 2


def test_an_object_store_that_removes_nothing(tmp_path):
    with simulated(tmp_path, "object-store unlink=EPERM") as mount, our_warnings() as caught:
        for version in range(3):
            tk.save(state(version), mount / f"{version}.pt")
            assert_same(torch.load(mount / f"{version}.pt"), state(version))
        (spare,) = (path for path in mount.glob(".*.tmp") if path.stat().st_size)
    assert f"{spare} is a spare copy" in str(caught[-1].message)


@pytest.mark.parametrize("folder_access", ["rw", "ro"])
def test_a_bind_mounted_file(tmp_path, folder_access):
    """As `docker run -v model.pt:/app/model.pt` makes it, also with `--read-only`."""
    torch.save(state(1), outside := tmp_path / "outside.pt")
    (folder := tmp_path / "app").mkdir()
    (path := folder / "model.pt").touch()
    with contextlib.ExitStack() as mounts:
        for source, target, access in ((folder, folder, folder_access), (outside, path, "rw")):
            run_or_skip("mount", "--bind", "-o", access, source, target)
            mounts.callback(subprocess.run, ["umount", "--lazy", target], check=True)
        with our_warnings() as caught:
            tk.shrink(path, path)
            assert_same(torch.load(outside), state(1))
            assert outside.stat().st_size < 2_000_000
            with tk.open(path) as checkpoint:
                tk.save({"a": checkpoint.tree["a"]}, path)
        assert_same(torch.load(outside), {"a": state(1)["a"]})
        assert (len(caught), os.listdir(folder)) == (1, ["model.pt"])
