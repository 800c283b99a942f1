"""Reads what a pickled DTensor or ShardedTensor says of itself. None of its classes is run."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.views import Shape, Tensor, row_major_strides
from tensorkeep.core.tree.nodes import (
    Call,
    Global,
    Node,
    Table,
    expect,
    expect_sequence,
    stores_its_values,
)
from tensorkeep.formats.document import NotAssembledError
from tensorkeep.formats.single_piece import is_sharded
from tensorkeep.pickling.torch_reading import ints
from tensorkeep.sharded.assembly import Chunk

Indices = list[range]  # along one axis, in the order in which the rank has them


class Cut(NamedTuple):
    """What one dimension of the mesh does to the tensor, as seen by one rank."""

    axis: int
    ranks: int
    coordinate: int
    split_factor: int = 1  # of a strided shard, which takes its share of each of so many parts


@dataclass
class LocalPart:
    """What one rank has of a tensor."""

    dtype: DType
    shape: Shape  # of the whole
    layout: Hashable  # equal on all ranks
    blocks: dict[Chunk, Tensor]
    rank: int | None  # in the whole job
    peers: set[int]  # the ranks that the tensor is spread over, as far as is known
    job: set[int]  # all ranks that it tells of


class LocalParts:
    """Reads each sharded tensor once, and each mesh, which all tensors of a file share."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._meshes: dict[Call, _Mesh] = {}
        self._parts: dict[Call, LocalPart] = {}

    def ranks_within(self, table: Table) -> Iterator[tuple[int | None, set[int]]]:
        """For each sharded tensor, the rank that saved it, if known, and those of the job."""
        for node in (each for each in table.others if type(each) is Call and is_sharded(each)):
            saver = self._mesh_of(node) if node.name.endswith(".DTensor") else self.of(node)
            yield saver.rank, saver.job

    def of(self, node: Call) -> LocalPart:
        if node not in self._parts:
            if node.name.endswith(".DTensor"):
                self._parts[node] = _of_dtensor(node, self._mesh_of(node), self._budget)
            else:
                self._parts[node] = _of_sharded_tensor(node, self._budget)
        return self._parts[node]

    def _mesh_of(self, dtensor: Call) -> _Mesh:
        saved = expect(_fields(_fields(dtensor)["_spec"])["mesh"], Call, "a mesh")
        if saved not in self._meshes:
            self._meshes[saved] = _Mesh(_fields(saved), self._budget)
        return self._meshes[saved]


def _of_dtensor(node: Call, mesh: _Mesh, budget: Budget) -> LocalPart:
    local, spec = _values(_fields(node)["_local_tensor"]), _fields(_fields(node)["_spec"])
    shape = _shape(expect(spec["tensor_meta"], Call, "a tensor's description").args[0])
    blocks: dict[Chunk, Tensor] = {}
    layout = None
    if mesh.coordinate is not None:
        cuts = list(_cuts(spec, mesh.shape, mesh.coordinate, len(shape)))
        budget.spend(prod(cut.split_factor for cut in cuts) ** 2)
        layout = tuple(cut._replace(coordinate=0) for cut in cuts)
        blocks = _blocks(local, shape, cuts)
    return LocalPart(local.dtype, shape, layout, blocks, mesh.rank, mesh.ranks, mesh.job)


def _blocks(local: Tensor, shape: Shape, cuts: list[Cut]) -> dict[Chunk, Tensor]:
    for reading in (in_order_made(cuts) or cuts, cuts):
        held = indices_held(shape, reading)
        expected = _local_shape(held)
        if 0 in expected and 0 in local.shape:
            return {}
        if expected == local.shape:
            found = {}
            for chunk, offsets in _rectangles(held):
                offset = local.offset + sum(map(mul, offsets, local.strides))
                found[chunk] = replace(local, shape=chunk.sizes, offset=offset)
            return found
    raise ValueError(f"it has {list(local.shape)} of a DTensor that gives it {list(expected)}")


