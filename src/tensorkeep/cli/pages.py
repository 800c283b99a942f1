"""`--html PAGE`, which replaces an earlier page but no other file."""

from __future__ import annotations

from contextlib import closing
from typing import Annotated

import typer

from tensorkeep.cli.output import print_aside
from tensorkeep.errors import UsageError
from tensorkeep.files import places
from tensorkeep.files.places import StorageOptions

ForcePage = Annotated[
    bool, typer.Option("--force", "-f", help="Replace PAGE even if tensorkeep did not write it.")
]
_SIGNATURE = b'<meta name="generator" content="tensorkeep '


def check_page(page: str | None, subject: str, force: bool, options: StorageOptions) -> None:
    if page is None or not places.exists(page, options):
        return
    if places.same_file(subject, page, options):
        raise UsageError("--html names the checkpoint itself", "Give the page another name")
    if not force and not _is_page_or_empty(page, options):
        raise UsageError(f"{places.name_of(page)} exists", "Pass --force to replace it")


def write_page(page: str, html: str, options: StorageOptions) -> None:
    with places.open_sink(page, storage_options=options) as sink:
        sink.write(memoryview(html.encode()))
    print_aside(f"Wrote {places.name_of(page)}")


def _is_page_or_empty(page: str, options: StorageOptions) -> bool:
    with closing(places.open_source(page, options)) as source:
        return not source.size or _SIGNATURE in source.peek(0, 512)
