"""Fits a tree to a new file: in its own format without loss, or in another by conversion."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from tensorkeep.analysis.damage import RECOVERY_MARK, recovery_marks, with_recovery_mark
from tensorkeep.core.report import Line, Style, section
from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor, emptied
from tensorkeep.core.tree.children import is_module
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, Table, expect
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.errors import UsageError, listing
from tensorkeep.formats.catalog import ZIP, Annex, Format
from tensorkeep.formats.document import Document
from tensorkeep.formats.safetensors import why_not
from tensorkeep.formats.single_piece import whole_of
from tensorkeep.interop.compression import codec_named_in
from tensorkeep.tools.compare import lost_ties
from tensorkeep.tools.transforms import state_dicts
from tensorkeep.tools.transforms.state_dicts import LeftOut
from tensorkeep.tools.write.destination import WRITTEN, Destination
from tensorkeep.values.sparse import Densifier


def lossless_format(document: Document, command: str, *, drop_optimizer: bool = False) -> Format:
    """The one that keeps all of `document`. If there is none, `command` refuses it."""
    if (format := document.format.rewritten_as) is None:
        raise UsageError(
            f"it is {document.format.title}, which {command} cannot write",
            "`tensorkeep convert` writes its tensors to a .pt or .safetensors file",
        )
    if document.has_unused_optimizer and not drop_optimizer:
        raise UsageError(
            "its optimizer state is cut into pieces that one file cannot stand for, so it would be "
            "lost",
            "`tensorkeep shrink --drop-optimizer` and `tensorkeep convert` write the weights alone",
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
    return format


def format_for(own: Format, document: Document, destination: Destination | None) -> Format:
    """The source's own, unless the name of the destination asks for what can stand for that."""
    if destination is None or _suffix(destination.name) == _suffix(document.name):
        return own
    named = next((each for each in WRITTEN if _suffix(destination.name) in each.suffixes), own)
    if named in (own, own.successor) or (named is ZIP and not own.holds_trees):
        return named
    raise UsageError(
        f"its name asks for {named.title}, and the source is {document.format.title}",
        f"End the name in {own.suffixes[0]}, or use `tensorkeep convert`",
        file=destination.name,
    )


def annex_for(format: Format, document: Document) -> Annex:
    """A .pt file has no place for the metadata of safetensors, but for a record of its own."""
    metadata = {key: text for key, text in document.metadata.items() if key != "format"}
    if not format.holds_trees:
        return document.annex
    annex = replace(document.annex, metadata={})
    if metadata:
        record = MemoryStorage(memoryview(json.dumps(metadata).encode()))
        annex = replace(annex, extras={**annex.extras, "metadata.json": record})
    marks = recovery_marks(document) if metadata else []
    return with_recovery_mark(annex, format, marks) if marks else annex


def _suffix(name: str) -> str:
    """Inside any compression."""
    codec = codec_named_in(name)
    return os.path.splitext(name.lower().removesuffix(codec.suffix if codec else ""))[1]


