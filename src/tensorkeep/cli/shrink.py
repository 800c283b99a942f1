"""`tensorkeep shrink`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from tensorkeep.cli.options import Dtypes, Force, Json, StorageOption, storage_options
from tensorkeep.cli.output import DIFFERENT_OR_DAMAGED, DONE, finish, progress_bar
from tensorkeep.core.report import Report
from tensorkeep.errors import UsageError

EXAMPLES = (
    "tensorkeep shrink model.pt model.pt",
    "tensorkeep shrink last.ckpt --drop-optimizer --dtype bfloat16 --dry-run",
    "tensorkeep shrink last.ckpt small.ckpt --drop 'ema.*' --dedupe",
    "tensorkeep shrink model.pt half.pt --dtype float16 --dtype '*norm*=float32'",
    "tensorkeep shrink net.t7 clean.t7 --drop-scratch",
    "tensorkeep shrink --in-place runs/ --drop-optimizer --keep-newest --dry-run",
)


def command(
    src: Annotated[str, typer.Argument(metavar="SRC", help="The checkpoint: a path or URL.")],
    dst: Annotated[
        str | None,
        typer.Argument(metavar="DST", help="The file to write. May be SRC if nothing is lost."),
    ] = None,
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[MORE...]", help="Further paths for --in-place.")
    ] = None,
    in_place: Annotated[
        bool,
        typer.Option("--in-place", help="Replace each file named, and each below a folder named."),
    ] = False,
    keep_newest: Annotated[
        bool,
        typer.Option("--keep-newest", help="With --in-place, spare each run's newest checkpoint."),
    ] = False,
    drop: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave out the paths that match. May be repeated."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Keep just the paths that match. May be repeated."),
    ] = None,
    drop_scratch: Annotated[
        bool, typer.Option("--drop-scratch", help="Empty the work buffers that modules keep.")
    ] = False,
    drop_optimizer: Annotated[
        bool, typer.Option("--drop-optimizer", help="Leave out what resuming training needs.")
    ] = False,
    dedupe: Annotated[
        bool, typer.Option("--dedupe", help="Tie large weights that are equal.")
    ] = False,
    dtype: Dtypes = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and write nothing.")
    ] = False,
    force: Force = False,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Write a smaller copy. Nothing is lost unless an option asks for it."""
    from tensorkeep.tools.shrink import shrink
    from tensorkeep.tools.shrink_in_place import shrink_in_place

    if (more or keep_newest) and not in_place:
        extra = "more than two paths need" if more else "--keep-newest needs"
        raise UsageError(f"{extra} --in-place", "See `tensorkeep shrink --help`")
    with progress_bar("Shrinking") as progress:
        options: dict[str, Any] = {
            "drop": drop or (),
            "only": only or (),
            "drop_scratch": drop_scratch,
            "drop_optimizer": drop_optimizer,
            "dedupe": dedupe,
            "dtype": dtype,
            "dry_run": dry_run,
            "force": force,
            "progress": progress,
            "storage_options": storage_options(storage_option),
        }
        report: Report
        if in_place:
            paths = [path for path in (src, dst, *(more or ())) if path is not None]
            report = many = shrink_in_place(paths, keep_newest=keep_newest, **options)
            status = DONE if many.ok else DIFFERENT_OR_DAMAGED
        else:
            report, status = shrink(src, dst, **options), DONE
    finish(report, as_json, status)
