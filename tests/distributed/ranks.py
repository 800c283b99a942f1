"""The checks of test_ranks.py, which every rank of a real process group runs.

One process imports torch, and forks the ranks of one group after another.
"""

import errno
import itertools
import json
import multiprocessing
import os
import random
import signal
import time
import traceback
import warnings
from collections import defaultdict
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch._dynamo  # which optimizers would import again in each rank
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only

import tensorkeep as tk
from tensorkeep.distributed import (
    LoadPlanner,
    Reader,
    Writer,
    broadcast_object,
    receive_object,
    send_object,
)
from tensorkeep.files import system
from tensorkeep.frameworks.torch import digest
from tests.support import assert_same

W = torch.arange(35.0).reshape(5, 7)
TIMEOUT = timedelta(seconds=60)
LAUNCHES = defaultdict(list)  # by the number of ranks, in order


def on(*sizes):
    def register(check):
        for size in sizes:
            LAUNCHES[size].append(check)
        return check

    return register


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 1))


def job(seed=0, wrap=lambda model: fully_shard(model, mesh=mesh())):
    model = wrap(network(seed))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    torch.manual_seed(100 * seed + dist.get_rank())
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(steps, model, optimizer, scheduler):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(6, 7)).square().mean().backward()
        optimizer.step()
        scheduler.step()


def whole(objects):
    states = {name: owner.state_dict() for name, owner in objects.items()}
    states = tree_map_only(DTensor, DTensor.full_tensor, states)
    states["optimizer"] = {key: states["optimizer"][key] for key in ("state", "param_groups")}
    return tree_map_only(torch.Tensor, torch.clone, states)


def assert_close(got, want):
    """Equal, in whatever order and kind of dict."""
    for name in ("model", "optimizer"):
        torch.testing.assert_close(
            got[name].get("state", got[name]), want[name].get("state", want[name]), rtol=0, atol=0
        )
    assert got["optimizer"]["param_groups"][0]["lr"] == want["optimizer"]["param_groups"][0]["lr"]
    assert got["scheduler"] == want["scheduler"]


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def shards(scale, axis):
    # `short` leaves a rank without any element.
    tensors = {"w": (W * scale, axis), "short": (W[:1] * scale, 0)}
    made = {k: distribute_tensor(t, mesh(), [Shard(at)]) for k, (t, at) in tensors.items()}
    return {**made, "step": scale}


@on(2)
def plugins_save(root):
    dcp.save(shards(3, 0), storage_writer=Writer(root / "ours"))
    group = dist.new_group()
    dcp.async_save(shards(1, 1), storage_writer=Writer(root / "ours"), process_group=group).result()
    dcp.save(shards(1, 0), checkpoint_id=root / "stock")
    assert len(os.listdir(root / "ours")) == 3


@on(2, 3)
def plugins_reshard_and_agree_with_stock(root):
    for name, axis in itertools.product(("ours", "stock"), (0, 1)):
        for reader, planner in ((Reader, LoadPlanner()), (dcp.FileSystemReader, None)):
            state = shards(0, axis)
            dcp.load(state, storage_reader=reader(root / name), planner=planner)
            state = tree_map_only(DTensor, DTensor.full_tensor, state)
            assert_same(state, {"w": W, "short": W[:1], "step": 1})


@on(2)
def ranks_that_saved_alone_get_their_own_values(root):
    dcp.save(
        {**shards(1, 1), "rank": dist.get_rank()},
        checkpoint_id=root / "alone",
        use_collectives=False,
    )
    state = {**shards(0, 0), "rank": None}
    dcp.load(state, storage_reader=Reader(root / "alone"), planner=LoadPlanner())
    assert state["rank"] == dist.get_rank()
    assert torch.equal(state["w"].full_tensor(), W)
    assert torch.equal(tk.load(root / "alone")["w"], W)


@on(2)
def views_that_repeat_their_values_stay_views(root):
    values = torch.arange(64.0)
    views = {"expanded": values.expand(50, -1), "windows": values.unfold(0, 32, 1)}
    with tk.Checkpointer(root / "views") as checkpointer:
        checkpointer.save(1, views=views)
    for name, view in checkpointer.restore().values["views"].items():
        assert torch.equal(view, views[name])
        assert view.stride() == views[name].stride()


