"""What goes into an archive, given what it holds already."""

from __future__ import annotations

from collections import ChainMap
from contextlib import closing, suppress
from dataclasses import dataclass, field

from tensorkeep.archiving.coder import Coder
from tensorkeep.archiving.comparison import Comparison, compare
from tensorkeep.archiving.order import series_of, step_order
from tensorkeep.archiving.originals import Original, Originals
from tensorkeep.archiving.streams import divide
from tensorkeep.archiving.tensors import WORTH_OPENING, TensorFinder
from tensorkeep.archiving.tka.archive import TkaArchive
from tensorkeep.archiving.tka.contents import Contents
from tensorkeep.archiving.tka.file_map import FileMap
from tensorkeep.archiving.tka.listing import Item, backup_name
from tensorkeep.core.progress import Meter
from tensorkeep.errors import CorruptError, UsageError
from tensorkeep.files.sources import Source


@dataclass
class Additions:
    to_code: list[Original] = field(default_factory=list)  # by step
    to_list: list[Item] = field(default_factory=list)  # which need no new chunks
    new_files: list[str] = field(default_factory=list)  # with the empty ones
    present: list[str] = field(default_factory=list)  # files that were found to be there already
    backups: dict[str, str] = field(default_factory=dict)  # the new name of an earlier version

    @classmethod
    def of(cls, originals: Originals, old: Contents | None, force: bool, meter: Meter) -> Additions:
        """With `force`, a file that has changed replaces its earlier version."""
        additions, items = cls(), old.items if old else {}
        found = Comparison(set(), {})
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
            elif before and before.map and not force and _is_spare(before, now, found):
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


def _comparable(originals: Originals, old: Contents) -> list[Item]:
    """The archived files that an original of the same name may equal, or have grown from."""
    pairs = ((old.items.get(name), each.item) for name, each in originals.by_name.items())
    return [a for a, b in pairs if a and a.is_file and b.is_file and a.size <= b.size]


def _is_spare(before: Item, now: Item, found: Comparison) -> bool:
    """Whether the new version holds all of the old, as a log does, or mends a damaged copy."""
    if before.name in found.damaged:
        return (before.size, before.mtime_ns) == (now.size, now.mtime_ns)
    return before.name in found.equal


def introduce(old: Contents, names: list[str], coder: Coder) -> None:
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
