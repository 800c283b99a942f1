"""Opens a checkpoint of any format. Content decides, since extensions mislead."""

from __future__ import annotations

import os
import re
from contextlib import closing, nullcontext
from functools import partial

from tensorkeep.core.gc import collector_paused
from tensorkeep.errors import EmptyFileError, FormatError, TensorkeepError, TruncatedError, about
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place, base_name, name_of
from tensorkeep.files.sources import Source, StreamSource
from tensorkeep.formats import containers, shards, wrong_files
from tensorkeep.formats.compression import Codec, codec_of, decompress, peek_content
from tensorkeep.formats.document import Document, FileReader, FolderReader, ReadOptions
from tensorkeep.formats.legacy import bare_pickle
from tensorkeep.formats.legacy import reader as legacy
from tensorkeep.formats.recording import RecordingFolder, pattern_of
from tensorkeep.formats.safetensors import reader as safetensors
from tensorkeep.formats.single_piece import piece_note
from tensorkeep.interop.archives.folder import ArchiveFolder, MemberSource
from tensorkeep.interop.archives.kinds import HEAD, kind_of
from tensorkeep.interop.archives.paths import open_place
from tensorkeep.interop.numpy import npy
from tensorkeep.interop.t7 import reader as t7
from tensorkeep.sharded import dcp, ranks, safetensors_pieces, zero, zero_run

# safetensors is first because it begins with a length, which could spell any other mark.
_MARKED: list[FileReader] = [safetensors, legacy, npy]
_CONTAINERS = [containers.ZIP, containers.TAR]
_GUESSED: list[FileReader] = [bare_pickle, t7]  # they have no magic number to go by
# Their checkpoint is several files of a folder.
SET_FORMATS: list[FolderReader] = [dcp, zero, safetensors_pieces, ranks]
_MOST_CODECS = 2  # a server may compress a compressed file
_PICKLE_MARK = re.compile(rb"\x80(\x02[]}(c]|\x03[]}(c]|[\x04\x05]\x95)")


def open_document(place: Place | Source | Folder, options: ReadOptions | None = None) -> Document:
    """Read the structure. Unless salvaging, every tensor in the result is within its bounds."""
    options = options or ReadOptions()
    with about(name_of(place)):
        content = open_content(place, options)
        if isinstance(content, Document):
            return content
        from tensorkeep.formats.only_checkpoint import only_checkpoint  # it imports this module

        with content:
            return only_checkpoint(content, options)


def open_content(place: Place | Source | Folder, options: ReadOptions) -> Document | ArchiveFolder:
    """As `open_document`, but an archive is given as the folder that it is."""
    with about(name_of(place)), collector_paused():
        opened = open_place(place, options.storage_options)
        content: Document | ArchiveFolder
        if isinstance(opened, Folder):
            with nullcontext() if opened is place else opened:
                content = _read_folder(opened, options)
        elif folder := _folder_indexed_by(opened):
            with closing(opened):
                content = _read_folder(folder, options)
        else:
            content = _read_file(opened, options)
        if isinstance(content, Document):
            _finish(content, options)
        return content


def is_marked(source: Source) -> bool:
    """Whether the file says what format it is, so that a failure to read it means damage."""
    head = source.peek(0, HEAD)
    if codec := codec_of(head):
        head = peek_content(source, codec, HEAD)
    marked = _first_match(_MARKED, head, source) or kind_of(head, source)
    return bool(marked or _PICKLE_MARK.match(head) or shards.matches(head, source))


def is_checkpoint_by_mark(source: Source) -> bool:
    """Whether it begins as the files of `torch.save` or of safetensors do."""
    head = source.peek(0, HEAD)
    return bool(_first_match(_MARKED, head, source) or containers.ZIP.matches(head, source))


def formats_for_folder(names: list[str]) -> list[FolderReader]:
    """What a folder may stand for, best first. A whole model goes before the pieces beside it."""
    return [dcp, shards] if shards.has_model(names) else [*SET_FORMATS, zero_run, shards]


def _finish(document: Document, options: ReadOptions) -> None:
    try:
        document.become_origin(salvaged=options.salvage)
        if not options.salvage:
            document.check()
        if note := piece_note(document):
            document.piece_note = note
            document.notes.append(note)
    except BaseException:
        document.close()
        raise


