"""Reads one `torch.save` for each rank, of sharded tensors, as one tree of whole tensors."""

from __future__ import annotations

import copy
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any, TypeVar

from tensorkeep.core.tensors.storage import LostStorage, Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.children import children
from tensorkeep.core.tree.copier import Copier
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, Node, expect_dict, is_tensor
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.errors import CorruptError, TensorkeepError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, NotAssembledError, ReadFile, ReadOptions
from tensorkeep.formats.shards import lack_by_config, read_config
from tensorkeep.formats.single_piece import is_sharded
from tensorkeep.sharded.assembly import (
    Block,
    Chunk,
    PieceSet,
    interpreting,
    mismatch,
    missing_ranks,
)
from tensorkeep.sharded.dtensors import LocalPart, LocalParts
from tensorkeep.sharded.step_words import EPOCH_KEYS, EPOCH_WORDS, STEP_KEYS, STEP_WORDS
from tensorkeep.values.stream import same_values

_MOST_TRIED = 32  # series of one folder, each of which costs the reading of a pickle or two
_SAVED_BY_TORCH = (catalog.LEGACY, catalog.ZIP)
_SUFFIXES = ("pt", "pth", "bin", "ckpt", "tar", "pkl", "")
_NUMBER = re.compile(r"(?<!\d)\d{1,6}(?!\d)")
_RANK = re.compile(r"(?:rank|shard)[-_=.]?(\d{1,6})(?!\d)", re.IGNORECASE)
_WORLD = re.compile(r"(?:world[-_]?size|[-_]of)[-_=]?(\d{1,6})(?!\d)", re.IGNORECASE)
_STEP = re.compile(rf"(?:{EPOCH_WORDS}|{STEP_WORDS})[-_=.]?\*", re.IGNORECASE)
_NOT_THE_MODEL = re.compile(r"optim|extra|rng|random|sched|data", re.IGNORECASE)
_T = TypeVar("_T")
Versions = dict[int, Node]  # what each rank has at one path
_COUNTERS = {*STEP_KEYS, *EPOCH_KEYS, "steps"}  # which may also be the length of the whole run


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    """The series that are likeliest to be a model. Names alone never make a set."""
    likely = _series_among(names)[:_MOST_TRIED]
    for _, alike in groupby(likely, lambda series: series.preference):
        if found := list(islice((each for each in alike if _is_set(folder, each)), 2)):
            return [list(series.names.values()) for series in found]
    return []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    series = max(_series_among(folder.names()), key=lambda series: len(series.names))
    with PieceSet(folder, options, read_file) as pieces:
        for name in series.names.values():
            pieces.read(name)
        parts = LocalParts(pieces.budget)
        tree = _Merger(pieces, _by_rank(pieces, series, parts), parts).merge()
        if config := read_config(folder):
            pieces.refuse(lack_by_config(config, tensors_by_path(tree)))
        return pieces.document(catalog.RANKS, tree)


def _by_rank(pieces: PieceSet, series: Series, parts: LocalParts) -> dict[int, str]:
    """The content of a file tells its rank, and its name only where the content does not."""
    names: dict[int, str] = {}
    job = set(range(world_size_in(series.pattern) or 0))
    for number, name in series.names.items():
        rank = number
        with interpreting(name):
            for own, peers in parts.ranks_within(pieces.files[name].table):
                rank = rank if own is None else own
                job |= peers
        if names.setdefault(rank, name) != name:
            raise mismatch(name, names[rank], f"both were saved by rank {rank}")
    # Whether an absent rank held replicas or a pipeline stage, the other ranks do not record.
    pieces.budget.spend(count := max(job | names.keys()) + 1)
    if absent := set(range(count)) - names.keys():
        example = next(iter(names.values()))
        pieces.refuse(missing_ranks(absent, f"{example!r} was saved by a job of {count:,} ranks"))
    return dict(sorted(names.items()))


def world_size_in(name: str) -> int | None:
    return int(found[1]) if (found := _WORLD.search(name)) else None


def job_size(piece: Document) -> int:
    """The number of ranks that its sharded tensors record."""
    found = LocalParts(piece.reading.budget).ranks_within(piece.table)
    return next((len(job) for _, job in found), 0)


def ask_of_file(folder: Folder, name: str, question: Callable[[Document], _T]) -> _T | None:
    """None if the file is damaged, or if `torch.save` did not write it."""
    with suppress(TensorkeepError, OSError), closing(folder.open(name)) as source:
        if format := catalog.format_of(source.peek(0, catalog.HEAD), source, _SAVED_BY_TORCH):
            with format.read(source, ReadOptions()) as piece, interpreting(name):
                return question(piece)
    return None


