"""Checks what `Checkpointer.save` is given."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from inspect import signature
from numbers import Real
from operator import index
from typing import Any

from tensorkeep.api.save import save
from tensorkeep.errors import UsageError
from tensorkeep.training.stores.stateful import has_state

Metrics = Mapping[str, Any] | None
_SAVE_OPTIONS = frozenset(signature(save).parameters) - {"obj", "f"}


def checked_metrics(metrics: Metrics, ranked_by: str | None) -> dict[str, Any]:
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f"metrics is a dict of names and numbers, not {metrics!r:.80}")
    plain: dict[str, Any] = _plain(metrics or {})
    if not isinstance(ranked := plain.get(ranked_by or ""), Real | None):
        raise UsageError(f"the metric {ranked_by!r} is not one number: {ranked!r}")
    return plain


def options_of_save(given: Mapping[str, Any]) -> list[str]:
    """The names that seem to be meant for `tensorkeep.save`."""
    return [name for name, value in given.items() if _is_option(name, value)]


def _is_option(name: str, value: Any) -> bool:
    if name not in _SAVE_OPTIONS or has_state(value):
        return False
    # These are also ordinary words for parts of a run, so only the option's own values count.
    if name in ("target", "arrays"):
        return isinstance(value, str)
    return name != "progress" or isinstance(value, bool) or callable(value)


def checked_step(step: Any) -> int:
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
