"""`delta` and `apply`: a checkpoint as its difference from a base, and that base with a change."""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from tensorkeep.core import limits
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, count_text, listed, size_text
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Node
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.core.tree.prefixes import unwrapper
from tensorkeep.deltas import Delta, as_tensor, make_delta, views_by_name
from tensorkeep.errors import MismatchError, UsageError, about, listing
from tensorkeep.files import places
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.catalog import SAFETENSORS, ZIP, Annex
from tensorkeep.formats.document import DELTA_NOTE, Document, is_delta
from tensorkeep.formats.opening import open_document
from tensorkeep.tools.live import LIVE, as_source, is_live
from tensorkeep.tools.merge import MergeReport, merge_adapter
from tensorkeep.tools.rewrite import Rewrite, RewriteReport
from tensorkeep.tools.transforms.embeddings import config_changes
from tensorkeep.tools.write.conversion import lossless_format
from tensorkeep.tools.write.destination import local_files
from tensorkeep.tools.write.model_folder import ModelFolder, Part

_ALWAYS_CARRIED = 4 << 10  # bytes of a file such as a config, which is then right for any base
_LEADS_OUT = re.compile(r"(^|/)\.\.(/|$)|^/|[\\:\0]")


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
        job.made_from += model.originals.values()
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


@dataclass(frozen=True, repr=False)
class ApplyReport(RewriteReport):
    base: str
    delta: str
    file_bytes: int

    def _lines(self) -> Iterator[str | Line]:
        size = f"{self.format}, {size_text(self.file_bytes)}"
        verb = "Would apply" if self.dry_run else "Applied"
        yield Line(f"{verb} {self.delta} to {self.base} ({size})", "heading")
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
                        return _apply_delta(job, document, force or dry_run)
        if is_live(base):
            raise UsageError("only a delta applies to a live base", "Save the base, and name that")
        return merge_adapter(
            cast("Place", base), change, dst, scale=scale, force=force, dry_run=dry_run
        )


def _apply_delta(job: Rewrite, document: Document, force: bool) -> ApplyReport:
    assert job.target
    old, base, delta = job.model, job.source, Delta(document.tree, document.name)
    replaces_base = job.target.in_place
    if replaces_base and not force:
        advice = "Choose another name, or insist with --force"
        raise UsageError("this would replace the base", advice, file=base.name)
    with delta.blamed():
        new, shared_files = _new_model(delta)
    for path in local_files(document):
        job.made_from.append(path)
        new.originals = dict.fromkeys(new.companions, path)
    takes_layout = job.to_folder and old.is_laid_out and not new.is_laid_out
    if takes_layout:
        job.convert(ZIP if all(part.name.endswith(".bin") for part in old.parts) else SAFETENSORS)
    else:
        job.take(new)
        job.keep_or_convert()
    delta.bind(views_by_name(base.tree), base.name, whole=True)
    if delta.unknown:  # such as the masks that transformers no longer saves
        lost = f"{listing(delta.unknown, 3)}, which the delta's base and its result lack"
        if replaces_base:
            raise MismatchError(f"it would lose {lost}", "Choose another name", file=base.name)
        job.notes.append(f"{base.name} also has {lost}")
    size = sum(storage.nbytes for storage in delta.new.table.by_storage())
    limits.check_expansion(base.file_bytes + delta.nbytes, size, "applied, it", delta.name)
    if takes_layout:
        _put_in_layout(job, delta.new.tree)
    for name, digest in shared_files.items() if job.to_folder else ():
        if name not in old.companions:
            job.notes.append(f"The model also had the base's {name!r}, which this copy of it lacks")
        elif hashlib.sha256(old.companions[name]).hexdigest() == digest:
            new.companions[name], new.originals[name] = old.companions[name], old.originals[name]
        else:
            raise MismatchError(
                f"{base.name} is not its base: its file {listing([name])} is another",
                "To write the weights alone, name a file as the destination",
                file=delta.name,
            )
    written = job.write()
    return ApplyReport(**vars(written), base=base.name, delta=delta.name, file_bytes=job.nbytes)


def _put_in_layout(job: Rewrite, weights: Node) -> None:
    """Weights that came without a folder take the base's, whose library must load them."""
    before = tensors_by_path(job.source.tree)
    job.tree = weights
    job.flatten()
    if isinstance(job.tree, dict):
        unwrapped = unwrapper(tensors_by_path(job.tree))  # from DDP or torch.compile
        job.tree = keys.rename(job.tree, lambda name: name if name in before else unwrapped(name))
    after = tensors_by_path(job.tree)
    is_nested = isinstance(weights, dict) and any(isinstance(v, dict) for v in weights.values())
    if is_nested and before.keys().isdisjoint(after):
        raise UsageError(
            "the delta gives a nested checkpoint, which the base's library would not load",
            "Name a .pt file as the destination, and `tensorkeep convert --key` its model",
            file=job.destination,
        )
    job.change_config(config_changes(job.model.config(), before, after))


def _new_model(delta: Delta) -> tuple[ModelFolder, dict[str, str]]:
    """The model that it gives, and the digests of the files that this shares with the base."""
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
