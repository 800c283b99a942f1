"""What the commands that cover a whole folder share: one loop, and the order of a run's steps."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from tensorkeep.core.progress import Meter
from tensorkeep.core.report import count_text, size_text
from tensorkeep.core.tree.keys import OWN_KEY
from tensorkeep.core.tree.nodes import is_tensor
from tensorkeep.core.tree.paths import walk
from tensorkeep.errors import FormatError, TensorkeepError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.formats import shards, wrong_files
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.interop.archives.folder import ArchiveFolder
from tensorkeep.interop.search import Failure, Found, Search, no_checkpoint
from tensorkeep.tools.transforms.optimizers import OptimizerState

_STEP_WORD = r"(?<![a-z])(?:steps?|iter(?:ation)?s?|updates?|ba)"
_EPOCH_WORD = r"(?<![a-z])(?:epochs?|ep|checkpoint|ckpt|snapshot)"
_STEP_FOLDER = re.compile(rf"(?:{_STEP_WORD}|{_EPOCH_WORD})[-_=]?\d+$", re.IGNORECASE)
# The first pattern that matches gives the step. A number with a fraction is a metric.
_STEP = [
    re.compile(rf"{_STEP_WORD}[-_=]?(\d{{1,18}})", re.IGNORECASE),
    re.compile(rf"{_EPOCH_WORD}[-_=]?(\d{{1,18}})", re.IGNORECASE),
    re.compile(r"(?:^|[-_])(\d{1,18})(?:_steps)?(?=(?:\.[a-z]\w*)*$)", re.IGNORECASE),
]
_METRIC = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")
# These tell apart files that were written side by side, and not one after another.
_VARIANT = re.compile(
    r"(?<![a-z])(?:seed|rank|fold|run|trial|version|exp|shard|part|stage|layer|lr)[-_=]?[\d.e-]*\d",
    re.IGNORECASE,
)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class OtherFile:
    path: str
    bytes: int
    reason: str


class Failed(NamedTuple):
    """What seems to be a checkpoint, but could not be opened or worked on."""

    path: str  # from the folder
    name: str  # for messages
    nbytes: int
    error: Failure


@dataclass
class Survey(Generic[_Result]):
    """What `each_checkpoint` made of a folder. Every file below it is accounted for once."""

    folder: Folder
    results: list[_Result]  # in the natural order of their paths
    failures: list[Failed]
    passed_over: list[OtherFile]  # the files that are no checkpoints, largest first
    links: list[str]  # further names of the checkpoints
    format: str | None  # of the checkpoint that `load` would take the folder for, or "folder"

    def notes(self) -> Iterator[str]:
        if others := self.passed_over:
            count, size = count_text(len(others), "other file"), sum(o.bytes for o in others)
            names = listing((other.path for other in others), 3)
            yield f"{count} ({size_text(size)}) not looked at: {names}"
        if self.links:
            count = count_text(len(self.links), "link")
            yield f"{count} to files that are covered under another name: {listing(self.links, 3)}"

    def nothing_found(self) -> FormatError:
        if isinstance(self.folder, ArchiveFolder) and self.folder.name == self.folder.archive:
            return no_checkpoint(self.folder.contents)
        return wrong_files.other_folder(self.folder.name, self.folder.names())


def each_checkpoint(
    folder: Folder,
    options: ReadOptions,
    command: Callable[[Found], _Result | None],
    *,
    every_file: bool = False,
) -> Survey[_Result]:
    """Call `command` with each checkpoint below `folder`, which is open until the call returns.

    A failure is recorded, and the rest go on. A result of None is left out.

    Args:
        every_file: Also call it with what cannot be opened, and with what is no checkpoint.
            Those for which it has a result count neither as failures nor as passed over.
    """
    search, meter = Search(options), None
    results: list[tuple[str, _Result]] = []
    failures: list[Failed] = []
    others: dict[str, OtherFile] = {}
    links: dict[str, str] = {}
    formats: dict[str, str | None] = {}
    for found in search.below(folder):
        meter = meter or Meter(search.total_bytes, "reading")
        if found.is_checkpoint:
            formats[found.path] = found.document.format.name if found.document else None
        result, error = None, found.error
        try:
            with meter.part(found.nbytes):
                result = command(found) if found.document or every_file else None
        except (TensorkeepError, OSError) as raised:
            error = raised
        if result is not None:
            results.append((found.path, result))
        elif error:
            failures.append(Failed(found.path, found.name, found.nbytes, error))
        elif found.same_as is not None:
            links[found.path] = found.same_as
        elif not found.is_checkpoint:
            others[found.path] = OtherFile(found.path, found.nbytes, found.reason)
    whole = list(formats) if len(formats) == 1 else ["", shards.model_among(search.top_names)]
    return Survey(
        folder,
        [result for _, result in sorted(results, key=lambda pair: in_natural_order(pair[0]))],
        failures,
        sorted(others.values(), key=lambda other: (-other.bytes, other.path)),
        [path for path, target in links.items() if target not in others],
        next((formats[path] for path in whole if path is not None and path in formats), "folder"),
    )


def in_natural_order(name: str) -> list[str]:
    """A sort key that puts step-9 before step-10."""
    return [part.zfill(30) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def failure_text(error: Failure) -> str:
    """Without the name of the file, which the caller shows."""
    return str(error.args[0] if isinstance(error, TensorkeepError) else error.strerror or error)


def why_not_in_place(found: Found) -> str | None:
    """Why a readable checkpoint cannot be replaced by a smaller file. None if it can."""
    document, file = found.document, found.files[0]
    assert document
    if found.is_member:
        return "it is in an archive"
    if found.is_folder or len(found.files) > 1:
        return "it is a set of several files"
    if file.is_link:
        return "it is reached through a symlink"
    if any(step.startswith(".") or step == "blobs" for step in found.path.split("/")[:-1]):
        return "it is in a hidden folder or a cache, whose owner may know it by its hash"
    if (path := document.sources[0].path) and os.stat(path).st_nlink > 1:
        return "it has other hard links, so a new file would take more room"
    if not (document.format.rewritten_as and document.format.same_loader):
        return f"it is {document.format.title}, which shrink cannot write"
    if document.trailing_bytes:
        return "more bytes follow the checkpoint"
    return None


class Position(NamedTuple):
    """Where a checkpoint stands in its run."""

    run: str  # the path of the run's folder
    series: Hashable  # equal for the files of a run that replace one another
    step: int | None
    modified: float | None
    serial: int  # a Checkpointer counts its saves; 0 for other files


def position_of(found: Found) -> Position:
    """A folder named for a step belongs to the run above it. Any other folder is a run."""
    steps = found.path.split("/")
    numbered = [at for at, name in enumerate(steps[:-1]) if _STEP_FOLDER.search(name)]
    at = numbered[-1] if numbered else len(steps) - 1
    run, name, below = "/".join(steps[:at]), steps[at], tuple(steps[at + 1 :])
    variants = tuple(_VARIANT.findall(name))
    step, pattern = step_in(_VARIANT.sub("", name))
    modified = max((file.modified for file in found.files if file.modified), default=None)
    kind = _shapes(found) if step is None else (pattern, below)
    return Position(run, (run, variants, kind), step, modified, _serial(found))


def superseded(positions: Iterable[tuple[str, Position]]) -> set[str]:
    """The paths of those that have a later one in their series, by step or else by time."""
    series: dict[Hashable, list[tuple[float, int, str]]] = {}
    for path, position in positions:
        when = position.modified if position.step is None else position.step
        if when is not None:
            series.setdefault(position.series, []).append((when, position.serial, path))
    older = set()
    for members in series.values():
        last_serial = -1  # the highest among the later steps
        for _, tied in groupby(sorted(members, reverse=True), key=itemgetter(0)):
            serials = {path: serial for _, serial, path in tied}
            # After a rollback, a higher step that was saved earlier has been abandoned.
            older |= {path for path, serial in serials.items() if serial <= last_serial}
            last_serial = max(last_serial, *serials.values())
    return older


def has_optimizer(document: Document) -> bool:
    return any(used.use == "optimizer" for used in OptimizerState(document.tree).used)


def step_in(name: str) -> tuple[int | None, str]:
    """The step, and the name without what changes from step to step."""
    name = _METRIC.sub("#", name)
    matches = [found for pattern in _STEP if (found := pattern.search(name))]
    spans = {found.span(1) for found in matches}
    pattern = re.sub(r"\d+", lambda number: "#" if number.span() in spans else number[0], name)
    return (int(matches[0][1]) if matches else None), pattern


def _serial(found: Found) -> int:
    tree = found.document.tree if found.document else None
    own = tree.get(OWN_KEY) if isinstance(tree, dict) else None
    serial = own.get("serial") if isinstance(own, dict) else None
    return max(serial, 0) if type(serial) is int else 0


def _shapes(found: Found) -> Hashable:
    """Without a number, only the same tensors show that best.pt and last.pt are of one model."""
    visits = walk(found.document.tree) if found.document else ()
    return hash(tuple((v.path, v.value.shape) for v in visits if is_tensor(v.value)))
