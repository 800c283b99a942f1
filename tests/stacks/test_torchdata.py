"""A run with torchdata's loader, resumed at any point, against the one that was not interrupted."""

import pytest
import torch
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

import tensorkeep as tk

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create"),
]
DATA = TensorDataset(torch.arange(48.0).view(12, 4) / 48)
ORDERS = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "told its epoch": lambda: {"sampler": DistributedSampler(DATA, num_replicas=1, rank=0)},
}


def stateful_loader(**options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(DATA, batch_size=4, **options)


def train(folder, order, workers, *, resume_at=None):
    """Three batches to an epoch. Steps 4, 8 and 12 stand for the ends of the epochs."""
    torch.manual_seed(resume_at or 0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    loader = stateful_loader(**workers, **ORDERS[order]())
    run = {"model": model, "optimizer": optimizer, "loader": loader}
    with tk.Checkpointer(folder, keep_last=None) as checkpointer:

        def save(step, epoch):
            if resume_at is None:
                checkpointer.save(step, epoch=epoch, **run)

        step = resume_at or 0
        first = 0 if resume_at is None else checkpointer.restore(step, **run).values["epoch"]
        save(0, 0)
        for epoch in range(first, 3):
            if order == "told its epoch":
                loader.sampler.set_epoch(epoch)
            for (batch,) in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                save(step := step + 1, epoch)
            save(step := step + 1, epoch + 1)
    return step, model[0].weight.tolist(), torch.rand(1).item()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent workers"],
)
def test_a_resumed_run_matches_bit_for_bit(tmp_path, order, workers):
    whole = train(tmp_path, order, workers)
    # Before the first batch, within an epoch, at its last batch, and after it.
    for step in (0, 5, 7, 8):
        assert train(tmp_path, order, workers, resume_at=step) == whole, step


def test_a_refusal_leaves_the_loader_at_its_start(tmp_path):
    class Refuser:
        def state_dict(self):
            return {}

    saved, loader = (stateful_loader() for _ in range(2))
    next(iter(saved))
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, loader=saved, last=Refuser())
        with pytest.raises(tk.MismatchError, match="'last'"):
            checkpointer.restore(loader=loader, last=Refuser())
    assert len(list(loader)) == 3
    loader.load_state_dict(torch.load(checkpointer.list()[0].path, weights_only=True)["loader"])
    assert len(list(loader)) == 2
