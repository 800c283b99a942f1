"""`delta`: a checkpoint as its difference from another, with what lies around its weights."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, count_text, listed, size_text
from tensorkeep.deltas.writing import as_tensor, make_delta
from tensorkeep.errors import UsageError, about
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.catalog import SAFETENSORS, ZIP, Annex
from tensorkeep.formats.document import DELTA_NOTE, is_delta
from tensorkeep.tools.live import LIVE, as_source
from tensorkeep.tools.rewrite import Rewrite, RewriteReport
from tensorkeep.tools.write.like_source import lossless_format
from tensorkeep.tools.write.model_folder import ModelFolder, Part

_ALWAYS_CARRIED = 4 << 10  # bytes of a file such as a config, which is then right for any base


@dataclass(frozen=True, repr=False)
class DeltaReport(RewriteReport):
    base: str
    new: str
    new_bytes: int
    """Of the new checkpoint's files, or of its tensors if it is live."""
    file_bytes: int
    tensors: int
    changed: list[str]
    added: list[str]
    removed: list[str]

    def _lines(self) -> Iterator[str | Line]:
        times = self.new_bytes / self.file_bytes
        gain = f"{times:,.1f} times smaller" if times > 1 else "no smaller"
        size = f"{size_text(self.file_bytes)}, {gain} than {size_text(self.new_bytes)}"
        yield Line(f"The delta from {self.base} to {self.new}: {size}", "heading")
        yield f"Changed: {len(self.changed):,} of {count_text(self.tensors, 'tensor')}"
        yield from (*listed("Added", self.added), *listed("Removed", self.removed))
        yield from super()._lines()


def delta(
    base: object,
    new: object,
    dst: Place,
    *,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> DeltaReport:
    """Write what `apply` and `load_into` need to turn `base` into `new`, bit for bit.

    Args:
        base, new: Each a file, a folder, or a live state dict or model.
        dst: A `.pt` file.
        dry_run: Measure the delta, and write nothing.
        force: Replace `dst` if it exists.
    """
    base, new = (as_source(resolve(each, storage_options)) for each in (base, new))
    dst = resolve(dst, storage_options)
    with reporting(progress), Rewrite(new, dst, force=force, dry_run=dry_run) as job:
        old, model = job.open(base), job.model
        assert job.target
        file = job.target.file
        if job.to_folder or file.format is SAFETENSORS:
            raise UsageError("a delta is a .pt file", "End its name in .pt", file=file.name)
        for side in (old.document, job.source):
            if is_delta(side.tree):
                raise UsageError(DELTA_NOTE, file=side.name)
            if file.is_part_of(side.name, side):
                cause = "the delta would replace what it is made from"
                raise UsageError(cause, "Choose another name", file=file.name)
        job.settle_unused()
        with about(job.source.name):
            beside = {
                "parts": [_part(each, job) for each in model.parts],
                "files": _files(old, model),
            }
        job.use_format(ZIP)
        spool = job.enter_context(tempfile.TemporaryFile(prefix="tensorkeep-"))  # noqa: SIM115
        protocol = job.source.reading.protocol
        job.tree, before, after = make_delta(old.document.tree, job.tree, beside, protocol, spool)
        job.record = {}
        written = job.write(annex=lambda _: Annex())
        return DeltaReport(
            **vars(written),
            base=old.document.name,
            new=job.source.name,
            new_bytes=job.source.stored_bytes,
            file_bytes=job.nbytes,
            tensors=len(after),
            changed=[name for name in after if before.get(name, after[name]) != after[name]],
            added=[name for name in after if name not in before],
            removed=[name for name in before if name not in after],
        )


def _part(part: Part, job: Rewrite) -> dict[str, Any]:
    document = part.document
    format = ZIP if document.format is LIVE else lossless_format(document, "delta")
    if not document.python and document.table.others:
        raise UsageError("it holds objects of Lua's", "`tensorkeep convert` it to a .pt file first")
    tree = job.tree if document is job.source else document.tree
    return {
        "tree": {**job.record, "state_dict": tree} if job.record else tree,
        "format": "safetensors" if format is SAFETENSORS else "pt",
        "metadata": dict(document.metadata),
        "records": {name: as_tensor(storage) for name, storage in document.extras.items()},
        "folder": part.path,
        "name": part.name,
        "shards": part.homes,
    }


def _files(old: ModelFolder, new: ModelFolder) -> dict[str, bytes | str]:
    """A large file that the base has too is known by its digest."""
    return {
        name: hashlib.sha256(content).hexdigest()
        if len(content) > _ALWAYS_CARRIED and old.companions.get(name) == content
        else content
        for name, content in new.companions.items()
    }
