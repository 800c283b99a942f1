"""State that `load_state_dict` takes, though it is not as the classes of torch.optim keep it."""

import copy

import pytest
import torch
from torch import nn, optim

import tensorkeep as tk
from tests.support import assert_same, storage_id
from tests.training.optimizer.support import Custom, assert_refused, net, step


def factored(shape, row=None, col=None):
    def make(_):
        return {"exp_avg_sq_row": torch.rand(row), "exp_avg_sq_col": torch.rand(col)}

    return Custom([nn.Parameter(torch.ones(shape))], make if row else None)


@pytest.mark.parametrize(
    ("shape", "row", "col"),
    [
        ((2, 3), (2,), (3,)),
        ((2, 3), (3,), (2,)),
        ((2, 3), (1, 3), (2, 1)),
        ((2, 3, 4, 5), (2, 3, 1, 5), (2, 3, 4, 1)),
        ((2, 3, 4, 5), (2, 1), (1, 60)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_factored_state_in_any_orientation(shape, row, col):
    old, new = factored(shape, row, col), factored(shape)
    tk.restore_optimizer(new, old.state_dict())
    assert_same(new.state_dict(), old.state_dict())


def test_factors_are_judged_by_the_recorded_shape():
    state = tk.optimizer_state(factored((2, 3), (2,), (3,)))
    assert_refused(factored((3, 2)), state, match=r"saved with \[2, 3\]")


@pytest.mark.parametrize("extra", [{}, {"z": torch.ones(2, 3)}, {"row": torch.ones(2)}])
def test_a_wrong_shape_under_torchs_keys_is_refused(extra):
    old = Custom([nn.Parameter(torch.ones(2, 3))], lambda p: {"exp_avg": p.detach(), **extra})
    new = Custom([nn.Parameter(torch.ones(2, 4))])
    assert_refused(new, old.state_dict(), match=r"exp_avg has \[2, 3\]")


@pytest.mark.parametrize("shape", [(6,), (2, 1)], ids=["flattened", "reduced"])
def test_torchs_keys_in_another_form_go_to_the_optimizer(shape):
    old = Custom([nn.Parameter(torch.ones(2, 3))], lambda _: {"exp_avg_sq": torch.rand(shape)})
    new = Custom([nn.Parameter(torch.ones(2, 3))])
    tk.restore_optimizer(new, old.state_dict())
    assert_same(new.state_dict(), old.state_dict())


def test_state_keeps_its_strides_and_what_parameters_share(tmp_path):
    count = torch.zeros(2)
    old = Custom(net().parameters(), lambda _: {"count": count, "basis": torch.rand(7, 5).t()})
    new = Custom(net().parameters())
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, optimizer=old)
        checkpointer.restore(optimizer=new)
    assert_same(new.state_dict(), old.state_dict())
    assert len({storage_id(state["count"]) for state in new.state.values()}) == 1
    assert {state["basis"].stride() for state in new.state.values()} == {(1, 5)}


def test_state_for_a_selection_of_elements():
    def selected(parameter):
        return {"mask": parameter > 0, "exp_avg": torch.rand(2)}

    old, new = Custom(net().parameters(), selected), Custom(net().parameters())
    tk.restore_optimizer(new, old.state_dict())
    assert_same(new.state_dict(), old.state_dict())


def test_state_that_is_a_bare_tensor():
    old, new = (Custom(net().parameters(), torch.rand_like) for _ in range(2))
    wanted = {at: torch.rand(t.shape) for at, t in old.state_dict()["state"].items()}
    tk.restore_optimizer(new, {**old.state_dict(), "state": wanted})
    assert_same(new.state_dict()["state"], wanted)


@pytest.mark.filterwarnings("error")
def test_state_under_its_own_keys_may_have_any_shape():
    old = Custom(net().parameters(), lambda _: {"sketch": torch.rand(7, 5)})
    new = Custom(net().parameters())
    tk.restore_optimizer(new, old.state_dict())
    assert_same(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
@pytest.mark.parametrize("recorded", [True, False])
def test_extra_keys_in_a_stock_optimizer_come_back_as_they_were(kind, recorded):
    old, new = step(kind(net(torch.bfloat16).parameters())), kind(net(torch.bfloat16).parameters())
    for parameter in old.param_groups[0]["params"]:
        old.state[parameter].update(master=torch.rand(parameter.shape), history=torch.rand(7, 2))
    tk.restore_optimizer(new, tk.optimizer_state(old) if recorded else old.state_dict())
    assert_same(new.state_dict(), old.state_dict())


class Lookahead:
    """No `Optimizer`, and with a dict of its own."""

    def __init__(self, parameters):
        self.base = optim.Adam(parameters)
        self.slow = [torch.rand(2)]

    @property
    def param_groups(self):
        return self.base.param_groups

    def step(self):
        self.base.step()

    def state_dict(self):
        return {"slow": self.slow, "base": self.base.state_dict()}

    def load_state_dict(self, state):
        self.slow = state["slow"]
        self.base.load_state_dict(state["base"])
        assert state.keys() == {"slow", "base"}


class Nested(optim.Adam):
    def state_dict(self):
        return {"base": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])


class Chained(optim.Adam):
    def state_dict(self):
        return [super().state_dict()]

    def load_state_dict(self, state):
        super().load_state_dict(state[0])


@pytest.mark.parametrize("kind", [Lookahead, Nested, Chained])
@pytest.mark.parametrize("recorded", [True, False])
def test_a_wrapper_gets_a_copy_of_its_own_dict(kind, recorded):
    old_model, model = net(), net()
    old, new = step(kind(old_model.parameters())), kind(model.parameters())
    state = tk.optimizer_state(old, old_model) if recorded else old.state_dict()
    before = copy.deepcopy(state)
    assert tk.restore_optimizer(new, state, model).restored[0] == "a.weight"
    assert_same(new.state_dict(), old.state_dict())
    step(new)
    assert_same(state, before)


def test_a_wrapper_that_refuses_halfway_is_put_back():
    state = step(Lookahead(net().parameters())).state_dict()
    wrapper = step(Lookahead(net().parameters()))
    assert_refused(wrapper, {**state, "more": 1}, match="Lookahead does not take")
    assert_refused(wrapper, {"slow": []}, match="lacks 'base'")
    assert_refused(wrapper, state["base"], match="lacks 'slow'")
    assert_refused(Lookahead(net(a=(3, 3)).parameters()), state, match="size of optimizer's group")


def test_a_wrapper_that_overwrites_its_tensors_and_then_refuses_is_put_back():
    class InPlace(Lookahead):
        def load_state_dict(self, state):
            self.slow[0].copy_(state["slow"][0])
            self.base.load_state_dict(state["base"])

    wrapper = step(InPlace(net().parameters()))
    assert_refused(wrapper, {"slow": [torch.full((2,), 7.0)]}, match="lacks 'base'")


def test_a_wrappers_recorded_parameters_are_checked():
    old_model, model, wider = net(), net(), net(a=(3, 3), b=(3, 4))
    state = tk.optimizer_state(step(Lookahead(old_model.parameters())), old_model)
    swapped = Lookahead([*model.b.parameters(), *model.a.parameters()])
    assert_refused(swapped, state, model, match="'b.weight' was saved at position 2")
    assert_refused(Lookahead(wider.parameters()), state, wider, match="'b.weight' has shape")
    assert_refused(Lookahead(model.a.parameters()), state, model, match="for 4 parameters")


def test_a_wrapper_that_passes_torchs_layout_on_keeps_master_weights():
    class Passing(Lookahead):
        def state_dict(self):
            return {**self.base.state_dict(), "slow": self.slow}

        def load_state_dict(self, state):
            self.base.load_state_dict(state)

    old_model, model = net(torch.bfloat16), net(torch.bfloat16)
    old, new = step(Passing(old_model.parameters())), Passing(model.parameters())
    master = old.base.state[old_model.a.bias]["master"] = torch.rand(3)
    state = tk.optimizer_state(old, old_model)
    reordered = Passing([*model.parameters()][::-1])
    assert_refused(reordered, state, model, match="Passing may keep 'slow' in the old order")
    tk.restore_optimizer(new, state, model)
    assert_same(new.base.state[model.a.bias]["master"], master)
    assert storage_id(new.base.state[model.a.bias]["master"]) != storage_id(master)


@pytest.mark.filterwarnings("ignore:torch.load.weights_only=True. will refuse")
def test_an_optimizer_of_lazy_modules(tmp_path):
    def build():
        model = nn.LazyLinear(2)
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    old, new = build(), build()
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(0, **old)
        assert checkpointer.restore(**new).step == 0
        old["model"](torch.ones(3))
        step(old["optimizer"])
        checkpointer.save(1, **old)
        checkpointer.restore(**new)
    assert_same(new["optimizer"].state_dict(), old["optimizer"].state_dict())
