"""Reads the folder of one step as the state dict that DeepSpeed's `zero_to_fp32` makes of it."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.storage import MappedStorage
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.nodes import Node, expect_dict, stores_its_values
from tensorkeep.errors import CorruptError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, NotAssembledError, ReadFile, ReadOptions
from tensorkeep.sharded import zero_files
from tensorkeep.sharded.assembly import Chunk
from tensorkeep.sharded.incomplete import require_each_rank
from tensorkeep.sharded.piece_set import Block, PieceSet, interpreting, mismatch, missing_ranks
from tensorkeep.sharded.zero_files import ModelFile, OptimizerFile, partition_of
from tensorkeep.values.stream import rounded, same_bits

_FLOAT32 = DTYPES["float32"]
_FOR_RESUMING = ("optimizer", "lr_scheduler", "data_sampler", "random_ltd")
_DEEPSPEEDS_OWN = re.compile(
    r"module|buffer_names|shared_params|(frozen_)?param_\w+|ds_\w+|\w+_tensor_module_names"
    r"|(skipped|global)_steps|global_samples|[dm]p_world_size|checkpoint_parallel_dimensions"
    r"|universal_checkpoint_info"
)
_SAMPLE = 4096  # values by which a master without a name is recognised


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    """The model file of stage 1 or 2 is whole in 16 bits, so alone it is no set."""
    found = list(filter(zero_files.is_step_file, names))
    return [found] if any("zero_pp_rank_" in name for name in found) else []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    try:
        return _read_step(folder, options, read_file)
    except NotAssembledError:
        require_each_rank(folder)
        raise


def _read_step(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    names = folder.names()
    zero_files.require_data_parallel(names)
    with PieceSet(folder, options, read_file) as pieces:
        ranks, models = _read_ranks(pieces, names)
        weights: dict[Any, Node]
        model, is_stage_3 = models[0], bool(ranks) and ranks[0].is_stage_3
        if not ranks:
            with interpreting(model.name):
                weights = _unpartitioned(pieces, model)
        elif is_stage_3:
            weights = dict(_frozen_shares(pieces, models))
            weights.update(_by_parameters(pieces, model, ranks))
        else:
            weights = {**model.frozen, **dict(_by_groups(pieces, model, ranks))}
        tree = _state_dict(pieces, model, weights, is_stage_3)
        _record_unused(pieces, ranks, models)
        document = pieces.document(catalog.ZERO, tree)
    if "pytorch-lightning_version" in model.fields:
        for key, value in model.fields.items():
            if type(key) is str and not (key in _FOR_RESUMING or _DEEPSPEEDS_OWN.fullmatch(key)):
                document.record[key] = value
    return document


def _read_ranks(pieces: PieceSet, names: list[str]) -> tuple[list[OptimizerFile], list[ModelFile]]:
    optimizer_names = zero_files.by_rank(names, zero_files.OPTIMIZER_FILE)
    model_names = zero_files.by_rank(names, zero_files.MODEL_FILE)
    ranks, models = [], []
    for name in model_names.values():
        with interpreting(name):
            models.append(ModelFile.of(name, pieces.read(name).tree))
    for name in optimizer_names.values():
        with interpreting(name):
            ranks.append(OptimizerFile.of(name, pieces.read(name).tree))
    if not ranks and names == [zero_files.WHOLE_FILE] and not models[0].groups:
        return [], models  # stage 0
    if not ranks:
        raise missing_ranks(model_names, "the weights are in '*_optim_states.pt', and none is here")
    zero_files.require_ranks(optimizer_names, ranks[0].ranks, "optim")
    zero_files.require_one_optimizer(ranks)
    if not (models or ranks[0].is_stage_3):
        raise CorruptError(
            "'mp_rank_00_model_states.pt' is missing, and only it names the parameters",
            "Fetch it from where rank 0 saved",
        )
    zero_files.require_ranks(model_names, len(ranks) if ranks[0].is_stage_3 else 1, "model")
    zero_files.require_one_model(models)
    return ranks, models


def _state_dict(
    pieces: PieceSet, model: ModelFile, weights: dict[Any, Node], is_stage_3: bool
) -> OrderedDict[Any, Node]:
    """In the model's own order. What only `module` has is kept, where DeepSpeed would lose it."""
    for name in model.buffers & model.module.keys():
        weights.setdefault(name, _as_float32(model.module[name]))
    ties = _ties_in_module(model, weights) | model.ties
    weights |= {alias: weights[first] for alias, first in ties.items() if first in weights}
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