@on(2)
def fsdp_resumes_bit_for_bit(root):
    objects, checkpointer = job(), tk.Checkpointer(root / "fsdp")
    random.seed(dist.get_rank())
    np.random.seed(dist.get_rank())
    train(2, **objects)
    saved = whole(objects)
    checkpointer.save(2, {"loss": 0.5}, note={1: "one", "empty": {}}, **objects)
    drawn = draws()
    train(2, **objects)  # its collectives run while the save's do
    checkpointer.wait()
    torch.save((saved, drawn), root / f"fsdp-{dist.get_rank()}.pt")

    again = job(seed=1)
    record = tk.Checkpointer(root / "fsdp").restore(**again)
    assert (record.step, record.metrics) == (2, {"loss": 0.5})
    assert record.values == {"note": {1: "one", "empty": {}}}
    assert draws() == drawn
    train(2, **again)
    assert torch.equal(
        again["model"][0].weight.full_tensor(), objects["model"][0].weight.full_tensor()
    )


@on(2)
def a_step_that_lost_its_optimizer_state_is_restored(root):
    objects, run, saved = job(), root / "pruned", {}
    with tk.Checkpointer(run, metric="loss") as checkpointer:
        for step, loss in ((1, 0.1), (2, 0.5), (3, 0.4)):
            train(1, **objects)
            checkpointer.save(step, {"loss": loss}, **objects)
            saved[step] = whole(objects)["model"]
    if dist.get_rank() == 0:
        tk.prune(run, keep_optimizer=1, force=True)
    dist.barrier()
    assert [step.resumable for step in tk.steps(run, verify=True)] == [True, False, True]
    with pytest.warns(tk.TensorkeepWarning, match="dropped to free disk"):
        tk.Checkpointer(run).restore(2, **objects)
    torch.testing.assert_close(whole(objects)["model"], saved[2], rtol=0, atol=0)
    assert not any(objects["optimizer"].state.values())
    train(1, **objects)


@on(1, 3)
def fsdp_restores_on_another_number_of_ranks(root):
    objects, rank = job(seed=1), dist.get_rank()
    before = torch.get_rng_state()
    assert tk.Checkpointer(root / "fsdp").restore(**objects).step == 2
    assert_close(whole(objects), torch.load(root / "fsdp-0.pt")[0])
    if rank < 2:
        assert draws() == torch.load(root / f"fsdp-{rank}.pt")[1]
    else:
        assert torch.equal(torch.get_rng_state(), before)
    train(1, **objects)


@contextmanager
def counting_mebibytes():
    counts, read_at = [], system.read_at

    def counted(*args):
        counts.append((size := read_at(*args)) / (1 << 20))
        return size

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "read_at", counted)
        yield counts


@on(3)
def a_rank_verifies_and_reads_only_its_part(root):
    holder = nn.ParameterDict(
        {"w": nn.Parameter(distribute_tensor(torch.ones(3, 1 << 18), mesh(), [Shard(0)]))}
    )
    checkpointer = tk.Checkpointer(root / "parts", keep_last=2, background=False)
    for step in (1, 2):
        checkpointer.save(step, model=holder)
    with counting_mebibytes() as counts:
        checkpointer.save(3, model=holder)  # which verifies step 2, to delete step 1
    assert 1 < sum(counts) < 1.4
    holder["w"].detach().zero_()
    with counting_mebibytes() as counts:
        checkpointer.restore(model=holder)
    assert holder["w"].to_local().all()
    assert 2 < sum(counts) < 2.6


@on(3)
def what_one_rank_wrote_for_all_is_verified_by_all(root):
    checkpointer = tk.Checkpointer(root / "replicated", background=False)
    checkpointer.save(1, model=nn.ParameterList(torch.ones(1 << 17) for _ in range(6)))
    with counting_mebibytes() as counts:
        checkpointer.restore()
    assert 1 < sum(counts) < 1.5


class Position:
    def __init__(self, at, *, refuses=False):
        self.at, self.refuses = at, refuses

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]
        assert not self.refuses


@on(2)
def a_refusal_on_one_rank_changes_nothing_on_any(root):
    objects, checkpointer = job(), tk.Checkpointer(root / "refused")
    train(1, **objects)
    checkpointer.save(1, position=Position(np.float32(0.1)), **objects)
    again, position = job(seed=1), Position(7, refuses=dist.get_rank() == 1)
    train(2, **again)
    before = whole(again)
    with pytest.raises(tk.MismatchError, match="'position' cannot be restored"):
        checkpointer.restore(position=position, **again)
    assert_close(whole(again), before)
    assert position.at == 7
    checkpointer.restore(position=(position := Position(7)), **again)
    assert torch.equal(*(each["model"][0].weight.to_local() for each in (again, objects)))
    assert repr(position.at) == repr(np.float32(0.1))


