"""`tensorkeep edit`."""

import ast
from typing import Annotated

import typer

from tensorkeep.cli import options
from tensorkeep.cli.output import finish, progress_bar

EXAMPLES = (
    "tensorkeep edit last.ckpt new.ckpt --rename model.encoder=model.backbone",
    r"tensorkeep edit model.pt new.pt --rename-regex 'layer(\d+)\.=layers.\1.'",
    "tensorkeep edit last.ckpt new.ckpt --set epoch=0 --set 'optimizer.param_groups.*.lr=1e-4'",
    "tensorkeep edit model.pt new.pt --drop head --add 'head=other.ckpt#model.head'",
)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def command(
    src: options.Src,
    dst: Annotated[str | None, typer.Argument(metavar="DST", help="The file to write.")] = None,
    rename: options.Rename = None,
    rename_regex: options.RenameRegex = None,
    values: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="PATH=VALUE",
            help="Replace a plain value. VALUE is a Python literal, or else text. May be repeated.",
        ),
    ] = None,
    drop: options.Drop = None,
    add: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH=FILE[#KEY]",
            help="Put another checkpoint, or one branch of it, at PATH. May be repeated.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would change, and write nothing.")
    ] = False,
    force: options.Force = False,
    as_json: options.Json = False,
    storage_option: options.StorageOption = None,
) -> None:
    """Rename, set, drop or add parts of a checkpoint, without loading it."""
    from tensorkeep.tools.edit import edit

    with progress_bar("Editing") as progress:
        report = edit(
            src,
            dst,
            rename=options.renames(rename, rename_regex),
            set={path: _literal(text) for path, text in options.pairs("--set", values).items()},
            drop=drop or (),
            add=options.pairs("--add", add),
            dry_run=dry_run,
            force=force,
            progress=progress,
            storage_options=options.storage_options(storage_option),
        )
    finish(report, as_json)


def _literal(text: str) -> object:
    try:
        return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return _JSON_WORDS.get(text, text)
