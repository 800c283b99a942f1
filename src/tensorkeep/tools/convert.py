"""`convert`: a checkpoint of any format as a `.pt` or `.safetensors` file, or as shards of one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tensorkeep.analysis.classify import classify
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, count_text, size_text, table
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Node, is_tensor, nodes
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.core.tree.prefixes import unwrapper
from tensorkeep.core.tree.selection import Patterns, select
from tensorkeep.errors import FormatError, UsageError, listing
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.held import open_held
from tensorkeep.runs.weights import latest_if_pointed, latest_instead, weights_in
from tensorkeep.tools.rewrite import Dropped, Rewrite, RewriteReport, dropped_lines
from tensorkeep.tools.transforms import state_dicts
from tensorkeep.tools.transforms.dtypes import Cast, Rules, cast_lines
from tensorkeep.tools.transforms.optimizers import OptimizerState
from tensorkeep.tools.transforms.renaming import Renamed, Renames, renamed_lines
from tensorkeep.tools.transforms.state_dicts import LeftOut
from tensorkeep.tools.write.conversion import Conversion

_FOR_RESUMING = ("optimizer_states", "lr_schedulers", "callbacks")  # in Lightning's record
_WRAPPED = re.compile(r"((_orig_mod|module)\.)+")


@dataclass(frozen=True, repr=False)
class ConvertReport(RewriteReport):
    source: str
    source_format: str
    before_bytes: int
    after_bytes: int
    """Without the index."""
    tensors: int
    cast: list[Cast]
    dropped: list[Dropped]
    renamed: list[Renamed]

    def _lines(self) -> Iterator[str | Line]:
        verb = "Would convert" if self.dry_run else "Converted"
        what = f"{self.format}: {count_text(self.tensors, 'tensor')}, {size_text(self.after_bytes)}"
        yield Line(f"{verb} {self.source} ({self.source_format}) to {what}", "heading")
        yield from table([(file,) for file in self.files], "<")
        yield from cast_lines(self.cast)
        yield from dropped_lines(self.dropped)
        yield from renamed_lines(self.renamed)
        yield from super()._lines()


def convert(
    src: Place,
    dst: Place,
    *,
    key: str | None = None,
    strip_prefix: str | Sequence[str] = (),
    dtype: object = None,
    max_shard_size: int | str | None = None,
    to: Literal["pt", "safetensors", "dcp"] | None = None,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
    drop: Patterns = (),
    rename: Renames | None = None,
    step: int | Literal["latest", "best"] | None = None,
    dry_run: bool = False,
) -> ConvertReport:
    """Write `src` in the format that the name of `dst` asks for. Modules become state dicts.

    Args:
        dst: A file, or a folder. A model's folder keeps its layout, with its config and tokenizer.
        step: Export this step of the run `src`: its weights alone, without the prefixes of DDP
            and torch.compile. A run that is no checkpoint itself stands for its latest.
        key: The path of the one branch to convert, such as "state_dict".
        strip_prefix: To take off the names that have it, such as "module.".
        dtype: As for `shrink`. Its patterns see the names below `key`, with their prefixes.
        max_shard_size: Such as "5GB". Beyond it, shards and an index are written beside `dst`,
            as transformers names them.
        to: The format, where `dst` does not tell. "dcp" is a folder for `dcp.load`.
        force: Replace `dst`, or its index and shards, if they exist.
        drop, rename: As for `edit`. They too see the names below `key`, with their prefixes.
    """
    rules = Rules(dtype)
    src, dst = resolve(src, storage_options), resolve(dst, storage_options)
    start = partial(Rewrite, force=force, dry_run=dry_run, to=to, max_shard_size=max_shard_size)
    with reporting(progress), ExitStack() as stack:
        weights = latest_if_pointed(src) if step is None else weights_in(src, step)
        try:
            job = stack.enter_context(start(weights or src, dst))
        except FormatError as error:
            if weights:
                raise
            job = stack.enter_context(start(weights := latest_instead(src, error), dst))
        document, conversion = job.source, job.convert()
        job.keeps_shards = False
        held = open_held(document)
        if held.paths:
            job.notes.append(
                f"The checkpoint held as bytes at {listing(held.paths, 3)} was unpacked"
            )
        root = {"state_dict": held.tree} if job.record and key == "state_dict" else held.tree
        job.record = {} if key else job.record
        job.tree = conversion.without_modules(keys.branch(root, key or ""))
        if weights:
            job.notes.append(f"The step is {weights.step}")
            _take_model(job, conversion, is_chosen=bool(key))
        if drop:
            job.remove("pattern", partial(select, drop=drop))
        job.cast(rules)
        job.rename(rename or {})
        if not (key or job.formats[0].holds_trees):
            conversion.notes += _optimizer_among_weights(job.tree)
        job.flatten()
        if not tensors_by_path(job.tree):
            if key:
                raise UsageError(f"there are no tensors at the key {key!r}", "Choose another")
            conversion.notes.append("It holds no tensors")
        prefixes = [strip_prefix] if isinstance(strip_prefix, str) else strip_prefix
        job.tree = state_dicts.without_prefixes(job.tree, prefixes)
        conversion.notes += _leftover_prefix(job.tree)
        return ConvertReport(
            **vars(job.write()),
            source=document.name,
            source_format=document.format.name,
            before_bytes=document.stored_bytes,
            after_bytes=job.nbytes,
            tensors=conversion.tensors,
            cast=job.casts,
            dropped=job.dropped,
            renamed=job.renamed,
        )


def _take_model(job: Rewrite, conversion: Conversion, *, is_chosen: bool) -> None:
    """Leave the training state of a step behind."""
    whole = keys.entries(job.tree)
    if not is_chosen and (key := state_dicts.model_key(job.tree)):
        if "pytorch-lightning_version" in whole:
            job.record = {name: value for name, value in whole.items() if name != key}
        others = (name for name in whole if name not in (*job.record, key.partition(".")[0]))
        conversion.left_out += [LeftOut(name, "it is no part of the model") for name in others]
        job.tree = keys.branch(job.tree, key)
    job.record = {name: job.record[name] for name in job.record if name not in _FOR_RESUMING}
    if any(used.use == "optimizer" for used in classify(job.tree)):
        job.remove("optimizer", lambda tree: OptimizerState(tree).removed())
    # A LightningModule wraps its parts again as it is built.
    if isinstance(job.tree, dict) and not (job.record and job.holds_record):
        job.tree = keys.rename(job.tree, unwrapper(tensors_by_path(job.tree)))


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
