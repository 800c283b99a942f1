"""Where a rewritten checkpoint may go, and how it gets there: written, read back, committed."""

from __future__ import annotations

import bz2
import lzma
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from zlib_ng import zlib_ng

from tensorkeep.core.progress import Meter, Progress
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import UsageError
from tensorkeep.files import places
from tensorkeep.files.places import Place, StorageOptions
from tensorkeep.files.sinks import FileSink, Sink, StreamSink
from tensorkeep.files.sources import FileSource
from tensorkeep.formats.document import Document
from tensorkeep.tools.write.draft import Draft


class _Compressor(Protocol):
    def compress(self, data: bytes, /) -> bytes: ...
    def flush(self) -> bytes: ...


_COMPRESSORS: dict[str, Callable[[], _Compressor]] = {
    "gzip": lambda: zlib_ng.compressobj(wbits=31),
    "bzip2": bz2.BZ2Compressor,
    "xz": lzma.LZMACompressor,
}
_WRAPPERS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz"}


@dataclass
class Destination:
    place: Place
    storage_options: StorageOptions = None

    @property
    def name(self) -> str:
        return places.name_of(self.place)

    @property
    def suffix(self) -> str:
        """That of the checkpoint, inside any compression that the name asks for."""
        stem, suffix = os.path.splitext(self.name.lower())
        return os.path.splitext(stem)[1] if suffix in _WRAPPERS else suffix

    @property
    def wrapper(self) -> str | None:
        return _WRAPPERS.get(os.path.splitext(self.name.lower())[1])

    def is_part_of(self, src: Place, document: Document) -> bool:
        files = [source.path for source in document.sources if isinstance(source, FileSource)]
        same = (places.same_file(file, self.place, self.storage_options) for file in [src, *files])
        return any(same)

    def require_free(self, force: bool) -> None:
        if (path := places.path_of(self.place)) is None:
            return
        if places.open_folder(path, self.storage_options):
            raise UsageError("it is a folder", "Name the file to write", file=self.name)
        if not force and places.exists(path, self.storage_options):
            raise UsageError(
                "it exists", "Choose another name, or replace it with --force", file=self.name
            )

    def write(
        self,
        draft: Draft,
        meter: Meter,
        *,
        wrapper: str | None = None,
        durable: bool | None = None,
        last_use: Callable[[], None] | None = None,
    ) -> int:
        """Return the bytes written. `last_use` is called once the source is no longer needed."""
        options = self.storage_options
        with places.open_sink(self.place, durable=durable, storage_options=options) as sink:
            if isinstance(sink, FileSink) and not wrapper:
                size = draft.file.size
                draft.file.write(sink, _share(meter, size))
                draft.check(sink.path, _share(meter, size))
            else:
                size = _write_through_a_file(draft, sink, meter, wrapper)
            if last_use:
                last_use()
        return size


def meter_for(drafts: Iterable[Draft], progress: Progress) -> Meter:
    """Each byte counts twice: as it is written, and as it is read back."""
    return Meter(progress, 2 * sum(draft.file.size for draft in drafts), "writing and checking")


def _write_through_a_file(draft: Draft, sink: Sink, meter: Meter, wrapper: str | None) -> int:
    """An upload or a stream cannot be read back, so it gets a copy of a file that was."""
    with tempfile.TemporaryDirectory(prefix="tensorkeep-") as folder:
        path = os.path.join(folder, "draft")
        with open(path, "wb") as file, StreamSink(file) as staged:
            draft.file.write(staged, _share(meter, draft.file.size))
        draft.check(path, _share(meter, draft.file.size))
        compressor, size = _COMPRESSORS[wrapper]() if wrapper else None, 0
        if not compressor:
            sink.expect(draft.file.size)
        with open(path, "rb") as checked:
            while data := checked.read(CHUNK):
                size += _send(sink, compressor.compress(data) if compressor else data)
        return size + _send(sink, compressor.flush() if compressor else b"")


def _send(sink: Sink, data: bytes) -> int:
    sink.write(memoryview(data))
    return len(data)


def _share(meter: Meter, size: int) -> Progress:
    """Counts a whole pass, whatever its own total, as `size` bytes of `meter`."""
    counted = 0

    def report(done: int, total: int) -> None:
        nonlocal counted
        before, counted = counted, size * done // total
        meter.advance(counted - before)

    return report
