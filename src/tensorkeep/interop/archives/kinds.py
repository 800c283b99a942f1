"""The kinds of archive. Content decides which one a file is."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensorkeep.archiving.tka import frames as tka_frames
from tensorkeep.errors import TruncatedError
from tensorkeep.files.sources import Source
from tensorkeep.formats import tar_headers
from tensorkeep.formats.compression import codec_of, decompress, peek_content
from tensorkeep.formats.zip import listing as zip_listing
from tensorkeep.interop.archives.base import Archive
from tensorkeep.interop.archives.folder import ArchiveFolder
from tensorkeep.interop.archives.tar import TarArchive
from tensorkeep.interop.archives.zip import ZipArchive

HEAD = 512  # bytes by which a file is recognised


class ArchiveKind(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # by which one is noticed within a URL, where a look costs a request
    matches: Callable[[bytes, Source], bool]
    read: Callable[[Source], Archive]


def _read_tka(source: Source) -> Archive:
    from tensorkeep.archiving.tka.archive import TkaArchive  # which needs numpy
    from tensorkeep.archiving.tka.contents import Contents

    return TkaArchive(Contents(source))


_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".nemo")

KINDS = [
    ArchiveKind("zip", (".zip", ".mar"), zip_listing.matches, ZipArchive),
    ArchiveKind("tar", _TAR_SUFFIXES, tar_headers.matches, TarArchive),
    ArchiveKind("tka", (".tka",), tka_frames.matches, _read_tka),
]


def kind_of(head: bytes, source: Source) -> ArchiveKind | None:
    return next((kind for kind in KINDS if kind.matches(head, source)), None)


def open_archive(source: Source) -> ArchiveFolder | None:
    """The folder that a file is, compressed or not. `source` is closed with it, or at once."""
    try:
        checksummed, damage, head = False, None, source.peek(0, HEAD)
        if (codec := codec_of(head)) and kind_of(head := peek_content(source, codec, HEAD), source):
            inner, checksummed, damage = decompress(source, codec)
            source.close()
            source = inner
        # What precedes a cut is sound, while other damage may be anywhere.
        if damage and not isinstance(damage, TruncatedError):
            raise damage
        if kind := kind_of(head, source):
            archive = kind.read(source)
            archive.note_compression(checksummed, damage)
            return ArchiveFolder.of(archive)
    except BaseException:
        source.close()
        raise
    source.close()
    return None
