"""Turns a tree into live objects. Every name and call in it goes through the gate."""

from __future__ import annotations

import sys
from typing import Any

from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.storage import Storage, WindowStorage
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor
from tensorkeep.core.tree.copier import DESCEND, Copier, Steps
from tensorkeep.core.tree.nodes import Call, Global, Node, Table
from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import FileSource
from tensorkeep.files.stored import StoredRange
from tensorkeep.frameworks.gate import Gate, Permissions, subject_of
from tensorkeep.pickling.containers import Containers


class Materializer(Copier):
    """Makes everything but tensors. A subclass makes those, for one framework."""

    def __init__(
        self, permissions: Permissions | None = None, budget: Budget | None = None
    ) -> None:
        super().__init__()
        self._budget = budget or Budget(sys.maxsize)
        self._containers = Containers(self._budget)
        self.gate = Gate(permissions or Permissions(torch_list=False), self._containers)

    def make_tensor(self, node: AnyTensor) -> Any:
        return node

    def make_array(self, node: Tensor) -> Any:
        from tensorkeep.frameworks.arrays import copied_array

        return copied_array(node)

    def make_storage(self, node: Storage) -> Any:
        return node

    def set_tensor_attributes(self, tensor: Any, attributes: dict[str, Any]) -> None:
        """Where the framework's arrays can have any."""

    def copy(self, root: Node) -> Any:
        """Live objects, which are no nodes."""
        return super().copy(root)

    def leaf(self, node: Node) -> Any:
        if type(node) is Tensor and node.array:
            return self.make_array(node)
        if type(node) is Tensor or type(node) is Composite:
            return DESCEND if node.attributes else self.make_tensor(node)
        if type(node) is Global:
            return self.gate.reference(node)
        return self.make_storage(node) if isinstance(node, Storage) else super().leaf(node)

    def as_key(self, container: Any, key: Any) -> Any:
        try:
            self._containers.check_keys(container, (key,))
        except (TypeError, ValueError) as error:
            raise CorruptError(f"a key cannot be used as one: {error}") from None
        return key

    def tensor(self, node: AnyTensor) -> Steps:
        made = self.copies[id(node)] = self.make_tensor(node)
        self.set_tensor_attributes(made, (yield node.attributes))
        return made

    def call(self, node: Call) -> Steps:
        name = subject_of(node)
        callee = node.callee if type(node.callee) is Global else (yield node.callee)
        # The class that a helper is given is part of the call, and not a value of its own.
        skip = 1 if name is not None and name is not node.callee else 0
        args, kwargs = yield from self.each((node.args[skip:], node.kwargs))
        if id(node) in self.copies:
            return self.copies[id(node)]
        live = Call(callee, node.how, node.args[:skip] + args, kwargs)
        made, constructor = self.gate.create(name, live)
        self.copies[id(node)] = made  # before its contents, which may refer back to it
        yield from self.fill(live, node)
        made = self.copies[id(node)] = self.gate.complete(name, live, made, constructor)
        return made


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
