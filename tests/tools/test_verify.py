import gzip
import io
import json
import math
import random
import zipfile

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.cli.main import main
from tensorkeep.values import sparse
from tests.formats.fixtures import CHECKSUMMED, FIXTURES, without_checksums
from tests.support import run_python, stock_dumps

STATE = {name: torch.full((4000,), ord(name), dtype=torch.uint8) for name in "abcd"}


def verify(data, **options):
    return tk.verify(io.BytesIO(data), **options)


def problems(data, **options):
    return [(problem.kind, problem.path) for problem in verify(data, **options).problems]


def flipped(data, *runs):
    for run in runs:
        data = data.replace(run * 100, run * 99 + b"\0", 1)
    return data


def test_a_sound_zip_is_verified():
    steps = []
    report = verify(tk.dumps(STATE), progress=lambda *step: steps.append(step))
    assert (report.status, report.ok, report.tensors) == ("verified", True, 4)
    assert steps[-1][0] == steps[-1][1] >= 16_000


@pytest.mark.parametrize("name", FIXTURES)
def test_only_checksums_make_a_file_verified(name, tmp_path):
    path = FIXTURES[name](tmp_path)
    report = tk.verify(path, finite=True)
    assert report.ok
    assert ("verified" in f"{report} {report.to_dict()}".replace(str(tmp_path), "")) == (
        name in CHECKSUMMED
    )
    files = [file for file in tmp_path.rglob("*") if file.is_file() and file.name[0] != "."]
    victim = max(files, key=lambda file: (file.suffix != ".json", file.stat().st_size))
    victim.write_bytes(victim.read_bytes()[: victim.stat().st_size * 3 // 5])
    assert tk.verify(path).status == "damaged"


def test_a_zip_with_neither_tensors_nor_checksums_is_only_readable():
    assert verify(without_checksums({"epoch": 3})).status == "readable"
    assert verify(stock_dumps({"epoch": 3})).status == "verified"


def test_every_damaged_tensor_is_named():
    data = flipped(stock_dumps({**STATE, "view": STATE["b"][:2]}), b"b", b"d")
    assert problems(data) == [("tensor", "b"), ("tensor", "d"), ("tensor", "view")]


def test_truncation_names_what_is_lost():
    data = stock_dumps(STATE)
    cut = data[: data.index(b"c" * 100) + 5]
    assert problems(cut) == [("structure", ""), ("tensor", "c"), ("tensor", "d")]
    assert problems(data[:-10]) == [("structure", "")]
    assert verify(data[:100]).format is None


def test_records_beside_the_tensors_are_checked():
    buffer = io.BytesIO(stock_dumps(STATE))
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr("archive/notes.txt", "n" * 200)
    assert verify(buffer.getvalue()).ok
    assert problems(flipped(buffer.getvalue(), b"n")) == [("record", "notes.txt")]
    assert not verify(tk.dumps(STATE).replace(b"Z3\n", b"Z4\n")).ok


def test_each_checkpoint_of_a_stream_is_checked():
    legacy = stock_dumps(STATE, _use_new_zipfile_serialization=False)
    assert verify(legacy * 3).tensors == verify(gzip.compress(legacy * 3)).tensors == 12
    two = stock_dumps(STATE) + flipped(stock_dumps(STATE), b"a")
    assert problems(two) == [("tensor", "<checkpoint 2>.a")]
    assert problems((legacy * 2)[:-5])[-1][1].startswith("<checkpoint 2>.")
    assert "not a checkpoint" in verify(legacy + b"\xff" * 9).notes[0]


def test_a_view_out_of_bounds_is_named():
    class Beyond:
        def __reduce__(self):
            storage = torch.zeros(4)._typed_storage()
            return torch._utils._rebuild_tensor_v2, (storage, 2, (4,), (1,), False, {})

    data = stock_dumps({"one": Beyond(), "fine": torch.ones(1), "two": Beyond()})
    assert problems(data) == [("tensor", "one"), ("tensor", "two")]


@pytest.mark.parametrize("piece", [2, 1000])
@pytest.mark.parametrize("index", [-1, 2, 3])
def test_sparse_indices_are_checked(index, piece, monkeypatch):
    monkeypatch.setattr(sparse, "PIECE", piece)
    monkeypatch.setattr("tensorkeep.core.tensors.sparse.PIECE", piece)
    columns, ones = [0, 1, index], torch.ones(3)
    state = {
        "coo": torch.sparse_coo_tensor([[8, 8, 8], columns], ones, (9, 3), check_invariants=False),
        "csr": torch.sparse_csr_tensor([0, 3], columns, ones, (1, 3), check_invariants=False),
    }
    expected = [] if index == 2 else [("tensor", "coo"), ("tensor", "csr")]
    assert problems(stock_dumps(state)) == expected


@pytest.mark.parametrize("piece", [2, 1000])
@pytest.mark.parametrize(
    "starts", [[0, 1, 1, 2], [1, 1, 1, 2], [0, 2, 1, 2], [0, 1, 1, 1], [0, 1, 2]]
)
def test_compressed_indices_are_checked(starts, piece, monkeypatch):
    monkeypatch.setattr(sparse, "PIECE", piece)
    monkeypatch.setattr("tensorkeep.core.tensors.sparse.PIECE", piece)
    tensor = torch.sparse_csc_tensor(starts, [0, 1], [1.0, 2.0], (2, 3), check_invariants=False)
    assert verify(stock_dumps(tensor)).ok == (starts == [0, 1, 1, 2])


def test_finite_looks_at_the_values_that_tensors_reach():
    bad = torch.tensor([math.nan, math.inf, -math.inf, 1])
    state = {
        "bad": bad,
        "rest": bad[3:],
        "fp8": bad[:1].to(torch.float8_e4m3fn),
        "sparse": bad[1:].to_sparse(),
        "array": np.array([np.nan]),
        "vast": bad[:1].expand(10**15),
        "meta": bad.to("meta"),
        "best": math.inf,
    }
    assert verify(stock_dumps(state)).ok
    report = verify(stock_dumps(state), finite=True)
    assert report.status == "non-finite"
    assert {problem.path: problem.cause for problem in report.problems} == {
        "bad": "1 NaN and 2 infinite",
        "fp8": "1 NaN",
        "sparse": "2 infinite",
        "array": "1 NaN",
        "vast": "1,000,000,000,000,000 NaN",
    }


def test_a_flipped_bit_passes_only_if_nothing_changed():
    state = {"w": torch.arange(40.0), "s": torch.eye(3).to_sparse(), "epoch": 3}
    data, chance, caught = tk.dumps(state), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        try:
            ok = verify(damaged, finite=True).ok
        except tk.TensorkeepError:
            ok = False
        caught += not ok
        assert not ok or tk.diff(io.BytesIO(damaged), io.BytesIO(data)).same
    assert caught > 100


def test_the_command_goes_on_and_exits_with_the_worst(tmp_path, capsys):
    good, bad = tmp_path / "good.pt", tmp_path / "bad.pt"
    good.write_bytes(stock_dumps(STATE))
    bad.write_bytes(flipped(stock_dumps(STATE), b"c"))
    assert main(["verify", str(bad), str(good)]) == 1
    assert "bad.pt: damaged (1 of 4 tensors)\n  c  its bytes" in capsys.readouterr().out
    assert main(["verify", __file__, str(good), "--json"]) == 2
    first, second = json.loads(capsys.readouterr().out)["files"]
    assert (first["error"]["type"], second["status"]) == ("FormatError", "verified")
    code = """
        import sys, tensorkeep as tk
        print(tk.verify(sys.argv[1]).ok, tk.diff(*sys.argv[1:] * 2).same, "torch" in sys.modules)
    """
    assert run_python(code, good) == "True True False\n"


def test_padding_after_a_zip_is_no_damage():
    assert verify(stock_dumps(STATE) + bytes(4096)).ok


def test_bytes_that_nothing_vouches_for_are_not_verified():
    data = stock_dumps(torch.ones(2000))
    assert tk.verify(io.BytesIO(data + bytes(500))).status == "verified"
    for rest in (b"some notes", bytes(4096) + b"a torn second save"):
        assert tk.verify(io.BytesIO(data + rest)).status != "verified"
