"""Reasons to doubt a file that no checksum shows: it is unfinished, recovered, or names code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tensorkeep.core.report import size_text
from tensorkeep.core.tensors.storage import LostStorage, MemoryStorage, Storage
from tensorkeep.core.tree.nodes import Global, Node, Table
from tensorkeep.core.tree.opaque import reaches_the_system
from tensorkeep.core.tree.paths import paths_by_storage
from tensorkeep.errors import CorruptError, listing
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats.catalog import Annex, Format
from tensorkeep.formats.document import Document
from tensorkeep.frameworks.gate import is_foreign

# The zip record, or the entry of safetensors metadata, in which `recover` says what it doubted.
RECOVERY_MARK = "tensorkeep.recovered"
_LONGEST_MARK = 4 << 10
# A run is long from the first size on, or from the second on if it is a tenth of the file.
_LONG_RUN, _SHORTEST_RUN = 64 << 10, 4 << 10
_LARGEST_READ = 4 << 20


class TrailingZeros:
    """Finds long runs of zeros that end the files of a document, where no checksum covers them.

    A downloader often gives a file its full size first. Tensors that were saved as zeros look the
    same, so this is a doubt and not damage.
    """

    def __init__(self, document: Document) -> None:
        self._document = document
        self._runs: dict[Source, int] = {}
        self._reached: dict[Storage, Source] = {}
        for storage in document.table.by_storage():
            for root in storage.roots():
                if isinstance(root, StoredRange) and root.nbytes and self._reaches(root):
                    self._reached[storage] = root.source

    def reach(self, storage: Storage) -> bool:
        return storage in self._reached

    def notes(self) -> Iterator[str]:
        paths_on = paths_by_storage(self._document.tree) if self._reached else {}
        paths: dict[Source, list[str]] = {}
        for storage, source in self._reached.items():
            paths.setdefault(source, []).extend(paths_on.get(storage, ()))
        has_lost = any(type(each) is LostStorage for each in self._document.table.by_storage())
        for source, run in self._runs.items():
            finding = (
                f"The last {size_text(run)} of {source.name} are all zeros, as in an unfinished "
                "download"
            )
            if source in paths:
                inside = listing(paths[source], 3)
                yield f"{finding}. Unless {inside} should end in zeros, fetch the file again"
            elif run and has_lost:
                yield finding

    def _reaches(self, stored: StoredRange) -> bool:
        if stored.checksummed:
            return False
        source = stored.source
        if source not in self._runs:
            run = _zeros_at_end(source)
            is_long = run >= _LONG_RUN or run >= max(_SHORTEST_RUN, source.size // 10)
            self._runs[source] = run if is_long else 0
        run = self._runs[source]
        try:
            return run > 0 and stored.start + stored.nbytes > source.size - run
        except CorruptError:  # in the header that says where it starts
            return False


def with_recovery_mark(annex: Annex, format: Format, doubts: list[str]) -> Annex:
    """The new file gets new checksums, which must not vouch for what the old ones did not."""
    text = "; ".join(doubts)
    if not format.holds_trees:
        # transformers refuses metadata that does not name its framework.
        return replace(annex, metadata={"format": "pt", **annex.metadata, RECOVERY_MARK: text})
    record = MemoryStorage(memoryview(text.encode(errors="backslashreplace")[:_LONGEST_MARK]))
    return replace(annex, extras={**annex.extras, RECOVERY_MARK: record})


def recovery_marks(document: Document) -> list[str]:
    """What `recover` doubted when it wrote this checkpoint, or any of its shards."""
    marks = [text for key, text in document.metadata.items() if key.startswith(RECOVERY_MARK)]
    for name, record in document.extras.items():
        if name.endswith(RECOVERY_MARK) and record.nbytes <= _LONGEST_MARK:
            try:
                marks.append(record.read().decode(errors="replace"))
            except CorruptError:
                marks.append("the record of what was lost is damaged")
    return [mark[:_LONGEST_MARK] for mark in marks]


def doubt_notes(document: Document) -> Iterator[str]:
    yield from document.notes
    yield from TrailingZeros(document).notes()
    for mark in recovery_marks(document):
        yield f"{document.name} was written by `tensorkeep recover`: {mark}"


def foreign_code_notes(trees: Iterable[Node]) -> Iterator[str]:
    """A file that went through us is no safer to unpickle than its source was."""
    names = {name for tree in trees for name in Table.of(tree).others if type(name) is Global}
    foreign = sorted(map(str, filter(is_foreign, names)))
    if foreign:
        foreign.sort(key=reaches_the_system, reverse=True)
        yield (
            "The new file still names foreign code, which a full unpickle would import and run: "
            + listing(foreign)
        )


def _zeros_at_end(source: Source) -> int:
    end, size = source.size, _SHORTEST_RUN
    while end:
        start = max(end - size, 0)
        block = source.read(start, end - start)
        if block != bytes(len(block)):
            return source.size - start - len(block.rstrip(b"\0"))
        end, size = start, min(4 * size, _LARGEST_READ)
    return source.size
