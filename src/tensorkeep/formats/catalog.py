"""One record for each format: what it can hold, and how to write it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from tensorkeep.core.progress import Progress
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tree.nodes import Node
from tensorkeep.files.sinks import Sink


class LaidOut(Protocol):
    """A file that has a size, but is not yet written."""

    size: int

    def write(self, sink: Sink, progress: Progress = False) -> None: ...


@dataclass(frozen=True)
class Annex:
    """What a file has beside its tree."""

    extras: Mapping[str, Storage] = field(default_factory=dict)  # records of a zip
    metadata: Mapping[str, str] = field(default_factory=dict)  # of safetensors
    protocol: int = 2  # of the pickle


@dataclass(frozen=True, eq=False)
class Format:
    name: str  # in reports
    title: str  # in sentences
    suffixes: tuple[str, ...] = ()  # that ask for it as a destination; the first is the usual one
    lay_out: Callable[[Node, Annex], LaidOut] | None = None  # None if we only read it
    successor: Format | None = None  # what can stand for it, with nothing lost
    same_loader: bool = True  # whether what reads this format also reads its successor
    language: Literal["python", "lua", "torchscript"] = "python"  # of the names of its classes
    holds_trees: bool = True  # or else only tensors by name
    holds_ties: bool = True
    holds_bfloat16: bool = True
    holds_code: bool = False
    may_run: bool = True  # whether a caller who trusts the file can have its classes imported
    may_be_text: bool = False  # so that a tensor's size in the file is not its size in memory
    may_be_padded: bool = False  # with zeros after its end

    @property
    def rewritten_as(self) -> Format | None:
        """The format in which a command can write all that this one holds."""
        return self if self.lay_out else self.successor


# A writer is imported when it is used, so that reading starts quickly.
def _zip(tree: Node, annex: Annex) -> LaidOut:
    from tensorkeep.formats.zip.writer import ZipFile

    return ZipFile.of(tree, protocol=max(annex.protocol, 2), extras=annex.extras)


def _safetensors(tree: Node, annex: Annex) -> LaidOut:
    from tensorkeep.formats.safetensors.writer import SafetensorsFile

    return SafetensorsFile(tree, annex.metadata)


def _t7(tree: Node, _: Annex) -> LaidOut:
    from tensorkeep.interop.t7.writer import T7File

    return T7File(tree)


def _npy(tree: Node, annex: Annex) -> LaidOut:
    from tensorkeep.interop.numpy.writer import NpyFile

    return NpyFile(tree, annex.extras)


def _npz(tree: Node, annex: Annex) -> LaidOut:
    from tensorkeep.interop.numpy.writer import NpzFile

    return NpzFile(tree, annex.extras)


CONSTANTS = "CONSTANTS"  # the key of the tensors that belong to a model's code and not to its state
ZIP = Format(
    "zip", "a .pt file", (".pt", ".pth", ".bin", ".ckpt", ".tar"), _zip, may_be_padded=True
)
SAFETENSORS = Format(
    "safetensors", "safetensors", (".safetensors",), _safetensors,
    holds_trees=False, holds_ties=False,
)  # fmt: skip
T7 = Format("t7", "Torch7", (".t7",), _t7, language="lua", holds_bfloat16=False, may_be_text=True)
TORCHSCRIPT = Format("torchscript", "TorchScript", language="torchscript", holds_code=True)
LEGACY = Format("legacy", "a legacy .pt file", successor=ZIP)
TAR = Format("tar", "a tar checkpoint", successor=ZIP)
PICKLE = Format("pickle", "a pickle", successor=ZIP, same_loader=False)
ZERO = Format("zero", "a DeepSpeed checkpoint", successor=ZIP, same_loader=False)
RANKS = Format("ranks", "a set of files of ranks", successor=ZIP, same_loader=False)
DCP = Format("dcp", "a distributed checkpoint", successor=ZIP, same_loader=False)
NPY = Format(
    "npy", "a .npy file", (".npy",), _npy, successor=ZIP,
    holds_ties=False, holds_bfloat16=False, may_run=False,
)  # fmt: skip
NPZ = replace(NPY, name="npz", title="a .npz file", suffixes=(".npz",), lay_out=_npz)
PT2 = Format("pt2", "a torch.export program", holds_code=True)
PACKAGE = Format("package", "a torch.package archive", holds_code=True, may_run=False)
