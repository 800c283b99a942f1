"""Training scripts for `test_trainer.py`, in a module that forked ranks can import."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback

import tensorkeep as tk
from benchmarks.trainer import Script


class At(TrainerCallback):
    """Calls `action` in the middle of the step that has this number."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.action()


class OnSave(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_save(self, args, state, control, **_):
        self.action(Path(args.output_dir, f"checkpoint-{state.global_step}"))


class OnEvaluate(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_evaluate(self, args, state, control, **_):
        self.action(state)


class PreparesFirst(Trainer):
    def _save_checkpoint(self, model, trial):
        Path(self.args.output_dir, "README.md").write_text("a model card")
        super()._save_checkpoint(model, trial)


class AsksForTheFolder(Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        run = Path(self._get_output_dir(trial=trial))
        add_a_copy(run / f"checkpoint-{self.state.global_step}")
        (run / "README.md").write_text("a model card")


class FindsTheFolder(Trainer):
    def _save_checkpoint(self, model, trial):
        (step := step_of(self)).mkdir()
        (step / "before.json").write_text("{}")
        super()._save_checkpoint(model, trial)
        add_a_copy(step)


class ReadsItsWeights(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        add_a_copy(Path(output_dir))


class RenamesItsFile(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        os.makedirs(output_dir, exist_ok=True)
        torch.save({"mean": torch.ones(3)}, Path(output_dir, "ema.tmp"))
        Path(output_dir, "ema.tmp").rename(Path(output_dir, "ema.pt"))
        super()._save(output_dir, state_dict)


class WritesWeightsFirst(Trainer):
    def _save_checkpoint(self, model, trial):
        (step := step_of(self)).mkdir()
        torch.save({"mean": torch.ones(3)}, step / "model_ema.bin")
        super()._save_checkpoint(model, trial)


class ReturnsEarly(Trainer):
    def _save_checkpoint(self, model, trial):
        if self.args.should_save:
            super()._save_checkpoint(model, trial)
            add_a_copy(step_of(self))
            return
        super()._save_checkpoint(model, trial)


def with_a_patched_model(model, *args, **options):
    def save_pretrained(folder, **options):
        type(model).save_pretrained(model, folder, **options)
        add_a_copy(Path(folder))

    model.save_pretrained = save_pretrained
    return Trainer(model, *args, **options)


class SavesAlone(Trainer):
    def _save_checkpoint(self, model, trial):
        self.save_model(step_of(self))


class TrainsByKeyword(Trainer):
    def train(self, **options):
        return super().train(**options)


class RenamesItsLogs(Trainer):
    def log(self, logs, *args):
        super().log({f"mine/{name}": value for name, value in logs.items()}, *args)


def step_of(trainer):
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")


def add_a_copy(step):
    (step / "ema.safetensors").write_bytes((step / "model.safetensors").read_bytes())


@dataclass(frozen=True)
class Interrupted(Script):
    """The last rank alone gets SIGTERM, or a full disk, in the given step of its first start."""

    strategy: str = "ddp"
    sigterm_at: int = 0
    disk_full_at: int = 0

    def train(self, run, rank, news):
        os.setpgid(0, 0)
        torch.multiprocessing.set_start_method("fork", force=True)
        callbacks = []
        if rank == self.ranks - 1 and not tk.latest(run):
            callbacks = [At(self.sigterm_at, terminate), At(self.disk_full_at, fill_the_disk)]
        kind, _, variant = self.strategy.partition(" ")
        trainer = {"ddp": self.trainer, "zero": self.zero, "fsdp": self.fsdp}[kind](
            run, callbacks=callbacks, **({"variant": variant} if variant else {})
        )
        trainer.train(tk.latest(run))
        if kind == "zero" and variant == "3":
            weights = {k: p.ds_tensor for k, p in trainer.model.named_parameters()}
        else:
            weights = trainer.model.state_dict()
        return {k: getattr(v, "to_local", v.detach)() for k, v in weights.items()}

    def zero(self, run, variant, **options):
        import deepspeed
        from accelerate import DistributedType, PartialState

        # Without an accelerator, every rank would take itself for the only one.
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
        compatible = deepspeed.ops.__compatible_ops__
        compatible.update(dict.fromkeys(compatible, False))  # so that nothing is compiled
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
        config["zero_optimization"] = {"stage": int(variant), **buckets}
        return self.trainer(run, deepspeed=config, use_cpu=False, optim="adamw_torch", **options)

    def fsdp(self, run, variant, **options):
        """Accelerate turns FSDP on only for accelerators, but then runs it on any device."""
        from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

        trainer = self.trainer(run, optim="adamw_torch", **options)
        state = trainer.accelerator.state
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        trainer.is_fsdp_enabled = True
        variant += "_STATE_DICT"
        state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=variant)
        return trainer


def terminate():
    """The whole group, with the loader's workers, as torchrun does."""
    assert os.getpgid(0) == os.getpid()
    code = f"import os; os.killpg({os.getpid()}, {signal.SIGTERM:d})"
    subprocess.run([sys.executable, "-Sc", code], start_new_session=True, check=True)


def fill_the_disk():
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))


def weights_of(trainer):
    return {name: each.clone() for name, each in trainer.model.state_dict().items()}


def diverge(trainer):
    with torch.no_grad():
        next(trainer.model.parameters()).fill_(torch.nan)
