"""What can be won back in a folder: how much, by which command, and at what loss."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkeep.core.progress import Progress
from tensorkeep.core.report import count_text, size_text
from tensorkeep.files import places
from tensorkeep.files.folders import Entry, Folder
from tensorkeep.tools.explain.file import ExplainReport
from tensorkeep.tools.explain.findings import WASTES
from tensorkeep.tools.explain.identical import identical_files
from tensorkeep.tools.explain.treemap import Advice
from tensorkeep.tools.folders.runs import Position, superseded
from tensorkeep.tools.folders.survey import in_natural_order


class Explained(NamedTuple):
    """One checkpoint of a folder."""

    path: str
    report: ExplainReport
    files: list[Entry]
    position: Position
    is_member: bool  # of an archive, in which nothing can be changed
    can_shrink_in_place: bool
    is_folder: bool


@dataclass(frozen=True)
class Reclaimable:
    kind: str
    bytes: int
    estimated: bool
    files: list[str]
    cause: str
    fix: str
    loses: str


class _Shrink(NamedTuple):
    kind: str  # of the findings that it fixes
    flags: tuple[str, ...]
    title: str
    loses: str = ""  # if it differs from what it loses in one file


_SHRINKS = [
    _Shrink("unreached", (), "{} that no tensor reaches"),
    _Shrink(
        "optimizer",
        ("--drop-optimizer", "--keep-newest", "--force"),
        "{} of optimizer state in all but the newest checkpoints",
        "The ability to resume exactly from any but the newest checkpoint of each run.",
    ),
    _Shrink("scratch", ("--drop-scratch", "--force"), "{} of scratch"),
]
_TITLES = {each.kind: each.title for each in _SHRINKS} | {
    "identical": "{} of identical files",
    "archive": "{} saved by an archive",
}
_WORTH_ARCHIVING = 1 << 20


def reclaimable(top: Folder, found: Sequence[Explained], progress: Progress) -> list[Reclaimable]:
    """Largest first."""
    on_disk = [each for each in found if not each.is_member]
    items = [*_shrinks(top.name, on_disk), *_copies(top, on_disk, progress)]
    items += _archived(top, on_disk)
    return sorted(items, key=lambda item: -item.bytes)


def advice_on(item: Reclaimable) -> Advice:
    size = f"About {size_text(item.bytes)}" if item.estimated else size_text(item.bytes)
    files = item.files[0] if len(item.files) == 1 else count_text(len(item.files), "file")
    title = f"{_TITLES[item.kind].format(size)}: {files}"
    return Advice(title, item.bytes, item.cause, item.fix, item.loses)


def _shrinks(folder: str, found: list[Explained]) -> Iterator[Reclaimable]:
    resumable = (each for each in found if each.report.categories["optimizer"])
    older = superseded((each.path, each.position) for each in resumable)
    for shrink in _SHRINKS:
        concerned = [
            each
            for each in found
            if _wasted(each, shrink) and (shrink.kind != "optimizer" or each.path in older)
        ]
        waste = WASTES[shrink.kind]
        loses = shrink.loses or waste.loses
        if in_place := [each for each in concerned if each.can_shrink_in_place]:
            fix = shlex.join(
                ["tensorkeep", "shrink", "--in-place", _argument(folder), *shrink.flags]
            )
            yield _item(shrink, in_place, waste.cause, fix, loses)
        if others := [each for each in concerned if not each.can_shrink_in_place]:
            findings = (finding for each in others for finding in each.report.findings)
            fix = " && ".join({f.fix: None for f in findings if f.kind == shrink.kind})
            cause = f"{waste.cause} This cannot be fixed in place, so delete the old files after."
            yield _item(shrink, others, cause, fix, loses)


def _wasted(checkpoint: Explained, shrink: _Shrink) -> int:
    return sum(each.bytes for each in checkpoint.report.findings if each.kind == shrink.kind)


def _item(shrink: _Shrink, found: list[Explained], cause: str, fix: str, loses: str) -> Reclaimable:
    size, files = sum(_wasted(each, shrink) for each in found), [each.report.file for each in found]
    return Reclaimable(shrink.kind, size, False, files, cause, fix, loses)


def _copies(top: Folder, found: list[Explained], progress: Progress) -> Iterator[Reclaimable]:
    files = (file for each in found for file in each.files if not file.is_link)
    pairs, size = [], 0
    for group in identical_files(top, files, progress):
        first, *copies = sorted((file.name for file in group), key=in_natural_order)
        pairs += [(places.child(top.name, first), places.child(top.name, copy)) for copy in copies]
        size += group[0].size * len(copies)
    if not pairs:
        return
    cause = f"{pairs[0][1]} has the same bytes as {pairs[0][0]}"
    cause += f", and {len(pairs) - 1:,} more are copies too." if len(pairs) > 1 else "."
    if places.is_remote(top.name):
        fix = "Delete with the store's own tool: " + shlex.join(copy for _, copy in pairs)
        loses = "Those names. A folder that needs its copy, as for a shard, will no longer load."
    else:
        fix = " && ".join(shlex.join(["ln", "-f", *map(_argument, pair)]) for pair in pairs)
        loses = "No bytes, but they become one file: torch.save over one name changes the other."
    yield Reclaimable("identical", size, False, [copy for _, copy in pairs], cause, fix, loses)


def _archived(top: Folder, found: list[Explained]) -> Iterator[Reclaimable]:
    sizes = [sum(file.size for file in each.files) for each in found]
    if len(found) < 2 or sum(sizes) < _WORTH_ARCHIVING:
        return
    from tensorkeep.archiving.estimate import Candidate, estimate_archived

    candidates = [
        Candidate(each.path, size, each.position.modified, each.is_folder)
        for each, size in zip(found, sizes, strict=True)
        if size
    ]
    left = estimate_archived(top, candidates)
    if left > 0.95 * sum(sizes):
        return
    words = ["tensorkeep", "archive", _argument(top.name)]
    if places.is_remote(top.name):
        words.append(f"{top.name.rstrip('/')}.tka")
    else:
        place = os.path.normpath(top.name)
        is_named = os.path.basename(place) not in ("", ".", "..")
        words += [_argument(f"{place if is_named else os.path.abspath(place)}.tka"), "--remove"]
    cause = (
        f"Estimated from samples: these checkpoints would take about {left / sum(sizes):.0%} of "
        "their size in one archive, from which tensorkeep loads them in place."
    )
    loses = "No bytes, but other programs can read the files only after `tensorkeep extract`."
    files = [each.report.file for each in found]
    yield Reclaimable("archive", sum(sizes) - left, True, files, cause, shlex.join(words), loses)


def _argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
