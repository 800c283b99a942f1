"""A step's manifest: its files, with checksums for the tensor files that have none of their own."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from zlib_ng.zlib_ng import crc32

from tensorkeep.errors import CorruptError, UsageError, about, listing
from tensorkeep.files import places
from tensorkeep.files.folders import Entry, Folder, files_below
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats.catalog import ZIP, head_of
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.wrong_files import is_named_as_checkpoint

NAME = "tensorkeep-manifest.json"
_VERSION = 1
_DEEPEST = 2  # folders between a step and a file of it that a command may change
_ADVICE = f"Fetch it again. If it was changed on purpose, delete {NAME}"
Files = dict[str, dict[str, Any]]  # by path: "size" for a tensor file, and perhaps "crc32"


def holds_tensors(path: str) -> bool:
    """By its name. People do not edit these."""
    is_ours = is_named_as_checkpoint(path) or path.endswith((".distcp", ".metadata", ".pkl"))
    return is_ours and not path.endswith(".json")


def write(step: str) -> None:
    """Describe a folder as it is now."""
    with _folder(step) as folder:
        paths = [file.name for file in files_below(folder) if file.name != NAME]
        _store(step, {path: _described(folder, path) for path in paths})


def read(folder: Folder) -> Files:
    with closing(folder.open(NAME)) as source, about(source.name):
        manifest = read_json(source, 0, source.size, "manifest")
        version, files = manifest.get("version"), manifest.get("files")
        if type(version) is int and version > _VERSION:
            raise UsageError("a newer tensorkeep wrote this manifest", "Upgrade to check its step")
        if not (isinstance(files, dict) and all(type(each) is dict for each in files.values())):
            raise CorruptError("it does not list the files of its step", _ADVICE)
        return files


def check_sizes(listed: Files, found: Iterable[Entry]) -> None:
    sizes = {file.name: file.size for file in found}
    expected = {path: facts["size"] for path, facts in listed.items() if "size" in facts}
    if absent := [path for path in expected if path not in sizes]:
        raise CorruptError(f"it lacks {listing(absent, 3)}, which its manifest lists", _ADVICE)
    for path, size in expected.items():
        if sizes[path] != size:
            raise CorruptError(f"{path!r} has {sizes[path]:,} bytes, and had {size}", _ADVICE)


def check_contents(listed: Files, folder: Folder) -> None:
    for path, facts in listed.items():
        if "crc32" in facts:
            with closing(folder.open(path)) as source:
                if (found := _checksum(source)) != facts["crc32"]:
                    cause = f"{path!r} has CRC-32 {found}, but its manifest has {facts['crc32']}"
                    raise CorruptError(cause, _ADVICE)


@contextmanager
def changing(places_of_files: Iterable[str], *, deleting: bool = False) -> Iterator[None]:
    """Keep the manifest of their step true while these files are replaced, made or deleted.

    They are unlisted meanwhile, so that a kill leaves no false alarm. A file that does not match
    is refused first, since its replacement would get a checksum that vouches for the damage.
    """
    by_step: dict[str, list[str]] = {}
    for step, path in filter(None, map(_in_step, places_of_files)):
        by_step.setdefault(step, []).append(path)
    others: dict[str, Files] = {}
    for step, paths in by_step.items():
        with _folder(step) as folder, about(folder.name):
            listed = read(folder)
            if not deleting:
                check_contents({path: listed[path] for path in paths if path in listed}, folder)
        others[step] = {path: facts for path, facts in listed.items() if path not in paths}
    for step, listed in others.items():
        _store(step, listed)
    try:
        yield
    finally:
        for step, listed in others.items():
            with _folder(step) as folder:
                for path in by_step[step]:
                    with suppress(FileNotFoundError):
                        listed[path] = _described(folder, path)
            _store(step, listed)


def _in_step(place: str) -> tuple[str, str] | None:
    """The folder above a file that has a manifest, and the file's path from there."""
    folder, path = places.absolute(place), ""
    for _ in range(_DEEPEST + 1):
        path = posixpath.join(places.base_name(folder), path).rstrip("/")
        folder = places.parent(folder)
        with suppress(PermissionError):  # the job may have no rights above its own prefix
            if places.exists(places.child(folder, NAME)):
                return folder, path
    return None


def _folder(step: str) -> Folder:
    if (folder := places.open_folder(step)) is None:
        raise UsageError("it is no folder", file=places.name_of(step))
    return folder


def _described(folder: Folder, path: str) -> dict[str, Any]:
    with closing(folder.open(path)) as source:
        if not holds_tensors(path):
            return {}
        if ZIP.matches(head_of(source), source):
            return {"size": source.size}
        return {"size": source.size, "crc32": _checksum(source)}


def _checksum(source: Source) -> str:
    crc = 0
    for chunk in StoredRange(source, 0, source.size).chunks():
        crc = crc32(chunk, crc)
    return f"{crc:08x}"


def _store(step: str, files: Files) -> None:
    text = json.dumps({"version": _VERSION, "files": files}, indent=1, sort_keys=True)
    with places.open_sink(places.child(step, NAME), durable=True) as sink:
        sink.write(memoryview(f"{text}\n".encode()))
