"""What is wrong with a document: damaged storages and tensors, and doubts that no checksum shows.

A file is in doubt if it may be unfinished, was recovered, or names foreign code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from tensorkeep.core.progress import Meter
from tensorkeep.core.report import size_text
from tensorkeep.core.tensors.storage import LostStorage, MemoryStorage, MetaStorage, Storage
from tensorkeep.core.tensors.views import AnyTensor, Composite
from tensorkeep.core.tree.nodes import Global, Node, Table
from tensorkeep.core.tree.opaque import reaches_the_system
from tensorkeep.core.tree.paths import paths_by_storage
from tensorkeep.errors import CorruptError, listing
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats.catalog import Annex, Format
from tensorkeep.formats.document import Document
from tensorkeep.frameworks.gate import is_foreign
from tensorkeep.values import sparse
from tensorkeep.values.stream import Workload

# The zip record, or the entry of safetensors metadata, in which `recover` says what it doubted.
RECOVERY_MARK = "tensorkeep.recovered"
_LONGEST_MARK = 4 << 10
# A run is long from the first size on, or from the second on if it is a tenth of the file.
_LONG_RUN, _SHORTEST_RUN = 64 << 10, 4 << 10
_LARGEST_READ = 4 << 20


class Damage:
    """Reads the storages once, and then answers with a cause, or None for what is intact.

    Even without a checksum, reading shows a bad record header or a failing disk. A caller that
    reads everything later anyway can spare that with `checksums_only`.
    """

    def __init__(self, storages: Iterable[Storage], *, checksums_only: bool = False) -> None:
        self.storages = [s for s in dict.fromkeys(storages) if type(s) is not MetaStorage]
        self._workload = Workload(set(self.storages))
        self._causes: dict[Storage | Composite, str | None] = {}
        meter = Meter(sum(storage.nbytes for storage in self.storages), "checking")
        for storage in self.storages:
            read = type(storage) is not LostStorage and (storage.checksummed or not checksums_only)
            self._causes[storage] = _cause(partial(_check, storage, read, meter))

    def of_storage(self, storage: Storage) -> str | None:
        return self._causes.get(storage)

    def of_tensor(self, tensor: AnyTensor) -> str | None:
        for view in tensor.views():
            if cause := self.of_storage(view.storage) or view.fault():
                return cause
        if not isinstance(tensor, Composite):
            return None
        if tensor not in self._causes:
            self._workload.spend([view for view in tensor.views() if not view.is_meta])
            self._causes[tensor] = _cause(partial(sparse.check_indices, tensor))
        return self._causes[tensor]


def has_one_stream(document: Document) -> bool:
    """Whether its trailing bytes end its first source. In a set, any file may have some."""
    return len({source.name for source in document.sources}) == 1


def is_padding(document: Document, size: int) -> bool:
    """Whether the last `size` bytes of its file are zeros, which its format allows there."""
    if not (document.format.may_be_padded and has_one_stream(document)):
        return False
    source = document.sources[0]
    chunks = StoredRange(source, source.size - size, size).chunks()
    return not any(bytes(chunk).strip(b"\0") for chunk in chunks)


def _check(storage: Storage, read: bool, meter: Meter) -> None:
    left = storage.nbytes
    try:
        if not read:
            storage.verify()
            return
        for chunk in storage.chunks():
            meter.advance(len(chunk))
            left -= len(chunk)
    finally:
        meter.advance(left)


def _cause(check: Callable[[], None]) -> str | None:
    try:
        check()
    except CorruptError as error:
        return error.cause
    return None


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
