"""`apply` with a PEFT adapter: the base, with the adapter merged into its weights."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

from tensorkeep.analysis.quantized import QuantizedLayers
from tensorkeep.core.report import Line, count_text, listed, size_text
from tensorkeep.core.tree.nodes import is_tensor
from tensorkeep.core.tree.paths import tensors_by_path, walk
from tensorkeep.errors import UsageError, about, listing
from tensorkeep.files import places
from tensorkeep.files.places import Place
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.shards import CONFIG
from tensorkeep.tools.rewrite import Rewrite, RewriteReport
from tensorkeep.tools.transforms.adapter import ADAPTER_CONFIG, Adapter
from tensorkeep.tools.transforms.embeddings import Config
from tensorkeep.tools.transforms.merging import Merge
from tensorkeep.tools.write.model_folder import ModelFolder

_TOKENIZER = re.compile(r".*(token|vocab|merges|chat_template|spiece|sentencepiece).*")


@dataclass(frozen=True, repr=False)
class MergeReport(RewriteReport):
    base: str
    adapter: str
    scale: float
    file_bytes: int
    merged: list[str]
    """The weights that got a low-rank update."""
    replaced: list[str]
    """Those that the adapter holds whole, such as its `modules_to_save`."""

    def _lines(self) -> Iterator[str | Line]:
        what = f"{count_text(len(self.merged), 'weight')} of {self.base}"
        yield Line(f"Merged {self.adapter} into {what}, at scale {self.scale:g}", "heading")
        yield f"New weights: {self.files[-1]} ({self.format}, {size_text(self.file_bytes)})"
        yield from listed("Taken whole from the adapter", self.replaced)
        yield from super()._lines()


def merge_adapter(
    base: Place, adapter: Place, dst: Place, *, scale: float, force: bool, dry_run: bool = False
) -> MergeReport:
    if not math.isfinite(scale):
        raise UsageError(f"the scale must be a finite number, not {scale}")
    with Rewrite(base, dst, force=force, dry_run=dry_run) as job:
        job.keep_or_convert()
        config = _config(job.model, CONFIG) if job.model.parts[0].name else {}
        _refuse_quantized(job, config)
        saved = job.open(adapter)
        with about(saved.document.name):
            if not (settings := _config(saved, ADAPTER_CONFIG)):
                raise UsageError(
                    f"it is no delta, and has no {ADAPTER_CONFIG} to make it a PEFT adapter",
                    "Give a delta, or the folder that PEFT's save_pretrained wrote",
                )
            parsed = Adapter(settings, tensors_by_path(saved.document.tree))
            merge = Merge(job.tree, config, parsed, scale)
        job.tree = merge.tree
        job.notes += merge.notes
        job.change_config(merge.changes)
        # Training may have added tokens or a chat template.
        own = {name: data for name, data in saved.companions.items() if _TOKENIZER.fullmatch(name)}
        if own and job.to_folder and job.model.config():
            job.model.companions.update(own)
            job.notes.append("The tokenizer is the adapter's")
        return MergeReport(
            **vars(job.write()),
            base=job.source.name,
            adapter=saved.document.name,
            scale=scale,
            file_bytes=job.nbytes,
            merged=merge.merged,
            replaced=merge.replaced,
        )


def _config(model: ModelFolder, name: str) -> Config:
    """In the folder, or beside the file. Empty if there is none."""
    folder = model.folder or places.folder_of(model.document.sources[0])
    if folder:
        with suppress(FileNotFoundError), closing(folder.open(name)) as source:
            return read_json(source, 0, source.size, name)
    return {}


def _refuse_quantized(job: Rewrite, config: Config) -> None:
    visits = [visit for visit in walk(job.tree) if is_tensor(visit.value)]
    layers = QuantizedLayers(visits)
    codes = [v.path for v in visits if v.tensor.layout == "quantized" or layers.is_codes(v)]
    if codes or config.get("quantization_config"):
        raise UsageError(
            f"it is quantized ({listing(codes, 2) or f'so says its {CONFIG}'}), and an update "
            "cannot be added to codes",
            "Merge into the model as it was before, and quantize the result",
            file=job.source.name,
            paths=codes,
        )
