"""`tensorkeep explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorkeep.cli.options import Json, StorageOption, storage_options
from tensorkeep.cli.output import finish, progress_bar
from tensorkeep.cli.pages import ForcePage, check_page, write_page

EXAMPLES = (
    "tensorkeep explain model.pt",
    "tensorkeep explain model.pt --html why.html",
    "tensorkeep explain runs/",
    "tensorkeep explain s3://bucket/run/last.ckpt --json",
)


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file, folder, archive or URL.")],
    html: Annotated[
        str | None,
        typer.Option("--html", metavar="PAGE", help="Also write a page with a treemap to explore."),
    ] = None,
    force: ForcePage = False,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Say why a checkpoint or a folder of them is big, and how to make it smaller."""
    from tensorkeep.tools.explain import explain

    options = storage_options(storage_option)
    check_page(html, file, force, options)
    with progress_bar("Comparing copies") as progress:
        report = explain(file, progress=progress, storage_options=options)
    if html is not None:
        write_page(html, report.to_html(), options)
    finish(report, as_json)
