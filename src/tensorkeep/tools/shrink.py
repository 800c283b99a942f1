"""`shrink`: the same checkpoint in fewer bytes, and on request a part of it in fewer still."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tensorkeep.core.compaction.apply import compact
from tensorkeep.core.progress import Progress
from tensorkeep.core.report import (
    Line,
    Report,
    count_text,
    note_lines,
    share_text,
    size_text,
    table,
)
from tensorkeep.core.roles.classify import without_optimizer
from tensorkeep.core.roles.duplicates import identical_storages, tie
from tensorkeep.core.roles.scratch import without_scratch
from tensorkeep.core.tensors.storage import MetaStorage
from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.core.tree.nodes import Node, Table, is_tensor
from tensorkeep.core.tree.paths import paths_by_storage, tensors_by_path, walk
from tensorkeep.core.tree.selection import Patterns, Selection, select
from tensorkeep.errors import UsageError, listing
from tensorkeep.files.places import Place, StorageOptions, path_of
from tensorkeep.formats.detect import open_document
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.tools.transforms.dtypes import Cast, Rules, cast, cast_lines
from tensorkeep.tools.write import draft as drafts
from tensorkeep.tools.write.destination import Destination, meter_for
from tensorkeep.values.stream import bytes_behind


@dataclass(frozen=True)
class Dropped:
    path: str
    reason: str
    """One of "pattern", "scratch" and "optimizer"."""
    tensors: int
    bytes: int
    """Of those tensors. The file shrinks by less where they shared memory with one that stays."""


@dataclass(frozen=True)
class Tied:
    paths: list[str]
    """Tensors that were equal copies, and are now one."""
    bytes: int


@dataclass(frozen=True, repr=False)
class ShrinkReport(Report):
    source: str
    destination: str | None
    source_format: str
    format: str
    before_bytes: int
    after_bytes: int
    dry_run: bool
    lossless: bool
    """Whether nothing was dropped, tied or cast."""
    unreachable_bytes: int
    """Stored in the source, and reached by none of its tensors."""
    dropped: list[Dropped]
    tied: list[Tied]
    cast: list[Cast]
    notes: list[str]

    def _lines(self) -> Iterator[str | Line]:
        saved = self.before_bytes - self.after_bytes
        change = f"{share_text(saved, self.before_bytes)} smaller" if saved > 0 else "no smaller"
        yield Line(
            f"{size_text(self.before_bytes)} -> {size_text(self.after_bytes)}, {change}", "heading"
        )
        yield f"  before  {self.before_bytes:>15,} bytes  {self.source} ({self.source_format})"
        after = f"{self.destination or ''} ({self.format})".lstrip()
        yield f"  after   {self.after_bytes:>15,} bytes  {after}"
        if self.unreachable_bytes:
            yield f"Removed {size_text(self.unreachable_bytes)} that no tensor reaches"
        if self.dropped:
            count = sum(each.tensors for each in self.dropped)
            yield f"Dropped, with {count_text(count, 'tensor')}:"
            rows = [
                (d.path, size_text(d.bytes) if d.tensors else "", d.reason) for d in self.dropped
            ]
            yield from table(rows, "<><")
        if self.tied:
            yield "Tied equal tensors. They now share memory, so changing one changes the others:"
            yield from table([(size_text(t.bytes), " = ".join(t.paths)) for t in self.tied], "><")
        yield from cast_lines(self.cast)
        yield from note_lines(self.notes)
        if self.lossless:
            yield Line("Lossless: every tensor and value is kept", "good")
        yield (
            "Dry run: nothing was written"
            if self.dry_run
            else "Read back and compared with the source"
        )


def shrink(
    src: Place,
    dst: Place | None = None,
    *,
    drop: Patterns = (),
    only: Patterns = (),
    drop_scratch: bool = False,
    drop_optimizer: bool = False,
    dedupe: bool = False,
    dtype: object = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> ShrinkReport:
    """Write `src` to `dst` without the bytes that no tensor reaches. All other loss is opt-in.

    The new file is read back and compared with the source before it takes its name.

    Args:
        dst: May be `src` itself. Only a dry run can do without it.
        drop, only: Shell patterns over the paths to leave out, or to keep.
        drop_scratch: Empty the work buffers that modules keep between calls.
        drop_optimizer: Leave out optimizer state, so that training cannot resume.
        dedupe: Tie large weights that are equal.
        dtype: A floating-point type for the weights. Also "PATTERN=DTYPE" for whatever the
            pattern names, a list of both kinds, or a mapping from patterns to dtypes.
        force: Replace `dst` if it exists. A lossless shrink replaces `src` without it.
    """
    if dst is None and not dry_run:
        raise UsageError("name the file to write", "To shrink a file in place, give its name twice")
    rules = Rules(dtype)
    drop, only = ([each] if isinstance(each, str) else list(each) for each in (drop, only))
    lossy = bool(drop or only or drop_scratch or drop_optimizer or dedupe or rules)
    destination = None if dst is None else Destination(dst, storage_options)
    options = ReadOptions(storage_options=storage_options)
    with open_document(src, options) as document:
        _require_rewritable(document, dedupe)
        wrapper = None
        if destination:
            in_place = destination.is_part_of(src, document)
            _require_suitable(destination, document, in_place, force or dry_run, lossy)
            wrapper = document.wrapper if in_place else destination.wrapper
        work = _Work(document)
        work.remove("pattern", bool(drop or only), lambda tree: select(tree, drop=drop, only=only))
        work.remove("scratch", drop_scratch, without_scratch)
        work.remove("optimizer", drop_optimizer, without_optimizer)
        casting = cast(work.tree, rules, lua=document.format == "t7", progress=progress)
        tree, tied = _deduplicated(casting.tree, progress) if dedupe else (casting.tree, [])
        draft = _draft(document, tree)
        if tied:
            draft = replace(draft, expected=casting.tree, same_sharing=False)
        size = draft.file.size
        if destination and not dry_run:
            meter = meter_for([draft], progress)
            # Some systems cannot replace a file that is open.
            size = destination.write(draft, meter, wrapper=wrapper, last_use=document.close)
        return ShrinkReport(
            source=document.name,
            destination=destination.name if destination else None,
            source_format=document.format,
            format=draft.format,
            before_bytes=document.stored_bytes,
            after_bytes=size,
            dry_run=dry_run,
            lossless=not (work.dropped or tied or casting.casts),
            unreachable_bytes=_stored(document.tree) - _stored(compact(document.tree)),
            dropped=work.dropped,
            tied=tied,
            cast=casting.casts,
            notes=[*work.notes, *casting.notes, *_notes(document, casting.casts, wrapper, dry_run)],
        )


class _Work:
    """The tree as parts of it are taken away, and the account of them."""

    def __init__(self, document: Document) -> None:
        self.tree = document.tree
        self.dropped: list[Dropped] = []
        self.notes: list[str] = []

    def remove(self, reason: str, wanted: bool, selector: Callable[[Node], Selection]) -> None:
        if not wanted:
            return
        selection = selector(self.tree)
        sizes: dict[object, dict[Node, int]] = {v.child.slot: {} for v in selection.removed}
        inside: list[dict[Node, int] | None] = []
        for visit in walk(self.tree):
            del inside[visit.depth :]
            place = inside[-1] if inside and inside[-1] is not None else sizes.get(visit.child.slot)
            inside.append(place)
            if place is not None and is_tensor(visit.value):
                place[visit.value] = bytes_behind(visit.value)
        for visit in selection.removed:
            found = sizes[visit.child.slot]
            self.dropped.append(Dropped(visit.path, reason, len(found), sum(found.values())))
        if not selection.removed and reason != "pattern":
            self.notes.append(f"It has no {reason} state to drop")
        self.tree = selection.tree
        gone = {_elements(tensor) for found in sizes.values() for tensor in found if tensor.nbytes}
        if same := [path for path, t in tensors_by_path(self.tree).items() if _elements(t) in gone]:
            self.notes.append(f"Some dropped bytes stay, as they are also {listing(same, 3)}")


def _elements(tensor: AnyTensor) -> object:
    return (tensor.storage, tensor.box) if isinstance(tensor, Tensor) else tensor


def _require_rewritable(document: Document, dedupe: bool) -> None:
    if document.format == "torchscript":
        raise UsageError(
            "it is TorchScript, which shrink cannot write",
            "`tensorkeep convert` writes its tensors to a .pt or .safetensors file",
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
    if dedupe and document.format == "safetensors":
        raise UsageError(
            "safetensors cannot tie tensors",
            "Drop one of the copies, or convert the file to .pt and dedupe that",
        )


def _require_suitable(
    destination: Destination, document: Document, in_place: bool, force: bool, lossy: bool
) -> None:
    if in_place and path_of(destination.place) is None:
        raise UsageError(
            "a file object cannot be replaced safely", "To shrink in place, give a path"
        )
    if in_place and (_is_several_files(document) or document.format == "pickle"):
        raise UsageError(
            "the new file would be of another kind, which what reads this one may not expect",
            "Choose another name",
        )
    if in_place and lossy and not force:
        raise UsageError(
            "these options lose data, and this would replace the source",
            "Choose another name, or insist with --force",
        )
    destination.require_free(force or in_place)
    if destination.suffix == ".safetensors" and document.format != "safetensors" and not in_place:
        raise UsageError(
            "shrink does not change a checkpoint to safetensors",
            "Use `tensorkeep convert`",
            file=destination.name,
        )


def _is_several_files(document: Document) -> bool:
    return bool(document.folder) or len({source.name for source in document.sources}) > 1


def _deduplicated(tree: Node, progress: Progress) -> tuple[Node, list[Tied]]:
    tree = compact(tree)
    groups = identical_storages(tree, progress)
    paths = paths_by_storage(tree)
    tied = [
        Tied([path for s in group for path in paths[s]], sum(s.nbytes for s in group[1:]))
        for group in groups
    ]
    return tie(tree, groups), tied


def _draft(document: Document, tree: Node) -> drafts.Draft:
    if document.format == "safetensors":
        return drafts.safetensors_draft(tree, document.metadata)
    if document.format == "t7":
        return drafts.t7_draft(tree)
    return drafts.zip_draft(tree, document.extras, document.reading.protocol)


def _stored(tree: Node) -> int:
    return sum(s.nbytes for s in Table.of(tree).by_storage() if type(s) is not MetaStorage)


def _notes(
    document: Document, casts: list[Cast], wrapper: str | None, dry_run: bool
) -> Iterator[str]:
    if document.format == "t7" and any(each.new == "float16" for each in casts):
        yield "It has half tensors now, which Python's `torchfile` cannot read"
    if wrapper:
        yield f"The size is before {wrapper}" if dry_run else f"It is compressed with {wrapper}"
    elif document.wrapper:
        yield f"The source is compressed with {document.wrapper}, and the new file is not"
    if _is_several_files(document):
        yield "Its files became one. `tensorkeep convert --max-shard-size` writes shards"
    if document.extras:
        yield f"{count_text(len(document.extras), 'extra zip record')} carried over"
