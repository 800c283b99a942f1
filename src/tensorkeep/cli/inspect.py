"""`tensorkeep inspect`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorkeep.cli.options import Json, StorageOption, storage_options
from tensorkeep.cli.output import finish, progress_bar

EXAMPLES = (
    "tensorkeep inspect model.pt",
    "tensorkeep inspect model.pt --depth 2",
    "tensorkeep inspect model.pt --stats",
    "tensorkeep inspect model.pt '*.attn.*' epoch",
)


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file, folder or URL.")],
    patterns: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATTERN", help="List only the paths that these match."),
    ] = None,
    depth: Annotated[
        int | None, typer.Option("--depth", "-d", metavar="N", help="Show only N levels.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Fold nothing and leave nothing out.")
    ] = False,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read the tensors, and show their statistics.")
    ] = False,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """List the tensors, values and classes in a checkpoint."""
    from tensorkeep.tools.inspect.listing import inspect

    with progress_bar("Measuring") as progress:
        report = inspect(
            file,
            patterns or (),
            depth=depth,
            fold=not everything,
            stats=stats,
            progress=progress,
            storage_options=storage_options(storage_option),
        )
    finish(report, as_json)
