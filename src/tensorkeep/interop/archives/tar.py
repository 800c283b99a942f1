"""A tar file as an archive."""

from __future__ import annotations

import posixpath
import tarfile

from tensorkeep.errors import CorruptError, FormatError, TruncatedError
from tensorkeep.files.sources import SliceSource, Source
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.tar import TarMember, tar_members
from tensorkeep.interop.archives.folder import Archive, ArchiveFolder, Member


def read(source: Source, options: ReadOptions) -> ArchiveFolder:
    return ArchiveFolder.of(TarArchive(source))


class TarArchive(Archive):
    def __init__(self, source: Source) -> None:
        self._listed: dict[str, TarMember] = {}
        end = 0
        try:
            for member in tar_members(source):
                end, header = member.end, member.header
                if header.isreg() or header.islnk() or header.issym():
                    self._listed[header.name] = member
        except TruncatedError:
            if end != source.size:  # some writers leave out the closing blocks
                cause = "the file is truncated: its tar archive does not end"
                self.damage = TruncatedError(cause, "Fetch the file again", file=source.name)
        except CorruptError as error:
            self.damage = CorruptError(error.cause, "Fetch the file again", file=source.name)
        super().__init__(source, {name: _member(m.header) for name, m in self._listed.items()})

    def open(self, name: str) -> Source:
        header, start = self._listed[name]
        if header.type == tarfile.GNUTYPE_SPARSE:
            raise FormatError(f"the member {name!r:.200} is a sparse file", "Unpack the archive")
        # A member that is cut short reads as a truncated file, whose reader can say what is lost.
        member = SliceSource(self.source, start, min(header.size, self.source.size - start))
        member.stored_size = self.share_of_stored(member.size)
        return member


def _member(header: tarfile.TarInfo) -> Member:
    if header.issym():
        return Member(0, link_to=posixpath.join(posixpath.dirname(header.name), header.linkname))
    return Member(header.size, header.mtime, header.linkname if header.islnk() else None)
