"""Checkpoints in pieces from one process, each as a dict from the names of its files to bytes.

The DTensors are stock's own, on its fake process group. The other two are laid out here, and
test_pieces_real.py and stacks/test_deepspeed.py check that against what the real writers do.
"""

import json

import safetensors.torch
import torch

from tests.support import stock_dumps


def written(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def zero_files(state, stage, ranks=2, step=1, **client_state):
    """Tensors that are not floating point are buffers."""
    learned = {name: value for name, value in state.items() if value.is_floating_point()}
    flats = [value.flatten() for value in learned.values()]
    if stage == 3:
        padded = [torch.cat([flat, torch.zeros(-len(flat) % ranks)]) for flat in flats]
        partitions = torch.cat([flat.view(ranks, -1) for flat in padded], dim=1)
        keys = "fp32_flat_groups", "optimizer_state_dict"
        module = {name: torch.empty(0).bfloat16() for name in learned}
        models = [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(ranks)]
    else:
        whole = torch.cat(flats)
        partitions = whole.split(2 * -(-len(whole) // (2 * ranks)))
        keys = "single_partition_of_fp32_groups", "base_optimizer_state"
        module = {name: value.bfloat16() for name, value in learned.items()}
        models = ["mp_rank_00_model_states.pt"]
    model = {
        "module": state | module,
        "buffer_names": [name for name in state if name not in learned],
        "param_shapes": [{name: value.shape for name, value in learned.items()}],
        "global_steps": step,
    }
    files = dict.fromkeys(models, stock_dumps(model | client_state))
    for rank, flat in enumerate(partitions):
        moments = {"step": torch.tensor(float(step)), "exp_avg": flat / 3, "exp_avg_sq": flat**2}
        inner = {"state": {0: moments}, "param_groups": [{"params": [0]}]}
        saved = {keys[0]: [flat.clone()], keys[1]: inner, "partition_count": ranks}
        name = f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        files[name] = stock_dumps({"optimizer_state_dict": saved})
    return files


def rank_files(make, mesh=(2,), name="rank{}.pt"):
    """`make(shard, rank)` gives what a rank saves, where `shard(tensor, *axes)` is a DTensor."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def shard(whole, *axes):
        local = whole
        for axis, count, at in zip(axes, mesh, devices.get_coordinate(), strict=True):
            if type(axis) is int:
                size = -(-local.shape[axis] // count)
                local = local[(slice(None),) * axis + (slice(at * size, (at + 1) * size),)]
        placements = [Shard(a) if type(a) is int else a or Replicate() for a in axes]
        geometry = {"shape": whole.shape, "stride": whole.stride()}
        return DTensor.from_local(local.clone(), devices, placements, **geometry)

    files, ranks = {}, torch.Size(mesh).numel()
    for rank in range(ranks):
        dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
        try:
            devices = init_device_mesh("cpu", mesh)
            files[name.format(rank)] = stock_dumps(make(shard, rank))
        finally:
            dist.destroy_process_group()
    return files


def by_rows(state):
    return lambda shard, _: {name: shard(value, 0) for name, value in state.items()}


def safetensors_files(state, ranks=2):
    files = {}
    for rank in range(ranks):
        shards, described = {}, {}
        for name, value in state.items():
            size = -(-len(value) // ranks)
            shards[name] = value[rank * size : (rank + 1) * size].clone()
            start = min(rank * size, len(value))
            described[name] = {"saved_offsets": [start] + [0] * (value.ndim - 1)}
        data = safetensors.torch.save(shards, {"DCP_SHARDING_INFO": json.dumps(described)})
        files[f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"] = data
    return files
