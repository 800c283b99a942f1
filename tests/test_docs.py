"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
import typer.main

from tensorkeep.cli.app import build_app
from tests import reference
from tests.support import PAGES, ROOT

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The recipes need inputs, which test_recipes.py makes.
RUNNABLE = [page for page in PAGES if EXAMPLE.search(page.read_text()) and page.stem != "recipes"]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, str(page), "exec"), namespace)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.text(), "run make reference"


def test_example_commands_use_flags_that_exist():
    manual = "\n".join(page.read_text("utf-8") for page in PAGES)
    for name, command in typer.main.get_command(build_app()).commands.items():
        flags = {flag for parameter in command.params for flag in parameter.opts}
        for words in re.findall(rf"tensorkeep {name} ([^`\n|&;]*)", manual):
            assert set(re.findall(r"(?<!\S)--?[a-z][a-z-]*", words)) <= flags, f"{name} {words}"


def test_the_source_files_that_the_manual_names_exist():
    source = ROOT / "src" / "tensorkeep"
    named = re.findall(r"`(\w+/[\w/]+\.py)`", " ".join(page.read_text("utf-8") for page in PAGES))
    assert named
    assert not [name for name in named if not (source / name).exists() | (ROOT / name).exists()]


def table(page, heading):
    """The rows of the table whose first column has this heading, as dicts by their first cell."""
    (lines,) = re.findall(rf"^\| {heading} \|.*?\n\n", page.read_text(), re.DOTALL | re.MULTILINE)
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in lines.splitlines()[:-1]
    )
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_the_readme_repeats_the_unwarmed_figures():
    measured = table(ROOT / "benchmarks" / "README.md", "work")
    headlines = table(ROOT / "README.md", "work")
    assert headlines
    for work, row in headlines.items():
        gains = dict(
            re.findall(r"(?:^|<br>)(\w+) \d[^<]*\*\*([\d.]+)x", measured[work]["unwarmed"])
        )
        for rival in ("torch", "safetensors"):
            assert row[rival] == (f"{float(gains[rival]):.1f}" if rival in gains else ""), work
