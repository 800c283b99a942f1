"""`attach` on real Trainers. `make test-transformers4` runs most of this on 4.57 too."""

import errno
import json
import os
import re
import shutil
import signal
import sys
import threading
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import system
from tests.reliability.faults import refusal
from tests.support import assert_same

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:mtime may not be reliable"),  # 4.57, when it saves quickly
]
ROOT = Path(__file__).parents[2]
forks = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and uses `lo`")
slow = pytest.mark.slow
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
SECOND_IS_BEST = EVALUATED | {"metric_for_best_model": "distance", "greater_is_better": False}


@pytest.fixture(scope="module")
def lib():
    """The libraries are imported only if a test runs."""
    names = vars(import_module("benchmarks.trainer"))
    return SimpleNamespace(**names | vars(import_module("tests.stacks.trainer_scripts")))


@pytest.fixture(scope="module")
def stock(lib, tmp_path_factory):
    """A run without `attach` that keeps every step, and its last weights."""
    run = tmp_path_factory.mktemp("stock")
    trainer = lib.Script(attached=False).trainer(run, save_total_limit=None)
    trainer.train()
    return SimpleNamespace(run=run, weights=lib.weights_of(trainer))


@pytest.fixture
def train(lib, tmp_path):
    def train(resume=None, *, attached=True, lora=False, **options):
        trainer = lib.Script(attached, lora).trainer(tmp_path, **options)
        trainer.train(resume)
        return lib.weights_of(trainer)

    return train


def numbers(run):
    """Of the steps, which must be all that the folder holds."""
    return sorted(int(name.removeprefix("checkpoint-")) for name in os.listdir(run))


def loaded(lib, step):
    return dict(lib.GPT2LMHeadModel.from_pretrained(step).state_dict())


def best_at_4(lib, run, **options):
    trainer = lib.Script().trainer(run, **SECOND_IS_BEST | options)
    trainer.compute_metrics = lambda _: {"distance": abs(trainer.state.global_step - 4)}
    return trainer


