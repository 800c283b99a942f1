"""What the frameworks share in bringing storages into memory."""

from __future__ import annotations

from tensorkeep.core.tensors.storage import Storage, WindowStorage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Table
from tensorkeep.files.sources import FileSource
from tensorkeep.files.stored import StoredRange


def roots(table: Table) -> dict[Storage, list[Tensor]]:
    """The storages that need memory of their own, with the views on each."""
    groups = table.by_storage()
    windows = [storage for storage in table.bare if type(storage) is WindowStorage]
    if not windows:
        return groups
    parents: dict[Storage, list[Tensor]] = {window.parent: [] for window in windows}
    return parents | {s: views for s, views in groups.items() if type(s) is not WindowStorage}


def mappable(storage: Storage, views: list[Tensor]) -> tuple[FileSource, int] | None:
    """The file and offset at which `storage` lies as is, and aligned for its elements."""
    if not isinstance(storage, StoredRange) or not isinstance(storage.source, FileSource):
        return None
    word = max((view.dtype.word for view in views), default=16)
    return (storage.source, storage.start) if storage.nbytes and not storage.start % word else None
