"""A language model's table of tokens: the names that it is tied to, and what its config says."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.errors import UsageError
from tensorkeep.values.stream import same_values

Config = dict[str, Any]  # a config.json, or nothing
Tensors = Mapping[str, AnyTensor]
_EMBEDDING = re.compile(
    r"(.*\.)?(wte|embed_tokens|shared|word_embeddings?|embeddings|embed_in|tok_embeddings)\.weight"
)
_HEAD = re.compile(
    r"(.*\.)?(\w*lm_head(\.out_proj)?|decoder|vocab_projector|proj_out|output_projection|embed_out)"
    r"\.(weight|bias)"
)
_WITH_A_HEAD = re.compile(r"CausalLM|LMHeadModel|MaskedLM|ForConditionalGeneration|ForPreTraining")
# Decoders whose head is not `lm_head.weight`, and has no bias to give that away.
_OTHER_HEADS = ("biogpt", "git", "gpt_neox_japanese", "kosmos-2", "rwkv", "trocr", "whisper")


def has_row_per_token(name: str) -> bool:
    return bool(_EMBEDDING.fullmatch(name) or _HEAD.fullmatch(name))


def tied_names(tensors: Tensors, config: Config, wanted: Iterable[str]) -> list[list[str]]:
    """The groups of names that are one tensor once the model is loaded, with `wanted` among them.

    safetensors has no ties, so there a tied head is left out, or is a copy.
    """
    table = _table(tensors)
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name in dict.fromkeys([*tensors, *wanted]):
        tensor = tensors.get(name)
        may_tie = _EMBEDDING.fullmatch(name) or (_HEAD.fullmatch(name) and _ties_head(config))
        if table and may_tie and name.endswith("weight"):
            is_tied = tensor is None or (type(tensor) is Tensor and same_values(tensor, table))
            tensor = table if is_tied else tensor
        elif may_tie and tensor is None:  # BERT's decoder shares the bias of its parent
            tensor = tensors.get(name.replace("decoder.bias", "bias"))
        groups[tensor.identity if tensor else name].append(name)
    return list(groups.values())


def unsaved_head(group: list[str], tensors: Tensors, config: Config) -> list[str]:
    """The name of the head that the config ties to `group`, if the file leaves that head out."""
    table = _table(tensors)
    if not (table and any(tensors.get(name) is table for name in group) and _ties_head(config)):
        return []
    if any(map(_HEAD.fullmatch, group)) or not _WITH_A_HEAD.search(
        f"{config.get('architectures')}"
    ):
        return []
    has_bias = any(tensor.shape == table.shape[:1] for tensor in tensors.values())
    if has_bias or config.get("is_encoder_decoder") or config.get("model_type") in _OTHER_HEADS:
        raise UsageError(
            f"the adapter replaces {group[0]!r} but not the head that is tied to it, and the base "
            "does not say what that head is called",
            "Give as the base a .pt file of the model's state_dict(), which has both names",
            paths=group,
        )
    return ["lm_head.weight"]


def with_tied_head(tree: Node, config: Config, notes: list[str]) -> Node:
    """A flat state dict with the head that its file leaves out, where the name of that is known."""
    tensors = tensors_by_path(tree)
    table = _table(tensors)
    if not (table and isinstance(tree, dict)) or any(map(_HEAD.fullmatch, tree)):
        return tree
    try:
        heads = unsaved_head(
            [name for name in tensors if name in tree and tensors[name] is table], tensors, config
        )
    except UsageError:
        notes.append("The source leaves out tied names, so load it with allow_partial_load=True")
        return tree
    notes += [f"{head!r} was added, as the config ties it to the embedding" for head in heads]
    return tree | dict.fromkeys(heads, table)


def config_changes(config: Config, before: Tensors, after: Tensors) -> Config:
    """The entries that must change for a model whose table has other rows or has left its head."""
    old, new, changes = _table(before), _table(after), {}
    if not (old and new):
        return {}
    text = _text_config(config)
    if old.shape[0] != new.shape[0] and text.get("vocab_size") == old.shape[0]:
        changes["vocab_size"] = new.shape[0]
    if _ties_head(config) and len(_untied(after, new)) > len(_untied(before, old)):
        changes["tie_word_embeddings"] = False
    if changes and text is not config:
        shared = {key: value for key, value in changes.items() if key in config or value is False}
        return {**shared, "text_config": text | changes}
    return changes


def _untied(tensors: Tensors, table: Tensor) -> list[str]:
    heads = {n: t for n, t in tensors.items() if _HEAD.fullmatch(n) and len(t.shape) == 2}
    return [n for n, t in heads.items() if type(t) is not Tensor or not same_values(t, table)]


def _table(tensors: Tensors) -> Tensor | None:
    named = (tensor for name, tensor in tensors.items() if _EMBEDDING.fullmatch(name))
    tables = (t for t in named if type(t) is Tensor and len(t.shape) == 2 and not t.is_meta)
    return max(tables, key=lambda table: table.shape, default=None)


def _text_config(config: Config) -> Config:
    return text if isinstance(text := config.get("text_config"), dict) else config


def _ties_head(config: Config) -> bool:
    """Older releases of transformers save the key only where it is false."""
    return bool((_text_config(config) | config).get("tie_word_embeddings", True))
