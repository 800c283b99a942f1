"""The conditions for writing a checkpoint again as what it is, which `shrink` and `edit` do."""

from __future__ import annotations

from tensorkeep.errors import UsageError
from tensorkeep.files.places import Place, path_of
from tensorkeep.formats.catalog import SAFETENSORS, Format
from tensorkeep.formats.document import Document
from tensorkeep.tools.write.destination import Destination


def lossless_format(document: Document, command: str, *, drop_optimizer: bool = False) -> Format:
    """The one that keeps all of `document`. If there is none, `command` refuses it."""
    if (format := document.format.rewritten_as) is None:
        raise UsageError(
            f"it is {document.format.title}, which {command} cannot write",
            "`tensorkeep convert` writes its tensors to a .pt or .safetensors file",
        )
    if document.has_unused_optimizer and not drop_optimizer:
        raise UsageError(
            "its optimizer state is cut into pieces that one file cannot stand for, so it would be "
            "lost",
            "`tensorkeep shrink --drop-optimizer` and `tensorkeep convert` write the weights alone",
        )
    if document.trailing_bytes:
        raise UsageError(
            f"{document.trailing_bytes:,} more bytes follow the checkpoint, perhaps further "
            "objects, and would be lost",
            "`tensorkeep convert` writes the first object alone",
        )
    if calls := document.reading.side_effects:
        raise UsageError(
            f"its pickle calls {calls[0].name} for the effect alone, which a rewritten file would "
            "not do",
            "Distrust the file; `tensorkeep convert` writes it without such calls",
        )
    return format


def format_for(own: Format, destination: Destination | None) -> Format:
    """The source's own, unless the name of the destination asks for what can stand for that."""
    named = destination.format if destination else None
    return named if named and named is own.successor else own


def prepare_destination(
    destination: Destination, src: Place, document: Document, *, force: bool, lossy: bool
) -> None:
    """Raise unless the new file may go there. In place, it stays compressed as it was."""
    in_place = destination.is_part_of(src, document)
    if in_place and path_of(destination.place) is None:
        raise UsageError("a file object cannot be replaced safely", "Give its path")
    if in_place and document.archive:
        raise UsageError(
            "this would replace the archive by one of the files in it",
            "Choose another name, outside the archive",
        )
    if in_place and (is_several_files(document) or not document.format.same_loader):
        raise UsageError(
            "the new file would be of another kind, which what reads this one may not expect",
            "Choose another name",
        )
    if in_place and lossy and not force:
        raise UsageError(
            "this would replace the source, and what it changes could not be had back",
            "Choose another name, or insist with --force",
        )
    destination.require_free(force or in_place)
    if in_place:
        destination.codec = document.codec
    elif destination.format is SAFETENSORS and document.format.holds_trees:
        raise UsageError(
            "safetensors holds only tensors by name",
            "Use `tensorkeep convert`",
            file=destination.name,
        )


def is_several_files(document: Document) -> bool:
    is_folder = document.folder not in (None, document.archive)
    return is_folder or len({source.name for source in document.sources}) > 1
