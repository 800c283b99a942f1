"""Four ranks on gloo save their own pieces with stock torch, and rank 0 what they add up to."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.placement_types import _StridedShard

RANKS = 4


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 14), nn.Linear(14, 5), nn.Linear(5, 3), nn.Linear(5, 3))
    model[3].weight = model[2].weight
    model.register_buffer("steps", torch.tensor(7))
    return model


def fsdp(mesh):
    return fully_shard(network(), mesh=mesh).state_dict(), network().state_dict()


def fsdp_over_tensor_parallelism(mesh):
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network()[:2], mesh["tp"], plan)
    return fully_shard(model, mesh=mesh["dp"]).state_dict(), network()[:2].state_dict()


def placements(mesh):
    layouts = {
        "grid": [Shard(0), Shard(1)],
        "twice": [Shard(1), Shard(1)],
        "replicated": [Replicate(), Replicate()],
        "last": [Replicate(), Shard(2)],
        "strided": [_StridedShard(0, split_factor=2), Shard(0)],
        "interleaved": [_StridedShard(1, split_factor=3), Shard(0)],
    }
    whole = {name: torch.randn(7, 13, 1).bfloat16() for name in layouts}
    pieces = {
        name: distribute_tensor(whole[name], mesh, layouts[name], src_data_rank=None)
        for name in layouts
    }
    whole["submesh"] = torch.arange(5)
    pieces["submesh"] = distribute_tensor(whole["submesh"], mesh["dp"], [Shard(0)])
    return {"model": pieces, "step": 3}, {"model": whole, "step": 3}


def pipeline(mesh):
    whole = {f"layers.{stage}.weight": torch.randn(3, 2) for stage in range(2)}
    name = f"layers.{mesh['dp'].get_local_rank()}.weight"
    return {name: distribute_tensor(whole[name], mesh["tp"], [Shard(0)])}, whole


def sharded_tensors():
    whole = {"rows": torch.randn(10, 3), "columns": torch.randn(2, 7)}
    devices = [f"rank:{rank}/cpu" for rank in reversed(range(RANKS))]
    pieces = {}
    for axis, (name, values) in enumerate(whole.items()):
        spec = sharding_spec.ChunkShardingSpec(axis, devices)
        pieces[name] = sharded_tensor.empty(spec, values.shape)
        for shard in pieces[name].local_shards():
            at, sizes = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            shard.tensor.copy_(values.narrow(axis, at[axis], sizes[axis]))
    return pieces, whole


def with_optimizer(mesh):
    model = fully_shard(network()[:2], mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 5)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return state, torch.utils._pytree.tree_map_only(DTensor, DTensor.full_tensor, state)


def without_ties(state):
    """Which safetensors refuses."""
    return {name: value for name, value in state.items() if name != "3.weight"}


def save(rank, root):
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=RANKS)
    line = init_device_mesh("cpu", (RANKS,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    cases = {
        "fsdp": fsdp(line),
        "hsdp": fsdp(grid),
        "fsdp-tp": fsdp_over_tensor_parallelism(grid),
        "placements": placements(grid),
        "pipeline": pipeline(grid),
        "sharded-tensors": sharded_tensors(),
        "optimizer": with_optimizer(line),
    }
    for name, (piece, whole) in cases.items():
        (root / name).mkdir(exist_ok=True)
        torch.save(piece, root / name / f"rank{rank}.pt")
        if rank == 0:
            torch.save(whole, root / f"{name}.pt")
    two_files = {name: 1 + name.endswith("bias") for name in cases["fsdp"][0]}
    for name, state, options in [
        ("hf-fsdp", "fsdp", {"fqn_to_index_mapping": two_files}),
        ("hf-hsdp", "hsdp", {}),
        ("hf-fsdp-tp", "fsdp-tp", {}),
        ("hf-consolidated", "fsdp-tp", {"enable_consolidation": True}),
    ]:
        writer = dcp.HuggingFaceStorageWriter(str(root / name), save_distributed=True, **options)
        piece, whole = (without_ties(each) for each in cases[state])
        dcp.save(piece, storage_writer=writer)
        if rank == 0:
            torch.save(whole, root / f"{name}.pt")


def main(root):
    torch.multiprocessing.start_processes(save, (Path(root),), RANKS, start_method="fork")
