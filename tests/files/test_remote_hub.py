"""`hf://` through huggingface_hub's own file system, against a Hub on loopback."""

import gc
import json

import pytest
import torch
from safetensors.torch import save

import tensorkeep as tk
from tests.mock_stores import hub  # noqa: F401
from tests.servers import Reply
from tests.support import assert_same

# ruff: noqa: F811
MODEL = "hf://owner/model"


def load(hub, url=MODEL):
    return tk.load(url, storage_options=hub.options)


def sharded(count, value=0.0):
    state = {f"w{i}": torch.full((4,), value + i) for i in range(count)}
    homes = {key: f"model-{i + 1:05}-of-{count:05}.safetensors" for i, key in enumerate(state)}
    files = {home: save({key: state[key]}) for key, home in homes.items()}
    return state, {
        **files,
        "model.safetensors.index.json": json.dumps({"weight_map": homes}).encode(),
    }


def test_a_large_file_asks_the_hub_no_more_than_a_small_one(hub):
    state = {"w": torch.ones(6 << 20)}
    hub.push({"small.pt": tk.dumps(1), "large.pt": tk.dumps(state)})
    assert load(hub, f"{MODEL}/small.pt") == 1
    hub.reset()
    assert_same(load(hub, f"{MODEL}/large.pt"), state)
    assert len(hub.sent("GET", "/api/")) <= 2
    assert len(hub.sent("GET", "/resolve/")) == 1
    assert len(hub.cdn.requests) > 4


@pytest.mark.parametrize(
    "url", [MODEL, f"{MODEL}/", f"{MODEL}@main", f"{MODEL}/model.safetensors.index.json"]
)
def test_a_repository_names_its_model_and_shards_cost_no_api_calls(hub, url):
    state, files = sharded(12)
    hub.push({**files, "config.json": b"{}", "onnx/model.onnx": b"other"})
    assert_same(dict(load(hub, url)), state)
    assert len(hub.sent("GET", "/api/")) <= 4
    assert len(hub.sent("GET", "/resolve/")) - len(hub.sent("GET", "config.json")) == len(files)


def test_shards_come_from_one_commit_and_the_next_load_from_the_newest(hub):
    (old, old_files), (new, new_files) = sharded(3), sharded(3, 10.0)
    hub.push(old_files)
    first = hub.head
    hub.meddle = lambda request: hub.push(new_files) if "00002-of" in request.target else None
    assert_same(dict(load(hub)), old)
    assert_same(dict(load(hub)), new)
    assert_same(dict(load(hub, f"{MODEL}@{first}")), old)


def test_the_token_goes_to_the_hub_alone(hub):
    hub.push({"deep/a b.pt": tk.dumps(torch.ones(1 << 18))})
    load(hub, f"{MODEL}/deep/a b.pt")
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer hf_dummy"}
    assert {request.headers["Authorization"] for request in hub.cdn.requests} == {None}
    assert {request.target.partition("?")[2] for request in hub.cdn.requests} == {
        "name=deep%2Fa%20b.pt"
    }


def test_errors_name_the_url(hub):
    hub.push({"a.pt": tk.dumps(1)})
    for url in (f"{MODEL}/b.pt", "hf://owner/other"):
        with pytest.raises(FileNotFoundError, match=url):
            load(hub, url)
    gated = Reply(403, {"X-Error-Message": "Access is restricted"})
    hub.meddle = lambda request: gated if "/resolve/" in request.target else None
    with pytest.raises(PermissionError, match=f"Access is restricted.*{MODEL}/a.pt"):
        load(hub, f"{MODEL}/a.pt")


def test_each_save_is_one_commit(hub):
    for number in range(2):
        tk.save(number, f"{MODEL}/a.pt", storage_options=hub.options)
        assert load(hub, f"{MODEL}/a.pt") == number
    assert len(hub.sent("POST", "/commit/")) == 2
    assert list(hub.commits["main"]) == ["a.pt"]


def test_a_save_that_fails_commits_nothing(hub):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    hub.push({"a.pt": tk.dumps(1)})
    state = [torch.ones(1 << 20) for _ in range(3)]
    with pytest.raises(KeyboardInterrupt):
        tk.save(state, f"{MODEL}/a.pt", storage_options=hub.options, progress=interrupt)
    gc.collect()  # which closes the library's file, and closing is what commits
    assert not hub.sent("POST", "/commit/")
    assert load(hub, f"{MODEL}/a.pt") == 1


def test_a_cached_model_is_downloaded_once(hub, tmp_path):
    state = {"w": torch.ones(1 << 19)}
    hub.push({"model.safetensors": save(state)})
    options = {"hf": hub.options, "filecache": {"cache_storage": str(tmp_path)}}
    for _ in range(2):
        hub.cdn.reset()
        assert_same(dict(tk.load(f"filecache::{MODEL}", storage_options=options)), state)
    assert hub.cdn.downloaded < 1 << 19
