"""`archive`: stores a folder in one file, from which every byte can be had again."""

from __future__ import annotations

import errno
import os
import tempfile
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkeep.archiving.coder import Coder, series_of, step_order
from tensorkeep.archiving.decoding import ReadBack, checksum_of, compare
from tensorkeep.archiving.originals import (
    CHANGED_SINCE,
    GrowingFile,
    Original,
    Originals,
    remove_originals,
)
from tensorkeep.archiving.selection import OlderSteps, exclusions
from tensorkeep.archiving.streams import WORTH_OPENING, TensorFinder, divide
from tensorkeep.archiving.tka.archive import TkaArchive, healed_text
from tensorkeep.archiving.tka.chunks import FileMap
from tensorkeep.archiving.tka.contents import (
    ArchiveWriter,
    Item,
    TkaContents,
    backup_name,
    is_archive,
    open_contents,
)
from tensorkeep.core.progress import Meter, Progress, reporting
from tensorkeep.core.report import (
    DRY_RUN,
    Line,
    Report,
    count_text,
    left_unchanged,
    note_lines,
    share_text,
    size_text,
    table,
)
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import CorruptError, UnsavableError, UsageError, about, listing
from tensorkeep.files import places, system
from tensorkeep.files.folders import Folder
from tensorkeep.files.pipeline import Pipeline
from tensorkeep.files.places import Path, Place, StorageOptions, resolve
from tensorkeep.files.sinks import DescriptorSink, FileSink
from tensorkeep.files.sources import FileSource, Source
from tensorkeep.interop.paths import open_place
from tensorkeep.runs.names import in_natural_order
from tensorkeep.runs.retention import Policy
from tensorkeep.runs.run import read_run
from tensorkeep.tools.write.destination import Destination

_CHANGED = "it changed or vanished while it was read"


@dataclass(frozen=True, repr=False)
class ArchiveReport(Report):
    folder: str
    archive: str
    files: int
    """In the archive now, with those that it held before."""
    original_bytes: int
    """Of those files."""
    archive_bytes: int
    """After a dry run, this and the two above are of the archive as it was."""
    added: list[str]
    """The files that this call stored."""
    removed: list[str]
    skipped: dict[str, str]
    """What is not in the archive, and why."""
    kept: list[str]
    """Archived, but not removed as asked."""
    why_kept: dict[str, str]
    backups: dict[str, str]
    """For each file that replaced another version, the name that the earlier one now has."""
    complete: bool
    """Whether no file was kept, or skipped for having changed."""
    notes: list[str]
    steps_left: dict[str, str]
    """The steps that `keep_last` has left alone, and why."""
    excluded: list[str]
    dry_run: bool

    def _lines(self) -> Iterator[str | Line]:
        added = count_text(len(self.added), "file")
        removed = count_text(len(self.removed), "original")
        if self.dry_run:
            yield Line(f"{self.archive}: would add {added} and remove {removed}", "heading")
            tops = {name.partition("/")[0] for name in (*self.added, *self.removed)}
            yield from [f"  From {listing(sorted(tops, key=in_natural_order), 20)}"] if tops else ()
        else:
            sizes = f"{size_text(self.original_bytes)} in {size_text(self.archive_bytes)}"
            if self.original_bytes:
                sizes += f" ({share_text(self.archive_bytes, self.original_bytes)})"
            yield Line(f"{self.archive}: {count_text(self.files, 'file')}, {sizes}", "heading")
            if self.added:
                yield Line(f"  Added {added}, and read them back.", "good")
            else:
                yield "  No file was added."
            yield from [f"  Removed {removed}."] if self.removed else ()
        yield from [f"  Excluded {listing(self.excluded, 5)}."] if self.excluded else ()
        rows = [(name, f"not archived: {cause}") for name, cause in self.skipped.items()]
        rows += [(name, f"not removed: {cause}") for name, cause in self.why_kept.items()]
        rows += [(name, f"its earlier version is now {old}") for name, old in self.backups.items()]
        yield from table(rows, "<<")
        left = {name or ".": cause for name, cause in self.steps_left.items()}
        yield from left_unchanged("step", left)
        yield from note_lines(self.notes, "  ")
        yield from [DRY_RUN] if self.dry_run else ()


