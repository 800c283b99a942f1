"""All our threads. No call returns or raises while one of its threads runs.

The exceptions are a background save, and the closing of a large file that was replaced. Threads use
memory and files that the caller frees next, and `fork` is only safe without them. Ctrl-C can strike
between any two lines of the main thread, so a wait for threads survives it, and their state is only
ever changed in one step. `threading` and `concurrent.futures` promise neither: an interrupted
`Thread.start` loses its thread, and an interrupted `join` takes it for finished.

Python cannot guard the few instructions that lead into that wait. In case a second Ctrl-C hits
those, the threads hold their callers' frames, and so the memory that they are using.
"""

from __future__ import annotations

import _thread
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


def cores() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_all(jobs: Iterable[Callable[[], object]], threads: int) -> None:
    """Run `jobs` on up to `threads` threads, this one included. The first failure stops them."""
    queue = deque(jobs)
    if threads < 2 or len(queue) < 2:
        for job in queue:
            job()
        return

    def work() -> None:
        try:
            while True:
                try:
                    job = queue.popleft()
                except IndexError:
                    return
                job()
        finally:
            queue.clear()

    with Workers(threads - 1) as workers:
        try:
            for _ in range(min(threads, len(queue)) - 1):
                workers.submit(work)
            work()
        finally:
            queue.clear()
        workers.finish()  # Ctrl-C could skip `__exit__` if it came just then


class Task(Generic[Result]):
    """A job that was given to `Workers`."""

    def __init__(self, job: Callable[[], Result], workers: Workers) -> None:
        self._job, self._workers = job, workers
        self._outcome: list[Result | BaseException] = []

    @property
    def has_succeeded(self) -> bool:
        return bool(self._outcome) and not isinstance(self._outcome[0], BaseException)

    def result(self) -> Result:
        """Wait for the job. Raises its failure, or the one for which it was dropped."""
        while not self._outcome:
            self._workers._news.get()
        if isinstance(outcome := self._outcome[0], BaseException):
            raise outcome
        return outcome

    def _run(self, failures: list[BaseException]) -> None:
        try:
            self._outcome.append(failures[0] if failures else self._job())
        except BaseException as failure:
            failures.append(failure)
            self._outcome.append(failure)
        del self._job  # and the memory that it holds


class Workers:
    """Up to `most` threads, which begin jobs in order. Use it from one thread, in a `with` block.

    After a failure, of a job or of the block, the jobs that have not begun are dropped.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._tasks: SimpleQueue[Task[Any] | None] = SimpleQueue()  # None ends the threads
        self._news: SimpleQueue[None] = SimpleQueue()  # that a job or a thread has ended
        self._started: list[int] = []
        self._ended: list[int] = []
        self._failures: list[BaseException] = []
        self._callers: object = None

    def submit(self, job: Callable[[], Result]) -> Task[Result]:
        """The job runs at once on this thread if no other can be had, as while Python exits."""
        if len(self._started) - len(self._ended) < self._most:
            arguments = (self._work, self._tasks)
            with suppress(RuntimeError):
                # In one call of C code, so that no thread is started and not recorded.
                self._started += map(_thread.start_new_thread, [copy_context().run], [arguments])
        task = Task(job, self)
        if len(self._started) > len(self._ended):
            self._tasks.put(task)
        else:
            task._run(self._failures)
            task.result()
        return task

    def finish(self) -> None:
        """Wait for all jobs, end the threads, and raise the first failure. More jobs may follow."""
        self._end_threads()
        if self._failures:
            raise self._failures[0]

    def end_when_idle(self) -> None:
        """For jobs that outlive their call, as a background save does. `finish` still waits."""
        for _ in range(self._most):
            self._tasks.put(None)

    def abandon(self, failure: BaseException) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        self._failures.append(failure)
        self._end_threads()

    def __enter__(self) -> Workers:
        self._callers = sys._getframe(1)
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        try:
            if failure is None:
                self.finish()
            else:
                self.abandon(failure)
        finally:
            if len(self._ended) == len(self._started):
                self._callers = None

    def _end_threads(self) -> None:
        interruption = None
        while True:
            try:
                while len(self._ended) < len(self._started):
                    self._tasks.put(None)
                    self._news.get()
                self._tasks = SimpleQueue()
                break
            except BaseException as error:  # from a signal's handler
                interruption = error
                self._failures += [error]
        if interruption:
            raise interruption

    def _work(self, tasks: SimpleQueue[Task[Any] | None]) -> None:
        try:
            for task in iter(tasks.get, None):
                task._run(self._failures)
                self._news.put(None)
        finally:
            # If a job asked for `current_thread()`, Python before 3.13 would list it for ever.
            threading._active.pop(_thread.get_ident(), None)  # type: ignore[attr-defined]
            self._ended.append(_thread.get_ident())
            self._news.put(None)
