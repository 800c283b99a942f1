"""`tensorkeep extract`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorkeep.cli.options import Json, StorageOption, storage_options
from tensorkeep.cli.output import DIFFERENT_OR_DAMAGED, DONE, finish, progress_bar

EXAMPLES = (
    "tensorkeep extract run.tka runs/sft",
    "tensorkeep extract run.tka . --only checkpoint-500 --only '*.json'",
)


def command(
    archive: Annotated[
        str, typer.Argument(metavar="ARCHIVE", help="A file that `tensorkeep archive` wrote.")
    ],
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="Where its files go.")],
    only: Annotated[
        list[str] | None,
        typer.Option(
            "--only",
            metavar="PATTERN",
            help="Extract only this file or folder. May be a shell pattern, and may be repeated.",
            show_default=False,
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace files that exist.")] = False,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Give back the files of an archive, with their modes and times.

    From a damaged archive, all intact files are saved and the others listed, with exit status 1.
    """
    from tensorkeep.archiving.extract import extract

    with progress_bar("Extracting") as progress:
        report = extract(
            archive,
            folder,
            only=only or (),
            force=force,
            progress=progress,
            storage_options=storage_options(storage_option),
        )
    finish(report, as_json, DONE if report.complete else DIFFERENT_OR_DAMAGED)
