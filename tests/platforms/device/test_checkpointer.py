"""The Checkpointer on a device: its snapshot, its pinned memory, and resuming somewhere else."""

import gc
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import tensorkeep as tk
from tests.platforms.device.support import (
    KINDS,
    MIB,
    Average,
    copy_later,
    costs,
    counters,
    holding,
    job,
    needs_simulation,
    needs_two_gpus,
    numbers,
    other_stream,
    run_with_device,
    train,
    views,
)
from tests.support import ROOT, assert_same, needs_cuda

pytestmark = needs_cuda
MODULE = "tests.platforms.device.test_checkpointer"
OLD_CHECKPOINT = ROOT / "tests" / "compatibility" / "0.1.0" / "run" / "step-00000007.pt"


def saved(folder, **objects):
    with tk.Checkpointer(folder) as checkpointer:
        checkpointer.save(1, **objects)
    return tk.Checkpointer(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_views_and_their_devices_come_back(tmp_path, kind):
    values = views(kind)
    assert_same(saved(tmp_path, **values).restore().values, values)


@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=needs_two_gpus)])
def test_the_snapshot_follows_the_callers_work_and_is_over_when_save_returns(tmp_path, device):
    wanted = numbers(5000)
    source, tensor, zeros = wanted.to(device), *(torch.zeros(5000).to(device) for _ in range(2))
    with tk.Checkpointer(tmp_path) as checkpointer, torch.cuda.device(device), other_stream():
        copy_later(tensor, source)
        with torch.cuda.device(0):
            checkpointer.save(1, whole=tensor, part=source[::2])
        with other_stream():
            tensor.copy_(zeros).cpu()
        checkpointer.wait()
        stored = torch.load(tmp_path / "step-00000001.pt", map_location="cpu")
    assert torch.equal(stored["whole"], wanted)
    assert torch.equal(stored["part"], wanted[::2])


@needs_simulation
@pytest.mark.parametrize(("kind", "waits"), [("cuda", 1), ("sim", 2)])
def test_a_thousand_small_tensors_are_waited_for_together(tmp_path, kind, waits):
    model = holding([numbers(8).to(kind) for _ in range(1000)])
    with costs() as cost:
        saved(tmp_path, model=model)
    assert cost == {"waits": waits, "memory": 0}


@needs_simulation
@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_base_is_waited_for_once_at_each_save(tmp_path, kind):
    models = {name: holding([numbers(8).to(kind) for _ in range(100)]) for name in "ab"}
    with tk.Checkpointer(tmp_path, trainable_only=True) as checkpointer:
        checkpointer.restore(**models)
        with costs() as cost:
            checkpointer.save(1, **models)
    assert cost["waits"] == {"cuda": 1, "sim": 2}[kind]


@needs_simulation
@pytest.mark.parametrize("room", [0, 60_000, MIB])
def test_a_full_device_still_has_its_base_recognised(tmp_path, monkeypatch, room):
    values = [numbers(10), numbers(MIB).view(1024, -1).t()]
    model = holding([each.cuda() for each in values])
    monkeypatch.setattr(counters, "limit", counters.used + room)
    with tk.Checkpointer(tmp_path, trainable_only=True) as checkpointer:
        checkpointer.save(1, model=model)
    assert not torch.load(checkpointer.list()[0].path)["model"]
    checkpointer.restore(model=holding(values))


@needs_simulation
def test_pinned_memory_is_private_and_kept_from_a_fork(tmp_path):
    with (
        mock.patch.object(
            runtime := torch.cuda.cudart(), "cudaHostRegister", wraps=runtime.cudaHostRegister
        ) as register,
        tk.Checkpointer(tmp_path) as checkpointer,
    ):
        checkpointer.save(1, tensor=numbers(MIB).cuda())
        maps = Path("/proc/self/smaps").read_text()
    start = register.call_args.args[0]
    flags = re.search(rf"^{start:x}-.*?^VmFlags:(.*?)$", maps, re.M | re.S)[1].split()
    assert "sh" not in flags
    assert "wf" in flags  # wiped in a forked child


@needs_simulation
def test_exactly_the_devices_bytes_are_pinned_until_close(tmp_path):
    before, tensor = counters.pinned, numbers(21 * 16_384).cuda()
    with tk.Checkpointer(tmp_path) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, tensor=tensor, history=numbers(step * 100_000))
            assert counters.pinned - before == tensor.nbytes
        checkpointer.save(3, tensor=tensor, more=numbers(16).cuda())
        grown = counters.pinned
        assert tensor.nbytes < grown - before < 1.02 * tensor.nbytes
        checkpointer.save(4, tensor=tensor, more=numbers(32).cuda())
        assert counters.pinned == grown
    assert counters.pinned == before


