"""The one pipeline of the commands that write a checkpoint: read, edit, write and check."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from tensorkeep.analysis.damage import doubt_notes, foreign_code_notes
from tensorkeep.core import limits
from tensorkeep.core.report import (
    DRY_RUN,
    Line,
    Report,
    count_text,
    listed,
    note_lines,
    section,
    size_text,
)
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Node, Table, expect_dict, is_tensor
from tensorkeep.core.tree.paths import Visit, tensors_by_path, walk_with
from tensorkeep.core.tree.selection import Selection
from tensorkeep.errors import UsageError, listing
from tensorkeep.files import places
from tensorkeep.files.places import Place
from tensorkeep.formats.catalog import DCP, SAFETENSORS, ZIP, Annex, Format
from tensorkeep.formats.document import DELTA_NOTE, Document, ReadOptions, is_delta, keep_both
from tensorkeep.formats.shards import passes_for_model
from tensorkeep.formats.single_piece import is_named_as_piece, lack_in, lack_of
from tensorkeep.interop.paths import open_folder
from tensorkeep.runs.weights import Weights
from tensorkeep.tools.transforms import dtypes, embeddings, renaming
from tensorkeep.tools.transforms.state_dicts import LeftOut
from tensorkeep.tools.write.conversion import (
    Conversion,
    annex_for,
    format_for,
    left_out_lines,
    lossless_format,
)
from tensorkeep.tools.write.destination import Draft, local_files
from tensorkeep.tools.write.model_folder import ModelFolder, Part, open_model
from tensorkeep.tools.write.shards import as_before, by_size, parse_size
from tensorkeep.tools.write.target import NewWeights, Target
from tensorkeep.values.stream import bytes_behind

Selector = Callable[[Node], Selection]


@dataclass(frozen=True)
class Dropped:
    path: str
    reason: str
    """One of "pattern", "scratch" and "optimizer"."""
    tensors: int
    bytes: int
    """Of those tensors. The file shrinks by less where they shared memory with one that stays."""


def dropped_lines(dropped: list[Dropped]) -> Iterator[str | Line]:
    count = count_text(sum(each.tensors for each in dropped), "tensor")
    rows = [(d.path, size_text(d.bytes) if d.tensors else "", d.reason) for d in dropped]
    return section(f"Dropped, with {count}", rows, "<><")


@dataclass(frozen=True, repr=False, kw_only=True)
class RewriteReport(Report):
    """What every command that writes a checkpoint has to tell."""

    format: str
    files: list[str]
    """The files of the weights, with each index after its shards."""
    dry_run: bool
    copied: list[str]
    """The configs, vocabularies and code that were written beside them."""
    left_behind: list[str]
    """The other files of the source's folder, such as its training state."""
    left_out: list[LeftOut]
    """What the new format cannot carry."""
    notes: list[str]

    def _lines(self) -> Iterator[str | Line]:
        yield from listed("Beside the weights", self.copied, 20)
        yield from listed("Left behind, as no part of the model", self.left_behind, 20)
        yield from left_out_lines(self.left_out)
        yield from note_lines(self.notes)
        yield DRY_RUN if self.dry_run else "Read back and checked"


