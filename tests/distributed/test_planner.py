import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import tensorkeep as tk
from tensorkeep.distributed import LoadPlanner, Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def trained(steps):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return model, optimizer


def refusals_of_loading(target, folder, **options):
    try:
        dcp.load(target, storage_reader=Reader(folder), planner=LoadPlanner(**options))
    except dcp.CheckpointException as wrapped:
        [(error, _)] = wrapped.failures.values()
        assert isinstance(error, tk.MismatchError)
        return [str(error)]
    return []


def test_optimizer_state_with_nowhere_to_go_is_refused(tmp_path):
    model, optimizer = trained(1)
    saved = {"model": model.state_dict(), "run": {"adam": optimizer.state_dict()}}
    dcp.save(saved, storage_writer=Writer(tmp_path))
    [message] = refusals_of_loading({"run": {"adam": trained(0)[1].state_dict()}}, tmp_path)
    assert "'run.adam.state.0.step'" in message
    fresh = {"run": {"adam": trained(0)[1].state_dict()}}
    assert not refusals_of_loading(fresh, tmp_path, allow_partial_load=True)
    assert not refusals_of_loading({"run": {"adam": trained(1)[1].state_dict()}}, tmp_path)
    assert not refusals_of_loading({"model": model.state_dict()}, tmp_path)


@pytest.mark.parametrize("flat", [False, True])
def test_only_the_parameters_of_this_rank_count(tmp_path, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model, optimizer = trained(1)
    saved = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save(saved, storage_writer=Writer(tmp_path))
    model.zero_grad()
    part = get_optimizer_state_dict(model, torch.optim.Adam([model.bias]), options=options)
    assert not refusals_of_loading(dict(part), tmp_path)
    hollow = {name: value for name, value in part.items() if name.startswith("param_groups")}
    if not flat:
        hollow["param_groups"][0]["params"] = ["bias"]  # the load has replaced the list
    [message] = refusals_of_loading(hollow, tmp_path)
    assert "state.bias.exp_avg" in message
    assert "weight" not in message
