"""Detection in two steps for a zip or a tar: first the container, then what its names say it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tensorkeep.errors import TensorkeepError
from tensorkeep.files.sources import Source
from tensorkeep.formats import wrong_files
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.legacy import tar
from tensorkeep.formats.zip import listing as zip_listing
from tensorkeep.formats.zip import reader as zip_reader


class ContentReader(Protocol):
    """A module that reads one format from the listing of its container."""

    def matches_listing(self, listed: Any) -> bool: ...

    def read_listing(self, listed: Any, options: ReadOptions) -> Document: ...


class Container(NamedTuple):
    matches: Callable[[bytes, Source], bool]
    list_members: Callable[[Source, ReadOptions], Any]  # something with `names`
    contents: Sequence[ContentReader]
    refusal: Callable[[list[str]], TensorkeepError]  # for names that no reader claims

    def read(self, source: Source, options: ReadOptions) -> Document:
        listed = self.list_members(source, options)
        for reader in self.contents:
            if reader.matches_listing(listed):
                return reader.read_listing(listed, options)
        raise self.refusal(listed.names)


ZIP = Container(zip_listing.matches, zip_listing.list_zip, [zip_reader], wrong_files.other_zip)
TAR = Container(tar.matches, tar.list_tar, [tar], wrong_files.other_tar)
