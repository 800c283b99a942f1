import json
import os
import subprocess
import sys

import fsspec
import pytest
import torch

import tensorkeep as tk
from tensorkeep.cli import output
from tensorkeep.cli.app import COMMANDS
from tensorkeep.cli.main import main


@pytest.fixture
def file(tmp_path):
    torch.save({"epoch": 3, "row": torch.randn(100, 100)[0], "\u00e9": 1}, tmp_path / "a.pt")
    return str(tmp_path / "a.pt")


@pytest.fixture
def terminal(capsys, monkeypatch):
    """Makes the captured streams pass for a terminal."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True, raising=False)
    return capsys


def start(*arguments, env=None, **options):
    command = [sys.executable, "-m", "tensorkeep", *arguments]
    return subprocess.run(command, env={**os.environ, **(env or {})}, text=True, **options)


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"tensorkeep {tk.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_examples_and_the_common_options(command, capsys):
    assert main([command, "--help"]) == 0
    text = capsys.readouterr().out
    assert f"tensorkeep {command} " in text.partition("Examples:")[2]
    assert "--json" in text
    assert "--storage-option" in text
    assert os.path.isfile(text.partition("Manual: ")[2].strip())
    assert ("--force, -f" in text or "-f, --force" in text) == ("Consent to" in text)


@pytest.mark.parametrize("command", ["inspect", "explain"])
def test_the_command_prints_what_the_function_returns(command, file, capsys):
    report = getattr(tk, command)(file)
    for flags in ([], ["--storage-option", "unused=1"]):
        assert main([command, file, *flags]) == 0
        assert capsys.readouterr() == (f"{report}\n", "")
        assert main([command, file, "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out) == report.to_dict()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["inspect", "cut.pt"], 1, "cut.pt"),
        (["explain", "cut.pt"], 1, "cut.pt"),
        (["inspect", "text.pt"], 2, "not a checkpoint"),
        (["explain", "absent.pt"], 2, "error: absent.pt: "),
        (["inspect", "a.pt", "nothing"], 2, "matches nothing"),
        (["inspect", "a.pt", "--depth", "0"], 2, "at least 1"),
        (["inspect", "a.pt", "--depth", "deep"], 2, "tensorkeep inspect --help"),
        (["explain", "a.pt", "--html", "no/such/page.html"], 2, "No such file"),
        (["explain", "a.pt", "--storage-option", "anon"], 2, "KEY=VALUE"),
        (["explain"], 2, "FILE"),
        (["explian"], 2, "No such command"),
    ],
)
def test_a_mistake_gets_one_line_and_its_status(
    arguments, status, words, file, monkeypatch, capsys
):
    monkeypatch.chdir(os.path.dirname(file))
    with open("a.pt", "rb") as whole, open("cut.pt", "wb") as cut, open("text.pt", "w") as text:
        cut.write(whole.read(20_000))
        text.write("Some words.\n")
    assert main(arguments) == status
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert words in err
    assert main([*arguments, "--json"]) == status
    error = json.loads(capsys.readouterr().out)["error"]
    assert (error["status"], f"error: {error['message']}\n") == (status, err)


def test_an_interrupt_is_quiet(file, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tensorkeep.formats.opening.read_content", interrupt)
    assert [main([command, file]) for command in ("inspect", "explain")] == [130, 130]
    assert capsys.readouterr().err.strip() == ""


def test_the_page_replaces_only_an_earlier_page(file, tmp_path):
    page, other = tmp_path / "page.html", tmp_path / "other.pt"
    other.write_text("precious")
    assert [main(["explain", file, "--html", str(page)]) for _ in range(2)] == [0, 0]
    assert main(["explain", file, "--html", file, "--force"]) == 2
    assert page.read_text("utf-8") == tk.explain(file).to_html()
    assert main(["explain", file, "--html", str(other)]) == 2
    assert other.read_text() == "precious"
    assert main(["explain", file, "--html", str(other), "--force"]) == 0
    assert other.read_bytes() == page.read_bytes()


def test_a_url_stays_whole_and_its_fix_writes_locally(file, capsys):
    memory = fsspec.filesystem("memory")
    memory.put(file, "memory://explained/a.pt")
    status = main(["explain", "memory://explained/a.pt"])
    memory.rm("memory://explained", recursive=True)
    assert status == 0
    assert "tensorkeep shrink memory://explained/a.pt -o a.small.pt\n" in capsys.readouterr().out


def test_storage_options_are_typed_but_for_credentials(file, monkeypatch):
    given, report = {}, tk.inspect(file)
    monkeypatch.setattr(tk, "inspect", lambda *_, **options: given.update(options) or report)
    pairs = ["anon=true", "secret=123", "port=22", "url=a?b=c", 'client_kwargs={"a": 1}']
    assert main(["inspect", file, *(f"--storage-option={pair}" for pair in pairs)]) == 0
    expected = {"anon": True, "secret": "123", "port": 22, "url": "a?b=c"}
    assert given["storage_options"] == expected | {"client_kwargs": {"a": 1}}


def test_colour_is_for_terminals_that_want_it(file, terminal, monkeypatch):
    main(["explain", file])
    assert "\x1b[1m" in terminal.readouterr().out
    monkeypatch.setenv("NO_COLOR", "1")
    main(["explain", file])
    assert "\x1b" not in terminal.readouterr().out


def test_a_bar_goes_to_stderr(terminal, monkeypatch):
    monkeypatch.setattr(output, "_BAR_DELAY", 0)
    with output.progress_bar("Reading [red]") as progress:
        progress(5_000_000, 10_000_000)
    out, err = terminal.readouterr()
    assert out == ""
    assert "Reading [red]" in err
    assert "5.0/10.0 MB" in err


def test_a_closed_pipe_is_no_error(file):
    reader, writer = os.pipe()
    os.close(reader)
    done = start("inspect", file, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_ascii_terminal_gets_escapes(file):
    done = start("inspect", file, env={"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert "\\xe9" in done.stdout


def test_completion():
    env = {"_TENSORKEEP_COMPLETE": "complete_bash", "COMP_WORDS": "tensorkeep explain --ht"}
    assert start(env=env | {"COMP_CWORD": "2"}, capture_output=True).stdout == "--html\n"


def test_the_list_of_commands_cuts_no_summary_short(capsys):
    assert main(["--help"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for name, command in COMMANDS.items():
        assert f"{name} {command.__doc__.splitlines()[0]}" in shown
