"""What tensorkeep does, in half a minute and offline. Given a file, it examines that instead."""

import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import tensorkeep

CASES = {
    "five elements": lambda m: [m[0, :5]],
    "a column": lambda m: [m[:, 7]],
    "the diagonal": lambda m: [m.diagonal()],
    "both ends": lambda m: [m[0, :5], m[-1, -5:]],
    "every 400th element": lambda m: [m.view(-1)[::400]],
    "an empty slice": lambda m: [m[5:5]],
    "an expanded row": lambda m: [m[3].expand(2000, 2000)],
    "an expanded column": lambda m: [m[:, 3:4].expand(2000, 2000)],
    "unfold windows": lambda m: [m[0].unfold(0, 100, 10)],
    "overlapping column blocks": lambda m: [m[:, 10:30], m[:, 20:40]],
    "two distant columns": lambda m: [m[:, 0], m[:, -1]],
    "a block and its transpose": lambda m: [m[:100, :50], m[:100, :50].T],
    "one row in three dtypes": lambda m: [m[9], m[9].view(torch.uint8), m[9].view(torch.int64)],
    "the whole matrix": lambda m: [m],
}


def cost(save, obj, path):
    path.unlink(missing_ok=True)
    start = time.perf_counter()
    try:
        save(obj, path)
    except RuntimeError:
        return "refused"
    return f"{path.stat().st_size:,} B {(time.perf_counter() - start) * 1e3:5.1f} ms"


def compare_with_stock(folder):
    matrix, path = torch.rand(2000, 2000), folder / "views.pt"
    tensorkeep.dumps(matrix[:2, 0])  # so that imports are not timed
    print("Views of a 2000 x 2000 matrix, saved by each and then loaded by stock torch\n")
    print(f"{'':26}{'torch.save':>24}{'tensorkeep.save':>24}  reloaded")
    for name, make in CASES.items():
        views = make(matrix)
        costs = [cost(save, views, path) for save in (torch.save, tensorkeep.save)]
        loaded = torch.load(path, weights_only=True)
        is_shared = len({view.untyped_storage().data_ptr() for view in loaded}) == 1
        if not (is_shared and all(map(torch.equal, loaded, views))):
            sys.exit(f"{name}: the views came back changed")
        print(f"{name:26}{costs[0]:>24}{costs[1]:>24}  equal{', shared' * (len(views) > 1)}")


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


def write_run(folder):
    """A short fine-tune of a model's last layer, which saves all of the model at each step."""
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)))
    model[:-1].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[-1].parameters(), 1e-4)
    folder.mkdir()
    for step in range(1, 51):
        inputs = torch.randn(8, 512)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        if step % 10 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, folder / f"step-{step}.pt")


def archive_a_run(folder):
    write_run(folder / "run")
    saved = torch.load(folder / "run" / "step-30.pt")["model"]
    run(folder, "explain", "run")
    run(folder, "archive", "run", "run.tka", "--remove")
    print('\n>>> tensorkeep.load("run.tka/step-30.pt")')
    loaded = tensorkeep.load(folder / "run.tka" / "step-30.pt")["model"]
    if not all(torch.equal(loaded[name], tensor) for name, tensor in saved.items()):
        sys.exit("the step came back changed")
    print(f"All {len(loaded)} tensors of its model equal those that were saved.")


def run(folder, *words):
    print(f"\n$ tensorkeep {shlex.join(words)}", flush=True)
    if status := subprocess.run(
        [sys.executable, "-m", "tensorkeep", *words], cwd=folder
    ).returncode:
        sys.exit(status)


def main(file=None):
    with tempfile.TemporaryDirectory() as name:
        folder, is_tour = Path(name), not file
        if file:
            file = str(Path(file).absolute())
        else:
            compare_with_stock(folder)
            write_bloated(folder / (file := "adapter.pt"))
        smaller = f"small{Path(file).suffix}"
        run(folder, "explain", file)
        run(folder, "shrink", file, smaller)
        run(folder, "diff", file, smaller)
        if is_tour:
            archive_a_run(folder)


if __name__ == "__main__":
    main(*sys.argv[1:2])
