"""Chooses between the page cache and direct I/O for a large file, by the rates that it observes.

Neither always wins. The page cache is usually several times as fast as the disk. But a virtual
machine may have to ask its host for each fresh page, and then the disk is several times as fast.
"""

from __future__ import annotations

LEAST_FILE = 128 << 20  # a smaller file always goes through the page cache
CACHED_BLOCK = 1 << 20  # about a core's own cache; twice this was 15% slower
DIRECT_BLOCK = 16 << 20
WINDOW = 16 << 20  # a rate is measured over this many bytes
FAST_ENOUGH = 1.5e9  # bytes a second, at which the other path is not worth a trial
DIRECT_ADVANTAGE = 1.3  # that direct I/O must show, since it leaves the next load a cold cache
FIRST_WAIT = 128 << 20  # bytes between the first two trials; each later wait is four times as long
LEAST_SECONDS_LEFT = 0.2  # a trial cannot pay for itself in less
MOST_RISKED = 0.05  # of the time left, on one more trial of the disk


class PathChooser:
    """Keeps to a path while it is fast. Otherwise it tries the other, ever more rarely."""

    def __init__(self, size: int) -> None:
        self.is_direct = False
        self._left = size
        self._rates: dict[bool, float] = {}  # the latest of each path
        self._bytes, self._seconds = 0, 0.0
        self._is_trial = False
        self._next_trial_at, self._wait = size, FIRST_WAIT  # in bytes left

    def observe(self, was_direct: bool, size: int, seconds: float) -> None:
        """Record how long a write took. It may have been queued before the latest choice."""
        self._left -= size
        if was_direct != self.is_direct:
            return
        self._bytes += size
        self._seconds += seconds
        if self._bytes >= WINDOW:
            self._choose(self._bytes / max(self._seconds, 1e-9))
            self._bytes, self._seconds = 0, 0.0

    def _choose(self, rate: float) -> None:
        self._rates[self.is_direct] = rate
        if self._is_trial:
            self._is_trial = False
            self.is_direct = self._direct_wins()
        elif self.is_direct and not self._direct_wins():
            self.is_direct = False  # the disk's own buffer or its burst allowance has run out
        elif self._is_worth_a_trial(rate):
            self._is_trial, self.is_direct = True, not self.is_direct
            self._next_trial_at = self._left - self._wait
            self._wait *= 4

    def _direct_wins(self) -> bool:
        return self._rates[True] > DIRECT_ADVANTAGE * self._rates[False]

    def _is_worth_a_trial(self, rate: float) -> bool:
        if rate >= FAST_ENOUGH or self._left > self._next_trial_at:
            return False
        # If the disk lost its last trial, another will probably waste as much time.
        risk = 0 if self.is_direct else WINDOW / self._rates.get(True, FAST_ENOUGH)
        return self._left / rate > max(LEAST_SECONDS_LEFT, risk / MOST_RISKED)
