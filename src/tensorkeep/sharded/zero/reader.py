"""Reads the folder of one step as the state dict that DeepSpeed's `zero_to_fp32` makes of it."""

from __future__ import annotations

from collections import OrderedDict
from math import prod
from typing import Any

from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.storage import MappedStorage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import CorruptError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadFile, ReadOptions
from tensorkeep.sharded.pieces.assembly import stores_its_values
from tensorkeep.sharded.pieces.piece_set import PieceSet, interpreting, missing_ranks
from tensorkeep.sharded.zero import agreement, files, partitions
from tensorkeep.sharded.zero.files import ModelFile, OptimizerFile

_FLOAT32 = DTYPES["float32"]
_FOR_RESUMING = ("optimizer", "lr_scheduler", "data_sampler", "random_ltd")


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    """The model file of stage 1 or 2 is whole in 16 bits, so alone it is no set."""
    found = list(filter(files.is_step_file, names))
    return [found] if any("zero_pp_rank_" in name for name in found) else []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    names = folder.names()
    files.require_data_parallel(names)
    with PieceSet(folder, options, read_file) as pieces:
        ranks, models = _read_ranks(pieces, names)
        model = models[0]
        if ranks[0].is_stage_3:
            weights = dict(partitions.frozen_shares(pieces, models))
            weights.update(partitions.by_parameters(pieces, model, ranks))
        else:
            weights = {**model.frozen, **dict(partitions.by_groups(pieces, model, ranks))}
        tree = _state_dict(pieces, model, weights, ranks[0].is_stage_3)
        _set_rest_aside(pieces, ranks, models)
        return pieces.document(catalog.ZERO, tree)


def _read_ranks(pieces: PieceSet, names: list[str]) -> tuple[list[OptimizerFile], list[ModelFile]]:
    optimizer_names = agreement.by_rank(names, files.OPTIMIZER_FILE)
    model_names = agreement.by_rank(names, files.MODEL_FILE)
    ranks, models = [], []
    for name in model_names.values():
        with interpreting(name):
            models.append(ModelFile.of(name, pieces.read(name).tree))
    for name in optimizer_names.values():
        with interpreting(name):
            ranks.append(OptimizerFile.of(name, pieces.read(name).tree))
    if not ranks:
        raise missing_ranks(model_names, "the weights are in '*_optim_states.pt', and none is here")
    agreement.require_ranks(optimizer_names, ranks[0].ranks, "optim")
    agreement.require_one_optimizer(ranks)
    if not (models or ranks[0].is_stage_3):
        raise CorruptError(
            "'mp_rank_00_model_states.pt' is missing, and only it names the parameters",
            "Fetch it from where rank 0 saved",
        )
    agreement.require_ranks(model_names, len(ranks) if ranks[0].is_stage_3 else 1, "model")
    agreement.require_one_model(models)
    return ranks, models


def _state_dict(
    pieces: PieceSet, model: ModelFile, weights: dict[Any, Node], is_stage_3: bool
) -> OrderedDict[Any, Node]:
    """In the model's own order. What only `module` has is kept, where DeepSpeed would lose it."""
    for name in model.buffers & model.module.keys():
        weights.setdefault(name, _as_float32(model.module[name]))
    weights |= {alias: weights[first] for alias, first in model.ties.items() if first in weights}
    tree = OrderedDict({**model.module, **weights})
    if (versions := getattr(model.module, "_metadata", None)) is not None:
        vars(tree)["_metadata"] = versions
    if is_stage_3 and (
        empty := [key for key in tree if key not in weights and _is_stub(tree[key])]
    ):
        pieces.notes.append(
            f"No rank saved the values of {listing(map(str, empty))}, so they are left out"
        )
        for key in empty:
            del tree[key]
    return tree


def _is_stub(node: Node) -> bool:
    """What stage 3 leaves in the module for a partitioned parameter."""
    return type(node) is Tensor and prod(node.shape) == 0


def _as_float32(buffer: Node) -> Node:
    if not stores_its_values(buffer) or buffer.is_meta or buffer.fault():
        return buffer
    if (old := buffer.dtype).kind != "float" or old is _FLOAT32:
        return buffer
    inputs = [(buffer.row_major(), old.itemsize)]
    storage = MappedStorage(inputs, 4, lambda raw: raw.view(old.numpy).astype("f4"), _FLOAT32)
    return Tensor.contiguous(storage, _FLOAT32, buffer.shape)


def _set_rest_aside(pieces: PieceSet, ranks: list[OptimizerFile], models: list[ModelFile]) -> None:
    """Optimizer state does not go by the name of its file, lest someone delete that."""
    for number, rank in enumerate(ranks):
        pieces.set_aside("optimizer", f"optimizer#rank{number}", pieces.files[rank.name].tree)
    for number, model in enumerate(models):
        pieces.set_aside("rounded", model.name, [model.module, model.frozen])
        for key, value in model.fields.items():  # the trainer may add anything, such as an average
            if key in _FOR_RESUMING:
                pieces.set_aside("optimizer", f"{key}#rank{number}", value)
            elif type(key) is str:
                pieces.set_aside("other", f"{key}#rank{number}" if number else key, value)
