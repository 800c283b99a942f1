"""The commands that write, as they are typed."""

import json
import os
import shlex
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tensorkeep.cli.main import main
from tests.support import run_python


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = {"module.a": torch.randn(900, 10)[:90], "module.b": torch.randn(900)}
    torch.save({"model": model, "\x1b[2Jodd": torch.ones(2), "epoch": 3}, "in.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "in.pt").read_bytes()[:-3000])


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("shrink in.pt out.pt", 0, "Removed 32.4 KB that no tensor reaches"),
        ("shrink in.pt in.pt", 0, "Lossless"),
        ("shrink in.pt --dry-run --drop '*odd' --drop epoch", 0, r"\x1b[2Jodd"),
        ("shrink in.pt out.pt --only model --dtype half --dtype '*.b=bf16'", 0, "to bfloat16"),
        ("shrink in.pt out.pt --drop-optimizer --drop-scratch --dedupe", 0, "no optimizer state"),
        ("shrink in.pt", 2, "name the file"),
        ("convert in.pt", 2, "Add -o DST"),
        ("convert in.pt a.pt -o b.pt", 2, "named twice"),
        ("shrink --in-place in.pt -o b.pt", 2, "Leave out -o"),
        ("shrink in.pt cut.pt", 2, "--force"),
        ("shrink in.pt cut.pt --force", 0, "smaller"),
        ("shrink in.pt nowhere/out.pt", 2, "nowhere"),
        ("shrink cut.pt out.pt", 1, "recover"),
        ("convert in.pt out.safetensors", 0, "epoch"),
        ("convert in.pt hub/ --key model --strip-prefix module. --max-shard-size 4KB", 0, "index"),
        ("convert in.pt out --to pt --dtype bf16", 0, "to zip"),
        ("convert in.pt out --to onnx", 2, "'pt', 'safetensors'"),
        ("recover cut.pt out.pt", 1, "model.module.b"),
        ("recover in.pt out.pt", 0, "Recovered 3 of 3"),
        ("recover cut.pt cut.pt --force", 2, "never"),
    ],
)
def test_status_and_text(line, status, words, capsys):
    assert main(shlex.split(line)) == status
    text = "".join(capsys.readouterr())
    assert words in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("command", "key"),
    [("shrink", "after_bytes"), ("convert", "after_bytes"), ("recover", "file_bytes")],
)
def test_json(command, key, capsys):
    assert main([command, "in.pt", "out.pt", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[key] == os.path.getsize("out.pt")


@pytest.mark.parametrize(
    ("line", "dst"),
    [
        ("shrink in.pt", "out.pt"),
        ("convert in.pt", "out/"),
        ("edit in.pt --set epoch=4", "out.pt"),
        ("average in.pt in.pt", "out.pt"),
        ("recover in.pt", "out.pt"),
        ("delta in.pt run/new.pt", "out.pt"),
        ("apply in.pt run/delta.pt", "out.pt"),
        ("extract run.tka", "out/"),
    ],
)
def test_each_takes_a_destination_a_dry_run_and_consent_alike(line, dst, capsys):
    os.mkdir("run")
    tk.edit("in.pt", "run/new.pt", set={"epoch": 4})
    tk.delta("in.pt", "run/new.pt", "run/delta.pt")
    tk.archive("run", "run.tka")
    command, before = [*line.split(), "-o", dst], set(Path().rglob("*"))

    assert main([*command, "--dry-run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dry_run"]
    assert set(Path().rglob("*")) == before
    assert main(command) == 0
    assert Path(dst).exists()
    assert [main([*command, *flag]) for flag in ([], ["--dry-run"], ["--force"])] == [2, 0, 0]


def test_a_dry_run_of_transform_reports_and_writes_nothing():
    report = tk.transform("in.pt", "out.pt", lambda _, tensor: tensor.numpy() * 2, dry_run=True)
    assert (len(report.changed), sorted(os.listdir())) == (3, ["cut.pt", "in.pt"])


def test_none_of_them_needs_torch():
    run_python("""
        import sys
        sys.modules["torch"] = None
        import tensorkeep as tk
        from tensorkeep.cli.main import main
        assert main("shrink in.pt a.pt --dtype bf16 --dedupe --drop-scratch".split()) == 0
        assert main("convert in.pt hub --max-shard-size 4KB".split()) == 0
        assert main("recover cut.pt b.pt".split()) == 1
    """)
    assert torch.load("a.pt")["model"]["module.b"].dtype == torch.bfloat16
