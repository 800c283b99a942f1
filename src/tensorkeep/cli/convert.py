"""`tensorkeep convert`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorkeep.cli.options import (
    Drop,
    Dtypes,
    Force,
    Json,
    Rename,
    RenameRegex,
    Src,
    StorageOption,
    renames,
    storage_options,
)
from tensorkeep.cli.output import finish, progress_bar

EXAMPLES = (
    "tensorkeep convert pytorch_model.bin model.safetensors",
    "tensorkeep convert last.ckpt weights.pt --key state_dict --strip-prefix model.",
    "tensorkeep convert step-5000/ hub/ --key model --dtype bfloat16 --max-shard-size 5GB",
)


def command(
    src: Src,
    dst: Annotated[
        str,
        typer.Argument(
            metavar="DST", help="A .pt or .safetensors file, or a folder for model.safetensors."
        ),
    ],
    key: Annotated[
        str | None, typer.Option(metavar="PATH", help="Convert just this branch.")
    ] = None,
    strip_prefix: Annotated[
        list[str] | None,
        typer.Option(metavar="PREFIX", help="Take this off the names. May be repeated."),
    ] = None,
    drop: Drop = None,
    rename: Rename = None,
    rename_regex: RenameRegex = None,
    dtype: Dtypes = None,
    max_shard_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Beyond this, such as 5GB, write shards and an index."),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="pt or safetensors, where DST does not tell."),
    ] = None,
    force: Force = False,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Write any checkpoint as .pt or .safetensors. Modules become state dicts."""
    from tensorkeep.tools.convert import convert

    with progress_bar("Converting") as progress:
        report = convert(
            src,
            dst,
            key=key,
            strip_prefix=strip_prefix or (),
            drop=drop or (),
            rename=renames(rename, rename_regex),
            dtype=dtype,
            max_shard_size=max_shard_size,
            to=to,  # type: ignore[arg-type]
            force=force,
            progress=progress,
            storage_options=storage_options(storage_option),
        )
    finish(report, as_json)
