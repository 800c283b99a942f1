"""fsspec's caches save downloads, and never stand in for a newer file."""

import uuid
import zipfile

import fsspec
import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import places
from tests.servers import Reply
from tests.support import assert_same

MIB = 1 << 20


@pytest.fixture(params=["filecache", "simplecache", "blockcache"])
def cache(request):
    return request.param


def blocks(folder):
    return [path for path in folder.glob("tensorkeep-*/*") if path.is_file()]


def weights(seed, size=5 * MIB):
    return {"w": torch.rand(size // 4, generator=torch.Generator().manual_seed(seed))}


@pytest.mark.parametrize("base", ["memory", "file", "s3"])
def test_each_save_is_what_loads_next(request, tmp_path, cache, base):
    options = {cache: {"cache_storage": str(tmp_path / "cache")}}
    plain = {"memory": f"memory://{uuid.uuid4().hex}/a.pt", "file": f"file://{tmp_path}/a.pt"}.get(
        base
    )
    if base == "s3":
        s3 = request.getfixturevalue("s3")
        plain, options["s3"] = s3.url("a.pt"), s3.options
    cached, direct = f"{cache}::{plain}", options.get("s3")
    for number, (url, settings) in enumerate([(cached, options)] * 2 + [(plain, direct)] * 2):
        tk.save(number, url, storage_options=settings)
        assert tk.load(cached, storage_options=options) == number
        assert tk.load(plain, storage_options=direct) == number
        assert len(blocks(tmp_path / "cache")) == 1
    places.remove(places.resolve(cached, options))
    assert not blocks(tmp_path / "cache")
    with pytest.raises(FileNotFoundError):
        tk.load(cached, storage_options=options)


@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
def test_fsspecs_own_copy_is_not_served_by_us_or_after_our_save(tmp_path, cache):
    def stock():
        with fsspec.open(url, **options) as file:
            return torch.load(file)

    plain = f"memory://{uuid.uuid4().hex}/a.pt"
    url, options = f"{cache}::{plain}", {"cache_storage": str(tmp_path)}
    tk.save(1, plain)
    assert stock() == 1
    tk.save(2, plain)
    assert (stock(), tk.load(url, storage_options=options)) == (1, 2)
    tk.save(3, url, storage_options=options)
    assert stock() == 3


def test_a_file_is_downloaded_once_for_each_version(web, tmp_path, cache):
    url, options = f"{cache}::{web.url('a.pt')}", {"cache_storage": str(tmp_path)}
    for seed in range(2):
        web.put("a.pt", tk.dumps(weights(seed)))
        for most in (6 * MIB, MIB // 2):
            web.reset()
            assert_same(tk.load(url, storage_options=options), weights(seed))
            assert web.downloaded < most
    assert sum(path.stat().st_size for path in blocks(tmp_path)) == len(web.files["a.pt"])


@pytest.mark.parametrize("headers", [{}, {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}])
def test_a_server_that_cannot_tell_two_versions_apart(web, tmp_path, headers):
    def without_etag(request):
        reply = web.answer(request)
        del reply.headers["ETag"]
        reply.headers.update(headers)
        return reply

    web.meddle = without_etag
    for seed in range(2):
        url = "filecache::" + web.put("a.pt", tk.dumps(weights(seed, MIB)))
        loaded = tk.load(url, storage_options={"cache_storage": str(tmp_path)})
        assert_same(loaded, weights(seed, MIB))
    assert len(blocks(tmp_path)) == len(headers)


def test_a_read_only_location_is_used_while_it_is_right_and_never_changed(web, tmp_path):
    def load(*folders):
        return tk.load(url, storage_options={"cache_storage": [str(tmp_path / f) for f in folders]})

    url = "filecache::" + web.put("a.pt", tk.dumps(weights(0, MIB)))
    load("shared")
    before = blocks(tmp_path / "shared")
    assert_same(load("shared", "own"), weights(0, MIB))
    assert not blocks(tmp_path / "own")
    web.put("a.pt", tk.dumps(weights(1, MIB)))
    assert_same(load("shared", "own"), weights(1, MIB))
    assert blocks(tmp_path / "shared") == before != []


def test_a_cut_block_is_fetched_again_and_a_refusal_is_not_hidden(web, tmp_path):
    url = "simplecache::" + web.put("a.pt", tk.dumps(weights(0, MIB)))
    options = {"cache_storage": str(tmp_path)}
    tk.load(url, storage_options=options)
    blocks(tmp_path)[0].write_bytes(b"cut")
    assert_same(tk.load(url, storage_options=options), weights(0, MIB))
    web.meddle = lambda request: Reply(403, {})
    with pytest.raises(PermissionError):
        tk.load(url, storage_options=options)


def test_a_cache_in_the_middle_of_a_chain(tmp_path):
    archive = f"memory://{uuid.uuid4().hex}/all.zip"
    options = {"simplecache": {"cache_storage": str(tmp_path)}}
    for number in range(2):
        with fsspec.open(archive, "wb") as file, zipfile.ZipFile(file, "w") as members:
            members.writestr("a.pt", tk.dumps(number))
        assert tk.load(f"zip://a.pt::simplecache::{archive}", storage_options=options) == number
