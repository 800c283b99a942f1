"""Two ranks with a GPU each. They talk over gloo, which some checks hold to NCCL's rules."""

import multiprocessing
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._dynamo  # which optimizers would import again in each rank
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import tensorkeep as tk
from tensorkeep.distributed import objects as sending
from tests.platforms.device import simulated
from tests.platforms.device.support import (
    MIB,
    Average,
    costs,
    counters,
    job,
    needs_two_gpus,
    numbers,
    run_with_device,
    train,
)
from tests.support import assert_same, needs_cuda

pytestmark = [needs_cuda, needs_two_gpus]


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.distcp"))


def sharded(device, seed, width=512):
    """Eight layers, cut by rows or by columns, and a norm that each rank has whole."""
    mesh, model = DeviceMesh("cuda", [0, 1], _init_backend=False), nn.Module()
    model.norm = nn.LayerNorm(8).to(device)
    for layer in range(8):
        whole = numbers(width * width, seed + layer).view(width, width)
        local = whole.chunk(2, layer % 2)[dist.get_rank()].contiguous().to(device)
        part = DTensor.from_local(local, mesh, [Shard(layer % 2)])
        model.register_parameter(f"w{layer}", nn.Parameter(part))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False)}


def replicas_are_stored_once_and_return_to_each_ranks_device(folder, device):
    torch.manual_seed(0)
    objects, average = job(device, width=256), Average(numbers(MIB // 4).to(device))
    train(*objects.values(), [1])
    with tk.Checkpointer(folder) as checkpointer:
        checkpointer.save(1, **objects, average=average, best=nn.Parameter(numbers(3).to(device)))
        values = checkpointer.restore(**objects, average=average).values
    assert 4 * MIB < stored_bytes(folder) < 4.3 * MIB
    assert (values["best"].device, average.value.device) == (device, device)


def values_that_only_changed_places_are_no_replicas(folder, device):
    model = nn.Linear(2, 1, bias=False).to(device)
    wanted = torch.tensor([[1.0, 2.0]]).roll(dist.get_rank()).to(device)
    model.weight.data.copy_(wanted)
    with tk.Checkpointer(folder) as checkpointer:
        checkpointer.save(1, model=model)
        model.weight.data.zero_()
        checkpointer.restore(model=model)
    assert torch.equal(model.weight, wanted)


def a_sharded_run_with_a_plain_norm_resumes_in_place(folder, device):
    first, second = sharded(device, 0), sharded(device, 100)
    train(*first.values(), [1])
    with tk.Checkpointer(folder) as checkpointer:
        checkpointer.save(1, **first)
    if counters is None:
        checkpointer.restore(**second)
    else:
        for most in (2.05, 0.05):  # first the optimizer's state is made, and then it is reused
            with costs() as cost:
                checkpointer.restore(**second)
            assert cost["memory"] < most * 4 * MIB, cost["memory"] / (4 * MIB)
            assert cost["waits"] <= 20
    for objects in (first, second):
        train(*objects.values(), [2])
    for one, other in zip(first["model"].parameters(), second["model"].parameters(), strict=True):
        assert torch.equal(*(getattr(each, "_local_tensor", each) for each in (one, other)))


def a_cpu_object_is_staged_in_bounded_pieces(_, device):
    sizes, queued = [], []

    def finish(broadcast=dist.broadcast):
        while queued:
            tensor, options = queued.pop()
            broadcast(on_host := tensor.cpu(), **options).wait()
            tensor.copy_(on_host)

    def like_nccl(tensor, **options):
        """It takes only the GPU's memory, and uses that as late as it may."""
        assert tensor.device == device
        finish()
        sizes.append(tensor.nbytes)
        queued.append((tensor, options))
        return mock.Mock(wait=finish)

    def sample():
        small = [numbers(3, seed) for seed in range(200)]
        return [numbers(100_001), numbers(9).to(device), "x" * 200_000, small, torch.empty(0)]

    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(dist, "broadcast", like_nccl),
        mock.patch.object(sending, "_STAGED", 1 << 16),
    ):
        received = sending.broadcast_object(sample() if dist.get_rank() == 0 else None)
    finish()
    assert_same(received, sample())
    assert max(sizes) == 1 << 16
    assert len(sizes) < 20


def a_gpu_object_goes_over_gloo(_, device):
    sample = [numbers(5000).to(device), numbers(7), numbers(3).to(device)]
    with mock.patch.object(sending, "_STAGED", 1 << 12):
        assert_same(sending.broadcast_object(sample if dist.get_rank() == 0 else None), sample)


def an_object_comes_from_any_rank_under_nccl(_, device):
    with simulated.like_nccl():
        for number, src in enumerate([None, 1, None]):
            sample = [numbers(5, number).to(device), numbers(7), number]
            if dist.get_rank() == 1:
                sending.send_object(sample, 0)
            else:
                assert_same(sending.receive_object(src), sample)


def shards_that_are_offloaded_to_the_cpu_are_gathered_on_the_gpu(folder, _):
    """As FSDP2 with a `CPUOffloadPolicy` has them."""
    mesh = DeviceMesh("cuda", [0, 1], _init_backend=False)

    def offloaded(seed):
        part = numbers(8, seed).chunk(2)[dist.get_rank()]
        return DTensor.from_local(part, mesh, [Shard(0)]).cpu()

    def model(seed):
        return nn.ParameterList([nn.Parameter(offloaded(seed), requires_grad=False)])

    with simulated.like_nccl(), tk.Checkpointer(folder, trainable_only=True) as checkpointer:
        checkpointer.save(1, {"losses": offloaded(5)}, model=model(0))
        assert checkpointer.restore(model=model(0)).metrics == {"losses": numbers(8, 5).tolist()}
        with pytest.raises(tk.MismatchError, match="another base"):
            checkpointer.restore(model=model(1))


CHECKS = [
    replicas_are_stored_once_and_return_to_each_ranks_device,
    values_that_only_changed_places_are_no_replicas,
    a_cpu_object_is_staged_in_bounded_pieces,
    a_gpu_object_goes_over_gloo,
    an_object_comes_from_any_rank_under_nccl,
    shards_that_are_offloaded_to_the_cpu_are_gathered_on_the_gpu,
    a_sharded_run_with_a_plain_norm_resumes_in_place,
]


def _rank(root, rank):
    warnings.simplefilter("error", tk.TensorkeepWarning)
    torch.cuda.set_device(rank)
    dist.init_process_group("gloo", (root / "group").as_uri(), timedelta(seconds=60), 2, rank)
    for check in CHECKS:
        try:
            check(root / check.__name__, torch.device("cuda", rank))
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        (root / f"{check.__name__}-{rank}.txt").write_text(outcome)


def launch(root):
    """A real GPU cannot be shared with a fork, and the simulated one does not survive a spawn."""
    context = multiprocessing.get_context("spawn" if counters is None else "fork")
    ranks = [context.Process(target=_rank, args=(Path(root), rank)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(100)
        rank.kill()


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    run_with_device("tests.platforms.device.test_ranks", "launch", root)
    return root


@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_on_both_ranks(launched, check):
    outcomes = [file.read_text() for file in launched.glob(f"{check}-*.txt")]
    assert outcomes == ["passed"] * 2, "\n".join(outcomes)
