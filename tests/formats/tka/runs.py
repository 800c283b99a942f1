"""Small run folders. `python -m tests.formats.tka.runs DST` writes the fixture of the format."""

import hashlib
import json
import os
import stat
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch

import tensorkeep as tk


def drifting(steps, shape=(128, 128), dtype=torch.float32, pace=1e-4, seed=0):
    """One tensor at each step of a training run."""
    chance = torch.Generator().manual_seed(seed)
    weight = torch.randn(shape, generator=chance, dtype=torch.float64) * 0.05
    for _ in range(steps):
        weight = weight + pace * torch.randn(shape, generator=chance, dtype=torch.float64)
        yield weight.to(dtype)


def outer_product(shape, seed):
    """As Adam's second moment is, nearly."""
    chance = torch.Generator().manual_seed(seed)
    rows, columns = ((2 * torch.randn(size, generator=chance)).exp() for size in shape)
    return rows[:, None] * columns * (1 + 0.05 * torch.rand(shape, generator=chance))


def write_run(folder, steps=3, shape=(128, 128), first=0):
    """A checkpoint folder for each step, whose `frozen` never changes."""
    (frozen,) = drifting(1, shape, seed=1)
    for step, weight in list(enumerate(drifting(first + steps, shape), 1))[first:]:
        (place := folder / f"checkpoint-{50 * step}").mkdir(parents=True)
        safetensors.torch.save_file({"w": weight, "frozen": frozen}, place / "model.safetensors")
        torch.save({"v": outer_product(shape, step), "step": step}, place / "optimizer.pt")
        (place / "state.json").write_text(json.dumps({"step": step}))
    return folder


def snapshot(folder):
    """All that an archive promises to keep."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            seen = path.lstat()
            content = path.read_bytes() if stat.S_ISREG(seen.st_mode) else b""
            target = os.readlink(path) if path.is_symlink() else ""
            name = path.relative_to(folder).as_posix()
            found[name] = (seen.st_mode, seen.st_mtime_ns, target, content)
    return found


def contents(folder):
    return {name: facts[3] for name, facts in snapshot(folder).items() if stat.S_ISREG(facts[0])}


def digests(items):
    return {
        name: [*facts[:3], hashlib.sha256(facts[3]).hexdigest()] for name, facts in items.items()
    }


def write_every_transform(folder, shape=(64, 128)):
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(5)) + 0.5
    for step, weight in enumerate(drifting(2, shape, torch.float64)):
        state = {"master": weight.float(), "bf16": weight.float().bfloat16()}
        state |= {"fp16": weight.float().half(), "fp8": weight.float().to(torch.float8_e5m2)}
        state |= {"v": outer_product(shape, step), "decayed": outer_product(shape, step) * noise}
        state |= {"double": weight[:4].clone(), "ids": torch.arange(step, 64 + step)}
        state["few_changes"] = next(drifting(1, shape, torch.bfloat16, seed=2))
        state["few_changes"][0, : 9 * step] = 1
        torch.save(state, folder / f"step-{step}.pt")
    (folder / "logs" / "empty folder").mkdir(parents=True)
    (folder / "logs" / "zażółć.txt").write_text("loss 0.25\n" * 40)
    (folder / "empty").touch(0o600)
    (folder / "latest").symlink_to("step-1.pt")
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        tk.archive(write_every_transform(Path(name)), dst := Path(sys.argv[1]))
        dst.with_suffix(".json").write_text(json.dumps(digests(snapshot(name)), indent=1) + "\n")
