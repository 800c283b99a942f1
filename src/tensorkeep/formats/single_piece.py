"""Tells that a file is one piece of a sharded checkpoint, by its content or by its name."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Mapping
from math import prod
from typing import Any, TypeGuard

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Call, Node, Table
from tensorkeep.errors import TensorkeepWarning, printable
from tensorkeep.formats.document import Document

SHARDING = "DCP_SHARDING_INFO"  # the metadata of torch's HuggingFaceStorageWriter
ZERO_2_WEIGHTS, ZERO_3_WEIGHTS = "single_partition_of_fp32_groups", "fp32_flat_groups"
# As Megatron, NeMo, DeepSpeed, Llama and fairseq number their model-parallel ranks.
MODEL_RANK = (
    r"mp_rank_\d+(?:_\d+)*(?=[/\\]|$|_model_states)|tp_rank_\d+_pp_rank_\d+"
    r"|consolidated\.\d\d(?=\.)|model_part-\d+"
)
_OTHER_PIECE = (
    r"(\.piece|shard-\d{5}-model-\d{5}-of-\d{5}|layer_\d+(-model_\d+)?-model_states)(\.\w+)+$"
    r"|expert_\d+_mp_rank_\d+_\w+(\.\w+)+$|\.distcp$"
)
# In every name that those two match. It is quicker, both to compile and to run.
_MAY_BE_PIECE = re.compile(r"rank_|model|consolidated|\.piece|\.distcp")
_LATER_OFFSET = r'"saved_offsets": *\[[0, ]*[1-9]'
_MODEL_KEYS = ("model", "model0", "module", "mp_world_size")
_JOINED_FORMATS = ("dcp", "zero", "ranks")


def piece_note(document: Document) -> str | None:
    """None for a checkpoint that is whole."""
    lack = lack_of(document)
    if lack is None and _is_zero_model(document.tree):
        lack = "DeepSpeed keeps the float32 weights in the '*_optim_states.pt' beside it"
    return lack and (
        f"{document.name} is one piece of a sharded checkpoint: {lack}. For the whole, name the "
        "folder with the files of all ranks"
    )


def warn_of_piece(document: Document) -> None:
    """Warn that it is one rank's piece, except in a distributed job, which expects that."""
    if not document.piece_note:
        return
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        warnings.warn(printable(document.piece_note), TensorkeepWarning, stacklevel=3)


def lack_of(document: Document) -> str | None:
    """Why it is only a part of a model, if it is."""
    if document.format.name in _JOINED_FORMATS:
        return None
    by_content = lack_in(document.tree, document.table, document.metadata)
    return by_content or _lack_by_name(document.name)


def lack_in(tree: Node, table: Table, metadata: Mapping[str, str]) -> str | None:
    """As `lack_of`, by the content alone."""
    state = tree.get("optimizer_state_dict") if isinstance(tree, dict) else None
    if isinstance(state, dict) and (ZERO_2_WEIGHTS in state or ZERO_3_WEIGHTS in state):
        return (
            "it holds one rank's part of DeepSpeed's float32 weights and optimizer state, flat and "
            "without names. Keep it, as it may be the only copy of those weights"
        )
    if _is_zero_model(tree) and _has_empty_parameters(tree):
        return "its parameters are empty, since ZeRO-3 keeps them in the '*_optim_states.pt'"
    if (count := model_ranks(tree)) > 1:
        return f"it records that the model is spread over {count:,} ranks"
    is_later = SHARDING in metadata and re.search(_LATER_OFFSET, metadata[SHARDING])
    if is_later or not all(map(whole_of, filter(is_sharded, table.others))):
        return "it holds only one rank's part of each sharded tensor"
    return None


def is_named_as_piece(name: str) -> bool:
    return bool(_rank_in(name) or _lack_by_name(name))


def is_sharded(node: Node) -> TypeGuard[Call]:
    if type(node) is not Call or node.state is None:
        return False
    name = node.name
    return name.startswith("torch.distributed.") and name.endswith((".DTensor", ".ShardedTensor"))


def whole_of(node: Node) -> Tensor | None:
    """The values of a DTensor that a job of one rank saved."""
    fields = _attributes(node) if is_sharded(node) else {}
    mesh = _attributes(_attributes(fields.get("_spec")).get("mesh"))
    ranks, local = mesh.get("_rank_map") or mesh.get("mesh"), fields.get("_local_tensor")
    is_alone = type(ranks) is Tensor and prod(ranks.shape) == 1
    return local if is_alone and type(local) is Tensor else None


def model_ranks(tree: Node) -> int:
    """Over how many ranks a file of Megatron or DeepSpeed says that its model is spread."""
    if not isinstance(tree, dict) or not any(map(tree.get, _MODEL_KEYS)):
        return 1
    args = _attributes(tree.get("args"))
    stages = (args.get(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline", "expert"))
    spread = prod(count for count in stages if type(count) is int and 0 < count < 1 << 20)
    older = args.get("model_parallel_size") if "iteration" in tree else 1
    others = (tree.get("mp_world_size"), older)
    return max([spread, *(count for count in others if type(count) is int and count < 1 << 20)])


def _attributes(node: Node) -> dict[Any, Node]:
    parts = node.attribute_dicts() if type(node) is Call else [node]
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def _is_zero_model(tree: Node) -> TypeGuard[dict[Any, Node]]:
    return isinstance(tree, dict) and "module" in tree and bool(tree.get("param_shapes"))


def _has_empty_parameters(tree: dict[Any, Node]) -> bool:
    """Buffers do not count, since a model may have an empty one in any ZeRO stage."""
    module, groups = _attributes(tree["module"]), tree["param_shapes"]
    groups = groups if type(groups) is list else [groups]
    names = (name for group in groups for name in _attributes(group))
    return all(getattr(module.get(name), "shape", (0,)) == (0,) for name in names)


def _lack_by_name(name: str) -> str | None:
    if not _MAY_BE_PIECE.search(name):
        return None
    if re.search(_OTHER_PIECE, name):
        return "its name says so"
    if (rank := _rank_in(name)) is None:
        return None
    zeros = (rank.start() + found.end() for found in re.finditer(r"\d+", rank[0]))
    next_ranks = (f"{name[: end - 1]}1{name[end:]}" for end in zeros)
    if re.search("[1-9]", rank[0]) or any(map(os.path.exists, next_ranks)):
        return f"it is that of {rank[0]!r}, and the model is spread over several ranks"
    return None


def _rank_in(name: str) -> re.Match[str] | None:
    """In the name of the file, or in that of its folder."""
    return re.search(rf"(?:{MODEL_RANK})(?=[^/\\]*$|[/\\][^/\\]*$)", name)
