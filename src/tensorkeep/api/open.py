"""`open`: a checkpoint's structure, with its tensors left in the file."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

from tensorkeep.api.lazy import LazyTensor, lazy_node
from tensorkeep.api.open_file import OpenFile
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.core.tree.nodes import is_tensor
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.errors import about, printable
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.document import Document
from tensorkeep.formats.opening import open_document
from tensorkeep.formats.single_piece import warn_of_piece
from tensorkeep.frameworks.materialize import Materializer


def open(f: Place, *, storage_options: StorageOptions = None) -> Checkpoint:
    """Read the structure of a checkpoint of any format. It runs no code and needs no torch."""
    f = resolve(f, storage_options)
    with ExitStack() as on_failure:
        document = on_failure.enter_context(open_document(f))
        warn_of_piece(document)
        on_failure.pop_all()
    return Checkpoint(OpenFile(document, f))


class Checkpoint:
    """An open checkpoint. Its tensors can be read, from any thread, until it is closed."""

    def __init__(self, file: OpenFile | Document) -> None:
        self._file = file if isinstance(file, OpenFile) else OpenFile(file)
        self._document = self._file.document
        self._maker = _LazyMaterializer(self._file)

    @property
    def format(self) -> str:
        return self._document.format.name

    @property
    def metadata(self) -> Mapping[str, str]:
        """The text that a safetensors file carries beside its tensors."""
        return MappingProxyType(self._document.metadata)

    @cached_property
    def tree(self) -> Any:
        """The saved object, with lazy tensors and `Opaque` objects in it."""
        with about(self._document.name):
            return self._maker.copy(self._document.tree)

    @cached_property
    def tensors(self) -> Mapping[str, LazyTensor]:
        """Every tensor by its path. One that was saved under two paths is the same object."""
        with about(self._document.name):
            found = tensors_by_path(self._file.listed_tree)
        return MappingProxyType({path: self._maker.make_tensor(t) for path, t in found.items()})

    def close(self) -> None:
        self._document.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._file,)

    def __repr__(self) -> str:
        return f"<Checkpoint {printable(self._document.name)} ({self.format})>"


class _LazyMaterializer(Materializer):
    def __init__(self, file: OpenFile) -> None:
        super().__init__(budget=file.document.reading.budget)
        self._file = file
        self._lazy: dict[AnyTensor, LazyTensor] = {}

    def make_tensor(self, node: AnyTensor) -> LazyTensor:
        return self._lazy.setdefault(node, lazy_node(self._file, node))

    def make_array(self, node: Tensor) -> Any:
        return super().make_array(node) if node.is_pickled_array else self.make_tensor(node)

    def set_tensor_attributes(self, tensor: LazyTensor, attributes: dict[str, Any]) -> None:
        # They may share objects with the rest of the tree, which saving it must keep shared.
        node = tensor._saved_as_()
        assert is_tensor(node)
        tensor._standing_for_(replace(node, attributes=attributes))

    def make_storage(self, node: Storage) -> LazyTensor:
        return lazy_node(self._file, node)