def _is_set(folder: Folder, series: Series) -> bool:
    savers = (ask_of_file(folder, name, _saver) for name in islice(series.names.values(), 2))
    if series.says_rank:  # one of the two may be damaged
        return any(saver is not None for saver in savers)
    # Other numbered files may be the steps that one rank saved.
    return (first := next(savers)) is not None and next(savers) not in (None, first)


def _saver(piece: Document) -> int | str | None:
    """The rank that saved it, or its name if that is unknown. None if nothing in it is sharded."""
    found = LocalParts(piece.reading.budget).ranks_within(piece.table)
    try:
        return next((piece.name if rank is None else rank for rank, _ in found), None)
    except NotAssembledError:
        return piece.name


@dataclass
class Series:
    """Files whose names differ only in one number."""

    pattern: str  # with a `*` for the number
    says_rank: bool  # whether the names call the number a rank
    names: dict[int, str] = field(default_factory=dict)  # by that number

    @property
    def may_be_of_ranks(self) -> bool:
        """Numbers that are not called ranks must start at 0, and not be called steps."""
        counts_from_0 = 0 in self.names and len(self.names) > 1
        return self.says_rank or (counts_from_0 and not _STEP.search(self.pattern))

    @property
    def preference(self) -> tuple[bool, bool]:
        """A sort key that puts files that are named as a model first."""
        return bool(_NOT_THE_MODEL.search(self.pattern)), "model" not in self.pattern.lower()


def _series_among(names: list[str]) -> list[Series]:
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


class _Merger(Copier):
    """Sharded tensors become whole, and dicts get the keys of all ranks, as pipeline stages need.

    Of any other value the first rank's is taken, and those that differ from it are set aside.
    """

    def __init__(self, pieces: PieceSet, names: Mapping[int, str], parts: LocalParts) -> None:
        super().__init__()
        self._pieces, self._names, self._parts = pieces, names, parts
        self._whole: dict[int, Tensor] = {}  # by the id of a sharded tensor
        self._extended: dict[int, Node] = {}  # by the id of a dict
        self._differing: dict[str, None] = {}

    def merge(self) -> Node:
        trees = {rank: self._pieces.files[name].tree for rank, name in self._names.items()}
        queue, seen = deque([("", trees)]), set()
        while queue:
            path, versions = queue.popleft()
            first = next(iter(versions.values()))
            self._pieces.budget.spend(len(versions))
            self._pieces.budget.spend_bytes(len(path))
            if type(first) not in ATOMS and id(first) in seen:
                continue
            seen.add(id(first))
            if any(map(is_sharded, versions.values())):
                self._whole[id(first)] = self._assemble(path, versions)
            elif (inside := self._inside(versions)) is None:
                self._compare(path, versions)
            else:
                queue += ((f"{path}.{n}" if path else n, each) for n, each in inside.items())
        if self._differing:
            self._pieces.notes.append(
                f"The ranks differ in {listing(self._differing, 4)}, so the first rank's is taken"
            )
        return self.copy(next(iter(trees.values())))

    def leaf(self, node: Node) -> Any:
        return self._whole.get(id(node)) or super().leaf(node)

    def contents(self, node: Node) -> Node:
        return self._extended.get(id(node), node)

    def _inside(self, versions: Versions) -> dict[str, Versions] | None:
        """The versions of each child, or None for what is taken or compared as a whole."""
        first, *others = versions.values()
        if is_tensor(first) or any(type(other) is not type(first) for other in others):
            return None
        inside: dict[str, Versions] = {}
        for rank, node in versions.items():
            for child in children(node):
                inside.setdefault(child.name or "", {})[rank] = child.value
        if isinstance(first, dict):
            self._extended[id(first)] = extended = copy.copy(first)
            for other in map(expect_dict, others):
                extended.update({key: value for key, value in other.items() if key not in extended})
            return inside
        values = (value for each in inside.values() for value in each.values())
        is_alike = all(len(each) == len(versions) for each in inside.values())
        return inside if is_alike and not ATOMS.issuperset(map(type, values)) else None

    def _compare(self, path: str, versions: Versions) -> None:
        (first_rank, first), *others = versions.items()
        for rank, value in others:
            if _is_same(first, value):
                self._pieces.set_aside("replica", self._names[rank], value)
            elif type(first) is type(value) is int and _is_counter(path):
                difference = f"its {path!r} is {value % 10**18}, not {first % 10**18}"
                raise mismatch(self._names[rank], self._names[first_rank], difference)
            else:
                self._set_aside(path, rank, value)

    def _set_aside(self, path: str, rank: int, value: Node) -> None:
        if _is_parameter(path, value) and not self._pieces.salvage:
            raise NotAssembledError(
                f"the ranks have different values for the parameter {path!r:.200}, and nothing "
                "says how those fit together",
                "Use the converter of the code that trained it. Each file opens alone",
            )
        self._differing[path] = None
        self._pieces.set_aside("other", f"{path}#rank{rank}", value)

    def _assemble(self, path: str, versions: Versions) -> Tensor:
        held = self._local_parts(path, versions)
        parts: dict[Chunk, Block] = {}
        for rank, local in held.items():
            unlike = []
            for chunk, values in local.blocks.items():
                known = parts.setdefault(chunk, Block(self._names[rank], values)).values
                if known is not values and _is_same(known, values):
                    self._pieces.set_aside("replica", self._names[rank], values)
                elif known is not values:
                    unlike.append(values)
            if unlike:
                self._set_aside(path, rank, unlike[0] if len(unlike) == 1 else unlike)
        first = next(iter(held.values()))
        whole = self._pieces.assemble(first.dtype, first.shape, parts)
        lacking = [rank for rank in self._names if rank in first.peers and rank not in held]
        if lacking and type(whole.storage) is LostStorage and not self._pieces.salvage:
            other = self._names[next(iter(held))]
            raise mismatch(self._names[lacking[0]], other, f"it lacks {path!r:.200}")
        return whole

    def _local_parts(self, path: str, versions: Versions) -> dict[int, LocalPart]:
        """Those of the ranks that hold some of the tensor, all of which describe it alike."""
        held: dict[int, LocalPart] = {}
        usual = self._names[next(rank for rank in versions if is_sharded(versions[rank]))]
        for rank, node in versions.items():
            if not is_sharded(node):
                raise mismatch(self._names[rank], usual, f"its {path!r:.200} is not sharded")
            with interpreting(self._names[rank]):
                held[rank] = self._parts.of(node)
        held = {rank: local for rank, local in held.items() if local.layout is not None} or held
        (first_rank, first), *others = held.items()
        for rank, local in others:
            if (local.dtype, local.shape) != (first.dtype, first.shape):
                own, other = (f"{each.dtype}{list(each.shape)}" for each in (local, first))
                difference = f"its {path!r:.200} is {own}, not {other}"
            elif local.layout != first.layout:
                difference = f"its {path!r:.200} is sharded in another way"
            else:
                continue
            raise mismatch(self._names[rank], self._names[first_rank], difference)
        return held


