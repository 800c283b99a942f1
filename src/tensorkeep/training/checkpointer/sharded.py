"""The Checkpointer's store under a process group: one sharded folder for each checkpoint.

What the ranks have in common is stored once, under its own name. The *home* of an object is the
lowest rank that has the same, and an object whose home is not rank 0 is stored under
`tensorkeep.ranks.<home>`. Each rank notes its random state there, and the homes of its objects.

A rank may share an object with its home and still differ in a few entries, such as buffers. Its
versions of those are stored beside that, and it notes which entries they replace.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor

from tensorkeep.api.realize import realize
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node, Table, expect_dict
from tensorkeep.distributed.in_place import local_parts
from tensorkeep.distributed.storage import LoadPlanner, Reader, Writer, existing_folder
from tensorkeep.errors import (
    CorruptError,
    FormatError,
    MismatchError,
    TensorkeepWarning,
    about,
    listing,
)
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.frameworks.gate import Trust
from tensorkeep.frameworks.torch import to_torch
from tensorkeep.runs.header import OWN_FIELDS, Header
from tensorkeep.sharded.assembly import coverage_fault
from tensorkeep.sharded.dcp import (
    METADATA,
    DataFiles,
    Extent,
    Index,
    Sharded,
    index_names,
    naming_damage,
    read_flat,
    read_indexes,
    refuse_overlaps,
)
from tensorkeep.training import OWN_KEY
from tensorkeep.training.background import Snapshots
from tensorkeep.training.checkpointer.devices import parameters_of, random_state
from tensorkeep.training.checkpointer.sharded_entries import (
    Entries,
    KeyPath,
    Placement,
    SnapshotPlanner,
    from_outline,
    is_sharded_tensor,
    placements,
)
from tensorkeep.training.checkpointer.state import LiveState
from tensorkeep.training.checkpointer.store import (
    CheckpointStore,
    NonFinite,
    StoredState,
    equal_shares,
)
from tensorkeep.training.live import PRE_HOOKS, innermost
from tensorkeep.training.model_writes import call_leniently

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
Share = list[tuple[Extent, str]]  # each with the name of its entry


class ShardedStore(CheckpointStore):
    suffix = ""

    def snapshot(
        self, path: str, header: Header, live: LiveState, snapshots: Snapshots
    ) -> Callable[[], NonFinite]:
        # Our notes are a value like any other, so that equal ones are stored once.
        states = {**live.states, OWN_KEY: live.notes}
        placed = placements(states, live.objects, self._ranks)
        with self._ranks.all_or_none():
            entries, weights = self._entries(header, states, placed, live)
            planner = SnapshotPlanner(entries, snapshots)
        return partial(self._write, path, planner, weights)

    def header(self, path: str) -> Header | None:
        own = {f"{OWN_KEY}.{field}": field for field in OWN_FIELDS}
        values = _read_values(path, ["step", "metrics", *own])
        values[OWN_KEY] = {field: values[name] for name, field in own.items() if name in values}
        with about(places.name_of(path)):
            return Header.of(values)

    def shares(self, path: str, count: int) -> list[Share]:
        """Check the index, and divide all that it lists, so that no other rank needs to read it.

        Shares follow the files, so a rank gets about its own file where all wrote equally much.
        What one rank wrote for all, as under DDP, is spread over all.
        """
        with _folder(path) as folder:
            index = _index(folder)
            refuse_overlaps(index.extents())
            listed: Share = []
            for name, entry in index.entries.items():
                if not isinstance(entry, Sharded):
                    listed.append((entry, name))
                elif fault := coverage_fault(entry.shape, entry.shards):
                    raise CorruptError(fault, paths=[name])
                else:
                    listed += [(extent, name) for extent in entry.shards.values()]
        # By length first, so that the file of rank 2 comes before that of rank 10.
        listed.sort(key=lambda item: (len(item[0].file), item[0].file, item[0].offset))
        return equal_shares({item: item[0].length for item in listed}, count)

    @staticmethod
    def verify_share(path: str, share: Share) -> None:
        extents = [extent for extent, _ in share]
        with _folder(path) as folder, closing(DataFiles(folder, extents, 0)) as files:
            for extent, name in share:
                with naming_damage(name, extent):
                    if extent.crc is not None:
                        files.bytes_of(extent)
                    else:
                        for storage in Table.of(files.tree_of(extent)).by_storage():
                            storage.verify()

    def delete(self, path: str) -> None:
        # The index first, so that no part passes for the whole.
        places.remove(places.child(path, METADATA))
        places.remove(path, folder=True)

    def _open(self, path: str) -> Document:
        folder = existing_folder(path)
        with about(folder.name), ExitStack() as on_failure:
            document, _ = read_flat(folder, folder.names(), ReadOptions())
            on_failure.enter_context(document)
            document.become_origin()
            document.check()
            on_failure.pop_all()
        return document

    def _stored(
        self, path: str, document: Document, objects: Mapping[str, Any], strict: bool
    ) -> StoredState:
        """The objects' states come with this rank's shards in them."""
        tree: dict[str, Any] = expect_dict(document.tree)
        rank = self._ranks.rank
        ranks, outlines = _outlines(tree, rank)
        if ranks == self._ranks.count:
            tree = tree | from_outline(tree.get(_name(rank, "replaced"), {}), tree)
        else:
            self._check_redistribution(tree, ranks, objects, strict)
        sharded = tree.get(_name(rank % ranks, "sharded"), ())
        # Asking any other object for its state could start it, as it does a data loader.
        templates = {
            name: owner
            for name, owner in objects.items()
            if name in outlines
            if name in sharded or isinstance(owner, torch.nn.Module | torch.optim.Optimizer)
        }
        saved = {name: from_outline(outlines[name], tree) for name in templates}
        entries = tree | _read_shards(path, tree, templates, saved)
        states = {name: from_outline(outline, entries) for name, outline in outlines.items()}
        notes = states.pop(OWN_KEY, None)
        return StoredState(states, notes, tree.get(_name(rank, "random")))

    def _entries(
        self, header: Header, states: dict[str, Any], placed: dict[str, Placement], live: LiveState
    ) -> tuple[Entries, set[str]]:
        """What this rank writes, and the names of the entries that its weights are spread over."""
        entries, rank = Entries(), self._ranks.rank
        outlines, sharded = {}, []
        elsewhere: set[str] = set()
        of_weights: set[str] = set()
        replaced: dict[str, str] = {}
        for name, (home, exceptions) in placed.items():
            known = len(entries.values)
            path = (*_path(home, "state"), name) if home or name == OWN_KEY else (name,)
            outline = entries.spread(path, states[name])
            added = list(entries.values)[known:]
            whole = [key for key in added if not is_sharded_tensor(entries.values[key])]
            if whole != added:
                sharded.append(name)
            for at, holder in exceptions.items():
                key = added[at]
                replaced[key] = entries.add((*_path(holder, "own"), key), entries.values[key])
                if holder != rank:
                    elsewhere.add(replaced[key])
            if name in live.weights:
                of_weights.update(list(entries.values)[known:])
            if home == rank:
                outlines[name] = outline
            else:
                elsewhere.update(whole)
        entries.values = {k: v for k, v in entries.values.items() if k not in elsewhere}
        entries.add(_path(rank, "sharded"), sharded)
        entries.add(_path(rank, "homes"), {name: each.home for name, each in placed.items()})
        if replaced:
            entries.add(_path(rank, "replaced"), replaced)
        entries.add(_path(rank, "outlines"), outlines)
        entries.add(_path(rank, "random"), random_state(live.given))
        if rank == 0:
            fields = header.entries()
            for key, value in {**fields.pop(OWN_KEY), "world_size": self._ranks.count}.items():
                entries.add((OWN_KEY, key), value)
            for key, value in fields.items():
                entries.add((key,), value)
        return entries, of_weights

    def _write(self, path: str, planner: SnapshotPlanner, weights: set[str]) -> NonFinite:
        own = NonFinite.among(planner.copies_of(weights))
        found = NonFinite.joined(self._ranks.gather_in_background(own))
        planner.set_value(f"{OWN_KEY}.non_finite", found.count)
        writer, group = Writer(path), self._ranks.storage_group
        try:
            save({}, storage_writer=writer, planner=planner, process_group=group)
        except CheckpointException as wrapped:
            # It is no Exception, and hides whether the disk is full or a value unsavable.
            raise wrapped.failures[min(wrapped.failures)][0] from None
        return found

    def _check_redistribution(
        self, tree: dict[str, Any], ranks: int, objects: Mapping[str, Any], strict: bool
    ) -> None:
        """State that differed between ranks has no exact counterpart on another number of them."""
        saved_objects = tree.get(f"{OWN_KEY}.objects", ())
        not_restored = {OWN_KEY, *saved_objects}.difference(objects)
        whole: set[str] = set()
        entries: set[str] = set()
        for rank in range(1, ranks):
            whole.update(
                name for name in tree.get(_name(rank, "outlines"), ()) if name not in not_restored
            )
            entries.update(tree.get(_name(rank, "replaced"), ()))
        # These estimate the same on every rank, and DDP itself takes rank 0's.
        entries = {key for key in entries if key.rpartition(".")[2] not in _RUNNING_STATISTICS}
        inside = sorted(key for key in entries if key.partition(".")[0] not in not_restored)
        differed = f"differed between the {ranks} ranks that saved, and {self._ranks.count} restore"
        if strict and (refused := sorted(whole.intersection(objects))):
            raise MismatchError(
                f"{listing(refused)} {differed}",
                f"Resume on {ranks} ranks, or leave that out with {refused[0]}=None. With "
                f"strict=False, each rank r gets the state of rank r % {ranks}",
            )
        for names, source in ((sorted(whole), f"rank r % {ranks}"), (inside, "the lowest rank")):
            if names:
                message = f"{listing(names)} {differed}. Each rank r gets that of {source}"
                warnings.warn(message, TensorkeepWarning, stacklevel=2)


def _path(rank: int, part: str) -> KeyPath:
    return OWN_KEY, "ranks", str(rank), part


def _name(rank: int, part: str) -> str:
    return ".".join(map(str, _path(rank, part)))


def _outlines(tree: dict[str, Any], rank: int) -> tuple[int, dict[str, Node]]:
    """How many ranks saved, and the outline of each name for this one."""
    try:
        ranks = tree[f"{OWN_KEY}.world_size"]
        homes = tree[_name(0, "homes")] | tree[_name(rank % ranks, "homes")]
        return ranks, {name: tree[_name(home, "outlines")][name] for name, home in homes.items()}
    except (LookupError, TypeError, ArithmeticError) as error:
        raise CorruptError(f"its record of the ranks is damaged ({error!r:.200})") from None


def _read_values(path: str, names: Iterable[str]) -> dict[str, Any]:
    """The entries of these names that are plain values. Others are left out."""
    with _folder(path) as folder:
        entries = _index(folder).entries
        wanted = {name: entry for name in names if isinstance(entry := entries.get(name), Extent)}
        values = {}
        with closing(DataFiles(folder, wanted.values(), 0)) as files:
            for name, extent in wanted.items():
                with naming_damage(name, extent):
                    values[name] = realize(files.tree_of(extent), Trust(None, ()))
        return values


@contextmanager
def _folder(path: str) -> Iterator[Folder]:
    folder = existing_folder(path)
    with about(folder.name):
        yield folder


def _index(folder: Folder) -> Index:
    return read_indexes(folder, index_names(folder.names()))[0]


def _read_shards(
    path: str, entries: dict[str, Node], objects: Mapping[str, Any], saved: dict[str, Node]
) -> dict[str, torch.Tensor]:
    """This rank's part of each tensor that needs a new DTensor, by its name in `entries`."""
    names = {id(node): name for name, node in entries.items()}
    in_place = {name: set(map(id, _filled_in_place(owner))) for name, owner in objects.items()}
    shards = {
        names[id(node)]: torch.empty_like(like.detach(), dtype=to_torch(node.dtype))
        for name, owner in objects.items()
        for node, like in _counterparts(owner, saved[name])
        if isinstance(like, DTensor) and type(node) is Tensor and node.shape == like.shape
        if id(node) in names and not (id(like) in in_place[name] and _can_stream(node, like))
    }
    if shards:
        reader, planner = Reader(path), LoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(shards, reader.read_metadata())
        reader.read_data(planner.create_local_plan(), planner)
    return shards


