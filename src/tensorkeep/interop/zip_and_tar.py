"""Zip and tar files as archives of other files."""

from __future__ import annotations

import pickle
import posixpath
import stat
import struct
import tarfile
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress

from zlib_ng.zlib_ng import crc32

from tensorkeep.core import limits
from tensorkeep.core.tensors.storage import CHUNK, Storage
from tensorkeep.errors import CorruptError, FormatError, TruncatedError
from tensorkeep.files.sources import SliceSource, Source, spooled
from tensorkeep.files.stored import checksum_failure
from tensorkeep.formats.catalog import HEAD, ZIP_ARCHIVE
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.inflate import DecompressionError, first_bytes, record_content
from tensorkeep.formats.tar import TarMember, tar_members
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.directory import Record, read_zip
from tensorkeep.formats.zip.records import Records
from tensorkeep.interop.archive_folder import Archive, ArchiveFolder, Member
from tensorkeep.interop.compression import ZIP_METHODS

# Of an entry in a zip's directory: the lengths of its name, extra field and comment; its Unix mode.
_ENTRY = struct.Struct("<28xHHH6xH4x")
_LONGEST_LINK = 4096


def read(source: Source, options: ReadOptions) -> ArchiveFolder:
    is_zip = ZIP_ARCHIVE.begins(source.peek(0, HEAD))
    return ArchiveFolder.of(ZipArchive(source) if is_zip else TarArchive(source))


class ZipArchive(Archive):
    def __init__(self, source: Source) -> None:
        records, end = read_zip(source)
        self._listed = {_text(each.path): each for each in records if not each.path.endswith(b"/")}
        members = {name: _zip_member(record) for name, record in self._listed.items()}
        super().__init__(source, members)
        self._records = Records(source)
        self._expanded: dict[Record, int] = {}
        self._expanded_bytes = 0
        start = records[-1].limit if records else end  # of the directory
        for name in members.keys() & _symlinks(source.read(start, end - start)):
            members[name] = self._as_link(name)

    def open(self, name: str) -> Source:
        record = self._listed[name]
        member: Source
        if record.method == layout.STORED:
            member = StorageSource(name, self._records.storage(record), self.source)
        elif record.method in ZIP_METHODS:
            raw = record._replace(method=layout.STORED, crc=0, size=record.stored_size)
            member = _Compressed(name, record, self._records.storage(raw), self._admit)
        else:
            raise FormatError(
                f"the member {name!r:.200} is compressed by zip method {record.method}",
                "Unpack the archive, and open the checkpoint in it",
            )
        member.stored_size = self.share_of_stored(min(record.stored_size, self.source.size))
        return member

    def verify(self, name: str) -> bool:
        if (record := self._listed[name]).method != layout.STORED:
            return super().verify(name)
        stored = self._records.storage(record)
        stored.verify()
        return stored.checksummed or not record.size

    def _as_link(self, name: str) -> Member:
        """Its bytes are its target. One that cannot be read stays a file, and fails as that."""
        if (member := self.members[name]).size <= _LONGEST_LINK:
            with suppress(CorruptError, FormatError), closing(self.open(name)) as link:
                self.verify(name)
                target = link.read(0, link.size)
                # Python's zipfile unpacks a link as a file, so none may hide a pickle from a scan.
                if _text(target).isprintable() and pickle.STACK_GLOBAL not in target:
                    return _symlink(name, _text(target))
        return member

    def _admit(self, record: Record) -> None:
        """The limit is on all members together, or each small one could grow to its floor."""
        self._expanded_bytes += record.size - self._expanded.get(record, 0)
        self._expanded[record] = record.size
        limits.check_expansion(self.source.stored_size, self._expanded_bytes, "its members")


class StorageSource(Source):
    """Read where it lies. Its checksum is of the whole, so that only `verify` can use it."""

    def __init__(self, name: str, stored: Storage, archive: Source) -> None:
        super().__init__(name, stored.nbytes)
        self.workers, self.request_bytes = archive.workers, archive.request_bytes
        self.slow, self.gap_bytes = archive.slow, archive.gap_bytes
        self._stored = stored

    def _read_some(self, offset: int, out: memoryview) -> int:
        self._stored.read_into(offset, out)
        return len(out)


class _Compressed(Source):
    """It has no random access, so it is decompressed once, into a spool, and checked there."""

    def __init__(
        self, name: str, record: Record, raw: Storage, admit: Callable[[Record], None]
    ) -> None:
        super().__init__(name, record.size)
        self._record, self._raw, self._admit = record, raw, admit
        self._spool: Source | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            super().close()
            if self._spool:
                self._spool.close()

    def _read_some(self, offset: int, out: memoryview) -> int:
        if self._spool or offset + len(out) > HEAD or self.size <= 1 << 16:
            self._content().read_into(offset, out)
            return len(out)
        # Telling what a member is must not cost decompressing all of it.
        head = first_bytes(self._pieces(HEAD), HEAD)
        out[:] = head[offset : offset + len(out)]
        return len(out)

    def _content(self) -> Source:
        with self._lock:
            self.check_usable()
            if self._spool is None:
                self._admit(self._record)
                self._spool = spooled(self._pieces(CHUNK), self.name)
            return self._spool

    def _pieces(self, most: int) -> Generator[bytes]:
        decompressor, crc = ZIP_METHODS[self._record.method](), 0
        try:
            for piece in record_content(decompressor, self._raw, self.size, most):
                crc = crc32(piece, crc)
                yield piece
        except DecompressionError as error:
            raise _damaged(f"it cannot be decompressed ({error})") from None
        if crc != self._record.crc:
            raise _damaged(checksum_failure(crc, self._record.crc))


def _zip_member(record: Record) -> Member:
    return Member(record.size, checksummed=record.method != layout.STORED)


def _symlinks(directory: bytes) -> Iterator[str]:
    """Their names. A `Record` has no mode, since no checkpoint needs one."""
    at = 0
    while directory.startswith(layout.CENTRAL_MARK, at) and at + _ENTRY.size <= len(directory):
        name_size, extra_size, comment_size, mode = _ENTRY.unpack_from(directory, at)
        at += _ENTRY.size
        if stat.S_ISLNK(mode):
            yield _text(directory[at : at + name_size].replace(b"\\", b"/"))
        at += name_size + extra_size + comment_size


def _symlink(name: str, target: str) -> Member:
    return Member(0, link_to=posixpath.join(posixpath.dirname(name), target))


def _text(path: bytes) -> str:
    return path.decode("utf-8", "surrogateescape")


def _damaged(cause: str) -> CorruptError:
    return CorruptError(f"the zip member is damaged: {cause}", "Fetch the archive again")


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
        super().__init__(source, {name: _tar_member(m.header) for name, m in self._listed.items()})

    def open(self, name: str) -> Source:
        header, start = self._listed[name]
        if header.type == tarfile.GNUTYPE_SPARSE:
            raise FormatError(f"the member {name!r:.200} is a sparse file", "Unpack the archive")
        # A member that is cut short reads as a truncated file, whose reader can say what is lost.
        member = SliceSource(self.source, start, min(header.size, self.source.size - start))
        member.stored_size = self.share_of_stored(member.size)
        return member


def _tar_member(header: tarfile.TarInfo) -> Member:
    if header.issym():
        return _symlink(header.name, header.linkname)
    return Member(header.size, header.mtime, header.linkname if header.islnk() else None)
