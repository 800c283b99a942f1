"""`shrink`: the same checkpoint in fewer bytes, and on request a part of it in fewer still."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from tensorkeep.analysis.duplicates import identical_storages, tie
from tensorkeep.core.compaction import compact
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, count_text, section, share_text, size_text
from tensorkeep.core.tensors.storage import MetaStorage
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.core.tree.paths import paths_by_storage
from tensorkeep.core.tree.scratch import without_scratch
from tensorkeep.core.tree.selection import Patterns, select
from tensorkeep.errors import UsageError
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.tools.rewrite import Dropped, Rewrite, RewriteReport, dropped_lines
from tensorkeep.tools.transforms.dtypes import Cast, Rules, cast_lines
from tensorkeep.tools.transforms.optimizers import Kept, OptimizerState, kept_lines


@dataclass(frozen=True)
class Tied:
    paths: list[str]
    """Tensors that were equal copies, and are now one."""
    bytes: int


@dataclass(frozen=True, repr=False)
class ShrinkReport(RewriteReport):
    source: str
    destination: str | None
    source_format: str
    before_bytes: int
    after_bytes: int
    lossless: bool
    """Whether nothing was dropped, tied or cast."""
    unreachable_bytes: int
    """Stored in the source, and reached by none of its tensors."""
    dropped: list[Dropped]
    tied: list[Tied]
    cast: list[Cast]
    kept: list[Kept] = field(default_factory=list)
    """What `drop_optimizer` left, since it may be the only copy of some weights."""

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
        yield from dropped_lines(self.dropped)
        yield from kept_lines(self.kept)
        tied = "Tied equal tensors. They now share memory, so changing one changes the others"
        yield from section(
            tied, [(size_text(t.bytes), " = ".join(t.paths)) for t in self.tied], "><"
        )
        yield from cast_lines(self.cast)
        if self.lossless:
            whose = " of the model" if self.left_behind else ""
            yield Line(f"Lossless: every tensor and value{whose} is kept", "good")
        yield from super()._lines()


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
        dst: A file, or a folder for a model's folder. May be `src` itself.
            Only a dry run can do without it.
        drop, only: Shell patterns over the paths to leave out, or to keep.
        drop_scratch: Empty the work buffers that modules keep between calls.
        drop_optimizer: Leave out optimizer state, so that training cannot resume. Master weights
            stay, and are listed in `kept`, unless the file has the same weights elsewhere.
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
    src, dst = resolve(src, storage_options), resolve(dst, storage_options)
    with reporting(progress), Rewrite(src, dst, force=force, dry_run=dry_run) as job:
        document = job.source
        job.keep("shrink", lossy=lossy, drop_optimizer=drop_optimizer)
        for format in (each for each in job.formats if dedupe and not each.holds_ties):
            raise UsageError(
                f"{format.title} cannot tie tensors",
                "Drop one of the copies, or convert the file to .pt and dedupe that",
            )
        if drop or only:
            job.remove("pattern", partial(select, drop=drop, only=only))
        if drop_scratch:
            job.remove("scratch", without_scratch)
        optimizers = OptimizerState(job.tree) if drop_optimizer else None
        if optimizers:
            job.remove("optimizer", lambda _: optimizers.removed())
        job.cast(rules)
        untied = job.tree
        job.tree, tied = _deduplicated(untied) if dedupe else (untied, [])
        job.notes += _notes(job, dry_run)
        unreachable = _stored(document.tree) - _stored(compact(document.tree, zero_gaps=False))
        return ShrinkReport(
            **vars(job.write(untied=untied if tied else None)),
            source=document.name,
            destination=job.destination,
            source_format=document.format.name,
            before_bytes=document.stored_bytes,
            after_bytes=job.nbytes,
            lossless=not (job.dropped or tied or job.casts),
            unreachable_bytes=unreachable,
            dropped=job.dropped,
            tied=tied,
            cast=job.casts,
            kept=optimizers.kept() if optimizers else [],
        )


def _deduplicated(tree: Node) -> tuple[Node, list[Tied]]:
    tree = compact(tree)
    groups = identical_storages(tree)
    paths = paths_by_storage(tree)
    tied = [
        Tied([path for s in group for path in paths[s]], sum(s.nbytes for s in group[1:]))
        for group in groups
    ]
    return tie(tree, groups), tied


def _stored(tree: Node) -> int:
    return sum(s.nbytes for s in Table.of(tree).by_storage() if type(s) is not MetaStorage)


def _notes(job: Rewrite, dry_run: bool) -> Iterator[str]:
    document, casts = job.source, job.casts
    codec = job.target.file.codec if job.target else None
    if document.format.language == "lua" and any(each.new == "float16" for each in casts):
        yield "It has half tensors now, which Python's `torchfile` cannot read"
    if codec:
        yield ("The size is before " if dry_run else "It is compressed with ") + codec.name
    elif document.codec:
        yield f"The source is compressed with {document.codec.name}, and the new file is not"
    if document.is_several_files and not job.keeps_layout:
        yield "Its files became one. `tensorkeep convert --max-shard-size` writes shards"
    if document.extras:
        yield f"{count_text(len(document.extras), 'extra zip record')} carried over"