class Conversion:
    """Keeps the account of what does not reach the new file as it was."""

    def __init__(self, document: Document, format: Format) -> None:
        self._document = document
        self._format = format
        self.left_out = list(_beside_the_tree(document, format))
        self.notes: list[str] = []
        self._has_modules = True
        self._packed: set[AnyTensor] = set()
        self.tensors = 0  # in the drafts

    def without_modules(self, source: Node) -> Node:
        self._has_modules = False
        dtensors = {
            id(node): whole for node in Table.of(source).others if (whole := whole_of(node))
        }
        source = substitute(source, dtensors) if dtensors else source
        tree, unregistered, packed = state_dicts.without_modules(source)
        if unregistered and self._document.format.holds_code and not tensors_by_path(tree):
            return source  # it was frozen, so its weights are constants of its code
        reason = "it is neither a parameter nor a persistent buffer of its module"
        self.left_out += [LeftOut(path, reason, True) for path in unregistered]
        if tree is not source:
            self.notes.append(
                f"{'The' if is_module(source) else 'Each'} module became its state dict"
            )
        if packed and self._document.python:
            tensors = tensors_by_path(tree)
            self._packed = {tensors[path] for path in packed if path in tensors}
        elif packed:  # there is no other way to get at them
            self.notes.append(
                f"load_state_dict will not take it: layers pack {listing(packed, 3)} in a form of "
                "their own, and their plain values, such as scale and zero_point, are left out. "
                "Load the real module and save its state_dict()"
            )
        tree, containers = state_dicts.without_containers(tree)
        if containers:
            which = listing(containers, 3) if any(containers) else "It"
            self.notes.append(f"{which} became a plain, flat dict, without its class's own fields")
        return tree

    def flattened(self, tree: Node, sharded: bool) -> Node:
        """Just the tensors by name, unless the new file can hold the tree."""
        tree = self.without_modules(tree) if self._has_modules else tree
        tensors = tensors_by_path(tree) if self._packed else {}
        if packed := [path for path, tensor in tensors.items() if tensor in self._packed]:
            raise UsageError(
                f"only their class can make a state dict of the packed {listing(packed, 3)}",
                "Load the real module and save its state_dict(), or leave them out by --drop",
            )
        # The names of Lua's or TorchScript's classes would mean something else to Python.
        foreign = not self._document.python and Table.of(tree).others
        if sharded or foreign or not self._format.holds_trees:
            _refuse_losses(state_dicts.unknown_bytes(tree))
            return state_dicts.flat_tensors(tree, self.left_out)
        tree, arrays = state_dicts.with_torch_weights(tree)
        if arrays:
            several = f"numpy arrays became tensors: {listing(arrays, 3)}"
            self.notes.append(several if any(arrays) else "The numpy array became a tensor")
        return tree

    def _for_safetensors(self, tensors: dict[str, AnyTensor]) -> dict[str, Tensor]:
        carried: dict[str, Tensor] = {}
        lost: list[LeftOut] = []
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
                # What --drop leaves in a list is empty, and so no loss.
                (lost if tensor.nbytes else self.left_out).append(LeftOut(name, reason, True))
            elif isinstance(tensor, Tensor):
                carried[name] = replace(tensor, attributes=None)  # which are listed by now
        _refuse_losses(lost)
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

    def fitted(self, tree: Node, document: Document) -> tuple[Node, Annex]:
        """What to write of the `flattened` tree of `document`, which is the source or a part."""
        if not self._format.holds_trees:
            tree = self._for_safetensors(expect(tree, dict, "the tensors"))
        self.tensors += len(tensors_by_path(tree))
        # transformers refuses safetensors that do not name their framework.
        metadata = {} if self._format.holds_trees else {"format": "pt", **document.metadata}
        annex, marks = Annex(metadata=metadata), recovery_marks(document)
        return tree, with_recovery_mark(annex, self._format, marks) if marks else annex


def _refuse_losses(lost: list[LeftOut]) -> None:
    if paths := [each.path for each in lost]:
        raise UsageError(
            f"the new file cannot hold {listing(paths, 4)}: {lost[0].reason}",
            "Write one .pt file, or leave out what you can do without by --drop",
            paths=paths,
        )


def left_out_lines(left_out: list[LeftOut]) -> Iterator[str | Line]:
    style: Style = "bad" if any(each.is_tensor for each in left_out) else "plain"
    return section("Not carried over", list(_folded(left_out)), "<<", style=style)


def _folded(left_out: list[LeftOut]) -> Iterator[tuple[str, str]]:
    """One row for many plain values of a branch, so that they do not hide what matters."""

    def branch(each: LeftOut) -> str:
        return each.path if each.is_tensor or each.path[:1] == "<" else each.path.partition(".")[0]

    for name, members in groupby(left_out, branch):
        if len(values := list(members)) > 3:
            yield f"{name}.*", f"{len(values):,} values that are not tensors"
        else:
            yield from ((each.path, each.reason) for each in values)


def _beside_the_tree(document: Document, format: Format) -> Iterator[LeftOut]:
    if document.format.holds_code:
        yield LeftOut("<code>", "the new format cannot hold a model's code")
    for name in document.extras:
        if name != RECOVERY_MARK and not (document.format.holds_code and name.startswith("code/")):
            yield LeftOut(f"<record {name}>", "it is an extra record of the zip")
    for name in document.metadata if format.holds_trees else ():
        if name not in ("format", RECOVERY_MARK):
            yield LeftOut(f"<metadata {name}>", "a .pt file has no place for metadata")
    reasons = {
        "optimizer": "it is optimizer state, which only resuming needs",
        "other": "it is no part of the joined state",
    }
    for each in document.unused:
        if each.kind in reasons:
            yield LeftOut(f"<{each.path}>", reasons[each.kind], each.kind == "other")
    if document.trailing_bytes:
        yield LeftOut("<rest>", f"{document.trailing_bytes:,} bytes follow the first checkpoint")
    for call in document.reading.side_effects:
        yield LeftOut(f"<call {call.name}>", "the pickle makes it for its effect alone")
