"""The manual's flags, signatures, file names and make targets are those of the code."""

import inspect
import re

import pytest
import typer.main

import tensorkeep as tk
from tensorkeep.cli.app import COMMANDS, build_app
from tests.support import PAGES, ROOT

SOURCE = ROOT / "src" / "tensorkeep"
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
MAY_BE_OMITTED = {"progress", "storage_options"}  # api.md describes them once


def page(name):
    return (ROOT / "docs" / name).read_text()


def code_spans(text):
    return re.findall(r"`([^`\n]+)`", text)


def first_column(text):
    """The code spans in the first cell of each row of a table."""
    return code_spans(" ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE)))


def section(name, title):
    return page(name).split(f"\n## {title}\n")[1].split("\n## ")[0]


def documented_flags(title):
    return set(FLAG.findall(" ".join(first_column(section("command-line.md", title)))))


@pytest.fixture(scope="module")
def flags():
    """The flags of each command, and under None those of `tensorkeep` itself."""
    top = typer.main.get_command(build_app())
    found = {}
    for name, command in {None: top, **top.commands}.items():
        spellings = [each for param in command.params for each in param.opts + param.secondary_opts]
        found[name] = {each for each in spellings if each.startswith("-")}
        found[name].update(top.context_settings["help_option_names"])
    return found


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_lists_its_flags_and_no_others(command, flags):
    assert documented_flags(command) == flags[command] - documented_flags(
        "What they have in common"
    )


def test_the_common_flags_exist(flags):
    assert (
        flags[None] <= documented_flags("What they have in common") <= set().union(*flags.values())
    )


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_example_commands_use_flags_that_exist(path, flags):
    examples = re.findall(rf"tensorkeep ({'|'.join(COMMANDS)}) ([^`\n|&;]*)", path.read_text())
    for command, arguments in examples:
        assert set(FLAG.findall(arguments)) <= flags[command], f"{command} {arguments}"


def signatures():
    return [span for span in first_column(page("api.md")) if re.fullmatch(r"\w+\(.*\)", span)]


@pytest.mark.parametrize("text", signatures(), ids=lambda text: text.partition("(")[0])
def test_signature(text):
    name, _, rest = text.partition("(")
    actual = inspect.signature(getattr(tk, name)).parameters
    scope = {}
    exec(f"def documented({rest.replace(', ...', '')}: pass", scope)
    documented = inspect.signature(scope["documented"]).parameters
    for parameter in documented.values():
        assert parameter == actual[parameter.name].replace(annotation=parameter.empty)
    positional = [
        key for key, each in documented.items() if each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    assert positional == list(actual)[: len(positional)]
    if "..." not in text:
        assert actual.keys() - documented.keys() <= MAY_BE_OMITTED


def test_every_public_function_has_a_signature():
    functions = {name for name in tk.__all__ if inspect.isfunction(getattr(tk, name))}
    assert functions <= {text.partition("(")[0] for text in signatures()}


def test_the_files_that_the_architecture_names_exist():
    for line in page("architecture.md").splitlines():
        folders = [ROOT, SOURCE]
        for name in code_spans(line):
            if not re.fullmatch(r"[\w./]+(/|\.py|\.txt|\.toml)", name):
                continue
            found = [folder / name for folder in folders if (folder / name).exists()]
            assert found, name
            # A bare name later in the line lies in the same folder.
            folders.append(found[0] if found[0].is_dir() else found[0].parent)


def test_the_architecture_names_every_package():
    named = code_spans(page("architecture.md"))
    for path in SOURCE.glob("*/__init__.py"):
        package = path.parent.relative_to(SOURCE).as_posix()
        assert any(f"{name}/".startswith(f"{package}/") for name in named), package


def test_contributors_are_told_the_make_targets():
    targets = re.findall(r"^([a-z][a-z-]*):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(first_column(section("../CONTRIBUTING.md", "Make targets"))) == set(targets)
