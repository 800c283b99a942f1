"""`tensorkeep verify`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from tensorkeep.cli import failures, output
from tensorkeep.cli.options import Json, StorageOption, storage_options

EXAMPLES = (
    "tensorkeep verify model.pt",
    "tensorkeep verify runs/",
    "tensorkeep verify checkpoints/*.pt --finite",
    "tensorkeep verify download.ckpt --safe --allow my.Config",
)


def command(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Checkpoints, or folders or archives of them."),
    ],
    finite: Annotated[
        bool, typer.Option("--finite", help="Also look for NaN and infinity.")
    ] = False,
    safe: Annotated[
        bool, typer.Option("--safe", help="Also fail if unpickling would run more than plain data.")
    ] = False,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A dotted name that --safe accepts. May be repeated."),
    ] = None,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Read all of each checkpoint, and name whatever is damaged.

    Checks structure, bounds and, where the format has them, checksums. Goes on after a bad file,
    and exits with the worst status.
    """
    from tensorkeep.tools.verify import verify

    options, worst = storage_options(storage_option), output.DONE
    results: list[dict[str, Any]] = []
    for file in files:
        try:
            with output.progress_bar(f"Checking {file}") as progress:
                report = verify(
                    file,
                    finite=finite,
                    safe=safe,
                    allow=allow or (),
                    progress=progress,
                    storage_options=options,
                )
        except failures.FAILURES as error:
            failure = failures.report_failure(error)
            status = failure["status"]
            results.append({"file": file, "ok": False, "error": failure})
        else:
            status = output.DONE if report.ok else output.DIFFERENT_OR_DAMAGED
            results.append(report.to_dict())
            if not as_json:
                output.print_report(report)
        worst = max(worst, status)
    if as_json:
        output.print_json({"ok": worst == output.DONE, "files": results})
    raise typer.Exit(worst)
