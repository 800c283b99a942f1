"""Tells whether another process has written the file that is about to be replaced."""

from __future__ import annotations

import os
from contextlib import closing

from tensorkeep.files import places, system
from tensorkeep.files.places import StorageOptions
from tensorkeep.files.sinks import DescriptorSink, FileSink, Sink

_TAIL = 4096  # bytes, which hold an index's checksum or its end


class SeenVersion:
    """What was at `path` when this was made. A file object has no path, and never changes."""

    def __init__(self, path: str | None, storage_options: StorageOptions) -> None:
        self._path, self._options = path, storage_options
        self._seen = self._version()

    @property
    def exists(self) -> bool:
        return self._seen is not None

    def has_changed(self, sink: Sink | None = None) -> bool:
        """Our own `sink` may be writing straight to the path, and then there is no telling."""
        path = self._path
        if path and isinstance(sink, DescriptorSink) and _is_written_in_place(sink, path):
            return False
        return self._version() != self._seen

    def _version(self) -> object:
        if self._path is None or not places.exists(self._path, self._options):
            return None
        if not places.is_remote(self._path):
            found = os.stat(self._path)
            return found.st_ino, found.st_size, found.st_mtime_ns
        with closing(places.open_source(self._path, self._options)) as source:
            return source.size, source.peek(max(source.size - _TAIL, 0), _TAIL)


def _is_written_in_place(sink: DescriptorSink, path: str) -> bool:
    return system.is_at(sink.fd, os.path.realpath(path)) or not isinstance(sink, FileSink)
