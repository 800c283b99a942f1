"""Where an archive is written before it takes effect, and the old one that it may extend."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from tensorkeep.archiving.decoding import checksum_of
from tensorkeep.archiving.originals import GrowingFile
from tensorkeep.archiving.tka.contents import Contents, is_archive, open_contents
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import UnsavableError, UsageError
from tensorkeep.files import places, system
from tensorkeep.files.places import Place
from tensorkeep.files.sinks import DescriptorSink, FileSink
from tensorkeep.files.sources import FileSource, Source
from tensorkeep.files.versions import ABSENT


class Staging:
    def __init__(self, place: Place) -> None:
        self.path, self.name = places.path_of(place), places.name_of(place)
        self._place = place
        self._seen = places.version_of(self.path) if self.path else None

    @property
    def exists(self) -> bool:
        return self._seen not in (None, ABSENT)

    @property
    def is_stream(self) -> bool:
        """Whether it is a file object, a pipe or a device, from which nothing can be had again."""
        if self.path is None:
            return True
        return self.exists and not places.is_remote(self.path) and not os.path.isfile(self.path)

    def refuse_to_replace(self) -> None:
        """The archive that is there may be the only copy of its files."""
        if self.path and self.exists and not self.is_stream:
            with closing(places.open_source(self._place)) as source:
                if is_archive(source):
                    advice = "Add to it with --add, or choose another name"
                    raise UsageError("this archive exists already", advice, file=self.name)

    @contextmanager
    def old_contents(self) -> Iterator[Contents]:
        """The archive that is there, locked against others who would add to it."""
        with closing(places.open_source(self._place)) as source:
            if isinstance(source, FileSource) and system.try_lock(source.fd) is False:
                raise self._contended()
            if self.path and places.version_of(self.path) != self._seen:
                raise self._contended()
            contents = open_contents(source)
            if damage := contents.damage:
                advice = "Extract what is intact, and archive that anew"
                raise type(damage)(f"nothing can be added, since {damage.cause}", advice)
            yield contents

    @contextmanager
    def writing(self, widest_mode: int, *, confirm: bool) -> Iterator[GrowingFile]:
        """What is written is committed durably. With `confirm`, an upload is fetched to compare."""
        with ExitStack() as scratch:
            with places.open_sink(
                self._place, durable=True, expected=self._seen, widest_mode=widest_mode
            ) as sink:
                if isinstance(sink, FileSink) and _is_readable(sink):
                    yield GrowingFile(sink, self.name)
                    return
                # An upload or a stream cannot be read back, so it gets a copy of a file that was.
                spool = scratch.enter_context(tempfile.TemporaryFile(prefix="tensorkeep-"))
                yield (draft := GrowingFile(DescriptorSink(spool.fileno()), self.name))
                if not isinstance(sink, FileSink):
                    sink.expect(draft.size)
                for offset in range(0, draft.size, CHUNK):
                    sink.write(memoryview(draft.peek(offset, CHUNK)))
            if confirm:
                self._confirm(draft)

    def _confirm(self, draft: Source) -> None:
        with closing(places.open_source(self._place)) as stored:
            if (stored.size, checksum_of(stored)) != (draft.size, checksum_of(draft)):
                raise UnsavableError(
                    "the store gives back other bytes than were sent, so no original was removed",
                    "Archive the folder again, under another name",
                    file=self.name,
                )

    def _contended(self) -> UsageError:
        cause = "another process is writing this archive, so nothing was changed"
        return UsageError(cause, "Try again when it has finished", file=self.name)


def _is_readable(sink: FileSink) -> bool:
    """A mounted object store shows nothing of a file until it is whole."""
    try:
        system.read_at(sink.fd, memoryview(bytearray(1)), 0)
    except OSError as error:
        if error.errno not in {errno.EBADF, errno.EPERM, errno.EACCES, *system.UNSUPPORTED}:
            raise
        return False
    return True
