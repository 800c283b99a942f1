"""The folder of a DeepSpeed run stands for the step that its file `latest` names.

A step of stage 0 is read here too: it is one file, and so no set to the commands that search.
"""

from __future__ import annotations

import re
from contextlib import closing, suppress

from tensorkeep.errors import CorruptError, about
from tensorkeep.files.folders import Folder
from tensorkeep.formats.document import Document, ReadFile, ReadOptions
from tensorkeep.formats.folders import RecordingFolder
from tensorkeep.sharded import zero, zero_files

_LATEST = "latest"
_TAG = re.compile(r"\w[\w.=+, -]{0,254}")


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    if list(filter(zero_files.is_step_file, names)) == [zero_files.WHOLE_FILE]:
        return [[zero_files.WHOLE_FILE]]
    if _LATEST not in names or not (tag := _tag(folder)):
        return []
    is_deepspeed = tag.startswith("global_step") or "zero_to_fp32.py" in names
    return [[_LATEST]] if is_deepspeed or _step_files(folder, tag) else []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    if _LATEST not in folder.names():
        return zero.read_folder(folder, options, read_file)
    tag = _tag(folder)
    if not (names := _step_files(folder, tag)):
        raise CorruptError(
            f"its file {_LATEST!r} names the step {tag!r}, whose files are missing",
            "Fetch that folder, or name the folder of another step",
        )
    with folder.child(tag) as step, about(step.name):
        return zero.read_folder(RecordingFolder(step, names), options, read_file)


def _tag(folder: Folder) -> str:
    """Empty if `latest` is something else, such as a link to a checkpoint."""
    with suppress(IsADirectoryError, FileNotFoundError, PermissionError):
        with closing(folder.open(_LATEST)) as source:
            text = source.peek(0, 512).decode(errors="replace").strip()
        return text if _TAG.fullmatch(text) else ""
    return ""


def _step_files(folder: Folder, tag: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError), folder.child(tag) as step:
        return list(filter(zero_files.is_step_file, step.names()))
    return []
