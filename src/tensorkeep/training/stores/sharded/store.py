"""The Checkpointer's store under a process group: one sharded folder for each checkpoint.

What the ranks have in common is stored once, under its own name. The *home* of an object is the
lowest rank that has the same, and an object whose home is not rank 0 is stored under
`tensorkeep.ranks.<home>`. Each rank notes its random state there, and the homes of its objects.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_saver import save

from tensorkeep.core.tree.nodes import Node
from tensorkeep.distributed.folder import existing_folder
from tensorkeep.distributed.reader import Reader
from tensorkeep.distributed.writer import Writer
from tensorkeep.errors import (
    CorruptError,
    FormatError,
    TensorkeepError,
    TensorkeepWarning,
    about,
    listing,
)
from tensorkeep.files import places
from tensorkeep.files.places import StorageOptions
from tensorkeep.formats.dcp.metadata import METADATA
from tensorkeep.formats.dcp.reader import read_flat
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.training import OWN_KEY
from tensorkeep.training.live.copy import read
from tensorkeep.training.stores.base import Header
from tensorkeep.training.stores.random_state import random_state, set_random_state
from tensorkeep.training.stores.sharded.flatten import Entries, KeyPath, filled, is_sharded
from tensorkeep.training.stores.sharded.planner import SnapshotPlanner
from tensorkeep.training.stores.sharded.replicas import fingerprint, homes_of
from tensorkeep.training.stores.sharded.resharding import read_shards
from tensorkeep.training.stores.snapshot import Snapshots
from tensorkeep.training.stores.stateful import restore_objects, states_of, usable_device

_T = TypeVar("_T")


class ShardedStore:
    suffix = ""

    def __init__(self, allow: Any = (), storage_options: StorageOptions = None) -> None:
        self._allow = allow
        self._options = storage_options
        self._snapshots = Snapshots()
        self._world: object = None
        self._group: Any = None
        self._background_group: Any = None
        self.rank, self._ranks = 0, 1
        self._join()

    def snapshot(
        self, path: str, header: Header, objects: Mapping[str, Any], values: Mapping[str, Any]
    ) -> Callable[[], None]:
        with self._all_or_none():
            states = {**states_of(objects), **values}
            own = {name: fingerprint(objects.get(name), state) for name, state in states.items()}
        every = self.gather(own)
        with self._all_or_none():
            homes = homes_of(own, every)
            planner = SnapshotPlanner(self._entries(header, states, homes), self._snapshots)
        writer = Writer(path, storage_options=self._options)
        return partial(_write, writer, planner, self._background_group)

    def restore(self, path: str, objects: Mapping[str, Any]) -> dict[str, Any]:
        self._join()
        with ExitStack() as opened:
            with self._all_or_none():  # so that damage to one rank's shards leaves all as they are
                document = opened.enter_context(_opened(path, self._options))
                saved, values = self._read(path, document, objects)
                random = read(document.tree.get(_name(self.rank, "random")), document)
            with self._all_or_none():
                restore_objects(objects, saved, document, self._allow)
        # A rank that did not exist keeps its generators, so that no two share their numbers.
        if random is not None:
            set_random_state(random)
        return values

    def gather(self, value: _T) -> list[_T]:
        self._join()
        values = [value] * self._ranks
        if self._ranks > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def header(self, path: str) -> Header | None:
        with _opened(path, self._options) as document:
            return _header(document)

    def verify(self, path: str) -> None:
        with _opened(path, self._options) as document:
            for storage in document.table.by_storage():
                storage.verify()

    def delete(self, path: str) -> None:
        # The index first, so that no part passes for the whole.
        places.remove(places.child(path, METADATA), self._options)
        places.remove(path, self._options, folder=True)

    def close(self) -> None:
        self._snapshots.release()

    def _join(self) -> None:
        """Follow the default process group, which may come and go while a store lives."""
        if (world := dist.group.WORLD) is self._world:
            return
        self._world = world
        self.rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if world else (0, 1)
        # A group for each thread, so that no collective of ours can meet one of another thread's.
        self._group, self._background_group = (
            dist.new_group(backend="gloo") if self._ranks > 1 else None for _ in range(2)
        )

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """If one rank fails all do, or else the others would wait for it later."""
        failure: tuple[type[Exception], str] | None = None
        try:
            yield
        except Exception as error:
            kind = type(error) if isinstance(error, TensorkeepError) else RuntimeError
            self.gather((kind, f"on rank {self.rank}, {error}"))
            raise
        for theirs, message in filter(None, self.gather(failure)):
            raise theirs(message)

    def _read(
        self, path: str, document: Document, objects: Mapping[str, Any]
    ) -> tuple[dict[str, Node], dict[str, Any]]:
        """The objects' states, as trees with this rank's shards in them, and the plain values."""
        header, tree = _header(document), document.tree
        if header is None:
            raise FormatError("a Checkpointer did not write it", "Read it with tensorkeep.load")
        ranks, outlines = _outlines(tree, self.rank)
        if ranks != self._ranks:
            self._warn_of_differences(document, ranks, objects)
        sharded = tree.get(_name(self.rank % ranks, "sharded"), ())
        # Asking any other object for its state could start it, as it does a data loader.
        templates = {
            name: owner
            for name, owner in objects.items()
            if name in sharded or isinstance(owner, torch.nn.Module | torch.optim.Optimizer)
        }
        saved = {name: filled(outlines[name], tree) for name in templates}
        reader = Reader(path, storage_options=self._options)
        entries = tree | read_shards(reader, tree, templates, saved)
        plain = {
            k: filled(outline, tree) for k, outline in outlines.items() if k not in header.objects
        }
        values = read(plain, document, self._allow, device=usable_device())
        return {name: filled(outlines[name], entries) for name in objects}, values

    def _entries(self, header: Header, states: dict[str, Any], homes: dict[str, int]) -> Entries:
        entries, outlines, sharded, elsewhere = Entries(), {}, [], set()
        for name, home in homes.items():
            known = len(entries.values)
            outline = entries.spread(
                (*_path(home, "state"), name) if home else (name,), states[name]
            )
            added = list(entries.values)[known:]
            whole = [key for key in added if not is_sharded(entries.values[key])]
            if whole != added:
                sharded.append(name)
            if home == self.rank:
                outlines[name] = outline
            else:
                elsewhere.update(whole)
        entries.values = {k: v for k, v in entries.values.items() if k not in elsewhere}
        entries.add(_path(self.rank, "sharded"), sharded)
        entries.add(_path(self.rank, "homes"), homes)
        entries.add(_path(self.rank, "outlines"), outlines)
        entries.add(_path(self.rank, "random"), random_state())
        if self.rank == 0:
            told = header.entries()
            for key, value in {**told.pop(OWN_KEY), "world_size": self._ranks}.items():
                entries.add((OWN_KEY, key), value)
            for key, value in told.items():
                entries.add((key,), value)
        return entries

    def _warn_of_differences(
        self, document: Document, ranks: int, objects: Mapping[str, Any]
    ) -> None:
        noted = (document.tree.get(_name(rank, "outlines")) or () for rank in range(1, ranks))
        if differing := sorted({name for names in noted for name in names if name in objects}):
            warnings.warn(
                f"{listing(differing)} differed between the {ranks} ranks that saved, and "
                f"{self._ranks} restore. Each rank r gets the state of rank r % {ranks}",
                TensorkeepWarning,
                stacklevel=2,
            )


def _write(writer: Writer, planner: SnapshotPlanner, group: Any) -> None:
    try:
        save({}, storage_writer=writer, planner=planner, process_group=group)
    except CheckpointException as wrapped:
        # It is no Exception, and hides whether the disk is full or a value unsavable.
        raise wrapped.failures[min(wrapped.failures)][0] from None


def _path(rank: int, part: str) -> KeyPath:
    return OWN_KEY, "ranks", str(rank), part


def _name(rank: int, part: str) -> str:
    return ".".join(map(str, _path(rank, part)))


@contextmanager
def _opened(path: str, options: StorageOptions) -> Iterator[Document]:
    folder = existing_folder(path, options)
    with about(folder.name):
        document, _ = read_flat(folder, folder.names(), ReadOptions())
    with document:
        document.become_origin()
        document.check()
        yield document


def _header(document: Document) -> Header | None:
    tree = document.tree
    own = {
        key: tree.get(f"{OWN_KEY}.{key}") for key in ("version", "serial", "abandoned", "objects")
    }
    if own["serial"] is None:
        return None
    told = {"step": tree.get("step"), "metrics": tree.get("metrics"), OWN_KEY: own}
    return Header.of(read(told, document))


def _outlines(tree: dict[str, Node], rank: int) -> tuple[int, dict[str, Node]]:
    """How many ranks saved, and the outline of each name for this one."""
    try:
        ranks = tree[f"{OWN_KEY}.world_size"]
        homes = tree[_name(0, "homes")] | tree[_name(rank % ranks, "homes")]
        return ranks, {name: tree[_name(home, "outlines")][name] for name, home in homes.items()}
    except (LookupError, TypeError, ArithmeticError) as error:
        raise CorruptError(f"its record of the ranks is damaged ({error!r:.200})") from None
