"""The table of layouts: how each trainer's steps are recognised, and what a finished one holds.

Each pattern must match the whole path of a file, from its step's folder.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tensorkeep.sharded.step_words import LATEST, TRACKER

TRAINER_STEP = r"checkpoint-\d+"
_MODEL = r"(adapter_|pytorch_)?model[\w.-]*\.(safetensors|bin)"
_TRAINING_STATE = r"training_args|optimizer|scheduler|scaler|rng_state|rank\d"
_VERL_DATA = r"data(_\d+)?\.pt"
_DCP_INDEX = r"(.*/)?(__\d+)?\.metadata"
_DEEPSPEED_MODEL = r"(.*/)?(mp_rank|layer)_[^/]*model_states\.pt"  # stage 3 has placeholders only


@dataclass(frozen=True, eq=False)
class Layout:
    name: str
    mark: str = ""  # a file that only its steps have
    needs: Mapping[str, str] = field(default_factory=dict)  # of a finished step, by what we call it
    weights: str = ""  # files that hold a whole model without the `optimizer` files
    optimizer: str = ""  # files that a step can lose whole, if it has `weights`
    emptied: str = ""  # those of them that stay, without their state
    loaded_with: str = ""  # a file without which its trainer silently passes over those
    record: str = ""  # the JSON file with the step's number, if that is not beside the weights
    pointer: str = ""  # the file of the run that names its newest finished step
    always_points: bool = False  # whether its trainer writes that file after each save
    last_file: str = ""  # that its trainer writes between the optimizer's state and the pointer
    remains: str = ""  # files that are left of a step when its trainer deletes it
    is_marked_late: bool = False  # after the weights, so that a step may be cut short before that
    usual_place: str = ""  # how the path of such a step ends, if its trainer has named it
    first_files: str = ""  # all that it has written there, of tensor files, before its mark
    one_run: bool = True  # whether its steps in one folder are one run, whatever their names

    def lacking(self, paths: list[str]) -> list[str]:
        return [what for what, pattern in self.needs.items() if not matching(pattern, paths)]


def matching(pattern: str, paths: Iterable[str]) -> list[str]:
    return list(filter(re.compile(pattern).fullmatch, paths)) if pattern else []


TRAINER = Layout(
    "Trainer",
    mark=r"trainer_state\.json|training_args\.bin",
    needs={
        "the weights": rf"(?!{_TRAINING_STATE}).*\.(safetensors|bin|pth?|ckpt|distcp)",
        "trainer_state.json": r"trainer_state\.json",  # which it writes last
    },
    weights=rf"{_MODEL}|pytorch_model_fsdp_0/.*",
    optimizer=r"(rank.*-)?optimizer\.(pt|bin)|optimizer_\d+[/_].*|global_step\d+/.*|latest",
    emptied=r"optimizer\.pt",  # without which it would begin its schedule again
    loaded_with="scheduler.pt",
    record="trainer_state.json",
    is_marked_late=True,
    usual_place=TRAINER_STEP,
    first_files=rf"{_MODEL}|optimizer\.pt|scheduler\.pt|rng_state[_\d]*\.pth",
)
ACCELERATE = Layout(
    "Accelerate",
    mark=r"random_states_\d+\.pkl|optimizer\.bin|optimizer_0/.*",
    needs={"random_states_0.pkl": r"random_states_\d+\.pkl"},  # a node's own disk lacks rank 0
    weights=rf"{_MODEL}|pytorch_model_fsdp_0/.*|{_DEEPSPEED_MODEL}",
    optimizer=r"optimizer_\d+/.*|.*_optim_states\.pt",  # `load_state` needs an optimizer.bin
    is_marked_late=True,
    usual_place=r"checkpoints/checkpoint_\d+",
    first_files=rf"{_MODEL}|pytorch_model[^/]*/.*",
)
VERL = Layout(
    "verl",
    mark=r"(\w+/)?(model|optim|extra_state)_world_size_\d+_rank_\d+\.pt|(\w+/)*dist_ckpt/.*",
    needs={"the weights": rf"(\w+/)?model_world_size_.*|{_DCP_INDEX}"},
    weights=r"(\w+/)?model(_world_size_.*|/.*\.(distcp|safetensors))",
    optimizer=r"(\w+/)?(optim_world_size_|optimizer/dist_ckpt/).*",
    pointer=TRACKER,
    always_points=True,
    last_file=_VERL_DATA,
    remains=_VERL_DATA,
)
LIGHTNING_DEEPSPEED = Layout(
    "Lightning",
    mark=r"checkpoint/[^/]*_(model|optim)_states\.pt",
    needs={"the file 'latest'": "latest"},
    weights=_DEEPSPEED_MODEL,
    optimizer=r".*_optim_states\.pt",
)
DEEPSPEED = Layout(
    "DeepSpeed",
    mark=r"[^/]*_(model|optim)_states\.pt",
    needs={"the model states": r".*model_states\.pt"},
    weights=_DEEPSPEED_MODEL,
    optimizer=r".*_optim_states\.pt",
    pointer=LATEST,
    always_points=True,
)
MEGATRON = Layout(
    "Megatron",
    mark=r"mp_rank_[\d_]+/[^/]*\.pt|common\.pt",
    needs={"the weights, or their index": r".*/model_optim_rng\.pt|\.metadata"},
    weights=r".*/model_optim_rng\.pt",
    optimizer=r".*/(distrib_optim|layer_wise_optimizer_\d+)\.pt",
    pointer=TRACKER,
    always_points=True,
)
DCP = Layout(
    "DCP",
    mark=r"[^/]*\.distcp|\.metadata",
    needs={".metadata": _DCP_INDEX},
    pointer=TRACKER,
    one_run=False,
)
# These two are known by what a checkpoint holds, and may be files or folders.
CHECKPOINTER = Layout("Checkpointer")
LIGHTNING = Layout("Lightning")
LIGHTNING_KEY = "pytorch-lightning_version"
LOOSE = Layout("files", pointer="last_checkpoint", one_run=False)  # of detectron2 and mmengine

# In the order in which they are tried: the first two wrap the files of the others.
FOLDERS = (TRAINER, ACCELERATE, VERL, LIGHTNING_DEEPSPEED, DEEPSPEED, MEGATRON, DCP)
# The files of a run that name its newest step. Megatron has two.
POINTERS = {layout.pointer for layout in (*FOLDERS, LOOSE)} | {"latest_train_state.pt"}
# Files that are written once all the tensors of a step are. Other ranks do not wait for rank 0.
LAST_FILES = rf"trainer_state\.json|rng_state(_0)?\.pth|random_states_0\.pkl|{_DCP_INDEX}"
RANDOM_STATES = re.compile(r"random_states_(\d+)\.pkl")  # of each of Accelerate's ranks
NUMBERED_PART = re.compile(r"custom_checkpoint_\d+\.pkl")  # Accelerate's, and no step
OPTIMIZER_WORD = re.compile(r"optim(i[sz]er)?|opt(?![a-z])")
# What evaluation and logging leave in a step, often later, and no trainer needs to resume.
BYPRODUCT = re.compile(
    r"eval|result|predict|samples|metric|score|losses|history|\.(log|txt|csv|md|png|jpe?g|jsonl)$"
)
# Where a step of several checkpoints has its model, and the config that goes with one.
MODEL_PLACE = r"actor(/.*)?|(pytorch_)?model(_fsdp(_0)?)?([./].*)?|global_step\d+(/.*)?"
MODEL_CONFIG = r"(huggingface/)?(adapter_)?config\.json"


def layout_of(paths: list[str]) -> Layout | None:
    return next((layout for layout in FOLDERS if matching(layout.mark, paths)), None)
