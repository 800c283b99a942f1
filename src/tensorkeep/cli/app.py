"""Assembles the commands into a Typer application."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorkeep import __version__
from tensorkeep.cli import reading, runs, writing
from tensorkeep.cli.output import DONE, FAILURES, WRONG_USAGE
from tensorkeep.errors import UsageError

COMMANDS = {
    command.__name__: command
    for command in (
        *(reading.inspect, reading.explain, writing.shrink, writing.convert, writing.edit),
        *(writing.average, reading.diff, reading.history, reading.verify, writing.recover),
        *(runs.list, runs.latest, runs.prune),
        *(writing.delta, writing.apply, writing.archive, writing.extract),
    )
}
_EXAMPLES = (
    "tensorkeep inspect model.pt",
    "tensorkeep explain runs/",
    "tensorkeep prune runs/sft --keep-last 3",
    "tensorkeep convert runs/sft -o release/ --step best",
)
# Typer has its own copy of Click in some versions and not in others; this works in both.
_ParserError: Any = next(
    base for base in typer.BadParameter.__mro__ if base.__name__ == "ClickException"
)


def parse_and_run(arguments: list[str]) -> int:
    # Start-up time counts, so a command that is named is the only one that is built.
    app = build_app(arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS)
    try:
        outcome = app(arguments, prog_name="tensorkeep", standalone_mode=False)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except _ParserError as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "tensorkeep"
        message = error.format_message()
        stop = "" if message.endswith((".", "?", ")")) else "."
        raise UsageError(f"{message}{stop} See `{command} --help`") from None
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome or DONE


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        epilog=_epilog(_EXAMPLES),
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # or brackets in patterns would be read as markup
    )
    app.callback(invoke_without_command=True)(_top)
    for name in names:
        command = COMMANDS[name]
        summary = (command.__doc__ or "").partition("\n")[0]  # which Click would cut short
        register = app.command(name, short_help=summary, epilog=_epilog(vars(command)["examples"]))
        register(_returning_failures(command))
    return app


def _returning_failures(command: Callable[..., None]) -> Callable[..., Exception | None]:
    """Keep errors from Typer, which takes any EOFError, and so a truncated file, for Ctrl-D."""

    @wraps(command)
    def run(**arguments: Any) -> Exception | None:
        try:
            command(**arguments)
        except FAILURES as error:
            return error
        return None

    return run


def _epilog(examples: Sequence[str]) -> str:
    package = Path(__file__).parents[1]
    home = package / "manual" if (package / "manual").is_dir() else package.parents[1]  # a checkout
    lines = ["Examples:", *(f"  {line}" for line in examples), f"Manual: {home / 'README.md'}"]
    return "\n".join(["\b", *lines])  # \b: do not wrap


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tensorkeep {__version__}")
        raise typer.Exit


def _top(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Look into, shrink, convert, compare and repair PyTorch checkpoints and runs.

    No command needs torch or runs a file's code. Exit status: 0 done, 1 different or damaged,
    2 wrong usage or not a checkpoint.
    """
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(WRONG_USAGE)
