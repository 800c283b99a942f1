"""Finding the checkpoints below a folder."""

import gzip
import os
import random

import pytest

from tensorkeep.files.folders import Folder
from tensorkeep.interop import compression
from tensorkeep.interop import search as searching
from tensorkeep.interop.search import find_checkpoints
from tests.formats.fixtures import FIXTURES, FOLDERS, tarred, weights, zipped
from tests.support import stock_dumps

STOCK = stock_dumps(weights())


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def search(folder):
    def outcome(found):
        if found.same_as:
            return f"= {found.same_as}"
        return found.document.format.name if found.document else "error" if found.error else None

    return {found.path: outcome(found) for found in find_checkpoints(Folder(str(folder)))}


def test_every_format_is_found_once_with_all_its_files(tmp_path):
    for name, make in FIXTURES.items():
        (tmp_path / name).mkdir()
        make(tmp_path / name)
    found = [(f.path, f.document.format.name, f.files) for f in search_checkpoints(tmp_path)]
    assert sorted((path.split("/")[0], format) for path, format, _ in found) == sorted(
        (name, name.split("-")[0]) for name in FIXTURES
    )
    for path, _, files in found:
        if (name := path.split("/")[0]) in FOLDERS:
            assert sorted(tmp_path / f.name for f in files) == sorted((tmp_path / name).iterdir())


def search_checkpoints(folder):
    return (found for found in find_checkpoints(Folder(str(folder))) if found.is_checkpoint)


def test_a_failure_counts_where_content_or_name_promises_a_checkpoint(tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    unreadable = {"cut": STOCK[:200], "empty.pt": b"", "model.safetensors": pointer}
    others = {
        "config.json": b'{"a": 1}', "empty.log": b"", "train.bin": bytes(600), "odd": b"\x80\x02\0",
        "log.gz": gzip.compress(b"text"), "data.zip": zipped({"a.txt": b"a"}), "._a.pt": b"\0\5",
        "lib/site-packages/easy.pth": b"import os", ".tensorkeep-0123abcd-1.tmp": STOCK[:200],
    }  # fmt: skip
    write(tmp_path, unreadable | others | {"10:00/best": STOCK})
    want = dict.fromkeys(unreadable, "error") | dict.fromkeys(others) | {"10:00/best": "zip"}
    assert search(tmp_path) == want


def test_two_sets_and_a_single_file_share_a_folder(tmp_path):
    for name in ("safetensors-shards", "zip-shards", "zip"):
        FIXTURES[name](tmp_path)
    assert search(tmp_path) == {
        "model.safetensors.index.json": "safetensors",
        "pytorch_model.bin.index.json": "zip",
        "checkpoint": "zip",
    }


@pytest.mark.parametrize(
    ("name", "lost"),
    [("dcp", ".metadata"), ("dcp", "*.distcp"), ("zip-shards", "*.json"), ("zip-shards", "*01-*")],
)
def test_an_incomplete_set_is_an_error(name, lost, tmp_path):
    FIXTURES[name](tmp_path)
    next(tmp_path.glob(lost)).unlink()
    assert list(search(tmp_path).values()).count("error") == 1


@pytest.mark.skipif(os.name == "nt", reason="needs symlinks and pipes")
def test_links_are_followed_once_and_never_upwards(tmp_path):
    write(tmp_path, {"run/z/b.pt": STOCK, "beside.pt": STOCK, "scratch/c.pt": STOCK})
    run = tmp_path / "run"
    links = {"a.pt": "z/b.pt", "latest": "z", "z/loop": "..", "up": "..", "far": "../scratch"}
    for name, target in (links | {"gone.pt": "nowhere", "self": "self"}).items():
        (run / name).symlink_to(target)
    os.link(run / "z/b.pt", run / "z/hard.pt")
    os.mkfifo(run / "pipe.pt")
    assert search(run) == {
        "z/b.pt": "zip", "z/hard.pt": "= z/b.pt", "a.pt": "= z/b.pt", "far/c.pt": "zip",
        "gone.pt": "error", "self": None, "pipe.pt": None,
    }  # fmt: skip


def test_archives_are_searched_too(tmp_path):
    inner = zipped({"a.pt": STOCK, "notes": b"text"}, root="")
    write(tmp_path, {"x.tar.gz": gzip.compress(tarred({"in.zip": inner, "cut.pt": STOCK[:99]}))})
    assert search(tmp_path) == {
        "x.tar.gz/in.zip/a.pt": "zip",
        "x.tar.gz/in.zip/notes": None,
        "x.tar.gz/cut.pt": "error",
    }


def test_a_large_data_set_is_not_decompressed(tmp_path, monkeypatch):
    noise = random.Random(0).randbytes
    images = {f"{number}.jpg": noise(500) for number in range(600)}
    contents = {"rows.gz": noise(300_000), "images.tgz": tarred(images)}
    contents["run.tgz"] = tarred({"a.pt": STOCK} | images)
    write(tmp_path, {name: gzip.compress(data, 1) for name, data in contents.items()})
    unpacked, real = [], compression.decompress
    monkeypatch.setattr(searching, "_SAMPLE", 250_000)
    monkeypatch.setattr(
        compression, "decompress", lambda *a: unpacked.append(a[0].name) or real(*a)
    )
    assert search(tmp_path)["run.tgz/a.pt"] == "zip"
    assert unpacked == [str(tmp_path / "run.tgz")]
