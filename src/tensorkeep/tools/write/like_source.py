"""The conditions for writing a checkpoint again as what it is, which `shrink` and `edit` do."""

from __future__ import annotations

import json
import os
from dataclasses import replace

from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.errors import UsageError
from tensorkeep.formats.catalog import ZIP, Annex, Format
from tensorkeep.formats.document import Document
from tensorkeep.interop.compression import codec_named_in
from tensorkeep.tools.doubts import recovery_marks, with_recovery_mark
from tensorkeep.tools.write.destination import WRITTEN, Destination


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


def format_for(own: Format, document: Document, destination: Destination | None) -> Format:
    """The source's own, unless the name of the destination asks for what can stand for that."""
    if destination is None or _suffix(destination.name) == _suffix(document.name):
        return own
    named = next((each for each in WRITTEN if _suffix(destination.name) in each.suffixes), own)
    if named in (own, own.successor) or (named is ZIP and not own.holds_trees):
        return named
    raise UsageError(
        f"its name asks for {named.title}, and the source is {document.format.title}",
        f"End the name in {own.suffixes[0]}, or use `tensorkeep convert`",
        file=destination.name,
    )


def annex_for(format: Format, document: Document) -> Annex:
    """A .pt file has no place for the metadata of safetensors, but for a record of its own."""
    metadata = {key: text for key, text in document.metadata.items() if key != "format"}
    if not format.holds_trees:
        return document.annex
    annex = replace(document.annex, metadata={})
    if metadata:
        record = MemoryStorage(memoryview(json.dumps(metadata).encode()))
        annex = replace(annex, extras={**annex.extras, "metadata.json": record})
    marks = recovery_marks(document) if metadata else []
    return with_recovery_mark(annex, format, marks) if marks else annex


def _suffix(name: str) -> str:
    """Inside any compression."""
    codec = codec_named_in(name)
    return os.path.splitext(name.lower().removesuffix(codec.suffix if codec else ""))[1]
