"""What a file may ask of us. The defaults lie far above real use, and can be raised."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace

from tensorkeep.errors import LimitError, UsageError

_VARIABLE = "TENSORKEEP_LIMITS"


@dataclass(frozen=True)
class Limits:
    nesting: int = 20_000
    """Containers and objects inside one another."""
    objects: int = 500_000
    """Objects that any file may create. Each byte of the file allows a few more."""
    records: int = 5_000_000
    """Entries in a zip directory, a tar file or a safetensors header."""
    header_bytes: int = 100_000_000
    """A JSON header or index."""
    path_bytes: int = 128 << 20
    """All paths in one tree together."""
    expansion: int = 250
    """How many times its stored size data may grow when decompressed or made dense..."""
    expansion_floor: int = 128 << 20
    """...and the size that it may always reach."""


_override: ContextVar[Limits | None] = ContextVar("limits", default=None)


def current() -> Limits:
    return _override.get() or _from_environment()


@contextmanager
def limits(**changes: int) -> Iterator[Limits]:
    """Change some `Limits` inside a `with` block, for the current thread or task."""
    changed = _changed(current(), changes)
    token = _override.set(changed)
    try:
        yield changed
    finally:
        _override.reset(token)


def exceeded(limit: str, finding: str, file: str | None = None) -> LimitError:
    return LimitError(
        f"{finding}, which is past the limit {limit}={getattr(current(), limit)}",
        f"If you trust the file, raise it with `with tensorkeep.limits({limit}=...)` or "
        f"{_VARIABLE}={limit}=...",
        file=file,
    )


def check(limit: str, amount: int, what: str) -> None:
    if amount > getattr(current(), limit):
        raise exceeded(limit, f"it has {amount:,} {what}")


def most_expanded(stored: int, now: Limits | None = None) -> int:
    now = now or current()
    return max(now.expansion_floor, stored * now.expansion)


def check_expansion(stored: int, expanded: int, what: str, file: str | None = None) -> None:
    if expanded > most_expanded(stored):
        finding = f"{what} would grow from {stored:,} to {expanded:,} bytes"
        raise exceeded("expansion", finding, file)


class Budget:
    """The work that one file may cause, in proportion to the bytes that it really occupies.

    One unit is one small object. Whatever copies or hashes a value that the file can refer to
    again and again pays for it here, so that a tiny file cannot cost much.
    """

    def __init__(self, stored: int) -> None:
        self.limits = current()
        self.left = self.limits.objects + 4 * stored
        self._bytes_left = most_expanded(stored, self.limits)

    def spend(self, units: int) -> None:
        self.left -= units
        if self.left < 0:
            raise exceeded("objects", "it creates far more objects than its size accounts for")

    def spend_bytes(self, count: int) -> None:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise exceeded("expansion", "it copies far more bytes than its size accounts for")


def _from_environment() -> Limits:
    text = os.environ.get(_VARIABLE)
    if not text:
        return _DEFAULTS
    try:
        pairs = (setting.split("=") for setting in text.split(","))
        changes = {name.strip(): int(value) for name, value in pairs}
    except ValueError:
        raise UsageError(f"{_VARIABLE} must read like nesting=50000,expansion=2000") from None
    return _changed(_DEFAULTS, changes)


def _changed(base: Limits, changes: dict[str, int]) -> Limits:
    names = [field.name for field in fields(Limits)]
    for name in changes.keys() - names:
        raise UsageError(f"there is no limit {name!r}; the limits are {', '.join(names)}")
    return replace(base, **changes)


_DEFAULTS = Limits()
