"""The table of formats: how each is recognised, which module reads it, and what it can hold.

A module is imported only when its mark matches, so a load pays for one format, and a copy of the
package may leave out the folders of the others.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from tensorkeep.errors import FormatError

if TYPE_CHECKING:
    from tensorkeep.core.tensors.storage import Storage
    from tensorkeep.core.tree.nodes import Node
    from tensorkeep.files.sinks import Sink
    from tensorkeep.files.sources import Source
    from tensorkeep.formats.document import ReadOptions

HEAD = 512  # bytes by which a file is recognised
CONSTANTS = "CONSTANTS"  # the key of the tensors that belong to a model's code and not to its state


class Bytes(NamedTuple):
    """The mark of a file's first bytes. The module has `read(source, options)`."""

    start: bytes
    is_sure: bool = True  # or else the module's `matches(head, source)` decides
    near_end: bytes = b""  # earns that closer look too, for a format that survives a lost start


class Members(NamedTuple):
    """The mark of a name in a zip or a tar. The module has `read_listing(listed, options)`.

    That returns None if the other names show that the file is something else.
    """

    start: bytes
    lister: str  # the module that has `list_members(source, options)`
    name: str


class Files(NamedTuple):
    """The mark of a name in a folder. The module is a `FolderReader`."""

    name: str


class LaidOut(Protocol):
    """A file that has a size, but is not yet written."""

    size: int

    def write(self, sink: Sink) -> None: ...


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
    mark: Bytes | Members | Files | None = None
    module: str = ""  # that reads it
    writer: str = ""  # the module with `lay_out(tree, annex)`, unless we only read it
    suffixes: tuple[str, ...] = ()  # that its files have; the first is the usual one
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
        return self if self.writer else self.successor

    @cached_property
    def reader(self) -> Any:
        return self._import(self.module)

    @cached_property
    def begins(self) -> Callable[[bytes], object]:
        """Whether a file's head has the mark, which may not be sure."""
        start = self.mark.start if isinstance(self.mark, Bytes | Members) else rb"(?!)"
        return re.compile(start, re.DOTALL).match

    @cached_property
    def is_named(self) -> Callable[[str], object]:
        """Whether a name in a zip, a tar or a folder has the mark."""
        assert isinstance(self.mark, Members | Files)
        return re.compile(self.mark.name, re.DOTALL).fullmatch

    def matches(self, head: bytes, source: Source) -> bool:
        """Whether a file begins as this format does, or as the zip or tar around it does."""
        begins = self.begins(head) is not None
        if type(mark := self.mark) is not Bytes or mark.is_sure:
            return begins
        is_worth_a_read = source.name.endswith(self.suffixes) or not source.slow
        if mark.near_end and is_worth_a_read and not begins:
            begins = mark.near_end in source.peek(max(source.size - HEAD, 0), HEAD)
        return begins and bool(self.reader.matches(head, source))

    @cached_property
    def lister(self) -> Any:
        """Its `list_members` gives the listing of the zip or tar, with its `telling_names`."""
        assert isinstance(self.mark, Members)
        return self._import(self.mark.lister)

    def read(self, source: Source, options: ReadOptions) -> Any:
        """A file that must be of this format, as a `Document`, or as a folder if it has files."""
        if not isinstance(self.mark, Members):
            return self.reader.read(source, options)
        if document := self.reader.read_listing(self.lister.list_members(source, options), options):
            return document
        raise FormatError(f"it is an archive of other files, not {self.title}")

    def lay_out(self, tree: Node, annex: Annex) -> LaidOut:
        file: LaidOut = self._import(self.writer).lay_out(tree, annex)
        return file

    def _import(self, module: str) -> Any:
        try:
            return import_module(f"tensorkeep.{module}")
        except ModuleNotFoundError as error:
            raise lacking(error, f"it looks like {self.title}") from None


