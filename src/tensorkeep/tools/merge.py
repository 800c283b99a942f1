"""`apply` with a PEFT adapter: the base, with the adapter merged into its weights."""

from __future__ import annotations

import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.analysis.classify import QuantizedLayers
from tensorkeep.analysis.statistics import count_non_finite
from tensorkeep.core.report import Line, count_text, listed, size_text
from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.storage import PIECE, DerivedStorage, MemoryStorage, Storage
from tensorkeep.core.tensors.views import AnyTensor, Tensor, row_major_strides
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Node, expect_dict, is_tensor
from tensorkeep.core.tree.paths import edit, tensors_by_path, walk
from tensorkeep.core.tree.prefixes import align
from tensorkeep.errors import CorruptError, MismatchError, UsageError, about, listing
from tensorkeep.files import places
from tensorkeep.files.places import Place
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.shards import CONFIG
from tensorkeep.tools.rewrite import Rewrite, RewriteReport
from tensorkeep.tools.transforms import embeddings
from tensorkeep.tools.transforms.embeddings import Config
from tensorkeep.tools.write.model_folder import ModelFolder
from tensorkeep.values.stream import Array, Values, all_values, cast_storage, same_values, sliced

_TOKENIZER = re.compile(r".*(token|vocab|merges|chat_template|spiece|sentencepiece).*")
ADAPTER_CONFIG = "adapter_config.json"
_USE_PEFT = "Merge it with PEFT's merge_and_unload"
_IMPLEMENTED = {
    *("peft_type", "task_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("use_dora", "fan_in_fan_out", "modules_to_save", "lora_bias", "init_lora_weights"),
}
# These steer only training, or choose the tensors that the file has. Any other must be unset.
_NO_PART_IN_A_MERGE = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "runtime_config", "merge_weights", "eva_config"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_PART = re.compile(r"(.+)\.lora_(?:(embedding_[AB]|[AB]|magnitude_vector)(?:\.weight)?|(B\.bias))")
_WRAPPER = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save)\.")
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")  # GPT-2 and its kin store these transposed
_ONE = Tensor.contiguous(MemoryStorage(memoryview(struct.pack("<f", 1))), DTYPES["float32"], (1,))
_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASK_HEAD = re.compile(r"(\w+\.)?(\w*classifier|score|qa_outputs|pooler)\.[\w.]+")
_LABELS = re.compile(r"(classifier|classifier\.out_proj|score|qa_outputs)\.weight")
# nn.MultiheadAttention has no `weight`, and old BERT files have their own names in a LayerNorm.
_OTHER_NAMES = {"weight": ("in_proj_weight", "gamma"), "bias": ("beta",)}
_ADVICE = "Give the base that the adapter was trained on"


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
        verb = "Would merge" if self.dry_run else "Merged"
        yield Line(f"{verb} {self.adapter} into {what}, at scale {self.scale:g}", "heading")
        yield f"New weights: {self.files[-1]} ({self.format}, {size_text(self.file_bytes)})"
        yield from listed("Taken whole from the adapter", self.replaced)
        yield from super()._lines()