def zero_some(file):
    with open(file, "r+b") as damaged:
        damaged.seek(file.stat().st_size // 2)
        damaged.write(bytes(4096))


def before_each_write(monkeypatch, action):
    """Only our own writes, which are those in the background."""
    real = system.write
    monkeypatch.setattr(system, "write", lambda fd, data: real(fd, action(data) or data))


def test_steps_are_stocks_though_training_goes_on_first(lib, stock, train, tmp_path, monkeypatch):
    has_gone_on, seen = threading.Event(), []

    def go_on():
        seen.extend(tmp_path.glob("checkpoint-*"))
        has_gone_on.set()

    before_each_write(monkeypatch, lambda _: seen.append(has_gone_on.wait(60)))
    assert_same(train(callbacks=[lib.At(4, go_on)], save_total_limit=None), stock.weights)
    assert set(seen) == {True}
    assert numbers(tmp_path) == numbers(stock.run)
    for step in tk.steps(tmp_path):
        ours, theirs = (run / f"checkpoint-{step.number}" for run in (tmp_path, stock.run))
        assert (step.status, step.resumable) == ("sound", True)
        assert len(set(os.listdir(ours)) ^ set(os.listdir(theirs))) == 1  # the manifest
        for name in ("model.safetensors", "config.json"):
            assert (ours / name).read_bytes() == (theirs / name).read_bytes()
        for name in ("optimizer.pt", "scheduler.pt"):
            assert_same(torch.load(ours / name), torch.load(theirs / name))


def test_stock_resumes_and_loads_what_we_saved(lib, stock, train, tmp_path):
    weights = train(max_steps=4)
    assert_same(loaded(lib, tmp_path / "checkpoint-4"), weights)
    assert_same(train(True, attached=False), stock.weights)


def test_a_finished_run_takes_no_further_step(stock, train, tmp_path):
    train()
    assert_same(train(tk.latest(tmp_path)), stock.weights)
    assert numbers(tmp_path) == [10, 12]


@pytest.mark.parametrize("lora", [False, True])
def test_a_damaged_step_is_passed_over_and_replaced(train, tmp_path, lora):
    train = partial(train, lora=lora, max_steps=4)
    expected, last = train(), tmp_path / "checkpoint-4"
    zero_some(next(last.glob("*model.safetensors")))
    (last / "notes.txt").write_text("mine")
    torch.save({"stale": torch.ones(1)}, last / "pytorch_model.bin")
    with pytest.raises(tk.CorruptError, match=r"model\.safetensors"):
        train(str(last))
    assert_same(train(True), expected)
    assert tk.latest(tmp_path) == str(last)
    assert (last / "notes.txt").read_text() == "mine"
    assert not (last / "pytorch_model.bin").exists()


def test_a_step_that_a_kill_left_aside_comes_back(stock, train, tmp_path):
    train(max_steps=4, save_total_limit=1)
    (staging := tmp_path / ".tensorkeep-staging").mkdir()
    shutil.copytree(tmp_path / "checkpoint-4", staging / "checkpoint-4")
    (tmp_path / "checkpoint-4").rename(staging / "checkpoint-4.replaced")
    assert_same(train(True), stock.weights)
    assert numbers(tmp_path) == [10, 12]


@pytest.mark.parametrize(("failing", "kept"), [(3, [2]), (11, [10])], ids=["next save", "end"])
def test_a_failed_write_stops_the_run_and_costs_no_step(
    lib, train, tmp_path, monkeypatch, failing, kept
):
    def write(_):
        if (tmp_path / ".tensorkeep-staging" / f"checkpoint-{failing + 1}").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before_each_write(monkeypatch, write)
    with pytest.raises(OSError, match=f"No space.*checkpoint-{failing + 1}"):
        train(save_total_limit=1)
    assert numbers(tmp_path) == kept
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_where_nothing_can_be_renamed(stock, train, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(system, "replace", refusal(errno.ENOSYS))
    train(max_steps=4)
    assert_same(train(str(tmp_path / "checkpoint-2")), stock.weights)
    assert numbers(tmp_path) == [10, 12]
    assert tk.latest(tmp_path) == str(tmp_path / "checkpoint-12")


@pytest.mark.parametrize(
    ("limit", "kept", "kind"), [(1, [4, 12], "RenamesItsLogs"), (3, [4, 10, 12], "Trainer")]
)
def test_the_best_step_stays_and_is_loaded(lib, tmp_path, limit, kept, kind):
    trainer = best_at_4(lib, tmp_path, save_total_limit=limit, kind=getattr(lib, kind))
    trainer.train()
    assert numbers(tmp_path) == kept
    assert trainer.args.save_total_limit == limit
    best = tmp_path / "checkpoint-4"
    for step in (best, tmp_path / "checkpoint-12"):
        state = json.loads((step / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(best)
    assert_same(lib.weights_of(trainer), loaded(lib, best))


def test_the_best_step_of_a_run_that_has_moved_stays(lib, tmp_path):
    best_at_4(lib, tmp_path / "old", save_total_limit=1, max_steps=6).train()
    run = (tmp_path / "old").rename(tmp_path / "new")
    (trainer := best_at_4(lib, run, save_total_limit=1, max_steps=8)).train(tk.latest(run))
    assert numbers(run) == [4, 8]
    assert_same(lib.weights_of(trainer), loaded(lib, run / "checkpoint-4"))


def test_only_the_weights_of_the_best_step_must_be_sound(lib, tmp_path):
    def train(run, harm):
        callback = lib.OnSave(lambda step: step.name == "checkpoint-6" and harm(best))
        best, trainer = run / "checkpoint-4", best_at_4(lib, run, max_steps=6, callbacks=[callback])
        trainer.train()
        assert_same(lib.weights_of(trainer), loaded(lib, best))

    train(tmp_path / "tidied", lambda best: (best / "optimizer.pt").unlink())
    with pytest.raises(tk.CorruptError, match=r"checkpoint-4.*model\.safetensors"):
        train(tmp_path / "damaged", lambda best: zero_some(best / "model.safetensors"))


def test_the_last_step_is_waited_for_if_it_is_the_best(lib, train, tmp_path):
    assert_same(train(max_steps=2, **EVALUATED), loaded(lib, tmp_path / "checkpoint-2"))


def test_evaluation_finds_the_best_step_so_far(lib, tmp_path, monkeypatch):
    has_evaluated, seen = threading.Event(), {}

    def look(state):
        seen[state.global_step] = os.path.isdir(state.best_model_checkpoint or "")

    def measure(_):
        if trainer.state.global_step == 4:
            has_evaluated.set()
        return {"distance": 0}

    before_each_write(monkeypatch, lambda _: has_evaluated.wait(60) and None)
    trainer = best_at_4(lib, tmp_path, max_steps=4, callbacks=[lib.OnEvaluate(look)])
    trainer.compute_metrics = measure
    trainer.train()
    assert seen == {2: False, 4: True}


def test_the_last_finite_step_stays(lib, tmp_path):
    trainer = lib.Script().trainer(tmp_path, callbacks=[lib.At(5, lambda: lib.diverge(trainer))])
    with pytest.warns(tk.TensorkeepWarning):
        trainer.train()
    assert numbers(tmp_path) == [4, 10, 12]
    assert tk.latest(tmp_path) == str(tmp_path / "checkpoint-4")


def test_a_run_that_was_rolled_back_keeps_its_new_steps(train, tmp_path):
    train()
    with pytest.warns(tk.TensorkeepWarning, match="checkpoint-12 is ahead of this run"):
        train(max_steps=6)
    assert numbers(tmp_path) == [4, 6, 10, 12]


def test_steps_without_training_state_are_deleted_too(train, tmp_path):
    train(save_only_model=True, max_steps=6)
    assert numbers(tmp_path) == [4, 6]


def test_keep_optimizer(lib, stock, train, tmp_path):
    trainer = lib.Script().trainer(tmp_path, max_steps=8, save_total_limit=3)
    lib.attach(trainer, keep_optimizer=1, background=False)
    trainer.train()
    found = [(step.number, step.status, step.resumable) for step in tk.steps(tmp_path)]
    assert found == [(4, "sound", False), (6, "sound", False), (8, "sound", True)]
    # The file stays, since without it a Trainer would begin its schedule again.
    files = sorted(tmp_path.glob("*/optimizer.pt"))
    assert [bool(torch.load(file)["state"]) for file in files] == [False, False, True]
    assert_same(train(tk.latest(tmp_path), save_total_limit=None), stock.weights)
    for step in (8, 10, 12):
        zero_some(tmp_path / f"checkpoint-{step}" / "model.safetensors")
    with pytest.warns(tk.TensorkeepWarning, match="checkpoint-6 has no optimizer state"):
        train(True, max_steps=7)


def test_an_old_step_stays_until_callbacks_are_done_with_the_new_one(lib, train, tmp_path):
    def die_while_rewriting(step):
        if step.name == "checkpoint-4":
            (step / "model.safetensors").write_bytes(b"")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[lib.OnSave(die_while_rewriting)], save_total_limit=1)
    assert tk.latest(tmp_path) == str(tmp_path / "checkpoint-2")


def test_a_callback_finds_the_step_and_may_change_it(lib, train, tmp_path):
    def halve(step):
        lib.GPT2LMHeadModel.from_pretrained(step).half().save_pretrained(step)

    train(callbacks=[lib.OnSave(halve)], max_steps=4)
    assert tk.latest(tmp_path) == str(tmp_path / "checkpoint-4")
    assert tk.load(tmp_path / "checkpoint-4" / "model.safetensors").popitem()[1].itemsize == 2


def test_the_hub_is_given_whole_steps(lib, tmp_path, monkeypatch):
    import huggingface_hub

    pushed = {}

    def upload_folder(*_, folder_path, path_in_repo=None, **options):
        pushed[path_in_repo] = tk.load(os.path.join(folder_path, "model.safetensors"))
        return SimpleNamespace(done=lambda: True)

    monkeypatch.setattr(lib.Trainer, "init_hf_repo", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr("transformers.trainer.upload_folder", upload_folder, raising=False)
    options = {"push_to_hub": True, "hub_strategy": "all_checkpoints", "max_steps": 4}
    trainer = lib.Script().trainer(tmp_path, **options)
    trainer.push_in_progress = None
    trainer.train()
    assert set(pushed) == {None, "checkpoint-2", "checkpoint-4"}
    assert_same(pushed[None], tk.load(tmp_path / "checkpoint-4" / "model.safetensors"))


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("PreparesFirst", ["README.md"]),
        ("AsksForTheFolder", ["README.md", "checkpoint-4/ema.safetensors"]),
        ("FindsTheFolder", ["checkpoint-4/before.json", "checkpoint-4/ema.safetensors"]),
        ("ReadsItsWeights", ["checkpoint-4/ema.safetensors"]),
        ("RenamesItsFile", ["checkpoint-4/ema.pt"]),
        ("WritesWeightsFirst", ["checkpoint-4/model_ema.bin"]),
        ("ReturnsEarly", ["checkpoint-4/ema.safetensors"]),
        ("with_a_patched_model", ["checkpoint-4/ema.safetensors"]),
    ],
)
def test_subclasses_that_save_more(lib, train, tmp_path, kind, files):
    train(kind=getattr(lib, kind), max_steps=4, save_total_limit=1)
    assert [step.number for step in tk.steps(tmp_path)] == [4]
    assert all((tmp_path / name).stat().st_size for name in files)
    assert tk.latest(tmp_path) == str(tmp_path / "checkpoint-4")


def test_a_subclass_that_saves_past_us_is_warned_of(lib, train, tmp_path):
    with pytest.warns(tk.TensorkeepWarning, match="SavesAlone wrote .*checkpoint-2 by itself"):
        weights = train(kind=lib.SavesAlone, max_steps=2)
    assert_same(loaded(lib, tmp_path / "checkpoint-2"), weights)


def test_accelerates_recipe_syncs_a_step_before_an_old_one_goes(tmp_path, monkeypatch):
    from accelerate import Accelerator

    page = (ROOT / "docs" / "integrations.md").read_text()
    [recipe] = [block for block in page.split("```py\n") if "accelerator.save_state" in block]
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 2)
    accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    synced, sync, run = set(), system.sync_folder, tmp_path / "run"

    def note(path):
        if (run / "step-1").exists():
            synced.add(os.path.abspath(path))
        sync(path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(system, "sync_folder", note)
    given = {"accelerator": accelerator, "train_one_step": id, "last_step": 3, "save_every": 1}
    exec(recipe.partition("```")[0], given)
    assert sorted(os.listdir(run)) == ["step-2", "step-3"]
    assert synced >= set(map(str, (run, run / "step-3", *(run / "step-3").iterdir())))


def test_train_is_called_as_the_user_called_it(lib, tmp_path):
    lib.Script().trainer(tmp_path, lib.TrainsByKeyword, max_steps=2).train()
    trainer = lib.Script().trainer(tmp_path, lib.TrainsByKeyword, max_steps=6)
    trainer.train(resume_from_checkpoint=True)
    assert numbers(tmp_path) == [4, 6]


def test_sft_trainer_saves_in_the_background(lib, tmp_path, monkeypatch):
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    def train(run, steps, callbacks=()):
        words = Tokenizer(models.WordLevel({str(n): n for n in range(61)}, "0"))
        options = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": 8}
        trainer = SFTTrainer(
            lib.Script().model(),
            SFTConfig(run, max_steps=steps, save_steps=2, lr_scheduler_type="constant", **options),
            train_dataset=Dataset.from_dict({"input_ids": lib.TOKENS.tolist()}),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0"),
            callbacks=list(callbacks),
        )
        lib.attach(trainer)
        trainer.train(resume_from_checkpoint=tk.latest(run))
        return lib.weights_of(trainer)

    has_gone_on, seen = threading.Event(), []
    before_each_write(monkeypatch, lambda _: seen.append(has_gone_on.wait(60)))
    train(str(tmp_path / "run"), 4, [lib.At(3, has_gone_on.set)])
    assert set(seen) == {True}
    assert (tmp_path / "run" / "README.md").exists()
    assert (tmp_path / "run" / "checkpoint-4" / "tokenizer.json").exists()
    assert_same(train(str(tmp_path / "run"), 6), train(str(tmp_path / "unbroken"), 6))


@pytest.mark.parametrize("step", [3, 4, 10], ids=["between saves", "at a save", "epoch's end"])
def test_sigterm_saves_and_exits(lib, train, tmp_path, step):
    options = {"eval_strategy": "epoch", "save_steps": 4}
    with pytest.raises(SystemExit) as stopped:
        train(callbacks=[lib.At(step, lambda: signal.raise_signal(signal.SIGTERM))], **options)
    assert stopped.value.code == 143
    assert numbers(tmp_path)[-1] == step
    assert_same(train(tk.latest(tmp_path), **options), train(attached=False, **options))


def test_a_save_that_fails_after_sigterm_is_no_clean_exit(lib, train, monkeypatch):
    monkeypatch.setattr(system, "write", refusal(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        train(callbacks=[lib.At(1, lambda: signal.raise_signal(signal.SIGTERM))])


def test_what_attach_refuses(lib, tmp_path, monkeypatch):
    trainer = lib.Script(attached=False).trainer(tmp_path)
    with pytest.raises(tk.UsageError, match="keep_optimizer"):
        lib.attach(trainer, keep_optimizer=0)
    with pytest.raises(tk.UsageError, match="not a GPT2"):
        lib.attach(trainer.model)
    for version in ("4.56.2", "6.0.0.dev0"):
        with monkeypatch.context() as patch:
            patch.setattr(sys.modules["transformers"], "__version__", version)
            with pytest.raises(tk.UsageError, match=re.escape(version)):
                lib.attach(trainer)
    monkeypatch.setattr(lib.Trainer, "_save_checkpoint", lambda self, model, trial: None)
    with pytest.raises(tk.UsageError, match="_save_checkpoint"):
        lib.attach(trainer)


@forks
@pytest.mark.parametrize(
    "strategy",
    [
        "zero 3",
        *(
            pytest.param(each, marks=slow)
            for each in ("ddp", "zero 2", "fsdp FULL", "fsdp SHARDED")
        ),
    ],
)
def test_sigterm_on_one_rank_stops_both_and_they_resume(lib, tmp_path, strategy):
    script = lib.Interrupted(ranks=2, strategy=strategy, arguments={"max_steps": 5})
    expected, _ = lib.unbroken(replace(script, attached=False), tmp_path / "unbroken")
    script = replace(script, sigterm_at=3)
    assert (start := lib.Start(script, tmp_path)).finish() == [143, 143], start.log
    assert numbers(tmp_path / "run") == [2, 3]
    assert lib.unbroken(script, tmp_path)[0].bits == expected.bits
    assert numbers(tmp_path / "run") == [4, 5]
    zero_some(max((tmp_path / "run" / "checkpoint-5").rglob("*"), key=os.path.getsize))
    assert tk.latest(tmp_path / "run").endswith("checkpoint-4")


@forks
def test_sigterm_to_a_whole_job_leaves_the_loader_its_workers(lib, tmp_path):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    script = lib.Interrupted(sigterm_at=4, arguments=workers | EVALUATED)
    assert (start := lib.Start(script, tmp_path)).finish() == [143], start.log
    assert numbers(tmp_path / "run") == [2, 4]


@forks
@slow
def test_a_full_disk_on_one_rank_stops_both(lib, tmp_path):
    start = lib.Start(lib.Interrupted(ranks=2, disk_full_at=3), tmp_path)
    assert start.finish() == [1, 1]
    assert all("File too large" in log.read_text() for log in tmp_path.glob("log*"))
    assert numbers(tmp_path / "run") == [2]


@forks
@pytest.mark.parametrize(
    ("kind", "count"),
    [(0, 2), (3, 2), *(pytest.param(kind, 25, marks=slow) for kind in range(4))],
)
def test_killed_runs_end_with_the_bits_of_an_unbroken_one(lib, tmp_path, kind, count):
    tally = lib.kills(lib.KINDS[kind], tmp_path, count, seed=kind)
    print(tally)
    assert tally["kills"] == count
    assert set(+tally) <= {"kills", "during a save", "runs"}
