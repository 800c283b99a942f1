"""Opens the checkpoint at a place. Only a place that involves an archive needs `interop/`."""

from __future__ import annotations

import errno
import os
from typing import TypeVar

from tensorkeep.errors import about
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place, name_of
from tensorkeep.files.sources import Source, read_if_small
from tensorkeep.files.urls import Url
from tensorkeep.formats.catalog import lacking
from tensorkeep.formats.detect import read_content
from tensorkeep.formats.document import Document, ReadOptions

_Given = TypeVar("_Given")


def open_document(place: Place | Source | Folder, options: ReadOptions | None = None) -> Document:
    """Read the structure. Unless salvaging, every tensor in the result is within its bounds."""
    options = options or ReadOptions()
    if isinstance(content := open_content(place, options), Document):
        return content
    with about(name_of(place)), content:
        from tensorkeep.interop.search import only_checkpoint

        return only_checkpoint(content, options)


def open_content(place: Place | Source | Folder, options: ReadOptions) -> Document | Folder:
    """As `open_document`, but an archive is given as the folder that it is."""
    with about(name_of(place)):
        opened = _open_place(place, at_once=options.at_once)
        if not isinstance(opened, Folder) or opened is place:
            return read_content(opened, options)
        with opened:
            return read_content(opened, options)


def open_source(place: Place | Source) -> Source:
    if isinstance(found := _open_place(place), Source):
        return found
    found.close()
    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), found.name)


def writable(place: _Given) -> _Given:
    """`place`, unless it is a URL that goes on inside an archive."""
    if isinstance(place, Url):
        from tensorkeep.interop.paths import refuse_inside_archive

        refuse_inside_archive(place)
    return place


def _open_place(place: Place | Source | Folder, *, at_once: bool = False) -> Folder | Source:
    if isinstance(place, Folder):
        return place
    if (path := places.path_of(place)) is None:
        return places.open_source(place)
    try:
        found = os.stat(path)
    except (OSError, ValueError):  # it may be a URL, a pattern, or a path into an archive
        found = None
    if found is None:
        try:
            from tensorkeep.interop.paths import open_place
        except ModuleNotFoundError as error:
            if "*" in path or os.path.isfile(os.path.dirname(path)):
                raise lacking(error, "it is a pattern, or a path into an archive") from None
        else:
            return open_place(place)
    elif at_once and not isinstance(path, Url) and (small := read_if_small(path, found)):
        return small
    return places.open_folder(place) or places.open_source(place)
