"""A restore overwrites the state that an optimizer has, wherever that harms nothing else."""

import copy

import pytest
import torch
from torch import optim
from torch.utils._python_dispatch import TorchDispatchMode

import tensorkeep as tk
from tests.support import assert_same
from tests.training.optimizer.support import Custom, assert_refused, net, step
from tests.training.runs import OPTIMIZERS, Run


def addresses(optimizer):
    states = optimizer.state.values()
    return [t.data_ptr() for state in states for t in state.values() if torch.is_tensor(t)]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_tensor_stays_where_it_is(name):
    old, new = Run(name, "float32", 0), Run(name, "float32", 1)
    old.train(3)
    new.train(3)
    before = addresses(new.optimizer)
    tk.restore_optimizer(new.optimizer, old.optimizer.state_dict())
    assert addresses(new.optimizer) == before
    assert_same(new.optimizer.state_dict()["state"], old.optimizer.state_dict()["state"])


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = func(*args, **(kwargs or {}))
        if torch.is_tensor(made) and made.is_cpu:
            self.sizes[made.untyped_storage()] = made.untyped_storage().nbytes()
        return made


@pytest.mark.parametrize(("has_state", "copies"), [(True, 0), (False, 2)])
def test_state_streams_from_a_file(tmp_path, has_state, copies):
    old, new = (optim.Adam(net(a=(200, 200)).parameters()) for _ in range(2))
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, optimizer=step(step(old)))
    known = {t.untyped_storage() for t in new.param_groups[0]["params"]}
    if has_state:
        known |= {t.untyped_storage() for s in step(new).state.values() for t in s.values()}
    with tk.Checkpointer(tmp_path) as checkpointer, Allocations() as allocations:
        checkpointer.restore(optimizer=new)
    made = sum(size for storage, size in allocations.sizes.items() if storage not in known)
    assert made // (200 * 200 * 4) == copies
    assert_same(new.state_dict(), old.state_dict())


def test_its_own_state_in_another_order():
    optimizer = step(optim.Adam(net().parameters()))
    state = optimizer.state_dict()
    before = addresses(optimizer)
    tk.restore_optimizer(optimizer, state)
    assert addresses(optimizer) == before
    state["state"][0], state["state"][2] = state["state"][2], state["state"][0]
    wanted = copy.deepcopy(state["state"])
    tk.restore_optimizer(optimizer, state)
    assert_same(optimizer.state_dict()["state"], wanted)


def test_state_that_shares_memory_is_replaced():
    def shared(parameter):
        zeros = torch.zeros_like(parameter)
        spread = torch.zeros(()).expand(parameter.shape)
        return {"a": parameter.detach(), "b": zeros, "c": zeros, "d": spread}

    model = net()
    old = Custom(net().parameters(), lambda p: {key: torch.rand_like(p) for key in "abcd"})
    new, before = Custom(model.parameters(), shared), copy.deepcopy(model.state_dict())
    tk.restore_optimizer(new, old.state_dict())
    assert_same(new.state_dict(), old.state_dict())
    assert_same(model.state_dict(), before)


def test_no_refusal_comes_after_the_first_write():
    class Picky(optim.Adam):
        def __setstate__(self, state):
            super().__setstate__(state)
            if self.param_groups[0]["lr"] > 0.5:
                raise ValueError("too fast")

    state = step(step(optim.Adam(net().parameters(), lr=1))).state_dict()
    assert_refused(step(Picky(net().parameters())), state, match="too fast")
    hooked = step(optim.Adam(net().parameters()))
    hooked.register_load_state_dict_post_hook(lambda _: int("no"))
    assert_refused(hooked, state, match="invalid literal")
    del state["state"][3]["step"]
    assert_refused(step(Picky(net().parameters())), state, match="lacks 'step'")


def test_torchs_own_refusal_comes_before_the_first_write():
    state = step(step(optim.Adam(net().parameters()))).state_dict()
    state["state"][3]["step"] = "two"
    assert_refused(step(optim.Adam(net().parameters())), state, match="'two'")
