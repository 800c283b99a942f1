"""Signed URLs, redirects, and servers that ask us to wait."""

import io
import random
import traceback
import uuid
import zipfile
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import places
from tensorkeep.remote import connection
from tests.servers import Reply, Web
from tests.support import assert_same

STATE = {"w": torch.arange(float(1 << 18))}
DATA = tk.dumps(STATE)


@pytest.fixture
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr(connection, "time", SimpleNamespace(sleep=slept.append, time=lambda: 1e9))
    return slept


@pytest.fixture
def cdn():
    pytest.importorskip("aiohttp", reason="the `remote` extra is not installed")
    with Web().running() as server:
        server.put("a.pt", DATA)
        yield server


def redirect(location):
    return lambda request: Reply(302, {"Location": location})


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize(
    "target",
    [
        "/a%3Db%2Fc.pt?d=attachment%3B%20filename%2A%3DUTF-8%27%27m.pt&t=a%2Fb&e=12%3A00",
        "/%7Ea%2e.pt?sig=a%2bb+c%2f==&empty=&bare",
        "/a//b;v=1.pt?arn=aws:iam::1:role/x&list=[1]",
    ],
)
def test_a_signed_url_is_sent_as_given(web, cdn, target, redirected):
    cdn.put(unquote(target.partition("?")[0])[1:], DATA)
    web.meddle = redirect(cdn.address + target)
    assert_same(tk.load(web.url("a.pt") if redirected else cdn.address + target), STATE)
    assert {request.target for request in cdn.requests} == {target}


def test_what_cannot_be_sent_is_still_escaped(web):
    web.put("é 100%.pt", DATA)
    assert_same(tk.load(f"{web.address}/é 100%.pt#part"), STATE)
    assert web.requests[0].target == "/%C3%A9%20100%25.pt"


def test_a_url_that_s3_signed(s3):
    key = "a b+c=é.pt"
    s3.put(key, DATA)
    where = {"Bucket": s3.bucket, "Key": s3.prefix + key, "ResponseContentType": "a/b; c=d"}
    assert_same(tk.load(s3.client.generate_presigned_url("get_object", where)), STATE)


def test_a_redirect_is_followed_once_and_again_when_it_expires(web, cdn):
    valid = "sig=1"
    web.meddle = lambda request: Reply(302, {"Location": f"{cdn.url('a.pt')}?{valid}"})
    cdn.meddle = lambda request: None if request.target.endswith(valid) else Reply(403, {})
    assert_same(tk.load(web.url("a.pt")), STATE)
    assert len(web.requests) == 1 < len(cdn.requests)
    web.requests.clear()
    with tk.open(web.url("a.pt")) as checkpoint:
        valid = "sig=2"
        assert_same(checkpoint.tensors["w"].torch(), STATE["w"])
    assert len(web.requests) == 2


def test_an_expired_redirect_that_leads_to_another_file_is_noticed(web, cdn):
    web.meddle = redirect(cdn.url("a.pt"))
    with tk.open(web.url("a.pt")) as checkpoint:
        cdn.delete("a.pt")
        web.meddle = redirect(cdn.put("b.pt", tk.dumps({"w": -STATE["w"]})))
        with pytest.raises(tk.CorruptError, match="replaced"):
            checkpoint.tensors["w"][100_000:100_010].numpy()


@pytest.mark.parametrize("way", ["login", "headers", "session"])
def test_credentials_follow_a_redirect_only_within_their_server(web, cdn, way):
    headers = {"headers": {"authorization": "Bearer x"}}
    options = {"login": {}, "headers": headers, "session": {"client_kwargs": headers}}[way]
    url = web.url("a.pt").replace("://", "://me:word@" if way == "login" else "://")
    hops = {"/a.pt": "b.pt", "/b.pt": web.url("c.pt"), "/c.pt": cdn.url("a.pt")}
    web.meddle = lambda request: Reply(307, {"Location": hops[request.target]})
    assert_same(tk.load(url, storage_options=options), STATE)
    assert [bool(request.headers["Authorization"]) for request in web.requests] == [True] * 3
    assert not any(request.headers["Authorization"] for request in cdn.requests)


async def add_token(request, send):
    request.headers["X-Added"] = "hush"
    return await send(request)


