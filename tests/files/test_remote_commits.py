"""A save that returns has replaced the file, and one that fails has lost nothing."""

import errno
import gc
import time
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

import tensorkeep as tk
from tensorkeep.files import places
from tests.mock_stores import answer, dbfs, webhdfs  # noqa: F401
from tests.servers import Reply

OLD, NEW = tk.dumps({"epoch": 1}), tk.dumps({"epoch": 2})


@pytest.fixture(params=["webhdfs", "dbfs"])
def store(request):
    return request.getfixturevalue(request.param)


def save(store, epoch):
    tk.save({"epoch": epoch}, store.url("last.pt"), storage_options=store.options)


def test_a_second_save_replaces_the_first(store):
    for epoch in range(3):
        save(store, epoch)
        assert tk.load(store.url("last.pt"), storage_options=store.options) == {"epoch": epoch}
    assert store.files == {"/run/last.pt": NEW}


@pytest.mark.parametrize("fault", ["once", "from then on", "reply lost"])
def test_whichever_request_fails_a_whole_file_is_left_and_named(store, fault):
    def meddle(request):
        had_a_whole_copy.append(OLD in store.files.values() or NEW in store.files.values())
        number = len(store.requests) - 1
        if number == failing and fault == "reply lost":
            store.answer(request)
        if number == failing or (number > failing and fault == "from then on"):
            return Reply(403, {})
        return None

    store.store("/run/last.pt", OLD)
    save(store, 2)
    had_a_whole_copy = []
    for failing in range(len(store.requests)):  # noqa: B007
        store.reset()
        store.files.clear()
        store.store("/run/last.pt", OLD)
        store.meddle = meddle
        message = None
        try:
            save(store, 2)
        except OSError as error:
            message = str(error)
        if message is None:
            assert store.files["/run/last.pt"] == NEW
        elif "/run/last.pt" in store.files:
            assert store.files["/run/last.pt"] in (OLD, NEW)
        else:
            named = [data for path, data in store.files.items() if path in message]
            assert sorted(named) == sorted([OLD, NEW])
    assert all(had_a_whole_copy)


def test_a_store_that_never_moves_is_an_error(store):
    store.store("/run/last.pt", OLD)
    store.meddle = lambda request: answer({"boolean": False}) if store.is_move(request) else None
    with pytest.raises(OSError, match=r"refused to move.*last\.pt"):
        save(store, 2)
    assert store.files == {"/run/last.pt": OLD}


def test_bytes_that_the_store_dropped_are_noticed_before_the_old_file_goes(store):
    store.store("/run/last.pt", OLD)
    store.meddle = lambda request: answer({}) if len(request.body) > 300 else None
    with pytest.raises(OSError, match="does not have the new file"):
        save(store, 2)
    assert store.files == {"/run/last.pt": OLD}


def test_a_folder_is_removed_whole(store):
    store.folders.add("/run/step-1")
    store.store("/run/step-1/a", b"a")
    places.remove(places.resolve(store.url("step-1"), store.options), folder=True)
    assert not store.inside("/run")


def test_webhdfs_notices_a_replacement_of_the_same_size(webhdfs):  # noqa: F811
    webhdfs.store("/run/a", b"old")
    source = places.open_source(places.resolve(webhdfs.url("a"), None))
    webhdfs.store("/run/a", b"new")
    with pytest.raises(tk.CorruptError, match="replaced"):
        source.read(0, 3)


class Simulated(MemoryFileSystem):
    protocol = "simulated"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("simulated://"))


class LikeSmb(Simulated):
    """smbclient's rename raises a plain OSError when the target exists."""

    def mv(self, source, target):
        if self.exists(target):
            raise OSError(errno.EIO, "STATUS_OBJECT_NAME_COLLISION")
        self.store[target] = self.store.pop(source)


class SlowCopy(Simulated):
    """A copy only starts, and fails if its source goes. `pending` shows meanwhile."""

    pending, looks, _copy = b"", 3, None

    def cp_file(self, source, target):
        if self.pending is not None:
            self.pipe_file(target, self.pending)
        self._copy = (source, target)

    def info(self, path, **options):
        if self._copy and path == self._copy[1]:
            self.looks -= 1
            if not self.looks:
                self.pipe_file(path, self.cat_file(self._copy[0]))
        return super().info(path, **options)


