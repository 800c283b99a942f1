"""The files that are being archived, which their owner may change or remove at any time."""

from __future__ import annotations

import errno
import os
import posixpath
import re
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tensorkeep.archiving.streams import is_cut_short
from tensorkeep.archiving.tka.archive import TkaArchive
from tensorkeep.archiving.tka.chunks import FileMap
from tensorkeep.archiving.tka.contents import EXTRACT_THE_REST, Item, TkaContents
from tensorkeep.errors import CorruptError, TensorkeepError, TruncatedError, about
from tensorkeep.files import places, system
from tensorkeep.files.access import ANYONE, mode_for_copy
from tensorkeep.files.folders import Entry, Folder, walk
from tensorkeep.files.sinks import DescriptorSink, Sink
from tensorkeep.files.sources import FileSource, Source
from tensorkeep.files.temporary import HIDDEN, Temporary
from tensorkeep.files.versions import Version, local_version
from tensorkeep.formats.wrong_files import is_named_as_checkpoint

CHANGED_SINCE = "it has changed since it was archived"
_SPECIAL = "it is neither a file, a folder nor a symlink"
UNFINISHED = re.compile(r"\.(tmp|temp|part|partial|incomplete)(/|$)|(^|/)tmp-checkpoint-\d+/")


class ChangedError(TensorkeepError):
    """An original is no longer what it was. This never reaches a caller."""


class PlainFile(Source):
    def __init__(self, fd: int, name: str, size: int) -> None:
        super().__init__(name, size)
        self.fd = fd

    def _read_some(self, offset: int, out: memoryview) -> int:
        try:
            return system.read_at(self.fd, out, offset)
        except OSError as error:
            error.filename = self.name
            raise


@contextmanager
def open_plain(path: str, size: int) -> Iterator[PlainFile]:
    fd = system.open(path, os.O_RDONLY)
    try:
        yield PlainFile(fd, path, size)
    finally:
        system.close(fd)


class GrowingFile(PlainFile, Sink):
    """A new file, which other threads can read while one thread appends to it."""

    def __init__(self, sink: DescriptorSink, name: str) -> None:
        super().__init__(sink.fd, name, 0)
        self._sink = sink
        # Without `preadv`, as on Windows, reading moves the position that writing uses.
        self._moves = not hasattr(os, "preadv")
        self._lock = threading.Lock() if self._moves else nullcontext()

    def write(self, data: memoryview) -> None:
        with self._lock:
            if self._moves:
                os.lseek(self.fd, self.size, os.SEEK_SET)
            self._sink.write(data)
        self.size = self.stored_size = self.size + len(data)

    def _read_some(self, offset: int, out: memoryview) -> int:
        with self._lock:
            return super()._read_some(offset, out)


class Original:
    """A file, folder or symlink. Only one on a local disk can be removed."""

    may_only_grow = False  # since its beginning stands in for a version that the archive had

    def __init__(self, item: Item) -> None:
        self.item = item

    def look_again(self) -> None:
        """Take the file as it is now, for all that follows."""

    def reading(self) -> AbstractContextManager[Source]:
        """The block raises `ChangedError` at its end if what it read may be of another version."""
        raise NotImplementedError

    def is_untouched(self) -> bool:
        return True

    def reason_to_stay(self) -> str | None:
        return None


@dataclass(eq=False)
class MappedOriginal:
    """An original, as a copy of the chunks in its map."""

    original: Original
    map: FileMap

    def read_chunk(self, chunk: int) -> memoryview:
        with self.original.reading() as source:
            return self.map.gather(chunk, source)


