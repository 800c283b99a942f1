"""`tensorkeep history`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorkeep.cli.options import Json, StorageOption, storage_options
from tensorkeep.cli.output import DIFFERENT_OR_DAMAGED, DONE, finish, progress_bar
from tensorkeep.cli.pages import ForcePage, check_page, write_page

EXAMPLES = (
    "tensorkeep history runs/baseline",
    "tensorkeep history run.tka --html norms.html",
    "tensorkeep history runs/baseline '*.attn.*'",
)


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, archive or URL.")],
    patterns: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATTERN", help="Follow only the weights that these match."),
    ] = None,
    html: Annotated[
        str | None, typer.Option("--html", metavar="PAGE", help="Also write a page with a plot.")
    ] = None,
    force: ForcePage = False,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Show each layer's norm over a run, and name the first step and layer that went wrong.

    Exit status 1 means that one did, or that a checkpoint could not be read.
    """
    from tensorkeep.tools.history import history

    options = storage_options(storage_option)
    check_page(html, run, force, options)
    with progress_bar("Measuring") as progress:
        report = history(run, patterns or (), progress=progress, storage_options=options)
    if html is not None:
        write_page(html, report.to_html(), options)
    finish(report, as_json, DONE if report.ok else DIFFERENT_OR_DAMAGED)
