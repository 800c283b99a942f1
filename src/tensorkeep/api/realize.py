"""The one way from a tree to live objects: refuse what is not trusted, read, and make."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.formats.document import Document
from tensorkeep.frameworks.gate import Trust

if TYPE_CHECKING:
    import torch

    from tensorkeep.frameworks.numpy import NumpyMaterializer
    from tensorkeep.frameworks.torch.materialize import MapLocation, TorchMaterializer


def realize(
    node: Node,
    trust: Trust | None = None,
    document: Document | None = None,
    *,
    framework: str = "torch",
    map_location: MapLocation = "cpu",
    in_memory: Mapping[Storage, torch.UntypedStorage] | None = None,
    verify: bool = True,
    mapped: bool = False,
    last_use: bool = False,
) -> Any:
    """The live value of `node`, which is all or part of `document`. A tensor needs no `trust`.

    Args:
        in_memory: Storages that torch has already, and that are not to be read.
        last_use: Nothing else will use the tree, so its plain data needs no copy.
    """
    table = document.table if document and node is document.tree else Table.of(node)
    python = document.python and document.format.may_run if document else True
    permissions = trust.permissions(python=python, torch=framework != "numpy") if trust else None
    budget = document.reading.budget if document else None
    maker: NumpyMaterializer | TorchMaterializer
    if framework == "numpy":
        from tensorkeep.frameworks.numpy import NumpyMaterializer

        maker = NumpyMaterializer(permissions, budget)
    else:
        from tensorkeep.frameworks.torch.materialize import TorchMaterializer

        maker = TorchMaterializer(permissions, budget, map_location)
        maker.memory.storages.update(in_memory or {})
    if last_use:
        maker.shared = table.plain
    if trust:
        trust.refuse_foreign(maker.gate, table, document.reading.side_effects if document else [])
    if arrays := [view for view in table.views if view.array]:
        maker.copies |= _stored_arrays(arrays, verify=verify, mapped=mapped)
        table = Table([view for view in table.views if not view.array], [], table.bare, [])
    if in_memory is not None:
        table = Table([view for view in table.views if view.storage not in in_memory], [], [], [])
    maker.read(table, verify=verify, mapped=mapped)
    made = node if document and node is document.reading.plain else maker.copy(node)
    if trust:
        trust.report_opaque(
            maker.gate.opaque_names, document.name if document else "", python=python
        )
    return made


def _stored_arrays(arrays: list[Tensor], **options: Any) -> dict[int, Any]:
    """Those outside the pickle, by the ids of their nodes. They never pass through torch."""
    from tensorkeep.frameworks.numpy import NumpyMaterializer

    stored = [array for array in arrays if not array.is_pickled_array]
    return NumpyMaterializer().read_arrays(stored, **options) if stored else {}