class Rewrite(ExitStack):
    """Holds the sources open, the tree as it is edited, and the account of those edits.

    Choose the format with `keep`, `convert`, `keep_or_convert` or `use_format`, which refuse a
    destination that is taken. Then change `tree`, and `write`.
    """

    def __init__(
        self,
        src: Place | Document | Weights,
        dst: Place | None,
        *,
        force: bool = False,
        dry_run: bool = False,
        to: str | None = None,
        max_shard_size: int | str | None = None,
        salvage: bool = False,
    ) -> None:
        super().__init__()
        if dst is None and not dry_run:
            raise UsageError("name the file or folder to write", "Or ask for a dry run")
        step, src = (src, src.place) if isinstance(src, Weights) else (None, src)
        self._src = src.name if isinstance(src, Document) else src
        self._force, self._dry_run = force or dry_run, dry_run
        self._most = None if max_shard_size is None else parse_size(max_shard_size)
        self.target = None if dst is None else Target(dst, to, bool(self._most), self._force)
        self._options = ReadOptions(salvage=salvage)
        self._documents: list[Document] = []
        self._claims: list[tuple[Part, Format, str]] = []  # with the name of each one's file
        self._is_flat = False
        self.keeps_shards = True  # or else a sharded model becomes one file
        self.conversion: Conversion | None = None
        self.dropped: list[Dropped] = []
        self.casts: list[dtypes.Cast] = []
        self.renamed: list[renaming.Renamed] = []
        self.notes: list[str] = []
        self.made_from: list[str] = []  # local files: the new one is as private as they are
        self.nbytes = 0  # of the weights' files, once they are drafted
        with ExitStack() as on_failure:
            on_failure.push(self)
            model = self.open(src)
            if step and step.home and (home := open_folder(step.home)):
                model.folder = self.enter_context(home)
            self.take(model)
            on_failure.pop_all()

    @property
    def to_folder(self) -> bool:
        return bool(self.target and self.target.is_folder)

    @property
    def keeps_layout(self) -> bool:
        """Whether each part of a model gets its own file. Otherwise one file gets them all."""
        return self.to_folder or (not self.target and self.model.is_laid_out)

    @property
    def destination(self) -> str | None:
        return self.target.file.name if self.target else None

    @property
    def formats(self) -> list[Format]:
        return [format for _, format, _ in self._claims]

    def take(self, model: ModelFolder) -> None:
        """Write `model` in place of the source. Call this before the format is chosen."""
        self.model, self.source = model, model.document
        self.tree: Node = self.source.tree
        self.record = self.source.record
        if self.target and not self._options.salvage:
            self.target.fit(self._src, model)

    def open(self, src: Place | Document) -> ModelFolder:
        """Open a source, until the new checkpoint is written."""
        if isinstance(src, Document):
            model = ModelFolder([Part("", src)])
        else:
            model = open_model(src, self, self._options)
        model.document.verify_files()
        self._documents.append(model.document)
        self.made_from += local_files(model.document)
        return model

    def read(self, src: Place) -> Document:
        return self.open(src).document

    def keep(self, command: str, *, lossy: bool = True, drop_optimizer: bool = False) -> None:
        """Write the source again as what it is, or refuse. Without loss it may replace itself."""
        self._keep(self._own_formats(command, drop_optimizer), lossy)

    def convert(self, for_folder: Format = SAFETENSORS) -> Conversion:
        """Write the format that the destination asks for, with whatever that can hold."""
        assert self.target
        self.use_format(format := self.target.asked_format(for_folder))
        self.conversion = Conversion(self.source, format)
        for _, _, name in self._claims:
            self._require_whole(name)
        return self.conversion

    def keep_or_convert(self) -> None:
        try:
            formats = self._own_formats("this", drop_optimizer=False)
        except UsageError:
            self.convert()
        else:
            self._keep(formats, lossy=True)

    def use_format(self, format: Format) -> None:
        self._claim([format] * len(self._parts), replace=False)

    def remove(self, reason: str, selector: Selector) -> None:
        self.tree, dropped, notes = _removed(self.tree, reason, selector)
        # "Nothing to drop" is untrue if it was beside the tree, or in another file of the folder.
        is_elsewhere = any(each.reason == reason for each in self.dropped)
        self.notes += notes if dropped or not (is_elsewhere or self.source.passed_over) else []
        self.dropped += dropped

    def cast(self, rules: dtypes.Rules) -> None:
        lua = self.source.format.language == "lua"
        self.tree, casts, notes = dtypes.cast(self.tree, rules, lua=lua)
        self.casts += casts
        self.notes += notes

    def rename(self, renames: renaming.Renames) -> None:
        self.tree, renamed, notes = renaming.rename(self.tree, renames)
        self.renamed += renamed
        self.notes += notes

    def change_config(self, changes: embeddings.Config) -> None:
        """Set entries of the model's config, or say that there is none to set them in."""
        if changes and self.to_folder and self.model.config():
            self.model.edit_config(lambda config: config.update(changes))
            self.notes.append(f"Changed in the config: {listing(changes)}")
        elif changes:
            self.notes.append(f"To load it, a config.json needs {json.dumps(changes):.300}")

    def flatten(self) -> None:
        """Reduce the tree to what the conversion can write, once. `write` calls this too."""
        if self.conversion and not self._is_flat:
            self.tree, self._is_flat = self.conversion.flattened(self.tree, bool(self._most)), True

    def write(
        self, *, annex: Callable[[Annex], Annex] = lambda same: same, untied: Node = None
    ) -> RewriteReport:
        """Each file is read back and compared with its draft before any takes its name.

        Args:
            annex: Changes the metadata and the records of each file.
            untied: The tree before its equal tensors were tied, if that was done.
        """
        self.flatten()
        self._settle_record()
        split = self.model.split if self.keeps_layout else lambda tree: [tree]
        trees = split(self.tree)
        expected = [None] * len(trees) if untied is None else split(untied)
        outputs = [
            self._output(*claim, tree, before, annex)
            for claim, tree, before in zip(self._claims, trees, expected, strict=True)
        ]
        drafts = [draft for output in outputs for draft in output.drafts]
        self.nbytes = sum(draft.file.size for draft in drafts)
        if self.conversion:
            limits.check_expansion(self.source.file_bytes, self.nbytes, "converted, it")
        target = self.target
        copied = target.plan(self.model, outputs) if target else []
        is_copy = target and self.to_folder and not target.in_place
        left_behind = self.model.left_behind() if is_copy else []
        notes = [*self._notes(drafts), *(target.notes if target else ())]
        if target and not self._dry_run:
            self.nbytes = target.write(outputs, self._close_sources, self.made_from)
        left_out = self.conversion.left_out if self.conversion else []
        return RewriteReport(
            format=drafts[0].format.name,
            files=target.planned(outputs) if target else [],
            dry_run=self._dry_run,
            copied=copied,
            left_behind=left_behind,
            left_out=sorted(left_out, key=lambda each: not each.is_tensor),
            notes=notes,
        )

    @property
    def _parts(self) -> list[Part]:
        return self.model.parts if self.keeps_layout else [Part("", self.source)]

    def _own_formats(self, command: str, drop_optimizer: bool) -> list[Format]:
        file = self.target.file if self.target and not self.to_folder else None
        formats = [
            format_for(lossless_format(each, command, drop_optimizer=drop_optimizer), each, file)
            for each in (part.document for part in self._parts)
        ]
        is_model = self.model.is_laid_out or self.source.folder
        if self.target and self.to_folder and not (is_model and {*formats} <= {ZIP, SAFETENSORS}):
            raise UsageError("it is a folder", "Name the file to write", file=self.target.file.name)
        return formats

    def _keep(self, formats: list[Format], lossy: bool) -> None:
        self.settle_unused()
        in_place = bool(self.target and self.target.in_place)
        if self.target and in_place:
            self._require_replaceable(self.target, lossy)
        self._claim(formats, replace=in_place)

    def _require_replaceable(self, target: Target, lossy: bool) -> None:
        """Raise unless the source may be replaced. It then stays compressed as it was."""
        document = self.source
        if target.file.path is None:
            raise UsageError("a file object cannot be replaced safely", "Give its path")
        if document.archive:
            raise UsageError(
                "this would replace the archive by one of the files in it",
                "Choose another name, outside the archive",
            )
        is_model = self.to_folder and all(part.name for part in self.model.parts)
        if not document.format.same_loader or (document.is_several_files and not is_model):
            raise UsageError(
                "the new file would be of another kind, which what reads this one may not expect",
                "Choose another name",
            )
        if lossy and not self._force:
            raise UsageError(
                "this would replace the source, and what it changes could not be had back",
                "Choose another name, or insist with --force",
            )
        target.file.codec = document.codec

    def _claim(self, formats: list[Format], *, replace: bool) -> None:
        place = self.target.file.place if self.target else ""
        if places.path_of(place) is None and places.same_file(self._src, place):
            raise UsageError("a file object cannot be both the source and the destination")
        for part, format in zip(self._parts, formats, strict=True):
            name = self.target and self.target.claim(self.model, part, format, replace=replace)
            self._claims.append((part, format, name or ""))

    def settle_unused(self) -> None:
        """Of what a set's files hold beside its tree, keep the unknown and drop optimizer state."""
        unused = self.source.unused
        for each in unused:
            if each.kind == "optimizer":
                size = sum(storage.nbytes for storage in each.storages)
                self.dropped.append(Dropped(each.path, each.kind, len(each.storages), size))
        others = {
            e.path: e.value for e in unused if e.kind == "other" and e.path not in self.record
        }
        if others:
            self.tree = copy.copy(self.tree) if isinstance(self.tree, dict) else {"tree": self.tree}
            for path, value in others.items():
                keep_both(self.tree, path, value, "unused")
            self.notes.append(f"Its files also hold {listing(others, 4)}, kept under those keys")

    @property
    def holds_record(self) -> bool:
        """Whether the new file can be one for Lightning's `load_from_checkpoint`."""
        return self.formats[0].holds_trees and not (self._most or self.to_folder)

    def _settle_record(self) -> None:
        """Where Lightning's record has no place, a folder still gets the hyperparameters."""
        left_out = self.conversion.left_out if self.conversion else []
        if self.holds_record:
            left_out[:] = [each for each in left_out if each.path[1:-1] not in self.record]
            return
        settings, self.record = self.record.get("hyper_parameters"), {}
        with suppress(TypeError, ValueError):  # they may hold any object
            if settings and self.to_folder:
                self.model.companions["hparams.json"] = json.dumps(settings, indent=2).encode()
                return
        if settings:
            self.notes.append("Lightning's hyperparameters are left out. A .ckpt file keeps them")

    def _output(
        self,
        part: Part,
        format: Format,
        name: str,
        tree: Node,
        untied: Node,
        change: Callable[[Annex], Annex],
    ) -> NewWeights:
        if self.conversion:
            tree, annex = self.conversion.fitted(tree, part.document)
        else:
            annex = annex_for(format, part.document)
        annex = change(annex)
        if name and not (self.conversion or self._options.salvage):
            self._require_whole(name, tree, annex)
        groups: list[list[str]] = []
        library = self.model.library_of(part) if self.to_folder else None
        if self._most and library and not library.reads_shards:
            self.notes.append(f"{library.title} reads no shards, so its weights are one file")
        elif self._most:
            groups = by_size(expect_dict(tree), self._most)
        elif part.homes and self.keeps_shards and isinstance(tree, dict):
            groups = as_before(tree, part)
        if self.target and format is DCP:  # whose loader wants every name of the state dict
            tree = embeddings.with_tied_head(tree, self.model.config(part.path), self.notes)
            drafts = [self.target.dcp_draft(part, tree)]
        elif len(groups) > 1:
            drafts = [
                Draft(format, _only(expect_dict(tree), set(names)), annex) for names in groups
            ]
        elif self.record:
            before = None if untied is None else {**self.record, "state_dict": untied}
            drafts = [Draft(format, {**self.record, "state_dict": tree}, annex, untied=before)]
        else:
            drafts = [Draft(format, tree, annex, untied=untied)]
        inside = f"{part.path}." if part.path else ""
        return NewWeights(part, drafts, any(each.path.startswith(inside) for each in self.casts))

    def _require_whole(self, dst: str, tree: Node = None, annex: Annex | None = None) -> None:
        """Refuse to write a piece as a model, unless `dst` or `tree` shows that it is a piece."""
        for document in () if is_delta(tree) else self._documents:
            if is_delta(document.tree):
                raise UsageError(DELTA_NOTE, file=document.name)
            lack = lack_of(document)
            if not lack and passes_for_model(document.name, dst):
                lack = "its name counts several files"
            if not lack or is_named_as_piece(dst):
                continue
            if not (annex and lack_in(tree, Table.of(tree), annex.metadata)):
                raise UsageError(
                    f"it is one piece of a sharded checkpoint ({lack}), and {dst} would pass for "
                    "the whole",
                    "Name the folder with the files of all ranks. To write just this piece, end "
                    "the new name in .piece.pt or .piece.safetensors",
                    file=document.name,
                )

    def _notes(self, drafts: Sequence[Draft]) -> Iterator[str]:
        """These include the doubts about a source that the new file's checksums would hide."""
        in_place = self.target and self.target.in_place
        for document in () if self.to_folder and not in_place else self._documents:
            yield from document.passed_over_notes
        yield from self.notes
        for document in () if self._options.salvage else self._documents:
            yield from doubt_notes(document)
        yield from foreign_code_notes(d.expected for d in drafts if d.format.language == "python")
        yield from self.conversion.notes if self.conversion else ()

    def _close_sources(self) -> None:
        """Some systems cannot replace a file that is open."""
        for document in self._documents:
            document.close()


