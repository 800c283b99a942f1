"""Reads the folder of one step as the state dict that DeepSpeed's `zero_to_fp32` makes of it."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any, TypeVar

import numpy as np

from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.core.tree.nodes import Node, expect, expect_dict, expect_sequence, stores_its_values
from tensorkeep.errors import CorruptError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, NotAssembledError, ReadFile, ReadOptions
from tensorkeep.formats.single_piece import ZERO_2_WEIGHTS, ZERO_3_WEIGHTS
from tensorkeep.pickling.torch_reading import ints
from tensorkeep.sharded.assembly import (
    Block,
    Chunk,
    PieceSet,
    interpreting,
    mismatch,
    missing_ranks,
)
from tensorkeep.sharded.incomplete import require_each_rank
from tensorkeep.values.stream import all_values, cast_storage, rounded, same_bits, sliced

_FLOAT32 = DTYPES["float32"]
_FOR_RESUMING = ("optimizer", "lr_scheduler", "data_sampler", "random_ltd")
_DEEPSPEEDS_OWN = re.compile(
    r"module|buffer_names|shared_params|(frozen_)?param_\w+|ds_\w+|\w+_tensor_module_names"
    r"|(skipped|global)_steps|global_samples|[dm]p_world_size|checkpoint_parallel_dimensions"
    r"|universal_checkpoint_info"
)
_SAMPLE_VALUES = 4096  # values by which a master without a name is recognised
_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d{1,6})_?mp_rank_\d+_optim_states\.pt")
_MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d{1,6})_?)?mp_rank_\d+_model_states\.pt")
WHOLE_FILE = "mp_rank_00_model_states.pt"  # all that stage 0 writes
_OTHER_FILES = {
    "expert": re.compile(r"(expp_rank|(layer_\d+_)?expert)_\d+_mp_rank_\d+_\w+_states\.pt"),
    "pipeline": re.compile(r"layer_\d+(-model_\d+)?-model_states\.pt"),
    "tensor": re.compile(r".*mp_rank_0*[1-9]\d*_(model|optim)_states\.pt"),
}
_SAMPLE_BYTES = 4096  # bytes from each end of a partition
_MOST_SAMPLED = 4  # partitions of a rank
_TELLING = 64  # different bytes in a sample, which no constant initialization has


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    """A model file alone is not a set, since in stage 1 or 2 it has all weights, in 16 bits."""
    found = list(filter(is_step_file, names))
    return [found] if any("zero_pp_rank_" in name for name in found) else []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    try:
        return _read_step(folder, options, read_file)
    except NotAssembledError:
        require_each_rank(folder)
        raise


def _read_step(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    names = folder.names()
    _require_data_parallel(names)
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
    optimizer_names = _by_rank(names, _OPTIMIZER_FILE)
    model_names = _by_rank(names, _MODEL_FILE)
    ranks, models = [], []
    for name in model_names.values():
        with interpreting(name):
            models.append(ModelFile.of(name, pieces.read(name).tree))
    for name in optimizer_names.values():
        with interpreting(name):
            ranks.append(OptimizerFile.of(name, pieces.read(name).tree))
    if not ranks and names == [WHOLE_FILE] and not models[0].groups:
        return [], models  # stage 0
    if not ranks:
        raise missing_ranks(model_names, "the weights are in '*_optim_states.pt', and none is here")
    _require_ranks(optimizer_names, ranks[0].ranks, "optim")
    _require_one_optimizer(ranks)
    if not (models or ranks[0].is_stage_3):
        raise CorruptError(
            "'mp_rank_00_model_states.pt' is missing, and only it names the parameters",
            "Fetch it from where rank 0 saved",
        )
    _require_ranks(model_names, len(ranks) if ranks[0].is_stage_3 else 1, "model")
    _require_one_model(models)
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
    storage = cast_storage(buffer.row_major(), old, _FLOAT32)
    return Tensor.contiguous(storage, _FLOAT32, buffer.shape)


def _record_unused(pieces: PieceSet, ranks: list[OptimizerFile], models: list[ModelFile]) -> None:
    """Record all that is no weight, under names that are not those of files with weights."""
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
            if end > start:
                first = self._starts[index]
                yield Block(file, sliced(flat, 0, start - first, end - first))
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
        if len(fitting) == 1:
            (number,) = fitting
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
    return all_values(sliced(flat, 0, 0, min(flat.shape[0], _SAMPLE_VALUES)))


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
                shares.append(Block(model.name, _partition_of(model.frozen[name])))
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


def is_step_file(name: str) -> bool:
    kinds = (_OPTIMIZER_FILE, _MODEL_FILE, *_OTHER_FILES.values())
    return name.endswith("_states.pt") and any(kind.fullmatch(name) for kind in kinds)


def _require_data_parallel(names: list[str]) -> None:
    for kind, pattern in _OTHER_FILES.items():
        if name := next(filter(pattern.fullmatch, names), None):
            raise _other_parallelism(kind, f"there is {name!r}")


@dataclass
class OptimizerFile:
    """One rank's partition of the float32 weights, beside its optimizer state."""

    name: str
    is_stage_3: bool
    ranks: int
    flats: list[Tensor]  # one for each parameter group, or in stage 3 for each subgroup
    paddings: list[list[int]] | None  # after each parameter of each group
    holds: list[list[str]] | None  # the parameters that reach into each of `flats`, if known
    step: float | None

    @classmethod
    def of(cls, name: str, tree: Node) -> OptimizerFile:
        state = expect_dict(expect_dict(tree)["optimizer_state_dict"])
        is_stage_3 = ZERO_3_WEIGHTS in state
        flats = expect(state[ZERO_3_WEIGHTS if is_stage_3 else ZERO_2_WEIGHTS], list, "weights")
        counts = state["partition_count"]
        counts = {expect(n, int, "a count") for n in (counts if type(counts) is list else [counts])}
        if len(counts) > 1:
            raise _other_parallelism("expert", "its groups have different numbers of partitions")
        if not 0 < max(counts) < 1_000_000:
            raise ValueError(f"it counts {max(counts):,} ranks")
        paddings = None
        if (listed := state.get("param_alignment_paddings")) is not None:
            groups = (expect_sequence(g, "paddings") for g in expect_sequence(listed, "paddings"))
            paddings = [[expect(n, int, "a padding") for n in group] for group in groups]
        inner = state.get("optimizer_state_dict" if is_stage_3 else "base_optimizer_state")
        flats = list(map(_partition_of, flats))
        return cls(
            name, is_stage_3, max(counts), flats, paddings, _names_in_partition(tree), _step(inner)
        )


