"""`tensorkeep explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorkeep.cli.options import Json, StorageOption, storage_options
from tensorkeep.cli.output import finish, print_aside, progress_bar
from tensorkeep.errors import UsageError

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
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Replace PAGE even if explain did not write it.")
    ] = False,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Say why a checkpoint or a folder of them is big, and how to make it smaller."""
    from tensorkeep.files import places
    from tensorkeep.tools.explain import explain
    from tensorkeep.tools.explain.treemap import is_page

    options = storage_options(storage_option)
    if html is not None and places.exists(html, options):
        if places.same_file(file, html, options):
            raise UsageError("--html names the checkpoint itself", "Give the page another name")
        if not force and not is_page(html, options):
            raise UsageError(f"{places.name_of(html)} exists", "Pass --force to replace it")
    with progress_bar("Comparing copies") as progress:
        report = explain(file, progress=progress, storage_options=options)
    if html is not None:
        with places.open_sink(html, storage_options=options) as sink:
            sink.write(memoryview(report.to_html().encode()))
        print_aside(f"Wrote {places.name_of(html)}")
    finish(report, as_json)