@on(2)
def a_nan_on_one_rank_keeps_the_last_finite_checkpoint(root):
    objects, checkpointer = job(), tk.Checkpointer(root / "nan", keep_last=1, background=False)
    checkpointer.save(1, **objects)
    if dist.get_rank() == 1:
        objects["model"][0].weight.detach().to_local()[0, 0] = torch.nan
    for step in (2, 3):
        with pytest.warns(tk.TensorkeepWarning, match=r"'model\.0\.weight' held NaN"):
            checkpointer.save(step, **objects)
    assert [each.step for each in checkpointer.list()] == [1, 3]
    checkpointer.restore(1, **objects)
    checkpointer.save(2, **objects)
    assert tk.Checkpointer(root / "nan").restore(**objects).step == 2


@on(2)
def a_folder_that_was_deleted_in_part_goes_later(root):
    def in_use(path, unlink=system.unlink):
        if path.endswith(".distcp"):
            raise PermissionError(errno.EACCES, "It is in use", path)
        unlink(path)

    checkpointer = tk.Checkpointer(root / "in use", keep_last=1, background=False)
    checkpointer.save(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "unlink", in_use)
        with pytest.warns(tk.TensorkeepWarning, match="could not be deleted"):
            checkpointer.save(2)
    checkpointer.save(3)
    assert os.listdir(root / "in use") == ["step-00000003"]


def with_frozen_base(model, seed=0):
    model[0].load_state_dict(network(seed)[0].state_dict())
    model[0].requires_grad_(False)
    return fully_shard(model, mesh=mesh())


@on(2)
def a_frozen_base_is_left_out_until_any_rank_changes_it(root):
    objects = job(wrap=with_frozen_base)
    with tk.Checkpointer(root / "frozen", trainable_only=True) as checkpointer:
        train(1, **objects)
        checkpointer.save(1, **objects)
        if dist.get_rank() == 1:
            objects["model"][0].bias.to_local().data.add_(1)
        checkpointer.save(2, **objects)
    first, second = (tk.load(each.path)["model"] for each in checkpointer.list())
    assert [key for key in second if key not in first] == ["0.bias"]
    assert "0.weight" not in second


@on(3)
def a_frozen_base_is_recognised_on_another_number_of_ranks(root):
    objects, checkpointer = job(1, with_frozen_base), tk.Checkpointer(root / "frozen")
    saved = tk.load(checkpointer.restore(**objects).path)["model"]
    assert torch.equal(objects["model"][0].bias.full_tensor(), saved["0.bias"])
    with pytest.raises(tk.MismatchError, match="another base"):
        checkpointer.restore(**job(1, lambda model: with_frozen_base(model, seed=1)))


@on(2)
def ddp_is_written_once(root):
    def wrap(model):
        model.register_buffer("large", torch.zeros(1 << 18))
        return nn.parallel.DistributedDataParallel(model)

    objects, checkpointer = job(wrap=wrap), tk.Checkpointer(root / "ddp", keep_last=1)
    for step in (1, 2):
        train(1, **objects)
        checkpointer.save(step, **objects)
    checkpointer.wait()
    assert os.listdir(root / "ddp") == ["step-00000002"]
    assert sum(file.stat().st_size for file in (root / "ddp").glob("*/*")) < 1.3 * (1 << 20)
    checkpointer.restore(**(again := job(seed=1, wrap=wrap)))
    assert_close(whole(again), whole(objects))


class Bank(nn.Linear):
    """Each rank has the same parameters, and its own buffer and extra state."""

    def __init__(self, own):
        torch.manual_seed(0)
        super().__init__(4, 4)
        self.register_buffer("queue", torch.full((2 + own,), float(own)))
        self.seen = own

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


@on(3)
def buffers_and_settings_that_differ_come_back_to_their_ranks(root):
    own = min(dist.get_rank(), 1)  # so that two ranks share a version
    for name, wrap in {"plain": lambda m: m, "fsdp": lambda m: fully_shard(m, mesh=mesh())}.items():
        models = wrap(Bank(own)), wrap(Bank(own))
        models[1].queue.fill_(-1)
        models[1].seen = None
        first, second = (torch.optim.Adam(model.parameters(), lr=5) for model in models)
        first.param_groups[0]["lr"] = own
        models[0](torch.ones(4)).sum().backward()
        with tk.Checkpointer(root / f"banks-{name}") as checkpointer:
            first.zero_grad(set_to_none=False)
            first.step()
            checkpointer.save(1, model=models[0], optimizer=first)
            checkpointer.restore(model=models[1], optimizer=second)
        assert models[1].queue.tolist() == [own] * (2 + own)
        assert (models[1].seen, second.param_groups[0]["lr"]) == (own, own)


