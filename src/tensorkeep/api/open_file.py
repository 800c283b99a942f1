"""The file behind lazy tensors. It pickles as its address, and is opened again from that."""

from __future__ import annotations

import hashlib
import os
import sys
from functools import cached_property
from typing import Any

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.errors import CorruptError, UnsavableError, about
from tensorkeep.files.places import Place, is_remote, path_of
from tensorkeep.files.urls import Url
from tensorkeep.formats.document import Document
from tensorkeep.formats.held import open_held
from tensorkeep.formats.opening import open_document


class OpenFile:
    def __init__(self, document: Document, place: Place | None = None) -> None:
        self.document = document
        address = path_of(place)
        self._address = address if not address or is_remote(address) else os.path.abspath(address)

    @cached_property
    def listed_tree(self) -> Node:
        """With the checkpoints that it holds as bytes opened."""
        with about(self.document.name):
            return open_held(self.document).tree

    @cached_property
    def nodes(self) -> list[AnyTensor | Storage]:
        """Its tensors and bare storages, in an order that every opening agrees on."""
        table = Table.of([self.document.tree, self.listed_tree])
        return [*table.views, *table.composites, *table.bare]

    @cached_property
    def numbers(self) -> dict[int, int]:
        return {id(node): number for number, node in enumerate(self.nodes)}

    @cached_property
    def version(self) -> bytes:
        """By the checksums, where there are any, so that a touched file is still the same."""
        stored = [root for each in self.document.table.by_storage() for root in each.roots()]
        facts: list[object] = [(each.nbytes, getattr(each, "crc", None)) for each in stored]
        facts += [(view.dtype, view.shape, view.offset) for view in self.document.table.views]
        if not all(getattr(each, "crc", None) or not each.nbytes for each in stored):
            facts += [(source.size, source.version) for source in self.document.sources]
        return hashlib.sha256(repr(facts).encode()).digest()

    def __reduce__(self) -> tuple[Any, ...]:
        name = self.document.name
        pickler = sys._getframe(1).f_globals.get("__name__", "")
        if pickler == "torch.serialization":
            cause = "torch.save would keep only the address of a lazy tensor, and not its values"
            raise UnsavableError(cause, "Use tensorkeep.save, or read it with .torch()", file=name)
        address = self._address
        if isinstance(address, Url) and address.has_secrets and pickler.startswith("tensorkeep."):
            cause = "it would be saved as its URL and storage_options, which may hold credentials"
            raise UnsavableError(cause, "Save its tensors, or leave it out", file=name)
        if address is None:
            cause = "it was opened as a file object, which another process cannot open again"
            raise UnsavableError(cause, "Open it by its path or URL", file=name)
        return _reopen, (self._address, self.version)

    def __deepcopy__(self, _: object) -> OpenFile:
        return self


def _reopen(address: str, version: bytes) -> OpenFile:
    file = OpenFile(open_document(address), address)
    if file.version != version:
        with file.document:
            raise CorruptError(
                "the file has changed since its tensors were pickled", "Open it again"
            )
    return file
