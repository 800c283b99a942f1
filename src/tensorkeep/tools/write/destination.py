"""Where a rewritten checkpoint may go, and how it gets there: written, read back, committed."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing

from tensorkeep.core.compaction import compact
from tensorkeep.core.gc import collector_paused
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import CorruptError, TensorkeepError, UnsavableError, UsageError
from tensorkeep.files import places
from tensorkeep.files.access import ANYONE, mode_for_copy
from tensorkeep.files.places import Place
from tensorkeep.files.sinks import FileSink, Sink, StreamSink
from tensorkeep.files.sources import Source
from tensorkeep.files.versions import ABSENT
from tensorkeep.formats.catalog import NPY, NPZ, SAFETENSORS, T7, ZIP, Annex, Format
from tensorkeep.formats.document import Codec, Document
from tensorkeep.formats.opening import open_document
from tensorkeep.interop.compression import codec_named_in
from tensorkeep.interop.paths import refuse_inside_archive
from tensorkeep.tools.compare import compare_trees

WRITTEN = (ZIP, SAFETENSORS, T7, NPY, NPZ)


class Draft:
    """A new checkpoint that is laid out but not yet written, and knows what it must hold.

    `untied` is the tree before its equal tensors were tied, if that was done.
    """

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


class Destination:
    """One file. Make it before the source is opened: it replaces only what was there then."""

    def __init__(self, place: Place) -> None:
        self.place, self.path, self.name = place, places.path_of(place), places.name_of(place)
        self.codec = codec_named_in(self.name)
        self.seen = None if self.path is None else places.version_of(self.path)

    @property
    def format(self) -> Format | None:
        """The one that the name asks for, inside any compression."""
        name = self.name.lower().removesuffix(self.codec.suffix if self.codec else "")
        return next((each for each in (SAFETENSORS, ZIP) if name.endswith(each.suffixes)), None)

    @property
    def existed(self) -> bool:
        return self.seen not in (None, ABSENT)

    @property
    def is_named_as_file(self) -> bool:
        return bool(self.codec) or any(self.name.lower().endswith(f.suffixes) for f in WRITTEN)

    def is_part_of(self, src: Place, document: Document) -> bool:
        return any(places.same_file(file, self.place) for file in [src, *local_files(document)])

    def require_free(self, force: bool) -> None:
        if (path := self.path) is None:
            return
        if places.is_remote(path):
            refuse_inside_archive(path)
        if places.open_folder(path):
            raise UsageError("it is a folder", "Name the file to write", file=self.name)
        if not force and places.exists(path):
            advice = "Choose another name. With --force, what it holds now is lost"
            raise UsageError("a file of this name exists already", advice, file=self.name)

    def sink(
        self, sources: Sequence[str], replaces: Sequence[str] = ()
    ) -> AbstractContextManager[Sink]:
        """The file is synced, since its local `sources` may be deleted next."""
        mode = ANYONE if replaces else self._widest_mode(sources)
        return places.open_sink(
            self.place, durable=True, expected=self.seen, widest_mode=mode, replaces=replaces
        )

    def fill(self, sink: Sink, draft: Draft, meter: Meter) -> int:
        """Write the draft and read it back. Gives the size of the file."""
        if self.codec or not isinstance(sink, FileSink):
            return _write_through_a_file(draft, sink, meter, self.codec)
        sink.will_be_read = True
        with meter.part(draft.file.size):
            draft.file.write(sink)
        with meter.part(draft.file.size), closing(sink.read_back()) as written:
            draft.check(written)
        return draft.file.size

    def _widest_mode(self, sources: Sequence[str]) -> int:
        """As with `cp`, a new file is as private as its sources, and an old one keeps its mode."""
        path = self.path
        if path is None or places.is_remote(path) or self.seen != ABSENT:
            return ANYONE
        return mode_for_copy(filter(os.path.exists, sources), os.path.dirname(path) or ".")


def local_files(document: Document) -> list[str]:
    """Those that it is read from, or the archive that it is in."""
    return list(filter(None, [*(source.path for source in document.sources), document.archive]))


def _write_through_a_file(draft: Draft, sink: Sink, meter: Meter, codec: Codec | None) -> int:
    """An upload or a stream cannot be read back, so it gets a copy of a file that was."""
    with tempfile.TemporaryDirectory(prefix="tensorkeep-") as folder:
        path = os.path.join(folder, "draft")
        with (
            open(path, "wb") as file,
            StreamSink(file) as staged,
            meter.part(draft.file.size),
        ):
            draft.file.write(staged)
        with meter.part(draft.file.size):
            draft.check(path)
        compressor, size = codec.compressor() if codec else None, 0
        if not compressor:
            sink.expect(draft.file.size)
        with open(path, "rb") as checked:
            while data := checked.read(CHUNK):
                size += _send(sink, compressor.compress(data) if compressor else data)
        return size + _send(sink, compressor.flush() if compressor else b"")


def _send(sink: Sink, data: bytes) -> int:
    sink.write(memoryview(data))
    return len(data)
