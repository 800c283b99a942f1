"""`convert`: a checkpoint of any format as a `.pt` or `.safetensors` file, or as shards of one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Literal

from tensorkeep.analysis.classify import classify
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, Report, count_text, note_lines, size_text, table
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Node, is_tensor, nodes
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.core.tree.selection import Patterns, select
from tensorkeep.errors import UsageError, listing
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.held import open_held
from tensorkeep.tools.rewrite import Rewrite
from tensorkeep.tools.transforms import state_dicts
from tensorkeep.tools.transforms.dtypes import Cast, Rules, cast_lines
from tensorkeep.tools.transforms.edits import Dropped, dropped_lines
from tensorkeep.tools.transforms.renaming import Renamed, Renames, renamed_lines
from tensorkeep.tools.transforms.state_dicts import LeftOut
from tensorkeep.tools.write.conversion import Conversion, left_out_lines
from tensorkeep.tools.write.shards import parse_size
from tensorkeep.tools.write.target import Target

_WRAPPED = re.compile(r"((_orig_mod|module)\.)+")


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
    dropped: list[Dropped]
    renamed: list[Renamed]
    copied: list[str]
    """The config and tokenizer files of a Hugging Face folder."""

    def _lines(self) -> Iterator[str | Line]:
        what = f"{count_text(self.tensors, 'tensor')}, {size_text(self.after_bytes)}"
        yield Line(
            f"Converted {self.source} ({self.source_format}) to {self.format}: {what}", "heading"
        )
        yield from table([(file,) for file in self.files], "<")
        yield from cast_lines(self.cast)
        if self.copied:
            yield f"Copied beside it: {listing(self.copied, 20)}"
        yield from dropped_lines(self.dropped)
        yield from renamed_lines(self.renamed)
        yield from left_out_lines(self.left_out)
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
    drop: Patterns = (),
    rename: Renames | None = None,
) -> ConvertReport:
    """Write `src` in the format that the name of `dst` asks for. Modules become state dicts.

    Args:
        dst: A file, or a folder to put `model.safetensors` in. A folder also gets the config
            and tokenizer files of a Hugging Face folder.
        key: The path of the one branch to convert, such as "state_dict".
        strip_prefix: To take off the names that have it, such as "module.".
        dtype: As for `shrink`. Its patterns see the names below `key`, with their prefixes.
        max_shard_size: Such as "5GB". Beyond it, shards and an index are written beside `dst`,
            as transformers names them.
        to: The format, where `dst` does not tell.
        force: Replace `dst`, or its index and shards, if they exist.
        drop, rename: As for `edit`. They too see the names below `key`, with their prefixes.
    """
    rules = Rules(dtype)
    most = None if max_shard_size is None else parse_size(max_shard_size)
    src, dst = resolve(src, storage_options), resolve(dst, storage_options)
    target = Target(dst, to, most is not None)
    with reporting(progress), Rewrite(src) as job:
        target.require_free(src, force)
        job.require_whole(target.name)
        document, conversion = job.source, Conversion(job.source, target.format)
        held = open_held(document)
        if held.paths:
            job.notes.append(
                f"The checkpoint held as bytes at {listing(held.paths, 3)} was unpacked"
            )
        job.tree = conversion.without_modules(keys.branch(held.tree, key or ""))
        if drop:
            job.remove("pattern", partial(select, drop=drop))
        job.cast(rules)
        job.rename(rename or {})
        tree = conversion.flattened(job.tree, sharded=most is not None)
        if not tensors_by_path(tree):
            if key:
                raise UsageError(f"there are no tensors at the key {key!r}", "Choose another")
            conversion.notes.append("It holds no tensors")
        if not (key or target.format.holds_trees):
            conversion.notes += _optimizer_among_weights(job.tree)
        prefixes = [strip_prefix] if isinstance(strip_prefix, str) else strip_prefix
        tree = state_dicts.without_prefixes(tree, prefixes)
        drafts = conversion.drafts(tree, most)
        copied = target.carry_companions(src, _main_dtype(tree) if job.casts else None, force)
        files, size = job.write(drafts, target)
        return ConvertReport(
            source=document.name,
            source_format=document.format.name,
            format=target.format.name,
            files=files,
            before_bytes=document.stored_bytes,
            after_bytes=size,
            tensors=conversion.tensors,
            left_out=sorted(conversion.left_out, key=lambda each: not each.is_tensor),
            cast=job.casts,
            notes=[*job.notes, *conversion.notes, *_leftover_prefix(tree), *target.notes()],
            dropped=job.dropped,
            renamed=job.renamed,
            copied=copied,
        )


def _main_dtype(tree: Node) -> str | None:
    """That of most of the weights, among those that a model can be built in."""
    counts: Counter[str] = Counter()
    for tensor in tensors_by_path(tree).values():
        if tensor.dtype.kind == "float" and tensor.dtype.itemsize > 1:
            counts[tensor.dtype.name] += prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default=None)


def _optimizer_among_weights(tree: Node) -> Iterator[str]:
    """No model loads a whole training checkpoint that was flattened into one list of names."""
    branches = [(used.use, used.visit.path.partition(".")[0]) for used in classify(tree)]
    optimizers = dict.fromkeys(branch for use, branch in branches if use == "optimizer")
    models = dict.fromkeys(branch for use, branch in branches if use == "weight")
    if optimizers and models:
        yield (
            f"The optimizer state in {listing([*optimizers], 3)} was written too. For a model "
            f"alone, name its branch with --key. There are weights in {listing([*models], 5)}"
        )


def _leftover_prefix(tree: Node) -> Iterator[str]:
    """A plain model finds none of its keys behind what a wrapper put in front of them."""
    for mapping in (node for node in nodes(tree) if isinstance(node, dict)):
        names = [name for name, value in mapping.items() if type(name) is str and is_tensor(value)]
        found = [_WRAPPED.match(name) for name in names]
        if found and all(found):
            prefix = min((match[0] for match in found if match), key=len)
            yield (
                f"The names begin with {prefix!r}, which a wrapper such as torch.compile or DDP "
                f"puts there. For a model that is not wrapped, add --strip-prefix {prefix}"
            )
            return
