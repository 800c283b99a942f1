"""`tensorkeep inspect`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorkeep.cli.options import Json, StorageOption, storage_options
from tensorkeep.cli.output import finish

EXAMPLES = (
    "tensorkeep inspect model.pt",
    "tensorkeep inspect model.pt --depth 2",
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
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """List the tensors, values and classes in a checkpoint."""
    from tensorkeep.tools.inspect.listing import inspect

    options = storage_options(storage_option)
    report = inspect(
        file, patterns or (), depth=depth, fold=not everything, storage_options=options
    )
    finish(report, as_json)
