"""What tensorkeep does, in half a minute and offline. Given a file, it examines that instead."""

import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import tensorkeep

STEPS, SAVE_EVERY, KILLED_AT = 80, 10, 50
VIEWS = {
    "five elements": lambda m: [m[0, :5]],
    "a column": lambda m: [m[:, 7]],
    "an expanded row": lambda m: [m[3].expand(2000, 2000)],
    "a block and its transpose": lambda m: [m[:100, :50], m[:100, :50].T],
    "one row in three dtypes": lambda m: [m[9], m[9].view(torch.uint8), m[9].view(torch.int64)],
    "the whole matrix": lambda m: [m],
}


def train(folder, killed_at=None):
    """Fine-tune a model's last two layers, from wherever the run in `folder` has got to."""
    torch.set_num_threads(1)  # for layers this small, threads only wait for each other
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)))
    model[:-2].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[-2:].parameters(), 1e-4)
    with tensorkeep.Checkpointer(folder, keep_last=None) as checkpointer:
        restored = checkpointer.restore(model=model, optimizer=optimizer)
        for step in range(restored.step + 1 if restored else 1, STEPS + 1):
            inputs = torch.randn(8, 512)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), inputs).backward()
            optimizer.step()
            if step % SAVE_EVERY == 0:
                checkpointer.save(step, model=model, optimizer=optimizer)
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)


def survive_a_kill(folder):
    heading("Survive a kill")
    child = multiprocessing.get_context("spawn").Process(
        target=train, args=(folder / "out", KILLED_AT)
    )
    child.start()
    child.join()
    if child.exitcode != -signal.SIGKILL:
        sys.exit("the run ended before it was killed")
    print(f"\nA training process got SIGKILL just as it began to write step {KILLED_AT}.")
    run(folder, "latest", "out")
    print(f"\nThe same code runs on to step {STEPS}, and then once more without a kill.")
    train(folder / "out")
    train(folder / "unbroken")
    steps = (f"{name}/step-{STEPS:08}.pt" for name in ("out", "unbroken"))
    run(folder, "diff", *steps, "--ignore", "tensorkeep.id")  # which is random for each save


def free_the_disk(folder):
    heading("Free the disk")
    run(folder, "list", "out")
    run(folder, "prune", "out", "--keep-last", "6", "--keep-optimizer", "2", "--force")
    run(folder, "archive", "out", "-o", "out.tka", "--remove", "--keep-last", "2")
    print("\nAn archived step is read in place, and its weights are those that were saved.")
    steps = (f"{name}/step-00000030.pt" for name in ("out.tka", "unbroken"))
    run(folder, "diff", *steps, "--key", "model")


def size_text(save, obj, path):
    try:
        save(obj, path)
    except RuntimeError:
        return "refused"
    return f"{path.stat().st_size:,} B"


def compare_views(folder):
    heading("Save only what tensors reach")
    matrix, path = torch.rand(2000, 2000), folder / "views.pt"
    print("\nViews of a 2000 x 2000 matrix, saved by each and then loaded by stock torch\n")
    print(f"{'':26}{'torch.save':>16}{'tensorkeep.save':>18}  reloaded")
    for name, make in VIEWS.items():
        views = make(matrix)
        stock, ours = (size_text(save, views, path) for save in (torch.save, tensorkeep.save))
        loaded = torch.load(path, weights_only=True)
        is_shared = len({view.untyped_storage().data_ptr() for view in loaded}) == 1
        if not (is_shared and all(map(torch.equal, loaded, views))):
            sys.exit(f"{name}: the views came back changed")
        print(f"{name:26}{stock:>16}{ours:>18}  equal{', shared' * (len(views) > 1)}")


def write_bloated(path):
    """An adapter whose weights are views of the flat buffer of a much larger model."""
    flat = torch.randn(20_000_000)
    adapter = {
        f"layers.{layer}.lora_{half}.weight": flat[(2 * layer + at) * 10**6 :][: 16 * 4096].view(
            16, -1
        )
        for layer in range(8)
        for at, half in enumerate("AB")
    }
    torch.save({"adapter": adapter, "epoch": 3}, path)


def examine(folder, file):
    heading("See why a checkpoint is big")
    smaller = f"small{Path(file).suffix}"
    run(folder, "explain", file)
    run(folder, "shrink", file, "-o", smaller)
    run(folder, "diff", file, smaller)


def heading(title):
    print(f"\n== {title} ==", flush=True)


def run(folder, *words):
    print(f"\n$ tensorkeep {shlex.join(words)}", flush=True)
    if status := subprocess.run(
        [sys.executable, "-m", "tensorkeep", *words], cwd=folder
    ).returncode:
        sys.exit(status)


def main(file=None):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if file:
            examine(folder, str(Path(file).absolute()))
            return
        survive_a_kill(folder)
        free_the_disk(folder)
        compare_views(folder)
        write_bloated(folder / "adapter.pt")
        examine(folder, "adapter.pt")


if __name__ == "__main__":
    main(*sys.argv[1:2])
