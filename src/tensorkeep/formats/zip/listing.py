"""The zip file as a container: which records it has, whatever they are for."""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.files.sources import Source
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.directory import Record, read_zip
from tensorkeep.formats.zip.records import has_header
from tensorkeep.formats.zip.salvage import scan_records

_FIRST_NAME = re.compile(rb"[^\0\"]*/data\.pklFB")  # gives away a zip whose mark is damaged


class ZipListing(NamedTuple):
    source: Source
    records: list[Record]
    end: int  # of the zip, which more may follow

    @property
    def names(self) -> list[str]:
        return [record.path.decode("utf-8", "replace") for record in self.records]

    @property
    def is_from_torch_save(self) -> bool:
        """Whether its first record says so, which spares going through very many names."""
        return any(each.path.partition(b"/")[2] == b"data.pkl" for each in self.records[:1])


def matches(head: bytes, source: Source) -> bool:
    return head.startswith(layout.LOCAL_MARK) or bool(_FIRST_NAME.match(head, layout.LOCAL.size))


def list_zip(source: Source, options: ReadOptions) -> ZipListing:
    return ZipListing(source, *(_salvaged(source) if options.salvage else read_zip(source)))


def _salvaged(source: Source) -> tuple[list[Record], int]:
    """The directory where it is right, and what a scan of the file finds where it is not."""
    try:
        listed, end = read_zip(source)
    except (CorruptError, FormatError):
        return scan_records(source), source.size
    if all(has_header(source, record) for record in listed):
        return listed, end
    found = {record.name: record for record in listed}
    found.update((record.name, record) for record in scan_records(source) if record.header < end)
    return sorted(found.values()), end
