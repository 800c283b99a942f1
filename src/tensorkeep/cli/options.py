"""What the commands share: the options that several take, and how they are run."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from tensorkeep.cli.output import finish, progress_bar
from tensorkeep.core.report import Report
from tensorkeep.errors import UsageError

Command = Callable[..., None]

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of text.")]
Output = Annotated[
    str | None, typer.Option("--output", "-o", metavar="DST", help="Where to write: a path or URL.")
]
Dst = Annotated[str | None, typer.Argument(metavar="[DST]", help="The same as -o DST.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")
]
Dtypes = Annotated[
    list[str] | None,
    typer.Option(
        "--dtype",
        metavar="[PATTERN=]DTYPE",
        help="Cast floating weights, for example to bfloat16. With a pattern, cast what it names, "
        "optimizer state too. May be repeated.",
        show_default=False,
    ),
]
Src = Annotated[
    str, typer.Argument(metavar="SRC", help="A checkpoint of any format: a path or URL.")
]
Drop = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Leave out the paths that match. May be repeated."),
]
Rename = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Give a branch or a name a new path. May be repeated."),
]
RenameRegex = Annotated[
    list[str] | None,
    typer.Option(
        metavar="REGEX=NEW", help=r"Replace REGEX in every path; NEW may use \1. May be repeated."
    ),
]
StorageOption = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="An fsspec option for URLs, such as anon=true. May be repeated.",
        show_default=False,
    ),
]


def consent(to: str) -> Any:
    """`--force`, which says what it allows."""
    return typer.Option("--force", "-f", help=f"Consent to {to}.")


def destination(output: str | None, dst: str | None = None) -> str:
    if output is not None and dst is not None:
        raise UsageError("the destination is named twice", "Give only -o DST")
    if not (chosen := output or dst):
        raise UsageError("name the file or folder to write", "Add -o DST")
    return chosen


def examples(*lines: str) -> Callable[[Command], Command]:
    """Give a command the lines that end its help."""

    def attach(command: Command) -> Command:
        vars(command)["examples"] = lines
        return command

    return attach


def prints_report(activity: str, *, force: str = "") -> Callable[[Callable[..., Report]], Command]:
    """Make a command of a function that has its own options and `**shared`, and returns a report.

    The command also takes --json and --storage-option, and `shared` has `progress` and
    `storage_options`.

    Args:
        activity: The label of its progress bar.
        force: For a command that writes, what --force consents to. It then also takes --dry-run,
            and `shared` has `dry_run` and `force`.
    """
    writing = [("dry_run", DryRun, False), ("force", Annotated[bool, consent(force)], False)]
    common = [("as_json", Json, False), ("storage_option", StorageOption, None)]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=option, default=default)
        for name, option, default in (writing + common if force else common)
    ]

    def decorate(function: Callable[..., Report]) -> Command:
        @wraps(function)
        def command(*, as_json: bool, storage_option: list[str] | None, **given: Any) -> None:
            options = storage_options(storage_option)
            with progress_bar(activity) as progress:
                report = function(**given, progress=progress, storage_options=options)
            finish(report, as_json)

        *own, _shared = inspect.signature(function, eval_str=True).parameters.values()
        vars(command)["__signature__"] = inspect.Signature([*own, *added])  # which Typer reads
        return command

    return decorate


def pairs(option: str, given: list[str] | None, *, at_last: bool = False) -> dict[str, str]:
    """Each `LEFT=RIGHT`, split at its first `=`, or at its last."""
    found: dict[str, str] = {}
    for pair in given or ():
        left, equals, right = pair.rpartition("=") if at_last else pair.partition("=")
        if not equals:
            raise UsageError(f"{option} takes two parts with = between them, not {pair!r}")
        if found.setdefault(left, right) != right:
            raise UsageError(f"{option} names {left!r} twice")
    return found


def renames(plain: list[str] | None, expressions: list[str] | None) -> dict[Any, str]:
    found: dict[Any, str] = {**pairs("--rename", plain)}
    for expression, new in pairs("--rename-regex", expressions, at_last=True).items():
        try:
            found[re.compile(expression)] = new
        except re.error as error:
            raise UsageError(f"{expression!r} is not a regular expression: {error}") from None
    return found


def storage_options(given: list[str] | None) -> dict[str, Any] | None:
    """Values are text, except true, false, numbers and JSON. Credentials stay text."""
    options: dict[str, Any] = {}
    for pair in given or ():
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise UsageError("--storage-option takes KEY=VALUE")  # which may be secret: no echo
        options[key] = _value(key, text)
    return options or None


def _value(key: str, text: str) -> Any:
    if any(word in key.lower() for word in ("key", "secret", "token", "password", "user")):
        return text
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
