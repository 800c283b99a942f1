"""Opens a place to read, where a path may go on inside an archive: `ppo.zip/policy.pth`.

A local path is taken apart only after it has failed to open, so an ordinary one costs nothing.
"""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from tensorkeep.errors import TruncatedError, UsageError, about
from tensorkeep.files import places, urls
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place
from tensorkeep.files.sources import Source
from tensorkeep.formats.catalog import ARCHIVES, HEAD, format_of, head_of
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.folders import RecordingFolder
from tensorkeep.interop.archive_folder import ArchiveFolder
from tensorkeep.interop.compression import codec_of, decompress, peek_content


def open_place(place: Place | Source | Folder) -> Folder | Source:
    """An archive is a file here, unless its name is followed by a slash."""
    if isinstance(place, Folder):
        return place
    path = places.path_of(place) or ""
    if "*" in path and (matching := _matching(path)):
        return matching
    if urls.is_url(path) and (found := _inside(path)):
        return found
    try:
        folder = places.open_folder(place)
        return folder or places.open_source(place)
    except OSError as error:
        # Windows has no error of its own for a path that goes on past a file.
        is_missing = error.errno in (errno.ENOTDIR, errno.ENOENT, errno.EINVAL)
        if path and is_missing and not urls.is_url(path) and (found := _inside(path)):
            return found
        raise


def open_folder(place: Place | Source) -> Folder | None:
    """The folder that `place` names, be it an archive or in one. None if there is none."""
    path = places.path_of(place)
    if path is None or not leads_into_archive(path):
        return places.open_folder(place)
    try:
        found = open_place(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    with about(found.name):
        return found if isinstance(found, Folder) else _open_archive(found)


def leads_into_archive(place: Place) -> bool:
    """Whether a path that is meant as a folder is, or goes through, what may be an archive."""
    path = places.path_of(place)
    return path is not None and bool(_splits(places.child(path, "")))


def refuse_inside_archive(url: str) -> None:
    """A store would take an object of such a name, and a read would still find the old member."""
    for file, _ in _splits_of_url(url):
        if places.exists(file) and not places.open_folder(file):
            cause = f"it is inside the archive {places.name_of(file)}"
            raise UsageError(cause, "Write it elsewhere", file=places.name_of(url))


def _matching(path: str) -> Folder | None:
    """`run/optim_rank_*.pt` stands for a folder of only those files."""
    if "*" not in (pattern := places.base_name(path)) or os.path.exists(path):
        return None
    if folder := open_folder(places.sibling(path, "") or "."):
        if (view := RecordingFolder.matching(folder, pattern)).names() not in ([], [pattern]):
            return view
        view.close()
    return None


def _inside(path: str) -> Folder | Source | None:
    for file, steps in _splits(path):
        source = None
        with suppress(FileNotFoundError, IsADirectoryError):  # a folder may have such a name
            source = places.open_source(file)
        with about(places.name_of(file)):
            if source and (archive := _open_archive(source)):
                return _follow(archive, steps)
    return None


def _follow(archive: ArchiveFolder, steps: list[str]) -> Folder | Source:
    while True:
        with archive:
            found, steps = archive.follow(steps)
        if isinstance(found, Folder) or not steps:
            return found
        if (inner := _open_archive(found)) is None:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), found.name)
        archive = inner


def _splits(path: str) -> list[tuple[str, list[str]]]:
    """Each file above `path` that may be an archive, outermost first, with the steps from it."""
    if urls.is_url(path):
        return _splits_of_url(path)
    steps: list[str] = []
    while (split := os.path.split(path))[0] not in ("", path):
        path, step = split
        steps.insert(0, step)
        if os.path.exists(path):
            return [(path, steps)] if os.path.isfile(path) else []
    return []


def _splits_of_url(url: str) -> list[tuple[str, list[str]]]:
    """As `_splits`, by suffixes alone, since each look at a URL costs a request."""
    suffixes = tuple(suffix for kind in ARCHIVES for suffix in kind.suffixes)
    steps = [""] if urls.join(url, "") == url else []
    found = []
    while (split := urls.split(url))[1]:
        parent, name = split
        is_host = urls.is_web(url) and not urls.split(parent)[1]
        if steps and name.lower().endswith(suffixes) and not is_host:
            found.append((urls.join(parent, name), steps))
        url, steps = parent, [name, *steps]
    return found[::-1]


def _open_archive(source: Source) -> ArchiveFolder | None:
    """The folder that a file is, compressed or not. `source` is closed with it, or at once."""
    try:
        checksummed, damage, head = False, None, head_of(source)
        if codec := codec_of(head):
            head = peek_content(source, codec, HEAD)
        if codec and format_of(head, source, ARCHIVES):
            inner, checksummed, damage = decompress(source, codec)
            source.close()
            source = inner
        # What precedes a cut is sound, while other damage may be anywhere.
        if damage and not isinstance(damage, TruncatedError):
            raise damage
        if kind := format_of(head, source, ARCHIVES):
            folder: ArchiveFolder = kind.read(source, ReadOptions())
            folder.contents.note_compression(checksummed, damage)
            return folder
    except BaseException:
        source.close()
        raise
    source.close()
    return None
