"""Finds every checkpoint below a folder or in an archive. A set of shards is one checkpoint."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from tensorkeep.core import limits
from tensorkeep.errors import CorruptError, FormatError, LimitError, TensorkeepError, listing
from tensorkeep.files import places
from tensorkeep.files.folders import Entry, Folder, Listed, walk
from tensorkeep.files.sources import MemorySource, Source
from tensorkeep.formats import catalog, shards, wrong_files
from tensorkeep.formats.catalog import HEAD
from tensorkeep.formats.detect import read_content
from tensorkeep.formats.document import Document, NotAssembledError, ReadOptions
from tensorkeep.formats.folders import RecordingFolder, find_sets, formats_for_folder, pattern_of
from tensorkeep.formats.tar import tar_members
from tensorkeep.interop.archive_folder import Archive, ArchiveFolder
from tensorkeep.interop.compression import codec_of, peek_content

_DEEPEST_ARCHIVE = 3
_PICKLE_MARK = re.compile(rb"\x80(\x02[]}(c]|\x03[]}(c]|[\x04\x05]\x95)")
_MARKED = [format for format in catalog.TABLE if format not in (catalog.PICKLE, catalog.T7)]

Failure = TensorkeepError | OSError
_DATA_SET = "it looks like a data set; name it to look inside"
_MOST_MEMBERS = 5_000
_SAMPLE = 32 << 20  # a file that is no larger is simply decompressed
_MOST_IN_SAMPLE = 100
_ALLOWANCE = 4  # times a file's objects, since like checkpoints compress well together


@dataclass(eq=False)
class Found:
    """A checkpoint, or a file that is not one."""

    path: str  # from the top, with slashes
    name: str  # for messages
    files: list[Entry]  # named by their paths from the top
    reopen: Callable[[], Source | Folder] = field(repr=False)  # until the search goes on
    document: Document | None = None  # open until the search goes on
    error: Failure | None = None  # why it cannot be read, if it seems to be a checkpoint
    reason: str = ""  # why it is passed over otherwise
    same_as: str | None = None  # the path of the file that this is another link to
    is_folder: bool = False  # whether `path` names a folder
    is_member: bool = False  # whether it is in an archive

    @property
    def is_checkpoint(self) -> bool:
        return bool(self.document or self.error)

    @property
    def nbytes(self) -> int:
        return sum(file.size for file in self.files)


def find_checkpoints(top: Folder, options: ReadOptions | None = None) -> Generator[Found]:
    """One result for each file or set of files, in no useful order. No tensor is read."""
    return Search(options or ReadOptions()).below(top)


class Search:
    """One search of a folder. `depth` counts the archives that the folder is in."""

    def __init__(
        self, options: ReadOptions, depth: int = 0, cost: _ArchiveCost | None = None
    ) -> None:
        self._options, self._depth, self._cost = options, depth, cost
        self._files: dict[str, Entry] = {}  # by path, and named by it
        self._taken: set[str] = set()  # the paths that belong to a set
        self._first_path: dict[Hashable, str] = {}  # by identity

    @property
    def total_bytes(self) -> int:
        return sum(file.size for file in self._files.values())

    @property
    def top_names(self) -> list[str]:
        """Of the files directly in the folder."""
        return [path for path in self._files if "/" not in path]

    def below(self, top: Folder) -> Generator[Found]:
        with closing(self._below(top)) as results:
            for found in results:
                found.is_member |= top.archive is not None
                yield found

    def _below(self, top: Folder) -> Generator[Found]:
        folders = list(walk(top))
        files = [(at, entry) for at in folders for entry in at.entries if entry.kind != "folder"]
        for at, entry in files:
            self._files[_path(at, entry)] = _as_seen_from_top(at, entry)
        if isinstance(top, ArchiveFolder):
            self._cost = self._cost or _ArchiveCost(top.contents.source)
            if damage := top.contents.damage:
                yield Found("", top.name, [], lambda: top, error=damage, is_folder=True)
        for at in reversed(folders):
            yield from _each_closed(self._sets(at))
        # An index comes before its shards, and a file before the symlinks to it.
        files.sort(key=lambda f: (not f[1].name.endswith(".json"), f[0].is_linked or f[1].is_link))
        for at, entry in files:
            if _path(at, entry) not in self._taken:
                yield from self._file(at, entry)

    def _sets(self, at: Listed) -> Iterator[Found]:
        whole = partial(Found, at.path, at.folder.name, [], lambda: at.folder, is_folder=True)
        if at.error:
            yield whole(error=at.error)
        own = formats_for_folder(self._free_names(at))  # which the folder stands for
        for format in catalog.SETS:
            while sets := find_sets(format, at.folder, names := self._free_names(at)):
                pattern = "" if format in own and len(sets) == 1 else pattern_of(sets[0])
                if (found := self._set(at, sets[0], pattern)) is None:
                    break
                yield found
                own = []
                if self._free_names(at) == names:
                    break
        if error := shards.lack_of_index(self._free_names(at)):
            error.file = at.folder.name
            yield whole(error=error)

    def _free_names(self, at: Listed) -> list[str]:
        return [entry.name for entry in at.entries if _path(at, entry) not in self._taken]

    def _set(self, at: Listed, names: list[str], pattern: str) -> Found | None:
        """These files and all that their reader opens, named by `pattern` or else by the folder.

        None if another set has them, or if they are better looked at one by one.
        """
        name = places.child(at.folder.name, pattern) if pattern else at.folder.name
        folder = RecordingFolder(at.folder, names, name)
        path = posixpath.join(at.path, pattern) if pattern else at.path
        found = Found(path, name, [], lambda: folder, is_folder=not pattern)
        try:
            found.document = cast(Document, read_content(folder, self._options))
        except NotAssembledError:
            return None
        except (TensorkeepError, OSError) as error:
            found.error = error
            folder.opened += names
        paths = self._known(at, folder.opened)
        if self._taken.isdisjoint(paths):
            return self._take(found, paths)
        if found.document:
            found.document.close()
        return None

    def _file(self, at: Listed, entry: Entry) -> Iterator[Found]:
        path, folder = _path(at, entry), RecordingFolder(at.folder)
        file, name = self._files[path], places.child(folder.name, entry.name)
        found = Found(path, name, [file], partial(folder.open, entry))
        if entry.identity is not None and entry.identity in self._first_path:
            found.same_as = self._first_path[entry.identity]
            yield found
            return
        self._first_path[entry.identity] = path
        if isinstance(content := self._read(found, entry, folder), Folder):
            assert isinstance(content, ArchiveFolder)
            with content:
                yield from self._archive(found, content)
            return
        found.document = content
        if len(folder.opened) > 1:  # it is an index
            self._take(found, self._known(at, folder.opened))
        yield from _each_closed([found])

    def _read(self, found: Found, entry: Entry, folder: Folder) -> Document | Folder | None:
        """None if it is unreadable or no checkpoint, and then `found` says why."""
        is_expected = wrong_files.is_named_as_checkpoint(found.path)
        if entry.kind == "other" and not (entry.is_link and is_expected):
            found.reason = "it is not a regular file"
            return None
        if entry.name.startswith(".tensorkeep-") and ".tmp" in entry.name:
            found.reason = "it is the temporary file of a save that has not finished"
            return None
        is_marked = False
        try:
            with ExitStack() as unless_read:
                source = unless_read.enter_context(closing(folder.open(entry)))
                found.files = [found.files[0]._replace(size=entry.size or source.size)]
                is_marked = _is_marked(source)
                if not is_expected and _is_compressed_data(source, is_marked):
                    found.reason = _DATA_SET
                    return None
                read = self._cost.read if self._cost else read_content
                content = read(source, self._options)
                unless_read.pop_all()
                return content
        except OSError as error:
            if isinstance(error, FileNotFoundError) and entry.kind == "file" and entry.identity:
                found.reason = "it was deleted meanwhile"  # as a running job does with old ones
            else:
                found.error = error
        except TensorkeepError as error:
            # Raw data can begin as a pickle or a Torch7 file does, so a failed guess is no damage.
            if is_expected or (is_marked and not isinstance(error, FormatError)):
                found.error = error
            else:
                found.reason = error.cause
        return None

    def _archive(self, file: Found, folder: ArchiveFolder) -> Iterator[Found]:
        """Its checkpoints. One that has none is a file like any other."""
        if self._depth >= _DEEPEST_ARCHIVE:
            yield replace(file, reason="it is an archive within too many others")
            return
        if len(folder.contents.members) > _MOST_MEMBERS:
            yield replace(file, reason=_DATA_SET)
            return
        others: list[Found] | None = []  # which wait until a checkpoint shows
        with closing(Search(self._options, self._depth + 1, self._cost).below(folder)) as search:
            for found in search:
                if others is not None and not found.is_checkpoint:
                    others.append(_within(file, found))
                    continue
                yield from others or ()
                others = None
                yield _within(file, found)
        if others is not None:
            yield replace(file, reason="it is an archive without a checkpoint")

    def _known(self, at: Listed, names: Iterable[str]) -> list[str]:
        paths = (posixpath.normpath(posixpath.join(at.path, name)) for name in names)
        return [path for path in dict.fromkeys(paths) if path in self._files]

    def _take(self, found: Found, paths: list[str]) -> Found:
        found.files = [self._files[path] for path in paths]
        self._taken.update(paths)
        # A copy of a folder that was made of links may have an index of its own.
        firsts = [self._first_path.get(file.identity) for file in found.files[1:] if file.identity]
        if found.document and firsts and all(firsts):
            found.document.close()
            found.document, found.same_as = None, firsts[0]
        for file in found.files:
            self._first_path.setdefault(file.identity, file.name)
        return found


def _each_closed(results: Iterable[Found]) -> Iterator[Found]:
    for found in results:
        try:
            yield found
        finally:
            if found.document:
                found.document.close()


def _path(at: Listed, entry: Entry) -> str:
    return posixpath.join(at.path, entry.name)


def _as_seen_from_top(at: Listed, entry: Entry) -> Entry:
    return entry._replace(name=_path(at, entry), is_link=entry.is_link or at.is_linked)


def _within(archive: Found, found: Found) -> Found:
    def from_top(path: str) -> str:
        return posixpath.join(archive.path, path).rstrip("/")

    found.path = from_top(found.path)
    found.files = [file._replace(name=from_top(file.name)) for file in found.files]
    found.same_as = found.same_as and from_top(found.same_as)
    return found


def only_checkpoint(archive: Folder, options: ReadOptions) -> Document:
    """The one checkpoint of an archive. Settings and numpy's files count only if they are alone."""
    assert isinstance(archive, ArchiveFolder)
    if archive.contents.damage and not options.salvage:
        raise archive.contents.damage
    if find_sets(catalog.RUN, archive, archive.names()):
        return cast(Document, read_content(archive, options))
    with ExitStack() as others:
        candidates, paths = _candidates(archive, options, others)
        if not candidates:
            raise archive.contents.damage or no_checkpoint(archive.contents)
        if len(candidates) > 1:
            raise _several_checkpoints(archive.name, paths)
        ((chosen, document),) = candidates.items()
        if not isinstance(document, Document):
            raise document
        others.pop_all()
    document.folder = archive.name
    document.passed_over = [path for path in paths if path != chosen]
    return document


