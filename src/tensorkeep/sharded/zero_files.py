"""What the files of one DeepSpeed step hold, and whether they are all there and of one save."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.core.tree.nodes import Node, expect, expect_dict, expect_sequence, stores_its_values
from tensorkeep.formats.document import NotAssembledError
from tensorkeep.formats.single_piece import ZERO_2_WEIGHTS, ZERO_3_WEIGHTS
from tensorkeep.pickling.torch_reading import ints
from tensorkeep.sharded.piece_set import mismatch, missing_ranks

OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d{1,6})_?mp_rank_\d+_optim_states\.pt")
MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d{1,6})_?)?mp_rank_\d+_model_states\.pt")
WHOLE_FILE = "mp_rank_00_model_states.pt"  # all that stage 0 writes
_OTHER_FILES = {
    "expert": re.compile(r"(expp_rank|(layer_\d+_)?expert)_\d+_mp_rank_\d+_\w+_states\.pt"),
    "pipeline": re.compile(r"layer_\d+(-model_\d+)?-model_states\.pt"),
    "tensor": re.compile(r".*mp_rank_0*[1-9]\d*_(model|optim)_states\.pt"),
}
_SAMPLE = 4096  # bytes from each end of a partition
_MOST_SAMPLED = 4  # partitions of a rank
_TELLING = 64  # different bytes in a sample, which no constant initialization has


def is_step_file(name: str) -> bool:
    kinds = (OPTIMIZER_FILE, MODEL_FILE, *_OTHER_FILES.values())
    return name.endswith("_states.pt") and any(kind.fullmatch(name) for kind in kinds)


def require_data_parallel(names: list[str]) -> None:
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
        flats = list(map(partition_of, flats))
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


def partition_of(node: Node) -> Tensor:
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
        import numpy as np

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


def by_rank(names: list[str], pattern: re.Pattern[str]) -> dict[int, str]:
    found: dict[int, str] = {}
    for match in filter(None, map(pattern.fullmatch, names)):
        if (other := found.setdefault(int(match[1] or 0), match[0])) != match[0]:
            raise mismatch(match[0], other, f"both are of rank {int(match[1] or 0)}")
    return dict(sorted(found.items()))


def require_ranks(names: dict[int, str], count: int, kind: str) -> None:
    if absent := [rank for rank in range(count) if rank not in names]:
        pattern = f"*rank_{absent[0]}_mp_rank_00_{kind}_states.pt"
        raise missing_ranks(absent, f"{count:,} saved it, and there is no {pattern!r}")
    for rank, name in names.items():
        if rank >= count:
            raise mismatch(name, names[0], f"it is of rank {rank}, and only {count:,} saved that")


def require_one_optimizer(ranks: Sequence[OptimizerFile]) -> None:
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


def require_one_model(models: Sequence[ModelFile]) -> None:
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
    head, tail = (bytearray(min(_SAMPLE, storage.nbytes)) for _ in range(2))
    storage.read_into(0, memoryview(head))
    storage.read_into(storage.nbytes - len(tail), memoryview(tail))
    return bytes(head + tail)
