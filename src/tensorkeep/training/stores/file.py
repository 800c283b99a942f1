"""Stores each checkpoint as one ordinary `.pt` file, and chooses between that and a folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tree.nodes import expect_dict
from tensorkeep.errors import FormatError, TensorkeepError
from tensorkeep.files.places import open_sink, remove
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.opening import open_document
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.runs.header import Header
from tensorkeep.training import OWN_KEY
from tensorkeep.training.stores.base import (
    CheckpointStore,
    NonFinite,
    StoredState,
    Verification,
    equal_shares,
)
from tensorkeep.training.stores.devices import random_state
from tensorkeep.training.stores.ranks import Ranks
from tensorkeep.training.stores.state import LiveState, plain_tree

_T = TypeVar("_T")


class FileStore(CheckpointStore):
    suffix = ".pt"

    def snapshot(self, path: str, header: Header, live: LiveState) -> Callable[[], NonFinite]:
        entries = {**header.entries(), **live.states}
        entries[OWN_KEY] |= {"notes": live.notes, "random": random_state(live.given)}
        copied, weights = self._snapshots.begin(plain_tree(entries)), live.weights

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

    def verify_share(self, path: str, share: Any) -> None:
        number, count = share
        with self._open(path) as document:
            storages: list[Storage] = [*document.table.by_storage(), *document.extras.values()]
            for storage in equal_shares({each: each.nbytes for each in storages}, count)[number]:
                storage.verify()

    def delete(self, path: str) -> None:
        remove(path)

    def _open(self, path: str) -> Document:
        return open_document(path, ReadOptions())

    def _stored(
        self, path: str, document: Document, objects: Mapping[str, Any], strict: bool
    ) -> StoredState:
        if Header.of(document.tree) is None:
            raise FormatError("a Checkpointer did not write it", "Read it with tensorkeep.load")
        states = dict(expect_dict(document.tree))
        del states["step"], states["metrics"]
        own = expect_dict(states.pop(OWN_KEY))
        return StoredState(states, own.get("notes"), own.get("random"))


class Stores:
    def __init__(self, ranks: Ranks, allow: Any) -> None:
        self._ranks = ranks
        self._allow = allow
        self._made: dict[str, CheckpointStore] = {FileStore.suffix: FileStore(ranks, allow)}

    def for_suffix(self, suffix: str) -> CheckpointStore:
        if suffix not in self._made:
            from tensorkeep.training.stores.sharded import ShardedStore

            self._made[suffix] = ShardedStore(self._ranks, self._allow)
        return self._made[suffix]

    def for_writing(self) -> CheckpointStore:
        return self.for_suffix("" if self._ranks.count > 1 else FileStore.suffix)

    def decide(self, decision: Callable[[], _T]) -> _T:
        """Rank 0's decision, on every rank. The others help with whatever it verifies for that."""
        return self._ranks.lead(decision, self._verify_share)

    def close(self) -> None:
        for store in self._made.values():
            store.close()

    def _verify_share(self, task: Verification) -> None:
        self.for_suffix(task.suffix).verify_share(task.path, task.share)
