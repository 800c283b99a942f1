"""The commands that write checkpoints and archives."""

from __future__ import annotations

import ast
from typing import Annotated, Any

import typer

import tensorkeep
from tensorkeep.cli.options import (
    Drop,
    Dst,
    Dtypes,
    Output,
    Rename,
    RenameRegex,
    Src,
    destination,
    examples,
    pairs,
    prints_report,
    renames,
)
from tensorkeep.core.report import Report
from tensorkeep.errors import UsageError

_REPLACING = "replacing DST, or the weights in that folder"
_JSON_WORDS = {"true": True, "false": False, "null": None}


@examples(
    "tensorkeep shrink model.pt -o model.pt",
    "tensorkeep shrink last.ckpt --drop-optimizer --dtype bfloat16 --dry-run",
    "tensorkeep shrink last.ckpt -o small.ckpt --drop 'ema.*' --dedupe",
    "tensorkeep shrink model.pt -o half.pt --dtype float16 --dtype '*norm*=float32'",
    "tensorkeep shrink net.t7 -o clean.t7 --drop-scratch",
    "tensorkeep shrink --in-place runs/ --drop-optimizer --keep-newest --dry-run",
)
@prints_report(
    "Shrinking", force="replacing DST, and in place, to the loss that the options ask for"
)
def shrink(
    src: Annotated[str, typer.Argument(metavar="SRC", help="The checkpoint: a path or URL.")],
    dst: Dst = None,
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[MORE...]", help="Further paths for --in-place.")
    ] = None,
    output: Output = None,
    in_place: Annotated[
        bool,
        typer.Option("--in-place", help="Replace each file named, and each below a folder named."),
    ] = False,
    keep_newest: Annotated[
        bool,
        typer.Option("--keep-newest", help="With --in-place, change only each run's older steps."),
    ] = False,
    drop: Drop = None,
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
    **shared: Any,
) -> Report:
    """Write a smaller copy. Nothing is lost unless an option asks for it."""
    if (more or keep_newest) and not in_place:
        extra = "more than two paths need" if more else "--keep-newest needs"
        raise UsageError(f"{extra} --in-place", "See `tensorkeep shrink --help`")
    if in_place and output is not None:
        raise UsageError("--in-place replaces the files themselves", "Leave out -o")
    options: dict[str, Any] = {
        "drop": drop or (),
        "only": only or (),
        "drop_scratch": drop_scratch,
        "drop_optimizer": drop_optimizer,
        "dedupe": dedupe,
        "dtype": dtype,
    }
    if in_place:
        paths = [path for path in (src, dst, *(more or ())) if path is not None]
        return tensorkeep.shrink_in_place(paths, keep_newest=keep_newest, **options, **shared)
    dst = destination(output, dst) if output or not shared["dry_run"] else dst
    return tensorkeep.shrink(src, dst, **options, **shared)


@examples(
    "tensorkeep convert pytorch_model.bin -o model.safetensors",
    "tensorkeep convert last.ckpt -o weights.pt --key state_dict --strip-prefix model.",
    "tensorkeep convert runs/sft -o release/ --step best",
    "tensorkeep convert step-5000/ -o hub/ --key model --dtype bfloat16 --max-shard-size 5GB",
)
@prints_report("Converting", force=_REPLACING)
def convert(
    src: Src,
    dst: Dst = None,
    output: Output = None,
    step: Annotated[
        str | None,
        typer.Option(metavar="latest|best|N", help="Export the weights of this step of a run."),
    ] = None,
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
        typer.Option(metavar="FORMAT", help="pt, safetensors or dcp, where DST does not tell."),
    ] = None,
    **shared: Any,
) -> Report:
    """Write any checkpoint as a .pt or .safetensors file or folder. Modules become state dicts."""
    return tensorkeep.convert(
        src,
        destination(output, dst),
        step=int(step) if step and step.isdecimal() else step,  # type: ignore[arg-type]
        key=key,
        strip_prefix=strip_prefix or (),
        drop=drop or (),
        rename=renames(rename, rename_regex),
        dtype=dtype,
        max_shard_size=max_shard_size,
        to=to,  # type: ignore[arg-type]
        **shared,
    )


@examples(
    "tensorkeep edit last.ckpt -o new.ckpt --rename model.encoder=model.backbone",
    r"tensorkeep edit model.pt -o new.pt --rename-regex 'layer(\d+)\.=layers.\1.'",
    "tensorkeep edit last.ckpt -o new.ckpt --set epoch=0 --set 'optimizer.param_groups.*.lr=1e-4'",
    "tensorkeep edit model.pt -o new.pt --drop head --add 'head=other.ckpt#model.head'",
)
@prints_report("Editing", force=_REPLACING)
def edit(
    src: Src,
    dst: Dst = None,
    output: Output = None,
    rename: Rename = None,
    rename_regex: RenameRegex = None,
    values: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="PATH=VALUE",
            help="Replace a plain value. VALUE is a Python literal, or else text. May be repeated.",
        ),
    ] = None,
    drop: Drop = None,
    add: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH=FILE[#KEY]",
            help="Put another checkpoint, or one branch of it, at PATH. May be repeated.",
        ),
    ] = None,
    **shared: Any,
) -> Report:
    """Rename, set, drop or add parts of a checkpoint, without loading it."""
    return tensorkeep.edit(
        src,
        destination(output, dst) if output or not shared["dry_run"] else dst,
        rename=renames(rename, rename_regex),
        set={
            path: text if path.startswith("__metadata__.") else _literal(text)
            for path, text in pairs("--set", values).items()
        },
        drop=drop or (),
        add=pairs("--add", add),
        **shared,
    )


