"""The rows of the table. A row gives each contestant a function that sets up and returns a job."""

from dataclasses import dataclass, field
from functools import partial

import safetensors.torch
import torch

import tensorkeep
from benchmarks import workloads as work
from benchmarks.contestants import SAVE, touch

EVERYONE = list(SAVE)
RIVALS = ["tensorkeep", "torch", "safetensors"]
PAIR = ["tensorkeep", "torch"]
SAVERS = {"tensorkeep": work.checkpointer_in_background, "dcp": work.dcp_in_background}
STATES = ("warmed", "unwarmed")
GIB = 1 << 30
SMALL = GIB // 4


@dataclass
class Row:
    title: str
    jobs: dict  # contestant -> function(folder) -> the job to time
    prepare: object = None  # function(folder, contestants), run once beforehand
    loaded_bytes: int = 0  # of the result, which is not extra memory
    targets: dict = field(default_factory=dict)  # rival -> least speed-up
    large: bool = False
    working_bytes: int = 5 * GIB // 2  # more than any contestant will take from the free memory
    unwarmed_targets: dict | None = None  # where they differ
    idle_seconds: float = 0  # before an unwarmed sample
    states: tuple = STATES


ROWS = {
    "save": Row(
        "save 1 GiB in 64 tensors",
        work.saving(work.large, EVERYONE),
        targets={"torch": 2, "safetensors": 1, "raw": 0.85},
        unwarmed_targets={"torch": 3, "safetensors": 2},
        idle_seconds=4,
    ),
    "save-loop": Row(
        "save 1 GiB in a plain loop",
        work.saving_in_a_loop(RIVALS),
        targets={"torch": 2, "safetensors": 1},
        states=("unwarmed",),
    ),
    "save-over": Row(
        "save 1 GiB over the last file, which only we sync",
        work.saving_in_a_loop(RIVALS, replacing=True),
        targets={"torch": 1},
        states=("unwarmed",),
    ),
    "sync": Row(
        "save 1 GiB, then fsync",
        work.saving(work.large, EVERYONE, synced=True),
        targets={"torch": 1.5, "safetensors": 1},
    ),
    "load": Row(
        "load 1 GiB",
        work.loading(EVERYONE),
        work.writing(work.large, EVERYONE),
        GIB,
        {"torch": 2, "safetensors": 1},
        unwarmed_targets={"torch": 1.5, "safetensors": 1.2},
        idle_seconds=4,
    ),
    "cold": Row(
        "load 1 GiB from a cold cache",
        work.loading(EVERYONE, cold=True),
        work.writing(work.large, EVERYONE),
        GIB,
    ),
    "save-small": Row(
        "save 20,000 tensors of 1 KB",
        work.saving(work.small, RIVALS),
        targets={"torch": 5, "safetensors": 4},
        working_bytes=SMALL,
    ),
    "load-small": Row(
        "load 20,000 tensors of 1 KB",
        work.loading(RIVALS, stock_file=True),
        work.writing(work.small, ["torch", "safetensors"]),
        20_000 * 1024,
        {"torch": 6, "safetensors": 1.5},
        working_bytes=SMALL,
    ),
    "save-files": Row(
        "save 1,000 files of one 12 KB sample",
        {name: partial(work.saving_samples, name) for name in PAIR},
        targets={"torch": 1.2},
        working_bytes=SMALL,
    ),
    "load-files": Row(
        "load 1,000 such files",
        {name: partial(work.loading_samples, name) for name in PAIR},
        work.writing_samples,
        targets={"torch": 1.5},
        working_bytes=SMALL,
    ),
    "save-dicts": Row(
        "save 50,000 small dicts of plain values",
        work.saving(work.plain_dicts, PAIR),
        targets={"torch": 0.8},
        working_bytes=SMALL,
    ),
    "load-dicts": Row(
        "load 50,000 small dicts safely",
        work.loading(PAIR),
        work.writing(work.plain_dicts, PAIR),
        targets={"torch": 3},
        working_bytes=SMALL,
    ),
    "trust-dicts": Row(
        "load the dicts with `weights_only=False`",
        work.trusting(PAIR),
        work.writing(work.plain_dicts, PAIR),
        targets={"torch": 1},
        working_bytes=SMALL,
    ),
    "save-floats": Row(
        "save a million floats in a list",
        work.saving(work.floats, PAIR),
        targets={"torch": 1},
        working_bytes=SMALL,
    ),
    "load-floats": Row(
        "load the floats safely",
        work.loading(PAIR),
        work.writing(work.floats, PAIR),
        targets={"torch": 3},
        working_bytes=SMALL,
    ),
    "trust-array": Row(
        "load a 48 MB numpy array with `weights_only=False`",
        work.trusting(PAIR),
        work.writing(work.array, PAIR),
        targets={"torch": 1},
        working_bytes=SMALL,
    ),
    "save-records": Row(
        'save the array with `arrays="records"`',
        {**work.saving(work.array, PAIR), "tensorkeep": work.saving_records},
        targets={"torch": 5},
        working_bytes=SMALL,
    ),
    "load-records": Row(
        "load the array from its record",
        {**work.trusting(PAIR), **work.loading(["tensorkeep"])},
        work.writing_records,
        targets={"torch": 5},
        working_bytes=SMALL,
    ),
    "create": Row(
        "`create` 1 GiB by appending 16 MiB at a time",
        {
            "tensorkeep": work.appending,
            "tensorkeep, `save`": work.saving(work.features, ["tensorkeep"])["tensorkeep"],
        },
        targets={"tensorkeep, `save`": 0.8},
    ),
    "save-gpt2": Row(
        "save GPT-2 with AdamW state, 1.5 GB",
        {name: partial(work.saving_gpt2, name) for name in PAIR},
        work.writing(work.gpt2_training_state, ["torch"]),
        targets={"torch": 2},
    ),
    "load-gpt2": Row(
        "load GPT-2 with AdamW state",
        work.loading(PAIR),
        work.writing(work.gpt2_training_state, PAIR),
        124_439_808 * 12,
        {"torch": 2},
    ),
    "views": Row(
        "save 64 views that reach 6% of 1.6 GB",
        {
            **work.saving(work.views, PAIR),
            "torch, cloned first": work.cloning_first(work.views, torch.save),
        },
        targets={"torch": 20, "torch, cloned first": 1},
    ),
    "gather": Row(
        "save 128 MiB of columns out of 1 GiB",
        {
            **work.saving(work.columns, PAIR),
            "torch, cloned first": work.cloning_first(work.columns, torch.save),
        },
    ),
    "mmap": Row(
        "map 1 GiB and touch every page",
        {
            "tensorkeep": work.on_file(
                "torch", lambda path: touch(tensorkeep.load(path, mmap=True))
            ),
            "torch": work.on_file("torch", lambda path: touch(torch.load(path, mmap=True))),
            "safetensors": work.on_file(
                "safetensors", lambda p: touch(safetensors.torch.load_file(p))
            ),
        },
        work.writing(work.large, ["torch", "safetensors"]),
        GIB,
        {"torch": 1, "safetensors": 0.9},
        working_bytes=SMALL,
        unwarmed_targets={"torch": 1, "safetensors": 0.5},
    ),
    "one": Row(
        "one 33 MB tensor out of 10 GB",
        {
            "tensorkeep": work.on_file("tensorkeep", work.one_of_ours),
            "torch": work.on_file(
                "tensorkeep", lambda p: touch(torch.load(p, mmap=True)["layer.150.weight"].clone())
            ),
            "safetensors": work.on_file("safetensors", work.one_of_safetensors),
            "tensorkeep, open alone": work.on_file("tensorkeep", work.opening),
        },
        work.writing(work.ten_gigabytes, ["tensorkeep", "safetensors"]),
        33_333_332,
        {"torch": 1, "safetensors": 0.9},
        working_bytes=SMALL,
        large=True,
    ),
    "into": Row(
        "load 1 GiB into a live model",
        {
            "tensorkeep": work.loading_into(lambda model, path: tensorkeep.load_into(model, path)),
            "torch": work.loading_into(lambda model, path: model.load_state_dict(torch.load(path))),
        },
        work.writing(lambda: torch.nn.ParameterList(work.large().values()).state_dict(), ["torch"]),
    ),
    "pause": Row(
        "`Checkpointer.save` pause, 1 GiB",
        {"tensorkeep": work.checkpointer_pause, "plain copy": work.plain_copy},
        targets={"plain copy": 1 / 1.5},
    ),
    "background": Row(
        "what a loop bound by Python loses to a background save of 1 GiB",
        {name: work.training_beside(saver, count_lost=True) for name, saver in SAVERS.items()},
        targets={"dcp": 1},
        states=("unwarmed",),
    ),
    "background-done": Row(
        "until that save is done",
        {name: work.training_beside(saver, count_lost=False) for name, saver in SAVERS.items()},
        states=("unwarmed",),
    ),
    "shrink": Row(
        "`shrink` 1 GiB, output verified",
        {
            "tensorkeep": work.on_file(
                "torch", lambda p: tensorkeep.shrink(p, p.with_name("output"))
            )
        },
        work.writing(work.large, ["torch"]),
    ),
    "convert": Row(
        "`convert` 1 GiB to safetensors",
        {
            "tensorkeep": work.on_file(
                "torch", lambda p: tensorkeep.convert(p, p.with_name("output.safetensors"))
            )
        },
        work.writing(work.large, ["torch"]),
    ),
    "import": Row(
        "a process that imports the library",
        {
            "tensorkeep": work.command("-c", "import tensorkeep"),
            "bare Python": work.command("-c", ""),
            "tensorkeep, and `save`": work.command("-c", "from tensorkeep import save"),
            "tensorkeep, and `load`": work.command("-c", "from tensorkeep import load"),
        },
    ),
    "inspect": Row(
        "`tensorkeep inspect`, start-up included",
        {"tensorkeep": work.command("-m", "tensorkeep", "inspect", "torch")},
        work.writing(partial(work.small, 1000), ["torch"]),
    ),
    "explain-folder": Row(
        "`tensorkeep explain` of 1,000 files of 30 tensors",
        {"tensorkeep": work.command("-m", "tensorkeep", "explain", "runs")},
        work.many_runs,
    ),
    "list": Row(
        "`tensorkeep list` of 1,000 Trainer steps of 32 tensors",
        {
            "tensorkeep": work.command("-m", "tensorkeep", "list", "trainer"),
            "tensorkeep, a Checkpointer's": work.command("-m", "tensorkeep", "list", "ours"),
            "tensorkeep, loose files": work.command("-m", "tensorkeep", "list", "loose"),
        },
        work.long_runs,
    ),
    "save-10x": Row(
        "save 10 GiB in 640 tensors",
        work.saving(partial(work.large, 640), ["tensorkeep", "raw"]),
        working_bytes=11 * GIB,
        large=True,
    ),
    "load-10x": Row(
        "load 10 GiB",
        work.loading(["tensorkeep"]),
        work.writing(partial(work.large, 640), ["tensorkeep"]),
        10 * GIB,
        working_bytes=11 * GIB,
        large=True,
    ),
    "save-small-10x": Row(
        "save 200,000 tensors of 1 KB",
        work.saving(partial(work.small, 200_000), ["tensorkeep"]),
        large=True,
    ),
    "load-small-10x": Row(
        "load 200,000 tensors of 1 KB",
        work.loading(["tensorkeep"], stock_file=True),
        work.writing(partial(work.small, 200_000), ["torch"]),
        200_000 * 1024,
        large=True,
    ),
    "rows": Row(
        "save 10,000 views of one storage",
        work.saving(partial(work.rows_of_one_storage, 10_000), ["tensorkeep"]),
    ),
    "rows-10x": Row(
        "save 100,000 views of one storage",
        work.saving(partial(work.rows_of_one_storage, 100_000), ["tensorkeep"]),
        large=True,
    ),
}
EVERYDAY = [
    *("save", "save-loop", "save-over", "load", "save-small", "load-small"),
    *("save-files", "load-files", "save-dicts", "load-dicts", "create", "views", "mmap"),
    "background",
]