def _only(tree: dict[str, Node], names: set[str]) -> Node:
    return keys.rename(tree, lambda name: name if name in names or name[-1:] in ("", ".") else None)


def _removed(root: Node, reason: str, selector: Selector) -> tuple[Node, list[Dropped], list[str]]:
    """The tree that `selector` leaves, what it took, and notes on that."""
    tree, removed = selector(root)
    taken: dict[object, set[AnyTensor]] = {visit.child.slot: set() for visit in removed}

    def outermost_taken(visit: Visit, outer: set[AnyTensor] | None) -> set[AnyTensor] | None:
        return taken.get(visit.child.slot) if outer is None else outer

    for visit, place in walk_with(root, outermost_taken):
        if place is not None and is_tensor(visit.value):
            place.add(visit.value)
    dropped = [
        Dropped(visit.path, reason, len(found), sum(map(bytes_behind, found)))
        for visit in removed
        for found in [taken[visit.child.slot]]
    ]
    notes = [] if removed or reason == "pattern" else [f"It has no {reason} state to drop"]
    gone = {tensor for found in taken.values() for tensor in found}
    if same := _sharing_memory(tensors_by_path(tree), gone):
        notes.append(f"Some dropped bytes stay, as they are also {listing(same, 3)}")
    return tree, dropped, notes


def _sharing_memory(kept: dict[str, AnyTensor], gone: set[AnyTensor]) -> list[str]:
    """The paths of the tensors that cover the same bytes as a dropped one."""
    reached = {(v.storage, v.box) for tensor in gone for v in tensor.views() if v.nbytes}
    return [
        p for p, each in kept.items() if any((v.storage, v.box) in reached for v in each.views())
    ]
