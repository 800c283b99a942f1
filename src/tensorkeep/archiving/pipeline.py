"""Runs jobs on all cores, and takes their results in order, with few in flight at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

import numpy as np

from tensorkeep.files import threads

Result = TypeVar("Result")
_MOST_WORKERS = 16  # each needs up to 20 MiB


class Pipeline:
    """Leaving its `with` block finishes all jobs, or after an error, drops them."""

    def __init__(self, workers: int = 0) -> None:
        self._wanted = min(max(workers, threads.cores()), _MOST_WORKERS)
        self._waiting: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._in_flight: deque[tuple[Future[Any], Callable[[Any], None]]] = deque()
        self._workers: list[Thread] = []
        # Once glibc has seen a large block freed, it keeps that much for reuse. Otherwise each of
        # numpy's temporary arrays would be fresh pages, which doubles the time.
        np.empty(6 << 20, np.uint8)

    def submit(self, job: Callable[[], Result], then: Callable[[Result], None]) -> None:
        """`job` runs on any thread, and `then` on this one, after those of all earlier jobs."""
        if len(self._workers) < self._wanted and (worker := threads.start(self._work)):
            self._workers.append(worker)
        self.wait_until(self._has_room)
        future: Future[Result] = Future()
        self._in_flight.append((future, then))
        if self._workers:
            self._waiting.put((job, future))
        else:
            future.set_result(job())

    def results(self, jobs: Iterable[Callable[[], Result]]) -> Iterator[Result]:
        ready: deque[Result] = deque()
        for job in jobs:
            self.submit(job, ready.append)
            while ready:
                yield ready.popleft()
        while self._in_flight:
            yield self._in_flight.popleft()[0].result()

    def after_those(self, then: Callable[[], None]) -> None:
        """Call `then` on this thread when all jobs so far are finished."""
        self.wait_until(self._has_room)
        done: Future[None] = Future()
        done.set_result(None)
        self._in_flight.append((done, lambda _: then()))

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Finish jobs until `condition` holds or none is left."""
        while self._in_flight and not condition():
            future, then = self._in_flight.popleft()
            then(future.result())

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            self.wait_until(lambda: failure)
        finally:
            for future, _then in self._in_flight:
                future.cancel()
            for _worker in self._workers:
                self._waiting.put(None)
            for worker in self._workers:
                threads.join(worker)

    def _has_room(self) -> bool:
        return len(self._in_flight) < self._wanted + 8

    def _work(self) -> None:
        for job, future in iter(self._waiting.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
