"""How trainers name and record a step. Both the readers here and `runs/` go by these."""

from __future__ import annotations

from contextlib import closing, suppress

from tensorkeep.files.folders import Folder

# In a name, these say what the number after them counts. They are regular expressions.
EPOCH_WORDS = r"epoch"
STEP_WORDS = r"steps?|iters?|iterations?|updates?"
# Where a checkpoint that is a dict records its position.
STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter", "iter_num", "num_updates")
EPOCH_KEYS = ("epoch",)
# A pointer is the file in which a run names its newest finished step.
LATEST = "latest"  # DeepSpeed's
TRACKER = "latest_checkpointed_iteration.txt"  # Megatron's and verl's


def pointer_text(folder: Folder, pointer: str) -> str:
    """Empty if there is no such file."""
    with suppress(FileNotFoundError, IsADirectoryError), closing(folder.open(pointer)) as file:
        return file.peek(0, 4096).decode(errors="replace").strip()
    return ""