def _cuts(spec: dict[Any, Node], mesh: Shape, coordinate: Shape, axes: int) -> Iterator[Cut]:
    """In the order in which they are made."""
    cuts = {}
    listed = zip(expect_sequence(spec["placements"], "placements"), mesh, coordinate, strict=True)
    for number, (placement, ranks, at) in enumerate(listed):
        kind = expect(placement, Call, "a placement").name.rpartition(".")[2]
        if kind in ("Shard", "_StridedShard"):
            fields = _fields(placement)
            axis = range(axes)[expect(fields["dim"], int, "an axis")]
            factor = max(expect(fields.get("split_factor", 1), int, "a split factor"), 1)
            cuts[number] = Cut(axis, ranks, at, factor)
        elif kind != "Replicate":
            raise _not_assembled(f"a DTensor with the placement {kind:.80}")
    orders = expect_sequence(spec.get("shard_order") or (), "the order of shards")
    entries = (expect(entry, Call, "an order").args for entry in orders)
    order = [number for _, numbers in entries for number in ints(numbers)]
    is_plain = all(cut.split_factor == 1 for cut in cuts.values())
    return map(cuts.__getitem__, order if is_plain and sorted(order) == list(cuts) else cuts)


class _Mesh:
    """Older versions of torch save a tensor of its ranks, and newer ones strides into the job's."""

    def __init__(self, fields: dict[Any, Node], budget: Budget) -> None:
        if "_layout" in fields and "_rank_map" in fields:
            table, axes = fields["_rank_map"], _axes(_fields(fields["_layout"]), budget)
        else:
            table = expect(fields.get("mesh") or fields["_mesh"], Tensor, "a mesh")
            steps = zip(_shape(table.shape), row_major_strides(table.shape), strict=True)
            axes = [range(0, size * step, step) for size, step in steps]
        job = _numbers(table, budget)
        self.shape, self.job = tuple(map(len, axes)), set(job)
        saved = fields["_coordinate_on_dim"]
        self.coordinate = None if saved is None else _shape(saved)
        self.rank: int | None = None
        self.ranks: set[int] = set()
        if self.coordinate is None:
            return
        budget.spend(prod(self.shape))
        own = sum(axis[at] for axis, at in zip(axes, self.coordinate, strict=True))
        if type(rank := fields.get("_rank")) is int:
            first = job.index(rank) - own
        elif len(job) == prod(self.shape):
            first = 0
        else:  # it is a slice of the job, and does not say which
            return
        self.rank = job[first + own]
        self.ranks = {job[first + sum(steps)] for steps in product(*axes)}


def _axes(layout: dict[Any, Node], budget: Budget) -> list[Sequence[int]]:
    """For each dimension of a mesh, how far into the job's ranks each coordinate leads."""
    if "axes" in layout:
        listed = map(_fields, expect_sequence(layout["axes"], "a mesh's axes"))
        pairs = [(axis["shape"], axis["stride"]) for axis in listed]
    else:
        pairs = list(zip(_tuple(layout["shape"]), _tuple(layout["stride"]), strict=True))
    axes: list[Sequence[int]] = []
    for sizes, strides in ((_shape(_tuple(a)), _shape(_tuple(b))) for a, b in pairs):
        budget.spend(prod(size or 1 for size in sizes))
        axes.append([sum(map(mul, at, strides)) for at in product(*map(range, sizes))])
    return axes


def _of_sharded_tensor(node: Call, budget: Budget) -> LocalPart:
    shards, described, group, *_ = expect(node.state, tuple, "a ShardedTensor's state")
    whole, group = _fields(described), _fields(group)
    properties = expect(whole["tensor_properties"], Call, "a tensor's properties").state
    dtype = DTYPES[expect(expect(properties, tuple, "properties")[0], Global, "a dtype").name]
    listed = expect(whole["shards_metadata"], list, "a list of shards")
    budget.spend(len(listed) + len(expect(shards, list, "a list of shards")))
    blocks = {}
    for shard in map(_fields, shards):
        chunk, values = _chunk(shard["metadata"]), _values(shard["tensor"])
        if 0 in chunk.sizes:
            continue
        if values.shape != chunk.sizes or values.dtype is not dtype:
            raise ValueError(f"it has a {values!r} for a shard of {dtype}{list(chunk.sizes)}")
        blocks[chunk] = values
    rank, count = (
        expect(group[key], int, "a rank") for key in ("global_rank", "global_world_size")
    )
    budget.spend(abs(count))
    job = set(range(count))
    peers = job if group["local_world_size"] == count else set()
    return LocalPart(
        dtype, _shape(whole["size"]), tuple(map(_chunk, listed)), blocks, rank, peers, job
    )


