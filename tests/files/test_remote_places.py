"""One contract for paths and for each kind of URL, and what URLs must keep to themselves."""

import io
import pickle
import time
import traceback
import types
import uuid
import zipfile

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import places
from tests.servers import Reply
from tests.support import assert_same, needs_posix, run_python, stock_loads


@pytest.fixture(params=["path", "file", "memory", "s3"])
def root(request, tmp_path):
    """An empty folder, and the options for it. Its name would be a pattern to a careless store."""
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return s3.url("run[1]"), s3.options
    folder = {
        "path": str(tmp_path / "run[1]"),
        "file": (tmp_path / "run[1]").as_uri(),
        "memory": f"memory://{uuid.uuid4().hex}/run[1]",
    }[request.param]
    places.make_folder(places.resolve(folder, None))
    return folder, None


def put(place, data, options):
    with places.open_sink(places.resolve(place, options)) as sink:
        sink.write(memoryview(data))


def get(place, options):
    source = places.open_source(places.resolve(place, options))
    data = source.read(0, source.size)
    source.close()
    return data


def test_save_load_and_open(root):
    folder, options = root
    place = places.child(folder, "my model.pt")
    state = {"w": torch.arange(12.0).view(3, 4), "step": 3}
    tk.save({"old": 1}, place, storage_options=options)
    tk.save(state, place, storage_options=options)
    assert_same(tk.load(place, storage_options=options), state)
    assert_same(tk.load(place, mmap=True, storage_options=options), state)
    assert_same(stock_loads(get(place, options)), state)
    with tk.open(place, storage_options=options) as checkpoint:
        assert checkpoint.tensors["w"][1].numpy().tolist() == [4, 5, 6, 7]
    assert places.open_folder(places.resolve(folder, options)).names() == ["my model.pt"]


def test_a_failed_write_changes_nothing(root):
    folder, options = root
    place = places.child(folder, "a")
    put(place, b"old", options)

    def fail():
        with places.open_sink(places.resolve(place, options)) as sink:
            sink.write(memoryview(b"new"))
            raise KeyError("the caller's own")

    with pytest.raises(KeyError):
        fail()
    assert get(place, options) == b"old"
    assert places.open_folder(places.resolve(folder, options)).names() == ["a"]


def test_exists_same_sibling_and_remove(root):
    folder, options = root
    a = places.child(places.resolve(folder, options), "a[b]")
    b = places.sibling(a, "ab")
    assert (places.base_name(b), places.base_name(f"{folder}/")) == ("ab", "run[1]")
    assert not places.exists(places.resolve(a, options))
    assert places.same_file(a, places.sibling(b, "a[b]"))
    put(a, b"", options)
    put(b, b"b", options)
    assert places.exists(places.resolve(a, options))
    assert places.exists(places.resolve(folder, options))
    assert not places.same_file(a, b)
    assert not places.same_file(a, io.BytesIO())
    assert places.open_folder(places.resolve(a, options)) is None
    places.remove(places.resolve(a, options))
    places.remove(places.resolve(a, options))
    assert places.open_folder(places.resolve(folder, options)).names() == ["ab"]


def test_folders(root):
    folder, options = root
    for name in ("step-1", "step-10"):
        places.make_folder(places.resolve(places.child(folder, f"{name}/deep"), options))
        put(places.child(folder, f"{name}/deep/x"), name.encode(), options)
        put(places.child(folder, f"{name}/y"), b"y", options)
    first = places.child(folder, "step-1")
    source = places.open_source(places.resolve(places.child(first, "y"), options))
    beside = places.folder_of(source)
    assert beside.names() == ["deep", "y"]
    assert beside.open("deep/x").read(0, 6) == b"step-1"
    with pytest.raises(tk.UnsafeError):
        beside.open("../step-10/y")
    for refused in (
        lambda place, options: places.remove(places.resolve(place, options)),
        get,
        lambda place, options: put(place, b"x", options),
    ):
        with pytest.raises((IsADirectoryError, PermissionError)):
            refused(first, options)
    source.close()
    places.remove(places.resolve(first, options), folder=True)
    assert not places.exists(places.resolve(first, options))
    assert places.open_folder(places.resolve(folder, options)).names() == ["step-10"]


def test_a_missing_or_empty_file_is_named(root):
    folder, options = root
    place = places.child(folder, "gone.pt")
    with pytest.raises(FileNotFoundError, match=r"gone\.pt"):
        tk.load(place, storage_options=options)
    put(place, b"", options)
    with pytest.raises(tk.FormatError, match=r"gone\.pt: the file is empty"):
        tk.load(place, storage_options=options)


@needs_posix
def test_local_files_are_the_same_through_links_and_file_objects(tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    (tmp_path / "link").symlink_to("a")
    assert places.same_file(tmp_path / "a", tmp_path / "link")
    with open(tmp_path / "a", "rb") as file:
        assert places.same_file(file, (tmp_path / "link").as_uri())
    assert not places.same_file(io.BytesIO(), io.BytesIO())


def test_a_checkpoint_inside_an_archive(tmp_path):
    import zipfile

    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("run/a.pt", tk.dumps([torch.ones(2)]))
    url = places.sibling(f"zip://run/b.pt::file://{tmp_path}/all.zip", "a.pt")
    assert_same(tk.load(url), [torch.ones(2)])


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("s3://bucket/a@b.pt", "s3://bucket/a@b.pt"),
        ("https://me:p@ss@host:8/a.pt?sig=x", "https://host:8/a.pt"),
        ("https://host:8/a@b.pt", "https://host:8/a@b.pt"),
        ("hf://owner/model@main/a.pt", "hf://owner/model@main/a.pt"),
        ("s3://id:with/slash@bucket/a.pt", "s3://bucket/a.pt"),
        ("zip://a.pt::sftp://me:word@host/b.zip", "zip://a.pt::sftp://host/b.zip"),
        ("C://runs/what?.pt", "C://runs/what?.pt"),
    ],
)
def test_names_have_no_credentials(url, name):
    assert places.name_of(url) == name


