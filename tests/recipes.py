"""Follows a recipe of docs/recipes.md as a reader would, in the current folder."""

import contextlib
import io
import re
import shlex
from dataclasses import dataclass, field

from tensorkeep.cli.main import main
from tests.support import ROOT

PAGE = ROOT / "docs" / "recipes.md"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
INTRODUCTION, *SECTIONS = PAGE.read_text().split("\n## ")
RECIPES = {section.partition("\n")[0]: section for section in SECTIONS}


@dataclass
class Outcome:
    names: dict  # the variables of the Python blocks
    statuses: list = field(default_factory=list)  # one for each command
    printed: list = field(default_factory=list)


def follow(title, **names):
    """Run the recipe's blocks in order. `names` are those that it leaves to the reader."""
    outcome = Outcome(names)
    for language, block in BLOCK.findall(INTRODUCTION + RECIPES[title]):
        if language == "python":
            exec(compile(block, title, "exec"), outcome.names)
        elif language == "sh":
            for line in block.splitlines():
                _run_command(line, outcome)
        else:
            _assert_printed(block, outcome.printed[-1])
    return outcome


def _run_command(line, outcome):
    program, *arguments = shlex.split(line)
    assert program == "tensorkeep"
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as stdout:
        outcome.statuses.append(main(arguments))
    stdout.seek(0)
    outcome.printed.append(stdout.read())
    print(f"$ {line}\n{outcome.printed[-1]}")


def _assert_printed(excerpt, printed):
    """Any other block quotes the last command, with `...` for what it leaves out."""
    for part in excerpt.split("...\n"):
        assert part.strip() in printed