@dataclass
class ModelFile:
    """The names and shapes, the buffers and the frozen parameters. Stage 3 has one per rank."""

    name: str
    fields: dict[Any, Node]
    module: dict[Any, Node]
    groups: list[dict[str, Shape]]
    frozen_shapes: dict[str, Shape]
    frozen: dict[Any, Node]
    buffers: set[str]
    ties: dict[str, str]  # each further name of a parameter, with its first
    step: int

    @classmethod
    def of(cls, name: str, tree: Node) -> ModelFile:
        fields = expect_dict(tree)
        _require_data_parallel_fields(fields)
        shapes = fields["param_shapes"] or []
        groups = [shapes] if isinstance(shapes, dict) else expect_sequence(shapes, "param_shapes")
        ties = expect_dict(fields.get("shared_params") or {})
        return cls(
            name,
            fields,
            expect_dict(fields["module"]),
            list(map(_shapes, groups)),
            _shapes(fields.get("frozen_param_shapes") or {}),
            expect_dict(fields.get("frozen_param_fragments") or {}),
            set(map(_name, expect_sequence(fields.get("buffer_names") or (), "buffer_names"))),
            {_name(alias): _name(first) for alias, first in ties.items()},
            expect(fields.get("global_steps", 0), int, "the step"),
        )


def _partition_of(node: Node) -> Tensor:
    if not stores_its_values(node) or node.is_meta or len(node.shape) != 1:
        raise TypeError("a partition is not a flat tensor")
    return node


def _name(node: Node) -> str:
    return expect(node, str, "a name")


def _shapes(node: Node) -> dict[str, Shape]:
    shapes = {_name(name): ints(shape) for name, shape in expect_dict(node).items()}
    if any(size < 0 for shape in shapes.values() for size in shape):
        raise ValueError("a parameter has a negative size")
    return shapes


def _names_in_partition(tree: Node) -> list[list[str]] | None:
    """The parameters in each group's partition. With round-robin gradients that is unknown."""
    config = expect_dict(tree).get("ds_config")
    settings = config.get("zero_optimization") if isinstance(config, dict) else None
    mappings = expect_dict(expect_dict(tree)["optimizer_state_dict"]).get("param_slice_mappings")
    if not (mappings and isinstance(settings, dict)) or settings.get("round_robin_gradients"):
        return None
    return [list(map(_name, expect_dict(group))) for group in expect_sequence(mappings, "slices")]


def _step(optimizer: Node) -> float | None:
    """How often the first partition was updated, if the optimizer counts that."""
    if not is_optimizer_state(optimizer) or not isinstance(optimizer["state"], dict):
        return None
    records = [*optimizer["state"].values(), *optimizer["param_groups"]]
    step = next((r["step"] for r in records if isinstance(r, dict) and "step" in r), None)
    if type(step) is Tensor and not (step.shape or step.is_meta) and step.dtype.kind == "float":
        return float(np.frombuffer(step.row_major().read(), step.dtype.numpy)[0])
    return step if isinstance(step, int | float) and 0 <= step < 1 << 63 else None


