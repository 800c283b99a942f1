"""A state that holds live objects must hold them again after a restore, and not copies."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import LRScheduler, StepLR

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore:.*weights_only=True.* will refuse")


class Delegating(LRScheduler):
    """It inherits `state_dict`, which holds the inner schedulers and so their optimizers."""

    def __init__(self, optimizer, inner):
        self.optimizer, self.inner = optimizer, inner

    def step(self):
        for each in self.inner.values() if isinstance(self.inner, dict) else self.inner:
            each.step()


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class Refusing(Holder):
    def load_state_dict(self, state):
        raise ValueError


ALLOW = [SGD, StepLR, Delegating, nn.Linear]
NESTINGS = {
    "list": lambda optimizer: [StepLR(optimizer, 1, 0.5)],
    "tuple": lambda optimizer: (StepLR(optimizer, 1, 0.5), StepLR(optimizer, 2, 0.1)),
    "dict": lambda optimizer: {3: StepLR(optimizer, 1, 0.5)},
    "twice": lambda optimizer: [Delegating(optimizer, [StepLR(optimizer, 1, 0.5)])],
}


def build(nesting="list"):
    model = nn.Linear(2, 2)
    optimizer = SGD(model.parameters(), lr=1.0)
    scheduler = Delegating(optimizer, NESTINGS[nesting](optimizer))
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def rates(run, steps=3):
    found = []
    for _ in range(steps):
        run["optimizer"].step()
        run["scheduler"].step()
        found.append(run["optimizer"].param_groups[0]["lr"])
    return found


@pytest.fixture
def checkpointer(tmp_path):
    with tk.Checkpointer(tmp_path, allow=ALLOW) as made:
        yield made


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("is_noted", [True, False], ids=["today", "as 0.2.0 saved"])
def test_an_inner_scheduler_drives_the_live_optimizer(checkpointer, nesting, is_noted):
    first, second = build(nesting), build(nesting)
    rates(first, 1)
    checkpointer.save(1, **first)
    if not is_noted:
        saved = torch.load(path := checkpointer.list()[0].path, weights_only=False)
        del saved["tensorkeep"]["notes"]["references"]
        torch.save(saved, path)
    checkpointer.restore(**second)
    assert rates(second) == rates(first)


def test_each_of_two_optimizers_is_found_and_one_that_is_not_given_is_refused(checkpointer):
    def two():
        run = build()
        run["other"] = SGD([nn.Parameter(torch.ones(1))], lr=8.0)
        run["scheduler"].inner.append(StepLR(run["other"], 1, 0.25))
        return run

    checkpointer.save(1, **two())
    checkpointer.restore(**(run := two()))
    assert [each.optimizer for each in run["scheduler"].inner] == [run["optimizer"], run["other"]]
    with pytest.raises(tk.MismatchError, match="holds a copy of an optimizer"):
        checkpointer.restore(**{**two(), "other": None})


def test_a_restore_that_fails_leaves_the_scheduler_connected(checkpointer):
    checkpointer.save(1, **build(), last=Refusing())
    with pytest.raises(tk.MismatchError, match="'last'"):
        checkpointer.restore(**(run := build()), last=Refusing())
    assert rates(run) == [0.5, 0.25, 0.125]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda m: nn.ModuleDict({"module": m})])
def test_live_parameters_stay_live_and_the_programs_own_copies_stay_copies(checkpointer, wrap):
    model, again = nn.Linear(2, 2), nn.Linear(2, 2)
    best = copy.deepcopy(model)
    nn.init.zeros_(model.weight)
    checkpointer.save(1, model=model, average=Holder(of=[*model.parameters()], best=best))
    checkpointer.restore(model=wrap(again), average=(average := Holder(of=None, best=again)))
    assert [*map(id, average.of)] == [*map(id, again.parameters())]
    assert torch.equal(average.best.weight, best.weight)
    assert not again.weight.any()


def test_an_optimizer_that_only_a_state_holds_trains_the_live_model_with_its_state(checkpointer):
    def run():
        model = nn.Linear(2, 2)
        return model, Holder(optimizer=SGD(model.parameters(), lr=1.0, momentum=0.9))

    def step(model, holder):
        holder.optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        holder.optimizer.step()
        return model.weight.tolist()

    step(*(first := run()))
    checkpointer.save(1, model=first[0], holder=first[1])
    checkpointer.restore(model=(second := run())[0], holder=second[1])
    assert step(*second) == step(*first)
