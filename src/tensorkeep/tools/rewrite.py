"""The one pipeline of the commands that write a checkpoint: read, edit, write and check."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Protocol

from tensorkeep.core.progress import Meter
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.errors import UsageError, listing
from tensorkeep.files.places import Place
from tensorkeep.formats.catalog import Annex
from tensorkeep.formats.document import Document, ReadOptions, keep_both
from tensorkeep.formats.opening import open_document
from tensorkeep.formats.shards import passes_for_model
from tensorkeep.formats.single_piece import is_named_as_piece, lack_in, lack_of
from tensorkeep.tools.doubts import doubt_notes, foreign_code_notes
from tensorkeep.tools.transforms import dtypes, edits, renaming
from tensorkeep.tools.write.destination import Written
from tensorkeep.tools.write.draft import Draft


class Writable(Protocol):
    def write(
        self,
        drafts: Sequence[Draft],
        meter: Meter,
        last_use: Callable[[], None],
        sources: Sequence[str],
    ) -> Written: ...


class Rewrite(ExitStack):
    """Holds the sources open, the tree as it is edited, and the account of those edits."""

    def __init__(
        self,
        src: Place,
        *,
        salvage: bool = False,
    ) -> None:
        super().__init__()
        self._options = ReadOptions(salvage=salvage)
        self._documents: list[Document] = []
        self.dropped: list[edits.Dropped] = []
        self.casts: list[dtypes.Cast] = []
        self.renamed: list[renaming.Renamed] = []
        self.notes: list[str] = []
        self.source = self.read(src)
        self.tree: Node = self.source.tree

    def read(self, src: Place) -> Document:
        """Open a source, until the new checkpoint is written."""
        document = self.enter_context(open_document(src, self._options))
        document.verify_files()
        self._documents.append(document)
        self.notes += document.passed_over_notes
        return document

    def require_whole(self, dst: str, tree: Node = None, annex: Annex | None = None) -> None:
        """Refuse to write a piece as a model, unless `dst` or `tree` shows that it is a piece."""
        for document in self._documents:
            lack = lack_of(document)
            if not lack and passes_for_model(document.name, dst):
                lack = "its name counts several files"
            if not lack or is_named_as_piece(dst):
                continue
            if not (annex and lack_in(tree, Table.of(tree), annex.metadata)):
                raise UsageError(
                    f"it is one piece of a sharded checkpoint ({lack}), and {dst} would pass for "
                    "the whole",
                    "Name the folder with the files of all ranks. To write just this piece, end "
                    "the new name in .piece.pt or .piece.safetensors",
                    file=document.name,
                )

    def remove(self, reason: str, selector: edits.Selector) -> None:
        self.tree, dropped, notes = edits.remove(self.tree, reason, selector)
        if dropped or all(each.reason != reason for each in self.dropped):
            self.notes += notes  # "nothing to drop" is untrue after `settle_unused` did
        self.dropped += dropped

    def settle_unused(self) -> None:
        """Of what a set's files hold beside its tree, keep the unknown and drop optimizer state."""
        unused = self.source.unused
        for each in unused:
            if each.kind == "optimizer":
                size = sum(storage.nbytes for storage in each.storages)
                self.dropped.append(edits.Dropped(each.path, each.kind, len(each.storages), size))
        if others := {each.path: each.value for each in unused if each.kind == "other"}:
            self.tree = copy.copy(self.tree) if isinstance(self.tree, dict) else {"tree": self.tree}
            for path, value in others.items():
                keep_both(self.tree, path, value, "unused")
            self.notes.append(f"Its files also hold {listing(others, 4)}, kept under those keys")

    def cast(self, rules: dtypes.Rules) -> None:
        lua = self.source.format.language == "lua"
        self.tree, casts, notes = dtypes.cast(self.tree, rules, lua=lua)
        self.casts += casts
        self.notes += notes

    def rename(self, renames: renaming.Renames) -> None:
        tree, renamed, new_paths = renaming.rename_paths(self.tree, renames)
        self.tree, notes = renaming.follow_edits(self.tree, tree, new_paths)
        self.renamed += renamed
        self.notes += notes

    def note_doubts(self, drafts: Sequence[Draft]) -> None:
        """What a new file with new checksums would otherwise hide. `recover` tells it itself."""
        for document in () if self._options.salvage else self._documents:
            self.notes += doubt_notes(document)
        pickled = (draft.expected for draft in drafts if draft.format.language == "python")
        self.notes += foreign_code_notes(pickled)

    def write(self, drafts: Sequence[Draft], destination: Writable) -> Written:
        """Each file is read back and compared with its draft before it takes its name."""
        self.note_doubts(drafts)
        written_and_read = 2 * sum(draft.file.size for draft in drafts)
        meter = Meter(written_and_read, "writing and checking")
        files = [s.path or each.archive for each in self._documents for s in each.sources]
        return destination.write(drafts, meter, self._close_sources, list(filter(None, files)))

    def _close_sources(self) -> None:
        """Some systems cannot replace a file that is open."""
        for document in self._documents:
            document.close()
