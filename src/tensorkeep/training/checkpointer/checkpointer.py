"""`Checkpointer`: saves a run as it goes, and resumes it exactly."""

from __future__ import annotations

import builtins
import signal
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from inspect import signature
from numbers import Real
from operator import index
from typing import Any, Literal

from torch.optim import Optimizer

from tensorkeep.api.save import save
from tensorkeep.errors import (
    CorruptError,
    FormatError,
    TensorkeepWarning,
    UsageError,
    about,
    listing,
    printable,
)
from tensorkeep.files.places import Path, StorageOptions, name_of, resolve
from tensorkeep.frameworks.torch.accelerators import full_tensor
from tensorkeep.runs.header import Header
from tensorkeep.training import OWN_KEY
from tensorkeep.training.background import Background, Snapshots, Termination
from tensorkeep.training.checkpointer.directory import History, Resumption, RunDirectory, store_for
from tensorkeep.training.checkpointer.restoring import Restoring
from tensorkeep.training.checkpointer.retention import (
    Choice,
    Housekeeping,
    Retention,
    Wanted,
    choose,
)
from tensorkeep.training.checkpointer.state import (
    FrozenBase,
    LiveState,
    has_state,
    plain_loader_faults,
)
from tensorkeep.training.checkpointer.store import (
    NonFinite,
)
from tensorkeep.training.ranks import Ranks
from tensorkeep.training.reports import ListedCheckpoint, Restored, reported

_MOST_ATTEMPTS = 100  # at restoring beside a trainer that prunes
Metrics = Mapping[str, Any] | None
_SAVE_OPTIONS = frozenset(signature(save).parameters) - {"obj", "f"}
_KEPT = "The last finite checkpoint is kept, on top of keep_last"


