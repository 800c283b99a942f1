"""What an archive finds in files, shown by what it saves."""

import gzip
import warnings

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorkeep as tk
from tests.formats.tka.decoder import Decoder
from tests.formats.tka.handmade import without_parity
from tests.formats.tka.runs import contents, drifting, outer_product


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def archived_size(run):
    """Without parity. It is of use only if all comes back."""
    tk.archive(run, run.with_suffix(".tka"), force=True)
    tk.extract(run.with_suffix(".tka"), run.with_name("out"), force=True)
    assert contents(run.with_name("out")).items() >= contents(run).items()
    return len(without_parity(run.with_suffix(".tka").read_bytes()))


def save_distributed(state, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=path)


SAVERS = {
    "zip": torch.save,
    "ours": tk.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
    "dcp": save_distributed,
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_each_format_is_coded_against_its_neighbour(save, run):
    for step, weight in enumerate(drifting(4, (300, 1000), torch.bfloat16, 1e-6)):
        save({"w": weight, "b": weight[0, :100].clone()}, run / f"step-{step}")
    assert archived_size(run) < 0.8 * weight.nbytes


@pytest.mark.parametrize(
    ("dtype", "pace", "most"),
    [
        (torch.float64, 1e-12, 0.45),
        (torch.float32, 1e-6, 0.45),
        (torch.float16, 1e-6, 0.1),
        (torch.float8_e4m3fn, 1e-5, 0.1),
        (torch.complex64, 1e-6, 0.45),
    ],
    ids=str,
)
def test_every_width_of_float(dtype, pace, most, run):
    first, second = drifting(2, (256, 256), dtype, pace)
    torch.save(first, run / "1.pt")
    alone = archived_size(run)
    torch.save(second, run / "2.pt")
    assert archived_size(run) - alone < most * second.nbytes


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("apart", [False, True], ids=["in one file", "in two"])
def test_a_cast_of_a_master_is_nearly_free_whatever_its_name(narrow, apart, run):
    (master,) = drifting(1, (300, 1000))
    torch.save({"z": master}, run / "z.pt")
    alone = archived_size(run)
    if apart:
        torch.save({"a": master.to(narrow)}, run / "a.pt")
    else:
        torch.save({"a": master.to(narrow), "z": master}, run / "z.pt")
    assert archived_size(run) - alone < 0.01 * master.nbytes


def test_equal_tensors_are_stored_once_whatever_their_names_and_formats(run):
    (weight,) = drifting(1, (300, 1000))
    torch.save({"a": weight, "b": weight.clone()}, run / "one.pt")
    safetensors.torch.save_file({"c": weight.reshape(-1)}, run / "other")
    assert archived_size(run) < 0.86 * weight.nbytes


def test_a_second_moment_is_found_by_its_values(run):
    torch.save({"anything": outer_product((700, 500), 0)}, run / "a.pt")
    assert archived_size(run) < 0.7 * 700 * 500 * 4


def test_unrelated_tensors_of_one_name_get_no_base(run):
    for seed in range(3):
        torch.save({"w": next(drifting(1, seed=seed))}, run / f"{seed}.pt")
    archived_size(run)
    (decoder := Decoder(run.with_suffix(".tka").read_bytes())).items()
    assert decoder.longest_chain == 1


@pytest.mark.parametrize(
    "name",
    [
        "step-{step}/rank-{rank}.pt",
        "rank{rank}/{step}.pt",
        "loss={loss:.2f}-rank={rank}-step={step}/state.ckpt",
    ],
)
def test_neighbours_are_by_step_and_not_by_rank_or_alphabet(name, run):
    def size_with(pattern):
        for path in list(run.rglob("*.*pt")):
            path.unlink()
        for rank in range(2):
            weights = drifting(6, dtype=torch.bfloat16, pace=3e-5, seed=rank)
            for step, weight in zip((5, 10, 20, 90, 100, 1000), weights, strict=True):
                path = run / pattern.format(step=step, rank=rank, loss=step * 7 % 11 / 3)
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.save({"w": weight}, path)
        return archived_size(run)

    assert size_with(name) < 1.06 * size_with("{rank}/{step:04}.pt") < 0.25 * 12 * 128 * 128 * 2


@pytest.mark.parametrize("add", [False, True], ids=["at once", "one by one"])
def test_a_long_run_has_short_chains_and_is_seldom_begun_afresh(add, run):
    for step, weight in enumerate(drifting(15, (64, 128), pace=1e-7)):
        torch.save({"master": weight, "copy": weight.bfloat16()}, run / f"step-{step}.pt")
        if add or step == 14:
            tk.archive(run, run.with_suffix(".tka"), add=True)
    decoder = Decoder(data := run.with_suffix(".tka").read_bytes())
    assert {name: item.content for name, item in decoder.items().items()} == contents(run)
    assert decoder.longest_chain == 8
    chunks = [data[offset + 17 :][:2] for kind, offset, _ in decoder.frames() if kind == "C"]
    assert chunks.count(bytes([1, 4])) == 1  # of four-byte values that have no base


def test_many_small_tensors_are_coded_against_their_neighbours(run):
    for step, weight in enumerate(drifting(3, (400, 500), torch.bfloat16, 1e-6)):
        torch.save({f"{n}.weight": row.clone() for n, row in enumerate(weight)}, run / f"{step}.pt")
    assert archived_size(run) < 0.95 * weight.nbytes


def test_other_and_damaged_files_are_compressed_bytes(run):
    torch.save({"w": torch.arange(50_000) % 100}, run / "whole.pt")
    data = (run / "whole.pt").read_bytes()
    (run / "cut.pt").write_bytes(data[:-999])
    (run / "bad pickle.pt").write_bytes(data[:80] + b"\xff" * 20 + data[100:])
    (run / "packed.pt.gz").write_bytes(gzip.compress(data, 0))
    (run / "lonely.distcp").write_bytes(data + data)
    (run / "log.txt").write_text("a line of the log\n" * 100_000)
    assert archived_size(run) < 20_000


def test_repeats_within_a_float_tensor_are_found(run):
    torch.save(torch.randn(300).repeat(500), run / "tiled.pt")
    assert archived_size(run) < 5000


def test_the_same_folder_gives_the_same_archive_on_any_number_of_cores(run, monkeypatch):
    for step, weight in enumerate(drifting(3, (300, 1000))):
        torch.save({"w": weight, "same": weight.clone(), "w2": weight.half()}, run / f"{step}.pt")
    results = set()
    for cores in (1, 7):
        monkeypatch.setattr("tensorkeep.files.threads.cores", lambda cores=cores: cores)
        archived_size(run)
        results.add(run.with_suffix(".tka").read_bytes())
    assert len(results) == 1
