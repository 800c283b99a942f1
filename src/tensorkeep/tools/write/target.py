"""What a destination stands for: one file, a set of shards, or the folder of a model."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from tensorkeep.core.progress import Meter
from tensorkeep.core.tree.nodes import Node, expect_dict
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.errors import TensorkeepError, UsageError, listing
from tensorkeep.files import places, system
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place
from tensorkeep.files.versions import Version
from tensorkeep.formats import shards
from tensorkeep.formats.catalog import DCP, SAFETENSORS, ZIP, Format
from tensorkeep.formats.shards import CONFIG
from tensorkeep.runs import manifest
from tensorkeep.tools.write.destination import Destination, Draft
from tensorkeep.tools.write.model_folder import (
    PIPELINE,
    TRANSFORMERS,
    ModelFolder,
    Part,
    library_named,
    main_dtype,
    variant_in,
)
from tensorkeep.tools.write.shards import DcpSet, Shard, ShardSet, sizes_of

_FORMATS = {"pt": ZIP, "safetensors": SAFETENSORS, "dcp": DCP}  # as `--to` spells them


class NewWeights(NamedTuple):
    """The new weights of one part."""

    part: Part
    drafts: Sequence[Draft]  # several hold flat tensors
    is_cast: bool


class Target:
    """Make it before the source is opened. It replaces only the files that were there then."""

    def __init__(self, dst: Place, to: str | None, sharded: bool, force: bool) -> None:
        if to is not None and to not in _FORMATS:
            raise UsageError(f"the format to convert to is {listing(_FORMATS)}, not {to!r}")
        self.file = Destination(dst)
        self._path = self.file.path
        self._asked, self._sharded, self._force = _FORMATS.get(to or ""), sharded, force
        if sharded and (self._path is None or self.file.codec):
            cause = "shards need a path or URL, and cannot be compressed"
            raise UsageError(cause, file=self.file.name)
        if self._asked is DCP and (sharded or self._path is None or self.file.is_named_as_file):
            cause = "a distributed checkpoint needs the name of a folder, and has no size of shards"
            raise UsageError(cause, file=self.file.name)
        self.is_folder = self._path is not None and bool(
            self._path.endswith(("/", os.sep))
            or self._asked is DCP
            or (sharded and not self.file.format)
            or places.open_folder(self._path)
        )
        self._seen = {"": self._versions("")} if self.is_folder or sharded else {}
        self._sets: dict[str, ShardSet | DcpSet] = {}
        self._shadows: list[str] = []  # old files that loaders would prefer to the new ones
        self._companions: dict[str, tuple[Destination, bytes, str]] = {}
        self.notes: list[str] = []
        self.in_place = False  # whether the source is what it replaces

    def fit(self, src: Place, model: ModelFolder) -> None:
        """Learn what is written. For a model's folder, a new name without a suffix is a folder."""
        if self._path and not (self.is_folder or self._asked or self.file.is_named_as_file):
            self.is_folder = model.is_laid_out and not places.exists(self._path)
        if self.is_folder:
            self.in_place = self.is_source(model.folder)
        else:
            self.in_place = self.file.is_part_of(src, model.document)
        for part in model.parts if self.is_folder else ():
            if part.path not in self._seen:
                self._seen[part.path] = self._versions(part.path)

    def asked_format(self, for_folder: Format) -> Format:
        """The one to convert to. A folder's name asks for none, and so gets `for_folder`."""
        asked, named = self._asked, self.file.format
        if self.is_folder:
            return asked or for_folder
        if asked and named and asked is not named:
            cause = f"loaders go by this name, and would not expect {asked.title}"
            raise UsageError(cause, file=self.file.name)
        if chosen := asked or named:
            return chosen
        raise UsageError(
            "the name does not say which format to write",
            "End it in .pt or .safetensors, or in / for a folder. `convert` also takes --to",
            file=self.file.name,
        )

    def claim(self, model: ModelFolder, part: Part, format: Format, *, replace: bool) -> str:
        """Raise unless the weights of `part` may go here. Gives the name of their file."""
        replace |= self._force
        if not (self.is_folder or self._sharded):
            self.file.require_free(replace)
            return self.file.name
        at = self._at(part.path)
        if format is DCP:
            self._sets[part.path] = DcpSet(at)
        else:
            name = self._name_in_folder(model, part, format) if self.is_folder else self._base_name
            self._sets[part.path] = ShardSet(at, name, self._seen[part.path])
        weights = self._sets[part.path]
        if not replace and (old := weights.existing()):
            raise UsageError(
                f"it already holds {listing(old, 3)}",
                "Choose another place, or let --force replace those weights",
                file=places.name_of(at),
            )
        return places.name_of(places.child(at, weights.name))

    def dcp_draft(self, part: Part, tree: Node) -> Draft:
        weights = self._sets[part.path]
        assert isinstance(weights, DcpSet)
        return weights.draft(tree)

    def plan(self, model: ModelFolder, outputs: Sequence[NewWeights]) -> list[str]:
        """Settle what else changes in the folder. Gives the companions that will be written."""
        new = ModelFolder([], dict(model.companions) if self.is_folder else {})
        for part, drafts, is_cast in outputs if self._path else ():
            weights, tree = self._sets.get(part.path), [draft.expected for draft in drafts]
            name = weights.name if weights else self._base_name
            dtype = main_dtype(tree)
            dtype = dtype if is_cast or dtype != main_dtype(part.document.tree) else None
            if self.is_folder:
                self._find_shadows(part, name, is_changed=bool(dtype) or not _is_all(part, drafts))
            # A config that is there already has to be true of the new weights too.
            if self.is_folder or (dtype and library_named(name) and self._would_load(name)):
                for file, content in self._model(part).companions.items():
                    new.companions.setdefault(posixpath.join(part.path, file), content)
            head = weights.planned(len(drafts))[-1] if weights else name
            new.record(Part(part.path, part.document, name), head, dtype)
        clashes = []
        for path, content in new.companions.items():
            destination = Destination(self._at(path))
            if (old := self._content(path)) != content:
                self._companions[path] = destination, content, model.originals.get(path, "")
                if self.is_folder and old not in (None, model.companions.get(path, old)):
                    clashes.append(path)
        if clashes and not self._force:
            raise UsageError(
                f"it already holds another {listing(clashes, 3)}",
                "Choose another place, or let --force replace that",
                file=self.file.name,
            )
        for path in new.outdated_by(self._companions) if self.is_folder else ():
            if self._content(path) is not None:
                self._add_shadows(self._at(posixpath.dirname(path)), [posixpath.basename(path)])
        return list(self._companions)

    def planned(self, outputs: Sequence[NewWeights]) -> list[str]:
        """The names of the weights' files, each index after its shards."""
        return list(map(places.name_of, self._places(outputs))) or [self.file.name]

    def write(
        self, outputs: Sequence[NewWeights], last_use: Callable[[], None], sources: Sequence[str]
    ) -> int:
        """All files are written and read back before the first takes its name. Gives the size.

        `last_use` is called once the local `sources` are no longer needed.
        """
        size = sum(draft.file.size for output in outputs for draft in output.drafts)
        meter = Meter(2 * size, "writing and checking")
        with ExitStack() as commits:  # in reverse, so a new folder gets its configs last
            commits.enter_context(
                manifest.changing(self._changing(outputs), deleting=not self.in_place)
            )
            commits.push(lambda failure, *_: None if failure else self._remove_shadows())
            paths = [*self._sets, *map(posixpath.dirname, self._companions)]
            for path in sorted(set(paths)):
                commits.enter_context(_made(self._at(path)))
            for destination, content, original in self._companions.values():
                commits.enter_context(destination.sink([original])).write(memoryview(content))
            for part, drafts, _ in outputs:
                writers = [partial(_writing, draft, meter, sources) for draft in drafts]
                if weights := self._sets.get(part.path):
                    sizes = (
                        sizes_of(expect_dict(draft.expected)) if len(drafts) > 1 else {}
                        for draft in drafts
                    )
                    commits.enter_context(weights.replacing(list(map(Shard, sizes, writers))))
                else:
                    size = commits.enter_context(writers[0](self.file, ()))
            last_use()
        return size

    def is_source(self, folder: Folder | None) -> bool:
        if not (folder and self.is_folder and self._path):
            return False
        if places.is_remote(self._path):
            return folder.name.rstrip("/") == self.file.name.rstrip("/")
        return places.same_file(folder.name, self._path)

    def _places(self, outputs: Sequence[NewWeights]) -> list[str]:
        return [
            self._at(part.path, name)
            for part, drafts, _ in (outputs if self._sets else ())
            for name in self._sets[part.path].planned(len(drafts))
        ]

    def _changing(self, outputs: Sequence[NewWeights]) -> list[str]:
        """The files of weights that are replaced, and those that take their place."""
        old = [self._at(path, n) for path, each in self._sets.items() for n in each.existing()]
        old += [self._path] if self._path and not self._sets and self.file.existed else []
        old += self._shadows
        return sorted({*old, *self._places(outputs)}) if old else []

    def _remove_shadows(self) -> None:
        for place in self._shadows:
            places.remove(place)

    def _name_in_folder(self, model: ModelFolder, part: Part, format: Format) -> str:
        """Weights that come without a config take the name of those that they replace."""
        there = self._model(part)
        ours, theirs = model.library_of(part), library_named(there.parts[0].name)
        is_bare = ours in (None, TRANSFORMERS) and not model.config(part.path)
        other = theirs.title if theirs and theirs is not ours and not is_bare else None
        if PIPELINE not in model.companions and self._content(PIPELINE) is not None:
            other = "a pipeline"
        if other and not self.in_place:
            raise UsageError(
                f"it holds another kind of model, for {other}, which loaders would still read",
                "Choose another place",
                file=places.name_of(self._at(part.path)),
            )
        if is_bare and there.library_of(there.parts[0]):
            return there.file_name(there.parts[0], format)
        return model.file_name(part, format)

    def _find_shadows(self, part: Part, name: str, *, is_changed: bool) -> None:
        """Deal with old weights that the library would load first, as safetensors before .bin."""
        if (library := library_named(name)) is None:
            return
        at, seen = self._at(part.path), self._seen[part.path]
        variants = dict.fromkeys(("", variant_in(name)))
        order = [library.file_name(f, variant) for variant in variants for f in (SAFETENSORS, ZIP)]
        before = order[: order.index(name)] if name in order else []
        old = [file for each in before for file in ShardSet(at, each, seen).existing()]
        read = {source.name for source in part.document.sources}
        if old and not is_changed and places.name_of(places.child(at, old[0])) in read:
            self.notes.append(f"The folder also holds {old[0]!r}, which loaders will read instead")
        elif old:
            self._add_shadows(at, old)
        gone = {*old, *self._sets[part.path].existing()}
        stale = [each for each in seen if each not in gone and library_named(each) is library]
        if stale and not (read & {places.name_of(places.child(at, each)) for each in stale}):
            self.notes.append(f"Older weights stay in {places.name_of(at)}: {listing(stale, 3)}")

    def _add_shadows(self, folder: str, names: list[str]) -> None:
        if not self._force:
            raise UsageError(
                f"it holds {names[0]!r}, which loaders would read in place of the new files",
                "Choose another place, or let --force delete that",
                file=places.name_of(folder),
            )
        self._shadows += [places.child(folder, name) for name in names]
        self.notes.append(f"Loaders would prefer {listing(names, 3)}, so that is deleted")

    def _model(self, part: Part) -> ModelFolder:
        """What the destination holds for `part`: the name of its weights, and its config."""
        old = (library_named(shards.indexed_name(name)) for name in self._seen.get(part.path, ()))
        name = next((library.file_name(SAFETENSORS) for library in old if library), "")
        config = self._content(part.path, CONFIG)
        return ModelFolder([Part("", part.document, name)], {CONFIG: config} if config else {})

    def _would_load(self, name: str) -> bool:
        """Whether the one new file is that which its folder stands for."""
        folder = places.open_folder(self._at())
        with suppress(TensorkeepError, PermissionError):
            return bool(folder and shards.choose(folder, [*{*folder.names(), name}]) == name)
        return False

    @property
    def _base_name(self) -> str:
        return places.base_name(self._path or "")

    def _at(self, *paths: str) -> str:
        assert self._path is not None
        place = self._path if self.is_folder else places.sibling(self._path, "") or "."
        for step in filter(None, "/".join(paths).split("/")):
            place = places.child(place, step)
        return place

    def _content(self, *paths: str) -> bytes | None:
        absent = (FileNotFoundError, NotADirectoryError, PermissionError)
        with suppress(*absent), closing(places.open_source(self._at(*paths))) as source:
            return source.read(0, source.size)
        return None

    def _versions(self, path: str) -> dict[str, Version | None]:
        """Of the files that new weights could replace."""
        folder = places.open_folder(self._at(path))
        own = () if self.is_folder else os.path.splitext(self._base_name)[0]
        marks = (".safetensors", ".bin")
        return {
            name: places.version_of(self._at(path, name))
            for name in (folder.names() if folder else ())
            if name.startswith(own) or (self.is_folder and any(mark in name for mark in marks))
        }


@contextmanager
def _writing(
    draft: Draft, meter: Meter, sources: Sequence[str], to: Destination, replaces: Sequence[str]
) -> Iterator[int]:
    with to.sink(sources, replaces) as sink:
        yield to.fill(sink, draft, meter)


def _is_all(part: Part, drafts: Sequence[Draft]) -> bool:
    names = {name for draft in drafts for name in tensors_by_path(draft.expected)}
    return names == tensors_by_path(part.document.tree).keys()


@contextmanager
def _made(folder: str) -> Iterator[None]:
    """Make `folder`. After a failure, take away what was made and is still empty."""
    missing, path = [], os.path.abspath(folder)
    while not places.is_remote(folder) and not os.path.exists(path):
        missing.append(path)
        path = os.path.dirname(path)
    try:
        places.make_folder(folder)
        yield
    except BaseException:
        for path in missing:
            with suppress(OSError):
                system.remove_empty_folder(path)
        raise
