import os

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.support import assert_same


def build(base=0, head=0):
    torch.manual_seed(base)
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 4), nn.BatchNorm1d(4))
    model.requires_grad_(False)
    torch.manual_seed(head)
    return model.append(nn.Linear(4, 1))


def train(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(8, 300)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def stored(checkpointer):
    """The numbers of the layers whose weight the last checkpoint holds."""
    keys = torch.load(checkpointer.list()[-1].path, weights_only=True)["model"]
    return [int(key.split(".")[-2]) for key in keys if key.endswith("weight")]


def assert_resumes(checkpointer, model, **others):
    again = build(head=1)
    tk.Checkpointer(checkpointer.directory).restore(model=again, **others)
    assert_same(again.state_dict(), model.state_dict())


@pytest.fixture
def checkpointer(tmp_path):
    with tk.Checkpointer(tmp_path, trainable_only=True, background=False) as made:
        yield made


def test_the_base_is_left_out_and_buffers_are_kept(checkpointer):
    model = build()
    train(model)
    checkpointer.save(1, model=model)
    assert stored(checkpointer) == [3]
    assert os.path.getsize(checkpointer.list()[0].path) < model[0].weight.nbytes / 10
    assert_resumes(checkpointer, model)


@pytest.mark.parametrize("change", ["one value", "dtype", "meta"])
def test_another_base_is_refused_and_changes_nothing(checkpointer, change):
    checkpointer.save(1, model=build())
    other = build(head=1)
    if change == "one value":
        other[0].weight[17, 123] += 1e-6
    else:
        other[0].to(torch.float64 if change == "dtype" else "meta")
    with pytest.raises(tk.MismatchError, match=r"another base: '0\.weight'"):
        checkpointer.restore(model=other)
    assert torch.equal(other[3].weight, build(head=1)[3].weight)


def test_without_strict_another_base_is_a_warning_and_is_stored(checkpointer):
    checkpointer.save(1, model=build())
    other = build(base=1, head=1)
    with pytest.warns(tk.TensorkeepWarning, match="another base"):
        checkpointer.restore(model=other, strict=False)
    checkpointer.save(2, model=other)
    assert_resumes(checkpointer, other)


def test_what_is_unfrozen_stays_stored_when_frozen_again_and_after_restarts(checkpointer):
    model = build()
    checkpointer.save(1, model=model)
    model[1].requires_grad_(True)
    train(model)
    checkpointer.save(2, model=model)
    model[1].requires_grad_(False)
    checkpointer.save(3, model=model)
    again = build(head=1)
    with tk.Checkpointer(checkpointer.directory, trainable_only=True) as restarted:
        restarted.restore(model=again)
        restarted.save(4, model=again)
    assert stored(checkpointer) == [1, 3]
    assert_resumes(checkpointer, model)


def trained_for_a_while(model):
    model[1].requires_grad_(True)
    train(model)
    model[1].requires_grad_(False)


def averaged_through_data(model):
    model[1].weight.data.mul_(0.99)


def one_value_written(model):
    model[1].weight[2, 7] = 5


def one_value_written_through_data(model):
    model[1].weight.data[2, 7] = 5


def one_value_written_through_numpy(model):
    model[1].weight.numpy()[3, 298] = 5


def stepped_by_a_fused_optimizer(model):
    weight = model[1].weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[2, 7] = 1
    torch.optim.Adam([weight], fused=True).step()
    weight.grad = None


def replaced(model):
    model[1].weight = nn.Parameter(model[1].weight + 1, requires_grad=False)


@pytest.mark.parametrize(
    "change",
    [
        *(trained_for_a_while, averaged_through_data, one_value_written, replaced),
        *(one_value_written_through_data, one_value_written_through_numpy),
        stepped_by_a_fused_optimizer,
    ],
)
@pytest.mark.parametrize("seen_by", ["save", "restore"])
def test_a_change_between_two_calls_is_noticed(checkpointer, change, seen_by):
    model = build()
    checkpointer.save(0, model=model) if seen_by == "save" else checkpointer.restore(model=model)
    change(model)
    checkpointer.save(1, model=model)
    assert stored(checkpointer) == [1, 3]
    assert_resumes(checkpointer, model)


def test_an_optimizers_state_shows_what_was_trained_before_the_first_call(checkpointer):
    model = build()
    optimizer = torch.optim.Adam(model.parameters())
    model[1].requires_grad_(True)
    train(model, optimizer)
    model[1].requires_grad_(False)
    checkpointer.save(1, model=model, optimizer=optimizer)
    assert stored(checkpointer) == [1, 3]
    assert_resumes(checkpointer, model, optimizer=None)


def test_a_model_that_is_wrapped_later_or_frozen_whole(checkpointer):
    model, teacher = build(), nn.Linear(2, 2).requires_grad_(False)
    checkpointer.restore(model=model, teacher=teacher)
    train(model)
    checkpointer.save(1, model=nn.ModuleDict({"module": model}), teacher=teacher)
    assert stored(checkpointer) == [3]
    assert_resumes(checkpointer, model, teacher=teacher)