def _filled_in_place(owner: Any) -> list[torch.Tensor]:
    """A model's tensors, or the parameters whose state an optimizer's load streams."""
    if isinstance(owner, torch.nn.Module):
        return [*owner.parameters(), *owner.buffers()]
    if isinstance(owner, torch.optim.Optimizer) and not vars(innermost(owner)).get(PRE_HOOKS):
        return parameters_of(owner)
    return []


def _can_stream(node: Tensor, like: DTensor) -> bool:
    try:
        return local_parts(like, node) is not None
    except FormatError:  # its shards are of a class that only torch can read
        return False


def _counterparts(owner: Any, saved: Node) -> Iterator[tuple[Node, Any]]:
    """Pairs of a saved value and a live one whose sharding it should get."""
    if isinstance(owner, torch.optim.Optimizer):
        state = saved.get("state", {}) if isinstance(saved, dict) else {}
        for index, parameter in enumerate(parameters_of(owner)):
            yield from ((node, parameter) for node in state.get(index, {}).values())
        return
    if isinstance(owner, torch.nn.Module):
        pairs = [(saved, call_leniently(owner.state_dict, keep_vars=True))]
    else:
        pairs = [(saved, owner.state_dict() if hasattr(owner, "state_dict") else None)]
    while pairs:
        node, live = pairs.pop()
        if isinstance(node, dict) and isinstance(live, Mapping):
            pairs += [(value, live.get(key)) for key, value in node.items()]
        elif isinstance(node, list | tuple) and isinstance(live, list | tuple):
            pairs += zip(node, live, strict=False)
        else:
            yield node, live