class LocalOriginal(Original):
    _seen: os.stat_result

    def __init__(self, path: str, name: str) -> None:
        self.path, self._name = path, name
        self._look()

    @property
    def identity(self) -> tuple[int, int] | None:
        return (self._seen.st_dev, self._seen.st_ino) if self._seen.st_ino else None

    def look_again(self) -> None:
        seen, item = self._seen, self.item
        with suppress(FileNotFoundError):
            self._look()
        has_grown = system.is_same_file(self._seen, seen) and self.item.size >= item.size
        if not self.item.is_file or (self.may_only_grow and not has_grown):
            self._seen, self.item = seen, item

    @contextmanager
    def reading(self) -> Iterator[Source]:
        try:
            with open_plain(self.path, self.item.size) as source:
                yield source
                now = os.fstat(source.fd)
        except (FileNotFoundError, NotADirectoryError, TruncatedError):
            raise ChangedError from None
        is_same = system.is_same_file(now, self._seen)
        if not is_same or (now.st_size, now.st_mtime_ns) != (self.item.size, self.item.mtime_ns):
            raise ChangedError

    def is_untouched(self) -> bool:
        """The time of the last change to its inode shows even a write whose time was set back."""
        return local_version(self.path, follow_symlinks=False) == Version.of(self._seen)

    def reason_to_stay(self) -> str | None:
        """A writer on another machine shows only by the file's name and content."""
        if UNFINISHED.search(self.item.name):
            return "its name says that it is still being saved"
        if self.item.is_file and is_named_as_checkpoint(self.item.name):
            with suppress(ChangedError), self.reading() as source:
                if is_cut_short(source):
                    return "it is empty or cut short, so it may still be being saved"
        return None if self.is_untouched() else CHANGED_SINCE

    def remove(self, *, after_a_link: bool) -> str | None:
        """Gives the reason if it stays."""
        seen = Version.of(self._seen)
        if after_a_link:
            seen = seen._replace(changed_ns=local_version(self.path).changed_ns)
        if places.remove(self.path, expected=seen):
            return None
        is_same = local_version(self.path, follow_symlinks=False) == seen
        return "a process has it open for writing" if is_same else CHANGED_SINCE

    def _look(self) -> None:
        seen = os.lstat(self.path)
        size = seen.st_size if stat.S_ISREG(seen.st_mode) else 0
        target = os.readlink(self.path) if stat.S_ISLNK(seen.st_mode) else ""
        self.item = Item(self._name, seen.st_mode, seen.st_mtime_ns, size, target=target)
        self._seen = seen


class _Elsewhere(Original):
    """In a store or in another archive, where modes are not known."""

    def __init__(self, folder: Folder, entry: Entry, name: str) -> None:
        mode = stat.S_IFDIR | 0o755 if entry.kind == "folder" else stat.S_IFREG | 0o644
        modified = time.time() if entry.modified is None else entry.modified
        super().__init__(Item(name, mode, round(modified * 1e6) * 1000, entry.size))
        self._folder, self._entry = folder, entry
        self.source: Source | None = None

    def look_again(self) -> None:
        # Opening costs a request, and an open remote file goes on showing one version.
        self.source = self.source or self._folder.open(self._entry)
        self.item = self.item._replace(size=self.source.size)

    def reading(self) -> AbstractContextManager[Source]:
        self.look_again()
        assert self.source
        return nullcontext(self.source)


class _Archived(Original):
    """In an archive that is stored anew."""

    def __init__(self, archive: TkaArchive, item: Item) -> None:
        super().__init__(item._replace(map=None))
        self._archive = archive

    @cached_property
    def _source(self) -> Source:
        return self._archive.open(self.item.name)

    @contextmanager
    def reading(self) -> Iterator[Source]:
        try:
            yield self._source
        except CorruptError as error:
            name = places.child(self._archive.source.name, self.item.name)
            raise CorruptError(error.cause, EXTRACT_THE_REST, file=name) from None


