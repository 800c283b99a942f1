"""A draft is a new checkpoint that is laid out but not yet written, and knows what it must hold."""

from __future__ import annotations

from contextlib import closing

from tensorkeep.core.compaction import compact
from tensorkeep.core.gc import collector_paused
from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import CorruptError, TensorkeepError, UnsavableError
from tensorkeep.files.sources import Source
from tensorkeep.formats.catalog import Annex, Format
from tensorkeep.formats.document import Document
from tensorkeep.formats.opening import open_document
from tensorkeep.tools.compare.trees import compare_trees


class Draft:
    """`untied` is the tree before its equal tensors were tied, if that was done."""

    @collector_paused()
    def __init__(self, format: Format, tree: Node, annex: Annex, *, untied: Node = None) -> None:
        self.format, self._annex = format, annex
        self.file = format.lay_out(compact(tree) if format.holds_ties else tree, annex)
        self.expected = tree if untied is None else untied  # so the check covers compaction too
        self._same_sharing = format.holds_ties and untied is None

    def check(self, file: str | Source) -> None:
        """Read the written file back, and raise unless it holds what it should."""
        if fault := self._fault(file):
            raise UnsavableError(
                f"the new file does not read back as it should ({fault}), so it was discarded "
                "and nothing has changed",
                "Please report this",
            )

    def _open(self, file: str | Source) -> Document:
        return open_document(file)

    def _fault(self, file: str | Source) -> str | None:
        try:
            written = self._open(file)
        except TensorkeepError as error:
            return error.cause
        with closing(written):
            try:
                found = compare_trees(self.expected, written.tree, just_copied=True).differences
            except CorruptError as error:
                if error.file != written.name:
                    raise
                return error.cause
            found = [each for each in found if self._same_sharing or each.kind != "sharing"]
            found += compare_trees(_as_tree(self._annex), _as_tree(written.annex)).differences
        for first in found:
            return f"{first.path!r}: {first.a} became {first.b or 'nothing'}"
        return None


def _as_tree(annex: Annex) -> Node:
    records = {
        name: Tensor.contiguous(storage, UINT8, (storage.nbytes,))
        for name, storage in annex.extras.items()
    }
    return {"records": records, "metadata": dict(annex.metadata)}
