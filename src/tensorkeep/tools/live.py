"""Lets a command take a live object where it takes a file."""

from __future__ import annotations

import io
import sys
from typing import cast

from tensorkeep.core.limits import Budget
from tensorkeep.files.places import Place, path_of
from tensorkeep.files.sources import Source
from tensorkeep.formats.catalog import Format
from tensorkeep.formats.document import Document
from tensorkeep.formats.opening import open_document
from tensorkeep.pickling.numpy_arrays import with_arrays
from tensorkeep.pickling.reader import Reading

LIVE = Format("live", "an object in memory")


def is_live(f: object) -> bool:
    """Whether it is neither a path, a URL nor an open file."""
    is_file = isinstance(f, io.IOBase) or (hasattr(f, "read") and hasattr(f, "close"))
    return not is_file and path_of(f) is None


def open_or_capture(f: object) -> Document:
    """A live object is described as `torch.save` would see it. No tensor of it is copied."""
    if not is_live(f):
        return open_document(cast("Place", f))
    from tensorkeep.frameworks.capture import capture

    source = Source(f"<{type(f).__name__}>", 0)
    document = Document(LIVE, with_arrays(capture(f)), [source], Reading(Budget(sys.maxsize)))
    source.size = source.stored_size = sum(each.nbytes for each in document.table.by_storage())
    return document


def as_source(f: object) -> Place | Document:
    """For a `Rewrite`. A live model stands for its state dict."""
    if not is_live(f):
        return cast("Place", f)
    return open_or_capture(f.state_dict() if hasattr(f, "state_dict") else f)
