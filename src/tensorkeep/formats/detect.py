"""Opens a checkpoint of any format. Content decides, since extensions mislead."""

from __future__ import annotations

from functools import partial

from tensorkeep.core.gc import collector_paused
from tensorkeep.errors import EmptyFileError, FormatError, TensorkeepError, TruncatedError, about
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import (
    Place,
    base_name,
    exists,
    name_of,
    open_folder,
    open_source,
    path_of,
    sibling,
)
from tensorkeep.files.sources import Source, StreamSource
from tensorkeep.formats import containers, shards, wrong_files
from tensorkeep.formats.compression import Codec, codec_of, decompress
from tensorkeep.formats.dcp import reader as dcp
from tensorkeep.formats.document import Document, FileReader, FolderReader, ReadFile, ReadOptions
from tensorkeep.formats.legacy import bare_pickle
from tensorkeep.formats.legacy import reader as legacy
from tensorkeep.formats.safetensors import reader as safetensors
from tensorkeep.formats.t7 import reader as t7

# safetensors is first because it begins with a length, which could spell any other mark.
_MARKED: list[FileReader] = [safetensors, containers.ZIP, legacy, containers.TAR]
_GUESSED: list[FileReader] = [bare_pickle, t7]  # they have no magic number to go by
_FOLDER_FORMATS: list[FolderReader] = [dcp, shards]
_HEAD = 512
_MOST_CODECS = 2  # a server may compress a compressed file


def open_document(place: Place | Source, options: ReadOptions | None = None) -> Document:
    """Read the structure. Unless salvaging, every tensor in the result is within its bounds."""
    options = options or ReadOptions()
    with about(name_of(place)), collector_paused():
        if (folder := _folder_meant(place, options)) is not None:
            document = _read_folder(folder, options)
        else:
            document = _read_file(open_source(place, options.storage_options), options)
        try:
            document.become_origin(salvaged=options.salvage)
            if not options.salvage:
                document.check()
        except BaseException:
            document.close()
            raise
        return document


def _folder_meant(place: Place | Source, options: ReadOptions) -> Folder | None:
    """The folder that `place` is, or of whose distributed checkpoint it is the index."""
    path, storage_options = path_of(place), options.storage_options
    if path and base_name(path) == ".metadata" and exists(path, storage_options):
        return open_folder(sibling(path, "") or ".", storage_options)
    return open_folder(place, storage_options)


def _read_folder(folder: Folder, options: ReadOptions) -> Document:
    names = folder.names()
    for candidate in _FOLDER_FORMATS:
        if candidate.matches_folder(names):
            document = candidate.read_folder(folder, options, _part_reader(options))
            document.folder = folder.name
            return document
    raise wrong_files.other_folder(folder.name, names)


def _part_reader(options: ReadOptions) -> ReadFile:
    return partial(_read_file, options=options, may_be_index=False)


def _read_file(
    source: Source, options: ReadOptions, *, may_be_index: bool = True, codecs: int = 0
) -> Document:
    """`source` is closed with the document, or at once on failure."""
    try:
        with about(source.name):
            head = source.peek(0, _HEAD)
            if not head and isinstance(source, StreamSource):
                raise EmptyFileError(
                    "the file is empty from where the stream stands",
                    "If it has just been written or read, seek(0) first",
                )
            if not head:
                raise EmptyFileError("the file is empty", "Whatever wrote or fetched it has failed")
            if found := _first_match(_MARKED, head, source):
                return found.read(source, options)
            if codec := codec_of(head):
                return _read_compressed(source, codec, options, codecs + 1)
            if wrong := wrong_files.by_signature(head):
                raise wrong
            if may_be_index and shards.matches(head, source):
                return shards.read_index(source, _part_reader(options))
            if found := _first_match(_GUESSED, head, source):
                return found.read(source, options)
            raise wrong_files.unknown_file(head)
    except BaseException:
        source.close()
        raise


def _first_match(formats: list[FileReader], head: bytes, source: Source) -> FileReader | None:
    return next((candidate for candidate in formats if candidate.matches(head, source)), None)


def _read_compressed(outer: Source, codec: Codec, options: ReadOptions, depth: int) -> Document:
    if depth > _MOST_CODECS:
        raise FormatError("it is compressed over and over", f"Decompress it with {codec.name} -d")
    inner, checksummed, damage = decompress(outer, codec)
    outer.close()
    if damage and not options.salvage:
        inner.close()
        raise damage
    try:
        document = _read_file(inner, options, may_be_index=False, codecs=depth)
    except TensorkeepError as error:
        raise (damage or error) from None
    # What precedes a cut is sound. Other damage may be anywhere, and only checksums can find it.
    if damage and not (isinstance(damage, TruncatedError) or document.checksummed):
        document.close()
        raise damage
    document.codec = codec
    document.checksummed |= checksummed
    return document
