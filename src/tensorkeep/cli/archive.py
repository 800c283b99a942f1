"""`tensorkeep archive`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorkeep.cli.options import Json, StorageOption, storage_options
from tensorkeep.cli.output import DIFFERENT_OR_DAMAGED, DONE, finish, progress_bar

EXAMPLES = (
    "tensorkeep archive runs/sft run.tka",
    "tensorkeep archive runs/sft run.tka --add --remove",
    "tensorkeep inspect run.tka/checkpoint-500/optimizer.pt",
)


def command(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The run to store.")],
    dst: Annotated[str, typer.Argument(metavar="DST", help="The archive, such as run.tka.")],
    add: Annotated[
        bool, typer.Option("--add", help="Add to DST. What it holds is not coded again.")
    ] = False,
    remove: Annotated[
        bool,
        typer.Option("--remove", help="Delete each original once it is decoded and compared."),
    ] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            "-f",
            help="Replace DST if it exists. With --add, replace only the files that have changed, "
            "and keep no earlier version of them.",
        ),
    ] = False,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Store a folder in one smaller file, with nothing lost.

    Equal tensors are stored once, and the others against the neighbouring checkpoint. A path goes
    on inside the archive. Exit status 1 if a file changed meanwhile, and so was left alone.
    """
    from tensorkeep.archiving.archive import archive

    with progress_bar("Archiving") as progress:
        report = archive(
            folder,
            dst,
            add=add,
            remove=remove,
            force=force,
            progress=progress,
            storage_options=storage_options(storage_option),
        )
    finish(report, as_json, DONE if report.complete else DIFFERENT_OR_DAMAGED)
