"""Runs jobs on all cores, and takes their results in order, with few in flight at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from tensorkeep.files import threads
from tensorkeep.files.threads import Workers

Result = TypeVar("Result")
_MOST_WORKERS = 16  # each needs up to 20 MiB


class Pipeline:
    """Leaving its `with` block finishes all jobs, or after an error, drops them."""

    def __init__(self, workers: int = 0, most: int = _MOST_WORKERS) -> None:
        self._wanted = min(max(workers, threads.cores()), most)
        self._workers = Workers(self._wanted)
        self._in_flight: deque[tuple[Callable[[], Any], Callable[[Any], None]]] = deque()
        # Once glibc has seen a large block freed, it keeps that much for reuse. Otherwise each of
        # numpy's temporary arrays would be fresh pages, which doubles the time.
        np.empty(6 << 20, np.uint8)

    def submit(self, job: Callable[[], Result], then: Callable[[Result], None]) -> None:
        """`job` runs on any thread, and `then` on this one, after those of all earlier jobs."""
        self.wait_until(self._has_room)
        self._in_flight.append((self._workers.submit(job).result, then))

    def results(self, jobs: Iterable[Callable[[], Result]]) -> Iterator[Result]:
        ready: deque[Result] = deque()
        for job in jobs:
            self.submit(job, ready.append)
            while ready:
                yield ready.popleft()
        while self._in_flight:
            yield self._in_flight.popleft()[0]()

    def after_those(self, then: Callable[[], None]) -> None:
        """Call `then` on this thread when all jobs so far are finished."""
        self.wait_until(self._has_room)
        self._in_flight.append((lambda: None, lambda _: then()))

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Finish jobs until `condition` holds or none is left."""
        while self._in_flight and not condition():
            result, then = self._in_flight.popleft()
            then(result())

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if failure:
            self._workers.abandon(failure)
            return
        with self._workers:
            self.wait_until(lambda: False)

    def _has_room(self) -> bool:
        return len(self._in_flight) < self._wanted + 8