def _is_parameter(path: str, value: Node) -> bool:
    """Buffers and random state may differ between replicas. Weights that differ are shards."""
    is_named = path.rpartition(".")[2] in ("weight", "bias")
    return is_tensor(value) and (value.parameter or is_named)


def _is_counter(path: str) -> bool:
    """Whether it names the run's step. Deeper in the tree, the same names mean other things."""
    return path.count(".") <= 1 and path.rpartition(".")[2] in _COUNTERS


def _is_same(first: Node, second: Node) -> bool:
    """False where it cannot be told."""
    if type(first) is not type(second):
        return False
    if type(first) is Tensor and type(second) is Tensor:
        return _has_same_values(first, second)
    if type(first) in ATOMS or type(first) is Global:
        return bool(first == second or (first != first and second != second))
    if is_tensor(first) or isinstance(first, Storage):
        return False
    if type(first) is Call and type(second) is Call and first.name != second.name:
        return False
    values, others = ([child.value for child in children(node)] for node in (first, second))
    if not ATOMS.issuperset(map(type, [*values, *others])):
        return False
    return first == second if type(first) in (set, frozenset) else values == others


def _has_same_values(first: Tensor, second: Tensor) -> bool:
    """Equal checksums spare the reading. Damage is reported when the tensor itself is read."""
    if first.is_meta or second.is_meta or first.fault() or second.fault():
        return first.is_meta and second.is_meta
    if _checksum(first) is not None and _checksum(first) == _checksum(second):
        return True
    try:
        return same_values(first, second)
    except CorruptError:
        return False


def _checksum(tensor: Tensor) -> tuple[object, ...] | None:
    if isinstance(storage := tensor.storage, StoredRange) and storage.crc is not None:
        return storage.crc, storage.nbytes, *tensor.identity[1:]
    return None
