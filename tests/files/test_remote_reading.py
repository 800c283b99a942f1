"""How many requests reading takes, and that it never mixes two versions of a file."""

import itertools
import json
import threading
import tracemalloc
import uuid

import fsspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.files import places
from tensorkeep.remote import connection
from tensorkeep.remote.source import RemoteSource
from tests.servers import Reply
from tests.support import assert_same, needs_posix, run_python, stock_dumps

MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(connection, "_PAUSES", (0, 0))


@pytest.fixture(params=["s3", "web"])
def server(request):
    return request.getfixturevalue(request.param)


def weights(count, size, seed=0):
    random = torch.Generator().manual_seed(seed)
    return {f"w{i}": torch.rand(size // 4, generator=random) for i in range(count)}


def load(server, name="a.pt", **options):
    return tk.load(server.url(name), storage_options=server.options, **options)


@pytest.mark.parametrize("dumps", [tk.dumps, stock_dumps])
def test_opening_takes_a_handful_of_small_requests(server, dumps):
    state = weights(300, 64 << 10)
    url = server.put("a.pt", dumps(state))
    with tk.open(url, storage_options=server.options) as checkpoint:
        assert list(checkpoint.tensors) == list(state)
        assert len(server.requests) <= 4
        assert server.downloaded <= MIB // 2
        assert torch.equal(checkpoint.tensors["w150"].torch(), state["w150"])
    assert len(server.sent("GET")) == 3


def test_requests_do_not_grow_with_a_large_structure(web):
    url = web.put("a.pt", stock_dumps(weights(6000, 1 << 10)))
    with tk.open(url) as checkpoint:
        assert len(checkpoint.tensors) == 6000
    assert len(web.requests) <= 5


def test_a_load_merges_ranges_and_fetches_them_at_once(server):
    state = {"big": torch.rand(5 * MIB), **weights(12, MIB), "small": weights(100, 1 << 10)}
    data = tk.dumps(state)
    server.put("a.pt", data)
    meeting, arrivals, met = threading.Barrier(2, timeout=60), itertools.count(), []

    def wait_for_company(request):
        start, end = map(int, request.headers.get("Range", "bytes=0-0")[6:].split("-"))
        if end - start > 2 * MIB and next(arrivals) < 2:
            met.append(meeting.wait())

    server.meddle = wait_for_company
    assert_same(load(server), state)
    assert met
    assert len(server.sent("GET")) <= 10
    assert server.downloaded < len(data) * 1.05


def test_only_what_is_asked_for_is_fetched(web):
    state = weights(6, 2 * MIB)
    web.put("a.pt", tk.dumps(state))
    assert_same(load(web, only=["w2", "w4"]), {key: state[key] for key in ("w2", "w4")})
    assert web.downloaded < 5 * MIB


def fake_source(data, shared, log):
    def fetch(start, end):
        assert 0 <= start < end <= len(data)
        log.append(end - start)
        return bytes(data[start:end])

    return RemoteSource("fake", len(data), fetch, shared.cache, shared.workers, None)


def test_streaming_reads_ahead_in_bounded_memory_however_many_shards(web):
    shared, log = connection.Connection(web.url(""), {}), []
    data = memoryview(bytes(64 * MIB))
    step = memoryview(bytearray(MIB // 4))
    tracemalloc.start()
    try:
        for source in [fake_source(data, shared, log) for _ in range(3)]:
            for offset in range(0, source.size, len(step)):
                source.read_into(offset, step)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(log) == 3 * len(data)
    assert len(log) <= 3 * 21
    assert peak < 80 * MIB


_DATA = np.random.default_rng(0).bytes(MIB + 17)


@given(st.lists(st.tuples(st.none() | st.integers(0, len(_DATA)), st.integers(0, 400_000))))
def test_any_reads_give_the_files_bytes(reads):
    source, end = fake_source(_DATA, connection.Connection("memory://", {}), []), 0
    for offset, size in reads:
        start = end if offset is None else offset
        end = min(start + size, len(_DATA))
        assert source.peek(start, size) == _DATA[start:end]


@pytest.mark.parametrize("new", ["same size", "shorter", "gone"])
def test_a_replaced_file_is_never_mixed_with_the_old(server, new):
    url = server.put("a.pt", tk.dumps(weights(3, MIB)))
    with tk.open(url, storage_options=server.options) as checkpoint:
        if new == "gone":
            server.delete("a.pt")
        else:
            server.put("a.pt", tk.dumps(weights(3, MIB, seed=1) if new == "same size" else 1))
        with pytest.raises(tk.CorruptError, match=r"a\.pt: the file has been replaced"):
            checkpoint.tensors["w1"][:10].numpy()  # no checksum covers a part of a tensor


def test_other_stores_notice_a_replacement_too():
    url = f"memory://{uuid.uuid4().hex}/a.pt"
    tk.save(weights(3, MIB), url)
    with tk.open(url) as checkpoint:
        tk.save(weights(3, MIB, seed=1), url)
        with pytest.raises(tk.CorruptError, match="replaced"):
            checkpoint.tensors["w1"][:10].numpy()
    fsspec.filesystem("memory").rm(url)


def test_a_versioned_bucket_keeps_serving_the_opened_version(s3):
    bucket, old = uuid.uuid4().hex, weights(3, MIB)
    s3.client.create_bucket(Bucket=bucket)
    s3.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    url, options = f"s3://{bucket}/a.pt", {**s3.options, "version_aware": True}
    tk.save(old, url, storage_options=options)
    with tk.open(url, storage_options=options) as checkpoint:
        tk.save(weights(3, MIB, seed=1), url, storage_options=options)
        assert torch.equal(checkpoint.tensors["w1"].torch(), old["w1"])


def cut(server, request):
    reply = server.answer(request)
    reply.cut = True
    return reply


@pytest.mark.parametrize("fault", [cut, lambda *_: Reply(503, {})], ids=["cut", "busy"])
def test_passing_faults_are_retried(server, fault):
    state = weights(1, MIB)
    server.put("a.pt", tk.dumps(state))
    server.meddle = lambda request: (
        fault(server, request) if request in server.sent("GET")[:3:2] else None
    )
    assert_same(load(server), state)
    assert len(server.sent("GET")) == 5


def test_a_lasting_fault_is_an_os_error(server):
    server.put("a.pt", tk.dumps(weights(1, MIB)))
    server.meddle = lambda request: cut(server, request) if request.method == "GET" else None
    with pytest.raises(OSError, match=r"download broke off.*a\.pt"):
        load(server)
    assert len(server.sent("GET")) == 3


def test_a_server_without_ranges_is_downloaded_from_once(web):
    state = weights(3, MIB)
    web.put("a.pt", tk.dumps(state))
    web.ranges = False
    assert_same(load(web), state)
    assert len(web.requests) == 1
    web.meddle = lambda request: cut(web, request) if len(web.requests) == 2 else None
    assert_same(load(web), state)
    assert len(web.requests) == 3


@pytest.mark.parametrize("quirk", ["forgets ranges", "no total", "short ranges", "redirects"])
def test_servers_with_quirks(web, quirk):
    state = weights(2, MIB // 2)
    web.put("a.pt", tk.dumps(state))

    def meddle(request):
        if quirk == "redirects":
            return None if "?" in request.target else Reply(302, {"Location": "/a.pt?cdn"})
        web.ranges = quirk != "forgets ranges" or len(web.requests) == 1
        reply = web.answer(request)
        if quirk == "no total" and reply.status == 206:
            reply.headers["Content-Range"] = reply.headers["Content-Range"].split("/")[0] + "/*"
        if quirk == "short ranges":
            reply.body = reply.body[:100_000]
        return reply

    web.meddle = meddle
    assert_same(load(web), state)


def test_web_files_exist_or_not_and_cannot_be_changed(web):
    url = web.put("a.pt", b"")
    assert places.exists(places.resolve(url, None))
    assert not places.exists(places.resolve(web.url("b.pt"), None))
    with pytest.raises(tk.FormatError, match="empty"):
        tk.load(url)
    with pytest.raises(tk.UsageError, match="can only be read"):
        places.remove(places.resolve(url, None))


@pytest.mark.parametrize("name", ["m/", "m/model.safetensors.index.json"])
def test_a_folder_of_shards(server, name):
    from safetensors.torch import save

    state = weights(2, 64)
    shards = {key: f"model {key}.safetensors" for key in state}
    for key, shard in shards.items():
        server.put(f"m/{shard}", save({key: state[key]}))
    server.put("m/model.safetensors.index.json", json.dumps({"weight_map": shards}).encode())
    assert_same(dict(load(server, name)), state)


def test_listings_are_fresh_and_have_every_page(s3):
    s3.put("run/", b"")
    names = [f"{i:02}" for i in range(7)]
    for name in names[:-1]:
        s3.put(f"run/{name}", b"")
    folder = places.open_folder(places.resolve(s3.url("run"), s3.options))
    client = fsspec.filesystem("s3", **s3.options).s3  # the instance that we use too
    event = "before-parameter-build.s3.ListObjectsV2"
    client.meta.events.register(event, lambda params, **_: params.update(MaxKeys=3), "pages")
    try:
        assert folder.names() == names[:-1]
        s3.put(f"run/{names[-1]}", b"")
        assert folder.names() == names
    finally:
        client.meta.events.unregister(event, unique_id="pages")
    assert len(s3.sent("GET", "continuation-token")) >= 3


@needs_posix
def test_an_open_checkpoint_can_be_read_after_a_fork(web):
    code = """
        import os, sys, tensorkeep as tk
        with tk.open(sys.argv[1]) as checkpoint:
            if not (child := os.fork()):
                print(checkpoint.tensors["w1"].numpy().shape, flush=True)
                os._exit(0)
            os.waitpid(child, 0)
    """
    assert run_python(code, web.put("a.pt", tk.dumps(weights(3, MIB)))) == "(262144,)\n"


def test_what_only_stock_can_load_is_fetched_for_it(web):
    import dill

    web.put("a.pt", stock_dumps({"f": lambda: 3}, pickle_module=dill))
    assert load(web, pickle_module=dill)["f"]() == 3