def _candidates(
    archive: ArchiveFolder, options: ReadOptions, cleanup: ExitStack
) -> tuple[dict[str, Document | Failure], list[str]]:
    """Up to two that the archive may stand for, left open, and the paths of all checkpoints."""
    best: dict[str, Document | Failure] = {}
    best_rank, paths = 0, []
    for found in find_checkpoints(archive, options):
        if not (result := found.document or found.error) or result is archive.contents.damage:
            continue
        paths.append(found.path + "/" * found.is_folder)
        if (rank := _rank(found.document)) > best_rank:
            cleanup.close()
            best, best_rank = {}, rank
        if rank == best_rank and len(best) < 2:
            best[paths[-1]] = result
            if found.document:
                cleanup.callback(found.document.close)
                found.document = None  # so that the search leaves it open
    return best, sorted(paths)


def _rank(document: Document | None) -> int:
    """2 for tensors or an unreadable file, 1 for numpy arrays alone, and 0 for neither."""
    if document is None or document.table.bare:
        return 2
    return max((1 if view.array else 2 for view in document.table.views), default=0)


def _is_compressed_data(source: Source, is_marked: bool) -> bool:
    """Whether a large compressed file begins as no checkpoint, or as a tar of many other files."""
    if source.size <= _SAMPLE or not (codec := codec_of(catalog.head_of(source))):
        return False
    if not is_marked:
        return True
    sample, names = MemorySource(peek_content(source, codec, _SAMPLE)), []
    with suppress(CorruptError):  # at the end of the sample, or at once if it is no tar
        for member in tar_members(sample):
            names.append(member.header.name)  # noqa: PERF401 - kept if the loop raises
    return len(names) > _MOST_IN_SAMPLE and not any(map(wrong_files.is_named_as_checkpoint, names))


