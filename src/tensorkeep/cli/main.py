"""The entry point, which gives every way of ending its exit status."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

import tensorkeep
from tensorkeep.cli.output import FAILURES, finish, print_aside, print_json, report_failure
from tensorkeep.errors import TensorkeepWarning

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("default", TensorkeepWarning)
        warnings.showwarning = lambda message, *_, **__: print_aside(f"warning: {message}")
        try:
            return _run(arguments)
        except SystemExit as ending:
            return int(ending.code or 0)
        except KeyboardInterrupt:
            return _INTERRUPTED
        except FAILURES as error:
            failure = report_failure(error, arguments)
            if "--json" in arguments:
                print_json({"error": failure})
            return int(failure["status"])


def _run(arguments: list[str]) -> int:
    match arguments:
        case ["inspect", file] | ["inspect", file, "--json"] if not file.startswith("-"):
            # The commonest call has nothing to parse, and Typer would double its time.
            finish(tensorkeep.inspect(file), as_json="--json" in arguments)
    from tensorkeep.cli.app import parse_and_run

    return parse_and_run(arguments)
