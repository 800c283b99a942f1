"""Tells that a file is one rank's piece of a checkpoint, and what it therefore lacks."""

from __future__ import annotations

import re
import sys
import warnings

from tensorkeep.core.tree.nodes import Call, Node
from tensorkeep.errors import TensorkeepWarning, printable
from tensorkeep.files.places import base_name
from tensorkeep.formats.document import Document

SAFETENSORS_PIECE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
SHARDING = "DCP_SHARDING_INFO"
ZERO_2_WEIGHTS, ZERO_3_WEIGHTS = "single_partition_of_fp32_groups", "fp32_flat_groups"
_LATER_OFFSET = re.compile(r'"saved_offsets": *\[[0, ]*[1-9]')


def is_sharded(node: Node) -> bool:
    if type(node) is not Call or node.state is None:
        return False
    name = node.name
    return name.startswith("torch.distributed.") and name.endswith((".DTensor", ".ShardedTensor"))


def piece_note(document: Document) -> str | None:
    """None for a checkpoint that is whole."""
    if (lack := _lack(document)) is None:
        return None
    return (
        f"{document.name} is one piece of a sharded checkpoint: {lack}. For the whole, name the "
        "folder with the files of all ranks"
    )


def warn_of_piece(document: Document) -> None:
    """In a distributed job, a rank that reads one piece means to."""
    if not document.piece_note:
        return
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        warnings.warn(printable(document.piece_note), TensorkeepWarning, stacklevel=3)


def _lack(document: Document) -> str | None:
    tree = document.tree if isinstance(document.tree, dict) else {}
    state = tree.get("optimizer_state_dict")
    if isinstance(state, dict) and (ZERO_2_WEIGHTS in state or ZERO_3_WEIGHTS in state):
        return (
            "it holds one rank's part of DeepSpeed's float32 weights and optimizer state, flat and "
            "without names. Keep it, as it may be the only copy of those weights"
        )
    if "module" in tree and tree.get("param_shapes"):
        module = tree["module"] if isinstance(tree["module"], dict) else {}
        if any(getattr(value, "shape", None) == (0,) for value in module.values()):
            return "its parameters are empty, since ZeRO-3 keeps them in the '*_optim_states.pt'"
        return "DeepSpeed keeps the float32 weights in the '*_optim_states.pt' beside it"
    if any(map(is_sharded, document.table.others)) or _is_written_by_one_rank(document):
        return "it holds only one rank's part of each sharded tensor"
    return None


def _is_written_by_one_rank(document: Document) -> bool:
    """The shards of rank 0 all start at 0, so only its name tells."""
    if SHARDING not in document.metadata:
        return False
    is_later = _LATER_OFFSET.search(document.metadata[SHARDING])
    return bool(is_later or SAFETENSORS_PIECE.fullmatch(base_name(document.name)))