class _ArchiveCost:
    """Holds the members of an archive to the limits together, as each alone may be within them."""

    def __init__(self, archive: Source) -> None:
        self._stored, self._grown = archive.stored_size, 0
        self._budget = limits.Budget(archive.stored_size)

    def read(self, member: Source, options: ReadOptions) -> Document | Folder:
        """Read a member, unless those before it have used up what the archive may cost."""
        self._budget.spend(0)
        limits.check_expansion(
            self._stored, self._grown, "the files that are packed in its members"
        )
        allowed = limits.Budget(member.stored_size).left
        try:
            content = read_content(member, options)
        except LimitError:
            self._budget.left -= allowed // _ALLOWANCE
            self._grown += limits.most_expanded(member.stored_size)
            raise
        if isinstance(content, ArchiveFolder):
            self._grown += sum(each.size for each in content.contents.members.values())
        elif isinstance(content, Document):
            self._budget.left -= max(allowed - content.reading.budget.left, 0) // _ALLOWANCE
            self._grown += content.file_bytes if content.codec else 0
        return content


def _several_checkpoints(archive: str, paths: list[str]) -> FormatError:
    example = places.child(archive, paths[0].lstrip("/"))
    return FormatError(
        f"it is an archive of {len(paths):,} checkpoints: {listing(paths)}",
        f"Name one, as in {example!r}, or see them all with `tensorkeep explain`",
    )


def no_checkpoint(archive: Archive) -> FormatError:
    what = f"an archive of {listing(archive.members, 4) or 'nothing'}"
    return wrong_files.not_a_checkpoint(what, "None of the files in it is one")


def _is_marked(source: Source) -> bool:
    """Whether the file says what format it is, so that a failure to read it means damage."""
    head = catalog.head_of(source)
    if codec := codec_of(head):
        head = peek_content(source, codec, HEAD)
    return bool(_PICKLE_MARK.match(head) or catalog.format_of(head, source, _MARKED))
