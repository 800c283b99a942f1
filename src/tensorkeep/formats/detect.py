"""Reads a file or a folder by the table of formats. Content decides, since extensions mislead."""

from __future__ import annotations

import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from tensorkeep.core.gc import collector_paused, paused_for
from tensorkeep.errors import EmptyFileError, FormatError, about
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import base_name
from tensorkeep.files.sources import Source, StreamSource
from tensorkeep.formats import catalog
from tensorkeep.formats.catalog import Members
from tensorkeep.formats.document import DELTA_NOTE, Document, ReadOptions, is_delta
from tensorkeep.formats.single_piece import piece_note


def read_content(opened: Source | Folder, options: ReadOptions) -> Document | Folder:
    """A checked document, or an archive as the folder that it is. It takes over a source."""
    pause = collector_paused() if isinstance(opened, Folder) else paused_for(opened.size)
    with about(opened.name), pause:
        content: Document | Folder
        if isinstance(opened, Folder):
            content = _read_folder(opened, options)
        elif folder := _folder_indexed_by(opened):
            with closing(opened):
                content = _read_folder(folder, options)
        else:
            content = read_file(opened, options)
        if isinstance(content, Document):
            _finish(content, options)
        return content


def read_file(source: Source, options: ReadOptions) -> Document | Folder:
    """Unchecked. `source` is closed with the result, or at once on failure."""
    try:
        with about(source.name):
            content = _read_by_mark(source, options)
    except BaseException:
        source.close()
        raise
    if source.folder and (archive := _archive_around(source)):
        content.archive = archive
        if isinstance(content, Document):
            # The shards of an index are in the same archive, though perhaps stored otherwise.
            members = filter(_archive_around, content.sources)
            content.checksummed |= source.checksummed and all(m.checksummed for m in members)
    return content


def _read_by_mark(source: Source, options: ReadOptions) -> Document | Folder:
    head = catalog.head_of(source) or _refuse_empty(source)
    listings: dict[object, Any] = {}  # formats that share a container share its listing
    content: Document | Folder | None
    for format in catalog.TABLE:
        if not format.matches(head, source):
            continue
        if type(format.mark) is Members:
            if (listed := listings.get(lister := format.lister)) is None:
                listed = listings[lister] = lister.list_members(source, options)
            if not any(map(format.is_named, listed.telling_names)):
                continue
            content = format.reader.read_listing(listed, options)
        elif format is catalog.INDEX:
            if options.is_part or options.codecs:
                continue
            content = format.reader.read_index(source, partial(_read_part, options=options))
        else:
            content = format.read(source, options)
        if content is not None:
            return content  # type: ignore[no-any-return]
    from tensorkeep.formats.wrong_files import other_file

    raise other_file(head, source)


def _refuse_empty(source: Source) -> NoReturn:
    if isinstance(source, StreamSource):
        raise EmptyFileError(
            "the file is empty from where the stream stands",
            "If it has just been written or read, seek(0) first",
        )
    raise EmptyFileError("the file is empty", "Whatever wrote or fetched it has failed")


def _archive_around(source: Source) -> str | None:
    return source.folder.archive if source.folder else None


def _folder_indexed_by(source: Source) -> Folder | None:
    """The index of a distributed checkpoint stands for its folder."""
    if ".metadata" not in source.name or base_name(source.name) != ".metadata":
        return None
    return Folder(os.path.dirname(source.name) or ".") if source.path else source.folder


def _read_folder(folder: Folder, options: ReadOptions) -> Document:
    from tensorkeep.formats.folders import read_folder

    return read_folder(folder, options, partial(_read_part, options=options))


def _read_part(source: Source, options: ReadOptions) -> Document:
    if isinstance(content := read_file(source, replace(options, is_part=True)), Document):
        return content
    content.close()
    raise FormatError("it is an archive, not a part of a checkpoint", file=source.name)


def _finish(document: Document, options: ReadOptions) -> None:
    try:
        document.become_origin(salvaged=options.salvage)
        if not options.salvage:
            document.check()
        if note := piece_note(document):
            document.piece_note = note
            document.notes.append(note)
        if is_delta(document.tree):
            document.notes.append(f"{DELTA_NOTE}, and only then can those be looked at")
    except BaseException:
        document.close()
        raise