def _ties_in_module(model: ModelFile, weights: dict[Any, Node]) -> dict[Any, Any]:
    """DeepSpeed lists tied weights only since 0.9.2, but their 16-bit copies share memory."""
    views = {k: v.identity for k, v in model.module.items() if type(v) is Tensor and v.nbytes}
    firsts = {view: name for name, view in views.items() if name in weights}
    return {name: firsts[v] for name, v in views.items() if name not in weights and v in firsts}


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


def _record_unused(pieces: PieceSet, ranks: list[OptimizerFile], models: list[ModelFile]) -> None:
    """Record what is no weight. Reports do not name its files, which also hold weights."""
    for number, rank in enumerate(ranks):
        pieces.set_aside("optimizer", f"optimizer#rank{number}", pieces.files[rank.name].tree)
    for number, model in enumerate(models):
        pieces.set_aside("rounded", model.name, [model.module, model.frozen])
        for key, value in model.fields.items():  # the trainer may add anything, such as an average
            if key in _FOR_RESUMING:
                pieces.set_aside("optimizer", f"{key}#rank{number}", value)
            elif type(key) is str:
                pieces.set_aside("other", f"{key}#rank{number}" if number else key, value)


class _Joined:
    """Flat tensors, end to end."""

    def __init__(self, flats: Iterable[Block]) -> None:
        self._flats = list(flats)
        self._starts = list(accumulate((flat.values.shape[0] for flat in self._flats), initial=0))
        self.size = self._starts[-1]

    def between(self, start: int, stop: int) -> Iterator[Block]:
        index = bisect_right(self._starts, start) - 1
        while start < min(stop, self.size):
            (file, flat), end = self._flats[index], min(stop, self._starts[index + 1])
            offset = flat.offset + (start - self._starts[index]) * flat.strides[0]
            if end > start:
                yield Block(file, replace(flat, shape=(end - start,), offset=offset))
            start, index = end, index + 1


def _unpartitioned(pieces: PieceSet, model: ModelFile) -> dict[Any, Node]:
    """Stage 0 keeps its float32 masters without names, each group in the order of the model.

    A weight's master is the next one of the only group in which that rounds to the weight.
    """
    optimizer: dict[str, Any] = expect_dict(model.fields.get("optimizer") or {})
    groups = optimizer.get("fp32_groups") or [[f] for f in optimizer.get("fp32_groups_flat", ())]
    if not groups:  # it trained in float32
        return {}
    flats = [[_flattened(master) for master in group] for group in groups]
    joined = [_Joined(Block(model.name, flat) for flat in group) for group in flats]
    starts, found, seen = [0] * len(joined), dict[Any, Node](), set()
    for name, weight in model.module.items():
        if type(weight) is not Tensor or weight.dtype.kind != "float" or not weight.nbytes:
            continue
        if name in model.buffers or weight.identity in seen:
            continue
        seen.add(weight.identity)
        pieces.budget.spend(len(joined))
        size, sample = prod(weight.shape), _sample(weight)
        nexts = [[*group.between(at, at + size)] for group, at in zip(joined, starts, strict=True)]
        fitting = [
            number
            for number, parts in enumerate(nexts)
            if [part.values.shape for part in parts] == [(size,)]
            and same_bits(rounded(_sample(parts[0].values), weight.dtype), sample)
        ]
        for number in fitting if len(fitting) == 1 else ():
            found[name] = _parameter(pieces, weight.shape, nexts[number], weight)
            starts[number] += size
    if starts == [group.size for group in joined]:
        return found
    pieces.notes.append("Its float32 masters have no names, so these are the 16-bit weights")
    pieces.set_aside("other", "fp32_groups", groups)
    return {}


def _flattened(master: Node) -> Tensor:
    if not stores_its_values(master) or master.is_meta or master.fault():
        raise TypeError("a master weight is not a tensor")
    return Tensor.contiguous(master.row_major(), master.dtype, (prod(master.shape),))


def _sample(tensor: Tensor) -> Any:
    flat = _flattened(tensor)
    start = bytearray(min(flat.nbytes, _SAMPLE * flat.dtype.itemsize))
    flat.storage.read_into(0, memoryview(start))
    return np.frombuffer(start, flat.dtype.numpy)


