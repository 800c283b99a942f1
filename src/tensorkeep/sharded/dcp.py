"""Reads a folder of `torch.distributed.checkpoint` as one tree of whole tensors, without torch.

Its index is `.metadata`, a pickle that says where each shard lies. None of its classes is run.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.core import limits
from tensorkeep.core.limits import Budget, check_expansion
from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.storage import LostStorage
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.core.tree.nodes import (
    Call,
    Global,
    Node,
    expect,
    expect_dict,
    is_tensor,
    stores_its_values,
)
from tensorkeep.errors import CorruptError, FormatError, TruncatedError
from tensorkeep.files.folders import Folder
from tensorkeep.files.sources import SliceSource, Source
from tensorkeep.files.stored import checksum_failure
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadFile, ReadOptions
from tensorkeep.formats.zip import layout
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.torch_reading import ints
from tensorkeep.sharded.assembly import (
    AssembledStorage,
    Chunk,
    SavedShard,
    coverage_fault,
    missing_ranks,
    shard_failure,
)

METADATA = ".metadata"
RANK_METADATA = re.compile(r"__(\d+)\.metadata")  # one per rank, with use_collectives=False
_LONGEST_NAME = 255
_SEAL = b"tensorkeep:crc32"
_Path = tuple[str | int, ...]
_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")
_UNSHARDED_PARTS = ("common.pt", "meta.pt")  # where Megatron and Lightning keep the rest


class Extent(NamedTuple):
    """Where a shard or a value is stored: as a rule, it is a whole file of `torch.save`."""

    file: str
    offset: int
    length: int
    crc: int | None = None  # our writer adds it for values, whose bytes may be anything


@dataclass
class Sharded:
    dtype: DType
    shape: Shape
    layout: str
    shards: dict[Chunk, Extent]  # without those that have no elements


@dataclass
class Index:
    entries: dict[str, Sharded | Extent] = field(default_factory=dict)
    planner_data: Node = None  # from stock's planner: each name's path in the nested state
    save_id: str | None = None
    stored: dict[Extent, str] = field(default_factory=dict)  # even empty shards, with their names
    is_sealed: bool = False  # so we wrote it, and every shard has a checksum

    def add_rank(self, other: Index) -> None:
        """Add what another rank saved alone. What both have is taken for a replica."""
        for name, entry in other.entries.items():
            known = self.entries.setdefault(name, entry)
            if isinstance(known, Sharded) and isinstance(entry, Sharded):
                if known.shape != entry.shape or known.dtype is not entry.dtype:
                    continue
                for chunk, extent in entry.shards.items():
                    known.shards.setdefault(chunk, extent)
        if type(self.planner_data) is dict and type(other.planner_data) is dict:
            self.planner_data.update(other.planner_data)

    def extents(self) -> list[Extent]:
        return [
            extent
            for entry in self.entries.values()
            for extent in (entry.shards.values() if isinstance(entry, Sharded) else (entry,))
        ]


def sealed(pickled: bytes) -> bytes:
    """The pickle with its checksum after it, where stock never looks."""
    return pickled + _SEAL + crc32(pickled).to_bytes(4, "little")


def read_index(source: Source) -> Index:
    data = source.read(0, source.size)
    if is_sealed := data.endswith(_SEAL, 0, -4):
        found, recorded = crc32(data[: -len(_SEAL) - 4]), int.from_bytes(data[-4:], "little")
        if found != recorded:
            raise _damaged(checksum_failure(found, recorded))
    budget = Budget(source.stored_size)
    root, _ = read_pickle(data, Reading(budget))
    if type(root) is not Call or not root.name.endswith("Metadata"):
        kind = root.name if type(root) is Call else type(root).__name__
        raise FormatError(f"its {METADATA} holds a {kind:.200}, and no list of shards")
    try:
        return _index(fields_of(root), budget, is_sealed)
    except KeyError as error:
        raise _damaged(f"it lacks {error!s:.200}") from None
    except (TypeError, ValueError) as error:
        raise _damaged(str(error)) from None


def _index(fields: dict[str, Any], budget: Budget, is_sealed: bool) -> Index:
    extents: dict[tuple[str, Shape | None], Extent] = {}
    for key, place in expect(fields["storage_data"], dict, "the table of shards").items():
        offsets = fields_of(key).get("offset")
        name = expect(fields_of(key)["fqn"], str, "a name")
        extents[name, None if offsets is None else ints(offsets)] = extent_of(place)
    index = Index(planner_data=fields.get("planner_data"), is_sealed=is_sealed)
    index.stored = {extent: name for (name, _), extent in extents.items()}
    for name, entry in expect(fields["state_dict_metadata"], dict, "the table of names").items():
        expect(name, str, "a name")
        if expect(entry, Call, "an entry").name.endswith("BytesStorageMetadata"):
            index.entries[name] = extents[name, None]
            continue
        index.entries[name] = tensor = _described_tensor(fields_of(entry))
        for listed in expect(fields_of(entry)["chunks"], list, "a list of shards"):
            chunk = Chunk(ints(fields_of(listed)["offsets"]), ints(fields_of(listed)["sizes"]))
            budget.spend(2 + len(chunk.sizes))
            # A shard that is listed but stored nowhere leaves a hole, which is reported by tensor.
            if 0 not in chunk.sizes and (extent := extents.get((name, chunk.offsets))):
                tensor.shards[chunk] = extent
    about_save = getattr(fields.get("storage_meta"), "state", None)
    if type(about_save) is dict and type(about_save.get("save_id")) is str:
        index.save_id = about_save["save_id"]
    return index


def _described_tensor(fields: dict[str, Any]) -> Sharded:
    properties = expect(fields["properties"], Call, "a tensor's properties").state
    if type(properties) is dict:
        properties = (properties["dtype"], properties.get("layout"))
    dtype, layout = expect(properties, tuple, "a tensor's properties")[:2]
    if type(dtype) is not Global or dtype.module != "torch" or dtype.name not in DTYPES:
        raise TypeError(f"a tensor has the unknown dtype {dtype if type(dtype) is Global else ''}")
    (layout_name,) = layout.args if type(layout) is Call else ("strided",)
    shape = ints(fields["size"])
    if min(shape, default=0) < 0:
        raise ValueError(f"a tensor has the shape {list(shape)}")
    layout_name = expect(layout_name, str, "a layout").removeprefix("torch.")
    return Sharded(DTYPES[dtype.name], shape, layout_name, {})


def extent_of(place: Node) -> Extent:
    fields = fields_of(place)
    if fields.get("transform_descriptors"):
        raise FormatError(
            "its shards went through one of torch's experimental stream extensions, such as zstd",
            "Load it with stock's FileSystemReader, and save it without `_extensions`",
        )
    offset = expect(fields["offset"], int, "a shard's offset")
    length = expect(fields["length"], int, "a shard's length")
    if offset < 0 or length < 0:
        raise ValueError(f"a shard has {length:,} bytes at offset {offset:,}")
    crc = expect(fields["crc32"], int, "a checksum") if "crc32" in fields else None
    file = expect(fields["relative_path"], str, "a file's name")
    if not file.isprintable() or len(file.encode()) > _LONGEST_NAME:
        raise ValueError(f"a shard is in the impossible file {file[:80]!r}")
    return Extent(posixpath.normpath(file), offset, length, crc)  # one name for each file


def fields_of(node: Node) -> dict[str, Any]:
    return expect(expect(node, Call, "a record").state, dict, "a record's state")


def _damaged(fault: str) -> CorruptError:
    return CorruptError(f"its {METADATA} is damaged: {fault}", "Fetch it again")


def nested(values: dict[str, Node], planner_data: Node, budget: Budget) -> dict[str, Node]:
    """`values` at the paths that the planner recorded. Where those do not fit, names stay flat."""
    recorded = planner_data if type(planner_data) is dict else {}
    # The planner has the order of the state; the index has it shuffled by rank.
    paths = {name: _path(name, path, budget) for name, path in recorded.items() if name in values}
    paths |= {name: (name,) for name in values if name not in paths}
    root = _Branch()
    for name, path in paths.items():
        branch: Any = root
        for step in path[:-1]:
            branch = branch.setdefault(step, _Branch())
            if type(branch) is not _Branch:
                return values
        if path[-1] in branch:
            return values
        branch[path[-1]] = values[name]
    return _containers(root, budget)


class _Branch(dict[Any, Node]):
    """A dict or a list in the making, told apart from a value that is a dict."""


def _path(name: str, path: Node, budget: Budget) -> _Path:
    if type(path) is not tuple or not path or type(path[0]) is not str:
        return (name,)
    budget.spend(len(path))
    if len(path) > limits.current().nesting:
        raise limits.exceeded("nesting", "its objects are nested too deeply")
    if not all(type(step) is str or (type(step) is int and 0 <= step < 1 << 32) for step in path):
        return (name,)
    steps = list(map(str, path))
    spells_name = sum(map(len, steps)) <= len(name) and ".".join(steps) == name
    return path if spells_name else (name,)


def _containers(root: _Branch, budget: Budget) -> dict[str, Node]:
    tree = dict(root)
    holders: list[Any] = [tree]
    for holder in holders:
        for key, value in holder.items() if type(holder) is dict else enumerate(holder):
            if type(value) is not _Branch:
                continue
            if all(type(step) is int for step in value):
                budget.spend(max(value))
                # An empty dict in a list leaves no trace; stock puts None in its place too.
                holder[key] = [value.get(at) for at in range(max(value) + 1)]
            else:
                holder[key] = dict(value)
            holders.append(holder[key])
    for holder in holders:
        if type(holder) is dict:
            _number_parameters(holder)
    return tree


def _number_parameters(branch: dict[Any, Node]) -> None:
    """The planner makes text of all keys, and an optimizer silently ignores state under "0"."""
    if is_optimizer_state(optimizer := branch) and type(state := optimizer["state"]) is dict:
        listed = (group["params"] for group in optimizer["param_groups"])
        keys = (key for params in listed if type(params) is list for key in params)
        numbers = {str(key): key for key in keys if type(key) is int and 0 <= key < 1 << 32}
        branch["state"] = {numbers.get(key, key): value for key, value in state.items()}


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    found = [*index_names(names), *(name for name in names if name.endswith(".distcp"))]
    return [[*found, *(name for name in _UNSHARDED_PARTS if name in names)]] if found else []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    names = folder.names()
    document, index = read_flat(folder, names, options)
    with ExitStack() as on_failure:
        on_failure.enter_context(document)
        flat = expect_dict(document.tree)
        document.tree = nested(flat, index.planner_data, document.reading.budget)
        for name in _UNSHARDED_PARTS:
            if name in names:
                document.sources.append(source := folder.open(name))
                _add_part(document, name, read_file(source))
        on_failure.pop_all()
    return document


def read_flat(folder: Folder, names: list[str], options: ReadOptions) -> tuple[Document, Index]:
    """A document, unchecked, whose tree has each entry under its name in the index."""
    if METADATA not in names and not options.salvage:
        _require_each_index(names)
    index, index_bytes, contents = _open(folder, index_names(names))
    reading = Reading(contents.budget, options.encoding)
    try:
        tree = {
            name: _tensor(entry, contents)
            if isinstance(entry, Sharded)
            else _value(name, entry, contents, reading, options)
            for name, entry in index.entries.items()
        }
        storages = (getattr(node, "storage", None) for node in tree.values())
        dense = sum(storage.nbytes for storage in storages if type(storage) is AssembledStorage)
        check_expansion(contents.size, dense, "its shards")
        if not index.is_sealed:
            tensors = (entry for entry in index.entries.values() if isinstance(entry, Sharded))
            contents.look_for_checksums(at for entry in tensors for at in entry.shards.values())
    except BaseException:
        contents.close()
        raise
    contents.version = index.save_id
    document = Document(catalog.DCP, tree, [contents], reading, checksummed=contents.checksummed)
    document.folder, document.structure_bytes = folder.name, index_bytes
    return document, index


def _require_each_index(names: list[str]) -> None:
    """Where each rank wrote an index of its own, only that lists what the rank alone held."""
    indexed = {int(found[1]) for found in map(RANK_METADATA.fullmatch, names) if found}
    stored = {int(found[1]) for found in map(_DATA_FILE.fullmatch, names) if found}
    if indexed and (absent := (stored | set(range(len(indexed)))) - indexed):
        raise missing_ranks(absent, f"there is no '__{min(absent)}{METADATA}'")


def _open(folder: Folder, names: list[str]) -> tuple[Index, int, DataFiles]:
    """The index and its files, which a save over the folder may replace between the two."""
    index, size = read_indexes(folder, names)
    while True:
        extents = index.extents()
        refuse_overlaps(extents)
        contents = DataFiles(folder, extents, size)
        if not contents.lacks_files:
            return index, size, contents
        with ExitStack() as stale:
            stale.callback(contents.close)
            now, size_now = read_indexes(folder, names)
            if now.save_id == index.save_id:
                stale.pop_all()
                return index, size, contents
        index, size = now, size_now


def _tensor(entry: Sharded, contents: DataFiles) -> Node:
    faults = filter(None, map(contents.fault, entry.shards.values()))
    fault = coverage_fault(entry.shape, entry.shards) or next(faults, None)
    # These have more than bytes, such as a scale or a conjugate bit, which only the shard records.
    special = entry.layout != "strided" or entry.dtype.kind in ("quantized", "complex")
    if not fault and special and len(entry.shards) == 1:
        ((chunk, extent),) = entry.shards.items()
        try:
            return read_shard(entry, chunk, contents)
        except CorruptError as error:
            fault = shard_failure(chunk, extent.file, error)
    if fault:
        lost = LostStorage(prod(entry.shape) * entry.dtype.itemsize, "cpu", entry.dtype, fault)
        return Tensor.contiguous(lost, entry.dtype, entry.shape)
    return _assembled(entry, contents)


def _value(
    name: str, extent: Extent, contents: DataFiles, reading: Reading, options: ReadOptions
) -> Node:
    try:
        if contents.is_zip(extent):
            return contents.tree_of(extent, reading)
        contents.budget.spend_bytes(extent.length)
        return contents.bytes_of(extent)
    except CorruptError as error:
        if options.salvage:
            return LostStorage(extent.length, "cpu", None, error.cause)
        raise CorruptError(
            f"the value {name!r:.200} is damaged: {error.cause}",
            f"Fetch {extent.file!r:.200} again, or get the rest with `tensorkeep recover`",
        ) from None


def _add_part(document: Document, name: str, part: Document) -> None:
    """Its entries go beside the sharded ones, or under its own name if any would clash."""
    document.absorb(part, name)
    tree = expect_dict(document.tree)
    if isinstance(part.tree, dict) and tree.keys().isdisjoint(part.tree):
        tree.update(part.tree)
    else:
        while name in tree:
            name += "_"
        tree[name] = part.tree


def _assembled(tensor: Sharded, contents: DataFiles) -> Tensor:
    shards = (
        SavedShard(chunk, extent.file, partial(_values, tensor, chunk, contents))
        for chunk, extent in tensor.shards.items()
    )
    storage = AssembledStorage(tensor.dtype, tensor.shape, shards, contents.origin)
    return Tensor.contiguous(storage, tensor.dtype, tensor.shape)


def read_shard(tensor: Sharded, chunk: Chunk, contents: DataFiles) -> Node:
    """The tree of one shard, which is a tensor unless a class of tensors saved it its own way."""
    node = contents.tree_of(tensor.shards[chunk])
    if type(node) is Call and node.how == "subclass" and is_tensor(node.args[0]):
        node = node.args[0]
    if type(node) is Call:
        return node
    if not is_tensor(node) or node.is_meta:
        raise CorruptError("there is no tensor with values")
    if node.dtype is not tensor.dtype or node.shape != chunk.sizes:
        raise CorruptError(
            f"there is a {node.dtype}{list(node.shape)} where a {tensor.dtype}{list(chunk.sizes)} "
            "is declared"
        )
    return node


def _values(tensor: Sharded, chunk: Chunk, contents: DataFiles) -> Tensor:
    node = read_shard(tensor, chunk, contents)
    if type(node) is Tensor and stores_its_values(node):
        return node
    kind = node.name if type(node) is Call else "view that torch resolves lazily"
    raise FormatError(
        f"a shard in {tensor.shards[chunk].file!r:.200} is a {kind:.200}, which only torch can "
        "put together",
        "Load it with tensorkeep.distributed.Reader",
    )


def index_names(names: Iterable[str], first_rank: int = 0) -> list[str]:
    """The index among the files of a folder, or else the index of each rank."""
    names = list(names)
    if METADATA in names:
        return [METADATA]
    ranks = {name: int(found[1]) for name in names if (found := RANK_METADATA.fullmatch(name))}
    return sorted(ranks, key=lambda name: (ranks[name] != first_rank, ranks[name]))


def read_indexes(folder: Folder, names: list[str]) -> tuple[Index, int]:
    """One index from the files of these names, and their size."""
    if not names:
        raise FormatError(f"it has no {METADATA}, so no sharded save has finished there")
    indexes, size = [], 0
    for name in names:
        with closing(folder.open(name)) as source:
            indexes.append(read_index(source))
            size += source.size
    for other in indexes[1:]:
        indexes[0].add_rank(other)
    return indexes[0], size


class DataFiles(Source):
    """The files that hold `extents`. Its size is theirs together, and closing it closes them."""

    def __init__(self, folder: Folder, extents: Iterable[Extent], index_bytes: int) -> None:
        super().__init__(folder.name, index_bytes)
        self._files: dict[str, Source | None] = {}
        self._opened: list[Source] = []
        self.checksummed = True  # as far as it has been read

        try:
            for name in dict.fromkeys(extent.file for extent in extents):
                self._files[name] = self._open(folder, name)
        except BaseException:
            self.close()
            raise
        self.stored_size = self.size
        self.budget = Budget(self.size)
        self.lacks_files = None in self._files.values()

    def fault(self, extent: Extent) -> str | None:
        """Why the extent cannot be read, as far as is known without reading."""
        file, end = self._files[extent.file], extent.offset + extent.length
        if file is None:
            return f"the file {extent.file!r:.200} is missing"
        if end > file.size:
            return f"the file {extent.file!r:.200} is truncated: {file.size:,} of {end:,} bytes"
        return None

    def bytes_of(self, extent: Extent) -> bytes:
        """All bytes of a value, checked if our writer recorded a checksum for them."""
        data = self._slice(extent).read(0, extent.length)
        if extent.crc is None:
            self.checksummed = False
        elif (found := crc32(data)) != extent.crc:
            raise CorruptError(checksum_failure(found, extent.crc))
        return data

    def is_zip(self, extent: Extent) -> bool:
        """By either end, so that a damaged zip does not pass for a planner's own bytes."""
        source = self._slice(extent)
        return source.peek(0, 4) == layout.LOCAL_MARK or (
            source.peek(max(extent.length - layout.END.size, 0), 4) == layout.END_MARK
        )

    def tree_of(self, extent: Extent, reading: Reading | None = None) -> Node:
        """What `torch.save` wrote in the extent. Its storages are still in the file."""
        options = SharedReading(shared=reading or Reading(self.budget))
        try:
            document: Document = catalog.ZIP.read(self._slice(extent), options)
        except FormatError as error:
            raise CorruptError(error.cause) from None
        self._opened += document.sources[1:]
        document.check()
        if not document.checksummed:
            if extent.crc is None:
                self.checksummed = False
            else:
                self.bytes_of(extent)
        return document.tree

    def look_for_checksums(self, shards: Iterable[Extent]) -> None:
        """torch turns them off for a whole process, so one shard tells for all of its file."""
        for extent in {extent.file: extent for extent in shards}.values():
            with suppress(CorruptError):  # which is reported with the shard's tensor
                self.tree_of(extent)

    def close(self) -> None:
        super().close()
        for source in self._opened:
            source.close()

    def _slice(self, extent: Extent) -> Source:
        self.check_usable()
        if fault := self.fault(extent):
            raise TruncatedError(fault)
        file = self._files[extent.file]
        assert file
        return SliceSource(file, extent.offset, extent.length)

    def _open(self, folder: Folder, name: str) -> Source | None:
        try:
            source = folder.open(name)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        source.origin = self.origin
        self._opened.append(source)
        self.size += source.size
        return source


@contextmanager
def naming_damage(name: str, extent: Extent) -> Iterator[None]:
    """Say which entry a `CorruptError` is about, and which file holds it."""
    try:
        yield
    except CorruptError as error:
        advice = f"Fetch {extent.file!r:.200} again"
        raise CorruptError(f"{name!r:.200} is damaged: {error.cause}", advice) from None


def refuse_overlaps(extents: Iterable[Extent]) -> None:
    """Bytes that served many shards would let a small folder describe a huge checkpoint."""
    places = sorted(extent[:3] for extent in extents)
    for (file, offset, size), (next_file, next_offset, _) in pairwise(places):
        if file == next_file and offset + size > next_offset:
            raise CorruptError(
                f"its {METADATA} is damaged: two shards overlap at byte {next_offset:,} of "
                f"{file!r:.200}",
                "Fetch it again",
            )


@dataclass(frozen=True)
class SharedReading(ReadOptions):
    """Has every file that is read use `shared`, and so one budget and one transcript."""

    shared: Reading = field(kw_only=True)

    def reading(self, source: Source) -> Reading:
        return self.shared
