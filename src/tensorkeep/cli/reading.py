"""The commands that only read checkpoints."""

from __future__ import annotations

from contextlib import closing
from typing import Annotated, Any

import typer

import tensorkeep
from tensorkeep.cli.options import (
    Json,
    StorageOption,
    consent,
    examples,
    prints_report,
    storage_options,
)
from tensorkeep.cli.output import (
    DONE,
    FAILURES,
    print_aside,
    print_json,
    print_report,
    progress_bar,
    report_failure,
    status_of,
)
from tensorkeep.core.report import Report
from tensorkeep.errors import UsageError
from tensorkeep.files import places

ForcePage = Annotated[bool, consent("replacing a PAGE that tensorkeep did not write")]
_PAGE_SIGNATURE = b'<meta name="generator" content="tensorkeep '


@examples(
    "tensorkeep inspect model.pt",
    "tensorkeep inspect model.pt --depth 2",
    "tensorkeep inspect model.pt --stats",
    "tensorkeep inspect model.pt '*.attn.*' epoch",
)
@prints_report("Measuring")
def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file, folder or URL.")],
    patterns: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATTERN...]", help="List only the paths that these match."),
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
    **shared: Any,
) -> Report:
    """List the tensors, values and classes in a checkpoint."""
    return tensorkeep.inspect(
        file, patterns or (), depth=depth, fold=not everything, stats=stats, **shared
    )


@examples(
    "tensorkeep explain model.pt",
    "tensorkeep explain model.pt --html why.html",
    "tensorkeep explain runs/",
    "tensorkeep explain s3://bucket/run/last.ckpt --json",
)
@prints_report("Comparing copies")
def explain(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file, folder, archive or URL.")],
    html: Annotated[
        str | None,
        typer.Option("--html", metavar="PAGE", help="Also write a page with a treemap to explore."),
    ] = None,
    force: ForcePage = False,
    **shared: Any,
) -> Report:
    """Say why a checkpoint or a folder of them is big, and how to make it smaller."""
    page = _checked_page(html, file, force, shared["storage_options"])
    return _with_page(tensorkeep.explain(file, **shared), page)


@examples(
    "tensorkeep diff model.pt small.pt",
    "tensorkeep diff last.ckpt model.safetensors --key state_dict --ignore-sharing",
    "tensorkeep diff model.pt bf16.pt --ignore-dtype --rtol 0.004",
)
@prints_report("Comparing")
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint of any format.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The one to compare it with.")],
    rtol: Annotated[float, typer.Option(help="Allow elements to be RTOL * |b| apart.")] = 0.0,
    atol: Annotated[float, typer.Option(help="Allow elements to be a further ATOL apart.")] = 0.0,
    key: Annotated[
        str | None, typer.Option(metavar="PATH", help="Compare this branch of whichever has it.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Compare only these paths. May be repeated."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave these paths out. May be repeated."),
    ] = None,
    tensors_only: Annotated[
        bool, typer.Option("--tensors-only", help="Leave out plain values and classes.")
    ] = False,
    ignore_dtype: Annotated[
        bool, typer.Option("--ignore-dtype", help="Judge tensors by their values alone.")
    ] = False,
    ignore_sharing: Annotated[
        bool, typer.Option("--ignore-sharing", help="Let tied tensors equal copies.")
    ] = False,
    **shared: Any,
) -> Report:
    """Tell whether two checkpoints hold the same thing, across formats.

    Compares paths, dtypes, shapes, sharing, plain values and every element. Exit status 1 means
    that they differ.
    """
    return tensorkeep.diff(
        a,
        b,
        rtol=rtol,
        atol=atol,
        key=key,
        only=only or (),
        ignore=ignore or (),
        tensors_only=tensors_only,
        ignore_dtype=ignore_dtype,
        ignore_sharing=ignore_sharing,
        **shared,
    )


@examples(
    "tensorkeep history runs/baseline",
    "tensorkeep history run.tka --html norms.html",
    "tensorkeep history runs/baseline '*.attn.*'",
)
@prints_report("Measuring")
def history(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, archive or URL.")],
    patterns: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATTERN...]", help="Follow only the weights that these match."),
    ] = None,
    html: Annotated[
        str | None,
        typer.Option("--html", metavar="PAGE", help="Also plot each layer's change and norm."),
    ] = None,
    force: ForcePage = False,
    **shared: Any,
) -> Report:
    """Show each layer's norm over a run, and name the first step and layer that went wrong.

    Exit status 1 means that one did, or that a checkpoint could not be read.
    """
    page = _checked_page(html, run, force, shared["storage_options"])
    return _with_page(tensorkeep.history(run, patterns or (), **shared), page)


@examples(
    "tensorkeep verify model.pt",
    "tensorkeep verify runs/",
    "tensorkeep verify checkpoints/*.pt --finite",
    "tensorkeep verify download.ckpt --safe --allow my.Config",
)
def verify(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Checkpoints, or folders or archives of them."),
    ],
    finite: Annotated[
        bool, typer.Option("--finite", help="Also look for NaN and infinity.")
    ] = False,
    safe: Annotated[
        bool, typer.Option("--safe", help="Also fail if unpickling would run more than plain data.")
    ] = False,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A dotted name that --safe accepts. May be repeated."),
    ] = None,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Read all of each checkpoint, and name whatever is damaged.

    Checks structure, bounds and, where the format has them, checksums. Goes on after a bad file,
    and exits with the worst status.
    """
    options, worst = storage_options(storage_option), DONE
    results: list[dict[str, Any]] = []
    for file in files:
        try:
            with progress_bar(f"Checking {places.name_of(file)}") as progress:
                report = tensorkeep.verify(
                    file,
                    finite=finite,
                    safe=safe,
                    allow=allow or (),
                    progress=progress,
                    storage_options=options,
                )
        except FAILURES as error:
            failure = report_failure(error, [file])
            status = failure["status"]
            results.append({"file": places.name_of(file), "ok": False, "error": failure})
        else:
            status = status_of(report)
            results.append(report.to_dict())
            if not as_json:
                print_report(report)
        worst = max(worst, status)
    if as_json:
        print_json({"ok": worst == DONE, "files": results})
    raise typer.Exit(worst)


def _checked_page(
    html: str | None, subject: str, force: bool, options: places.StorageOptions
) -> str | None:
    """Where `--html` writes. Raises if that would replace what is not ours."""
    page = places.resolve(html, options)
    if page is None or not places.exists(page):
        return page
    if places.same_file(places.resolve(subject, options), page):
        raise UsageError("--html names the checkpoint itself", "Give the page another name")
    if not force and not _is_page_or_empty(page):
        raise UsageError(
            "it exists, and is not a page that tensorkeep wrote",
            "Give the page another name. With --force, what this file holds is lost",
            file=places.name_of(page),
        )
    return page


def _with_page(
    report: tensorkeep.ExplainReport | tensorkeep.HistoryReport, page: str | None
) -> Report:
    if page is not None:
        with places.open_sink(page) as sink:
            sink.write(memoryview(report.to_html().encode()))
        print_aside(f"Wrote {places.name_of(page)}")
    return report


def _is_page_or_empty(page: str) -> bool:
    with closing(places.open_source(page)) as source:
        return not source.size or _PAGE_SIGNATURE in source.peek(0, 512)
