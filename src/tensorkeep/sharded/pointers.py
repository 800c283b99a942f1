"""The folder of a DeepSpeed, Megatron or verl run stands for the step that its pointer names.

A step of ZeRO stage 0 is read here too, so that commands that search a folder take it as one file.
"""

from __future__ import annotations

import re
from contextlib import suppress

from tensorkeep.errors import CorruptError, about
from tensorkeep.files.folders import Folder
from tensorkeep.formats import folders
from tensorkeep.formats.document import Document, ReadFile, ReadOptions
from tensorkeep.sharded import zero
from tensorkeep.sharded.step_words import LATEST, TRACKER, pointer_text

_TAG = re.compile(r"\w[\w.=+, -]{0,254}")
_ONLY_RANK, _ITS_FILE = "mp_rank_00", "model_optim_rng.pt"  # of Megatron's older format


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    if list(filter(zero.is_step_file, names)) == [zero.WHOLE_FILE]:
        return [[zero.WHOLE_FILE]]
    if TRACKER in names and _tag(folder, TRACKER):
        return [[TRACKER]]
    if LATEST not in names or not (tag := _tag(folder, LATEST)):
        return []
    is_deepspeed = tag.startswith("global_step") or "zero_to_fp32.py" in names
    has_files = is_deepspeed or any(map(zero.is_step_file, _names(folder, tag)))
    return [[LATEST]] if has_files else []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    (pointer,) = folder.names()
    if pointer == zero.WHOLE_FILE:
        return zero.read_folder(folder, options, read_file)
    paths = [tag := _tag(folder, pointer)]
    if pointer == TRACKER and tag.isdecimal():
        paths = [f"iter_{int(tag):07d}", f"global_step_{tag}/actor", f"global_step_{tag}"]
    for path in paths:
        names = _names(folder, path)
        if pointer == LATEST:
            names = list(filter(zero.is_step_file, names))
        if not names:
            continue
        with folder.child(path) as step, about(step.name):
            if pointer == LATEST:
                return zero.read_folder(folders.RecordingFolder(step, names), options, read_file)
            if [name for name in names if name.startswith("mp_rank_")] == [_ONLY_RANK]:
                return read_file(step.open(f"{_ONLY_RANK}/{_ITS_FILE}"))
            return folders.read_folder(step, options, read_file)
    raise CorruptError(
        f"its file {pointer!r} names the step {tag!r}, whose files are missing",
        "Fetch that folder, or name the folder of another step",
    )


def _tag(folder: Folder, pointer: str) -> str:
    """Empty if the file is something else, such as a link to a checkpoint."""
    with suppress(PermissionError):
        return text if _TAG.fullmatch(text := pointer_text(folder, pointer)) else ""
    return ""


def _names(folder: Folder, path: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError), folder.child(path) as step:
        return step.names()
    return []