def _by_groups(
    pieces: PieceSet, model: ModelFile, ranks: Sequence[OptimizerFile]
) -> Iterator[tuple[str, Tensor]]:
    """Stages 1 and 2 lay a group's parameters end to end, and give each rank one stretch."""
    paddings = ranks[0].paddings or [[0] * len(shapes) for shapes in model.groups]
    counts = [len(shapes) for shapes in model.groups]
    if len(counts) != len(ranks[0].flats) or counts != list(map(len, paddings)):
        raise mismatch(model.name, ranks[0].name, "their parameter groups differ")
    for group, shapes in enumerate(model.groups):
        joined = _Joined(Block(rank.name, rank.flats[group]) for rank in ranks)
        start, found = 0, {}
        for (name, shape), padding in zip(shapes.items(), paddings[group], strict=True):
            found[name] = list(joined.between(start, start + prod(shape)))
            start += prod(shape) + max(padding, 0)
        # The whole group is padded to a multiple of twice the number of ranks.
        if -start // (2 * len(ranks)) != -joined.size // (2 * len(ranks)):
            raise _wrong_size(model, ranks[0], start, joined.size)
        _require_in_place(ranks, group, found)
        for name, parts in found.items():
            yield name, _parameter(pieces, shapes[name], parts, ranks[0].flats[group])


def _by_parameters(
    pieces: PieceSet, model: ModelFile, ranks: Sequence[OptimizerFile]
) -> Iterator[tuple[str, Tensor]]:
    """Stage 3 cuts each parameter evenly, and a rank lays its padded shares end to end."""
    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    shares = {name: -(-prod(shape) // len(ranks)) for name, shape in shapes.items()}
    joined = [_Joined(Block(rank.name, flat) for flat in rank.flats) for rank in ranks]
    if joined[0].size != sum(shares.values()) or not ranks[0].flats:
        raise _wrong_size(model, ranks[0], sum(shares.values()), joined[0].size)
    start = 0
    for name, share in shares.items():
        pieces.budget.spend(len(ranks))
        padded = _Joined(part for rank in joined for part in rank.between(start, start + share))
        parts = list(padded.between(0, prod(shapes[name])))
        yield name, _parameter(pieces, shapes[name], parts, ranks[0].flats[0])
        start += share


def _frozen_shares(pieces: PieceSet, models: Sequence[ModelFile]) -> Iterator[tuple[str, Tensor]]:
    """Stage 3 keeps the shares of frozen parameters in the model files."""
    for name, shape in models[0].frozen_shapes.items():
        shares = []
        for model in models:
            with interpreting(model.name):
                shares.append(Block(model.name, partition_of(model.frozen[name])))
        parts = list(_Joined(shares).between(0, prod(shape)))
        yield name, _parameter(pieces, shape, parts, shares[0].values)


def _parameter(pieces: PieceSet, shape: Shape, parts: list[Block], like: Tensor) -> Tensor:
    """Its elements are those of `parts` in turn. One without any gets the dtype of `like`."""
    dtype = parts[0].values.dtype if parts else like.dtype
    chunks, start = {}, 0
    for part in parts:
        if part.values.dtype is not dtype:
            raise mismatch(part.file, parts[0].file, f"it has {part.values.dtype}, not {dtype}")
        chunks[Chunk((start,), part.values.shape)] = part
        start += part.values.shape[0]
    return Tensor.contiguous(pieces.assemble(dtype, (prod(shape),), chunks).storage, dtype, shape)


def _require_in_place(
    ranks: Sequence[OptimizerFile], group: int, found: dict[str, list[Block]]
) -> None:
    """A file does not record its rank, but it names the parameters in its partition."""
    expected = {(part.file, name) for name, parts in found.items() for part in parts}
    for rank in ranks:
        for name in rank.holds[group] if rank.holds and group < len(rank.holds) else ():
            if found.get(name) and (rank.name, name) not in expected:
                raise CorruptError(
                    f"{rank.name!r} holds part of {name!r:.200}, so it is another rank's file",
                    "Fetch the files again, each under its own name",
                )


def _wrong_size(model: ModelFile, rank: OptimizerFile, needed: int, held: int) -> CorruptError:
    difference = f"its parameters need {needed:,} values where the partitions have {held:,}"
    return mismatch(model.name, rank.name, difference)
