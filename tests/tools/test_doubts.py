"""An unfinished download is pointed out, and a recovery does not launder it."""

import pytest
import safetensors.torch
import torch

import tensorkeep as tk
from tests.formats.fixtures import legacy, without_checksums
from tests.support import assert_same, stock_dumps

STATE = {f"w{n}": torch.arange(1.0, 10_001.0) + n / 7 for n in range(6)}


def half_downloaded(data):
    return data[: len(data) * 4 // 7].ljust(len(data), b"\0")


@pytest.fixture
def src(tmp_path):
    return tmp_path / "in"


@pytest.fixture
def dst(tmp_path):
    return tmp_path / "out.pt"


@pytest.mark.parametrize("writer", [safetensors.torch.save, legacy, without_checksums])
def test_no_tensor_of_an_unfinished_download_is_wrongly_called_recovered(src, dst, writer):
    src.write_bytes(half_downloaded(writer(STATE)))
    assert "unfinished download" in str(tk.verify(src))
    report, got = tk.recover(src, dst), torch.load(dst)
    assert "unfinished download" in str(report)
    assert (len(report.recovered), report.complete) == (3, False)
    assert all(torch.equal(got[name], STATE[name]) for name in report.recovered)
    assert len(report.doubtful) + len(report.lost) == 3
    assert not any(got[name].is_meta for name in report.doubtful)
    after = tk.verify(dst)
    assert (after.status, after.ok) == ("readable", True)
    assert repr([*report.doubtful, *(each.path for each in report.lost)][0]) in after.notes[0]


def test_the_unfinished_shard_is_named(src, tmp_path):
    torch.save(STATE, src)
    shard = tk.convert(src, f"{tmp_path}/model/", max_shard_size=130_000).files[0]
    with open(shard, "r+b") as file:
        data = half_downloaded(file.read())
        file.seek(0)
        file.write(data)
    (note,) = tk.verify(tmp_path / "model").notes
    assert "model-00001-of-00002" in note


@pytest.mark.parametrize(
    "data",
    [
        safetensors.torch.save({**STATE, "z.bias": torch.zeros(4096)}),
        safetensors.torch.save({"a": torch.zeros(50_000), **STATE}),
        safetensors.torch.save({"bias": torch.zeros(8)}),
        stock_dumps({"z": torch.zeros(50_000)}),
    ],
    ids=["a bias", "not at the end", "a tiny file", "checksummed"],
)
def test_ordinary_zeros_raise_no_doubt(src, data):
    src.write_bytes(data)
    assert tk.verify(src).notes == []


def test_a_file_that_checksums_showed_whole_is_verified_after_recovery(src, dst):
    src.write_bytes(stock_dumps(STATE)[:-300])
    tk.recover(src, dst)
    assert tk.verify(dst).status == "verified"
    assert_same(torch.load(dst), STATE)


def test_a_loss_is_remembered_through_shrink_and_another_recovery(src, dst, tmp_path):
    src.write_bytes(stock_dumps(STATE)[:-9000])
    tk.recover(src, dst)
    for rewrite in (tk.shrink, tk.recover):
        rewrite(dst, tmp_path / "again.pt", force=True)
        report = tk.verify(tmp_path / "again.pt")
        assert report.status == "readable"
        assert "it lost 'w5'" in report.notes[0]


def test_safetensors_carry_the_mark_in_their_metadata(src, tmp_path):
    src.write_bytes(safetensors.torch.save(STATE)[:-1])
    tk.recover(src, tmp_path / "out.safetensors")
    assert "it lost 'w5'" in tk.verify(tmp_path / "out.safetensors").notes[0]


def test_a_conversion_repeats_the_doubt(src, dst):
    src.write_bytes(half_downloaded(safetensors.torch.save(STATE)))
    assert "unfinished download" in str(tk.convert(src, dst))
