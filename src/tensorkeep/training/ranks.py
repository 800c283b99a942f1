"""The processes that keep one run's checkpoints together. Without a process group there is one."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from tensorkeep.distributed.objects import timeout_of

_T = TypeVar("_T")


class _Outcome(NamedTuple):
    """Rank 0's last message in `lead`: what it decided, or what it raised."""

    value: Any
    failure: Exception | None


class Ranks:
    """Its methods are collectives: every rank calls them, in the same order.

    There is a group for each thread, so that no collective of ours can meet one of another's.
    `gather` and `all_or_none` are for the training thread. The rest use `storage_group`, and are
    for the background thread, or for the training thread while no save is in flight.
    """

    def __init__(self) -> None:
        self.rank, self.count = 0, 1
        self.storage_group: Any = None
        self._training_group: Any = None
        self._world: object = None

    def join(self) -> None:
        """Follow the default process group, which may come and go while a Checkpointer lives."""
        world = dist.group.WORLD if dist.is_available() else None
        if world is self._world:
            return
        self._world = world
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if world else (0, 1)
        self._training_group, self.storage_group = (
            dist.new_group(backend="gloo", timeout=timeout_of(world)) if self.count > 1 else None
            for _ in range(2)
        )

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, in order of rank."""
        self.join()
        return self._gather(value, self._training_group)

    def gather_in_background(self, value: _T) -> list[_T]:
        return self._gather(value, self.storage_group)

    @contextmanager
    def all_or_none(self, *, in_background: bool = False) -> Iterator[None]:
        """If one rank fails, all raise. Otherwise the others would wait for it for ever."""
        gather = self.gather_in_background if in_background else self.gather
        try:
            yield
        except Exception as error:
            gather(self._sendable(error))
            raise
        _raise_first(gather(None))

    def lead(self, decide: Callable[[], _T]) -> _T:
        """Rank 0's decision or its error, on every rank, since each may see other files.

        While rank 0 decides, the others run the tasks that it hands out with `share`.
        """
        if self.rank == 0:
            try:
                value = decide()
            except Exception as error:
                self._scatter([_Outcome(None, self._sendable(error))] * self.count)
                raise
            self._scatter([_Outcome(value, None)] * self.count)
            return value
        while not isinstance(message := self._scatter(None), _Outcome):
            self._attempt(message)
        _raise_first([message.failure])
        return message.value  # type: ignore[no-any-return]

    def share(self, tasks: Sequence[Callable[[], None]]) -> None:
        """On rank 0, within `lead`: pickle one task to each rank, and raise the first error."""
        _raise_first(self._attempt(self._scatter(list(tasks))))

    def _attempt(self, task: Callable[[], None]) -> list[Exception | None]:
        failure = None
        try:
            task()
        except Exception as error:
            failure = self._sendable(error)
        return self.gather_in_background(failure)

    def _gather(self, value: _T, group: Any) -> list[_T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group)
        return values

    def _scatter(self, messages: list[Any] | None) -> Any:
        received = [messages[0] if messages else None]
        if self.count > 1:
            dist.scatter_object_list(received, messages, src=0, group=self.storage_group)
        return received[0]

    def _sendable(self, error: Exception) -> Exception:
        if self.count == 1:
            return error
        with suppress(Exception):
            copy: Exception = pickle.loads(pickle.dumps(error))
            copy.__notes__ = [f"It was raised on rank {self.rank}."]  # type: ignore[attr-defined, unused-ignore]
            return copy
        return RuntimeError(f"on rank {self.rank}, {error!r}")


def _raise_first(failures: Sequence[Exception | None]) -> None:
    for failure in failures:
        if failure is not None:
            raise failure
