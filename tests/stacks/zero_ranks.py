"""Trains with real DeepSpeed on three CPU ranks, and converts with its own `zero_to_fp32`."""

import os
from itertools import chain
from pathlib import Path

import torch
from torch import nn

RANKS = 3
BF16 = {"bf16": {"enabled": True}}
UNPARTITIONED = {"stage0": ({"stage": 0}, BF16), "stage0-float32": ({"stage": 0}, {})}
RUNS = {  # the ZeRO settings, and the others
    "stage1": ({"stage": 1}, BF16),
    "stage2": ({"stage": 2}, BF16),
    "stage2-round-robin": ({"stage": 2, "round_robin_gradients": True}, {}),
    "stage3": ({"stage": 3}, BF16),
    "stage3-subgroups": ({"stage": 3, "sub_group_size": 40}, {}),
}


class Network(nn.Module):
    """With tied and frozen parameters, buffers, and sizes that three does not divide."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(23, 7)
        self.frozen = nn.Linear(7, 11).requires_grad_(False)
        self.norm = nn.LayerNorm(11)
        self.register_buffer("half_width", torch.rand(5).bfloat16())
        self.register_buffer("calls", torch.tensor(0))
        self.mix = nn.Linear(11, 7)
        self.head = nn.Linear(7, 23, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, tokens):
        self.calls += 1
        hidden = self.mix(self.norm(self.frozen(self.embed(tokens))))
        return (self.head(hidden) * self.scale).float().square().mean()


def train(rank, root):
    import deepspeed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.distributed.init_process_group(
        "gloo", f"file://{root}/store", rank=rank, world_size=RANKS
    )
    for name, (zero, others) in (RUNS | UNPARTITIONED).items():
        torch.manual_seed(0)
        model = Network()
        learned = [each for each in model.parameters() if each.requires_grad]
        groups = [{"params": [each for each in learned if each.ndim == n]} for n in (2, 1)]
        buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero | buckets}
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config | others
        )
        torch.manual_seed(rank)
        for _ in range(2):
            engine.backward(engine(torch.randint(23, (4,))))
            engine.step()
            engine.save_checkpoint(root / name)
        if name in UNPARTITIONED and rank == 0:
            halves = getattr(engine.optimizer, "fp16_groups", [learned])
            masters = getattr(engine.optimizer, "fp32_groups", halves)
            master_of = dict(zip(chain(*halves), chain(*masters), strict=True))
            state = {key: master_of.get(p, p).detach() for key, p in model.named_parameters()}
            torch.save(state, root / f"{name}.pt")


def main(folder):
    root = Path(folder)
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", TRITON_CACHE_DIR=str(root / "triton"))
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    compatible = deepspeed.ops.__compatible_ops__
    compatible.update(dict.fromkeys(compatible, False))  # so that nothing is compiled
    torch.multiprocessing.start_processes(train, (root,), RANKS, start_method="fork")
    for name in RUNS:
        torch.save(get_fp32_state_dict_from_zero_checkpoint(root / name), root / f"{name}.pt")
