"""What the readers of `torch.export` and `torch.package` share: a zip as torch lays it out."""

from __future__ import annotations

from collections.abc import Callable

from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import CorruptError
from tensorkeep.formats.catalog import Format
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.zip.archive import Archive
from tensorkeep.formats.zip.directory import Record
from tensorkeep.formats.zip.listing import ZipListing
from tensorkeep.formats.zip.records import has_header

_BOOKKEEPING = (
    *("version", "archive_format", "archive_version", ".data/version", ".data/serialization_id"),
    *(".data/extern_modules", ".data/python_version", ".format_version", ".storage_alignment"),
)


def root_with(listed: ZipListing, name: str) -> bytes | None:
    """The folder at the top of the zip that has a record of this name, or b"" for the top."""
    wanted = name.encode()
    if listed.is_from_torch_save:
        return None
    for record in listed.records:
        if wanted in (record.path, record.path.partition(b"/")[2]):
            return record.path.removesuffix(wanted)
    return None


def records_below(listed: ZipListing, root: bytes) -> dict[str, Record]:
    inside = (record for record in listed.records if record.path.startswith(root))
    return {record.path[len(root) :].decode("utf-8", "replace"): record for record in inside}


def read_archive(
    listed: ZipListing,
    root: bytes,
    format: Format,
    options: ReadOptions,
    read_tree: Callable[[Archive, Document], Node],
) -> Document:
    source = listed.source
    archive = Archive(source, listed.records, root)
    document = Document(format, None, [source, archive.records], options.reading(source), True)
    try:
        # No checksum covers names, and a damaged one could hide a whole model.
        for name, record in records_below(listed, root).items():
            is_tensor = name.endswith(".storage") or name[-1:].isdigit()
            if not (is_tensor or options.salvage or has_header(source, record)):
                raise CorruptError("a name in the zip's directory is damaged", "Fetch it again")
        archive.big_endian = "byteorder" in archive and archive.read("byteorder") == b"big"
        document.tree = read_tree(archive, document)
    except BaseException as error:
        for opened in document.sources[1:]:
            opened.close()
        if isinstance(error, TypeError | ValueError | LookupError | AttributeError):
            cause = f"its description of the weights is damaged: {error!r:.200}"
            raise CorruptError(cause, "Fetch the file again") from None
        raise
    for name, stored in archive.rest().items():
        (document.bookkeeping if name in _BOOKKEEPING else document.extras)[name] = stored
    document.checksummed &= archive.checksummed
    document.structure_bytes += archive.structure_bytes
    document.trailing_bytes = source.size - listed.end
    source.consumed(listed.end)
    return document
