"""Reads `.metadata`, the pickle that says where each shard lies. None of its classes is run."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.core import limits
from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.views import Shape
from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.core.tree.nodes import Call, Global, Node, expect
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import checksum_failure
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.torch_reading import ints
from tensorkeep.sharded.assembly import Chunk

METADATA = ".metadata"
RANK_METADATA = re.compile(r"__(\d+)\.metadata")  # one per rank, with use_collectives=False
_LONGEST_NAME = 255
_SEAL = b"tensorkeep:crc32"
_Path = tuple[str | int, ...]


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
        index.entries[name] = tensor = _tensor(fields_of(entry))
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


def _tensor(fields: dict[str, Any]) -> Sharded:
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