class LikeAzure(Simulated):
    """adlfs stages blocks and commits them on closing, which it also does when collected."""

    def _open(self, path, mode="rb", **options):
        return Blob(self, path, mode) if mode == "wb" else super()._open(path, mode, **options)


class Blob(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        if final:
            MemoryFileSystem().pipe_file(self.path, self.buffer.getvalue())
        return False


@pytest.fixture
def simulate(monkeypatch):
    """Gives the URL of an old checkpoint, and a function that returns its folder's files."""
    folder, memory = f"/{uuid.uuid4().hex}", MemoryFileSystem()
    memory.pipe_file(f"{folder}/last.pt", OLD)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)

    def start(base, **settings):
        fsspec.register_implementation("simulated", type("Store", (base,), settings), clobber=True)
        return f"simulated://{folder}/last.pt", lambda: memory.cat(memory.find(folder))

    yield start
    memory.rm(folder, recursive=True)


@pytest.mark.parametrize(
    ("base", "pending"),
    [
        (LikeSmb, None),
        (LikeAzure, None),
        (SlowCopy, None),
        (SlowCopy, b""),
        (SlowCopy, bytes(len(NEW))),
        (SlowCopy, NEW[:100]),
    ],
    ids=["smb", "azure", "old file", "empty", "zeros", "partial"],
)
def test_simulated_stores(simulate, base, pending):
    url, files = simulate(base, pending=pending)
    tk.save({"epoch": 2}, url)
    assert list(files().values()) == [NEW]


def test_a_copy_that_never_ends_keeps_and_names_the_new_file(simulate, monkeypatch):
    monkeypatch.setattr("tensorkeep.remote.store._COPY_SECONDS", 0)
    url, files = simulate(SlowCopy, looks=-1)
    with pytest.raises(OSError, match="did not finish its copy") as caught:
        tk.save({"epoch": 2}, url)
    assert [data for path, data in files().items() if path in caught.value.strerror] == [NEW]


def test_an_interrupted_save_to_azure_is_never_published(simulate):
    def fail():
        with places.open_sink(places.resolve(url, None)) as sink:
            sink.write(memoryview(b"half"))
            raise KeyboardInterrupt

    url, files = simulate(LikeAzure)
    with pytest.raises(KeyboardInterrupt):
        fail()
    gc.collect()
    assert list(files().values()) == [OLD]


def test_ctrl_c_between_the_two_moves_puts_the_old_file_back(simulate):
    def mv(fs, source, target):
        if source.endswith(".tmp") and not fs.exists(target):
            raise KeyboardInterrupt
        LikeSmb.mv(fs, source, target)

    url, files = simulate(LikeSmb, mv=mv)
    with pytest.raises(KeyboardInterrupt):
        tk.save({"epoch": 2}, url)
    assert [(path[-8:], data) for path, data in files().items()] == [("/last.pt", OLD)]


@pytest.mark.parametrize("later", [tk.dumps(1), tk.dumps("long" * 1000)], ids=["shorter", "longer"])
def test_another_job_may_save_over_ours_at_once(simulate, later):
    def cp_file(fs, source, target):
        fs.pipe_file(target, later)

    url, files = simulate(Simulated, cp_file=cp_file)
    tk.save({"epoch": 2}, url)
    assert list(files().values()) == [later]


def test_s3_is_not_believed_either(s3):
    url = s3.put("last.pt", OLD)
    s3.meddle = lambda request: Reply(200, {"ETag": '"1"'}) if request.method == "PUT" else None
    with pytest.raises(OSError, match=r"does not have the new file.*last\.pt"):
        tk.save({"epoch": 2}, url, storage_options=s3.options)
    s3.reset()
    for _ in range(2):  # the same bytes have the same ETag
        tk.save({"epoch": 2}, url, storage_options=s3.options)
