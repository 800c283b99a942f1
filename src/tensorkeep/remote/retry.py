"""Asking a store again: after growing pauses, or when the store says to."""

from __future__ import annotations

import errno
import random
import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

_T = TypeVar("_T")
_PAUSES = (0.1, 0.5, 2.0, 5.0)  # seconds before each new attempt
_MOST_REQUESTED_PAUSES = 10
_MOST_SECONDS = 600  # of requested pauses, for one request
_RANDOM = random.SystemRandom()  # ranks share their seed, and the global state is the caller's


class TransientError(OSError):
    """A failure that asking again may cure, and that no library below us has retried."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(errno.EIO, message)
        self.retry_after = retry_after


def retrying(attempt: Callable[[], _T]) -> _T:
    own_pauses = iter(_PAUSES)
    requested: list[float] = []
    while True:
        try:
            return attempt()
        except TransientError as error:
            if error.retry_after is None:
                if (pause := next(own_pauses, None)) is None:
                    raise
            else:
                pause = max(error.retry_after, _PAUSES[0])
                requested.append(pause)
                if len(requested) > _MOST_REQUESTED_PAUSES or sum(requested) > _MOST_SECONDS:
                    message = f"{error.strerror}, and asks for a wait of {pause:,.0f} seconds"
                    raise OSError(errno.EIO, message) from error
        # Jitter keeps the ranks of a job from all coming back at the same moment.
        time.sleep(pause * _RANDOM.uniform(1, 1.25))


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply asks us to wait. Header names are looked up in lower case."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    if (until := _timestamp(value)) is not None:
        # The server's own clock, since ours may differ from it.
        return max(until - (_timestamp(headers.get("date", "")) or time.time()), 0)
    # The Hugging Face Hub gives the requests that remain, and the seconds until there are more.
    spent = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(spent[1]) if spent else None


def _timestamp(date: str) -> float | None:
    parsed = parsedate_tz(date)
    try:
        return mktime_tz(parsed) if parsed else None
    except (ValueError, OverflowError):
        return None
