"""Detection in two steps for a zip or a tar: first the container, then what its names say it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tensorkeep.errors import FormatError, TensorkeepError
from tensorkeep.files.sources import Source
from tensorkeep.formats import tar_headers, wrong_files
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.legacy import tar
from tensorkeep.formats.zip import listing as zip_listing
from tensorkeep.formats.zip import reader as zip_reader
from tensorkeep.interop.exported import package, pt2
from tensorkeep.interop.numpy import npz


class ContentReader(Protocol):
    """A module that reads one format from the listing of its container."""

    def matches_listing(self, listed: Any) -> bool: ...

    def read_listing(self, listed: Any, options: ReadOptions) -> Document: ...


class Container(NamedTuple):
    matches: Callable[[bytes, Source], bool]
    list_members: Callable[[Source, ReadOptions], Any]  # something with `names`
    contents: Sequence[ContentReader]
    refusal: Callable[[list[str]], TensorkeepError | None]  # for names of a kind that we know

    def read(self, source: Source, options: ReadOptions) -> Document:
        if document := self.read_unless_archive(source, options):
            return document
        raise FormatError("it is an archive of other files, not a checkpoint")

    def read_unless_archive(self, source: Source, options: ReadOptions) -> Document | None:
        listed = self.list_members(source, options)
        for reader in self.contents:
            if reader.matches_listing(listed):
                return reader.read_listing(listed, options)
        if error := self.refusal(listed.names):
            raise error
        return None


# A torch.package may have a `data.pkl` too, so it comes before the zip of `torch.save`.
_IN_A_ZIP: list[ContentReader] = [npz, pt2, package, zip_reader]
ZIP = Container(zip_listing.matches, zip_listing.list_zip, _IN_A_ZIP, wrong_files.other_zip)
TAR = Container(tar_headers.matches, tar.list_tar, [tar], lambda _: None)
