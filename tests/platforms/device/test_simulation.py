"""The simulated device shows the mistakes that a real one may hide. Other tests rely on that."""

import torch

from tests.platforms.device.support import counters, needs_simulation, other_stream, synchronize
from tests.support import needs_cuda

pytestmark = [needs_cuda, needs_simulation]


def test_a_copy_runs_only_as_far_as_it_is_waited_for():
    ones, stream = torch.ones(2).cuda(), torch.cuda.current_stream()
    first, second = (torch.empty(2, pin_memory=True).zero_() for _ in range(2))
    first.copy_(ones, non_blocking=True)
    event = stream.record_event()
    second.copy_(ones, non_blocking=True)
    assert (first.sum(), second.sum()) == (0, 0)
    event.synchronize()
    assert (first.sum(), second.sum()) == (2, 0)
    stream.synchronize()
    assert second.sum() == 2


def test_streams_are_ordered_only_by_events():
    target, default = torch.zeros(1).cuda(), torch.cuda.current_stream()
    target.copy_(torch.ones(1).cuda())
    with other_stream():
        assert target.item() == 0
        torch.cuda.current_stream().wait_stream(default)
        assert target.item() == 1


def test_freed_memory_is_reused_while_another_stream_still_needs_it():
    twos, source = torch.full((77,), 2.0).cuda(), torch.ones(77).cuda()
    copy = torch.empty(77, pin_memory=True)
    with other_stream():
        copy.copy_(source, non_blocking=True)
    del source
    torch.empty_like(twos).copy_(twos)
    synchronize()
    assert copy.eq(2).all()


def test_torchs_pinned_memory_is_rounded_up_and_kept():
    before = counters.pinned
    torch.empty((128 << 20) + 1, dtype=torch.uint8, pin_memory=True)
    assert counters.pinned - before == 256 << 20
