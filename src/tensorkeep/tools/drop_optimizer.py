"""Takes the optimizer state out of one checkpoint of a step, and leaves the rest for its trainer.

A sharded one gets data files under new names, and stays whole until its index is replaced.
"""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack, closing
from itertools import accumulate

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.progress import Meter
from tensorkeep.core.tree.nodes import expect_dict, is_tensor
from tensorkeep.errors import CorruptError, UsageError
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.files.stored import StoredRange
from tensorkeep.files.versions import Version
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.runs import manifest
from tensorkeep.runs.header import DROPPED, SERIAL
from tensorkeep.sharded.dcp import METADATA, Extent, Index, nested, read_flat, sealed
from tensorkeep.sharded.dcp_writer import without_entries
from tensorkeep.tools.rewrite import Rewrite
from tensorkeep.tools.transforms.optimizers import OptimizerState


def from_file(place: str, *, dry_run: bool) -> int:
    """Gives the bytes that this frees."""
    with Rewrite(place, place, force=True, dry_run=dry_run) as job:
        job.keep("prune", drop_optimizer=True)
        job.remove("optimizer", lambda tree: OptimizerState(tree).removed(loadable=True))
        if not job.dropped:
            return 0
        job.write()
        return job.source.stored_bytes - job.nbytes


def from_dcp(place: str, folder: Folder, *, dry_run: bool) -> int:
    """As `from_file`, for the `folder` at `place`."""
    seen = places.version_of(places.child(place, METADATA))
    index, going = _optimizer_entries(folder)
    return _rewrite(place, folder, index, going, seen, dry_run) if going else 0


def _optimizer_entries(folder: Folder) -> tuple[Index, set[str]]:
    document, index = read_flat(folder, [METADATA], ReadOptions())
    with document:
        document.check()
        flat = expect_dict(document.tree)
        tree = nested(flat, index.planner_data, document.reading.budget)
        state = {visit.value for visit in OptimizerState(tree).going(loadable=True)}
    going = {name for name, node in flat.items() if is_tensor(node) and node in state}
    # A step count that is no tensor would make an optimizer look for the rest.
    counts = {f"{name.rpartition('.')[0]}.step" for name in going if ".state." in f".{name}"}
    return index, going | (counts & flat.keys())


def _rewrite(
    place: str, folder: Folder, index: Index, going: set[str], seen: Version | None, dry_run: bool
) -> int:
    changed = {extent.file for extent, name in index.stored.items() if name in going}
    staying: dict[str, list[Extent]] = defaultdict(list)
    for extent, name in sorted(index.stored.items()):
        if extent.file in changed and name not in going:
            staying[extent.file].append(extent)
    if any("/" in name for name in changed):
        raise UsageError("its index names files in other folders")
    token = secrets.token_hex(8)
    new = {old: f"__{number}_{token}.distcp" for number, old in enumerate(staying)}
    # A Checkpointer restores by a list of its entries, so it is told which are gone.
    record = ZipFile.of(tuple(sorted(going))) if SERIAL in index.entries else None
    added = {DROPPED: Extent(f"__{len(new)}_{token}.distcp", 0, record.size)} if record else {}
    written = [*new.values(), *(extent.file for extent in added.values())]
    moved: dict[Extent, Extent] = {}
    for old, extents in staying.items():
        for extent, end in zip(extents, accumulate(e.length for e in extents), strict=True):
            moved[extent] = extent._replace(file=new[old], offset=end - extent.length)
    with closing(folder.open(METADATA)) as source:
        data = without_entries(source.read(0, source.size), going, moved, added)
    data = sealed(data) if index.is_sealed else data
    before = sum(file.size for file in folder.entries() if file.name in {*changed, METADATA})
    freed = before - len(data) - sum(extent.length for extent in (*moved, *added.values()))
    if dry_run:
        return freed
    replaced = [places.child(place, name) for name in changed]
    versions = list(map(places.version_of, replaced))  # stock saves under the same names again
    paths = [places.child(place, name) for name in (*written, METADATA)]
    with manifest.changing([*paths, *replaced]):
        with ExitStack() as undo:
            for path in paths[:-1]:
                undo.callback(places.remove, path)
            meter = Meter(sum(extent.length for extent in moved), "writing")
            for old, name in new.items():
                _copy(place, folder, staying[old], name, meter)
            if record:
                with places.open_sink(paths[-2], durable=True, replaces=replaced) as sink:
                    record.write(sink)
            undo.pop_all()  # since a commit that fails late may have taken effect
        with places.open_sink(paths[-1], durable=True, expected=seen) as sink:
            sink.write(memoryview(data))
        for path, version in zip(replaced, versions, strict=True):
            places.remove(path, expected=version)
    return freed


def _copy(place: str, folder: Folder, extents: Collection[Extent], name: str, meter: Meter) -> None:
    """Write extents of one file end to end into a new one, and read that back."""
    (old,), size, crc = {extent.file for extent in extents}, 0, 0
    path, replaces = places.child(place, name), [places.child(place, old)]
    with (
        closing(folder.open(old)) as source,
        places.open_sink(path, durable=True, replaces=replaces) as sink,
    ):
        for extent in extents:
            for chunk in StoredRange(source, extent.offset, extent.length).chunks():
                crc = crc32(chunk, crc)
                sink.write(chunk)
            size += extent.length
            meter.advance(extent.length)
    with closing(places.open_source(path)) as source:
        if source.size != size:
            raise CorruptError(f"{name!r} does not read back as it was written")
        StoredRange(source, 0, size, crc=crc).verify()
