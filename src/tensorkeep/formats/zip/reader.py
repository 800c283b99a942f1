"""Reads the zip files of `torch.save` and `torch.jit.save`, whoever wrote them."""

from __future__ import annotations

from functools import partial
from operator import methodcaller

from tensorkeep.core.tensors.storage import SwappedStorage
from tensorkeep.core.tree.nodes import Global, Node
from tensorkeep.errors import CorruptError, FormatError, listing
from tensorkeep.files.sources import Source
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.directory import ZipListing, read_zip
from tensorkeep.formats.zip.records import TorchZip, has_header
from tensorkeep.pickling.reader import Reading, read_pickle

_FIRST_NOTE = layout.FIRST_NOTE.decode()
_FROM_BYTES = Global("torch.storage", "_load_from_bytes")
_SCRIPTED = b"\x80\x02c__torch__"  # how the pickle of a scripted module begins
# These describe the container that they are in, so they would be wrong in any other.
_BOOKKEEPING = (
    *("version", ".data/version", ".data/serialization_id"),
    *(".format_version", ".storage_alignment", layout.CHUNK_TABLE.decode()),
)


def list_members(source: Source, options: ReadOptions) -> ZipListing:
    if not options.salvage:
        return ZipListing(source, *read_zip(source))
    from tensorkeep.interop.salvage import salvaged_records

    return ZipListing(source, *salvaged_records(source))


def read_listing(listed: ZipListing, options: ReadOptions) -> Document | None:
    if not (roots := _roots(listed)) or _is_a_zipped_folder(listed):
        return None
    source, end = listed.source, listed.end
    archive = TorchZip(listed, _outermost(roots) if roots[1:] else roots[0])
    try:
        document = _read_archive(source, archive, options)
    except BaseException:
        archive.records.close()
        raise
    document.trailing_bytes = source.size - end
    source.consumed(end)
    return document


def _read_archive(source: Source, archive: TorchZip, options: ReadOptions) -> Document:
    archive.big_endian = _is_big_endian(source, archive, options)
    reading, scripted = options.reading(source), True
    has_pickle = "data.pkl" in archive
    tree: Node
    if not has_pickle and options.salvage and _FIRST_NOTE in archive:
        from tensorkeep.formats.zip.journal import replay

        tree, scripted = replay(source, archive, reading), False
    elif not has_pickle:
        from tensorkeep.formats.torchscript import read_model_json

        tree = read_model_json(archive, reading)
    elif (data := archive.read("data.pkl")).startswith(_SCRIPTED) or "constants.pkl" in archive:
        from tensorkeep.formats.torchscript import read_pickles

        tree = read_pickles(archive, data, reading, salvage=options.salvage)
    else:
        loader, scripted = archive.persistent_loader("data/"), False
        makers = {_FROM_BYTES: partial(_embedded, reading)}
        tree, _ = read_pickle(data, reading, loader, makers=makers)
    document = Document(
        catalog.TORCHSCRIPT if scripted else catalog.ZIP,
        tree,
        [source, archive.records],
        reading,
        checksummed=archive.checksummed,
        structure_bytes=archive.structure_bytes,
    )
    for name, kept in () if options.at_once else archive.rest().items():
        is_bookkeeping = name in _BOOKKEEPING or name.startswith(_FIRST_NOTE[:-1])
        (document.bookkeeping if is_bookkeeping else document.extras)[name] = kept
    for view in document.table.views if archive.big_endian else ():
        # An untyped storage does not say how wide its words are, but its tensors do.
        if type(view.storage) is SwappedStorage and view.storage.dtype is None:
            view.storage.word = max(view.storage.word, view.dtype.word)
    return document


def _embedded(reading: Reading, *args: Node) -> Node:
    from tensorkeep.formats.legacy import embedded_storage

    return embedded_storage(reading, *args)


def _is_a_zipped_folder(listed: ZipListing) -> bool:
    """A run may keep a data.pkl of its own beside its checkpoints."""
    if any(map(methodcaller("endswith", (b"/version", b"/data/0")), listed.paths)):
        return False
    from tensorkeep.formats.wrong_files import is_named_as_checkpoint

    return any(map(is_named_as_checkpoint, listed.names))


def _is_big_endian(source: Source, archive: TorchZip, options: ReadOptions) -> bool:
    size = archive.size_of("byteorder")
    if size is None:
        # No checksum covers names, and overlooking this record would change every value.
        lookalikes = [record for record in archive.unused() if record.size == len(b"big")]
        if not options.salvage and not all(has_header(source, r) for r in lookalikes[:8]):
            raise CorruptError("a name in the zip's directory is damaged", "Fetch the file again")
        return options.byteorder is not None and options.byteorder() == "big"
    try:
        if size > len(b"little") or archive.read("byteorder") not in (b"little", b"big"):
            raise CorruptError("the record 'byteorder' says neither little nor big")
    except CorruptError:
        if not options.salvage or size not in (len(b"little"), len(b"big")):
            raise
    return size == len(b"big")


def _roots(listed: ZipListing) -> list[bytes]:
    """The folders that hold the description of a tree, each with its slash."""
    paths = listed.paths
    if roots := _folders_of(b"data.pkl", paths) or _folders_of(layout.FIRST_NOTE, paths):
        return roots
    names, roots = set(paths), _folders_of(b"model.json", paths)
    return [root for root in roots if root + b"version" in names or root + b"tensors/0" in names]


def _outermost(roots: list[bytes]) -> bytes:
    depth = min(root.count(b"/") for root in roots)
    first, *others = sorted({root for root in roots if root.count(b"/") == depth})
    if others:
        shown = listing(root.decode("utf-8", "replace") for root in (first, *others))
        raise FormatError(f"it is a zip file of several checkpoints, {shown}", "Zip each by itself")
    return first


def _folders_of(name: bytes, paths: list[bytes]) -> list[bytes]:
    folders = (path[: -len(name)] for path in filter(methodcaller("endswith", name), paths))
    return [folder for folder in folders if folder[-1:] in b"/"]