def lacking(error: ModuleNotFoundError, finding: str) -> Exception:
    """The error to raise in place of `error`, which says so if a folder of ours was left out."""
    package, _, folder = (error.name or "").partition(".")
    if package != "tensorkeep":
        return error
    return FormatError(
        f"{finding}, which needs tensorkeep/{folder.replace('.', '/')}, and this copy lacks that",
        "Install the whole of tensorkeep",
    )


_ZIP = rb'PK\x03\x04|.{30}[^\0"]*/data\.pklFB'  # the first name gives away one with a damaged mark
_TAR = rb".{257}ustar|\./\./@PaxHeader\0"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY = rb"L%dL?\n|\x80[\x02-\x05](?:\x95.{8})?\x8a\x0a%b" % (
    LEGACY_MAGIC,
    re.escape(LEGACY_MAGIC.to_bytes(10, "little")),
)
# Protocols 0 and 1 have no mark, so the later lines are how they begin a container or an object.
_PICKLE = (
    rb"\x80[\x02-\x05]"
    rb"|\(*(?:[]}][q(]|\([dl][p(]|c[\w.]+\n[\w.]+\n[pq(])"
    rb"|\(+(?:[IFL][-+.\deL]+\n|[SV][^\n]*\np\d+\n|[KU][\0-\x1f]|X[^\0]{0,2}\0\0)"
)


def _in_zip(name: str) -> Members:
    return Members(_ZIP, "formats.zip.reader", f"(.*/)?({name})")


# fmt: off
# There is no magic number: only a length under a terabyte, and then a JSON object.
SAFETENSORS = Format(
    "safetensors", "safetensors", Bytes(rb'.{5}\0\0\0\s*\{\s*(["}]|\Z)'), "formats.safetensors",
    writer="formats.safetensors", suffixes=(".safetensors",), holds_trees=False, holds_ties=False,
)
ZIP = Format(
    "zip", "a .pt file", _in_zip(r"data\.pkl|\.journal/0"), "formats.zip.reader",
    writer="formats.zip.writer", suffixes=(".pt", ".pth", ".bin", ".ckpt", ".tar"),
    may_be_padded=True,
)
TORCHSCRIPT = Format(
    "torchscript", "TorchScript", _in_zip(r"constants\.pkl|model\.json"), "formats.zip.reader",
    language="torchscript", holds_code=True,
)
LEGACY = Format("legacy", "a legacy .pt file", Bytes(_LEGACY), "formats.legacy", successor=ZIP)
TAR = Format(
    "tar", "a tar checkpoint", Members(_TAR, "formats.tar", "sys_info|storages"), "formats.tar",
    successor=ZIP,
)
PICKLE = Format(
    "pickle", "a pickle", Bytes(_PICKLE), "formats.bare_pickle", successor=ZIP, same_loader=False
)
PT2 = Format(
    "pt2", "a torch.export program", _in_zip(r"archive_format|serialized_exported_program\.json"),
    "interop.exported", holds_code=True,
)
PACKAGE = Format(
    "package", "a torch.package archive", _in_zip(r"\.data/extern_modules"), "interop.exported",
    holds_code=True, may_run=False,
)
NPY = Format(
    "npy", "a .npy file", Bytes(rb"\x93NUMPY"), "interop.npy",
    writer="interop.npy", suffixes=(".npy",), successor=ZIP,
    holds_ties=False, holds_bfloat16=False, may_run=False,
)
NPZ = replace(
    NPY, name="npz", title="a .npz file", mark=_in_zip(r".*\.npy"), module="interop.npz",
    writer="interop.npz", suffixes=(".npz",),
)
T7 = Format(
    "t7", "Torch7", Bytes(rb"[\x01-\x08]\0\0\0|[1-8]\s", is_sure=False), "interop.t7_reader",
    writer="interop.t7_writer", suffixes=(".t7",),
    language="lua", holds_bfloat16=False, may_be_text=True,
)
# Its module only explains why these are no checkpoints.
WRONG_ZIP = Format(
    "wrong zip", "another zip", _in_zip(r"model\.weights\.h5|version"), "formats.wrong_files"
)
# Its module reads the shards too, with `read_index(source, read_file)`.
INDEX = Format(
    "index", "an index of shards", Bytes(rb'(\xef\xbb\xbf)?\s*\{\s*"', is_sure=False),
    "formats.shards",
)

