"""An archive reads like a folder, on a disk and on S3."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorkeep as tk
from tensorkeep.archiving.tka.chunks import ChunkReader
from tensorkeep.cli.main import main
from tests.formats.tka.runs import contents, drifting, write_run
from tests.support import assert_same


@pytest.fixture(params=["local", "s3"])
def archived(request, tmp_path):
    """Archives a folder, and gives the archive's path and the options that reach it."""
    place, options = str(tmp_path / "run.tka"), None
    if request.param == "s3":
        server = request.getfixturevalue("s3")
        place, options = server.url("run.tka"), server.options

    def archive(folder, **flags):
        tk.archive(folder, place, storage_options=options, **flags)
        return place, {"storage_options": options}

    return archive


def test_load_and_open(archived, run):
    (run / "latest").symlink_to("checkpoint-150")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"w": torch.rand(200, 200)}, checkpoint_id=run / "sharded")
    tka, options = archived(run)
    for name in ("checkpoint-100/optimizer.pt", "latest/model.safetensors", "sharded", "latest"):
        for extra in ({}, {"mmap": True}):
            assert_same(tk.load(f"{tka}/{name}", **extra, **options), tk.load(run / name))
    with tk.open(f"{tka}/checkpoint-150/optimizer.pt", **options) as checkpoint:
        want = torch.load(run / "checkpoint-150" / "optimizer.pt")["v"]
        assert torch.equal(checkpoint.tensors["v"][3:9, ::2].torch(), want[3:9, ::2])
    with pytest.raises(FileNotFoundError):
        tk.load(f"{tka}/checkpoint-7/optimizer.pt", **options)


def test_load_into_and_restore(archived, tmp_path):
    model, fresh = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)
    optimizer, states = torch.optim.AdamW(model.parameters()), {}
    with tk.Checkpointer(tmp_path / "run") as checkpointer:
        for step in (1, 2, 3):
            model(torch.rand(4, 128)).sum().backward()
            optimizer.step()
            checkpointer.save(step, model=model, optimizer=optimizer)
            states[step] = model.weight.detach().clone()
    tka, options = archived(tmp_path / "run", remove=True)
    tk.load_into(fresh, f"{tka}/step-00000002.pt", **options)
    assert torch.equal(fresh.weight, states[2])
    resumed = torch.optim.AdamW(fresh.parameters())
    assert tk.Checkpointer(tka, **options).restore(model=fresh, optimizer=resumed).step == 3
    assert torch.equal(fresh.weight, states[3])
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def test_every_command(archived, run, tmp_path):
    tka, options = archived(run)
    flags = [f"--storage-option={k}={v}" for k, v in (options["storage_options"] or {}).items()]
    name = "checkpoint-100/optimizer.pt"
    member, original = f"{tka}/{name}", str(run / name)
    for words in (
        *([command, member] for command in ("inspect", "explain", "verify")),
        *([command, tka] for command in ("explain", "verify")),
        *([c, member, str(tmp_path / f"{c}.pt")] for c in ("shrink", "convert", "recover")),
        *(["diff", member, str(tmp_path / f"{c}.pt")] for c in ("shrink", "convert", "recover")),
        ["diff", member, original],
        ["edit", member, str(tmp_path / "edited.pt"), "--drop", "step"],
        ["average", member, original, "--output", str(tmp_path / "mean.pt")],
        ["archive", f"{tka}/checkpoint-100", str(tmp_path / "part.tka")],
        ["diff", str(tmp_path / "part.tka" / "optimizer.pt"), original],
        ["extract", tka, str(tmp_path / "out")],
    ):
        assert main([*words, *flags]) == 0, words
    assert contents(tmp_path / "out") == contents(run)


def test_nothing_is_written_into_an_archive(archived, run, out):
    tka, options = archived(run)
    member = f"{tka}/checkpoint-50/optimizer.pt"
    with pytest.raises((OSError, tk.UsageError)):
        tk.shrink(member, member, force=True, **options)
    tk.extract(tka, out, **options)
    assert contents(out) == contents(run)


def test_only_the_chunks_that_are_needed_are_decoded(tmp_path, tka, monkeypatch):
    (run := tmp_path / "run").mkdir()
    for step, weight in enumerate(drifting(3, (1024, 1024))):
        torch.save({"a": weight, "b": -weight, "c": torch.ones(999)}, run / f"step-{step}.pt")
    tk.archive(run, tka)
    sizes, real = [], ChunkReader.decode
    monkeypatch.setattr(ChunkReader, "decode", lambda *a: sizes.append(a[1].size) or real(*a))
    with tk.open(tka / "step-2.pt") as checkpoint:
        opening = sum(sizes)
        assert torch.equal(checkpoint.tensors["a"][300:310].torch(), weight[300:310])
    assert opening < 100_000
    assert sum(sizes) - opening == 3 << 20  # one chunk, and the two of its chain


def test_little_is_fetched_from_s3_for_one_tensor(s3, tmp_path):
    (run := tmp_path / "run").mkdir()
    for step, weight in enumerate(drifting(3, (8, 200_000))):
        torch.save([row.clone() for row in weight], run / f"step-{step}.pt")
    size = tk.archive(run, s3.url("run.tka"), storage_options=s3.options).archive_bytes
    start = s3.downloaded
    with tk.open(s3.url("run.tka/step-2.pt"), storage_options=s3.options) as checkpoint:
        assert torch.equal(checkpoint.tensors["3"].torch(), weight[3])
    assert s3.downloaded - start < size / 3


def test_a_run_on_s3_is_archived_added_to_and_extracted_there(s3, run):
    options, tka = {"storage_options": s3.options}, s3.url("run.tka")
    for first in (0, 3):
        for name, data in contents(write_run(run, 1, first=3) if first else run).items():
            s3.put(f"run/{name}", data)
        report = tk.archive(s3.url("run"), tka, add=True, **options)
        assert len(report.added) == (3 if first else 9)
    with pytest.raises(tk.UsageError, match="local disk"):
        tk.archive(s3.url("run"), tka, add=True, remove=True, **options)
    tk.extract(tka, s3.url("out"), **options)
    assert {name: s3.get(f"out/{name}") for name in contents(run)} == contents(run)
