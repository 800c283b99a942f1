"""`Checkpointer`: saves a run as it goes, and resumes it exactly."""

from __future__ import annotations

import signal
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Real
from operator import index
from typing import Any, Literal, TypeVar

from tensorkeep.errors import (
    MismatchError,
    TensorkeepWarning,
    UsageError,
    about,
    listing,
    printable,
)
from tensorkeep.files.places import Path, StorageOptions, name_of
from tensorkeep.training import OWN_KEY
from tensorkeep.training.checkpointer import retention
from tensorkeep.training.checkpointer.background import Background
from tensorkeep.training.checkpointer.directory import RunDirectory
from tensorkeep.training.checkpointer.resume_point import choose
from tensorkeep.training.checkpointer.sigterm import Termination
from tensorkeep.training.reports import Restored
from tensorkeep.training.stores.base import Header
from tensorkeep.training.stores.registry import Stores
from tensorkeep.training.stores.stateful import has_state

Metrics = Mapping[str, Any] | None
_T = TypeVar("_T")


class Checkpointer:
    """Keeps the checkpoints of one run in a folder. Use it from one thread, on every rank.

    Args:
        keep_last: How many of the newest to keep. None keeps all.
        keep_best: How many of the best to keep as well.
        metric: The name, among the `metrics` of each save, that says which are best.
        mode: Whether the lowest value of it is best, or the highest.
        background: With False, `save` returns only once the checkpoint is durable.
        allow: Classes that the saved values and states may use, as for `load`.
        storage_options: For fsspec, if `directory` is a URL.
    """

    def __init__(
        self,
        directory: Path,
        *,
        keep_last: int | None = 3,
        keep_best: int = 0,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        background: bool = True,
        allow: Any = (),
        storage_options: StorageOptions = None,
    ) -> None:
        self._retention = retention.Retention(keep_last, keep_best, metric, mode)
        self._stores = Stores(allow, storage_options)
        self._directory = RunDirectory(directory, storage_options, self._stores.for_suffix)
        self._in_background = background
        self._background = Background()
        self._termination: Termination | None = None
        self._abandoned: set[int] | None = None  # from a restore until the next durable save
        self._saved_step: int | None = None
        self._doubts_metric = keep_best > 0  # until the first metrics show how it is spelled

    @property
    def directory(self) -> str:
        return self._directory.directory

    def save(self, step: int, metrics: Metrics = None, **objects: Any) -> None:
        """Copy the objects' state, the other values and the random state, and start writing them.

        It first waits for the write before, and raises its error if that failed.
        """
        self.wait()
        step, numbers = _checked_step(step), self._checked_metrics(metrics)
        if OWN_KEY in objects:
            raise UsageError(f"the name {OWN_KEY!r} is taken", "Save that value under another")
        stateful = {name: obj for name, obj in objects.items() if has_state(obj)}
        values = {name: obj for name, obj in objects.items() if name not in stateful}
        store = self._stores.for_writing()
        path = self._directory.path_for(step, store.suffix)
        serial, abandoned = self._decide(lambda: self._serial_for(step, path))
        header = Header(step, numbers, serial, abandoned, tuple(stateful))
        with about(name_of(path)):
            write = store.snapshot(path, header, stateful, values)

        def finish() -> None:
            with about(name_of(path)):
                write()
            self._abandoned = None
            if store.rank == 0:
                self._prune(path)

        self._background.start(finish)
        self._saved_step = step
        if not self._in_background:
            self.wait()

    def wait(self) -> None:
        """Return once the last save is durable, or raise what went wrong with it."""
        own = self._background.finish()
        failures = self._stores.for_writing().gather(own)
        if failure := own or next(filter(None, failures), None):
            self._saved_step = None
            raise failure

    def restore(self, step: int | Literal["best"] | None = None, **objects: Any) -> Restored | None:
        """Put a checkpoint back into `objects`, and the random state with it.

        By default that is the newest one that verifies, or None if nothing has been saved. After
        restoring an earlier `step`, or the "best", later steps may be saved again.
        """
        self.wait()
        objects = {name: obj for name, obj in objects.items() if obj is not None}
        if plain := [name for name, obj in objects.items() if not has_state(obj)]:
            raise UsageError(
                f"{listing(plain)} cannot be restored in place",
                "Plain values come back in the `values` of the result",
            )
        wanted = step if step in (None, "best") else _checked_step(step)
        chosen = self._decide(lambda: choose(self._directory, self._retention, wanted))
        if chosen is None:
            return None
        path, suffix, header, skipped, abandoned = chosen
        for cause in skipped.values():
            warnings.warn(f"skipped {cause}", TensorkeepWarning, stacklevel=2)
        with about(name_of(path)):
            if absent := [name for name in objects if name not in header.objects]:
                raise MismatchError(
                    f"it has no state for {listing(absent)}, but for "
                    f"{listing(header.objects) or 'nothing'}"
                )
            values = self._stores.for_suffix(suffix).restore(path, objects)
        self._abandoned, self._saved_step = abandoned, header.step
        return Restored(header.step, path, dict(header.metrics), values, tuple(skipped))

    def save_if_terminated(self, step: int, metrics: Metrics = None, **objects: Any) -> None:
        """Call this after every step. Once SIGTERM has come, it saves, waits and exits with 143.

        From the first call until `close`, SIGTERM no longer ends the process at once.
        """
        self._termination = self._termination or Termination()
        if not any(self._stores.for_writing().gather(self._termination.requested)):
            return
        self._termination.requested = False
        self.wait()
        if step != self._saved_step:
            self.save(step, metrics, **objects)
            self.wait()
        raise SystemExit(128 + signal.SIGTERM)

    def close(self) -> None:
        """Wait for the last save, free its buffers, and leave SIGTERM as it was."""
        try:
            self.wait()
        finally:
            self._release()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.close()
            return
        try:  # the other ranks may be anywhere, so do not wait to hear from them
            if unseen := self._background.finish():
                raise unseen
        finally:
            self._release()

    def __repr__(self) -> str:
        return f"<Checkpointer {printable(self._directory.name)}>"

    def _release(self) -> None:
        self._stores.close()
        termination, self._termination = self._termination, None
        if termination:
            termination.close()

    def _decide(self, decision: Callable[[], _T]) -> _T:
        """Rank 0's decision or its error, on every rank, since each may see other files."""
        store = self._stores.for_writing()
        outcome: Any = None
        if store.rank == 0:
            try:
                outcome = decision()
            except Exception as error:
                outcome = error
        outcome = store.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def _serial_for(self, step: int, path: str) -> tuple[int, tuple[int, ...]]:
        """The serial of a new checkpoint, and those that it abandons."""
        self._directory.make()
        entries = self._directory.entries()
        if any(entry.path == path and entry.is_foreign for entry in entries):
            raise UsageError(
                f"{name_of(path)} was not saved there by a Checkpointer", "Move it away"
            )
        headers = retention.ours(entries)
        left = retention.abandoned(headers) if self._abandoned is None else self._abandoned
        for entry, header in reversed(headers.items()):
            if entry.step >= step and header.serial not in left and entry.is_sound():
                raise UsageError(
                    f"step {step} cannot be saved, since {entry.name} is already there",
                    "Resume with restore(), go back with restore(step=...), or use another folder",
                )
        serials = [header.serial for header in headers.values()]
        return max(serials, default=0) + 1, tuple(sorted(left.intersection(serials)))

    def _prune(self, written: str) -> None:
        for entry in self._retention.surplus(retention.ours(self._directory.entries()), written):
            with suppress(FileNotFoundError):
                entry.store.delete(entry.path)

    def _checked_metrics(self, metrics: Metrics) -> dict[str, Any]:
        if not isinstance(metrics, Mapping | None):
            raise UsageError(f"metrics is a dict of names and numbers, not {metrics!r:.80}")
        plain: dict[str, Any] = _plain(metrics or {})
        ranked = plain.get(self._retention.metric or "")
        if plain and self._doubts_metric:
            self._doubts_metric = False
            if self._retention.metric not in plain:
                warnings.warn(
                    f"the metrics {listing(plain)} lack {self._retention.metric!r}, so this "
                    "checkpoint will not be kept as one of the best",
                    TensorkeepWarning,
                    stacklevel=3,
                )
        if not isinstance(ranked, Real | None):
            raise UsageError(f"the metric {self._retention.metric!r} is not one number: {ranked!r}")
        return plain


def _checked_step(step: Any) -> int:
    with suppress(TypeError):
        if index(step) >= 0:
            return index(step)
    raise UsageError(f"a step is a whole number from 0 up, not {step!r:.80}")


def _plain(metric: Any) -> Any:
    if hasattr(metric, "full_tensor"):  # a DTensor, of which this rank may have a partial sum
        metric = metric.full_tensor()
    if hasattr(metric, "tolist"):
        metric = metric.item() if all(count == 1 for count in metric.shape) else metric.tolist()
    if isinstance(metric, Mapping):
        return {str(name): _plain(value) for name, value in metric.items()}
    if isinstance(metric, list | tuple):
        return [_plain(value) for value in metric]
    if metric is None or type(metric) in (bool, int, float, str):
        return metric
    raise UsageError("metrics are numbers and text", f"Save {metric!r:.80} as a value of its own")
