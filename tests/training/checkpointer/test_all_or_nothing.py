import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.support import assert_same


class Counter:
    def __init__(self, count):
        self.count, self.seen = count, [count]

    def state_dict(self):
        return {"count": self.count, "seen": self.seen}

    def load_state_dict(self, state):
        self.count, self.seen[:] = state["count"], state["seen"]


class Refuser(Counter):
    def load_state_dict(self, state):
        self.count = state["count"]
        raise KeyError("other")


class RefusingAdam(torch.optim.Adam):
    def load_state_dict(self, state):
        raise ValueError("it is not mine")


def build(seed, width=3, kind=torch.optim.Adam):
    torch.manual_seed(seed)
    first, model = nn.Linear(2, 2), nn.Linear(2, width)
    optimizer = kind(model.parameters(), lr=0.1 * (seed + 1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model(torch.randn(2)).sum().backward()
    optimizer.step()
    scheduler.step()
    run = {"first": first, "counter": Counter(seed), "rng": torch.Generator().manual_seed(seed)}
    return {**run, "scheduler": scheduler, "optimizer": optimizer, "model": model}


def state(run):
    own = {k: v.get_state() if k == "rng" else v.state_dict() for k, v in run.items()}
    return copy.deepcopy([own, torch.get_rng_state(), random.getstate()])


@pytest.fixture
def checkpointer(tmp_path):
    with tk.Checkpointer(tmp_path, background=False) as made:
        made.save(1, **build(0), last=Counter(0))
        yield made


@pytest.mark.parametrize(
    ("name", "options", "last"),
    [
        ("model", {"width": 4}, Counter),
        ("optimizer", {"kind": torch.optim.RMSprop}, Counter),
        ("optimizer", {"kind": RefusingAdam}, Counter),
        ("last", {}, Refuser),
    ],
)
def test_one_refusal_leaves_everything_as_it_was(checkpointer, name, options, last):
    run = {**build(1, **options), "last": last(1)}
    before = state(run)
    with pytest.raises(tk.MismatchError, match=f"1.pt: '{name}' cannot be restored"):
        checkpointer.restore(**run)
    assert_same(state(run), before)


def test_an_object_that_holds_the_model_sees_it_restored(checkpointer):
    class Watcher(Counter):
        def load_state_dict(self, _):
            self.seen = self.count.weight.detach().clone()

    run = build(1)
    watcher = Watcher(run["model"])
    checkpointer.restore(last=watcher, **run)
    assert torch.equal(watcher.seen, build(0)["model"].weight)


def test_what_was_left_out_gets_a_warning_unless_it_is_none(checkpointer):
    run = build(1)
    with pytest.warns(tk.TensorkeepWarning, match="also holds 'last', .* last=None"):
        checkpointer.restore(**run)
    assert checkpointer.restore(**run, last=None).values == {}


def test_without_strict_what_fits_is_restored(tmp_path):
    def run(layers):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    old, new = run(1), run(2)
    checkpointer = tk.Checkpointer(tmp_path)
    checkpointer.save(1, **old)
    with pytest.raises(tk.MismatchError, match="strict=False"):
        checkpointer.restore(**new)
    with pytest.warns(tk.TensorkeepWarning, match="no state for 'counter'"):
        reports = checkpointer.restore(strict=False, counter=Counter(0), **new).reports
    assert torch.equal(new["model"][0].weight, old["model"][0].weight)
    assert reports["model"].missing == reports["optimizer"].missing == ("1.weight", "1.bias")


def test_objects_are_restored_from_states_that_were_saved_as_values(tmp_path):
    old, new = build(0), build(1)
    del old["rng"], new["rng"]
    checkpointer = tk.Checkpointer(tmp_path)
    checkpointer.save(1, epoch=2, **{name: obj.state_dict() for name, obj in old.items()})
    assert checkpointer.restore(**new).values == {"epoch": 2}
    assert_same(state(new), state(old))
    with pytest.raises(tk.MismatchError, match="'epoch' cannot be restored"):
        checkpointer.restore(epoch=nn.Linear(1, 1))


def test_an_optimizer_that_was_dropped_from_the_file_begins_afresh(checkpointer):
    file, run = checkpointer.list()[0].path, build(1)
    tk.shrink(file, file, drop_optimizer=True, force=True)
    with pytest.warns(tk.TensorkeepWarning, match="dropped to free disk"):
        checkpointer.restore(**run, last=None)
    assert not run["optimizer"].state
    assert_same(run["model"].state_dict(), torch.load(file)["model"])


def test_an_option_of_save_is_not_stored_silently(checkpointer):
    with pytest.warns(tk.TensorkeepWarning, match="stored 'durable', 'drop' among the values"):
        checkpointer.save(2, durable=True, drop=["x"], target=nn.Linear(1, 1), progress=0.5)


def test_numpy_scalars_keep_their_types(tmp_path):
    shared = [np.float16(0.1)]
    values = {
        "alone": np.float32(0.1),
        "nested": {3: (1.5, (np.uint8(7), shared)), np.int64(4): np.bool_(True), "again": shared},
    }
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, **values)
        restored = checkpointer.restore()
    nested = restored.values["nested"]
    assert repr([restored.values["alone"], nested[3], nested[4]]) == repr(
        [values["alone"], values["nested"][3], np.bool_(True)]
    )
    assert nested["again"] is nested[3][1][1]
    assert type(torch.load(restored.path, weights_only=True)["alone"]) is float


def test_a_learning_rate_in_float32_resumes_bit_for_bit(tmp_path):
    def run():
        model = nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=np.float32(0.1))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def train(count, model, optimizer, scheduler):
        for _ in range(count):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            scheduler.step()

    whole, resumed = run(), run()
    train(5, **whole)
    tk.Checkpointer(tmp_path, background=False).save(5, **whole)
    train(50, **whole)
    tk.Checkpointer(tmp_path).restore(**resumed)
    train(50, **resumed)
    assert torch.equal(resumed["model"].weight, whole["model"].weight)


class AdamWithOwnLoad(torch.optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)


class Wrapper:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper], ids=["bare", "wrapped"])
def test_a_refusal_does_not_round_float32_state_beside_bfloat16_parameters(wrap, tmp_path):
    def made(last):
        weight = nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
        optimizer = AdamWithOwnLoad([weight])
        moments = {"exp_avg": torch.randn(8), "exp_avg_sq": torch.rand(8)}
        optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
        return {"optimizer": wrap(optimizer), "last": last([nn.Parameter(torch.ones(1))])}

    with tk.Checkpointer(tmp_path, background=False) as checkpointer:
        checkpointer.save(1, **made(torch.optim.Adam))
        run = made(RefusingAdam)
        before = state(run)
        with pytest.raises(tk.MismatchError, match="not mine"):
            checkpointer.restore(**run)
    assert_same(state(run), before)
