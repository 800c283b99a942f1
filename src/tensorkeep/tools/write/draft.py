"""A draft is a new checkpoint that is laid out but not yet written, and knows what it must hold."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol

from tensorkeep.core.compaction.apply import compact
from tensorkeep.core.gc import collector_paused
from tensorkeep.core.progress import Progress
from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import CorruptError, TensorkeepError, UnsavableError, UsageError
from tensorkeep.files.sinks import Sink
from tensorkeep.formats.detect import open_document
from tensorkeep.formats.document import Document
from tensorkeep.formats.safetensors.writer import SafetensorsFile
from tensorkeep.formats.t7.writer import T7File
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.pickling.writer import write_pickle
from tensorkeep.tools.compare.trees import compare_trees


class _File(Protocol):
    size: int

    def write(self, sink: Sink, progress: Progress = False) -> None: ...


@dataclass
class Draft:
    format: str
    file: _File
    expected: Node  # the tree before compaction, so that the check covers compaction too
    extras: Mapping[str, Storage] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    same_sharing: bool = True

    def check(self, path: str, progress: Progress) -> None:
        """Read the written file back, and raise unless it holds what it should."""
        fault = self._fault(path, progress)
        if fault:
            raise UnsavableError(
                f"the new file does not read back as it should ({fault}), so it was discarded and "
                "nothing has changed",
                "Please report this",
            )

    def _fault(self, path: str, progress: Progress) -> str | None:
        try:
            written = open_document(path)
        except TensorkeepError as error:
            return error.cause
        with closing(written):
            try:
                found = compare_trees(self.expected, written.tree, progress=progress).differences
            except CorruptError as error:
                if error.file != written.name:
                    raise
                return error.cause
            found = [each for each in found if self.same_sharing or each.kind != "sharing"]
            found += compare_trees(_beside(self), _beside(written)).differences
        return (
            f"{found[0].path!r}: {found[0].a} became {found[0].b or 'nothing'}" if found else None
        )


@collector_paused()
def zip_draft(tree: Node, extras: Mapping[str, Storage] | None = None, protocol: int = 2) -> Draft:
    pickled = write_pickle(compact(tree), protocol=max(protocol, 2))
    taken = {f"data/{key}" for key in range(len(pickled.storages))}
    for name in extras or ():
        if name.startswith("../") or name.lower() in taken:
            raise UsageError(
                f"its extra record {name!r} has no place in the new file",
                "`tensorkeep convert` writes the checkpoint without it",
            )
    return Draft("zip", ZipFile(pickled, extras=extras), tree, extras or {})


def safetensors_draft(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Draft:
    file = SafetensorsFile(tensors, metadata)
    return Draft("safetensors", file, dict(tensors), metadata=metadata, same_sharing=False)


def t7_draft(tree: Node) -> Draft:
    return Draft("t7", T7File(compact(tree)), tree)


def _beside(holder: Draft | Document) -> Node:
    records = {
        name: Tensor.contiguous(storage, UINT8, (storage.nbytes,))
        for name, storage in holder.extras.items()
    }
    return {"records": records, "metadata": dict(holder.metadata)}
