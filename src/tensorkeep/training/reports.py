"""What a restore did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.core.report import Report, count_text, listed
from tensorkeep.errors import printable
from tensorkeep.files import urls


@dataclass(frozen=True)
class DtypeChange:
    """A tensor that was saved in one dtype and restored in another."""

    name: str
    saved: str
    live: str

    @classmethod
    def of(cls, name: str, saved: object, live: object) -> DtypeChange:
        return cls(name, *(str(dtype).removeprefix("torch.") for dtype in (saved, live)))

    def __str__(self) -> str:
        return printable(f"{self.name}: {self.saved} -> {self.live}")


@dataclass(frozen=True, repr=False)
class LoadReport(Report):
    """Of `load_into`. Names are spelled as in the model."""

    key: str  # where the state dict was; empty for the top
    loaded: tuple[str, ...]
    missing: tuple[str, ...]  # in the model only, and left as they were
    unexpected: tuple[str, ...]  # in the checkpoint only
    ignored: tuple[str, ...]
    tied: tuple[str, ...]  # not in the checkpoint, but filled through another name
    casts: tuple[DtypeChange, ...]
    resized: tuple[str, ...] = ()  # loaded only in the part that both shapes have

    def _lines(self) -> list[str]:
        where = f" from {self.key!r}" if self.key else ""
        head = f"loaded {count_text(len(self.loaded), 'key')}{where}"
        return _summary(head, self, ("missing", "unexpected", "ignored", "tied", "resized"))


@dataclass(frozen=True, repr=False)
class OptimizerReport(Report):
    """Of `restore_optimizer`. A parameter without a name is called by its position, as "#3"."""

    matched_by: str  # "name" or "position"
    restored: tuple[str, ...]
    missing: tuple[str, ...]  # in the optimizer only, and left as they were
    unexpected: tuple[str, ...]  # in the saved state only
    mismatched: tuple[str, ...]  # in both, but of another shape, and left as they were
    casts: tuple[DtypeChange, ...]
    kept: tuple[str, ...]  # settings that stay as the optimizer has them, as "0.fused" of group 0

    def _lines(self) -> list[str]:
        head = f"restored {count_text(len(self.restored), 'parameter')} by {self.matched_by}"
        return _summary(head, self, ("missing", "unexpected", "mismatched", "kept"))


def reported(path: str) -> str:
    """`path` for a result: without `storage_options`, and with a repr that hides any login."""
    has_login = urls.is_url(path) and urls.secrets_in(path)
    return urls.with_options(path, {}) if has_login else str(path)


@dataclass(frozen=True)
class Restored:
    """Of `Checkpointer.restore`."""

    step: int
    path: str
    metrics: dict[str, Any]
    values: dict[str, Any] = field(repr=False)  # what was saved that has no `state_dict()`
    skipped: tuple[str, ...]  # the paths of damaged checkpoints that were passed over
    # Of each model and optimizer, by name.
    reports: dict[str, LoadReport | OptimizerReport] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class ListedCheckpoint:
    """Of `Checkpointer.list`."""

    step: int
    path: str
    metrics: dict[str, Any]
    abandoned: bool  # by a rollback


def _summary(head: str, report: LoadReport | OptimizerReport, fields: Iterable[str]) -> list[str]:
    lines = [line.text for name in fields for line in listed(name, getattr(report, name))]
    kinds = Counter((cast.saved, cast.live) for cast in report.casts)
    lines += [f"cast {count} from {saved} to {live}" for (saved, live), count in kinds.items()]
    return [head, *(f"  {line}" for line in lines)]