@dataclass
class Originals:
    """All that is below a folder, or in an archive."""

    by_name: dict[str, Original] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # with the reasons
    excluded: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)  # the local files and folders that it is from

    @classmethod
    def below(
        cls, folder: Folder | Source, archive_path: str | None, exclude: Callable[[str], bool]
    ) -> Originals:
        """Without the archive itself, which may lie among them."""
        originals = cls()
        if isinstance(folder, Source):
            originals._add_archived(folder)
        elif type(folder) is Folder:
            originals._add_local(os.path.realpath(folder.name), archive_path, exclude)
        else:
            originals._add_elsewhere(folder, archive_path)
        for name in list(filter(exclude, originals.by_name)):
            del originals.by_name[name]
            originals.excluded.append(name)
        return originals

    def reading(self, name: str) -> AbstractContextManager[Source]:
        if name not in self.by_name or not self.by_name[name].item.is_file:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        return self.by_name[name].reading()

    def widest_mode(self, archive_path: str | None) -> int:
        """For an archive that nobody can read who could not read all of these."""
        if not archive_path or places.is_remote(archive_path):
            return ANYONE
        mode, folder = ANYONE, Path(archive_path).resolve().parent
        # A folder that is above the archive too shuts the same people out of both.
        above = {each for top in self.paths[:1] for each in Path(top).resolve().parents}
        for path in (*self.paths, *map(str, above.difference([folder], folder.parents))):
            with suppress(FileNotFoundError):
                mode &= mode_for_copy([path], str(folder))
        return mode

    def close(self) -> None:
        for original in self.by_name.values():
            if isinstance(original, _Elsewhere) and original.source:
                original.source.close()

    def _add_local(
        self, top: str, archive_path: str | None, exclude: Callable[[str], bool]
    ) -> None:
        ours = _names_of(archive_path) if archive_path else set()
        waiting = [(top, "")]
        while waiting:
            folder, prefix = waiting.pop()
            self.paths.append(folder)
            for name in _names_in(folder, may_be_gone=bool(prefix)):
                path = os.path.join(folder, name)
                if path in ours:
                    continue
                if exclude(prefix + name):  # it may not even be readable
                    self.excluded.append(prefix + name)
                    continue
                if f"{HIDDEN}-" in name and (Temporary.is_named_like(name) or os.path.isdir(path)):
                    self.skipped[prefix + name] = "a save keeps it only while it runs"
                    continue
                with suppress(FileNotFoundError):
                    item = (original := LocalOriginal(path, prefix + name)).item
                    if item.is_folder:
                        waiting.append((path, f"{item.name}/"))
                    elif item.is_file:
                        self.paths.append(path)
                    if item.is_folder or item.is_file or item.is_link:
                        self.by_name[item.name] = original
                    else:
                        self.skipped[item.name] = _SPECIAL

    def _add_archived(self, source: Source) -> None:
        with about(source.name):
            archive = TkaArchive(TkaContents(source))
        if archive.damage:
            raise archive.damage
        if isinstance(source, FileSource) and source.path:
            self.paths.append(source.path)
        for name, item in archive.contents.items.items():
            self.by_name[name] = _Archived(archive, item)

    def _add_elsewhere(self, top: Folder, archive_path: str | None) -> None:
        for listed in walk(top):
            if listed.error:
                raise listed.error
            for entry in listed.entries:
                name = posixpath.join(listed.path, entry.name)
                if entry.kind == "other":
                    self.skipped[name] = _SPECIAL
                elif places.child(top.name, name) != places.name_of(archive_path or ""):
                    self.by_name[name] = original = _Elsewhere(listed.folder, entry, name)
                    if entry.kind == "file" and not entry.size:  # a web listing has no sizes
                        original.look_again()


def _names_in(folder: str, *, may_be_gone: bool) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        if may_be_gone:
            return []
        raise


def _names_of(path: str) -> set[str]:
    """The real path of a file, and that of the symlink by which it may have been named."""
    folder, name = os.path.split(os.path.abspath(path))
    return {os.path.realpath(path), os.path.join(os.path.realpath(folder), name)}


def remove_originals(proven: Iterable[Original]) -> dict[str, str]:
    """Delete files and then the folders left empty. Gives the files that stay, with the reasons."""
    local = [each for each in proven if isinstance(each, LocalOriginal)]
    # Removing one hard link touches the file, so all of its links are looked at first.
    links: dict[object, list[LocalOriginal]] = {}
    for original in local:
        if not original.item.is_folder:
            links.setdefault(original.identity or original, []).append(original)
    kept = {}
    for same_file in links.values():
        reasons = {each: each.reason_to_stay() for each in same_file}
        for number, (original, reason) in enumerate(reasons.items()):
            if reason := reason or original.remove(after_a_link=number > 0):
                kept[original.item.name] = reason
    for path in sorted((each.path for each in local if each.item.is_folder), reverse=True):
        with suppress(OSError):  # it is not empty
            system.remove_empty_folder(path)
    return kept
