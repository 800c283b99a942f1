"""The table of layouts: how each trainer's steps are recognised, and what a finished one holds.

Each pattern must match the whole path of a file, from its step's folder.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_MODEL = r"(adapter_|pytorch_)?model[\w.-]*\.(safetensors|bin)"
_DCP_DATA = r"(.*/)?[^/]*\.distcp"
_DCP_INDEX = r"(.*/)?(__\d+)?\.metadata"
_DEEPSPEED_MODEL = r"(.*/)?(mp_rank|layer)_[^/]*model_states\.pt"  # stage 3 has placeholders only


@dataclass(frozen=True, eq=False)
class Layout:
    name: str
    mark: str = ""  # a file that only its steps have
    needs: Mapping[str, str] = field(default_factory=dict)  # of a finished step, by what we call it
    weights: str = ""  # files that hold a whole model without the `optimizer` files
    optimizer: str = ""  # files that a step can lose whole, if it has `weights`
    record: str = ""  # the JSON file with the step's number, if that is not beside the weights
    pointer: str = ""  # the file of the run that names its newest finished step
    one_run: bool = True  # whether its steps in one folder are one run, whatever their names

    def lacking(self, paths: list[str]) -> list[str]:
        return [what for what, pattern in self.needs.items() if not matching(pattern, paths)]


def matching(pattern: str, paths: Iterable[str]) -> list[str]:
    return list(filter(re.compile(pattern).fullmatch, paths)) if pattern else []


TRAINER = Layout(
    "Trainer",
    mark=r"trainer_state\.json|training_args\.bin",
    needs={
        "the weights": rf"(.*/)?({_MODEL}|.*model_states\.pt)|{_DCP_DATA}",
        "trainer_state.json": r"trainer_state\.json",  # which it writes last
    },
    weights=rf"{_MODEL}|pytorch_model_fsdp_0/.*",
    optimizer=r"optimizer\.(pt|bin)|optimizer_\d+/.*|global_step\d+/.*|latest",
    record="trainer_state.json",
)
ACCELERATE = Layout(
    "Accelerate",
    mark=r"random_states_\d+\.pkl|optimizer\.bin|optimizer_0/.*",
    needs={"random_states_0.pkl": r"random_states_\d+\.pkl"},
    weights=rf"{_MODEL}|pytorch_model_fsdp_0/.*|{_DEEPSPEED_MODEL}",
    optimizer=r"optimizer_\d+/.*|.*_optim_states\.pt",  # `load_state` needs an optimizer.bin
)
VERL = Layout(
    "verl",
    mark=r"(\w+/)?(model|optim|extra_state)_world_size_\d+_rank_\d+\.pt|actor/dist_ckpt/.*",
    needs={"the weights": rf"(\w+/)?model_world_size_.*|{_DCP_INDEX}"},
    weights=r"(\w+/)?model_world_size_.*",
    optimizer=r"(\w+/)?optim_world_size_.*",
    pointer="latest_checkpointed_iteration.txt",
)
DEEPSPEED = Layout(
    "DeepSpeed",
    mark=r"(checkpoint/)?[^/]*_(model|optim)_states\.pt",  # Lightning's tag is "checkpoint"
    needs={"the model states": r".*model_states\.pt"},
    weights=_DEEPSPEED_MODEL,
    optimizer=r".*_optim_states\.pt",
    pointer="latest",
)
MEGATRON = Layout(
    "Megatron",
    mark=r"mp_rank_[\d_]+/[^/]*\.pt|common\.pt",
    needs={"the weights, or their index": r".*/model_optim_rng\.pt|\.metadata"},
    weights=r".*/model_optim_rng\.pt",
    optimizer=r".*/distrib_optim\.pt",
    pointer="latest_checkpointed_iteration.txt",
)
DCP = Layout(
    "DCP", mark=r"[^/]*\.distcp|\.metadata", needs={".metadata": _DCP_INDEX}, one_run=False
)
# These two are known by what a checkpoint holds, and may be files or folders.
CHECKPOINTER = Layout("Checkpointer")
LIGHTNING = Layout("Lightning")
LOOSE = Layout("files", one_run=False)

# In the order in which they are tried: the first two wrap the files of the others.
FOLDERS = (TRAINER, ACCELERATE, VERL, DEEPSPEED, MEGATRON, DCP)
# All that a Trainer has written, of the names of checkpoints, before its first mark.
TRAINER_START = rf"{_MODEL}(\.index\.json)?|optimizer\.pt|scheduler\.pt|rng_state[_\d]*\.pth"
TRAINER_STEP = r"checkpoint-\d+"
# Where a step of several checkpoints has its model, and the config that goes with one.
MODEL_PLACE = r"actor(/.*)?|(pytorch_)?model(_fsdp(_0)?)?([./].*)?|global_step\d+(/.*)?"
MODEL_CONFIG = r"(huggingface/)?(adapter_)?config\.json"
# Where a checkpoint that is a dict records its position.
STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter", "iter_num", "num_updates")
EPOCH_KEYS = ("epoch",)


def layout_of(paths: list[str]) -> Layout | None:
    return next((layout for layout in FOLDERS if matching(layout.mark, paths)), None)
