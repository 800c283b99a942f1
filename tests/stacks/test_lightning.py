"""Real Lightning trainers, with our plug-in. The libraries are imported only if a test runs."""

import errno
import importlib
import os
import pickle
import signal
import threading
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import tensorkeep as tk
from tensorkeep.files import system
from tests.reliability.faults import refusal
from tests.support import assert_same

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.filterwarnings("ignore:The 'train_dataloader' does not have many workers"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.* is deprecated"),
]


@dataclass
class Recipe:
    rate: float = 0.05


def plugin(**options):
    from tensorkeep.integrations.lightning import CheckpointIO

    return CheckpointIO(**options)


def regressor(library, recipe=None):
    class Regressor(library.LightningModule):
        def __init__(self, recipe):
            super().__init__()
            self.save_hyperparameters()
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 1))
            self.register_buffer("window", torch.rand(1_000_000)[:4])
            self.steps_taken = 0

        def training_step(self, batch, _):
            self.steps_taken += 1
            return torch.nn.functional.mse_loss(self.net(batch[0] * self.window), batch[1])

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), (self.hparams.recipe or Recipe()).rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    return Regressor(recipe)


def fit(folder, epochs, io=None, *, library="lightning.pytorch", recipe=None, at=None, **resuming):
    """`at` has a function of the model to call at the beginning of some epochs."""
    library = importlib.import_module(library)

    def begin_epoch(trainer, model):
        (at or {}).get(trainer.current_epoch, id)(model)

    trainer = library.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        plugins=[io] if io else None,
        callbacks=[
            library.callbacks.ModelCheckpoint(folder, "{epoch}", save_on_exception=bool(at)),
            library.callbacks.LambdaCallback(on_train_epoch_start=begin_epoch),
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    inputs = torch.linspace(-1, 1, 64).view(16, 4)
    model = regressor(library, recipe)
    trainer.fit(model, DataLoader(TensorDataset(inputs, inputs.sum(1, True)), 4), **resuming)
    return model


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The weights after four epochs, by Lightning alone."""
    return fit(tmp_path_factory.mktemp("unbroken"), 4).state_dict()


@pytest.mark.parametrize("library", ["lightning.pytorch", "pytorch_lightning"])
def test_fit_stop_and_resume(tmp_path, unbroken, library, monkeypatch):
    for name in ("save", "load"):
        monkeypatch.delattr(torch, name)  # so nothing can go through stock
    folder = tmp_path / "not" / "yet"
    fit(folder, 2, plugin(), library=library)
    assert os.listdir(folder) == ["epoch=1.ckpt"]
    model = fit(folder, 4, plugin(), library=library, ckpt_path=folder / "epoch=1.ckpt")
    assert model.steps_taken == 8
    assert_same(model.state_dict(), unbroken)


def test_each_resumes_from_the_others_checkpoint(tmp_path, unbroken):
    ours, stock = tmp_path / "ours" / "epoch=1.ckpt", tmp_path / "stock" / "epoch=1.ckpt"
    fit(ours.parent, 2, plugin())
    fit(stock.parent, 2)
    assert ours.stat().st_size < 20_000
    assert stock.stat().st_size > 4_000_000
    assert_same(fit(ours.parent, 4, ckpt_path=ours).state_dict(), unbroken)
    assert_same(fit(stock.parent, 4, plugin(), ckpt_path=stock).state_dict(), unbroken)


def test_training_goes_on_before_a_write_and_resumes_from_the_latest(
    tmp_path, unbroken, monkeypatch
):
    has_gone_on, seen, write = threading.Event(), set(), system.write
    monkeypatch.setattr(system, "write", lambda *a: seen.add(has_gone_on.wait(60)) or write(*a))
    for epochs in (2, 4):
        options = {"at": {1: lambda _: has_gone_on.set()}, "ckpt_path": tk.latest(tmp_path)}
        model = fit(tmp_path, epochs, plugin(background=True), **options)
        assert model.steps_taken == 8
    # Lightning never deletes the one that it resumed from.
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "epoch=3.ckpt"]
    assert seen == {True}
    assert_same(model.state_dict(), unbroken)


def test_a_failed_write_in_the_background_costs_no_checkpoint(tmp_path, monkeypatch):
    io = plugin(background=True)

    def fill_the_disk(_):
        io.wait()
        monkeypatch.setattr(system, "write", refusal(errno.ENOSPC))

    with pytest.raises(OSError, match="No space"):
        fit(tmp_path, 2, io, at={1: fill_the_disk})
    assert os.listdir(tmp_path) == ["epoch=0.ckpt"]


@pytest.mark.parametrize("background", [False, True])
def test_the_last_finite_checkpoint_stays(tmp_path, background):
    diverge = {2: lambda model: model.net[0].weight.data.fill_(torch.nan)}
    with pytest.warns(tk.TensorkeepWarning, match="epoch=1.ckpt is kept"):
        fit(tmp_path, 5, plugin(background=background), at=diverge)
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "epoch=4.ckpt"]


def test_sigterm_saves_and_exits_with_143(tmp_path):
    terminate = {1: lambda _: signal.raise_signal(signal.SIGTERM)}
    with pytest.raises(SystemExit) as stopped:
        fit(tmp_path, 4, plugin(background=True), at=terminate)
    assert stopped.value.code == 143
    assert tk.load(tk.latest(tmp_path))["global_step"] == 5


def test_the_plugin_can_be_sent_to_spawned_ranks(tmp_path):
    io = plugin(background=True)
    fit(tmp_path, 2, io)
    assert pickle.loads(pickle.dumps(io)).load_checkpoint(tk.latest(tmp_path))["epoch"] == 1


def test_inside_lightnings_own_asynchronous_plugin(tmp_path, unbroken):
    from lightning.pytorch.plugins import AsyncCheckpointIO

    fit(tmp_path, 1, AsyncCheckpointIO(plugin()))
    model = fit(tmp_path, 4, plugin(), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_same(model.state_dict(), unbroken)


def test_hyperparameters_of_other_classes_must_be_allowed(tmp_path, unbroken):
    fit(tmp_path, 2, plugin(), recipe=Recipe())
    path = tmp_path / "epoch=1.ckpt"
    with pytest.raises(tk.UnsafeError, match="Recipe"):
        fit(tmp_path, 4, plugin(), ckpt_path=path)
    assert plugin().load_checkpoint(path, weights_only=False)["hyper_parameters"]["recipe"].rate
    assert_same(fit(tmp_path, 4, plugin(allow=[Recipe]), ckpt_path=path).state_dict(), unbroken)


def test_on_s3(s3, unbroken, monkeypatch):
    import fsspec.config

    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)  # Lightning lists the folder itself
    fit(s3.url("run"), 2, plugin())
    assert s3.names() == ["run/epoch=1.ckpt"]
    model = fit(s3.url("run"), 4, plugin(), ckpt_path=s3.url("run/epoch=1.ckpt"))
    assert_same(model.state_dict(), unbroken)


def test_fabric(tmp_path, monkeypatch):
    from lightning import Fabric

    monkeypatch.chdir(tmp_path)
    fabric = Fabric(accelerator="cpu", plugins=[plugin()])
    saved, fresh = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    fabric.save("bare.ckpt", {"model": saved, "step": 3})
    assert fabric.load("bare.ckpt", {"model": fresh}) == {"step": 3}
    assert_same(fresh.state_dict(), saved.state_dict())
