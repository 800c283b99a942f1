"""`tensorkeep recover`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorkeep.cli.options import Force, Json, StorageOption, storage_options
from tensorkeep.cli.output import DIFFERENT_OR_DAMAGED, DONE, finish, progress_bar

EXAMPLES = (
    "tensorkeep recover truncated.pt rescued.pt",
    "tensorkeep recover partial.safetensors rescued.pt --json",
)


def command(
    src: Annotated[str, typer.Argument(metavar="SRC", help="The damaged checkpoint.")],
    dst: Annotated[str, typer.Argument(metavar="DST", help="The file to write. Never SRC.")],
    force: Force = False,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Save the intact tensors of a truncated or damaged file.

    Each lost tensor is listed, and becomes a meta tensor. Exit status 1 if any is lost or in doubt.
    """
    from tensorkeep.tools.recover import recover

    with progress_bar("Recovering") as progress:
        report = recover(
            src,
            dst,
            force=force,
            progress=progress,
            storage_options=storage_options(storage_option),
        )
    finish(report, as_json, DONE if report.complete else DIFFERENT_OR_DAMAGED)
