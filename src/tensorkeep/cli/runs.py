"""The commands that work on the steps of a run."""

from __future__ import annotations

from typing import Annotated, Any

import typer

import tensorkeep
from tensorkeep.cli.options import (
    DryRun,
    Json,
    StorageOption,
    consent,
    examples,
    prints_report,
    storage_options,
)
from tensorkeep.cli.output import (
    finish,
    print_json,
    print_path,
    print_report,
    progress_bar,
)
from tensorkeep.core.report import Report
from tensorkeep.errors import UsageError
from tensorkeep.files import places

RunPath = Annotated[
    str, typer.Argument(metavar="RUN", help="A trainer's folder, or an archive: a path or URL.")
]


def _count(description: str) -> Any:
    return typer.Option(metavar="N", help=description)


@examples("tensorkeep list out/", "tensorkeep list run.tka", "tensorkeep list out/ --verify")
@prints_report("Checking")
def list(
    run: RunPath,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read each step in full, for damage and NaN.")
    ] = False,
    **shared: Any,
) -> Report:
    """Show the steps of a run or an archive, with their size and status."""
    from tensorkeep.tools.steps import list_run

    return list_run(run, verify=verify, **shared)


@examples('python train.py --resume "$(tensorkeep latest out/)"')
def latest(run: RunPath, as_json: Json = False, storage_option: StorageOption = None) -> None:
    """Print the newest step that is finished, sound and finite.

    Prints nothing if no step was ever finished, and fails if all finished steps are damaged.
    """
    options = storage_options(storage_option)
    with progress_bar("Checking") as progress:
        path = tensorkeep.latest(run, progress=progress, storage_options=options)
    if as_json:
        print_json({"path": path and places.name_of(path)})
    elif path:
        print_path(places.name_of(path))


@examples(
    "tensorkeep prune out/ --keep-last 3",
    "tensorkeep prune out/ --keep-last 3 --keep-every 1000 --force",
    "tensorkeep prune out/ --keep-optimizer 1 --force",
)
def prune(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A trainer's folder: a path or URL.")],
    keep_last: Annotated[int | None, _count("Delete all but the newest N steps.")] = None,
    keep_every: Annotated[int | None, _count("Spare steps that are multiples of N.")] = None,
    keep_optimizer: Annotated[
        int | None, _count("Keep optimizer state only in the newest N steps.")
    ] = None,
    dry_run: DryRun = False,
    force: Annotated[bool, consent("losing the steps and optimizer state in the plan")] = False,
    as_json: Json = False,
    storage_option: StorageOption = None,
) -> None:
    """Delete the older steps of a run, or only their optimizer state.

    The best step stays, and so does the last that can be resumed, which is read in full first.
    Without --force, it shows its plan and deletes nothing.
    """
    with progress_bar("Checking") as progress:
        report = tensorkeep.prune(
            run,
            keep_last=keep_last,
            keep_every=keep_every,
            keep_optimizer=keep_optimizer,
            dry_run=dry_run or not force,
            force=force,
            progress=progress,
            storage_options=storage_options(storage_option),
        )
    if not (force or dry_run) and any(step.action != "keep" for step in report.steps):
        if not as_json:
            print_report(report)
        raise UsageError("nothing was deleted", "To carry out this plan, add --force")
    finish(report, as_json)
