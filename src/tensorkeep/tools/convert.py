"""`convert`: a checkpoint of any format as a `.pt` or `.safetensors` file, or as shards of one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tensorkeep.core import limits
from tensorkeep.core.progress import Progress
from tensorkeep.core.report import Line, Report, count_text, note_lines, size_text, table
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor, emptied
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.core.tree.paths import is_module, tensors_by_path
from tensorkeep.errors import UsageError, listing
from tensorkeep.files.places import Place, StorageOptions
from tensorkeep.formats.catalog import Annex, Format
from tensorkeep.formats.document import Document
from tensorkeep.formats.safetensors.writer import why_not
from tensorkeep.tools.compare.ties import lost_ties
from tensorkeep.tools.rewrite import Rewrite
from tensorkeep.tools.transforms import state_dicts
from tensorkeep.tools.transforms.dtypes import Cast, Rules, cast_lines
from tensorkeep.tools.transforms.state_dicts import LeftOut
from tensorkeep.tools.write.draft import Draft
from tensorkeep.tools.write.shards import group, parse_size
from tensorkeep.tools.write.target import Target
from tensorkeep.values.densify import Densifier


@dataclass(frozen=True, repr=False)
class ConvertReport(Report):
    source: str
    source_format: str
    format: str
    files: list[str]
    """The one file, or the shards and then their index."""
    before_bytes: int
    after_bytes: int
    """Without the index."""
    tensors: int
    left_out: list[LeftOut]
    """What the new format cannot carry."""
    cast: list[Cast]
    notes: list[str]

    def _lines(self) -> Iterator[str | Line]:
        what = f"{count_text(self.tensors, 'tensor')}, {size_text(self.after_bytes)}"
        yield Line(
            f"Converted {self.source} ({self.source_format}) to {self.format}: {what}", "heading"
        )
        yield from table([(file,) for file in self.files], "<")
        yield from cast_lines(self.cast)
        if self.left_out:
            loses_tensors = any(each.is_tensor for each in self.left_out)
            yield Line("Not carried over:", "bad" if loses_tensors else "plain")
            yield from table([(each.path, each.reason) for each in self.left_out], "<<")
        yield from note_lines(self.notes)


def convert(
    src: Place,
    dst: Place,
    *,
    key: str | None = None,
    strip_prefix: str | Sequence[str] = (),
    dtype: object = None,
    max_shard_size: int | str | None = None,
    to: Literal["pt", "safetensors"] | None = None,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> ConvertReport:
    """Write `src` in the format that the name of `dst` asks for. Modules become state dicts.

    Args:
        dst: A file, or a folder to put `model.safetensors` in.
        key: The path of the one branch to convert, such as "state_dict".
        strip_prefix: To take off the names that have it, such as "module.".
        dtype: As for `shrink`. Its patterns see the names below `key`, with their prefixes.
        max_shard_size: Such as "5GB". Beyond it, shards and an index are written beside `dst`,
            as transformers names them.
        to: The format, where `dst` does not tell.
        force: Replace `dst`, or its index and shards, if they exist.
    """
    rules = Rules(dtype)
    most = None if max_shard_size is None else parse_size(max_shard_size)
    target = Target(dst, to, most is not None, storage_options)
    with Rewrite(src, progress, storage_options) as job:
        target.require_free(src, force)
        document, conversion = job.source, _Conversion(job.source, target.format)
        job.tree = conversion.without_modules(keys.branch(job.tree, key or ""))
        job.cast(rules)
        tree = conversion.flattened(job.tree, sharded=most is not None)
        if not tensors_by_path(tree):
            if key:
                raise UsageError(f"there are no tensors at the key {key!r}", "Choose another")
            conversion.notes.append("It holds no tensors")
        prefixes = [strip_prefix] if isinstance(strip_prefix, str) else strip_prefix
        tree = state_dicts.without_prefixes(tree, prefixes)
        if not target.format.holds_trees:
            tree = conversion.for_safetensors(tree)
        parts = [tree] if most is None else _split(tree, most)
        drafts = [conversion.draft(part) for part in parts]
        size = sum(draft.file.size for draft in drafts)
        limits.check_expansion(document.file_bytes, size, "converted, it")
        files, size = job.write(drafts, target)
        return ConvertReport(
            source=document.name,
            source_format=document.format.name,
            format=target.format.name,
            files=files,
            before_bytes=document.stored_bytes,
            after_bytes=size,
            tensors=len(tensors_by_path(tree)),
            left_out=sorted(conversion.left_out, key=lambda each: not each.is_tensor),
            cast=job.casts,
            notes=[*job.notes, *conversion.notes, *target.notes()],
        )


class _Conversion:
    """Keeps the account of what does not reach the new file as it was."""

    def __init__(self, document: Document, format: Format) -> None:
        self._document = document
        self._format = format
        self.left_out = list(_beside_the_tree(document, format))
        self.notes: list[str] = []

    def without_modules(self, source: Node) -> Node:
        tree, unregistered, packed = state_dicts.without_modules(source)
        if unregistered and self._document.format.holds_code and not tensors_by_path(tree):
            return source  # it was frozen, so its weights are constants of its code
        reason = "it is neither a parameter nor a persistent buffer of its module"
        self.left_out += [LeftOut(path, reason, True) for path in unregistered]
        if tree is not source:
            self.notes.append(
                f"{'The' if is_module(source) else 'Each'} module became its state dict"
            )
        if packed:
            self.notes.append(
                f"load_state_dict will not take it: layers pack {listing(packed, 3)} in a form of "
                "their own, and their plain values, such as scale and zero_point, are left out. "
                "Load the real module and save its state_dict()"
            )
        return tree

    def flattened(self, tree: Node, sharded: bool) -> Node:
        """Just the tensors by name, unless the new file can hold the tree."""
        # The names of Lua's or TorchScript's classes would mean something else to Python.
        foreign = not self._document.python and Table.of(tree).others
        if sharded or foreign or not self._format.holds_trees:
            return state_dicts.flat_tensors(tree, self.left_out)
        return tree

    def for_safetensors(self, tensors: dict[str, AnyTensor]) -> dict[str, Tensor]:
        carried: dict[str, Tensor] = {}
        densifier, dense = Densifier(), []
        for name, tensor in tensors.items():
            if isinstance(tensor, Composite) and tensor.layout != "nested":
                reason = why_not(name, tensor.parts["values"])
                if not reason:
                    tensor = densifier.dense(name, tensor)
                    dense.append(name)
            else:
                reason = why_not(name, tensor)
            if reason:
                self.left_out.append(LeftOut(name, f"{reason}; a .pt file can hold it", True))
            elif isinstance(tensor, Tensor):
                carried[name] = replace(tensor, attributes=None)  # which are listed by now
        if tensors and not carried:
            first = self.left_out[-1]
            raise UsageError(
                "none of its tensors can be carried", f"{first.path!r}: {first.reason}"
            )
        if dense:
            self.notes.append(
                f"safetensors has no sparse tensors, so these are dense: {listing(dense)}"
            )
        apart = {name: emptied(tensor) for name, tensor in carried.items()}
        if untied := [name for name, _ in lost_ties(carried, apart)]:
            self.notes.append(
                f"safetensors has no ties, so these are copies now: {listing(untied)}"
            )
        return carried

    def draft(self, tree: Node) -> Draft:
        # transformers refuses safetensors that do not name their framework.
        metadata = {} if self._format.holds_trees else {"format": "pt", **self._document.metadata}
        return Draft(self._format, tree, Annex(metadata=metadata))


def _beside_the_tree(document: Document, format: Format) -> Iterator[LeftOut]:
    if document.format.holds_code:
        yield LeftOut("<code>", "only a TorchScript archive can hold a model's code")
    for name in document.extras:
        if not (document.format.holds_code and name.startswith("code/")):
            yield LeftOut(f"<record {name}>", "it is an extra record of the zip")
    for name in document.metadata if format.holds_trees else ():
        if name != "format":
            yield LeftOut(f"<metadata {name}>", "a .pt file has no place for metadata")
    if document.trailing_bytes:
        yield LeftOut("<rest>", f"{document.trailing_bytes:,} bytes follow the first checkpoint")
    for call in document.reading.side_effects:
        yield LeftOut(f"<call {call.name}>", "the pickle makes it for its effect alone")


def _split(tensors: dict[str, AnyTensor], most: int) -> list[dict[str, AnyTensor]]:
    groups = group({name: tensor.nbytes for name, tensor in tensors.items()}, most)
    return [{name: tensors[name] for name in names} for names in groups]
