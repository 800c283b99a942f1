"""Parses the JSON that describes a checkpoint, within the limits."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from tensorkeep.core import limits
from tensorkeep.errors import CorruptError, listing
from tensorkeep.files.sources import Source


def read_json(source: Source, start: int, size: int, what: str) -> dict[str, Any]:
    """The JSON object in a range of `source`, which messages call `what`."""
    limits.check("header_bytes", size, f"bytes of {what}")
    data = source.read(start, size)
    limits.Budget(source.stored_size).spend(sum(map(data.count, (b",", b"[", b"{"))))
    try:
        parsed = json.loads(data.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise CorruptError(f"its {what} is nested far more deeply than any real one") from None
    except ValueError as error:
        raise CorruptError(f"its {what} is damaged: {error}", "Fetch the file again") from None
    if not isinstance(parsed, dict):
        raise CorruptError(f"its {what} is not a JSON object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last value of a repeated name, and lose the others."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        raise ValueError(f"it repeats {listing(name for name in counts if counts[name] > 1)}")
    return mapping