@on(1)
def buffers_that_differed_are_named_on_another_number_of_ranks(root):
    with pytest.warns(tk.TensorkeepWarning, match=r"'model\.queue' differed between the 3 ranks"):
        tk.Checkpointer(root / "banks-plain").restore(model=Bank(0), optimizer=None)


@on(2)
def no_tensor_is_digested_twice_in_a_save(root):
    model, sizes, row_sums = (
        nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100)),
        [],
        digest._row_sums,
    )
    model[0].requires_grad_(False)
    objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with (
        tk.Checkpointer(root / "digests", trainable_only=True) as checkpointer,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(digest, "_row_sums", lambda s, on: sizes.append(s.nbytes) or row_sums(s, on))
        for step in (1, 2):
            checkpointer.save(step, **objects)
            assert sorted(sizes) == [400] * 2 * step + [40_000] * 2 * step


@on(2)
def our_groups_have_the_timeout_of_the_job(root):
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        tk.Checkpointer(root / "timeout").restore()
    assert [call.kwargs.get("timeout") for call in new_group.mock_calls] == [TIMEOUT] * 2


@on(2)
def a_shard_is_not_sent_as_if_it_were_the_whole(_):
    state, rank = {"step": 1, "model": job()["model"].state_dict()}, dist.get_rank()
    with pytest.raises(tk.UnsavableError, match="rank 0 could" if rank else r"'model\.0\.weight'"):
        broadcast_object(state)
    with pytest.raises(tk.UnsavableError):
        receive_object(0) if rank else send_object(Box(state["model"]["0.bias"]), 1)
    assert broadcast_object({"DTensor": rank}) == {"DTensor": 0}


@on(2)
def what_differs_between_ranks_is_kept_for_each(root):
    rank = dist.get_rank()
    stage, generator = network(seed=rank), torch.Generator().manual_seed(rank)
    checkpointer = tk.Checkpointer(root / "stages")
    checkpointer.save(1, model=stage, generator=generator, position=rank, same="text")
    checkpointer.wait()
    again, other = network(seed=9), torch.Generator()
    record = checkpointer.restore(model=again, generator=other)
    assert record.values == {"position": rank, "same": "text"}
    assert torch.equal(again[0].weight, stage[0].weight)
    assert torch.equal(other.get_state(), generator.get_state())


@on(2)
def a_difference_in_one_row_is_not_taken_for_a_replica(root):
    table, again = (nn.Embedding.from_pretrained(torch.zeros(9, 32), False) for _ in range(2))
    table.weight.data[7, 7] = 1e-30 * dist.get_rank()
    with tk.Checkpointer(root / "tables") as checkpointer:
        checkpointer.save(1, table=table)
        checkpointer.restore(table=again)
        assert torch.equal(again.weight, table.weight)
        mixed = nn.ModuleList([fully_shard(network(), mesh=mesh()), table])
        with pytest.raises(tk.UnsavableError, match="differ between the ranks"):
            checkpointer.save(2, model=mixed)


@on(2)
def a_sharded_model_on_meta_is_filled(root):
    source, inputs = network().eval(), torch.ones(2, 7)
    for device in (None, "cpu"):
        with torch.device("meta"):
            model = network().eval()
        for part in (model[0], model):
            fully_shard(part, mesh=mesh())
        tk.load_into(model, source.state_dict(), device=device)
        assert torch.equal(model(inputs), source(inputs))


@on(3)
def differing_state_on_another_number_of_ranks_is_refused(root):
    model = network(seed=9)
    checkpointer = tk.Checkpointer(root / "stages")
    with pytest.raises(tk.MismatchError, match="'model' differed between the 2 ranks"):
        checkpointer.restore(model=model, generator=None)
    assert torch.equal(model[0].weight, network(seed=9)[0].weight)
    with pytest.warns(tk.TensorkeepWarning, match="'model', 'position' differed"):
        checkpointer.restore(model=model, generator=None, strict=False)
    assert torch.equal(model[0].weight, network(seed=dist.get_rank() % 2)[0].weight)


@on(2)
def a_url_with_storage_options(root):
    # fsspec's view of a local folder, which the URL alone does not find.
    url, options = "dir://run", {"path": str(root), "target_protocol": "file"}
    objects, again = job(), job(seed=1)
    with tk.Checkpointer(url, keep_last=1, storage_options=options) as checkpointer:
        for step in (1, 2):
            train(1, **objects)
            checkpointer.save(step, **objects)
        assert checkpointer.restore(**again).step == 2
    assert os.listdir(root / "run") == ["step-00000002"]
    assert torch.equal(*(each["model"][0].weight.to_local() for each in (again, objects)))


class Application:
    """The wrapper that torch's tutorials put around a model and its optimizer."""

    def __init__(self, model, optimizer, **_):
        self.parts = model, optimizer

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(*self.parts), strict=True))

    def load_state_dict(self, state):
        set_state_dict(
            *self.parts, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


@on(2)
def an_object_of_ones_own_gets_its_shards_back(root):
    objects, again = job(), job(seed=1)
    train(1, **objects)
    with tk.Checkpointer(root / "application") as checkpointer:
        checkpointer.save(1, application=Application(**objects))
        checkpointer.restore(application=Application(**again))
    got, want = (whole(each)["optimizer"]["state"] for each in (again, objects))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


class Box:
    def __init__(self, content):
        self.content = content


@on(2)
def one_ranks_failure_reaches_all_and_commits_nothing(root):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    objects, checkpointer = job(), tk.Checkpointer(root / "failing")

    def save(step, **values):
        checkpointer.save(step, **objects, **values)
        checkpointer.wait()

    save(1)
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(system, "write", full)
        with pytest.raises(OSError, match="No space left"):
            save(2)
    with pytest.raises(RuntimeError, match="lambda"):
        save(3, value=(lambda: 0) if dist.get_rank() else 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tk.TensorkeepWarning)
        with pytest.raises(tk.UnsavableError, match="holds a sharded tensor"):
            save(3, value=Box(objects["model"][0].weight.detach()))
        assert checkpointer.restore(**objects).step == 1
        save(2)
    assert checkpointer.restore(**objects).step == 2


@on(2)
def a_damaged_checkpoint_is_skipped_by_all(root):
    objects, checkpointer = job(), tk.Checkpointer(root / "damaged")
    for step in (1, 2):
        train(1, **objects)
        checkpointer.save(step, **objects)
    checkpointer.wait()
    if dist.get_rank() == 1:
        (file,) = (root / "damaged" / "step-00000002").glob("__1_*")
        weight = objects["model"][0].weight.to_local().detach().numpy().tobytes()
        file.write_bytes(file.read_bytes().replace(weight, weight[::-1]))
    dist.barrier()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tk.TensorkeepWarning)
        record = checkpointer.restore(**objects)
    assert (record.step, len(record.skipped)) == (1, 1)


