"""The manual's examples that need the real training libraries, or files that those wrote."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensorkeep as tk
from tests.recipes import BLOCK, follow
from tests.support import ROOT, STACKS, assert_same

pytestmark = [pytest.mark.stacks, pytest.mark.filterwarnings("ignore:.*set_vital")]
DATA = TensorDataset(torch.arange(160.0).view(40, 4).sin(), torch.arange(40) % 3)
TEXT = [{"input_ids": row, "labels": row} for row in torch.arange(320).view(40, 8) * 7 % 61]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class StoppedError(Exception):
    pass


def stopping(function, after):
    """`function`, which ends the run once it has been called `after` times."""
    calls = itertools.count()

    def call(*arguments):
        if next(calls) == after:
            raise StoppedError
        return function(*arguments)

    return call


def assert_resumes(run, *, stop_after, steps_left):
    """`run(seed, limit)` follows a recipe for at most `limit` steps, and returns its state."""
    unbroken = run(0, None)
    shutil.rmtree("run")
    with pytest.raises(StoppedError):
        run(0, stop_after)
    assert_same(run(1, steps_left), unbroken)


def tiny_llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=61, num_attention_heads=2, **sizes, **options))


def train_one_step(model, optimizer):
    tokens = torch.randint(61, (2, 8))
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()


def classifier(seed, limit):
    """The names of a run with five batches to an epoch."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "loss_function": stopping(nn.functional.cross_entropy, limit),
        "epochs": 3,
        "save_every": 1,
    }


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_trainer_resumes_past_a_damaged_step_and_its_adapter_is_merged():
    from transformers import AutoModelForCausalLM

    tiny_llama().save_pretrained("base")

    def run(limit):
        torch.manual_seed(0)
        model = with_lora(AutoModelForCausalLM.from_pretrained("base"))
        model.register_forward_pre_hook(stopping(lambda *_: None, limit))
        outcome = follow("Survive a kill", model=model, dataset=TEXT, steps=6, save_every=2)
        assert outcome.printed[-1].strip() == str(Path("out/checkpoint-6"))
        return model

    unbroken = run(None)
    shutil.rmtree("out")
    with pytest.raises(StoppedError):
        run(5)
    weights = Path("out/checkpoint-4/adapter_model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    assert_same(run(4).state_dict(), unbroken.state_dict())

    assert follow("Merge an adapter and publish").statuses == [0, 0, 0]
    merged = AutoModelForCausalLM.from_pretrained("merged").state_dict()
    torch.testing.assert_close(merged, unbroken.merge_and_unload().state_dict())


def test_the_best_step_is_exported():
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    evaluated = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    # The loss falls, so the first step has the highest.
    arguments = TrainingArguments(
        "out", max_steps=3, save_steps=1, use_cpu=True, greater_is_better=True, **evaluated
    )
    trainer = Trainer(tiny_llama(), arguments, train_dataset=TEXT, eval_dataset=TEXT[:8])
    trainer.train()
    assert trainer.state.best_global_step == 1

    assert follow("Export the best step").statuses == [0]
    best = AutoModelForCausalLM.from_pretrained("out/checkpoint-1").bfloat16()
    assert_same(AutoModelForCausalLM.from_pretrained("release").state_dict(), best.state_dict())
    assert not list(Path("release").glob("*.pt"))


def test_a_lora_run_resumes_from_small_checkpoints():
    def run(seed, limit):
        names = {"base_model": tiny_llama(), "train_one_step": stopping(train_one_step, limit)}
        torch.manual_seed(seed)
        follow("Checkpoint a LoRA run", steps=6, save_every=2, **names)
        return {k: v.clone() for k, v in load_file("adapter/adapter_model.safetensors").items()}

    assert_resumes(run, stop_after=3, steps_left=4)
    base_bytes = sum(parameter.nbytes for parameter in tiny_llama().parameters())
    assert Path("run/step-00000006.pt").stat().st_size < base_bytes / 10


@pytest.mark.parametrize("step", [2, 5, 7])
def test_a_run_with_a_scaler_resumes(step):
    def run(seed, limit):
        names = {**classifier(seed, limit), "dataset": DATA, "device": "cpu"}
        names = follow("Resume mid-epoch with a gradient scaler", **names).names
        return names["model"].state_dict(), names["scaler"].state_dict(), names["step"]

    assert_resumes(run, stop_after=step, steps_left=15 - step)


@pytest.fixture
def accelerate(monkeypatch):
    module = pytest.importorskip("accelerate")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    yield module
    module.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("step", [2, 5, 7])
def test_an_accelerated_run_resumes(accelerate, step):
    def run(seed, limit):
        names = {**classifier(seed, limit), "loader": DataLoader(DATA, 8, shuffle=True)}
        names = follow("Checkpoint with Accelerate", **names).names
        return names["model"].state_dict(), names["step"]

    assert_resumes(run, stop_after=step, steps_left=15 - step)


def test_save_state_resumes_past_a_damaged_step_and_half_a_save(accelerate):
    page = (ROOT / "docs" / "integrations.md").read_text()
    [recipe] = [block for _, block in BLOCK.findall(page) if "save_state" in block]

    def run(seed, limit):
        accelerator, names = accelerate.Accelerator(), classifier(seed, limit)
        model, optimizer = accelerator.prepare(names["model"], names["optimizer"])

        def train(step):
            inputs, targets = DATA[step : step + 8]
            optimizer.zero_grad()
            accelerator.backward(names["loss_function"](model(inputs), targets))
            optimizer.step()

        given = {"accelerator": accelerator, "train_one_step": train}
        exec(recipe, given | {"last_step": 8, "save_every": 2})
        return model.state_dict()

    unbroken = run(0, None)
    shutil.rmtree("run")
    with pytest.raises(StoppedError):
        run(0, 7)
    weights = Path("run/step-6/pytorch_model.bin")
    bias = torch.load(weights)["0.bias"].numpy().tobytes()
    weights.write_bytes(weights.read_bytes().replace(bias, bytes(len(bias))))
    Path("run/.saving").mkdir()
    Path("run/.saving/optimizer.bin").write_bytes(b"PK")
    assert_same(run(1, 4), unbroken)
    assert sorted(path.name for path in Path("run").iterdir()) == ["step-6", "step-8"]


def test_a_prepared_loader_without_a_position_is_explained(accelerate):
    loader = accelerate.Accelerator().prepare(DataLoader(DATA))
    with pytest.raises(tk.UsageError, match="use_stateful_dataloader=True"):
        tk.Checkpointer("run").restore(loader=loader)


def test_a_refused_restore_leaves_a_prepared_loader_as_it_was(accelerate):
    data = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerate.Accelerator(dataloader_config=data)
    old, new = accelerator.prepare(DataLoader(DATA, 8), DataLoader(DATA, 8))
    next(iter(old))
    with tk.Checkpointer("run") as checkpointer:
        checkpointer.save(1, loader=old, scaler=torch.amp.GradScaler("cpu", enabled=False))
        with pytest.raises(tk.MismatchError, match="scaler"):
            checkpointer.restore(loader=new, scaler=torch.amp.GradScaler("cpu"))
    assert len(list(new)) == 5


@pytest.mark.parametrize("tied", [False, True])
def test_ema_weights_are_published(tied):
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    model = tiny_llama(tie_word_embeddings=tied)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        train_one_step(model, optimizer)
        ema.update_parameters(model)
    run = {"model": model, "ema": ema, "optimizer": optimizer}
    torch.save({name: each.state_dict() for name, each in run.items()}, "last.pt")

    outcome = follow("Publish EMA weights for from_pretrained", config=model.config)
    assert outcome.statuses == [0, 0]
    published = outcome.names["model"]
    assert_same(published.state_dict(), ema.module.bfloat16().state_dict())
    assert (published.lm_head.weight is published.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("tied", [False, True])
def test_the_integrations_page_fills_a_llama(tied):
    source, tokens = tiny_llama(tie_word_embeddings=tied).eval(), torch.arange(8)[None]
    source.save_pretrained("llama")
    blocks = BLOCK.findall((ROOT / "docs" / "integrations.md").read_text())
    [example] = [block for _, block in blocks if "load_into" in block]
    exec(example, names := {"folder": "llama"})
    assert torch.equal(names["model"](tokens).logits, source(tokens).logits)

    with torch.device("meta"):
        empty = type(source)(source.config)
    with pytest.raises(tk.MismatchError, match="meta_parameters"):
        tk.load_into(empty, "llama", device="cpu")


@pytest.mark.skipif(not STACKS.is_dir(), reason="the files of real stacks are absent")
@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_zero_is_consolidated(stage):
    shutil.copytree(STACKS / stage, "run")
    assert follow("Consolidate a DeepSpeed ZeRO checkpoint").statuses == [0, 0]
    expected = torch.load(STACKS / f"{stage}-expected.pt", weights_only=True)
    torch.testing.assert_close(load_file("model.safetensors"), expected, rtol=0, atol=0)
