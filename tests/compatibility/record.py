"""`python -m tests.compatibility.record` adds this version's interface and files to the record.

Recorded files must open in every later version. The recorded interface covers what the manual
shows, and loses a line only where CHANGELOG.md gives the upgrade step.
"""

import dataclasses
import importlib
import inspect
import pickle
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import typer.main

import tensorkeep as tk
from tensorkeep.cli.app import build_app
from tensorkeep.runs import manifest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
INTERFACE = HERE / "interface.txt"
MODULES = ("tensorkeep", "tensorkeep.distributed")
_MADE_BY_US = (
    "Checkpoint",
    "CheckpointWriter",
    "LazyTensor",
    "Opaque",
    "Restored",
)  # their constructors are private


def _parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = parameter.default
        if default is parameter.empty:
            default = "required" if parameter.kind.name[:3] != "VAR" else "any number"
        elif not isinstance(default, bool | int | float | str | tuple | None):
            default = "optional"
        else:
            default = f"default {default!r}"
        by_position = "POSITIONAL" in parameter.kind.name
        yield f"{name}({parameter.name}): {default}" + f", position {position}" * by_position


def _members(name, cls):
    yield from (
        f"{name} is a {base.__name__}" for base in cls.__mro__[1:-1] if issubclass(base, Exception)
    )
    if dataclasses.is_dataclass(cls):
        fields = (field.name for field in dataclasses.fields(cls))
        yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
    ours = (base for base in reversed(cls.__mro__) if base.__module__.startswith("tensorkeep"))
    for member, value in {k: v for base in ours for k, v in vars(base).items()}.items():
        if member == "__init__" and cls.__name__ not in _MADE_BY_US and not name.endswith("Report"):
            yield from _parameters(name, value)
        elif not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isfunction(value):
                yield from _parameters(f"{name}.{member}", value)


def interface():
    """One fact a line, so that adding a parameter or a flag changes no existing line."""
    lines = set()
    for module in map(importlib.import_module, MODULES):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            lines.add(name)
            lines.update((_members if inspect.isclass(value) else _parameters)(name, value))
    for name, command in typer.main.get_command(build_app()).commands.items():
        for position, parameter in enumerate(command.params):
            flags = [flag for flag in parameter.opts if flag.startswith("-")]
            for flag in flags or [f"argument {position}"]:
                takes = "" if getattr(parameter, "is_flag", False) else " VALUE"
                lines.add(f"$ tensorkeep {name} {flag}{takes}")
    return lines


def _words(text):
    """A flag and its keyword are one word, and so are a function and its report."""
    words = re.findall(r"\w+", re.sub(r"(?<=\w)-(?=\w)", "_", text))
    return {word.removesuffix("Report").replace("_", "").lower() for word in words}


def _code_in(markdown):
    return " ".join(re.findall(r"```.*?```|`[^`]+`", markdown, re.DOTALL))


def _names_in(line):
    """Of a line of the interface, without what it says of them."""
    subject = re.split(r":| is a | VALUE| argument ", line)[0]
    return _words(subject) - {"tensorkeep", "self"}


def shown(lines, root=ROOT):
    """Those whose names the manual all has in its code."""
    pages = [root / "README.md", *(root / "docs").glob("*.md")]
    words = _words(" ".join(_code_in(page.read_text("utf-8")) for page in pages))
    return {line for line in lines if _names_in(line) <= words}


def accounted_for(lines, changelog):
    """Those whose names one upgrade step of the newest release all has in its code."""
    steps = changelog.split("\n## ")[1].partition("### Upgrading")[2].split("\n- ")
    named = [_words(_code_in(step)) for step in steps]
    return {line for line in lines if any(_names_in(line) <= words for words in named)}


def broken(recorded):
    """The recorded lines that no longer hold, and that the changelog is silent about."""
    lost = recorded - interface()
    return lost - accounted_for(lost, (ROOT / "CHANGELOG.md").read_text("utf-8"))