@pytest.mark.parametrize("chain", ["", "simplecache::", "zip://a.pt::"])
@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"PRIVATE-TOKEN": "hush", "Referer": "hush"}},
        {"cookies": {"id": "hush"}},
        {"middlewares": [add_token]},
        {"client_kwargs": {"headers": {"X-Api-Key": "hush"}}},
        {"client_kwargs": {"cookies": {"id": "hush"}}},
        {"client_kwargs": {"middlewares": [add_token]}},
    ],
)
def test_another_origin_gets_only_harmless_headers(web, cdn, chain, options):
    if chain.startswith("zip"):
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr("a.pt", DATA)
        cdn.put("a.pt", packed.getvalue())
    web.meddle = redirect(cdn.url("a.pt"))
    options = {"http": options} if chain else options
    assert_same(tk.load(chain + web.url("a.pt"), storage_options=options), STATE)
    assert all("hush" in str(request.headers) for request in web.requests)
    sent = {name for request in cdn.requests for name in request.headers}
    assert sent == {"Host", "Accept", "Accept-Encoding", "Range", "User-Agent"}


def test_a_token_that_the_server_quotes_is_not_shown(web):
    token = uuid.uuid4().hex
    web.meddle = lambda request: Reply(401, {"X-Error-Message": f"{token} has expired"})
    with pytest.raises(PermissionError, match="has expired") as caught:
        tk.load(web.url("a.pt"), storage_options={"headers": {"X-Key": f"Bearer {token}"}})
    assert token not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("mark", "/?#@")
def test_a_password_that_nobody_escaped_is_not_shown(mark):
    assert places.name_of(f"sftp://me:se{mark}cret@host/a.pt") == "sftp://host/a.pt"


def test_an_error_after_a_redirect_does_not_show_its_signature(web, cdn, pauses):
    signature = uuid.uuid4().hex
    web.meddle = redirect(f"{cdn.url('a.pt')}?sig={signature}")
    cdn.meddle = lambda request: Reply(200, {"Content-Length": "not a number"})
    with pytest.raises(OSError, match=r"a\.pt") as caught:
        tk.load(web.url("a.pt"))
    assert signature not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "40"},
        {"Retry-After": "Mon, 01 Jan 2024 00:00:40 GMT", "Date": "Mon, 01 Jan 2024 00:00:00 GMT"},
        {"Retry-After": "Sun, 09 Sep 2001 01:47:20 GMT"},
        {"RateLimit": '"resolvers";r=0;t=40'},
    ],
)
def test_the_servers_pause_is_kept_with_jitter(cdn, pauses, headers):
    cdn.meddle = lambda request: Reply(429, headers) if len(cdn.requests) <= 6 else None
    before = random.getstate()
    assert_same(tk.load(cdn.url("a.pt")), STATE)
    assert len(set(pauses)) == 6
    assert all(40 <= pause <= 50 for pause in pauses)
    assert random.getstate() == before


@pytest.mark.parametrize(("value", "waits"), [("3600", 0), ("250", 2), ("0", 10), ("soon", 4)])
def test_waiting_has_an_end(cdn, pauses, value, waits):
    cdn.meddle = lambda request: Reply(503, {"Retry-After": value})
    with pytest.raises(OSError, match=r"answered 503.*a\.pt"):
        tk.load(cdn.url("a.pt"))
    assert len(pauses) == waits


@pytest.mark.parametrize("method", ["HEAD", "GET", "PUT"])
def test_s3s_pause_is_kept_too(s3, pauses, method):
    busy = Reply(429, {"Retry-After": "40"})
    s3.meddle = lambda request: busy if request.method == method and not pauses else None
    options = {**s3.options, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
    s3.put("a.pt", b"old")
    tk.save(STATE, s3.url("a.pt"), storage_options=options)
    assert_same(tk.load(s3.url("a.pt"), storage_options=options), STATE)
    assert len(pauses) == 1
    assert pauses[0] >= 40


def test_an_index_page_gives_only_what_is_in_its_folder(web):
    links = [
        "a%20b.pt",
        "./c.pt?x=1",
        "/run/d/",
        web.url("run/e.pt"),
        "../f.pt",
        "?sort=size",
        "d/g",
    ]
    page = "".join(f'<a href="{link}">x</a>' for link in links).encode()
    web.meddle = lambda request: Reply(200, {}, page)
    assert places.open_folder(places.resolve(web.url("run/") + "?t=%2F", None)).names() == [
        "a b.pt",
        "c.pt",
        "d",
        "e.pt",
    ]
    assert web.requests[0].target == "/run/?t=%2F"