def _chunk(metadata: Node) -> Chunk:
    return Chunk(
        _shape(_fields(metadata)["shard_offsets"]), _shape(_fields(metadata)["shard_sizes"])
    )


def _values(node: Node) -> Tensor:
    if type(node) is Call:
        raise _not_assembled(f"a shard of the class {node.name:.200}")
    tensor = expect(node, Tensor, "a shard")
    if tensor.is_meta or not stores_its_values(tensor):
        raise _not_assembled("a shard that is on the meta device, quantized or conjugated")
    return tensor


def _numbers(node: Node, budget: Budget) -> list[int]:
    tensor = _values(node)
    budget.spend(prod(tensor.shape))
    if tensor.dtype.kind != "int" or tensor.fault():
        raise TypeError("a mesh does not hold ranks")
    return list(map(int, np.frombuffer(tensor.row_major().read(), tensor.dtype.numpy)))


def _shape(node: Node) -> Shape:
    if min(numbers := ints(node), default=0) < 0 or max(numbers, default=0) >> 59:
        raise ValueError(f"{list(numbers)} are not sizes")
    return numbers


def _tuple(node: Node) -> tuple[Node, ...]:
    return node if type(node) is tuple else (node,)


def _fields(node: Node) -> dict[Any, Node]:
    parts = expect(node, Call, "a record").attribute_dicts()
    return parts[0] if len(parts) == 1 else {k: v for part in parts for k, v in part.items()}


def _not_assembled(what: str) -> NotAssembledError:
    return NotAssembledError(
        f"it holds {what}, which only torch can put together",
        "Load each file on its own rank, and save `full_tensor()` or a distributed checkpoint",
    )


def indices_held(shape: Shape, cuts: Sequence[Cut]) -> list[Indices]:
    held = [[range(size)] for size in shape]
    for cut in cuts:
        parts = (_share(held[cut.axis], cut.split_factor, at) for at in range(cut.split_factor))
        held[cut.axis] = [run for part in parts for run in _share(part, cut.ranks, cut.coordinate)]
    return held


def in_order_made(cuts: Sequence[Cut]) -> list[Cut] | None:
    """Plain cuts in place of strided ones, where those only say that a later cut was made first.

    That is how FSDP describes its cut of what tensor parallelism has cut already. The two readings
    differ only where sizes are uneven.
    """
    ordered: list[Cut] = []
    for cut in reversed(cuts):
        factors = (other.ranks if other.axis == cut.axis else 1 for other in ordered)
        made_before = list(accumulate(factors, mul, initial=1))
        if cut.split_factor not in made_before:
            return None
        ordered.insert(made_before.index(cut.split_factor), cut._replace(split_factor=1))
    return ordered


def _local_shape(held: list[Indices]) -> Shape:
    return tuple(sum(map(len, runs)) for runs in held)


def _rectangles(held: list[Indices]) -> Iterator[tuple[Chunk, Shape]]:
    """Each rectangle of the whole tensor, with its offsets in the rank's own."""
    placed = [list(zip(runs, accumulate(map(len, runs), initial=0), strict=False)) for runs in held]
    for sides in product(*placed):
        chunk = Chunk(tuple(run.start for run, _ in sides), tuple(len(run) for run, _ in sides))
        yield chunk, tuple(start for _, start in sides)


def _share(indices: Indices, count: int, number: int) -> Indices:
    """One rank's part, as `torch.chunk` cuts: all of one size, until nothing is left."""
    size = -(-sum(map(len, indices)) // count)
    start, stop, found = size * number, size * (number + 1), []
    for run in indices:
        found.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return list(filter(None, found))
