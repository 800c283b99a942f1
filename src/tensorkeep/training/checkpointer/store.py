"""How one checkpoint of a run is stored and restored, and the store that makes it a `.pt` file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tensorkeep.analysis.statistics import count_non_finite
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node, Table, expect_dict
from tensorkeep.core.tree.paths import paths_by_storage
from tensorkeep.errors import FormatError, MismatchError, TensorkeepError, listing
from tensorkeep.files.places import open_sink, remove
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.opening import open_document
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.runs.header import Header
from tensorkeep.training import OWN_KEY
from tensorkeep.training.background import Snapshots
from tensorkeep.training.checkpointer.devices import Relocation, random_state, set_random_state
from tensorkeep.training.checkpointer.restoring import Restoring
from tensorkeep.training.checkpointer.state import LiveState, plain_tree, with_numpy_scalars
from tensorkeep.training.live import read
from tensorkeep.training.ranks import Ranks
from tensorkeep.values.stream import pieces


class StoredState(NamedTuple):
    """One rank's view of a checkpoint, as parts of its document's tree."""

    states: dict[str, Node]  # of the objects and the plain values, by name
    notes: Node  # see `LiveState`
    random: Node


class CheckpointStore(ABC):
    """A way to store checkpoints.

    `snapshot` and `restore` are called on every rank, from the training thread. The rest are
    called from any thread, and all but `verify_share` by one rank alone.
    """

    suffix: str  # of its checkpoints' names

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    @abstractmethod
    def snapshot(
        self, path: str, header: Header, live: LiveState, snapshots: Snapshots
    ) -> Callable[[], NonFinite]:
        """Copy the state and the random state, and return what writes them.

        That is called once, on every rank, in the background. When it returns on rank 0, all of
        the checkpoint is durable. Until then, whatever was at `path` is still whole.
        """

    def restore(
        self, path: str, header: Header, objects: Mapping[str, Any], allow: Any, *, strict: bool
    ) -> tuple[dict[str, Any], Restoring]:
        """Put the objects and the random state back on all ranks, or change nothing on any.

        Returns the plain values, and what was done to the objects.
        """
        with ExitStack() as opened:
            with self._ranks.all_or_none():
                document = opened.enter_context(self._open(path))
                stored = self._stored(path, document, objects, strict)
                notes = read(stored.notes, document) or {}
                states = with_numpy_scalars(stored.states, notes.get("numpy_scalars", {}))
                if strict and (absent := [name for name in objects if name not in states]):
                    held = listing(name for name in header.objects if name in states) or "nothing"
                    raise MismatchError(
                        f"it has no state for {listing(absent)}, but for {held}",
                        "Use strict=False to restore the rest",
                    )
                taken = {*header.objects, *objects}
                plain = {name: state for name, state in states.items() if name not in taken}
                random = read(stored.random, document)
                devices = (random or {}).get("devices", {})
                relocation = Relocation(devices, objects, has_peers=self._ranks.count > 1)
                values = read(plain, document, allow, device=relocation.map_location(plain))
            saved = {name: state for name, state in states.items() if name in taken}
            restoring = Restoring(objects, saved, document, allow, relocation, strict=strict)
            restoring.run(self._ranks, notes.get("frozen", {}), notes.get("references", {}))
        # Last, since restoring an object may draw random numbers. A rank that did not exist keeps
        # its generators, so that no two share their numbers.
        if random is not None:
            set_random_state(random, objects)
        return values, restoring

    @abstractmethod
    def header(self, path: str) -> Header | None:
        """None if a Checkpointer did not write it. A `TensorkeepError` if it is damaged."""

    def salvaged_header(self, path: str) -> Header | None:
        """The header of a checkpoint that cannot be opened, if that much is left of it."""
        return None

    def verify(self, path: str) -> None:
        """Have the ranks read all of it, a share each. Rank 0 calls this within `Ranks.lead`."""
        shares = self.shares(path, self._ranks.count)
        self._ranks.share([partial(type(self).verify_share, path, share) for share in shares])

    @abstractmethod
    def shares(self, path: str, count: int) -> list[Any]:
        """Divide the checkpoint into `count` parts of about equal size."""

    @staticmethod
    @abstractmethod
    def verify_share(path: str, share: Any) -> None:
        """Read one of the `shares`, and raise a `TensorkeepError` if it is damaged."""

    @abstractmethod
    def delete(self, path: str) -> None: ...

    @abstractmethod
    def _open(self, path: str) -> Document: ...

    @abstractmethod
    def _stored(
        self, path: str, document: Document, objects: Mapping[str, Any], strict: bool
    ) -> StoredState: ...


def equal_shares(sizes: Mapping[Any, int], count: int) -> list[list[Any]]:
    """Cut the items, in their order, into `count` runs of about equal size."""
    shares: list[list[Any]] = [[] for _ in range(count)]
    total, before = sum(sizes.values()) + 1, 0
    for item, size in sizes.items():
        shares[(before + size // 2) * count // total].append(item)
        before += size
    return shares


@dataclass(frozen=True)
class NonFinite:
    """The paths of the tensors that hold a NaN, and of the others that hold an infinity."""

    nan: frozenset[str] = frozenset()
    infinite: frozenset[str] = frozenset()

    @property
    def count(self) -> int:
        return len(self.nan | self.infinite)

    @classmethod
    def among(cls, trees: Iterable[tuple[str, Node]]) -> NonFinite:
        nan: set[str] = set()
        infinite: set[str] = set()
        for name, tree in trees:
            counts = {view: _non_finite_counts(view) for view in Table.of(tree).views}
            found = {
                view: nans for view, (nans, infinities) in counts.items() if nans or infinities
            }
            paths = paths_by_storage({name: tree}) if found else {}
            for view, nans in found.items():
                (nan if nans else infinite).add(paths.get(view.storage, [name])[0])
        return cls(frozenset(nan), frozenset(infinite))

    @classmethod
    def joined(cls, parts: list[NonFinite]) -> NonFinite:
        nan = frozenset(path for part in parts for path in part.nan)
        return cls(nan, frozenset(path for part in parts for path in part.infinite))


def _non_finite_counts(tensor: Tensor) -> tuple[int, int]:
    """Its NaNs and its infinities."""
    if tensor.is_meta or tensor.dtype.kind not in ("float", "complex"):
        return 0, 0
    if tensor.nbytes > (stored := tensor.storage.nbytes):  # it repeats values, as `expand` does
        tensor = Tensor.contiguous(tensor.storage, tensor.dtype, (stored // tensor.dtype.itemsize,))
    counts = [count_non_finite(piece) for piece in pieces(tensor)]
    return sum(nans for nans, _ in counts), sum(infinities for _, infinities in counts)


class FileStore(CheckpointStore):
    suffix = ".pt"

    def snapshot(
        self, path: str, header: Header, live: LiveState, snapshots: Snapshots
    ) -> Callable[[], NonFinite]:
        entries = {**header.entries(), **live.states}
        entries[OWN_KEY] |= {"notes": live.notes, "random": random_state(live.given)}
        copied, weights = snapshots.begin(plain_tree(entries)), live.weights

        def write() -> NonFinite:
            tree = expect_dict(copied())
            found = NonFinite.among((name, tree[name]) for name in weights)
            expect_dict(tree[OWN_KEY])["non_finite"] = found.count
            file = ZipFile.of(tree)
            with open_sink(path, durable=True) as sink:
                file.write(sink)
            return found

        return write

    def header(self, path: str) -> Header | None:
        with self._open(path) as document:
            return Header.of(document.tree)

    def salvaged_header(self, path: str) -> Header | None:
        options = ReadOptions(salvage=True)
        with suppress(TensorkeepError), open_document(path, options) as document:
            return Header.of(document.tree)
        return None

    def shares(self, path: str, count: int) -> list[Any]:
        return [(number, count) for number in range(count)]

    @staticmethod
    def verify_share(path: str, share: tuple[int, int]) -> None:
        number, count = share
        with open_document(path) as document:
            storages: list[Storage] = [*document.table.by_storage(), *document.extras.values()]
            for storage in equal_shares({each: each.nbytes for each in storages}, count)[number]:
                storage.verify()

    def delete(self, path: str) -> None:
        remove(path)

    def _open(self, path: str) -> Document:
        return open_document(path)

    def _stored(
        self, path: str, document: Document, objects: Mapping[str, Any], strict: bool
    ) -> StoredState:
        if Header.of(document.tree) is None:
            raise FormatError("a Checkpointer did not write it", "Read it with tensorkeep.load")
        states = dict(expect_dict(document.tree))
        del states["step"], states["metrics"]
        own = expect_dict(states.pop(OWN_KEY))
        return StoredState(states, own.get("notes"), own.get("random"))