ZIP_ARCHIVE = Format(
    "zip archive", "a zip of files", Bytes(_ZIP), "interop.zip_and_tar", suffixes=(".zip", ".mar")
)
TAR_ARCHIVE = Format(
    "tar archive", "a tar of files", Bytes(_TAR), "interop.zip_and_tar",
    suffixes=(".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".nemo"),
)
TKA = Format(
    "tka", "a tensorkeep archive",
    Bytes(rb"\x89TKA|.{8}\x89TKF", is_sure=False, near_end=b"\x89TKF"),
    "archiving.tka.archive", suffixes=(".tka",),
)

GZIP = Format("gzip", "gzip", Bytes(rb"\x1f\x8b\x08"), "interop.compression", suffixes=(".gz",))
BZIP2 = Format(
    "bzip2", "bzip2", Bytes(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90|.{0,5}\Z)"), "interop.compression",
    suffixes=(".bz2",),
)
XZ = Format("xz", "xz", Bytes(rb"\xfd7zXZ\0"), "interop.compression", suffixes=(".xz",))

DCP = Format(
    "dcp", "a distributed checkpoint", Files(r"(__\d+)?\.metadata|.*\.distcp"),
    "sharded.dcp", successor=ZIP, same_loader=False,
)
ZERO = Format(
    "zero", "a DeepSpeed checkpoint", Files(".*zero_pp_rank_.*"), "sharded.zero",
    successor=ZIP, same_loader=False,
)
RUN = Format(
    "run", "a run", Files(r"latest(_checkpointed_iteration\.txt)?|mp_rank_00_model_states\.pt"),
    "sharded.pointers",
)
SAFETENSORS_PIECES = Format(
    "safetensors pieces", "the safetensors of several ranks", Files(r"shard-.*\.safetensors"),
    "sharded.safetensors_pieces",
)
RANKS = Format(
    "ranks", "a set of files of ranks", Files(r".*\d.*"), "sharded.ranks",
    successor=ZIP, same_loader=False,
)
INCOMPLETE = Format(
    "incomplete", "a set that lacks a rank", Files(r".*(rank|consolidated|model_part|_states).*"),
    "sharded.incomplete",
)
MODEL_FOLDER = Format(
    "model folder", "a model's folder", Files(r".*\.(safetensors|bin|json)"), "formats.shards"
)

ARCHIVES = (ZIP_ARCHIVE, TAR_ARCHIVE, TKA)
# A checkpoint of theirs is several files of a folder.
SETS = (DCP, ZERO, SAFETENSORS_PIECES, RANKS, INCOMPLETE)
# In the order in which they are tried.
TABLE = (
    SAFETENSORS,  # first, because it begins with a length, which could spell any other mark
    LEGACY, NPY,
    PT2, PACKAGE,  # before ZIP, because these may have a `data.pkl` too
    ZIP, TORCHSCRIPT, NPZ, WRONG_ZIP, TAR,
    *ARCHIVES, GZIP, BZIP2, XZ, INDEX,
    PICKLE, T7,  # last of the files, because they have no magic number
    *SETS, RUN, MODEL_FOLDER,
)
# fmt: on


def head_of(source: Source) -> bytes:
    """The bytes by which a file is recognised. Our archives can do without their first sector."""
    try:
        return source.peek(0, HEAD)
    except OSError as error:
        if error.errno == errno.EIO and TKA.matches(lost := bytes(HEAD), source):
            return lost
        raise


def format_of(head: bytes, source: Source, among: Iterable[Format] = TABLE) -> Format | None:
    """The first that a file begins as. For a zip or a tar, that says nothing of its members."""
    return next((format for format in among if format.matches(head, source)), None)