def _folder_indexed_by(source: Source) -> Folder | None:
    """The index of a distributed checkpoint stands for its folder."""
    if base_name(source.name) != ".metadata":
        return None
    return Folder(os.path.dirname(source.name) or ".") if source.path else source.folder


def _read_folder(folder: Folder, options: ReadOptions) -> Document:
    names = folder.names()
    for candidate in formats_for_folder(names):
        if sets := candidate.find_sets(folder, names):
            if len(sets) > 1:
                raise wrong_files.several_sets(folder.name, list(map(pattern_of, sets)))
            view = RecordingFolder(folder, sets[0])
            document = candidate.read_folder(view, options, partial(_read_part, options=options))
            used = {path.partition("/")[0] for path in view.opened}
            document.passed_over = wrong_files.likely_checkpoints(n for n in names if n not in used)
            document.folder, document.archive = folder.name, folder.archive
            return document
    raise wrong_files.other_folder(folder.name, names)


def _read_part(source: Source, options: ReadOptions) -> Document:
    if isinstance(content := _read_file(source, options, may_be_index=False), Document):
        return content
    content.close()
    raise FormatError("it is an archive, not a part of a checkpoint", file=source.name)


def _read_file(
    source: Source, options: ReadOptions, *, may_be_index: bool = True, codecs: int = 0
) -> Document | ArchiveFolder:
    """`source` is closed with the result, or at once on failure."""
    try:
        with about(source.name):
            content = _read_by_content(source, options, may_be_index, codecs)
    except BaseException:
        source.close()
        raise
    if isinstance(source, MemberSource):
        content.archive = source.archive
        if isinstance(content, Document):
            # The shards of an index are in the same archive, though perhaps stored otherwise.
            members = (each for each in content.sources if isinstance(each, MemberSource))
            content.checksummed |= source.checksummed and all(m.checksummed for m in members)
    return content


def _read_by_content(
    source: Source, options: ReadOptions, may_be_index: bool, codecs: int
) -> Document | ArchiveFolder:
    head = _head_of(source)
    if found := _first_match(_MARKED, head, source):
        return found.read(source, options)
    for container in _CONTAINERS:
        if container.matches(head, source) and (
            document := container.read_unless_archive(source, options)
        ):
            return document
    if kind := kind_of(head, source):
        source.consumed(source.size)
        return ArchiveFolder.of(kind.read(source))
    if codec := codec_of(head):
        return _read_compressed(source, codec, options, codecs + 1)
    if wrong := wrong_files.by_signature(head):
        raise wrong
    if may_be_index and shards.matches(head, source):
        return shards.read_index(source, partial(_read_part, options=options))
    if found := _first_match(_GUESSED, head, source):
        return found.read(source, options)
    raise wrong_files.unknown_file(head)


def _head_of(source: Source) -> bytes:
    if head := source.peek(0, HEAD):
        return head
    if isinstance(source, StreamSource):
        raise EmptyFileError(
            "the file is empty from where the stream stands",
            "If it has just been written or read, seek(0) first",
        )
    raise EmptyFileError("the file is empty", "Whatever wrote or fetched it has failed")


def _first_match(formats: list[FileReader], head: bytes, source: Source) -> FileReader | None:
    return next((candidate for candidate in formats if candidate.matches(head, source)), None)


def _read_compressed(
    outer: Source, codec: Codec, options: ReadOptions, depth: int
) -> Document | ArchiveFolder:
    if depth > _MOST_CODECS:
        raise FormatError("it is compressed over and over", f"Decompress it with {codec.name} -d")
    inner, checksummed, damage = decompress(outer, codec)
    outer.close()
    if damage and not options.salvage:
        inner.close()
        raise damage
    try:
        content = _read_file(inner, options, may_be_index=False, codecs=depth)
    except TensorkeepError as error:
        raise (damage or error) from None
    # What precedes a cut is sound. Other damage may be anywhere, and only checksums can find it.
    has_checksums = isinstance(content, Document) and content.checksummed
    if damage and not (isinstance(damage, TruncatedError) or has_checksums):
        content.close()
        raise damage
    if isinstance(content, Document):
        content.codec = codec
        content.checksummed |= checksummed
    else:
        content.contents.note_compression(checksummed, damage)
    return content
