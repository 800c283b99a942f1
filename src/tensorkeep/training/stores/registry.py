"""Files for one process, and folders of shards for several. Either reads what the other left."""

from __future__ import annotations

from typing import Any

import torch

from tensorkeep.files.places import StorageOptions
from tensorkeep.training.stores.base import CheckpointStore
from tensorkeep.training.stores.file import FileStore


class Stores:
    def __init__(self, allow: Any, storage_options: StorageOptions) -> None:
        self._allow = allow
        self._options = storage_options
        self._made: dict[str, CheckpointStore] = {
            FileStore.suffix: FileStore(allow, storage_options)
        }

    def for_suffix(self, suffix: str) -> CheckpointStore:
        if suffix not in self._made:
            from tensorkeep.training.stores.sharded.store import ShardedStore

            self._made[suffix] = ShardedStore(self._allow, self._options)
        return self._made[suffix]

    def for_writing(self) -> CheckpointStore:
        group = torch.distributed
        is_shared = group.is_available() and group.is_initialized() and group.get_world_size() > 1
        return self.for_suffix("" if is_shared else FileStore.suffix)

    def close(self) -> None:
        for store in self._made.values():
            store.close()