@needs_simulation
def test_a_checkpointer_that_is_never_closed_unpins_too(tmp_path):
    before, checkpointer = counters.pinned, tk.Checkpointer(tmp_path, background=False)
    checkpointer.save(1, tensor=numbers(16).cuda())
    assert counters.pinned > before
    del checkpointer
    gc.collect()
    assert counters.pinned == before


@needs_simulation
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_cuda_alone(tmp_path):
    with tk.Checkpointer(tmp_path, background=False) as checkpointer:
        checkpointer.save(1, tensor=numbers(16).cuda())
        pinned = counters.pinned
        if not (child := os.fork()):
            status = 1
            try:
                checkpointer.close()
                status = int(counters.pinned != pinned)
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0


@needs_simulation
def test_memory_that_cannot_be_pinned_only_warns(tmp_path, monkeypatch):
    def refuse(*_):
        counters.failed_call = 2
        return 2

    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", refuse)
    tensors = [numbers(16, seed).cuda() for seed in range(10)]
    with pytest.warns(tk.TensorkeepWarning, match="could not pin 640 bytes"), costs() as cost:
        checkpointer = saved(tmp_path, tensors=tensors)
    assert cost["waits"] == 2
    assert not counters.failed_call
    assert_same(checkpointer.restore().values["tensors"], tensors)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=needs_two_gpus)])
def test_training_goes_on_exactly(tmp_path, device, options):
    first, second = job("cuda:0", **options), job(device, **options)
    train(*first.values(), range(1, 4))
    saved(tmp_path, **first).restore(**second)
    for objects in (first, second):
        train(*objects.values(), range(4, 7))
    assert_same(second["model"].cpu().state_dict(), first["model"].cpu().state_dict())


@needs_simulation
def test_a_restore_fills_the_tensors_that_are_there(tmp_path):
    objects = job("cuda", width=512)
    train(*objects.values(), [1])
    checkpointer = saved(tmp_path, **objects)
    with costs() as cost:
        checkpointer.restore(**objects)
    assert cost["memory"] < MIB
    assert cost["waits"] <= 20


@needs_two_gpus
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_moves_to_a_machine_without_its_device(tmp_path, monkeypatch, kind):
    module, there, here = getattr(torch, kind), f"{kind}:1", f"{kind}:0"
    module.manual_seed_all(0)
    module.default_generators[1].manual_seed(7)
    wanted, average = module.get_rng_state(1), Average(numbers(3).to(there))
    checkpointer = saved(tmp_path, **job(there), average=average, best=[numbers(2).to(there)])
    monkeypatch.setattr(module, "device_count", lambda: 1)
    values = checkpointer.restore(**job(here), average=average).values
    assert_same([average.value, *values["best"]], [numbers(3).to(here), numbers(2).to(here)])
    assert torch.equal(module.get_rng_state(0), wanted)


@needs_simulation
def test_a_kind_of_device_that_is_absent_gives_way_to_the_cpu(tmp_path, monkeypatch):
    checkpointer = saved(tmp_path, best=numbers(2).to("sim"), kept=numbers(2).cuda())
    monkeypatch.setattr(torch.sim, "device_count", lambda: 0)
    with pytest.warns(tk.TensorkeepWarning, match="random state of 'sim:0'"):
        values = checkpointer.restore().values
    assert_same(values, {"best": numbers(2), "kept": numbers(2).cuda()})


@needs_two_gpus
def test_without_objects_the_random_state_follows_the_current_device(tmp_path):
    torch.cuda.manual_seed_all(0)
    with torch.cuda.device(1):
        torch.cuda.manual_seed(7)
        wanted, checkpointer = torch.cuda.get_rng_state(), saved(tmp_path)
    checkpointer.restore()
    assert torch.equal(torch.cuda.get_rng_state(0), wanted)


def resume_before_cuda_has_started(folder):
    torch.manual_seed(0)
    assert not torch.cuda.is_initialized()
    tk.Checkpointer(folder).restore()
    print(torch.cuda.initial_seed())


def test_a_seed_that_cuda_replays_as_it_starts_does_not_win(tmp_path):
    torch.cuda.init()
    torch.cuda.manual_seed_all(7)
    saved(tmp_path)
    assert run_with_device(MODULE, "resume_before_cuda_has_started", tmp_path) == "7\n"


def test_the_random_state_of_the_first_release_goes_back_by_index(tmp_path):
    torch.cuda.init()
    torch.cuda.manual_seed_all(7)
    states = torch.cuda.get_rng_state_all()
    torch.cuda.manual_seed_all(0)
    old = torch.load(OLD_CHECKPOINT)
    old["tensorkeep"]["random"]["cuda"] = [*states, states[0]]
    torch.save(old, tmp_path / OLD_CHECKPOINT.name)
    with pytest.warns(tk.TensorkeepWarning, match=f"random state of 'cuda:{len(states)}', which"):
        tk.Checkpointer(tmp_path).restore()
    assert_same(torch.cuda.get_rng_state_all(), states)
