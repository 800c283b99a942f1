"""Reports go to stdout and all else to stderr, with colour and bars only on a terminal."""

from __future__ import annotations

import errno
import json
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from tensorkeep.core.report import Line, Report, Style, lines_of
from tensorkeep.errors import CorruptError, MismatchError, TensorkeepError, printable
from tensorkeep.files import urls

if TYPE_CHECKING:
    import rich.progress

    from tensorkeep.core.progress import Progress

DONE, DIFFERENT_OR_DAMAGED, WRONG_USAGE = 0, 1, 2
_BAR_DELAY = 0.3  # seconds of work before a bar appears
_READER_IS_GONE = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)
_ANSI: dict[Style, int] = {"heading": 1, "faint": 2, "bad": 31, "good": 32}
# What a user can cause. Anything else is a bug of ours, and deserves its traceback.
FAILURES = (TensorkeepError, OSError, ImportError, MemoryError)


def status_of(report: Report) -> int:
    """A report that has a verdict gives it under one of these names."""
    is_good = all(getattr(report, verdict, True) for verdict in ("ok", "same", "complete"))
    return DONE if is_good else DIFFERENT_OR_DAMAGED


def finish(report: Report, as_json: bool) -> NoReturn:
    """Print the report and end the command."""
    if as_json:
        print_json(report.to_dict())
    else:
        print_report(report)
    raise SystemExit(status_of(report))


def print_report(report: Report) -> None:
    _write(sys.stdout, list(lines_of(report)))


def print_json(data: object) -> None:
    _write(sys.stdout, [Line(json.dumps(data, indent=2, allow_nan=False))])


def print_path(path: str) -> None:
    """For a script to use, so only a terminal gets it with its control characters escaped."""
    sys.stdout.buffer.write(os.fsencode(f"{printable(path) if sys.stdout.isatty() else path}\n"))
    sys.stdout.flush()


def print_aside(text: str, style: Style = "plain") -> None:
    _write(sys.stderr, [Line(printable(text), style)])


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """What to pass as a tool's `progress`. The bar is gone when the block ends."""
    if not _is_terminal(sys.stderr):
        yield False
        return
    bar = _Bar(printable(label))
    try:
        yield bar.update
    finally:
        bar.close()


class _Bar:
    """Appears late, so that quick work neither flickers nor pays for importing Rich."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._due = time.monotonic() + _BAR_DELAY
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None

    def update(self, done: int, total: int) -> None:
        if time.monotonic() >= self._due:
            with self._lock:
                display = self._display or self._open(total)
                display.update(display.task_ids[0], completed=done, total=total)

    def close(self) -> None:
        if self._display:
            self._display.stop()

    def _open(self, total: int) -> rich.progress.Progress:
        from rich import console, progress

        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._display.add_task(self._label, total=total)
        self._display.start()
        return self._display


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _write(stream: TextIO, lines: list[Line]) -> None:
    coloured = _is_terminal(stream) and not os.environ.get("NO_COLOR")
    text = "".join(
        f"\x1b[{_ANSI[style]}m{text}\x1b[0m\n" if coloured and style in _ANSI else f"{text}\n"
        for text, style in lines
    )
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        if error.errno not in _READER_IS_GONE:
            raise
        # The reader has what it wanted, as `head` does. Python flushes again at exit.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        os.close(nowhere)


def report_failure(error: BaseException, arguments: Iterable[str]) -> dict[str, Any]:
    """Print the error, and return it as `--json` has it. It may quote a URL among `arguments`."""
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    given = (argument for argument in arguments if "://" in argument)
    message = urls.scrubbed(message, [secret for url in given for secret in urls.secrets_in(url)])
    print_aside(f"error: {message}", "bad")
    status = (
        DIFFERENT_OR_DAMAGED if isinstance(error, CorruptError | MismatchError) else WRONG_USAGE
    )
    return {"type": type(error).__name__, "message": message, "status": status}