def test_a_web_sibling_keeps_the_query():
    url = places.sibling("https://host/m/a.json?token=x/y", "b #1.bin")
    assert (url, places.base_name(url)) == ("https://host/m/b%20%231.bin?token=x/y", "b #1.bin")


@pytest.mark.parametrize("fault", ["missing", "forbidden", "junk", "loop", "save"])
def test_errors_have_no_credentials(web, fault):
    password, signature = uuid.uuid4().hex, uuid.uuid4().hex
    url = web.url("a.pt").replace("://", f"://me:{password}@") + f"?sig={signature}"
    replies = {
        "forbidden": Reply(403, {}),
        "junk": Reply(200, {}, b"junk"),
        "loop": Reply(302, {"Location": url}),
    }
    web.meddle = lambda request: replies.get(fault)
    with pytest.raises((OSError, tk.TensorkeepError)) as caught:
        tk.save(1, url) if fault == "save" else tk.load(url)
    report = "".join(traceback.format_exception(caught.value))
    assert web.url("a.pt") in report
    assert password not in report
    assert signature not in report


def test_credentials_still_reach_the_server(web):
    web.files["a.pt"] = tk.dumps(1)
    with tk.open(web.url("a.pt").replace("://", "://me:word@") + "?sig=abcd") as checkpoint:
        assert repr(checkpoint) == f"<Checkpoint {web.url('a.pt')} (zip)>"
    assert web.requests[0].target == "/a.pt?sig=abcd"
    assert web.requests[0].headers["Authorization"] == "Basic bWU6d29yZA=="
    tk.load(web.url("a.pt"), storage_options={"headers": {"Authorization": "Bearer x"}})
    assert web.requests[-1].headers["Authorization"] == "Bearer x"


def test_s3_refusals_are_clear(s3):
    url = s3.put("a.pt", tk.dumps(1))
    with pytest.raises(PermissionError, match=url):
        tk.load(url, storage_options={**s3.options, "secret": "wrong"})
    secret = uuid.uuid4().hex
    with pytest.raises(OSError, match=url) as caught:
        tk.load(url.replace("://", f"://id:{secret}@"), storage_options=s3.options)
    assert secret not in "".join(traceback.format_exception(caught.value))


def test_an_unknown_protocol():
    with pytest.raises(tk.UsageError, match=r"nowhere://a\.pt: Protocol not known"):
        tk.load("nowhere://a.pt")


def test_fsspec_is_needed_only_for_urls(tmp_path):
    code = """
        import sys, tensorkeep as tk
        tk.save(1, sys.argv[1])
        assert tk.load(sys.argv[1], framework="numpy") == 1 and "fsspec" not in sys.modules
        for missing in ("fsspec", "s3fs"):
            sys.modules[missing] = None
            try:
                tk.open("s3://bucket/a.pt")
            except ImportError as error:
                print(error)
            del sys.modules[missing]
    """
    assert run_python(code, tmp_path / "a.pt").count("pip install 'tensorkeep[remote]'") == 2


def test_entries_have_kinds_and_sizes(root):
    folder, options = root
    places.make_folder(places.resolve(places.child(folder, "deep"), options))
    put(places.child(folder, "deep/x"), b"x", options)
    put(places.child(folder, "a.pt"), b"abc", options)
    listed = places.open_folder(places.resolve(folder, options))
    file, deep = listed.entries()
    assert (file[:3], deep[:2]) == (("a.pt", "file", 3), ("deep", "folder"))
    assert abs(file.modified - time.time()) < 600
    assert [entry[:3] for entry in listed.child(deep).entries()] == [("x", "file", 1)]


def test_entries_take_one_request(s3, web):
    for server, size in [(s3, 3), (web, 0)]:
        server.put("run/a.pt", b"abc")
        server.put("run/deep/", b"")
        server.put("run/deep/b.pt", b"abc")
        folder = places.open_folder(places.resolve(server.url("run/"), server.options))
        server.requests.clear()
        assert [entry[:3] for entry in folder.entries()] == [
            ("a.pt", "file", size),
            ("deep", "folder", 0),
        ]
        assert [entry.name for entry in folder.child("deep").entries()] == ["b.pt"]
        assert len(server.requests) == 2


def test_nothing_is_saved_at_a_url_inside_an_archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("last.pt", tk.dumps({"step": 1}))
    put(url := f"memory://{uuid.uuid4().hex}/run.zip", buffer.getvalue(), None)
    for write in (
        lambda: tk.save({"step": 2}, f"{url}/last.pt"),
        lambda: tk.create(f"{url}/last.pt"),
        lambda: tk.Checkpointer(f"{url}/run").save(1, value=2),
    ):
        with pytest.raises(tk.UsageError, match="inside the archive"):
            write()
    assert tk.load(f"{url}/last.pt") == {"step": 1}


def test_lazy_tensors_are_not_saved_as_their_credentials():
    tk.save({"w": torch.ones(3)}, url := f"memory://{uuid.uuid4().hex}/a.pt")
    with tk.open(url, storage_options={"secret": "dummy-secret"}) as opened:
        with pytest.raises(tk.UnsavableError, match="credentials"):
            tk.dumps(types.SimpleNamespace(dataset=opened))
        assert_same(stock_loads(tk.dumps(dict(opened.tensors))), {"w": torch.ones(3)})
        for_a_worker = pickle.loads(pickle.dumps(opened))
        assert for_a_worker.tensors["w"].numpy().tolist() == [1, 1, 1]
