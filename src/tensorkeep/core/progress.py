"""Reports how many bytes of a long job are done."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Callback = Callable[[int, int], None]  # called with (bytes done, bytes in all), from any thread
Progress = bool | Callback
_current: ContextVar[Progress] = ContextVar("progress", default=False)


def reporting(progress: Progress) -> AbstractContextManager[None]:
    """A public function says once where its progress goes, and each `Meter` below reports there."""
    return nullcontext() if progress is _current.get() else _redirected(progress)


@contextmanager
def _redirected(progress: Progress) -> Iterator[None]:
    token = _current.set(progress)
    try:
        yield
    finally:
        _current.reset(token)


class Meter:
    """One stage of a job. Make it on the caller's thread, and advance it from any."""

    def __init__(self, total: int, label: str) -> None:
        self._report: Callback | None = None
        if total > 0 and (progress := _current.get()):
            self._report = _line_on_stderr(label) if progress is True else progress
            self._total, self._done, self._lock = total, 0, threading.Lock()

    def advance(self, count: int) -> None:
        if self._report and count:
            with self._lock:
                self._done = min(self._done + count, self._total)
                self._report(self._done, self._total)

    @contextmanager
    def part(self, size: int) -> Iterator[Progress]:
        """The meters in the block count as `size` bytes of this one, whatever their totals are."""
        counted = 0

        def report(done: int, total: int) -> None:
            nonlocal counted
            before, counted = counted, max(counted, size * done // total)
            self.advance(counted - before)

        try:
            with reporting(progress := report if self._report else False):
                yield progress
        finally:
            self.advance(size - counted)


def _line_on_stderr(label: str) -> Callback:
    shown = 0.0

    def report(done: int, total: int) -> None:
        nonlocal shown
        live = sys.stderr.isatty()
        if done == total or (live and time.monotonic() - shown > 0.1):
            shown = time.monotonic()
            line = f"{label}: {done / 1e6:,.1f} of {total / 1e6:,.1f} MB ({done / total:.0%})"
            sys.stderr.write(("\r" if live else "") + line + ("\n" if done == total else ""))
            sys.stderr.flush()

    return report
