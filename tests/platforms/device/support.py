"""What the tests of devices share. They run on a real GPU too, unless they are marked otherwise."""

import contextlib
import os

import pytest
import torch
from torch import nn

from tests.platforms.device import simulated
from tests.support import run_python

counters = simulated.counters
needs_simulation = pytest.mark.skipif(counters is None, reason="it reads the simulation's counters")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
# The second kind is an accelerator from another package, which gets no side stream.
KINDS = ["cuda", pytest.param("sim", marks=needs_simulation)]
MIB = 1 << 20


def numbers(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def copy_later(target, source):
    """Queue a copy on the current stream, which is still to run when this returns."""
    if counters is None:
        torch.cuda._sleep(200_000_000)  # cycles
    target.copy_(source)


@contextlib.contextmanager
def other_stream():
    """Work in the block is ordered after nothing that was queued outside it."""
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(torch.Stream(before.device))
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def synchronize():
    for index in range(torch.cuda.device_count()):
        torch.cuda.synchronize(index)


@contextlib.contextmanager
def costs():
    """Afterwards, the dict has the waits, and the peak of device memory above that at the start."""
    synchronize()
    found, waits, used = {}, counters.waits, counters.used
    counters.peak = used
    yield found
    found.update(waits=counters.waits - waits, memory=counters.peak - used)


def run_with_device(module, function, *args):
    """Call a function in a fresh process that has the same kind of device, not yet started."""
    start = "from tests.platforms.device import simulated; simulated.start()"
    code = [start] if os.environ.get("SIMULATED_DEVICE") else []
    code.append(f"import sys; from {module} import {function}; {function}(*sys.argv[1:])")
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return run_python("\n".join(code), *args, env=settings)


def views(device):
    base, small = numbers(300 * 200).view(300, 200).to(device), numbers(24).view(4, 6).to(device)
    return {
        "rows": base[10:20],
        "column": base[:, 7],
        "strided": numbers(90_000, 1).view(300, 300).to(device)[::3, ::5],
        "small": small,
        "transposed": small.t(),
        "expanded": small[0].expand(9, 6),
        "empty": torch.empty(0, 3, device=device),
        "scalar": torch.tensor(3.0).to(device),
        "odd": (numbers(7) > 0).to(device),
        "half": numbers(5001).bfloat16().to(device),
        "conjugate": numbers(8).view(torch.cfloat).to(device).conj(),
        "parameter": nn.Parameter(numbers(3).to(device)),
        "on the host": numbers(3000),
    }


def holding(tensors):
    return nn.ParameterList(nn.Parameter(tensor, requires_grad=False) for tensor in tensors)


def train(model, optimizer, steps):
    for step in steps:
        for parameter in model.parameters():  # autograd does not run on the simulated device
            parameter.grad = parameter.detach() * step
        optimizer.step()


def job(device, width=4, **options):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).to(device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options)}


class Average:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]