@on(2)
def a_rank_is_killed_while_it_saves(root):
    """The last in its launch."""
    objects, checkpointer = job(), tk.Checkpointer(root / "killed", keep_last=1)
    checkpointer.save(1, **objects)
    checkpointer.wait()
    train(1, **objects)
    if dist.get_rank() == 1:
        system.sync = lambda _: os.kill(os.getpid(), signal.SIGKILL)

    def save():
        checkpointer.save(2, **objects)
        checkpointer.wait()

    with pytest.raises(RuntimeError, match=r"by peer|[Cc]onnection|pipe"):
        save()


def _rank(root, rank, size):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", module="torch")
    torch.set_num_threads(1)
    rendezvous = (root / f"rendezvous-{size}").as_uri()
    dist.init_process_group("gloo", rendezvous, TIMEOUT, world_size=size, rank=rank)
    for check in LAUNCHES[size]:
        try:
            check(root)
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        (root / f"{check.__name__}-{rank}-of-{size}.txt").write_text(outcome)
        if outcome != "passed":
            return  # which ends the others' collectives too


def main(root):
    """Prints the ranks' exit codes."""
    import tensorkeep.training.checkpointer.sharded  # noqa: F401 - once for all

    codes, deadline = {}, time.monotonic() + 200
    for size in LAUNCHES:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_rank, args=(Path(root), r, size)) for r in range(size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(max(deadline - time.monotonic(), 0))
            rank.kill()
        codes[size] = [rank.exitcode for rank in ranks]
    print(json.dumps(codes))
