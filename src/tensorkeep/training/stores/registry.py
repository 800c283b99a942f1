"""Files for one process, and folders of shards for several. Either reads what the other left."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tensorkeep.files.places import StorageOptions
from tensorkeep.training.stores.base import CheckpointStore, Verification
from tensorkeep.training.stores.file import FileStore
from tensorkeep.training.stores.ranks import Ranks

_T = TypeVar("_T")


class Stores:
    def __init__(self, ranks: Ranks, allow: Any, storage_options: StorageOptions) -> None:
        self._ranks = ranks
        self._allow = allow
        self._options = storage_options
        self._made: dict[str, CheckpointStore] = {
            FileStore.suffix: FileStore(ranks, allow, storage_options)
        }

    def for_suffix(self, suffix: str) -> CheckpointStore:
        if suffix not in self._made:
            from tensorkeep.training.stores.sharded.store import ShardedStore

            self._made[suffix] = ShardedStore(self._ranks, self._allow, self._options)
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
