"""Steps with the file names of each trainer. tests/stacks has the real ones write theirs."""

import copy
import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import tensorkeep as tk


class Training:
    def __init__(self, width=32):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(width, width)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def advance(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(4, self.model.in_features)).square().mean().backward()
        self.optimizer.step()

    def weights(self, fill=None):
        weights = {name: value.clone() for name, value in self.model.state_dict().items()}
        if fill is not None:
            weights["weight"][1, 1] = fill
        return weights

    def file(self, path, fill=None, **record):
        self.advance()
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        state = {"model": self.weights(fill), "optimizer": self.optimizer.state_dict()}
        torch.save(state | record, path)
        return Path(path)

    def trainer(self, run, step, fill=None, best=None, log=0):
        folder = self._folder(run / f"checkpoint-{step}")
        (folder / "config.json").write_text("{}")
        save_file(self.weights(fill), folder / "model.safetensors")
        torch.save({}, folder / "training_args.bin")
        torch.save(self.optimizer.state_dict(), folder / "optimizer.pt")
        torch.save({"last_epoch": step}, folder / "scheduler.pt")
        torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
        state = {
            "global_step": step,
            "best_model_checkpoint": best and f"C:\\elsewhere\\checkpoint-{best}",
            "log_history": [{"loss": 1.0, "step": each} for each in range(log)],
        }
        text = json.dumps(state, indent=2, sort_keys=True)
        (folder / "trainer_state.json").write_bytes(f"{text}\n".encode())
        return folder

    def accelerate(self, run, step, fill=None):
        folder = self._folder(run / "checkpoints" / f"checkpoint_{step}")
        save_file(self.weights(fill), folder / "model.safetensors")
        torch.save(self.optimizer.state_dict(), folder / "optimizer.bin")
        torch.save({"step": 0}, folder / "random_states_0.pkl")
        return folder

    def accelerate_ranks(self, run, step, fill=None):
        folder = self.accelerate(run, step, fill)
        torch.save({"last_epoch": step}, folder / "scheduler.bin")
        torch.save({"step": 0}, folder / "random_states_1.pkl")
        return folder

    def checkpointer(self, run, step, fill=None):
        self.advance()
        model = copy.deepcopy(self.model)
        model.load_state_dict(self.weights(fill))
        with warnings.catch_warnings(), tk.Checkpointer(run, keep_last=None) as checkpointer:
            warnings.simplefilter("ignore", tk.TensorkeepWarning)  # of the NaN
            checkpointer.save(step, model=model, optimizer=self.optimizer)
        return run / f"step-{step:08d}.pt"

    def deepspeed(self, run, step, fill=None):
        """ZeRO stage 2 on one rank."""
        folder = self._folder(run / f"global_step{step}")
        weights = self.weights(fill)
        shapes = [{name: value.shape for name, value in weights.items()}]
        model = {"module": weights, "param_shapes": shapes, "global_steps": step}
        torch.save(model | {"buffer_names": []}, folder / "mp_rank_00_model_states.pt")
        shard = {
            "zero_stage": 2,
            "partition_count": [1],
            "single_partition_of_fp32_groups": [torch.cat([w.flatten() for w in weights.values()])],
            "base_optimizer_state": self.optimizer.state_dict(),
        }
        path = folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": shard}, path)
        (run / "latest").write_text(folder.name)
        return folder

    def lightning(self, run, step, fill=None):
        self.advance()
        run.mkdir(exist_ok=True)
        state = {
            "epoch": 0,
            "global_step": step,
            "pytorch-lightning_version": "2.6.0",
            "state_dict": self.weights(fill),
            "optimizer_states": [self.optimizer.state_dict()],
        }
        torch.save(state, path := run / f"epoch=0-step={step}.ckpt")
        return path

    def loose(self, run, step, fill=None):
        return self.file(run / f"model_step{step}.pt", fill)

    def folder(self, run, step, fill=None):
        folder = self._folder(run / f"step_{step}")
        torch.save(self.weights(fill), folder / "model.pt")
        torch.save(self.optimizer.state_dict(), folder / "optimizer.pt")
        (folder / "meta.json").write_text("{}")
        return folder

    def dcp(self, run, step, fill=None):
        folder = self._folder(run / f"step-{step}")
        state = {"model": self.weights(fill), "optimizer": self.optimizer.state_dict()}
        dcp.save(state, checkpoint_id=folder)
        return folder

    def megatron(self, run, step, fill=None):
        folder = self._folder(run / f"iter_{step:07d}")
        (folder / "mp_rank_00").mkdir()
        torch.save(
            {"model": self.weights(fill), "iteration": step},
            folder / "mp_rank_00/model_optim_rng.pt",
        )
        torch.save(self.optimizer.state_dict(), folder / "mp_rank_00/distrib_optim.pt")
        (run / "latest_checkpointed_iteration.txt").write_text(str(step))
        return folder

    def verl(self, run, step, fill=None):
        folder = self._folder(run / f"global_step_{step}")
        (folder / "actor").mkdir()
        torch.save(self.weights(fill), folder / "actor/model_world_size_1_rank_0.pt")
        torch.save(self.optimizer.state_dict(), folder / "actor/optim_world_size_1_rank_0.pt")
        torch.save({"rng": {}}, folder / "actor/extra_state_world_size_1_rank_0.pt")
        torch.save({}, folder / "data.pt")
        (run / "latest_checkpointed_iteration.txt").write_text(str(step))
        return folder

    def _folder(self, folder):
        self.advance()
        folder.mkdir(parents=True)
        return folder


# The file that each writes last.
LAST = {
    "trainer": "trainer_state.json",
    "accelerate": "random_states_0.pkl",
    "folder": "meta.json",
    "dcp": ".metadata",
    "verl": "data.pt",
    "megatron": "mp_rank_00/distrib_optim.pt",
    "lightning": None,
    "loose": None,
}


def cut_short(kind, step):
    if LAST[kind]:
        (step / LAST[kind]).unlink()
    else:
        step.write_bytes(step.read_bytes()[:3000])


def damage(step):
    """Change bytes of its largest file, which has checksums in every layout."""
    files = [step] if step.is_file() else [each for each in step.rglob("*") if each.is_file()]
    largest = max(files, key=lambda file: file.stat().st_size)
    data = bytearray(largest.read_bytes())
    for at in range(len(data) // 4, len(data) // 2, 64):
        data[at] ^= 1
    largest.write_bytes(data)


every_layout = pytest.mark.parametrize("kind", LAST)


def saved(kind, run, numbers=(8, 9, 10), **last):
    write = getattr(Training(), kind)
    return [write(run, n, **(last if n == numbers[-1] else {})) for n in numbers]


def told(run, **options):
    return [(step.number, step.status, step.resumable) for step in tk.steps(run, **options)]


def names(run):
    return [os.path.basename(step.path) for step in tk.steps(run)]
