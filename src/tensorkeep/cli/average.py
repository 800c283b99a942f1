"""`tensorkeep average`."""

from typing import Annotated

import typer

from tensorkeep.cli import options
from tensorkeep.cli.output import finish, progress_bar
from tensorkeep.errors import UsageError

EXAMPLES = (
    "tensorkeep average run/step-*.pt --key model --output soup.pt",
    "tensorkeep average base.safetensors tuned.bin --weights 0.3,0.7 -o merged.safetensors",
)


def command(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SRC...", help="Checkpoints of one model, in any formats."),
    ],
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="DST", help="A .pt or .safetensors file, or a folder."
        ),
    ],
    weights: Annotated[
        str | None,
        typer.Option(metavar="W,W,...", help="One for each SRC. They are divided by their sum."),
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="PATH", help="Average this branch of whichever has it.")
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
    storage_option: options.StorageOption = None,
) -> None:
    """Write the mean of the weights of several checkpoints."""
    from tensorkeep.tools.average import average

    try:
        numbers = None if weights is None else [float(word) for word in weights.split(",")]
    except ValueError:
        raise UsageError(f"--weights takes numbers such as 0.3,0.7, not {weights!r}") from None
    with progress_bar("Averaging") as progress:
        report = average(
            sources,
            output,
            weights=numbers,
            key=key,
            force=force,
            progress=progress,
            storage_options=options.storage_options(storage_option),
        )
    finish(report, as_json)
