"""The checkpoint you meant to save: a drop-in for `torch.save` and `torch.load`.

The names in `__all__` are the public interface. Each is imported when it is first used, so
importing the package costs nothing, and never imports torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import (
    CorruptError,
    FormatError,
    LimitError,
    MismatchError,
    OpaqueWarning,
    TensorkeepError,
    TensorkeepWarning,
    UnsafeError,
    UnsavableError,
    UsageError,
)

if TYPE_CHECKING:
    from tensorkeep.api.create import CheckpointWriter, create
    from tensorkeep.api.lazy import LazyTensor
    from tensorkeep.api.load import load, loads
    from tensorkeep.api.open import Checkpoint, open
    from tensorkeep.api.patch import patch
    from tensorkeep.api.save import dumps, save
    from tensorkeep.api.split import Packed, join, split
    from tensorkeep.archiving.archive import ArchiveReport, archive
    from tensorkeep.archiving.extract import ExtractReport, extract
    from tensorkeep.core.limits import Limits, limits
    from tensorkeep.core.tree.opaque import Opaque
    from tensorkeep.tools.average import AverageReport, average
    from tensorkeep.tools.convert import ConvertReport, convert
    from tensorkeep.tools.delta import ApplyReport, DeltaReport, apply, delta
    from tensorkeep.tools.diff import DiffReport, diff
    from tensorkeep.tools.edit import EditReport, edit
    from tensorkeep.tools.explain import ExplainReport, explain
    from tensorkeep.tools.history import HistoryReport, history
    from tensorkeep.tools.inspect import InspectReport, inspect
    from tensorkeep.tools.merge import MergeReport
    from tensorkeep.tools.prune import PruneReport, prune
    from tensorkeep.tools.recover import RecoverReport, recover
    from tensorkeep.tools.shrink import ShrinkReport, shrink
    from tensorkeep.tools.shrink_in_place import ShrinkInPlaceReport, shrink_in_place
    from tensorkeep.tools.steps import ListedStep, latest, steps
    from tensorkeep.tools.transform import TransformReport, transform
    from tensorkeep.tools.verify import VerifyReport, verify
    from tensorkeep.training.checkpointer.checkpointer import Checkpointer
    from tensorkeep.training.load_into import load_into
    from tensorkeep.training.model_writes import meta_parameters
    from tensorkeep.training.optimizer_restore import optimizer_state, restore_optimizer
    from tensorkeep.training.reports import ListedCheckpoint, LoadReport, OptimizerReport, Restored

__version__ = "0.3.0"

_HOMES = {
    "api.create": ["CheckpointWriter", "create"],
    "api.lazy": ["LazyTensor"],
    "api.load": ["load", "loads"],
    "api.open": ["Checkpoint", "open"],
    "api.patch": ["patch"],
    "api.save": ["dumps", "save"],
    "api.split": ["Packed", "join", "split"],
    "core.limits": ["Limits", "limits"],
    "core.tree.opaque": ["Opaque"],
    "archiving.archive": ["ArchiveReport", "archive"],
    "archiving.extract": ["ExtractReport", "extract"],
    "tools.average": ["AverageReport", "average"],
    "tools.convert": ["ConvertReport", "convert"],
    "tools.delta": ["ApplyReport", "DeltaReport", "apply", "delta"],
    "tools.diff": ["DiffReport", "diff"],
    "tools.edit": ["EditReport", "edit"],
    "tools.explain": ["ExplainReport", "explain"],
    "tools.history": ["HistoryReport", "history"],
    "tools.inspect": ["InspectReport", "inspect"],
    "tools.prune": ["PruneReport", "prune"],
    "tools.steps": ["ListedStep", "latest", "steps"],
    "tools.recover": ["RecoverReport", "recover"],
    "tools.shrink": ["ShrinkReport", "shrink"],
    "tools.shrink_in_place": ["ShrinkInPlaceReport", "shrink_in_place"],
    "tools.transform": ["TransformReport", "transform"],
    "tools.merge": ["MergeReport"],
    "tools.verify": ["VerifyReport", "verify"],
    "training.checkpointer.checkpointer": ["Checkpointer"],
    "training.load_into": ["load_into"],
    "training.model_writes": ["meta_parameters"],
    "training.optimizer_restore": ["optimizer_state", "restore_optimizer"],
    "training.reports": ["ListedCheckpoint", "LoadReport", "OptimizerReport", "Restored"],
}

__all__ = [
    "ApplyReport",
    "ArchiveReport",
    "AverageReport",
    "Checkpoint",
    "CheckpointWriter",
    "Checkpointer",
    "ConvertReport",
    "CorruptError",
    "DeltaReport",
    "DiffReport",
    "EditReport",
    "ExplainReport",
    "ExtractReport",
    "FormatError",
    "HistoryReport",
    "InspectReport",
    "LazyTensor",
    "LimitError",
    "Limits",
    "ListedCheckpoint",
    "ListedStep",
    "LoadReport",
    "MergeReport",
    "MismatchError",
    "Opaque",
    "OpaqueWarning",
    "OptimizerReport",
    "Packed",
    "PruneReport",
    "RecoverReport",
    "Restored",
    "ShrinkInPlaceReport",
    "ShrinkReport",
    "TensorkeepError",
    "TensorkeepWarning",
    "TransformReport",
    "UnsafeError",
    "UnsavableError",
    "UsageError",
    "VerifyReport",
    "apply",
    "archive",
    "average",
    "convert",
    "create",
    "delta",
    "diff",
    "dumps",
    "edit",
    "explain",
    "extract",
    "history",
    "inspect",
    "join",
    "latest",
    "limits",
    "load",
    "load_into",
    "loads",
    "meta_parameters",
    "open",
    "optimizer_state",
    "patch",
    "prune",
    "recover",
    "restore_optimizer",
    "save",
    "shrink",
    "shrink_in_place",
    "split",
    "steps",
    "transform",
    "verify",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        if name == "distributed":
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
