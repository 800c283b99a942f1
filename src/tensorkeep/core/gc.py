"""Puts off the cycle collector's expensive passes during work that creates many objects."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_NEVER = (1 << 31) - 1
_FEW_BYTES = 64 << 10
_usual_thresholds: list[tuple[int, int, int]] = []  # while they are raised


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collect only the youngest generation, unless the program has other threads.

    With torch imported, one full collection costs as much as saving thousands of tensors. The
    thresholds belong to the whole process, so they are left alone if any other thread would notice.
    """
    if _usual_thresholds or threading.active_count() > 1:
        yield
        return
    _usual_thresholds.append(usual := gc.get_threshold())
    try:
        gc.set_threshold(usual[0], _NEVER, usual[2])
        yield
    finally:
        _resume()


def paused_for(nbytes: int) -> AbstractContextManager[None]:
    """As `collector_paused`, unless a file of this size makes too few objects to repay that."""
    return collector_paused() if nbytes > _FEW_BYTES else nullcontext()


def _resume() -> None:
    while _usual_thresholds:
        usual = _usual_thresholds.pop()
        if gc.get_threshold()[1] == _NEVER:  # or else the program has set its own meanwhile
            gc.set_threshold(*usual)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)
