"""Keeps each checkpoint as one ordinary `.pt` file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tensorkeep.files.places import StorageOptions, open_sink, remove
from tensorkeep.formats.detect import open_document
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.training import OWN_KEY
from tensorkeep.training.live.copy import read
from tensorkeep.training.stores.base import Header
from tensorkeep.training.stores.random_state import random_state, set_random_state
from tensorkeep.training.stores.snapshot import Snapshots
from tensorkeep.training.stores.stateful import restore_objects, states_of, usable_device
from tensorkeep.training.stores.weights_only import plain_tree

_T = TypeVar("_T")


class FileStore:
    suffix = ".pt"
    rank = 0

    def __init__(self, allow: Any = (), storage_options: StorageOptions = None) -> None:
        self._allow = allow
        self._options = storage_options
        self._snapshots = Snapshots()

    def snapshot(
        self, path: str, header: Header, objects: Mapping[str, Any], values: Mapping[str, Any]
    ) -> Callable[[], None]:
        entries = {**header.entries(), **states_of(objects), **values}
        entries[OWN_KEY]["random"] = random_state()
        copied = self._snapshots.begin(plain_tree(entries))

        def write() -> None:
            file = ZipFile.of(copied())
            with open_sink(path, durable=True, storage_options=self._options) as sink:
                file.write(sink)

        return write

    def restore(self, path: str, objects: Mapping[str, Any]) -> dict[str, Any]:
        with self._opened(path) as document:
            entries = document.tree
            taken = {"step", "metrics", OWN_KEY, *entries[OWN_KEY]["objects"]}
            plain = {name: value for name, value in entries.items() if name not in taken}
            values: dict[str, Any] = read(plain, document, self._allow, device=usable_device())
            restore_objects(objects, entries, document, self._allow)
            # Last, since restoring an object may draw random numbers.
            set_random_state(read(entries[OWN_KEY]["random"], document))
        return values

    def gather(self, value: _T) -> list[_T]:
        return [value]

    def header(self, path: str) -> Header | None:
        with self._opened(path) as document:
            return Header.of(document.tree)

    def verify(self, path: str) -> None:
        with self._opened(path) as document:
            for storage in (*document.table.by_storage(), *document.extras.values()):
                storage.verify()

    def delete(self, path: str) -> None:
        remove(path, self._options)

    def close(self) -> None:
        self._snapshots.release()

    def _opened(self, path: str) -> Document:
        return open_document(path, ReadOptions(storage_options=self._options))
