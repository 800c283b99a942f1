"""Groups the files of a folder whose names differ only in what may be a rank."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_SUFFIXES = ("pt", "pth", "bin", "ckpt", "tar", "pkl", "")
_NUMBER = re.compile(r"(?<!\d)\d{1,6}(?!\d)")
_RANK = re.compile(r"(?:rank|shard)[-_=.]?(\d{1,6})(?!\d)", re.IGNORECASE)
_WORLD = re.compile(r"(?:world[-_]?size|[-_]of)[-_=]?(\d{1,6})(?!\d)", re.IGNORECASE)
_STEP = re.compile(r"(?:step|epoch|iter|iteration)[-_=]?\*", re.IGNORECASE)
_NOT_THE_MODEL = re.compile(r"optim|extra|rng|random|sched|data", re.IGNORECASE)


@dataclass
class Series:
    pattern: str  # with a `*` for the number
    says_rank: bool  # whether the names call the number a rank
    names: dict[int, str] = field(default_factory=dict)  # by that number

    @property
    def may_be_of_ranks(self) -> bool:
        """Numbers that are not called ranks must start at 0, and not be called steps."""
        counts_from_0 = 0 in self.names and len(self.names) > 1
        return self.says_rank or (counts_from_0 and not _STEP.search(self.pattern))

    @property
    def world_size(self) -> int | None:
        return int(found[1]) if (found := _WORLD.search(self.pattern)) else None

    @property
    def preference(self) -> tuple[bool, bool]:
        """Low for what is named as a model."""
        return bool(_NOT_THE_MODEL.search(self.pattern)), "model" not in self.pattern.lower()


def series_among(names: list[str]) -> list[Series]:
    """The likeliest to be a model's come first."""
    found: dict[str, Series] = {}
    for name in sorted(names):
        if name.startswith(".") or ("." in name and name.rpartition(".")[2] not in _SUFFIXES):
            continue
        ranks = [match.span(1) for match in _RANK.finditer(name)]
        for start, end in ranks[:1] or [match.span() for match in _NUMBER.finditer(name)]:
            pattern = f"{name[:start]}*{name[end:]}"
            series = found.setdefault(pattern, Series(pattern, bool(ranks)))
            series.names[int(name[start:end])] = name
    likely = (series for series in found.values() if series.may_be_of_ranks)
    return sorted(likely, key=lambda series: (series.preference, -len(series.names)))
