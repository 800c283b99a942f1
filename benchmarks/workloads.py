"""The rows of the table. A row gives each contestant a function that sets up and returns a job."""

import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial

import safetensors
import safetensors.torch
import torch

import tensorkeep
from benchmarks.contestants import LOAD, SAVE, sync, touch

EVERYONE = list(SAVE)
RIVALS = ["tensorkeep", "torch", "safetensors"]
GIB = 1 << 30


@dataclass
class Row:
    title: str
    jobs: dict  # contestant -> function(folder) -> the job to time
    prepare: object = None  # function(folder), run once beforehand
    loaded_bytes: int = 0  # of the result, which is not extra memory
    targets: dict = field(default_factory=dict)  # rival -> least speed-up
    large: bool = False
    working_bytes: int = 5 * GIB // 2  # more than any contestant will take from the free memory


def noise(count):
    """Random values, made faster than by drawing each one."""
    block = torch.rand(min(count, 1 << 20))
    return block.repeat(-(-count // len(block)))[:count] if count > len(block) else block


def large(count=64):
    return {f"layer.{index}.weight": noise(4 << 20) for index in range(count)}


def small(count=20_000):
    return {f"layer.{index}.weight": noise(256) for index in range(count)}


def many_runs(folder, count=1000):
    for step in range(count):
        (run := folder / "runs" / str(step // 50)).mkdir(parents=True, exist_ok=True)
        torch.save(small(30), run / f"step-{step}.pt")


def views(count=64):
    flat = noise(400_000_000)
    step, size = len(flat) // count, len(flat) * 6 // 100 // count
    return {f"view.{index}": flat[index * step :][:size] for index in range(count)}


def rows_of_one_storage(count):
    return {f"row.{at}": row for at, row in enumerate(noise(count * 512).view(-1, 256)[::2])}


def columns():
    return {"columns": noise(1 << 28).view(-1, 16384)[:, 1024:3072]}


def gpt2_training_state():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.arange(16)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}


def saving(make, names, *, synced=False):
    def setup(name, folder):
        state, path = make(), folder / "output"

        def job():
            SAVE[name](state, path)
            if synced:
                sync(path)

        return (
            partial(tensorkeep.save, state, path, durable=True)
            if synced and name == "tensorkeep"
            else job
        )

    return {name: partial(setup, name) for name in names}


def writing(make, names):
    def prepare(folder):
        state = make()
        for name in names:
            SAVE[name](state, folder / name)
            sync(folder / name)

    return prepare


def loading(names, *, cold=False, stock_file=False):
    def setup(name, folder):
        path = folder / ("torch" if stock_file and name == "tensorkeep" else name)
        if cold:
            sync(path, evict=True)
        return lambda: touch(LOAD[name](path))

    return {name: partial(setup, name) for name in names}


def on_file(name, function):
    return lambda folder: partial(function, folder / name)


def cloning_first(make, save):
    def setup(folder):
        state = make()
        return lambda: save({name: t.clone() for name, t in state.items()}, folder / "output")

    return setup


def saving_gpt2(name, folder):
    return partial(SAVE[name], torch.load(folder / "torch"), folder / "output")


def one_of_ours(path):
    with tensorkeep.open(path) as checkpoint:
        return touch(checkpoint.tensors["layer.150.weight"].torch())


def one_of_safetensors(path):
    with safetensors.safe_open(path, "pt") as file:
        return touch(file.get_tensor("layer.150.weight").clone())


def opening(path):
    with tensorkeep.open(path) as checkpoint:
        return len(checkpoint.tensors)


def ten_gigabytes():
    return {f"layer.{index}.weight": noise(8_333_333) for index in range(300)}


def checkpointer_pause(folder):
    model = torch.nn.ParameterList(large().values())
    checkpointer = tensorkeep.Checkpointer(folder / "output")
    checkpointer.save(1, model=model)
    checkpointer.wait()
    return partial(checkpointer.save, 2, model=model)


def plain_copy(_):
    state, copies = large(), large()
    return lambda: [copies[name].copy_(tensor) for name, tensor in state.items()]


def loading_into(load):
    def setup(folder):
        model = torch.nn.ParameterList(large().values())
        return partial(load, model, folder / "torch")

    return setup


def command(*words):
    return lambda folder: partial(
        subprocess.run, [sys.executable, *words], cwd=folder, check=True, capture_output=True
    )


PAIR = ["tensorkeep", "torch"]
ROWS = {
    "save": Row(
        "save 1 GiB in 64 tensors",
        saving(large, EVERYONE),
        targets={"torch": 2, "safetensors": 1, "raw": 0.85},
    ),
    "sync": Row(
        "the same, then fsync",
        saving(large, EVERYONE, synced=True),
        targets={"torch": 1.5, "safetensors": 1},
    ),
    "load": Row(
        "load it", loading(EVERYONE), writing(large, EVERYONE), GIB, {"torch": 2, "safetensors": 1}
    ),
    "cold": Row(
        "load it from a cold cache", loading(EVERYONE, cold=True), writing(large, EVERYONE), GIB
    ),
    "save-small": Row(
        "save 20,000 tensors of 1 KB",
        saving(small, RIVALS),
        targets={"torch": 4, "safetensors": 3},
    ),
    "load-small": Row(
        "load them (from stock's file)",
        loading(RIVALS, stock_file=True),
        writing(small, ["torch", "safetensors"]),
        20_000 * 1024,
        {"torch": 3, "safetensors": 0.8},
    ),
    "save-gpt2": Row(
        "save GPT-2 with AdamW state, 1.5 GB",
        {name: partial(saving_gpt2, name) for name in PAIR},
        writing(gpt2_training_state, ["torch"]),
        targets={"torch": 2},
    ),
    "load-gpt2": Row(
        "load it", loading(PAIR), writing(gpt2_training_state, PAIR), 124_439_808 * 12, {"torch": 2}
    ),
    "views": Row(
        "save 64 views that reach 6% of 1.6 GB",
        {**saving(views, PAIR), "torch, cloned first": cloning_first(views, torch.save)},
        targets={"torch": 20, "torch, cloned first": 1},
    ),
    "gather": Row(
        "save 128 MiB of columns out of 1 GiB",
        {**saving(columns, PAIR), "torch, cloned first": cloning_first(columns, torch.save)},
    ),
    "mmap": Row(
        "map 1 GiB and touch every page",
        {
            "tensorkeep": on_file("torch", lambda path: touch(tensorkeep.load(path, mmap=True))),
            "torch": on_file("torch", lambda path: touch(torch.load(path, mmap=True))),
            "safetensors": on_file("safetensors", lambda p: touch(safetensors.torch.load_file(p))),
        },
        writing(large, ["torch", "safetensors"]),
        GIB,
        {"torch": 1},
    ),
    "one": Row(
        "one 33 MB tensor out of 10 GB",
        {
            "tensorkeep": on_file("tensorkeep", one_of_ours),
            "torch": on_file(
                "tensorkeep", lambda p: touch(torch.load(p, mmap=True)["layer.150.weight"].clone())
            ),
            "safetensors": on_file("safetensors", one_of_safetensors),
            "tensorkeep, open alone": on_file("tensorkeep", opening),
        },
        writing(ten_gigabytes, ["tensorkeep", "safetensors"]),
        33_333_332,
        {"torch": 1},
        large=True,
    ),
    "into": Row(
        "load 1 GiB into a live model",
        {
            "tensorkeep": loading_into(lambda model, path: tensorkeep.load_into(model, path)),
            "torch": loading_into(lambda model, path: model.load_state_dict(torch.load(path))),
        },
        writing(lambda: torch.nn.ParameterList(large().values()).state_dict(), ["torch"]),
    ),
    "pause": Row(
        "`Checkpointer.save` pause, 1 GiB",
        {"tensorkeep": checkpointer_pause, "plain copy": plain_copy},
        targets={"plain copy": 1 / 1.5},
    ),
    "shrink": Row(
        "`shrink` 1 GiB, output verified",
        {"tensorkeep": on_file("torch", lambda p: tensorkeep.shrink(p, p.with_name("output")))},
        writing(large, ["torch"]),
    ),
    "convert": Row(
        "`convert` 1 GiB to safetensors",
        {
            "tensorkeep": on_file(
                "torch", lambda p: tensorkeep.convert(p, p.with_name("output.safetensors"))
            )
        },
        writing(large, ["torch"]),
    ),
    "import": Row(
        "a process that imports the library",
        {
            "tensorkeep": command("-c", "import tensorkeep"),
            "bare Python": command("-c", ""),
            "tensorkeep, and `save`": command("-c", "from tensorkeep import save"),
        },
    ),
    "inspect": Row(
        "`tensorkeep inspect`, start-up included",
        {"tensorkeep": command("-m", "tensorkeep", "inspect", "torch")},
        writing(partial(small, 1000), ["torch"]),
    ),
    "explain-folder": Row(
        "`tensorkeep explain` of 1,000 files of 30 tensors",
        {"tensorkeep": command("-m", "tensorkeep", "explain", "runs")},
        many_runs,
    ),
    "save-10x": Row(
        "save 10 GiB in 640 tensors",
        saving(partial(large, 640), ["tensorkeep", "raw"]),
        working_bytes=11 * GIB,
        large=True,
    ),
    "load-10x": Row(
        "load it",
        loading(["tensorkeep"]),
        writing(partial(large, 640), ["tensorkeep"]),
        10 * GIB,
        working_bytes=11 * GIB,
        large=True,
    ),
    "save-small-10x": Row(
        "save 200,000 tensors of 1 KB", saving(partial(small, 200_000), ["tensorkeep"]), large=True
    ),
    "load-small-10x": Row(
        "load them (from stock's file)",
        loading(["tensorkeep"], stock_file=True),
        writing(partial(small, 200_000), ["torch"]),
        200_000 * 1024,
        large=True,
    ),
    "rows": Row(
        "save 10,000 views of one storage",
        saving(partial(rows_of_one_storage, 10_000), ["tensorkeep"]),
    ),
    "rows-10x": Row(
        "save 100,000 views of one storage",
        saving(partial(rows_of_one_storage, 100_000), ["tensorkeep"]),
        large=True,
    ),
}
