"""One job at a time on another thread, whose failure is never lost."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress


class Background:
    def __init__(self) -> None:
        self._running: tuple[threading.Thread, threading.Event] | None = None
        self._owner = os.getpid()
        self._failures: list[tuple[int, BaseException]] = []
        weakref.finalize(self, _raise_unseen, self._failures)  # at the latest when Python exits

    def start(self, job: Callable[[], None]) -> None:
        """Run `job`, which must be the only one. It runs here if Python is already exiting."""
        done = threading.Event()

        def work() -> None:
            try:
                job()
            except BaseException as error:
                self._failures.append((os.getpid(), error))
            finally:
                done.set()

        # Not a daemon, so that exit waits for it; but exit looks for such threads only once.
        thread = threading.Thread(target=work, name="tensorkeep-checkpoint", daemon=False)
        if threading.main_thread().is_alive():
            with suppress(RuntimeError):
                thread.start()
                self._running, self._owner = (thread, done), os.getpid()
                return
        job()

    def finish(self) -> BaseException | None:
        """Wait for the job, and hand over its failure. A forked child has neither."""
        self.join()
        return _take(self._failures)

    def join(self) -> None:
        if self._running and self._owner == os.getpid():
            thread, done = self._running
            done.wait()  # after Ctrl-C in `join`, Python takes a running thread for finished
            thread.join()
        self._running = None


def _take(failures: list[tuple[int, BaseException]]) -> BaseException | None:
    process, failure = failures.pop() if failures else (None, None)
    return failure if process == os.getpid() else None


def _raise_unseen(failures: list[tuple[int, BaseException]]) -> None:
    if failure := _take(failures):
        raise RuntimeError("tensorkeep could not save the last checkpoint") from failure
