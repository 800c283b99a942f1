"""Uploads to S3: in parts, in bounded memory, and whole or not at all."""

import json
import re
import threading
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.files import places
from tensorkeep.remote.s3 import MultipartUpload, part_size, parts_in_flight
from tests.servers import Reply
from tests.support import assert_same, needs_linux, run_python, stock_loads

MIB, GIB, TIB = 1 << 20, 1 << 30, 1 << 40


def refusal(status, code):
    return Reply(status, {}, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode())


@pytest.fixture(scope="module")
def state():
    return {"w": torch.rand(17 * MIB // 4), "step": 7}


def changes(s3):
    return [request for request in s3.requests if request.method not in ("HEAD", "GET")]


def save(obj, s3, **options):
    tk.save(obj, s3.url("a.pt"), storage_options=s3.options, **options)


def test_a_small_file_takes_one_put_and_no_permission_to_read(s3):
    s3.meddle = lambda request: Reply(403, {}) if request.method != "PUT" else None
    save([1], s3)
    assert [request.method for request in changes(s3)] == ["PUT"]
    assert s3.get("a.pt") == tk.dumps([1])


def test_a_large_file_goes_in_parts_that_s3_accepts(s3, state):
    save(state, s3)
    sizes = {re.search(r"partNumber=(\d+)", r.target)[1]: r.size for r in s3.sent("PUT")}
    assert (sizes["1"], sizes["2"], len(sizes)) == (8 * MIB, 8 * MIB, 3)
    assert s3.get("a.pt") == tk.dumps(state)
    assert not s3.unfinished_uploads()


def test_a_stream_of_unknown_size(s3, state):
    save(state, s3, _use_new_zipfile_serialization=False)
    assert_same(stock_loads(s3.get("a.pt")), state)


def test_a_file_of_whole_parts_has_no_empty_one(s3):
    options = {**s3.options, "default_block_size": 8 * MIB}
    with places.open_sink(places.resolve(s3.url("a"), options)) as sink:
        sink.skip(16 * MIB)
    assert [request.size for request in s3.sent("PUT")] == [8 * MIB] * 2


def test_the_callers_settings_are_sent(s3, state):
    extra = {"Metadata": {"run": "7"}, "ChecksumAlgorithm": "CRC32"}
    options = {**s3.options, "s3_additional_kwargs": extra, "requester_pays": True}
    tk.save(state, s3.url("a.pt"), storage_options=options)
    assert all(request.headers["x-amz-request-payer"] for request in changes(s3))
    stored = s3.client.head_object(Bucket=s3.bucket, Key=f"{s3.prefix}a.pt")["Metadata"]
    assert {key.lower(): value for key, value in stored.items()} == {"run": "7"}


@given(st.integers(0, 40 * TIB))
@example(80_000 * MIB + 1)
@example(5 * TIB)
def test_part_sizes_are_within_s3s_limits(total):
    size = part_size(total)
    assert 5 * MIB <= size <= 5 * GIB
    assert size * 10_000 >= total
    assert parts_in_flight(size) >= 2


def test_parts_of_an_unknown_total_are_equal_up_to_the_last_that_s3_takes(monkeypatch):
    def request(method, Body=b"", **arguments):  # noqa: N803
        sizes.append(len(Body))
        return {"UploadId": "id", "ETag": "tag"}

    monkeypatch.setattr("tensorkeep.remote.s3._PART", 1)
    monkeypatch.setattr("_thread.start_new_thread", Mock(side_effect=RuntimeError))  # as at exit
    sizes, sink = [], MultipartUpload("a.pt", request, nullcontext, 3)
    sink.write(memoryview(bytes(29_999)))
    sink.send_parts()
    sink.commit({})
    assert sizes == [0, *[3] * 9_999, 2, 0]
    with pytest.raises(OSError, match="Raise default_block_size"):
        MultipartUpload("a.pt", request, nullcontext, 3).write(memoryview(bytes(30_001)))


def test_four_parts_of_200_gib_are_in_flight_at_once():
    def request(method, **arguments):
        if method == "upload_part":
            meeting.wait()
        return {"UploadId": "id", "ETag": "tag"}

    meeting, sink = (
        threading.Barrier(4, timeout=60),
        MultipartUpload("a.pt", request, nullcontext, 0),
    )
    sink.expect(200 * GIB)
    sink.skip(4 * part_size(200 * GIB))
    sink.send_parts()
    assert sink.commit({}) == "tag"


@pytest.mark.parametrize("step", range(5))  # begin, three parts, complete
def test_a_refused_request_leaves_the_old_object_and_no_parts(s3, state, step):
    s3.put("a.pt", b"old")
    s3.meddle = lambda r: refusal(403, "AccessDenied") if r in changes(s3)[step:][:1] else None
    with pytest.raises(PermissionError, match=r"a\.pt"):
        save(state, s3)
    assert (s3.get("a.pt"), s3.names(), s3.unfinished_uploads()) == (b"old", ["a.pt"], [])


def test_ctrl_c_leaves_the_old_object_and_no_parts(s3, state):
    def interrupt(done, total):
        if done == total:
            assert s3.unfinished_uploads()
            raise KeyboardInterrupt

    s3.put("a.pt", b"old")
    with pytest.raises(KeyboardInterrupt):
        save(state, s3, progress=interrupt)
    assert (s3.get("a.pt"), s3.unfinished_uploads()) == (b"old", [])
    assert [each.method for each in changes(s3) if each.method != "PUT"] == ["POST", "DELETE"]


@pytest.mark.parametrize("old", [None, b"old"])
def test_a_command_does_not_replace_what_arrives_during_its_last_request(s3, old, tmp_path):
    def overtake(request):
        if request.method == "PUT":
            s3.put("a.pt", b"newer")

    if old:
        s3.put("a.pt", old)
    tk.save({"w": torch.ones(3)}, tmp_path / "a.pt")
    s3.meddle = overtake
    with pytest.raises(tk.UsageError, match="another process"):
        tk.convert(tmp_path / "a.pt", s3.url("a.pt"), force=True, storage_options=s3.options)
    assert s3.get("a.pt") == b"newer"


def test_parts_that_cannot_be_removed_are_reported(s3, state):
    s3.meddle = lambda request: refusal(403, "AccessDenied") if request.method != "POST" else None
    with (
        pytest.warns(tk.TensorkeepWarning, match="could not be removed") as caught,
        pytest.raises(PermissionError),
    ):
        save(state, s3)
    assert s3.unfinished_uploads()[0]["UploadId"] in str(caught[0].message)


@pytest.mark.parametrize("attempts", [1, 2], ids=["by s3fs", "by botocore"])
def test_a_throttled_part_is_sent_again_whole(s3, state, attempts):
    def throttle(request):
        return refusal(503, "SlowDown") if request in s3.sent("PUT", "partNumber=2")[:1] else None

    s3.meddle = throttle
    options = {**s3.options, "config_kwargs": {"retries": {"total_max_attempts": attempts}}}
    tk.save(state, s3.url("a.pt"), storage_options=options)
    assert len(s3.sent("PUT")) == 4
    assert s3.get("a.pt") == tk.dumps(state)


@pytest.mark.slow
@needs_linux
def test_a_gigabyte_goes_up_and_streams_back_in_bounded_memory(s3, tmp_path):
    code = """
        import json, sys, numpy as np, tensorkeep as tk
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        local, url, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
        tk.save(0, url + '.warm-up', storage_options=options)
        before = peak()
        tk.convert(local, url, storage_options=options)
        saving = peak() - before
        tk.convert(url, local + ".safetensors", storage_options=options)
        print(saving, peak() - before)
    """
    tk.save({f"w{i}": torch.ones(64 * MIB) for i in range(4)}, tmp_path / "a.pt")
    report = run_python(code, tmp_path / "a.pt", s3.url("a.pt"), json.dumps(s3.options))
    print(f"MiB of growth, uploading and then streaming back: {report}")
    assert max(map(int, report.split())) < 160
    assert tk.diff(tmp_path / "a.pt", tmp_path / "a.pt.safetensors").same