def _literal(text: str) -> object:
    try:
        return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return _JSON_WORDS.get(text, text)


@examples(
    "tensorkeep average run/step-*.pt --key model -o soup.pt",
    "tensorkeep average base.safetensors tuned.bin --weights 0.3,0.7 -o merged.safetensors",
)
@prints_report("Averaging", force=_REPLACING)
def average(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SRC...", help="Checkpoints of one model, in any formats."),
    ],
    output: Output = None,
    weights: Annotated[
        str | None,
        typer.Option(metavar="W,W,...", help="One for each SRC. They are divided by their sum."),
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="PATH", help="Average this branch of whichever has it.")
    ] = None,
    **shared: Any,
) -> Report:
    """Write the mean of the weights of several checkpoints."""
    try:
        numbers = None if weights is None else [float(word) for word in weights.split(",")]
    except ValueError:
        raise UsageError(f"--weights takes numbers such as 0.3,0.7, not {weights!r}") from None
    return tensorkeep.average(sources, destination(output), weights=numbers, key=key, **shared)


@examples(
    "tensorkeep delta base/ tuned/ -o tuned.delta.pt",
    "tensorkeep delta step-100.pt step-101.pt -o s3://bucket/run/delta-101.pt",
)
@prints_report("Coding", force="replacing DST")
def delta(
    base: Annotated[str, typer.Argument(metavar="BASE", help="What the receiver has.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="What the receiver is to get.")],
    output: Output = None,
    **shared: Any,
) -> Report:
    """Store a checkpoint as its difference from another, in a .pt file, with nothing lost."""
    return tensorkeep.delta(base, new, destination(output), **shared)


@examples(
    "tensorkeep apply base/ tuned.delta.pt -o tuned/",
    "tensorkeep apply base/ lora/ -o merged/ --scale 0.5",
)
@prints_report("Applying", force=_REPLACING)
def apply(
    base: Annotated[str, typer.Argument(metavar="BASE", help="A checkpoint or a model's folder.")],
    change: Annotated[str, typer.Argument(metavar="CHANGE", help="A delta, or a PEFT adapter.")],
    output: Output = None,
    scale: Annotated[
        float, typer.Option(metavar="NUMBER", help="Multiplies what an adapter adds.")
    ] = 1.0,
    **shared: Any,
) -> Report:
    """Write a base with a delta applied, or with an adapter merged in."""
    return tensorkeep.apply(base, change, destination(output), scale=scale, **shared)


@examples(
    "tensorkeep recover truncated.pt -o rescued.pt",
    "tensorkeep recover partial.safetensors -o rescued.pt --json",
)
@prints_report("Recovering", force="replacing DST, which is never SRC")
def recover(
    src: Annotated[str, typer.Argument(metavar="SRC", help="The damaged checkpoint.")],
    dst: Dst = None,
    output: Output = None,
    **shared: Any,
) -> Report:
    """Save the intact tensors of a truncated or damaged file.

    Each lost tensor is listed, and becomes a meta tensor. Exit status 1 if any is lost or in doubt.
    """
    return tensorkeep.recover(src, destination(output, dst), **shared)


@examples(
    "tensorkeep archive runs/sft -o run.tka",
    "tensorkeep archive runs/sft -o run.tka --add --remove --keep-last 2",
    "tensorkeep inspect run.tka/checkpoint-500/optimizer.pt",
)
@prints_report(
    "Archiving", force="replacing DST, or with --add, to losing earlier versions of changed files"
)
def archive(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The run to store.")],
    dst: Dst = None,
    output: Output = None,
    add: Annotated[
        bool, typer.Option("--add", help="Add to DST. What it holds is not coded again.")
    ] = False,
    remove: Annotated[
        bool,
        typer.Option("--remove", help="Delete each original once it is decoded and compared."),
    ] = False,
    keep_last: Annotated[
        int,
        typer.Option(
            metavar="N",
            help="Leave alone the newest N steps, and all that a running job needs.",
            show_default=False,
        ),
    ] = 0,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave alone the paths that match. May be repeated."),
    ] = None,
    **shared: Any,
) -> Report:
    """Store a folder in one smaller file, with nothing lost.

    Equal tensors are stored once, and the others against the neighbouring checkpoint. A path goes
    on inside the archive. Exit status 1 if a file changed meanwhile, and so was left alone.
    """
    dst = destination(output, dst)
    return tensorkeep.archive(
        folder, dst, add=add, remove=remove, keep_last=keep_last, exclude=exclude or (), **shared
    )


@examples(
    "tensorkeep extract run.tka -o runs/sft",
    "tensorkeep extract run.tka -o . --only checkpoint-500 --only '*.json'",
)
@prints_report("Extracting", force="replacing files of the same names in DST")
def extract(
    archive: Annotated[
        str, typer.Argument(metavar="ARCHIVE", help="A file that `tensorkeep archive` wrote.")
    ],
    dst: Dst = None,
    output: Output = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            "--only",
            metavar="PATTERN",
            help="Extract only the files and folders that match. May be repeated.",
            show_default=False,
        ),
    ] = None,
    **shared: Any,
) -> Report:
    """Give back the files of an archive, with their modes and times.

    From a damaged archive, all intact files are saved and the others listed, with exit status 1.
    """
    return tensorkeep.extract(archive, destination(output, dst), only=only or (), **shared)
