"""One step of a run: what it holds, whether it is sound, and whether it follows another."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

from tensorkeep.analysis.classify import classify
from tensorkeep.analysis.statistics import measure
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.core.tree.nodes import Node, Table, is_tensor
from tensorkeep.errors import CorruptError, FormatError, TensorkeepError, listing
from tensorkeep.files import places
from tensorkeep.files.folders import Entry, Folder, files_below
from tensorkeep.formats.document import Document
from tensorkeep.formats.folders import RecordingFolder
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.zip.layout import END, END_MARK
from tensorkeep.interop.search import Found, find_checkpoints
from tensorkeep.runs import layouts, manifest
from tensorkeep.runs.header import Header
from tensorkeep.runs.layouts import Layout, matching
from tensorkeep.runs.names import StepName, compare
from tensorkeep.values.statistics import Statistics, count_non_finite
from tensorkeep.values.stream import Array, Values

Status = Literal["sound", "unfinished", "damaged", "non-finite"]
_RECORD_HEAD = 4 << 10
_DEEPEST_OPTIMIZER = 3


@dataclass(eq=False, repr=False)
class Step:
    """Until `check` has read it, "sound" says only that its files are all there, and whole."""

    place: str  # to open it by
    path: str  # from the top of the run; empty if the step was named itself
    folder: Folder  # its own, or the one that its files are in
    files: list[Entry]  # by their paths from `folder`
    is_folder: bool
    name: StepName
    layout: Layout = layouts.LOOSE
    status: Status = "sound"
    cause: str = ""  # of any other status
    has_weights: bool = False
    has_optimizer: bool = False
    is_best: bool = False
    is_link: bool = False  # so that its bytes belong to some other folder
    is_linked_to: bool = False  # by a symlink beside it, such as "last.ckpt"
    is_abandoned: bool = False  # by a rollback
    recorded_step: int | None = None
    recorded_epoch: int | None = None
    optimizer_step: int | None = None
    names_as_best: list[str] = field(default_factory=list)  # other steps, or itself
    header: Header | None = None
    weight_files: list[str] = field(default_factory=list)  # its checkpoints with weights, once read
    optimizer_files: list[str] = field(default_factory=list)  # those with an optimizer among more
    parts: list[str] = field(default_factory=list)  # the files that `absorb` has added
    shapes: frozenset[tuple[int, ...]] = frozenset()
    series: list[Step] = field(default_factory=list)  # itself and those named like it, in order
    _infinite: set[str] | None = None  # the weights that hold infinities, once it has been read

    @property
    def number(self) -> int | None:
        known = (self.recorded_step, self.name.number, self.recorded_epoch, self.optimizer_step)
        return next((each for each in known if each is not None), None)

    @property
    def nbytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def paths(self) -> list[str]:
        return [file.name for file in self.files]

    @property
    def paths_from_top(self) -> list[str]:
        home = self.path if self.is_folder else self.parent
        return [posixpath.join(home, path) for path in self.paths]

    def place_of(self, path: str) -> str:
        """Of one of its files."""
        home = self.place if self.is_folder else places.parent(self.place)
        return reduce(places.child, filter(None, path.split("/")), home)

    @property
    def parent(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def is_finished(self) -> bool:
        return self.status in ("sound", "non-finite")

    @property
    def resumable(self) -> bool:
        return self.status == "sound" and self.has_optimizer

    @property
    def has_own_end(self) -> bool:
        """Whether it shows by itself that its save came to an end."""
        return bool(self.layout.record or self.header or manifest.NAME in self.paths)

    def may_lack_ranks_of(self, earlier: Step) -> bool:
        """The newest may come from a smaller job, or some of its ranks may still be saving."""
        own, theirs = (sum(map(manifest.holds_tensors, step.paths)) for step in (self, earlier))
        return self is self.series[-1] and not self.has_own_end and own < theirs

    def is_unchanged(self) -> bool:
        """Whether its files are still those that were listed. Others may have come, or gone."""
        try:
            now = files_below(self.folder) if self.is_folder else self.folder.entries()
        except FileNotFoundError:
            return False
        return {file[:5] for file in self.files if self._is_judged(file.name)} <= {
            f[:5] for f in now
        }

    def fail(self, status: Status, cause: str) -> None:
        """The first fault that is found stands."""
        if self.status == "sound":
            self.status, self.cause = status, cause

    # Order

    def evidence(self, other: Step) -> Iterator[int]:
        """Negative for each sign that it was saved before `other`, the strongest first."""
        if self.is_abandoned != other.is_abandoned:
            yield -1 if self.is_abandoned else 1
            return
        # Some trainers count steps within each epoch.
        records = [(each.recorded_epoch, each.recorded_step) for each in (self, other)]
        shared = [(a, b) for a, b in zip(*records, strict=True) if a is not None and b is not None]
        if shared:
            yield next(filter(None, (compare(*pair) for pair in shared)), 0)
        if self.optimizer_step is not None and other.optimizer_step is not None:
            yield compare(self.optimizer_step, other.optimizer_step)
        if (by_name := self.name.compare(other.name)) is not None:
            yield by_name

    def supersedes(self, other: Step) -> bool:
        """Whether all the evidence says that it is a later state of the same run."""
        signs = set(self.evidence(other))
        if self.series is not other.series or 1 not in signs or -1 in signs:
            return False
        # A bare number may be a seed or a width, so the contents must agree that it counts steps.
        is_alike = self.shapes <= other.shapes or other.shapes <= self.shapes
        return self.name.is_labelled or (0 not in signs and is_alike)

    # Reading its structure

    def read_structure(self) -> None:
        """Of a folder. A step of files has `learn` called with them, as they are found."""
        paths, layout = self.paths, self.layout
        self.has_optimizer = any("optim" in path for path in matching(layout.optimizer, paths))
        if manifest.NAME in paths:
            with self._noting_damage():
                manifest.check_sizes(manifest.read(self.folder), self.files)
        if lacking := layout.lacking(paths):
            status: Status = "damaged" if manifest.NAME in paths else "unfinished"
            self.fail(status, f"it lacks {' and '.join(lacking)}")
        if layout.record in paths:
            self._read_record()
        if self.status != "sound":
            return
        # A Trainer's files are known by their names, and their pickles are long.
        self.has_weights = is_known = layout is layouts.TRAINER
        whole = set(filter(self._ends_as_zip, paths)) if is_known else set()
        for found in self.checkpoints(path for path in paths if path not in whole):
            if found.error or not is_known:
                self.learn(found)

    def learn(self, found: Found) -> None:
        """Take note of one of its checkpoints."""
        with self._noting_damage(found):
            if found.error:
                raise found.error
            if found.document:
                self._learn_tree(found.document, found.path)

    def absorb(self, part: Step) -> None:
        """Take the file that holds its optimizer."""
        self.files = [*self.files, *part.files]
        self.parts += part.paths
        self.optimizer_files += part.optimizer_files
        self.has_optimizer |= part.has_optimizer
        self.optimizer_step = self.optimizer_step or part.optimizer_step
        self.fail(part.status, part.cause and f"{part.paths[0]}: {part.cause}")

    def _learn_tree(self, document: Document, path: str) -> None:
        optimizers = list(_optimizers(document.tree))
        state = _optimizer_tensors(document.tree, optimizers)
        has_state = bool(state) or document.has_unused_optimizer
        if has_state or any(map(_needs_no_state, optimizers)):
            self.has_optimizer = True
            self.optimizer_files += [path] * has_state
        # A file of one tensor without a name is data, such as predictions.
        views = () if is_tensor(document.tree) else document.table.views
        if weights := [view for view in views if view not in state and _may_be_weight(view)]:
            self.has_weights = True
            self.weight_files.append(path)
            self.shapes |= {tensor.shape for tensor in weights}
            if isinstance(document.tree, Mapping) and not self.layout.record:
                self._learn_position(document.record or document.tree)
        if self.recorded_step is None and self.optimizer_step is None:
            self.optimizer_step = next(filter(None, map(_counter, optimizers)), None)

    def _learn_position(self, tree: Mapping[Any, Node]) -> None:
        if self.recorded_step is None:
            self.recorded_step = _integer_at(tree, layouts.STEP_KEYS)
        if self.recorded_epoch is None:
            self.recorded_epoch = _integer_at(tree, layouts.EPOCH_KEYS)
        if header := Header.of(tree):
            # Its other entries are the user's, whatever their names.
            self.header, self.layout, self.recorded_epoch = header, layouts.CHECKPOINTER, None
            self.recorded_step = header.step
        elif "pytorch-lightning_version" in tree:
            self.layout = layouts.LIGHTNING
            callbacks = tree.get("callbacks")
            for state in callbacks.values() if isinstance(callbacks, Mapping) else ():
                if isinstance(state, Mapping) and state.get("monitor"):
                    kept = state.get("best_k_models")
                    self._note_best(state.get("best_model_path"))
                    self._note_best(*kept if isinstance(kept, Mapping) else ())

    def _read_record(self) -> None:
        """Only its ends, since it holds the whole log. The Trainer sorts its keys."""
        with closing(self.folder.open(self.layout.record)) as source:
            head, log, _ = source.peek(0, _RECORD_HEAD).partition(b',\n  "log_history": [')
            is_whole = source.peek(max(source.size - 3, 0), 3) == b"\n}\n"
            try:
                if log and is_whole and b'"global_step"' in head:
                    record = json.loads(head + b"}")
                else:
                    record = read_json(source, 0, source.size, "JSON")
            except (CorruptError, ValueError):
                status: Status = "damaged" if manifest.NAME in self.paths else "unfinished"
                self.fail(status, f"it lacks a whole {self.layout.record}")
                return
        self.recorded_step = _integer_at(record, layouts.STEP_KEYS)
        self._note_best(record.get("best_model_checkpoint"))

    def _note_best(self, *paths: object) -> None:
        """By their last names, since the run may have moved, or have come from Windows."""
        texts = (path.rstrip("/\\") for path in paths if isinstance(path, str) and path)
        self.names_as_best += [re.split(r"[/\\]", text)[-1] for text in texts]

    def _ends_as_zip(self, path: str) -> bool:
        if "/" in path or not path.endswith((".pt", ".pth", ".bin")) or "-of-" in path:
            return False
        with closing(self.folder.open(path)) as source:
            return source.peek(max(source.size - END.size, 0), END.size).startswith(END_MARK)

    def checkpoints(self, paths: Iterable[str]) -> Iterator[Found]:
        names = sorted({path.partition("/")[0] for path in paths if self._is_judged(path)})
        return find_checkpoints(RecordingFolder(self.folder, names))

    def _is_judged(self, path: str) -> bool:
        """We keep its other files, whatever they hold."""
        return not self.is_folder or manifest.holds_tensors(path) or ".index." in path

    @contextmanager
    def _noting_damage(self, found: Found | None = None) -> Iterator[None]:
        """A file that may not be read, or a store that does not answer, is no sign of damage."""
        try:
            yield
        except (CorruptError, FormatError) as error:
            self.fail("damaged", self._text(error, found))

    def _text(self, error: TensorkeepError, found: Found | None) -> str:
        names_file = found and found.path and (self.is_folder or len(self.files) > 1)
        where = [found.path] if found and names_file else []
        return ": ".join([*where, *[listing(error.paths, 3)] * bool(error.paths), error.cause])

    # Reading all of it

    def check(self) -> bool:
        """Read it in full, once, and say whether it is sound."""
        infinite = self._read_in_full()
        # A mask or an observer holds infinities from the start, and a diverged weight does not.
        others = (each for each in self.series if each is not self)
        first = next((each for each in others if infinite and each._is_sound_alone()), None)
        if first and (new := infinite - first._read_in_full()):
            self.fail("non-finite", f"it has infinities in {listing(sorted(new), 3)}")
        return self.status == "sound"

    def _is_sound_alone(self) -> bool:
        self._read_in_full()
        return self.status == "sound"

    def _read_in_full(self) -> set[str]:
        if self._infinite is None and self.status == "sound":
            self.has_optimizer, self.optimizer_files = False, []
            meter, nans, infinite = Meter(self.nbytes, "checking"), list[str](), set[str]()
            with self._noting_damage():
                if self.is_folder and manifest.NAME in self.paths:
                    manifest.check_contents(manifest.read(self.folder), self.folder)
                if self.layout.record in self.paths:
                    with closing(self.folder.open(self.layout.record)) as source:
                        read_json(source, 0, source.size, self.layout.record)
            for found in self.checkpoints(self.paths):
                self.learn(found)
                with meter.part(found.nbytes), self._noting_damage(found):
                    if found.document and self.status == "sound":
                        nans += _check_values(found.document, infinite)
            meter.advance(self.nbytes)
            self._infinite = infinite
            if nans:
                self.fail("non-finite", f"it has NaN in {listing(nans, 3)}")
        return self._infinite or set()

    def __repr__(self) -> str:
        return f"<step {places.base_name(self.place)!r}: {self.status}>"


def _check_values(document: Document, infinite: set[str]) -> list[str]:
    """Read every byte. Returns the paths that hold a NaN, and adds to `infinite`."""
    document.verify_files()
    used = [
        each
        for each in classify(document.tree)
        if each.use in ("weight", "optimizer", "uncertain") and _has_floats(each.visit.value)
    ]
    counts = measure((each.visit.tensor for each in used), _non_finite)
    spare = (storage for each in document.unused for storage in each.storages)
    measured = {view.storage for tensor in counts for view in tensor.views()}
    for storage in {*document.table.by_storage(), *document.extras.values(), *spare} - measured:
        storage.verify()
    found = [(each, counts.get(each.visit.tensor, Statistics())) for each in used]
    infinite.update(each.visit.path for each, count in found if count.infs and each.use == "weight")
    return [each.visit.path for each, count in found if count.nans]


def _non_finite(values: Array) -> Statistics:
    nans, infs = count_non_finite(values)
    return Statistics(nans=nans, infs=infs)


def _has_floats(node: Node) -> bool:
    """A scalar is usually a metric, such as the best loss so far."""
    return is_tensor(node) and bool(node.shape) and node.dtype.kind in ("float", "complex")


def _may_be_weight(view: Tensor) -> bool:
    return bool(view.shape) and view.dtype.kind not in ("int", "bool")


def _optimizer_tensors(tree: Node, optimizers: list[Mapping[Any, Any]]) -> set[Node]:
    """Looking at every path takes as long as opening the file, so only an unusual one gets that."""
    if optimizers:
        return set(Table.of([each["state"] for each in optimizers]).views)
    return {each.visit.value for each in classify(tree) if each.use == "optimizer"}


def _integer_at(record: Mapping[Any, Any], keys: Iterable[str]) -> int | None:
    return next((record[key] for key in keys if type(record.get(key)) is int), None)


def _optimizers(node: Node, depth: int = _DEEPEST_OPTIMIZER) -> Iterator[Mapping[Any, Any]]:
    if isinstance(node, Mapping) and is_optimizer_state(node):
        yield node
    elif depth and isinstance(node, Mapping | list | tuple):
        for item in node.values() if isinstance(node, Mapping) else node:
            if isinstance(item, Mapping | list | tuple):
                yield from _optimizers(item, depth - 1)


def _needs_no_state(optimizer: Mapping[Any, Any]) -> bool:
    """Plain SGD has none. Any other optimizer without state has had it dropped."""
    return all(
        "nesterov" in group and group.get("momentum") == 0 for group in optimizer["param_groups"]
    )


def _counter(optimizer: Mapping[Any, Any]) -> int | None:
    states = optimizer["state"].values() if isinstance(optimizer["state"], Mapping) else ()
    first = next(iter(states), None)
    count: object = first.get("step") if isinstance(first, Mapping) else None
    if type(count) is Tensor and not count.shape and not count.is_meta:
        count = Values(count).read(0, 1).item()
    return int(count) if isinstance(count, int | float) and 0 <= count < 1e18 else None
