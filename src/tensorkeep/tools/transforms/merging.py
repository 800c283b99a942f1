"""Finds the place of each part of an adapter in a base, and gives the tree with the two merged."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Tensor, row_major_strides
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Node, expect_dict
from tensorkeep.core.tree.paths import edit, tensors_by_path, walk
from tensorkeep.core.tree.prefixes import align
from tensorkeep.errors import MismatchError, listing
from tensorkeep.tools.transforms import embeddings
from tensorkeep.tools.transforms.adapter import Adapter
from tensorkeep.tools.transforms.embeddings import Config
from tensorkeep.values.cast import cast_storage
from tensorkeep.values.lora import MergedStorage, Update
from tensorkeep.values.stream import same_values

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