def sample():
    matrix = torch.arange(40.0).view(4, 10)
    meta = torch.empty(1000, 1000, device="meta")
    return {
        "column": matrix[:, 1],
        "corner": matrix[:2, 1:3],
        "bytes": matrix[3, 8:].view(torch.uint8),
        "bfloat16": torch.arange(3, dtype=torch.bfloat16),
        "float8": torch.ones(2, dtype=torch.float8_e5m2, requires_grad=True),
        "conj": torch.tensor([1 + 2j]).conj(),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "sparse": torch.eye(2).to_sparse(),
        "meta": [meta, meta[3]],
        "values": [None, 2**70, "é", b"\xff", {1}, torch.Size([2])],
    }


def training():
    model = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.eye_(model.weight)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)}


def trained():
    objects = training()
    objects["model"].weight.grad = torch.ones(2, 2)
    objects["optimizer"].step()
    return objects


def weights():
    return {"a": torch.arange(4.0), "b": torch.arange(3)}


def write_files(folder):
    import torch.distributed.checkpoint as dcp

    folder.mkdir()
    tk.save(sample(), folder / "saved.pt")
    tk.save(weights(), folder / "libtorch.pt", target="libtorch")
    tk.convert(folder / "libtorch.pt", f"{folder}/shards/", max_shard_size=24)
    (folder / "packed.pickle").write_bytes(pickle.dumps(tk.Packed(weights()), 5))
    dcp.save(weights(), storage_writer=tk.distributed.Writer(folder / "dcp"), no_dist=True)
    objects = trained()
    tk.save(tk.optimizer_state(objects["optimizer"], objects["model"]), folder / "optimizer.pt")
    with tk.Checkpointer(folder / "run", keep_best=1, metric="loss") as checkpointer:
        checkpointer.save(7, {"loss": 0.25}, epoch=3, **objects)
    write_files_since_0_2(folder)
    write_files_since_0_3(folder)


def large():
    """Long enough for a record of its own and for two chunk sums, and git compresses it."""
    return np.arange(300_000).astype(np.uint8)


def adapted():
    model = torch.nn.Sequential(training()["model"].requires_grad_(False), training()["model"])
    return {"model": model}


def write_files_since_0_2(folder):
    tk.save({"array": large()}, folder / "records.pt", arrays="records")
    with tk.create(folder / "created.pt") as out:
        out["b"] = weights()["b"]
        for rows in weights()["a"].split(2):
            out.append("a", rows)
    with tk.Checkpointer(folder / "rolled-back", trainable_only=True) as checkpointer:
        for step in (1, 3):
            checkpointer.save(step, count=np.int32(step), **adapted())
        checkpointer.restore(1, **adapted())
        checkpointer.save(2, count=np.int32(2), **adapted())
    tk.archive(folder / "rolled-back", folder / "rolled-back.tka")


def base():
    return {"sparse": torch.arange(600.0).bfloat16(), "dense": torch.arange(64.0), **weights()}


def tuned():
    new = base() | {"a": torch.arange(6.0), "added": torch.ones(2), "step": 3}
    new["sparse"][::299] += 8
    new["dense"] *= 1.01
    del new["b"]
    return new


def write_files_since_0_3(folder):
    tk.delta(base(), tuned(), folder / "delta.pt")
    (step := folder / "attached" / "checkpoint-5").mkdir(parents=True)
    tk.save(weights(), step / "model.safetensors")
    tk.save(trained()["optimizer"].state_dict(), step / "optimizer.pt")
    (step / "trainer_state.json").write_text('{"global_step": 5}')
    manifest.write(str(step))
    with tk.Checkpointer(folder / "pruned") as checkpointer:
        for number in (1, 2):
            checkpointer.save(number, **trained())
    tk.prune(folder / "pruned", keep_optimizer=1, force=True)


if __name__ == "__main__":
    known, now = set(INTERFACE.read_text().splitlines()), interface()
    lines = (known & now) | broken(known) | shown(now)
    INTERFACE.write_text("".join(f"{line}\n" for line in sorted(lines)))
    if not (HERE / tk.__version__).exists():
        with tempfile.TemporaryDirectory() as folder:  # a sharded checkpoint records its path
            write_files(Path(folder, tk.__version__))
            shutil.move(Path(folder, tk.__version__), HERE)
