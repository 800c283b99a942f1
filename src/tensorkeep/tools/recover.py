"""`recover`: every intact tensor of a damaged checkpoint, in the tree that it was saved in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tensorkeep.analysis.damage import (
    RECOVERY_MARK,
    Damage,
    TrailingZeros,
    is_padding,
    recovery_marks,
    with_recovery_mark,
)
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import (
    DRY_RUN,
    Line,
    Report,
    Style,
    count_text,
    listed,
    note_lines,
    section,
    size_text,
)
from tensorkeep.core.tensors.dtypes import DTYPES, UINT8
from tensorkeep.core.tensors.storage import MetaStorage, Storage
from tensorkeep.core.tensors.views import AnyTensor, Tensor, flat_view, row_major_strides
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, Table, expect_dict, is_tensor
from tensorkeep.core.tree.paths import walk
from tensorkeep.errors import UsageError, listing
from tensorkeep.files import partial, places
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.catalog import NPZ, SAFETENSORS, ZIP, Annex
from tensorkeep.formats.document import Document
from tensorkeep.formats.single_piece import lack_of
from tensorkeep.tools.rewrite import Rewrite
from tensorkeep.tools.write.destination import Destination

_LARGEST = 1 << 58  # bytes of a meta storage; a damaged file may declare more than torch can count


@dataclass(frozen=True)
class Lost:
    path: str
    dtype: str
    shape: tuple[int, ...]
    cause: str


@dataclass(frozen=True, repr=False)
class RecoverReport(Report):
    source: str
    destination: str
    source_format: str
    format: str
    file_bytes: int
    """Of the new file."""
    recovered: list[str]
    """The paths of the intact tensors."""
    lost: list[Lost]
    lost_records: list[str]
    """Extra zip records that were damaged."""
    notes: list[str]
    doubtful: list[str] = field(default_factory=list)
    """Tensors that were written as found, but reach into a long run of zeros that ends the file."""
    missing: list[str] = field(default_factory=list)
    """The ranks or files that a set of shards lacks, with whatever only they held."""
    left_out: list[str] = field(default_factory=list)
    """What the source holds beside its tree and the new file lacks, such as optimizer pieces."""
    dry_run: bool = False

    @property
    def complete(self) -> bool:
        lacks = (self.lost, self.lost_records, self.doubtful, self.missing, self.left_out)
        return not any(lacks)

    def _lines(self) -> Iterator[str | Line]:
        total = count_text(len(self.recovered) + len(self.lost) + len(self.doubtful), "tensor")
        where = f"{self.destination} ({size_text(self.file_bytes)})"
        style: Style = "good" if self.complete else "heading"
        verb = "Would recover" if self.dry_run else "Recovered"
        yield Line(f"{verb} {len(self.recovered):,} of {total} into {where}", style)
        fate = "replaced by meta tensors" if self.format == ZIP.name else "left out"
        lost = [(t.path, f"{t.dtype}{list(t.shape)}", t.cause) for t in self.lost]
        yield from section(f"Lost, and {fate}", lost, "<<<", len(lost), "bad")
        zeros = [(path,) for path in self.doubtful]
        yield from section("Written as found, but partly or wholly zeros", zeros, "<", style="bad")
        yield from (Line(f"The set is incomplete: {cause}", "bad") for cause in self.missing)
        yield from listed("Lost extra records", self.lost_records, 8, "bad")
        yield from listed("Not carried over, so keep the source", self.left_out, 8, "bad")
        yield from note_lines(self.notes)
        if self.dry_run:
            yield DRY_RUN


def recover(
    src: Place,
    dst: Place,
    *,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> RecoverReport:
    """Write what is intact in `src` to `dst`, with a meta tensor in place of each lost one.

    `dst` is a file that `torch.load` opens. If its name ends in `.safetensors`, as that of a
    safetensors source may, it lacks the lost tensors, since that format has no meta tensors.
    So does a `.npz` file that is recovered to one.
    Unless checksums showed all of `src` to be intact, `dst` says so, and `verify` repeats it.

    Args:
        force: Replace `dst` if it exists. `src` is never replaced.
    """
    src, dst = resolve(src, storage_options), resolve(dst, storage_options)
    unfinished = partial.left_beside(src)
    if unfinished and not places.exists(src):  # type: ignore[arg-type]
        src = unfinished.pop(0)
    with reporting(progress), Rewrite(src, dst, force=force, dry_run=dry_run, salvage=True) as job:
        assert job.target
        document, destination = job.source, job.target.file
        _require_suitable(src, destination, document, force or dry_run)
        stored = [*document.table.by_storage(), *document.extras.values()]
        damage = Damage(stored, checksums_only=True)
        losses = _Losses(document.table, damage)
        tree = substitute(document.tree, losses.stand_ins)
        extras = {name: s for name, s in document.extras.items() if not damage.of_storage(s)}
        zeros = TrailingZeros(document)
        recovered, doubtful, lost = losses.by_path(document.tree, zeros)
        notes = [*document.notes, *zeros.notes(), *_notes(document, damage)]
        left_out = list(_left_out(document))
        if unfinished:
            notes.append(f"An unfinished `create` left {listing(unfinished)}, which is not in this")
        if destination.format is SAFETENSORS:
            tree = {k: t for k, t in expect_dict(tree).items() if is_tensor(t) and not t.is_meta}
            format, annex = SAFETENSORS, Annex(metadata=document.metadata)
        elif document.format is NPZ and destination.name.lower().endswith(NPZ.suffixes):
            new, old = expect_dict(tree), expect_dict(document.tree)
            tree = {key: new[key] for key in old if id(old[key]) not in losses.stand_ins}
            format, annex = NPZ, Annex(extras)
        else:
            # Records that no tensor uses may bear the names that the new file's tensors get.
            kept = {k: s for k, s in extras.items() if not k.lower().startswith(("../", "data/"))}
            format, annex = ZIP, Annex(kept, protocol=document.reading.protocol)
            others = [name for name in extras if name not in kept]
            others += [key for key in document.metadata if key != RECOVERY_MARK]
            if others:
                notes.append(f"These records or metadata are not carried over: {listing(others)}")
        if doubts := list(_doubts(document, damage, doubtful, lost)):
            annex = with_recovery_mark(annex, format, doubts)
            notes.append('The new file is marked as recovered, so `verify` calls it "readable"')
        job.tree = tree
        job.use_format(format)
        job.write(annex=lambda _: annex)
        return RecoverReport(
            source=document.name,
            destination=destination.name,
            source_format=document.format.name,
            format=format.name,
            file_bytes=job.nbytes,
            recovered=recovered,
            lost=lost,
            lost_records=[name for name in document.extras if name not in extras],
            notes=notes,
            doubtful=doubtful,
            missing=document.lacks,
            left_out=left_out,
            dry_run=dry_run,
        )


class _Losses:
    """A stand-in for each node that cannot be trusted."""

    def __init__(self, table: Table, damage: Damage) -> None:
        self.stand_ins: dict[int, Tensor] = {}
        self._causes: dict[int, str] = {}
        self._meta_storages: dict[Storage, MetaStorage] = {}
        tensors: list[AnyTensor] = [*table.views, *table.composites]
        for tensor in tensors:
            if cause := damage.of_tensor(tensor):
                self._causes[id(tensor)] = cause
                self.stand_ins[id(tensor)] = self._stand_in(tensor)
        for storage in table.bare:
            if cause := damage.of_storage(storage):
                self._causes[id(storage)] = cause
                self.stand_ins[id(storage)] = self._stand_in(flat_view(storage))

    def by_path(self, tree: Node, zeros: TrailingZeros) -> tuple[list[str], list[str], list[Lost]]:
        recovered: list[str] = []
        doubtful: list[str] = []
        lost = []
        for visit in walk(tree):
            node = visit.value
            if cause := self._causes.get(id(node)):
                shape = node.shape if is_tensor(node) else self.stand_ins[id(node)].shape
                lost.append(Lost(visit.path, (visit.stored.dtype or UINT8).name, shape, cause))
            elif is_tensor(node) or isinstance(node, Storage):
                storages = [view.storage for view in node.views()] if is_tensor(node) else [node]
                (doubtful if any(map(zeros.reach, storages)) else recovered).append(visit.path)
        return recovered, doubtful, lost

    def _stand_in(self, tensor: AnyTensor) -> Tensor:
        """A meta tensor of the same dtype and shape, tied to those that this one was tied to."""
        if isinstance(tensor, Tensor) and tensor.layout == "strided" and not tensor.fault():
            meta = self._meta_storages.setdefault(
                tensor.storage, MetaStorage(tensor.storage.nbytes)
            )
            if meta.nbytes < _LARGEST:
                return replace(tensor, storage=meta, array=None)
        # torch has no sparse, nested or quantized meta tensors that it can load.
        dtype = DTYPES["float32"] if tensor.dtype.kind == "quantized" else tensor.dtype
        dense = Tensor(MetaStorage(_LARGEST), dtype, tensor.shape, row_major_strides(tensor.shape))
        if dense.fault():
            dense.shape, dense.strides = (0,), (1,)
        dense.storage = MetaStorage(dense.end)
        dense.requires_grad = tensor.requires_grad and dtype.kind in ("float", "complex")
        return replace(dense, parameter=tensor.parameter, attributes=tensor.attributes)


def _require_suitable(
    src: Place, destination: Destination, document: Document, force: bool
) -> None:
    if document.format.language != "python":
        raise UsageError(
            f"it is a {document.format.title} file, which recover cannot write",
            "If `tensorkeep verify` finds it whole, `tensorkeep convert` gets its tensors out",
        )
    if destination.is_part_of(src, document):
        raise UsageError(
            "recover never replaces its source, which may hold more",
            "Choose another name",
            file=destination.name,
        )
    destination.require_free(force)
    if destination.format is SAFETENSORS and document.format.holds_trees:
        raise UsageError(
            "recover keeps the tree, which safetensors cannot",
            "Write a .pt file and convert it",
            file=destination.name,
        )


def _lacks_checksums(damage: Damage) -> bool:
    return any(s.nbytes and not (s.checksummed or damage.of_storage(s)) for s in damage.storages)


def _doubts(
    document: Document, damage: Damage, doubtful: list[str], lost: list[Lost]
) -> Iterator[str]:
    """The reasons for marking the new file as recovered."""
    if lost:
        yield f"it lost {listing((each.path for each in lost), 3)}"
    yield from document.lacks
    if lack := lack_of(document):
        yield f"its source is one piece of a sharded checkpoint: {lack}"
    if doubtful:
        yield f"its source ended in a long run of zeros, which reaches {listing(doubtful, 3)}"
    if _lacks_checksums(damage):
        yield "its source had no checksums to show changed values"
    yield from (f"in an earlier recovery, {mark}" for mark in recovery_marks(document))


def _left_out(document: Document) -> Iterator[str]:
    yield from (each.path for each in document.unused if each.kind in ("optimizer", "other"))
    if document.trailing_bytes and not is_padding(document, document.trailing_bytes):
        yield f"<{document.trailing_bytes:,} bytes after the checkpoint>"


def _notes(document: Document, damage: Damage) -> Iterator[str]:
    if _lacks_checksums(damage):
        yield "The source lacks checksums, so missing bytes were found but changed ones cannot be"
    if calls := document.reading.side_effects:
        yield f"Calls made for their effect alone are left out: {listing(c.name for c in calls)}"
