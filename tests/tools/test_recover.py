import random

import pytest
import safetensors.torch
import torch

import tensorkeep as tk
from tests.classes import Net
from tests.formats.fixtures import legacy, records_of, zipped
from tests.support import assert_same, bits, stock_dumps, storage_id

STATE = {f"w{n:02}": torch.arange(2000.0) + n / 32 for n in range(16)}
WRITERS = {
    "stock": stock_dumps,
    "ours": tk.dumps,
    "legacy": legacy,
    "safetensors": safetensors.torch.save,
}


@pytest.fixture
def recover(tmp_path):
    def run(data, **options):
        (tmp_path / "in").write_bytes(data)
        report = tk.recover(tmp_path / "in", tmp_path / "out.pt", force=True)
        return torch.load(tmp_path / "out.pt", **options), report

    return run


def assert_right_or_listed(got, report):
    assert list(got) == list(STATE)
    assert [key for key in got if got[key].is_meta] == [each.path for each in report.lost]
    for key, tensor in got.items():
        assert (tensor.dtype, tensor.shape) == (STATE[key].dtype, STATE[key].shape)
        assert tensor.is_meta or (bits(tensor) == bits(STATE[key]) and key in report.recovered)


def spoiled(data, tensor):
    return data.replace(bits(tensor), bytes(tensor.nbytes), 1)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_cut_to_nine_tenths_gives_back_fourteen_of_sixteen(recover, writer):
    data = WRITERS[writer](STATE)
    got, report = recover(data[: len(data) * 9 // 10])
    assert_right_or_listed(got, report)
    assert (len(report.recovered), report.complete) == (14, False)
    assert any("checksums" in note for note in report.notes) == (
        writer in ("legacy", "safetensors")
    )


@pytest.mark.parametrize("writer", ["stock", "ours"])
def test_a_zip_that_lost_only_its_directory_is_whole(recover, writer):
    got, report = recover(WRITERS[writer](STATE)[:-300])
    assert_same(got, STATE)
    assert report.complete


@pytest.mark.parametrize("writer", ["stock", "ours"])
def test_holes_and_cuts_never_give_a_wrong_tensor(recover, writer):
    rng, whole = random.Random(0), WRITERS[writer](STATE)
    marks = [at for at in range(3000, len(whole)) if whole.startswith(b"PK", at)]
    for _ in range(40):
        data = bytearray(whole)
        at, size = rng.choice(marks) + rng.randrange(-20, 20), rng.choice([4, 8, 30, 4096])
        data[at : at + size] = bytes(size)
        got, report = recover(data[: rng.choice([len(whole), len(whole) - 50])])
        assert_right_or_listed(got, report)
        assert len(report.lost) <= 2


def test_the_tree_and_its_ties_survive(recover):
    net = Net()
    data = spoiled(
        stock_dumps({"net": net, "row": net.embed.weight.data[2], "epoch": 7}), net.embed.weight
    )
    got, report = recover(data, weights_only=False)
    assert [each.path for each in report.lost] == ["net.embed.weight", "net.head.weight", "row"]
    assert got["net"].head.weight is got["net"].embed.weight
    assert type(got["net"].head.weight) is torch.nn.Parameter
    assert storage_id(got["row"]) == storage_id(got["net"].head.weight)
    assert_same((got["net"].body, got["epoch"]), (net.body, 7))


def test_lost_tensors_of_other_kinds_become_meta_tensors(recover):
    values = torch.arange(1.0, 13.0)
    sparse, raw = values.view(3, 4).to_sparse(), values + 50
    quantized = torch.quantize_per_tensor(values, 1.0, 0, torch.qint8)
    data = stock_dumps({"s": sparse, "q": quantized, "raw": raw.storage(), "ok": torch.ones(2)})
    for tensor in (values, quantized.int_repr(), raw):
        data = spoiled(data, tensor)
    got, report = recover(data)
    assert {key: tuple(t.shape) for key, t in got.items() if t.is_meta} == {
        "s": (3, 4), "q": (12,), "raw": (12,)
    }  # fmt: skip
    assert report.recovered == ["ok"]


def test_extra_records_are_kept_or_listed(recover, tmp_path):
    data = zipped(records_of(stock_dumps(STATE)) | {"good": b"kept", "bad": b"spoiled"})
    _, report = recover(data.replace(b"spoiled", b"Spoiled"))
    assert (report.lost_records, report.complete) == (["bad"], False)
    assert records_of((tmp_path / "out.pt").read_bytes())["good"] == b"kept"


def test_safetensors_can_stay_safetensors(tmp_path):
    (tmp_path / "in").write_bytes(safetensors.torch.save(STATE)[:-1])
    report = tk.recover(tmp_path / "in", tmp_path / "out.safetensors")
    assert sorted(safetensors.torch.load_file(tmp_path / "out.safetensors")) == report.recovered
    assert [each.path for each in report.lost] == ["w15"]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_without_its_structure_is_damaged_beyond_help(recover, tmp_path, writer):
    with pytest.raises(tk.CorruptError):
        recover(WRITERS[writer](STATE)[:300])
    assert not (tmp_path / "out.pt").exists()


def test_it_never_replaces_its_source(tmp_path):
    (tmp_path / "in").write_bytes(data := stock_dumps(STATE)[:-9000])
    (tmp_path / "link").hardlink_to(tmp_path / "in")
    for name in ("in", "link"):
        with pytest.raises(tk.UsageError, match="never replaces"):
            tk.recover(tmp_path / "in", tmp_path / name, force=True)
    assert (tmp_path / "in").read_bytes() == data


def test_an_existing_destination_needs_force(tmp_path):
    (tmp_path / "out").write_bytes(b"precious")
    torch.save(STATE, tmp_path / "in")
    with pytest.raises(tk.UsageError, match="--force"):
        tk.recover(tmp_path / "in", tmp_path / "out")


def test_a_second_checkpoint_that_is_left_behind_makes_it_incomplete(tmp_path):
    (tmp_path / "a.pt").write_bytes(
        stock_dumps(torch.ones(2), _use_new_zipfile_serialization=False) * 2
    )
    report = tk.recover(tmp_path / "a.pt", tmp_path / "b.pt")
    assert not report.complete
    assert "keep the source" in str(report)
