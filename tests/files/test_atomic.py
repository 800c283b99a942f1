import contextlib
import ctypes
import errno
import os
import queue
import stat
import sys
import tempfile
import threading
import zipfile

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import commit, sinks, system
from tests.support import needs_posix, run_python

# Root may write anything, so these run as nobody: after the imports, which may need root.
AS_A_USER = """
    import os, sys, tensorkeep as tk
    os.chdir(sys.argv[1])
    import shutil, tempfile, tensorkeep.files.commit, tensorkeep.files.without_rename
    tk.loads(tk.dumps(0), framework="numpy")
    if os.geteuid() == 0:
        os.seteuid(65534)
    try:
        tk.save(2, "file.pt")
        print("saved")
    except OSError as error:
        print(type(error).__name__, error)
"""


@pytest.fixture
def path(tmp_path):
    tk.save(1, tmp_path / "file.pt")
    return tmp_path / "file.pt"


@pytest.fixture
def syncs(monkeypatch):
    calls = []
    for name in ("sync", "replace", "sync_folder"):
        real = getattr(system, name)
        monkeypatch.setattr(system, name, lambda *a, n=name, f=real: (calls.append(n), f(*a))[1])
    return calls


@needs_posix
def test_modes(path):
    path.chmod(0o640)
    before = os.umask(0o027 | 0o040)
    try:
        tk.save(2, path)
        tk.save(2, new := path.with_name("new.pt"))
    finally:
        os.umask(before)
    assert [stat.S_IMODE(file.stat().st_mode) for file in (path, new)] == [0o640, 0o600]


@needs_posix
def test_symlinks_are_followed_even_when_they_dangle(path):
    for target in (path, path.with_name("absent.pt")):
        (link := path.with_name(f"to-{target.name}")).symlink_to(target.name)
        tk.save(2, link)
        assert (link.is_symlink(), tk.load(target)) == (True, 2)


def test_another_hard_link_keeps_the_old_content(path):
    os.link(path, other := path.with_name("other.pt"))
    tk.save(2, path)
    assert (tk.load(path), tk.load(other)) == (2, 1)


def test_saving_over_the_file_that_the_tensors_are_mapped_from(path):
    tk.save(torch.arange(100_000), path)
    mapped = tk.load(path, mmap=True)
    tk.save(mapped[5:], path)
    assert (mapped[-1], torch.load(path)[0]) == (99_999, 5)


@pytest.mark.parametrize(
    ("exists", "durable", "synced"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_durability(path, syncs, exists, durable, synced):
    syncs.clear()
    tk.save(2, path if exists else path.with_name("new.pt"), durable=durable)
    assert syncs in ([["sync", "replace", "sync_folder"]] if synced else [["replace"], []])


needs_unnamed = pytest.mark.skipif(not system.UNNAMED, reason="only Linux has unnamed files")


@needs_unnamed
def test_a_small_new_file_has_no_name_until_it_is_whole(tmp_path, monkeypatch):
    seen, real = [], system.write
    monkeypatch.setattr(system, "write", lambda *a: seen.append(os.listdir(tmp_path)) or real(*a))
    tk.save(torch.arange(9), tmp_path / "new.pt")
    assert seen[0] == []
    assert (tmp_path / "new.pt").read_bytes() == tk.dumps(torch.arange(9))


@needs_unnamed
@pytest.mark.parametrize("mishap", ["taken meanwhile", "no /proc", "umask forgotten"])
def test_a_small_new_file_falls_back_on_a_temporary_name(tmp_path, monkeypatch, mishap):
    path = tmp_path / "new.pt"

    def link(fd, target, real=system.link_open):
        if mishap == "taken meanwhile":
            path.write_bytes(b"another writer's")
        real(-1 if mishap == "no /proc" else fd, target)

    def open_(name, flags, *mode, real=system.open):
        fd = real(name, flags, *mode)
        if mishap == "umask forgotten" and flags & system.UNNAMED == system.UNNAMED:
            os.fchmod(fd, 0o666)
        return fd

    monkeypatch.setattr(system, "FORGETS_UMASK", True)
    monkeypatch.setattr(system, "link_open", link)
    monkeypatch.setattr(system, "open", open_)
    tk.save(2, path)
    assert (torch.load(path), os.listdir(tmp_path)) == (2, ["new.pt"])
    assert not path.stat().st_mode & stat.S_IWOTH


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds the old file")
def test_a_large_old_file_is_freed_by_another_thread(path, monkeypatch):
    if not os.major(path.stat().st_dev):
        pytest.skip("this is no local disk")
    closers, old = queue.SimpleQueue(), path.stat()

    def close(fd, real=os.close):
        found = os.fstat(fd)
        real(fd)
        if found.st_ino == old.st_ino:
            closers.put((threading.get_ident(), found.st_nlink))

    monkeypatch.setattr(commit, "_SLOW_TO_FREE", 0)
    monkeypatch.setattr(os, "close", close)
    tk.save(2, path)
    thread, links = closers.get(timeout=60)
    assert (thread != threading.get_ident(), links) == (True, 0)


def test_a_small_file_that_changes_during_its_one_read_is_read_again(path, monkeypatch):
    def read_at(*args, real=system.read_at):
        monkeypatch.undo()
        count = real(*args)
        path.write_bytes(tk.dumps("a longer value, and so another size"))
        return count

    monkeypatch.setattr(system, "read_at", read_at)
    assert tk.load(path).startswith("a longer value")


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "said", "value"),
    [
        (0o444, 0o777, "PermissionError [Errno 13] The file is write-protected", 1),
        (0o666, 0o555, "saved", 2),
        (0o666, 0o1777, "saved", 2),
    ],
    ids=["read-only file", "read-only folder", "sticky folder"],
)
@needs_posix
def test_protected_targets(file_mode, folder_mode, said, value):
    with tempfile.TemporaryDirectory() as folder:  # one that any user can reach
        tk.save(1, path := os.path.join(folder, "file.pt"))
        os.chmod(path, file_mode)
        os.chmod(folder, folder_mode)
        assert run_python(AS_A_USER, folder).startswith(said)
        assert (tk.load(path), os.listdir(folder)) == (value, ["file.pt"])