def _require_data_parallel_fields(fields: dict[Any, Node]) -> None:
    degrees = expect_dict(fields.get("checkpoint_parallel_dimensions") or {})
    evidence = {
        "expert": (fields, ("ds_autoep_layers", "autoep_layers", "num_experts")),
        "pipeline": (degrees, ("pp_degree",)),
        "tensor": (fields | degrees, ("tp_degree", "mp_world_size")),
    }
    for kind, (record, keys) in evidence.items():
        for key in keys:
            if record.get(key) and record[key] != 1:
                raise _other_parallelism(kind, f"it records {key!r}")


def _other_parallelism(kind: str, evidence: str) -> NotAssembledError:
    return NotAssembledError(
        f"it is a DeepSpeed checkpoint with {kind} parallelism ({evidence}), whose files we do "
        "not put together",
        "Use DeepSpeed's ds_to_universal.py, or the converter of the code that trained it. Each "
        "file opens alone",
    )


_File = TypeVar("_File", ModelFile, OptimizerFile)


def _by_rank(names: list[str], pattern: re.Pattern[str]) -> dict[int, str]:
    found: dict[int, str] = {}
    for match in filter(None, map(pattern.fullmatch, names)):
        if (other := found.setdefault(int(match[1] or 0), match[0])) != match[0]:
            raise mismatch(match[0], other, f"both are of rank {int(match[1] or 0)}")
    return dict(sorted(found.items()))


def _require_ranks(names: dict[int, str], count: int, kind: str) -> None:
    if absent := [rank for rank in range(count) if rank not in names]:
        pattern = f"*rank_{absent[0]}_mp_rank_00_{kind}_states.pt"
        raise missing_ranks(absent, f"{count:,} saved it, and there is no {pattern!r}")
    for rank, name in names.items():
        if rank >= count:
            raise mismatch(name, names[0], f"it is of rank {rank}, and only {count:,} saved that")


def _require_one_optimizer(ranks: Sequence[OptimizerFile]) -> None:
    _require_equal(ranks, "the number of ranks", lambda rank: rank.ranks)
    _require_equal(ranks, "the stage", lambda rank: 3 if rank.is_stage_3 else "1 or 2")
    _require_equal(ranks, "the number of groups", lambda rank: len(rank.flats))
    _require_equal([r for r in ranks if r.step is not None], "the step", lambda rank: rank.step)
    if ranks[0].is_stage_3:
        _require_equal(ranks, "the size", lambda rank: tuple(flat.shape[0] for flat in rank.flats))
        _require_distinct(ranks)
        return
    for group in range(len(ranks[0].flats)):  # only the last partitions are cut short
        sizes = [rank.flats[group].shape[0] for rank in ranks]
        for rank, size in zip(ranks, sizes, strict=True):
            if not sizes[0] - 2 * len(ranks) < size <= sizes[0]:
                raise mismatch(rank.name, ranks[0].name, f"it has {size:,} values of {sizes[0]:,}")


def _require_one_model(models: Sequence[ModelFile]) -> None:
    _require_equal(models, "the step", lambda model: model.step)
    for model in models[1:]:
        if (model.groups, model.frozen_shapes) != (models[0].groups, models[0].frozen_shapes):
            raise mismatch(model.name, models[0].name, "their parameters differ")


def _require_equal(files: Sequence[_File], what: str, fact: Callable[[_File], Hashable]) -> None:
    """Blames a file that differs from most."""
    facts = [fact(file) for file in files]
    for usual, _ in Counter(facts).most_common(1):
        for file, own in zip(files, facts, strict=True):
            if own != usual:
                other = files[facts.index(usual)].name
                raise mismatch(file.name, other, f"{what} is {own!s:.80}, not {usual!s:.80}")


def _require_distinct(ranks: Sequence[OptimizerFile]) -> None:
    """Nothing in a file of stage 3 tells its rank, so only its values show that it is a copy."""
    first_with: dict[bytes, str] = {}
    for rank in ranks:
        sample = b"".join(map(_ends, (flat.row_major() for flat in rank.flats[:_MOST_SAMPLED])))
        if len(set(sample)) >= _TELLING and first_with.setdefault(sample, rank.name) != rank.name:
            raise mismatch(rank.name, first_with[sample], "one is a copy of the other")


def _ends(storage: Storage) -> bytes:
    head, tail = (bytearray(min(_SAMPLE_BYTES, storage.nbytes)) for _ in range(2))
    storage.read_into(0, memoryview(head))
    storage.read_into(storage.nbytes - len(tail), memoryview(tail))
    return bytes(head + tail)
