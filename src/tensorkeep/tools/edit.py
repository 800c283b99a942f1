"""`edit`: the same checkpoint with other names, other plain values, fewer parts or more."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, count_text, section, size_text
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Table
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.core.tree.selection import Matcher, Patterns, select
from tensorkeep.errors import UsageError, about, listing
from tensorkeep.files import places
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.catalog import SAFETENSORS
from tensorkeep.formats.safetensors import METADATA
from tensorkeep.formats.single_piece import lack_of
from tensorkeep.tools.rewrite import Rewrite, RewriteReport
from tensorkeep.tools.transforms.edits import Changed, Dropped, dropped_lines, graft, set_values
from tensorkeep.tools.transforms.renaming import Renamed, Renames, renamed_lines

IN_METADATA = f"{METADATA}."
Addition = Place | tuple[Place, str]  # a checkpoint, or one with the key of a branch in it


@dataclass(frozen=True)
class Added:
    path: str
    source: str
    key: str
    tensors: int


@dataclass(frozen=True, repr=False)
class EditReport(RewriteReport):
    source: str
    destination: str | None
    file_bytes: int
    dropped: list[Dropped]
    changed: list[Changed]
    renamed: list[Renamed]
    added: list[Added]

    def _lines(self) -> Iterator[str | Line]:
        into = f" into {self.destination}" if self.destination else ""
        facts = f"{self.format}, {size_text(self.file_bytes)}"
        yield Line(
            f"{'Would edit' if self.dry_run else 'Edited'} {self.source}{into} ({facts})", "heading"
        )
        yield from dropped_lines(self.dropped)
        yield from section("Set", [(c.path, f"{c.old} -> {c.new}") for c in self.changed], "<<")
        yield from renamed_lines(self.renamed)
        for each in self.added:
            branch = f"{each.key!r} of " if each.key else ""
            where = repr(each.path) if each.path else "the top"
            yield f"Added {branch}{each.source} at {where}: {count_text(each.tensors, 'tensor')}"
        yield from super()._lines()


def edit(
    src: Place,
    dst: Place | None = None,
    *,
    rename: Renames | None = None,
    set: Mapping[str, object] | None = None,
    drop: Patterns = (),
    add: Mapping[str, Addition] | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> EditReport:
    """Write `src` to `dst` with these edits, without loading it. Classes and ties are kept.

    `drop`, `set` and `rename` use the paths of `src`, and `add` those of the result. The metadata
    of safetensors has paths such as "__metadata__.title", where `set` also adds entries.

    Args:
        dst: A file, or a folder for a model's folder. Only a dry run can do without it.
        rename: New paths for branches or names. A key may also be a compiled regular expression
            over whole paths, with its replacement.
        set: New plain values, by path or by a shell pattern for several.
        drop: Shell patterns over the paths to leave out.
        add: Checkpoints to put at these paths. `(file, key)` or "file#key" is one branch of one.
        force: Replace `dst` if it exists, even if it is `src`.
    """
    drop = [drop] if isinstance(drop, str) else list(drop)
    if not (rename or set or drop or add):
        raise UsageError("there is nothing to do", "Give --rename, --set, --drop or --add")
    src, dst = resolve(src, storage_options), resolve(dst, storage_options)
    with reporting(progress), Rewrite(src, dst, force=force, dry_run=dry_run) as job:
        job.keep("edit")
        drop, values, in_header = _edit_metadata(job, drop, set or {})
        if drop:
            job.remove("pattern", partial(select, drop=drop))
        job.tree, changed = set_values(job.tree, values)
        job.rename(rename or {})
        added = [_add(job, *entry, storage_options) for entry in (add or {}).items()]
        return EditReport(
            **vars(job.write()),
            source=job.source.name,
            destination=job.destination,
            file_bytes=job.nbytes,
            dropped=job.dropped,
            changed=in_header + changed,
            renamed=job.renamed,
            added=added,
        )


def _edit_metadata(
    job: Rewrite, drop: list[str], values: Mapping[str, object]
) -> tuple[list[str], Mapping[str, object], list[Changed]]:
    """Makes the edits that are of the metadata. Gives the other edits, and what it has set."""
    if SAFETENSORS not in (job.source.format, *job.formats):
        return drop, values, []
    patterns = [each for each in drop if f"{each}.".startswith(IN_METADATA)]
    new = {path: value for path, value in values.items() if path.startswith(IN_METADATA)}
    if others := [path for path in new if not isinstance(new[path], str)]:
        raise UsageError(f"{listing(others)} can only be set to text", paths=others)
    documents = {job.source, *(part.document for part in job.model.parts)}
    old = {IN_METADATA + key: text for each in documents for key, text in each.metadata.items()}
    gone = list(filter(matcher := Matcher(patterns), old))
    matcher.require_all_used("drop", old)
    job.dropped += [Dropped(path, "pattern", 0, 0) for path in gone]
    for each in documents if gone or new else ():
        lack = lack_of(each)
        each.metadata = {k: v for k, v in each.metadata.items() if IN_METADATA + k not in gone}
        each.metadata |= {path.removeprefix(IN_METADATA): str(new[path]) for path in new}
        if lack and not lack_of(each):
            raise UsageError(f"only its metadata shows that it is one piece ({lack})", "Keep that")
    return (
        [each for each in drop if each not in patterns],
        {path: value for path, value in values.items() if path not in new},
        [Changed(path, f"{old.get(path)!r:.80}", f"{new[path]!r:.80}") for path in new],
    )


def _add(job: Rewrite, path: str, addition: Addition, options: StorageOptions) -> Added:
    place, key = _place_and_key(resolve(addition, options))
    place = resolve(place, options)
    document, format = job.read(place), job.formats[0]
    with about(document.name):
        part = keys.branch(document.tree, key)
    job.tree, unregistered = graft(job.tree, path, part, flat=not format.holds_trees)
    if unregistered:
        job.notes.append(f"Not added, as no state dict has them: {listing(unregistered)}")
    foreign = Table.of(part).others if document.format.language != format.language else ()
    if foreign and not {*map(id, foreign)}.isdisjoint(map(id, Table.of(job.tree).others)):
        raise UsageError(
            f"its classes would mean something else in {format.title}",
            "Add what `tensorkeep convert` makes of it",
            file=document.name,
        )
    return Added(path, document.name, key, len(tensors_by_path(part)))


def _place_and_key(addition: Addition) -> tuple[Place, str]:
    if isinstance(addition, tuple):
        return addition
    if isinstance(addition, str) and "#" in addition:
        place, _, key = addition.rpartition("#")
        if places.is_remote(addition) or not places.exists(addition):
            return place, key
    return addition, ""
