"""A file that is written for a long time, under a name that can be found after a crash."""

from __future__ import annotations

import errno
import glob
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing

from tensorkeep.errors import TensorkeepWarning, printable
from tensorkeep.files import commit, places
from tensorkeep.files.output import Output
from tensorkeep.files.places import Place
from tensorkeep.files.sinks import FileSink, Sink
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.files.temporary import Temporary

_LONGEST_STEM = 50  # characters, which may take four bytes each


class PartialFile(ExitStack):
    """`NAME.partial-*.tmp`, beside the destination or else in the folder for temporary files.

    It is removed at the end of the `with` block. One that a dead process left stays until the
    next `PartialFile` for the same name.
    """

    def __init__(self, place: Place, durable: bool | None) -> None:
        super().__init__()
        self._place, self._durable = place, durable
        path = places.path_of(place)
        if path is None and not hasattr(place, "write"):
            raise AttributeError(
                f"expected a path or a file object with `write`, not {type(place)}"
            )
        if path is not None and places.open_folder(path):  # which also tries the login
            raise IsADirectoryError(
                errno.EISDIR, "It is a folder, not a file", places.name_of(path)
            )
        stem = _stem(path or "tensorkeep")
        beside = commit.temporary_for(path, stem) if path and not places.is_remote(path) else None
        self._renames_to = path if beside else None
        self._temporary = self.enter_context(
            beside or Temporary(tempfile.gettempdir(), 0o600, stem)
        )
        self.sink = FileSink(self._temporary.fd, self._temporary.path, durable=False)

    def read_back(self) -> Source:
        return self.enter_context(closing(self.sink.read_back()))

    def commit(self) -> None:
        """Make it the destination."""
        if self._renames_to:
            commit.commit(self._temporary, self.sink, self._renames_to, commit.Terms(self._durable))
            return
        source = self.read_back()

        def copy(sink: Sink) -> None:
            with Output(sink, source.size) as output:
                output.copy(StoredRange(source, 0, source.size))

        self.commit_other(copy)

    def commit_other(self, write: Callable[[Sink], None]) -> None:
        """Write the destination afresh, from what this file holds."""
        try:
            with places.open_sink(self._place, durable=self._durable) as sink:
                write(sink)
        except OSError:
            self._temporary.keep()  # it may have taken hours, and it is sound
            warnings.warn(
                f"{printable(places.name_of(self._place))} could not be written. It is all in "
                f"{printable(self._temporary.path)}, from which `tensorkeep recover` gets it",
                TensorkeepWarning,
                stacklevel=4,
            )
            raise


def left_beside(place: Place) -> list[str]:
    """The partial files for a local path, newest first."""
    if (path := places.path_of(place)) is None or places.is_remote(path):
        return []
    stem = os.path.join(os.path.dirname(os.path.realpath(path)), _stem(path))
    return sorted(glob.glob(f"{glob.escape(stem)}-*.tmp"), key=os.path.getmtime, reverse=True)


def _stem(path: str) -> str:
    return f"{places.base_name(path)[:_LONGEST_STEM]}.partial"
