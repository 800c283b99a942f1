"""`shrink`, `convert` and `recover`, as they are typed."""

import json
import os
import shlex

import pytest
import torch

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


def test_none_of_them_needs_torch():
    run_python("""
        import sys
        sys.modules["torch"] = None
        from tensorkeep.cli.main import main
        assert main("shrink in.pt a.pt --dtype bf16 --dedupe --drop-scratch".split()) == 0
        assert main("convert in.pt hub --max-shard-size 4KB".split()) == 0
        assert main("recover cut.pt b.pt".split()) == 1
    """)
    assert torch.load("a.pt")["model"]["module.b"].dtype == torch.bfloat16
