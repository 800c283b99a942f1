"""Every command that a report or an error prints runs, and loses only what was said."""

import fnmatch
import io
import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.cli.main import main
from tests.formats import piece_files
from tests.formats.fixtures import FIXTURES, legacy, scripted, t7, tarred
from tests.support import needs_posix, stock_dumps

pytestmark = [needs_posix, pytest.mark.skipif(not shutil.which("bash"), reason="it needs bash")]

NAMES = ["-it's $HOME [1] && ls.pt", "new\nline\x1b[0m \u00e9.pt", "x" * 250 + ".pt"]


def run(line):
    """Let a real shell split the line as it is printed, and run each command in this process."""
    assert line.isprintable()
    script = f"tensorkeep() {{ printf '%s\\0' \"$@\"; printf '\\1'; }}; {line}"
    printed = subprocess.run(["bash", "-c", script], check=True, capture_output=True).stdout
    commands = [os.fsdecode(each).split("\0")[:-1] for each in printed.split(b"\1")[:-1]]
    for words in commands:
        assert main(words) == 0, words
    return commands


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def training_state(seed=0):
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam((model := nn.Linear(128, 128)).parameters())
    model(torch.randn(128)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": seed}


def bloated():
    state = training_state()
    return state | {
        "best": state["model"]["weight"].clone(),
        "row": torch.randn(64, 64)[1],
        "-log [a]\n*": list(map(float, range(9000))),
    }


def module():
    layer = nn.Linear(128, 128)
    layer.output, layer.mask = torch.randn(64, 64), torch.randn(64, 64)
    return {"net": layer, "row": torch.randn(64, 64)[1]}


def with_record(obj):
    with zipfile.ZipFile(file := io.BytesIO(stock_dumps(obj)), "a") as archive:
        archive.writestr("archive/notes.txt", os.urandom(5000))
    return file.getvalue()


def copies():
    weight = torch.randn(128, 128)
    return {"a": weight, "b": weight.clone()}


KINDS = {
    "zip": lambda: stock_dumps(bloated()),
    "legacy": lambda: legacy(bloated()),
    "module": lambda: stock_dumps(module()),
    "module-and-more": lambda: stock_dumps(module()) + stock_dumps(torch.ones(9)),
    "two-objects": lambda: legacy(bloated()) + legacy(torch.ones(9)),
    "extra-record": lambda: with_record(module()),
    "held-as-bytes": lambda: stock_dumps({"module_": stock_dumps(bloated())}),
    "torchscript": lambda: scripted(lambda: torch.jit.script(nn.Linear(128, 128))),
    "safetensors": lambda: safetensors.torch.save(copies()),
    "t7": lambda: t7(copies()),
    "in-a-tar": lambda: tarred({"-w.pt": stock_dumps(bloated())}),
    "key-of-a-weight": lambda: stock_dumps({"v": list(range(9000)), "v.w": torch.ones(64, 64)}),
}


def offers(report):
    """Each command in the report, with what it is said to lose."""
    data = report.to_dict()
    found = [(each["fix"], each["loses"]) for each in data.get("reclaimable", data["findings"])]
    found += [(each["fix"], each["loses"]) for each in data["findings"]]
    for note in data["notes"]:
        found += [match[::-1] for match in re.findall(r"Loses: (.*) Fix: (.*)", note)]
    return [(fix, loses) for fix, loses in dict.fromkeys(found) if fix.startswith("tensorkeep ")]


def assert_loses_only(old, new, loses):
    quoted = re.findall(r"'((?:[^'\\]|\\.)*)'", loses)
    patterns = [text.encode().decode("unicode_escape") for text in quoted]
    for change in tk.diff(old, new).differences:
        excuses = {
            "resume training": "optim" in change.path,
            "significant digits": change.kind in ("dtype", "values"),
            "become tied": change.kind == "sharing",
            "activations": change.path.endswith("output"),
            "state dict": not change.path.endswith(("weight", "bias", "row")),
            "no longer bytes": change.path.startswith("module_"),
            "<rest>": change.path.startswith("<checkpoint"),
        }
        is_named = any(fnmatch.fnmatchcase(change.path, each) for each in patterns)
        assert is_named or any(fits and words in loses for words, fits in excuses.items()), change


def check_every_offer(place):
    before = files()
    found = offers(tk.explain(place))
    for fix, loses in found:
        commands = run(fix)
        assert_loses_only(commands[0][1], commands[-1][3], loses)
        for path in files().keys() - before.keys():
            path.unlink()
        assert files() == before
    return found


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_the_fixes_of_each_kind_of_file(kind):
    Path("a.pt").write_bytes(KINDS[kind]())
    Path("a.small.pt").write_text("precious")
    assert check_every_offer("a.pt")


@pytest.mark.parametrize("name", NAMES, ids=["shell", "control", "long"])
def test_the_fixes_of_a_file_with_an_awkward_name(name):
    Path(name).write_bytes(KINDS["safetensors"]())
    assert len(check_every_offer(name)) == 2


@pytest.mark.parametrize("name", FIXTURES)
def test_the_fixes_of_each_format(name, tmp_path):
    """Most of these files are too small to have a finding, and then none may be invented."""
    found = check_every_offer(FIXTURES[name](tmp_path))
    assert found or not name.startswith("zero")


@pytest.mark.parametrize("stage", [2, 3])
def test_a_fix_that_has_to_drop_optimizer_pieces_says_so(stage):
    Path("run").mkdir()
    piece_files.written(Path("run"), piece_files.zero_files({"w": torch.rand(128, 128)}, stage))
    found = check_every_offer("run")
    assert any("--dtype" in fix for fix, _ in found)
    assert all("resume training" in loses for _, loses in found)


@pytest.mark.parametrize("name", ["run", *NAMES[:2], "."], ids=["plain", "shell", "control", "dot"])
def test_the_fixes_of_a_run(name, tmp_path, monkeypatch):
    taken = "up.tka" if name == "." else "up/run.tka"

    def make(where):
        (tmp_path / where / "up" / name).mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(tmp_path / where / "up")
        for step in (1, 2, 10):
            state = training_state(step) | {
                "frozen": torch.ones(99_000),
                "row": torch.ones(9, 9)[0],
            }
            Path(name, f"step-{step}.pt").write_bytes(stock_dumps(state))
        Path(name, "notes.txt").write_text("precious")
        (tmp_path / where / taken).write_text("precious")

    make("original")
    items = {item.kind: item for item in tk.explain(name).reclaimable}
    assert items.keys() == {"unreached", "optimizer", "archive"}
    for kind in items:
        make(kind)
        (item,) = (each for each in tk.explain(name).reclaimable if each.kind == kind)
        (words,) = run(item.fix)
        old, new = (tmp_path / where / "up" / name for where in ("original", kind))
        if kind == "archive":
            assert "every file" in item.loses
            monkeypatch.chdir(tmp_path)
            tk.extract(os.path.normpath(tmp_path / kind / "up" / words[3]), new)
        for step in (1, 2, 10):
            loses = item.loses if step < 10 else "Nothing."
            assert_loses_only(old / f"step-{step}.pt", new / f"step-{step}.pt", loses)
        assert (new / "notes.txt").read_text() == "precious"
        assert (tmp_path / kind / taken).read_text() == "precious"


def test_the_fixes_of_two_checkpoints_write_two_files():
    for name in ("a.pt", "a.tar"):
        (path := Path("run", ".cache", name)).parent.mkdir(parents=True, exist_ok=True)
        torch.save(torch.randn(64, 64)[0], path)
    (item,) = tk.explain("run").reclaimable
    assert "delete" not in item.cause
    for _, old, _, new in run(item.fix):
        assert tk.diff(old, new).same


@pytest.mark.parametrize(
    ("data", "arguments"),
    [
        (lambda: stock_dumps(copies())[:100_000], ["verify", "a.pt"]),
        (lambda: stock_dumps(copies())[:100_000], ["inspect", "a.pt"]),
        (lambda: stock_dumps(copies()), ["history", "a.pt"]),
        (lambda: stock_dumps(copies()), ["shrink", "a.pt", "b.safetensors"]),
        (KINDS["two-objects"], ["shrink", "a.pt", "b.pt"]),
        (KINDS["torchscript"], ["shrink", "a.pt", "b.pt"]),
        (KINDS["torchscript"], ["recover", "a.pt", "b.pt"]),
    ],
)
def test_the_command_that_an_error_names_does_the_job(data, arguments, capsys):
    Path("a.pt").write_bytes(original := data())
    assert main(arguments) != 0
    named = re.findall(r"`tensorkeep ([^`]+)`", "".join(capsys.readouterr()))
    assert named
    for command, *flags in map(str.split, named):
        writes = command in ("convert", "recover", "shrink")
        status = main([command, "a.pt", *["new.pt"] * writes, *flags])
        assert status == (command == "recover")  # which has lost the tensor that was cut
        assert not writes or tk.inspect("new.pt").tensors
    assert Path("a.pt").read_bytes() == original


SECRETS = ("dummy-password", "dummy-token")
URL = "memory://user:dummy-password@host/run"
SIGNED = "memory://host/absent.pt?token=dummy-token"


@pytest.mark.parametrize(
    "arguments",
    [
        *([command, f"{URL}/step-1.pt"] for command in ("inspect", "explain", "verify")),
        *([command, URL] for command in ("inspect", "explain", "verify", "history")),
        *([command, URL, "--html", "page.html"] for command in ("explain", "history")),
        *([command, f"{URL}/cut.pt"] for command in ("inspect", "verify")),
        *([command, SIGNED] for command in ("inspect", "explain", "verify", "history")),
        ["verify", f"{URL}/absent.pt", URL, "--safe"],
        ["diff", f"{URL}/step-1.pt", f"{URL}/step-2.pt"],
        ["shrink", "--in-place", URL],
        ["shrink", f"{URL}/step-1.pt", f"{URL}/new.pt"],
        ["convert", f"{URL}/step-1.pt", f"{URL}/new", "--key", "model"],
        ["edit", f"{URL}/step-1.pt", f"{URL}/new.pt", "--add", f"more={URL}/step-2.pt#model"],
        ["edit", f"{URL}/step-1.pt", "new.pt", "--add", f"{URL}/step-2.pt"],
        ["average", f"{URL}/step-1.pt", f"{URL}/step-2.pt", "-o", f"{URL}/new.pt"],
        ["recover", f"{URL}/cut.pt", f"{URL}/new.pt"],
        ["archive", URL, f"{URL}.tka"],
        ["explain", "a.pt", URL, SIGNED],
    ],
    ids=lambda arguments: " ".join(arguments).replace(URL, "URL"),
)
def test_no_output_has_the_credentials_of_a_url(arguments, capsys):
    memory = fsspec.filesystem("memory")
    for flags in ([], ["--json"]):
        for step in (1, 2):
            data = stock_dumps(training_state(step) | {"row": torch.ones(9, 9)[0]})
            memory.pipe_file(f"{URL}/step-{step}.pt", data)
        memory.pipe_file(f"{URL}/cut.pt", data[:100_000])
        main([*arguments, *flags])
        memory.rm(URL.removesuffix("/run"), recursive=True)
        out, err = capsys.readouterr()
        assert json.loads(out) if flags else out + err
        written = b"".join(files().values()).decode("latin1")
        assert not [secret for secret in SECRETS if secret in out + err + written]