def merge_adapter(
    base: Place, adapter: Place, dst: Place, *, scale: float, force: bool, dry_run: bool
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
        own = list(filter(_TOKENIZER.fullmatch, saved.companions))
        if own and job.to_folder and job.model.config():
            job.model.adopt(saved, own)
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


class Update(NamedTuple):
    """Adds `factor * left @ right` to a weight, each seen as a matrix along its first dimension."""

    left: Tensor
    right: Tensor
    factor: float
    magnitude: Tensor | None = None  # DoRA: the norm that each output of the sum is then given
    transposed: bool = False  # whether the outputs are the weight's columns


class Adapter:
    """Names are those of the model that it was trained on, without PEFT's wrappers."""

    def __init__(self, config: dict[str, Any], tensors: Mapping[str, AnyTensor]) -> None:
        _require_plain_lora(config)
        self.config = config
        self.layers: dict[str, dict[str, Tensor]] = defaultdict(dict)  # "A", "B" and so on
        self.whole: dict[str, Tensor] = {}  # trained biases, embeddings and `modules_to_save`
        for saved, tensor in tensors.items():
            if type(tensor) is not Tensor or tensor.quantizer or tensor.is_meta:
                raise UsageError(f"{saved!r} is not a dense tensor with values", paths=[saved])
            name = _WRAPPER.sub("", saved)
            if part := _PART.fullmatch(name):
                self.layers[part[1]][part[2] or part[3]] = tensor
            elif ".original_module." not in name:  # which its trained copy takes the place of
                self.whole[name] = tensor
        if not self.layers:
            raise UsageError("it has no LoRA weights", f"Its names are {listing(tensors, 3)}")

    def is_own_copy(self, name: str) -> bool:
        """Whether PEFT trained a copy of its module, which is then tied to nothing."""
        modules = self.config.get("modules_to_save") or ()
        return any(f"{module}." in name for module in modules)

    def updates(
        self, layer: str, weight: Tensor, transposed: bool, scale: float
    ) -> tuple[Update, Update | None]:
        """Those of the layer's weight and of its bias."""
        parts, (a, b) = self.layers[layer], self._factors(layer)
        rank, alpha = self._setting(layer, "r", "rank"), self._setting(layer, "lora_alpha", "alpha")
        left, right = (_transposed(a), _transposed(b)) if transposed else (b, a)
        magnitude, bias = parts.get("magnitude_vector"), parts.get("B.bias")
        kernel = (1,) * (len(weight.shape) - 2)
        if (
            (left.shape, right.shape)
            != ((*weight.shape[:1], rank, *kernel), (rank, *weight.shape[1:]))
            or any(each and math.prod(each.shape) != b.shape[0] for each in (magnitude, bias))
            or not rank
        ):
            raise MismatchError(
                f"{layer!r} has factors of {list(b.shape)} and {list(a.shape)}, which at rank "
                f"{rank} do not fit the base's weight of {list(weight.shape)}",
                "Give the base that it was trained on. Grouped convolutions cannot be merged",
                paths=[layer],
            )
        factor = scale * alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        of_bias = Update(bias, _ONE, factor) if bias else None
        return Update(left, right, factor, magnitude, transposed), of_bias

    def transposed_layers(
        self, weights: Mapping[str, Tensor], base: Mapping[str, AnyTensor]
    ) -> set[str]:
        """Those of `weights` that have a column for each output.

        PEFT decides that by each layer's class, and `fan_in_fan_out` records only the last one's.
        So shapes decide where they can, and a square layer follows the others of its kind.
        """
        flag = bool(self.config.get("fan_in_fan_out"))
        known = {layer: True for layer in weights if "embedding_A" in self.layers[layer]}
        seen: dict[bool, set[bool]] = {True: set(), False: set()}  # by whether named as a Conv1D
        for layer in weights.keys() - known.keys():
            shape = weights[layer].shape
            if len(shape) != 2:
                known[layer] = False
            elif shape[0] != shape[1]:
                a, b = self._factors(layer)
                known[layer] = a.shape[1:] + b.shape[:1] == shape
                seen[layer.endswith(_CONV1D)].add(known[layer])
        for name, tensor in base.items():
            layer, shape = name.removesuffix(".weight"), tensor.shape
            if layer.endswith(_CONV1D) and len({*shape}) == 2 and f"{layer}.bias" in base:
                seen[True].add(base[f"{layer}.bias"].shape == shape[1:])
        for layer in weights.keys() - known.keys():
            if layer.endswith(_CONV1D):
                ways = seen[True] or {flag}
            else:
                ways = seen[False] | {flag and True not in seen[True]}
            if len(ways) > 1:
                cause = f"{layer!r} is square, and nothing says whether it is stored transposed"
                raise UsageError(cause, _USE_PEFT, paths=[layer])
            known[layer] = True in ways
        return {layer for layer in known if known[layer]}

    def _factors(self, layer: str) -> tuple[Tensor, Tensor]:
        parts = self.layers[layer]
        names = ("embedding_A", "embedding_B") if "embedding_A" in parts else ("A", "B")
        options = {"magnitude_vector": "use_dora", "B.bias": "lora_bias"}
        expected = {*names, *(part for part, option in options.items() if self.config.get(option))}
        if parts.keys() != expected:
            cause = f"{layer!r} has {listing(parts)}, and should have {listing(sorted(expected))}"
            raise CorruptError(cause, "Save the adapter again", paths=[layer])
        return parts[names[0]], parts[names[1]]

    def _setting(self, layer: str, key: str, kind: str) -> float:
        """As in PEFT, the first pattern that matches the end of the layer's name decides."""
        try:
            patterns = (self.config.get(f"{kind}_pattern") or {}).items()
            found = (each for at, each in patterns if re.match(rf"(.*\.)?({at})$", layer))
            value: float = next(found, self.config.get(key, 8))
            if math.isfinite(value):
                return value
        except (re.error, TypeError, AttributeError):
            pass
        raise CorruptError(
            f"its {ADAPTER_CONFIG} has no valid {key} or {kind}_pattern for {layer!r}"
        )


def _require_plain_lora(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        cause = f"it is an adapter of the kind {kind!r:.80}, and only LoRA, rsLoRA and DoRA merge"
        raise UsageError(cause, _USE_PEFT)
    others = sorted(config.keys() - _IMPLEMENTED - _NO_PART_IN_A_MERGE)
    if others := [key for key in others if config[key]]:
        raise UsageError(
            f"its {ADAPTER_CONFIG} sets {listing(others)}, which is not implemented", _USE_PEFT
        )
    if (init := config.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
        raise UsageError(
            f"with init_lora_weights={init!r:.80}, it was trained on a changed copy of the base",
            "Save it with path_initial_model_for_weight_conversion. If the base is that changed "
            f"copy, set init_lora_weights to true in {ADAPTER_CONFIG}",
        )


def _transposed(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=tensor.shape[::-1], strides=tensor.strides[::-1])


class Merge:
    """`tree` is the result, and `changes` are the entries of its config that must follow."""

    def __init__(self, base: Node, config: Config, adapter: Adapter, scale: float) -> None:
        self._adapter, self._base = adapter, tensors_by_path(base)
        self._task = _TASKS.get(str(adapter.config.get("task_type")))
        self._is_flat = isinstance(base, dict) and base.keys() == self._base.keys()
        self._spell = align([*(f"{x}.weight" for x in adapter.layers), *adapter.whole], self._base)
        self._saved_as = {self._place(name): name for name in adapter.whole}
        self._whole = {place: adapter.whole[name] for place, name in self._saved_as.items()}
        self._layers = {self._place(f"{layer}.weight"): layer for layer in adapter.layers}
        self.notes: list[str] = []
        self.merged: list[str] = []
        self.replaced = list(self._whole)
        ties = list(self._ties(config))
        updates = self._updates({name: start for start, names in ties for name in names}, scale)
        new: dict[str, Tensor] = {}
        for start, names in ties:
            new |= dict.fromkeys(names, self._merged(start, names, updates))
        self.changes = embeddings.config_changes(config, self._base, {**self._base, **new})
        if "tie_word_embeddings" not in self.changes:  # so the loader will tie these again
            tied = {new[name] for name in new if name in self._base}
            new = {name: new[name] for name in new if name in self._base or new[name] not in tied}
        self.tree = self._with(base, new)
        self.changes |= self._changes_for_task(config)

    def _place(self, name: str) -> str:
        if (spelled := self._spell(name)) in self._base:
            return spelled
        module, _, last = name.rpartition(".")
        others = (self._spell(f"{module}.{other}") for other in _OTHER_NAMES.get(last, ()))
        return next((other for other in others if other in self._base), name)

    def _ties(self, config: Config) -> Iterator[tuple[Tensor, list[str]]]:
        """Each tensor that may change, before any update, with all the names that it has."""
        biases = (
            f"{layer}.bias" for layer, parts in self._adapter.layers.items() if "B.bias" in parts
        )
        wanted = dict.fromkeys([*self._layers, *self._whole, *map(self._place, biases)])
        groups = embeddings.tied_names(self._base, config, wanted)
        groups = [group for group in groups if any(name in wanted for name in group)]
        homeless = (name for group in groups if group[0] not in self._base for name in group)
        if lost := [name for name in homeless if not (self._is_flat and self._is_task_head(name))]:
            raise MismatchError(
                f"the base has no place for {listing(lost, 4)}",
                f"{_ADVICE}. If transformers renames its weights as it loads them, first save it "
                "with save_pretrained(save_original_format=False)",
                paths=lost,
            )
        for group in groups:
            old = self._base.get(group[0]) or self._whole[group[0]]
            if type(old) is not Tensor or old.is_meta:
                raise MismatchError(f"the base's {group[0]!r} is not a dense tensor with values")
            own = [n for n in group if self._adapter.is_own_copy(self._saved_as.get(n, ""))]
            if own and self._is_flat and not self._task:
                group += embeddings.unsaved_head(group, self._base, config)
            saved = {n: self._fitted(n, self._whole[n], old) for n in group if n in self._whole}
            shared = next((saved[name] for name in saved if name not in own), old)
            sets: dict[Tensor, list[str]] = defaultdict(list)
            for name in group:
                start = saved.get(name, shared)
                twins = (saved[n] for n in saved if (n in own) == (name in own))
                sets[next((t for t in twins if same_values(t, start)), start)].append(name)
            yield from sets.items()

    def _is_task_head(self, name: str) -> bool:
        """A classifier is trained on a base that has none, or one for other labels."""
        return bool(self._task and name in self._whole and _TASK_HEAD.fullmatch(name))

    def _fitted(self, name: str, saved: Tensor, old: Tensor) -> Tensor:
        """A tensor that takes the place of `old`, in the dtype of that."""
        skip = int(embeddings.has_row_per_token(name) or self._is_task_head(name))
        if (saved.shape[skip:], saved.dtype.kind) != (old.shape[skip:], old.dtype.kind):
            forms = [f"{each.dtype}{list(each.shape)}" for each in (saved, old)]
            cause = f"{name!r} is {forms[0]} in the adapter, and {forms[1]} in the base"
            raise MismatchError(cause, _ADVICE, paths=[name])
        if saved.dtype is old.dtype or old.dtype.kind != "float":
            return saved
        return _on(
            cast_storage(saved.row_major(), saved.dtype, old.dtype), replace(saved, dtype=old.dtype)
        )

    def _updates(self, starts: dict[str, Tensor], scale: float) -> dict[str, Update]:
        weights = {layer: starts[place] for place, layer in self._layers.items()}
        transposed = self._adapter.transposed_layers(weights, self._base)
        found: dict[str, Update] = {}
        for place, layer in self._layers.items():
            found[place], bias = self._adapter.updates(
                layer, starts[place], layer in transposed, scale
            )
            if bias:
                found[self._place(f"{layer}.bias")] = bias
        return found

    def _merged(self, start: Tensor, names: list[str], updates: dict[str, Update]) -> Tensor:
        """Tied layers that also share their adapter, as with `ensure_weight_tying`, get it once."""
        adapted = [name for name in names if name in updates]
        distinct: list[Update] = []
        for update in sorted(map(updates.__getitem__, adapted), key=lambda u: not u.transposed):
            if not any(_are_same(update, other) for other in distinct):
                distinct.append(update)
        if not distinct:
            return start
        if start.dtype.kind != "float":
            raise MismatchError(f"the base's {names[0]!r} is {start.dtype}", _ADVICE, paths=names)
        if len(names) > 1 and (len(distinct) > 1 or len(adapted) < len(names)):
            self.notes.append(
                f"{listing(names)} are one tensor, so each gets the update of {listing(adapted)}, "
                "as in PEFT's merge. Outputs will differ from those with the adapter unmerged"
            )
        self.merged += adapted
        return _on(MergedStorage(names[0], start, distinct), start)

    def _with(self, base: Node, new: dict[str, Tensor]) -> Node:
        visits = (v for v in walk(base) if v.path in new and v.value is self._base.get(v.path))
        tree = edit(base, [(visit, new[visit.path]) for visit in visits])
        if added := {name: new[name] for name in new if name not in self._base}:
            # Beside a head, a bare backbone goes by the prefix that the adapter knew it by.
            tree = keys.rename(expect_dict(tree), lambda name: self._spell.removed + name) | added
        return tree

    def _changes_for_task(self, config: Config) -> Config:
        heads = [self._whole[name] for name in self._whole if _LABELS.fullmatch(name)]
        if not (self._task and heads and config):
            return {}
        ending = re.compile(r"(For\w+|(LMHead)?Model)$")
        classes = [ending.sub(self._task, str(each)) for each in config.get("architectures") or ()]
        changes: Config = (
            {"architectures": classes} if classes != config.get("architectures", []) else {}
        )
        if (count := heads[0].shape[0]) != len(config.get("id2label") or range(2)):
            labels = {f"LABEL_{number}": number for number in range(count)}
            changes |= {
                "id2label": {str(n): label for label, n in labels.items()},
                "label2id": labels,
            }
        return changes


def _on(storage: Storage, like: Tensor) -> Tensor:
    return replace(
        like, storage=storage, strides=row_major_strides(like.shape), offset=0, neg=False
    )


def _are_same(one: Update, other: Update) -> bool:
    pairs = zip(one[:2], other[:2], strict=True)
    is_plain = one.factor == other.factor and not (one.magnitude or other.magnitude)
    return is_plain and all(same_values(a, b) for a, b in pairs)


class MergedStorage(DerivedStorage):
    """Row-major, in the weight's dtype. It is computed in float32 or wider, and rounded once.

    Rows are always multiplied in the same blocks, so that every read gives the same bits.
    """

    def __init__(self, name: str, weight: Tensor, updates: Sequence[Update]) -> None:
        super().__init__(weight.storage, weight.nbytes, weight.dtype)
        parts = (part for each in updates for part in (each.left, each.right, each.magnitude))
        self.parents = (weight.storage, *(part.storage for part in parts if part))
        self._name, self._weight, self._updates = name, weight, updates
        self._values = Values(weight)
        self._wide = np.float64 if weight.dtype.itemsize == 8 else np.float32
        self._rows, self._columns = weight.shape[0], prod(weight.shape[1:])
        self._block_rows = max(PIECE // max(self._columns, 1), 1)
        self._column_norms: dict[int, Array] = {}  # by the number of the update
        # These two are freed when the end is read, so memory does not grow with the model.
        self._rights: list[Array] = []
        self._block = (-1, memoryview(b""))

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            number, skip = divmod(offset, self._block_rows * self._columns * self._values.itemsize)
            cached, block = self._block
            if cached != number:
                with np.errstate(all="ignore"):
                    block = self._rounded(number * self._block_rows).view(np.uint8).data
                self._block = number, block
            size = min(len(out), len(block) - skip)
            out[:size] = block[skip : skip + size]
            offset, out = offset + size, out[size:]
        if offset == self.nbytes:
            self._rights, self._block = [], (-1, memoryview(b""))

    def _rounded(self, start: int) -> Array:
        dtype = self._weight.dtype
        merged = self._merged(start, len(self._updates)).astype(dtype.numpy, copy=False).ravel()
        if any(count_non_finite(merged)):
            was_finite = np.isfinite(self._merged(start, 0)).ravel()
            if (was_finite & ~np.isfinite(merged)).any():
                self.verify()  # damage is the likelier cause
                raise UsageError(
                    f"the merge would put NaN or infinity into {self._name!r}, which is {dtype}",
                    "Look for those in the adapter with `tensorkeep verify`, lower --scale, or "
                    "convert the base to a wider dtype",
                    paths=[self._name],
                )
        return merged

    def _merged(self, start: int, count: int) -> Array:
        """The block of rows at `start`, after the first `count` updates."""
        if not count:
            first, last = start * self._columns, (start + self._block_rows) * self._columns
            return self._values.read(first, last).astype(self._wide).reshape(-1, self._columns)
        rows, update = self._sum(start, count), self._updates[count - 1]
        if update.magnitude:
            magnitude = all_values(update.magnitude).astype(self._wide).ravel()
            if update.transposed:
                rows *= magnitude / self._norms_of_columns(count)
            else:
                rows *= (magnitude[start : start + len(rows)] / np.linalg.norm(rows, axis=1))[
                    :, None
                ]
        return rows

    def _sum(self, start: int, count: int) -> Array:
        """As `_merged`, before the last update's magnitude."""
        rights = self._rights = self._rights or [self._matrix(u.right) for u in self._updates]
        rows, update = self._merged(start, count - 1), self._updates[count - 1]
        left = self._matrix(sliced(update.left, 0, start, start + len(rows)))
        rows += (left @ rights[count - 1]) * update.factor
        return rows

    def _norms_of_columns(self, count: int) -> Array:
        if count not in self._column_norms:
            blocks = (self._sum(at, count) for at in range(0, self._rows, self._block_rows))
            squares = sum(np.square(rows).sum(axis=0, dtype=np.float64) for rows in blocks)
            self._column_norms[count] = np.sqrt(squares).astype(self._wide)
        return self._column_norms[count]

    def _matrix(self, tensor: Tensor) -> Array:
        return all_values(tensor).astype(self._wide, copy=False).reshape(tensor.shape[0], -1)
