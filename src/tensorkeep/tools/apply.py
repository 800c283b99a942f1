"""`apply`: a base with a delta applied, or with an adapter merged in."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

from tensorkeep.core import limits
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, size_text
from tensorkeep.deltas.digests import views_by_name
from tensorkeep.deltas.reading import Delta
from tensorkeep.errors import MismatchError, UsageError, listing
from tensorkeep.files import places
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.catalog import SAFETENSORS, ZIP
from tensorkeep.formats.document import is_delta
from tensorkeep.formats.opening import open_document
from tensorkeep.tools.live import as_source, is_live
from tensorkeep.tools.merge import MergeReport, merge_adapter
from tensorkeep.tools.rewrite import Rewrite, RewriteReport
from tensorkeep.tools.write.model_folder import ModelFolder, Part

_LEADS_OUT = re.compile(r"(^|/)\.\.(/|$)|^/|[\\:\0]")


@dataclass(frozen=True, repr=False)
class ApplyReport(RewriteReport):
    base: str
    delta: str
    file_bytes: int

    def _lines(self) -> Iterator[str | Line]:
        size = f"{self.format}, {size_text(self.file_bytes)}"
        yield Line(f"Applied {self.delta} to {self.base} ({size})", "heading")
        yield from (f"  {file}" for file in self.files)
        yield from super()._lines()


def apply(
    base: object,
    change: Place,
    dst: Place,
    *,
    scale: float = 1.0,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> ApplyReport | MergeReport:
    """Write `base` with a change: a delta, which gives its new checkpoint, or a PEFT adapter.

    Args:
        base: A file or a folder. For a delta, also a live state dict or model.
        dst: A file, or a folder, which also gets the model's config and tokenizer.
        scale: Multiplies what an adapter adds.
        dry_run: Check that the change fits, and write nothing.
        force: Replace `dst` if it exists. It may be `base`.
    """
    base = resolve(base, storage_options)
    change, dst = (resolve(each, storage_options) for each in (change, dst))
    with reporting(progress):
        if not places.open_folder(change):
            with open_document(change) as document:
                if is_delta(document.tree):
                    if scale != 1:
                        raise UsageError("a delta is exact, so it cannot be scaled")
                    with Rewrite(as_source(base), dst, force=force, dry_run=dry_run) as job:
                        return _apply_delta(job, Delta(document.tree, document.name))
        if is_live(base):
            raise UsageError("only a delta applies to a live base", "Save the base, and name that")
        return merge_adapter(
            cast("Place", base), change, dst, scale=scale, force=force, dry_run=dry_run
        )


def _apply_delta(job: Rewrite, delta: Delta) -> ApplyReport:
    old, base = job.model, job.source
    with delta.blamed():
        new, shared_files = _new_model(delta)
    if job.to_folder and old.is_laid_out and not new.is_laid_out:
        job.convert()  # the new weights came without a folder, so they take the base's
        job.tree = delta.new.tree
    else:
        job.take(new)
        job.keep_or_convert()
    delta.bind(views_by_name(base.tree), base.name, whole=True)
    if delta.unknown:  # such as the masks that transformers no longer saves
        lost = f"{listing(delta.unknown, 3)}, which the delta's base and its result lack"
        if job.target and (
            job.target.is_source(old.folder) or job.target.file.is_part_of(base.name, base)
        ):
            raise MismatchError(f"it would lose {lost}", "Choose another name", file=base.name)
        job.notes.append(f"{base.name} also has {lost}")
    size = sum(storage.nbytes for storage in delta.new.table.by_storage())
    limits.check_expansion(base.file_bytes + delta.nbytes, size, "applied, it", delta.name)
    for name, digest in shared_files.items() if job.to_folder else ():
        if name not in old.companions:
            job.notes.append(f"The model also had the base's {name!r}, which this copy of it lacks")
        elif hashlib.sha256(old.companions[name]).hexdigest() == digest:
            new.companions[name] = old.companions[name]
        else:
            raise MismatchError(
                f"{base.name} is not its base: its file {listing([name])} is another",
                "To write the weights alone, name a file as the destination",
                file=delta.name,
            )
    written = job.write()
    return ApplyReport(**vars(written), base=base.name, delta=delta.name, file_bytes=job.nbytes)


def _new_model(delta: Delta) -> tuple[ModelFolder, dict[str, str]]:
    """With the digests of the files that it shares with the base."""
    parts, files = [], delta.content["files"]
    for each in delta.content["parts"]:
        document = replace(
            delta.new,
            format=SAFETENSORS if each["format"] == "safetensors" else ZIP,
            tree=each["tree"],
            metadata={str(key): str(text) for key, text in each["metadata"].items()},
            extras={str(name): record.row_major() for name, record in each["records"].items()},
        )
        homes = {name: str(shard) for name, shard in each["shards"].items()}
        parts.append(Part(each["folder"], document, each["name"], homes))
    for name in (*files, *(name for part in parts for name in (part.path, part.name))):
        if _LEADS_OUT.search(name):
            raise ValueError(f"the name {name!r} leads out of its folder")
    carried = {name: content for name, content in files.items() if type(content) is bytes}
    return ModelFolder(parts, carried), {name: files[name] for name in files.keys() - carried}
