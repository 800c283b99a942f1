"""Real trainers go on from what `prune`, `shrink --in-place` and `archive` have left of a run."""

import shlex
import shutil
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tensorkeep as tk
from tensorkeep.cli.main import main
from tests.support import assert_same

pytestmark = [pytest.mark.stacks, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
DROPPING = [
    "prune run --keep-optimizer 1 --force",
    "shrink --in-place run --drop-optimizer --keep-newest --force",
]
DELETING = ["prune run --keep-last 1 --force", "archive run old.tka --remove --keep-last 1"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def free(command):
    before = sum(step.nbytes for step in tk.steps("run"))
    assert main(shlex.split(command)) == 0
    assert sum(step.nbytes for step in tk.steps("run")) < before


def train(run, resume=None):
    """A stock Trainer, whose learning rate decays, so that a lost scheduler shows too."""
    script = import_module("benchmarks.trainer").Script(attached=False)
    trainer = script.trainer(run, max_steps=10, save_total_limit=None, lr_scheduler_type="linear")
    trainer.train(resume)
    return trainer


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    return SimpleNamespace(run=run, weights=train(run).model.state_dict())


@pytest.fixture
def killed(unbroken, in_a_new_folder):
    """The same run, killed just before it had finished saving step 8."""
    shutil.copytree(unbroken.run, "run", ignore=shutil.ignore_patterns("checkpoint-10"))
    Path("run/checkpoint-8/trainer_state.json").unlink()


@pytest.mark.parametrize("command", [*DELETING, *DROPPING])
def test_a_trainer_ends_with_the_bits_of_an_unbroken_run(command, unbroken, killed):
    free(command)
    assert [step.number for step in tk.steps("run") if step.resumable] == [6]
    assert_same(train("run", tk.latest("run")).model.state_dict(), unbroken.weights)


@pytest.mark.parametrize(("options", "number"), [("--keep-last 1", 4), ("", 6)])
def test_a_trainer_resumes_from_an_extracted_archive(options, number, unbroken, killed):
    assert main(shlex.split(f"archive run old.tka --remove {options}")) == 0
    tk.extract("old.tka", "back")
    step = tk.latest("back")
    assert Path(step).name == f"checkpoint-{number}"
    assert_same(train("back", step).model.state_dict(), unbroken.weights)


def updates_in(optimizer):
    return {int(state["step"]) for state in optimizer.state.values()}


@pytest.mark.parametrize("command", DROPPING)
def test_a_trainer_takes_a_step_without_its_optimizer_state(command, killed):
    free(command)
    trainer = train("again", "run/checkpoint-4")
    assert (trainer.state.global_step, trainer.lr_scheduler.last_epoch) == (10, 10)
    assert updates_in(trainer.optimizer) == {6}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")  # Lightning's own
@pytest.mark.parametrize("command", DROPPING)
def test_lightning_takes_a_step_without_its_optimizer_state(command):
    import lightning

    from tests.stacks.libraries import Lit

    def fit(folder, epochs, resume=None):
        every = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=every, **quiet)
        trainer.fit(Lit(50), torch.utils.data.DataLoader(torch.ones(1, 3)), ckpt_path=resume)
        return trainer

    fit("run", 3)
    weights = Lit.load_from_checkpoint(first := "run/epoch=0-step=1.ckpt").state_dict()
    free(command)
    assert_same(Lit.load_from_checkpoint(first).state_dict(), weights)
    trainer = fit("again", 5, first)
    assert (trainer.global_step, updates_in(trainer.optimizers[0])) == (5, {4})
    assert updates_in(fit("further", 5, tk.latest("run")).optimizers[0]) == {5}


@pytest.mark.parametrize("command", DROPPING)
def test_accelerate_takes_a_step_without_its_optimizer_state(command, request):
    from accelerate import Accelerator, state

    request.addfinalizer(lambda: state.AcceleratorState._reset_state(True))

    def start():
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(32, 32)
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def advance():
        accelerator.backward(model(torch.ones(32)).sum())
        optimizer.step()

    accelerator, model, optimizer = start()
    weights = {}
    for step in (1, 2):
        advance()
        accelerator.save_state(f"run/step_{step}")
        weights[step] = model.weight.detach().clone()
    free(command)
    for step, updates in ((1, {1}), (2, {3})):
        accelerator, model, optimizer = start()
        accelerator.load_state(f"run/step_{step}")
        assert torch.equal(model.weight, weights[step])
        advance()
        assert updates_in(optimizer) == updates