def test_wrong_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.+file\.pt"):
        tk.save(1, tmp_path / "absent" / "file.pt")
    for folder in (tmp_path, f"{tmp_path}/new/"):
        with pytest.raises((IsADirectoryError, PermissionError)):  # the second on Windows
            tk.save(1, folder)
    assert not os.listdir(tmp_path)
    tk.save(1, longest := tmp_path / ("x" * 255))
    assert tk.load(longest) == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_devices_are_written_in_place():
    tk.save(torch.ones(3), "/dev/null")
    assert stat.S_ISCHR(os.stat("/dev/null").st_mode)
    with pytest.raises(OSError, match=r"No space left.*/dev/full"):
        tk.save(torch.ones(3), "/dev/full")


@needs_posix
def test_file_systems_without_preallocation_locks_or_folder_sync(path, monkeypatch):
    def sync_files_only(fd, real=os.fsync):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "unsupported")
        real(fd)

    def unsupported(*_):
        ctypes.set_errno(errno.EOPNOTSUPP)
        return -1

    monkeypatch.setattr(os, "fsync", sync_files_only)
    monkeypatch.setattr(system, "libc_function", lambda _: unsupported)
    monkeypatch.setattr(system, "try_lock", lambda _: None)
    tk.save(torch.ones(1_000_000), path)
    assert (torch.load(path).sum(), os.listdir(path.parent)) == (1_000_000, ["file.pt"])


def test_writers_and_readers_of_one_path_see_whole_versions(path):
    with tk.open(path), contextlib.suppress(PermissionError):
        tk.save(1, other := path.with_name("other.pt"))
        system.replace(str(other), str(path))
    if other.exists():
        pytest.skip("an open file cannot be replaced in one step here, as under wine")
    tk.save(torch.zeros(300_000), path)
    seen, failures = set(), []

    def work(value):
        try:
            for _ in range(10):
                tk.save(torch.full((300_000,), value), path, durable=False)
                seen.add(len(tk.load(path).unique()))
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (failures, seen, os.listdir(path.parent)) == ([], {1}, ["file.pt"])


def test_a_tensor_that_changes_meanwhile_still_verifies(path):
    tensor, stop = torch.zeros(8_000_000), threading.Event()

    def train():
        while not stop.is_set():
            tensor.add_(1)

    (trainer := threading.Thread(target=train)).start()
    try:
        for _ in range(3):
            tk.save(tensor, path, durable=False)
            assert zipfile.ZipFile(path).testzip() is None
    finally:
        stop.set()
        trainer.join()


@needs_posix
def test_after_fork_and_at_exit(tmp_path):
    code = """
        import atexit, os, sys, torch, tensorkeep as tk
        os.chdir(sys.argv[1])
        tk.save(torch.ones(5_000_000), "first.pt")
        checkpoint = tk.open("first.pt")
        if os.fork() == 0:
            tk.save(checkpoint.tree, "child.pt")
            os._exit(len(tk.load("child.pt")) != 5_000_000)
        assert os.wait()[1] == 0
        atexit.register(lambda: tk.save(tk.load("child.pt"), "last.pt"))
    """
    run_python(code, tmp_path)
    assert torch.load(tmp_path / "last.pt").sum() == 5_000_000


@pytest.mark.parametrize("mishap", [None, "refused", "short"])
@needs_posix
def test_direct_writes_and_their_fallbacks(path, monkeypatch, mishap):
    fcntl = pytest.importorskip("fcntl")

    def write(fd, data, real=system.write):
        is_direct = fcntl.fcntl(fd, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0)
        if is_direct and os.lseek(fd, 0, os.SEEK_CUR):
            if mishap == "refused":
                raise OSError(errno.EINVAL, "not aligned")
            data = data[:4096] if mishap == "short" else data
        return real(fd, data)

    monkeypatch.setattr(sinks, "DIRECT_BLOCK", 1 << 20)
    monkeypatch.setattr(sinks, "LEAST_FILE", 8 << 20)
    monkeypatch.setattr(system, "write", write)
    tk.save(tensor := torch.rand(3_000_001), path)
    assert path.read_bytes() == tk.dumps(tensor)


def test_an_open_temporary_file_gets_what_is_saved_under_its_name(monkeypatch):
    with tempfile.NamedTemporaryFile() as file:
        with monkeypatch.context() as patch:
            patch.setattr(system, "sync", lambda _: os.close(-1))
            with pytest.raises(OSError, match="Bad file"):
                tk.save([1], file.name, durable=True)
        assert not file.read()
        tk.save([1], file.name)
        assert torch.load(file) == [1]
