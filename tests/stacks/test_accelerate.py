"""Models and optimizers that Accelerate has prepared, or has built without memory."""

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.stacks.resuming import assert_resumes_as_stock, network, train

pytestmark = pytest.mark.stacks


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(True)


def prepared(accelerator):
    model = network()
    return accelerator.prepare(model, torch.optim.AdamW(model.parameters()))


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_prepared_run_resumes(accelerate, precision, tmp_path):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision=precision)
    assert_resumes_as_stock(lambda: prepared(accelerator), tmp_path)


def test_a_prepared_optimizer_is_filled_in_place_from_a_plain_ones_state(accelerate):
    source = network()
    train(source, plain := torch.optim.AdamW(source.parameters()), 0)
    model, optimizer = prepared(accelerate.Accelerator(cpu=True))
    train(model, optimizer, 1)
    moment = optimizer.state[model[0].weight]["exp_avg"]
    tk.restore_optimizer(optimizer, tk.optimizer_state(plain, source), model)
    assert optimizer.state[model[0].weight]["exp_avg"] is moment
    assert torch.equal(moment, plain.state[source[0].weight]["exp_avg"])


def test_save_state_and_load_state_under_the_patch(accelerate, tmp_path):
    first, second = accelerate.Accelerator(cpu=True), accelerate.Accelerator(cpu=True)
    old, new = prepared(first), prepared(second)
    train(*old, 0)
    with tk.patch():
        first.save_state(tmp_path, safe_serialization=False)
        drawn = torch.rand(3)
        second.load_state(tmp_path)
    assert torch.equal(torch.rand(3), drawn)
    assert torch.equal(train(*new, 1), train(*old, 1))


def test_a_tie_in_an_empty_model_is_stepped_once(accelerate, tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        model[1].weight = model[0].weight
        return model

    source = build()
    torch.save(source.state_dict(), tmp_path / "tied.pt")
    with accelerate.init_empty_weights():
        model = build()
    tk.load_into(model, tmp_path / "tied.pt")
    ours, stock = (train(m, torch.optim.Adam(m.parameters()), 0) for m in (model, source))
    assert torch.equal(ours, stock)
