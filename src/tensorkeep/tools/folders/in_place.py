"""Which of a folder's checkpoints can be replaced by a smaller file."""

from __future__ import annotations

import os

from tensorkeep.formats.search import Found


def obstacle(found: Found) -> str | None:
    """Why a readable checkpoint has to stay as it is."""
    document, file = found.document, found.files[0]
    assert document
    if found.is_member:
        return "it is in an archive"
    if found.is_folder or len(found.files) > 1:
        return "it is a set of several files"
    if file.is_link:
        return "it is reached through a symlink"
    if any(step.startswith(".") or step == "blobs" for step in found.path.split("/")[:-1]):
        return "it is in a hidden folder or a cache, whose owner may know it by its hash"
    if (path := document.sources[0].path) and os.stat(path).st_nlink > 1:
        return "it has other hard links, so a new file would take more room"
    if not (document.format.rewritten_as and document.format.same_loader):
        return f"it is {document.format.title}, which shrink cannot write"
    if document.trailing_bytes:
        return "more bytes follow the checkpoint"
    return None