class Checkpointer:
    """Keeps the checkpoints of one run in a folder. Use it from one thread, on every rank.

    Args:
        keep_last: How many of the newest to keep. None keeps all.
        keep_best: How many of the best to keep as well.
        metric: The name, among the `metrics` of each save, that says which are best.
        mode: Whether the lowest value of it is best, or the highest.
        background: With False, `save` returns only once the checkpoint is durable.
        trainable_only: Leave out the parameters that have been frozen all along, as a LoRA's base.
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
        trainable_only: bool = False,
        allow: Any = (),
        storage_options: StorageOptions = None,
    ) -> None:
        self._retention = Retention(keep_last, keep_best, metric, mode)
        self._ranks = Ranks()
        self._allow = allow
        self._snapshots = Snapshots()
        self._directory = RunDirectory(resolve(directory, storage_options), self._ranks)
        self._housekeeping = Housekeeping(self._directory, self._retention)
        self._base = FrozenBase(self._ranks) if trainable_only else None
        self._in_background = background
        self._background = Background()
        self._warnings = SaveWarnings(self._retention)
        self._termination: Termination | None = None
        self._resumption: Resumption | None = None  # from a restore until the next durable save
        self._saved_step: int | None = None

    @property
    def directory(self) -> str:
        return reported(self._directory.directory)

    def save(self, step: int, metrics: Metrics = None, **objects: Any) -> None:
        """Copy the objects' state, the other values and the random state, and start writing them.

        It first waits for the write before, and raises its error if that failed.
        """
        _warn(self._finish_save())
        step, numbers = _checked_step(step), _checked_metrics(metrics, self._retention.metric)
        if OWN_KEY in objects:
            raise UsageError(f"the name {OWN_KEY!r} is taken", "Save that value under another")
        if "storage_options" in objects:
            cause = "storage_options would be saved as a value, with any credentials in it"
            raise UsageError(cause, "Pass it to Checkpointer(), and not to save()")
        store = store_for("" if self._ranks.count > 1 else ".pt", self._ranks)
        path = self._directory.path_for(step, store.suffix)
        stateful = tuple(name for name, obj in objects.items() if has_state(obj))
        prepare = self._housekeeping.prepare
        header, usual_non_finite = self._ranks.lead(
            partial(prepare, path, step, numbers, stateful, self._resumption)
        )
        with about(name_of(path)):
            with self._ranks.all_or_none():
                live = LiveState.of(objects)
            if self._base:
                self._base.leave_out(live)
            write = store.snapshot(path, header, live, self._snapshots)

        def finish() -> None:
            with about(name_of(path)):
                self._warnings.note_weights(write(), usual_non_finite)
            self._resumption = None
            tidy = partial(self._housekeeping.finish, path, header)
            self._warnings.pending += self._ranks.lead(tidy)

        self._background.start(finish)
        self._saved_step = step
        later = [] if self._in_background else self._finish_save()
        about_call = self._warnings.about_call(header, objects)
        _warn([*plain_loader_faults(objects), *about_call, *later])

    def wait(self) -> None:
        """Return once the last save is durable, or raise what went wrong with it."""
        _warn(self._finish_save())

    def restore(
        self, step: int | Literal["best"] | None = None, *, strict: bool = True, **objects: Any
    ) -> Restored | None:
        """Put a checkpoint back into `objects` and the random state, or change none of them.

        By default that is the newest one that verifies, or None if nothing has been saved. After
        restoring an earlier `step`, or the "best", later steps may be saved again. With
        `strict=False`, what is missing on either side is reported and is no error.
        """
        _warn(self._finish_save())
        if has_state(strict):  # an object that was saved under this name
            objects["strict"], strict = strict, True
        given = {name: obj for name, obj in objects.items() if obj is not None}
        for fault in plain_loader_faults(given):
            raise UsageError(fault)
        if plain := [name for name, obj in given.items() if not has_state(obj)]:
            raise UsageError(
                f"{listing(plain)} cannot be restored in place",
                "Plain values come back in the `values` of the result",
            )
        wanted = step if step in (None, "best") else _checked_step(step)
        if (outcome := self._restore_with_retries(wanted, given, strict)) is None:
            if self._base:
                with self._ranks.all_or_none():
                    self._base.observe(given)
            return None
        choice, values, done = outcome
        self._resumption, self._saved_step = choice.resumption, choice.header.step
        if self._base:
            self._base.of_models.update(done.base)
        skipped = [f"skipped {cause}" for cause in choice.skipped.values()]
        _warn([*skipped, *choice.doubts, *done.warnings, *_omissions(choice, done, objects)])
        step, metrics = choice.header.step, dict(choice.header.metrics)
        passed_over = tuple(map(reported, choice.skipped))
        return Restored(step, reported(choice.path), metrics, values, passed_over, done.reports)

    def list(self) -> builtins.list[ListedCheckpoint]:
        """The checkpoints, oldest first. Their tensors are not read, and one rank may ask alone."""
        self._background.join()
        history = History(self._directory, afresh=True)
        _warn(f"not listed: {entry.damage}" for entry in history.entries if entry.damage)
        return [
            ListedCheckpoint(
                e.step, reported(e.path), dict(history.headers[e].metrics), history.is_abandoned(e)
            )
            for e in history.oldest_first()
            if not e.damage
        ]

    def save_if_terminated(self, step: int, metrics: Metrics = None, **objects: Any) -> None:
        """Call this after every step. Once SIGTERM has come, it saves, waits and exits with 143.

        From the first call until `close`, SIGTERM no longer ends the process at once.
        """
        self._termination = self._termination or Termination()
        if not any(self._ranks.gather(self._termination.requested)):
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
            _warn(self._finish_save())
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

    def _finish_save(self) -> builtins.list[str]:
        """Wait for the save in flight, raise its error, and return what it found to warn of."""
        own = self._background.finish()
        failures = self._ranks.gather(own)
        if failure := own or next(filter(None, failures), None):
            self._saved_step = None
            raise failure
        return self._warnings.take()

    def _restore_with_retries(
        self, wanted: Wanted, objects: dict[str, Any], strict: bool
    ) -> tuple[Choice, dict[str, Any], Restoring] | None:
        """Another process may be training in the folder, and prune what was about to be read."""
        for _ in range(_MOST_ATTEMPTS):
            try:
                choice = self._ranks.lead(partial(choose, self._directory, self._retention, wanted))
                if choice is None:
                    return None
                store = store_for(choice.suffix, self._ranks)
                with about(name_of(choice.path)):
                    values, done = store.restore(
                        choice.path, choice.header, objects, self._allow, strict=strict
                    )
                return choice, values, done
            except (FileNotFoundError, CorruptError, FormatError):
                if not self._ranks.lead(self._directory.has_changed):
                    raise
        raise UsageError(
            f"the checkpoints in {self._directory.name} are deleted faster than they can be read",
            "Give the run that saves there a larger keep_last",
        )

    def _release(self) -> None:
        self._snapshots.release()
        termination, self._termination = self._termination, None
        if termination:
            termination.close()


def _omissions(choice: Choice, done: Restoring, objects: dict[str, Any]) -> Iterable[str]:
    name = name_of(choice.path)
    if choice.header.dropped and any(isinstance(each, Optimizer) for each in objects.values()):
        yield f"the optimizer state in {name} was dropped to free disk, so it begins afresh"
    if done.absent:
        yield f"{name} has no state for {listing(done.absent)}, so that was left as it is"
    # A call without any object only asks for the step and the values.
    if objects and (left_out := [each for each in done.left_out if each not in objects]):
        yield (
            f"{name} also holds {listing(left_out)}, which restore() was not given. If that is "
            f"intended, say so with {left_out[0]}=None"
        )


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(printable(message), TensorkeepWarning, stacklevel=3)


def _checked_metrics(metrics: Metrics, ranked_by: str | None) -> dict[str, Any]:
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f"metrics is a dict of names and numbers, not {metrics!r:.80}")
    plain: dict[str, Any] = _plain(metrics or {})
    if not isinstance(ranked := plain.get(ranked_by or ""), Real | None):
        raise UsageError(f"the metric {ranked_by!r} is not one number: {ranked!r}")
    return plain


def _is_option(name: str, value: Any) -> bool:
    """Whether it seems to be meant as an option of `tensorkeep.save`."""
    if name not in _SAVE_OPTIONS or has_state(value):
        return False
    # These are also ordinary words for parts of a run, so only the option's own values count.
    if name in ("target", "arrays"):
        return isinstance(value, str)
    return name != "progress" or isinstance(value, bool) or callable(value)


def _checked_step(step: Any) -> int:
    with suppress(TypeError):
        if index(step) >= 0:
            return index(step)
    raise UsageError(f"a step is a whole number from 0 up, not {step!r:.80}")


def _plain(metric: Any) -> Any:
    if hasattr(metric, "full_tensor"):  # a DTensor, of which this rank may have a partial sum
        metric = full_tensor(metric)
    if hasattr(metric, "tolist"):
        metric = metric.item() if all(count == 1 for count in metric.shape) else metric.tolist()
    if isinstance(metric, Mapping):
        return {str(name): _plain(value) for name, value in metric.items()}
    if isinstance(metric, list | tuple):
        return [_plain(value) for value in metric]
    if metric is None or type(metric) in (bool, int, float, str):
        return metric
    raise UsageError("metrics are numbers and text", f"Save {metric!r:.80} as a value of its own")


class SaveWarnings:
    """What a save has to warn of. What the background finds is `pending` until the next call."""

    def __init__(self, retention: Retention) -> None:
        self.pending: list[str] = []
        self._retention = retention
        self._checks_metric = retention.keep_best > 0  # once, in case its name is misspelled
        self._masks: frozenset[str] = frozenset()  # tensors that were infinite from the start

    def about_call(self, header: Header, given: Mapping[str, Any]) -> Iterator[str]:
        if options := [name for name, value in given.items() if _is_option(name, value)]:
            yield (
                f"Checkpointer.save has none of the options of tensorkeep.save, so it stored "
                f"{listing(options)} among the values. If that is intended, use another name"
            )
        if header.metrics and self._checks_metric:
            self._checks_metric = False
            if self._retention.metric not in header.metrics:
                yield (
                    f"the metrics {listing(header.metrics)} lack {self._retention.metric!r}, so "
                    "this checkpoint will not be kept as one of the best"
                )
        for name in self._retention.non_finite_metrics(header):
            value = str(header.metrics[name]).replace("nan", "NaN")
            yield f"the metric {name!r} is {value} at step {header.step}. {_KEPT}"

    def note_weights(self, found: NonFinite, usual: int | None) -> None:
        if usual is None or found.count <= usual:
            self._masks = found.infinite
        if paths := sorted(found.nan | (found.infinite - self._masks)):
            self.pending.append(f"{listing(paths, 3)} held NaN or infinity when saved. {_KEPT}")

    def take(self) -> list[str]:
        taken, self.pending = self.pending, []
        return taken