def archive(
    folder: Path,
    dst: Place,
    *,
    add: bool = False,
    remove: bool = False,
    keep_last: int = 0,
    exclude: str | Iterable[str] = (),
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> ArchiveReport:
    """Store all that is below `folder` in the one file `dst`, losslessly.

    Equal tensors are stored once, and others against the neighbouring checkpoint. The archive is
    decoded and compared with the originals before it is committed, atomically and durably.

    Args:
        folder: It may also be an archive, whose files are then stored anew. That gives a sound
            copy of one that parity had to heal.
        add: Add to `dst` if it exists. Its files stay, and are not coded again. Where a file has
            changed, the earlier version is kept as `NAME.~1~`.
        remove: Then delete each original that is proven to be in the archive and is unchanged.
        keep_last: Take only the steps that have this many finished ones after them, as beside a
            running job. The best, the unfinished and the last that can be resumed are left alone
            too. Files that belong to no step are copied, and never removed.
        exclude: Paths below `folder` to leave alone, or shell patterns for them.
        force: Replace `dst` if it exists. With `add`, keep no earlier versions instead.
    """
    folder, dst = resolve(folder, storage_options), resolve(dst, storage_options)
    Policy(keep_last)  # refuses a wrong number before anything is opened
    staging = ArchiveDestination(dst)
    if not (force or add):
        staging.refuse_to_replace()
    staging.require_free(force or add)
    with reporting(progress), ExitStack() as stack:
        top = stack.enter_context(closing(open_place(folder)))
        _check_request(top, staging, add=add, remove=remove)
        originals = Originals.below(top, staging.path, exclusions(exclude))
        stack.callback(originals.close)
        older = None
        if keep_last:
            run = stack.enter_context(read_run(os.fsdecode(folder), nested=True))
            (older := OlderSteps(run.steps, keep_last)).narrow(originals)
        going = {
            name: each for name, each in originals.by_name.items() if not older or name in older
        }
        stack.enter_context(about(staging.name))
        old = stack.enter_context(staging.old_contents()) if add and staging.existed else None
        sizes = [each.item.size for each in originals.by_name.values()]
        meter = Meter(2 * sum(sizes), "Archiving")  # each is coded and read back
        additions = Additions.of(originals, old, force, meter)
        has_work = additions.to_code or additions.to_list or (remove and going)
        if dry_run or (old and not (has_work or old.frames.healed)):
            items, size = (old.items, old.source.size) if old else ({}, 0)
            stored = _StoredFiles(items, size, [], set())
        else:
            with staging.writing(originals.widest_mode(staging.path), confirm=remove) as file:
                stored = _store(file, originals, additions, old, meter)
        meter.advance(2 * sum(sizes))
    removed, kept = _remove(going, older, additions, stored, dry_run) if remove else ([], {})
    files = [item for item in stored.items.values() if item.is_file]
    return ArchiveReport(
        folder=top.name,
        archive=staging.name,
        files=len(files),
        original_bytes=sum(item.size for item in files),
        archive_bytes=stored.size,
        added=[name for name in additions.new_files if name not in stored.changed],
        removed=removed,
        skipped=dict.fromkeys(stored.changed, _CHANGED) | originals.skipped,
        kept=list(kept),
        why_kept=kept,
        backups=additions.backups,
        complete=not kept and going.keys().isdisjoint(stored.changed),
        notes=list(_notes(originals, old)),
        steps_left=older.staying if older else {},
        excluded=sorted(originals.excluded),
        dry_run=dry_run,
    )


class _StoredFiles(NamedTuple):
    items: dict[str, Item]
    size: int
    changed: list[str]  # while they were read, and so left out
    equal: set[str]  # to their originals, when they were read back


def _check_request(
    top: Folder | Source, staging: ArchiveDestination, *, add: bool, remove: bool
) -> None:
    if isinstance(top, Source) and not is_archive(top):
        raise UsageError("it is not a folder", "Name the folder that holds the run", file=top.name)
    if remove and type(top) is not Folder:
        cause = "only files on a local disk can be removed safely, since a change to them shows"
        raise UsageError(cause, "Archive without --remove, and delete them yourself", file=top.name)
    if (add or remove) and staging.is_stream:
        raise UsageError("--add and --remove need an archive that is a file", file=staging.name)


def _store(
    file: GrowingFile,
    originals: Originals,
    additions: Additions,
    old: TkaContents | None,
    meter: Meter,
) -> _StoredFiles:
    writer = ArchiveWriter(file, file, old)
    writer.record([*additions.to_list, *(each.item for each in additions.to_code)])
    with Pipeline() as pipeline:
        coder, finder = Coder(writer, file, pipeline, meter), TensorFinder(originals.reading)
        if old:
            _introduce(old, [each.item.name for each in additions.to_code], coder)
        for original in additions.to_code:
            coder.add(original, finder)
    writer.finish()
    changed = sorted(coder.changed)
    del coder  # its tables are large, and reading back has its own
    if checksum_of(file) != writer.crc:
        raise _unsound("the disk gives back other bytes than were written")
    names = {each.item.name for each in additions.to_code}.difference(changed)
    equal = _read_back(file, writer.items, names, originals, meter)
    return _StoredFiles(writer.items, file.size, changed, equal)


def _read_back(
    file: Source, items: dict[str, Item], names: set[str], originals: Originals, meter: Meter
) -> set[str]:
    """Gives the files that equal their originals. The others must have changed since."""
    written = TkaContents(file)
    if written.damage or written.items != items:
        raise _unsound(written.damage.cause if written.damage else "its index is wrong")
    found = compare(written, [items[name] for name in names], originals, meter)
    for name in sorted(names - found.equal):
        if name in found.damaged or originals.by_name[name].is_untouched():
            raise _unsound(f"{name!r:.200}: {found.damaged.get(name, 'its bytes differ')}")
    return found.equal


def _unsound(fault: str) -> UnsavableError:
    return UnsavableError(
        f"the archive does not read back as it should ({fault}), so it was discarded and nothing "
        "has changed",
        "Check the disk and the memory of this machine, or report this",
    )


def _remove(
    going: dict[str, Original],
    older: OlderSteps | None,
    additions: Additions,
    stored: _StoredFiles,
    dry_run: bool,
) -> tuple[list[str], dict[str, str]]:
    """The files that were removed, and those that were kept, with the reasons."""
    files = {name for name, each in going.items() if not each.item.is_folder}
    if dry_run:
        reasons = {
            name: reason for name in sorted(files) if (reason := going[name].reason_to_stay())
        }
        return sorted(files.difference(reasons)), reasons
    if older:
        older.plan.sync()
        try:
            older.plan.require_current()
        except UsageError as error:
            return [], dict.fromkeys(sorted(files), error.cause)
    proven = stored.equal.union(additions.present)
    proven.update(name for name, each in going.items() if not each.item.size)
    kept = dict.fromkeys(files.difference(proven, stored.changed), CHANGED_SINCE)
    kept |= remove_originals(each for name, each in going.items() if name in proven)
    return sorted((files & proven).difference(kept)), dict(sorted(kept.items()))


def _notes(originals: Originals, old: TkaContents | None) -> Iterator[str]:
    if old and (healed := healed_text(old)):
        yield f"{healed}, as the archive was added to"
    items = (each.item for each in originals.by_name.values())
    outward = [item.name for item in items if item.is_link and item.target_inside is None]
    if outward:
        yield f"only links are stored for {listing(outward, 4)}, which lead out of the folder"


@dataclass
class Additions:
    to_code: list[Original] = field(default_factory=list)  # by step
    to_list: list[Item] = field(default_factory=list)  # which need no new chunks
    new_files: list[str] = field(default_factory=list)  # with the empty ones
    present: list[str] = field(default_factory=list)  # files that were found to be there already
    backups: dict[str, str] = field(default_factory=dict)  # the new name of an earlier version

    @classmethod
    def of(
        cls, originals: Originals, old: TkaContents | None, force: bool, meter: Meter
    ) -> Additions:
        """With `force`, a file that has changed replaces its earlier version."""
        additions, items = cls(), old.items if old else {}
        found = ReadBack(set(), {})
        if old:
            old.check_expansion(old.items.values())
            found = compare(old, _comparable(originals, old), originals, meter)
        taken = ChainMap[str, object](dict(items), dict(originals.by_name))
        for name, original in originals.by_name.items():
            now, before = original.item, items.get(name)
            if before and before.is_folder and not now.is_folder:
                raise UsageError(
                    f"{name!r:.200} is a folder in the archive, and is not one now",
                    "Rename it, or start another archive",
                )
            is_present = before and name in found.equal and before.size == now.size
            if before and is_present:
                additions.present.append(name)
                now = now._replace(map=before.map)
            elif before and before.map and not force and _needs_no_backup(before, now, found):
                original.may_only_grow = True
            elif before and before.map and not force:
                additions.backups[name] = backup = backup_name(name, taken)
                additions.to_list.append(before._replace(name=backup))
            if now.is_file and not is_present:
                additions.new_files.append(name)
            if now.is_announced:
                additions.to_code.append(original)
            elif now != before:
                additions.to_list.append(now)
        additions.to_code.sort(key=lambda original: step_order(original.item))
        return additions


def _comparable(originals: Originals, old: TkaContents) -> list[Item]:
    """The archived files that an original of the same name may equal, or have grown from."""
    pairs = ((old.items.get(name), each.item) for name, each in originals.by_name.items())
    return [a for a, b in pairs if a and a.is_file and b.is_file and a.size <= b.size]


def _needs_no_backup(before: Item, now: Item, found: ReadBack) -> bool:
    """Whether the new version holds all of the old, as a log does, or mends a damaged copy."""
    if before.name in found.damaged:
        return (before.size, before.mtime_ns) == (now.size, now.mtime_ns)
    return before.name in found.equal


def _introduce(old: TkaContents, names: list[str], coder: Coder) -> None:
    """Tell `coder` of the old chunks, and of the checkpoints that precede the files in `names`."""
    newest: dict[str, Item] = {}
    for item in sorted((item for item in old.items.values() if item.map), key=step_order):
        with suppress(CorruptError):
            coder.know(old.map_of(item))
            if item.size >= WORTH_OPENING:
                newest.update(dict.fromkeys(series_of(item.name), item))
    wanted = {newest[each] for name in names for each in series_of(name) if each in newest}
    archive = TkaArchive(old)
    finder = TensorFinder(lambda name: closing(archive.open(name)))
    for item in sorted(wanted, key=step_order):
        with suppress(CorruptError):
            _introduce_file(item.name, archive.open(item.name), old.map_of(item), finder, coder)


def _introduce_file(
    name: str, file: Source, stored: FileMap, finder: TensorFinder, coder: Coder
) -> None:
    """Divide it as a new file would be, and see which of those chunks the archive has."""
    planned, streams = divide(file, finder.find(name, file))
    for chunk in range(len(planned.chunks)):
        ranges = planned.ranges(chunk)
        if stored.ranges(found := stored.chunk_at(ranges[0][0])) == ranges:
            planned.chunks[chunk] = stored.chunks[found]
    coder.neighbours.take(name, streams)


class ArchiveDestination(Destination):
    """Where an archive is written before it takes effect, and the old one that it may extend."""

    @property
    def is_stream(self) -> bool:
        """Whether it is a file object, a pipe or a device, from which nothing can be had again."""
        if self.path is None:
            return True
        return self.existed and not places.is_remote(self.path) and not os.path.isfile(self.path)

    def refuse_to_replace(self) -> None:
        """The archive that is there may be the only copy of its files."""
        if self.path and self.existed and not self.is_stream:
            with closing(places.open_source(self.place)) as source:
                if is_archive(source):
                    advice = "Add to it with --add, or choose another name"
                    raise UsageError("this archive exists already", advice, file=self.name)

    @contextmanager
    def old_contents(self) -> Iterator[TkaContents]:
        """The archive that is there, locked against others who would add to it."""
        with closing(places.open_source(self.place)) as source:
            if isinstance(source, FileSource) and system.try_lock(source.fd) is False:
                raise self._contended()
            if self.path and places.version_of(self.path) != self.seen:
                raise self._contended()
            contents = open_contents(source)
            if damage := contents.damage:
                advice = "Extract what is intact, and archive that anew"
                raise type(damage)(f"nothing can be added, since {damage.cause}", advice)
            yield contents

    @contextmanager
    def writing(self, widest_mode: int, *, confirm: bool) -> Iterator[GrowingFile]:
        """What is written is committed durably. With `confirm`, an upload is fetched to compare."""
        with ExitStack() as scratch:
            with places.open_sink(
                self.place, durable=True, expected=self.seen, widest_mode=widest_mode
            ) as sink:
                if isinstance(sink, FileSink) and _is_readable(sink):
                    yield GrowingFile(sink, self.name)
                    return
                # An upload or a stream cannot be read back, so it gets a copy of a file that was.
                spool = scratch.enter_context(tempfile.TemporaryFile(prefix="tensorkeep-"))
                yield (draft := GrowingFile(DescriptorSink(spool.fileno()), self.name))
                if not isinstance(sink, FileSink):
                    sink.expect(draft.size)
                for offset in range(0, draft.size, CHUNK):
                    sink.write(memoryview(draft.peek(offset, CHUNK)))
            if confirm:
                self._confirm(draft)

    def _confirm(self, draft: Source) -> None:
        with closing(places.open_source(self.place)) as stored:
            if (stored.size, checksum_of(stored)) != (draft.size, checksum_of(draft)):
                raise UnsavableError(
                    "the store gives back other bytes than were sent, so no original was removed",
                    "Archive the folder again, under another name",
                    file=self.name,
                )

    def _contended(self) -> UsageError:
        cause = "another process is writing this archive, so nothing was changed"
        return UsageError(cause, "Try again when it has finished", file=self.name)


def _is_readable(sink: FileSink) -> bool:
    """A mounted object store shows nothing of a file until it is whole."""
    try:
        system.read_at(sink.fd, memoryview(bytearray(1)), 0)
    except OSError as error:
        if error.errno not in {errno.EBADF, errno.EPERM, errno.EACCES, *system.UNSUPPORTED}:
            raise
        return False
    return True
