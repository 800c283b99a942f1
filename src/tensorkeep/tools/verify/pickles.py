"""Reads pickles for `verify --safe`, and judges their names and calls. None is imported."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

from tensorkeep.core.tensors.storage import MetaStorage
from tensorkeep.core.tree.nodes import Call, Global, Node, nodes, parts
from tensorkeep.errors import CorruptError, TruncatedError
from tensorkeep.files.sources import MemorySource, SliceSource, Source
from tensorkeep.formats import catalog
from tensorkeep.formats.catalog import HEAD
from tensorkeep.formats.legacy import LegacyStream, PickleCursor
from tensorkeep.frameworks.gate import Permissions, is_foreign
from tensorkeep.frameworks.materialize import Materializer
from tensorkeep.pickling import interpret, torch_reading
from tensorkeep.pickling.reader import Reading, Transcript
from tensorkeep.pickling.scanner import Scanner
from tensorkeep.pickling.torch_reading import RECORD_CALL
from tensorkeep.sharded.dcp import SharedReading, sealed

Embedded = dict[bytes | str, None]  # in order, each once

_LONGEST_PADDING = 1 << 16
_SEAL = sealed(b"")[:-4]
_LOAD_FROM_BYTES = Global("torch.storage", "_load_from_bytes")
# The reader turns ordinary calls of these into nodes. Any other call of them is judged as a call.
_STRUCTURE = {
    *interpret.CONTAINERS,
    *(interpret.NEW, interpret.NEW_WITH_KEYWORDS, interpret.ENCODE, _LOAD_FROM_BYTES),
    *torch_reading.MAKERS,
    *torch_reading.FROM_TYPE_OF_ANY_AGE,
}
# The records of a distributed checkpoint's index, which only hold data.
_INDEX_RECORDS = {
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    *(
        f"torch.distributed.checkpoint.metadata.{name}"
        for name in (
            "Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING",
            "BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata",
        )
    ),
}  # fmt: skip
_FIRST_READ, _LATER_READS = 512, 1 << 16
_LONGEST_SLICE = 256
_MODULE = re.compile(rb"[\w.\x80-\xff-]+")
_NAMING = (pickle.GLOBAL, pickle.INST)
_TEXTS = (
    *(pickle.UNICODE, pickle.SHORT_BINUNICODE, pickle.BINUNICODE, pickle.BINUNICODE8),
    *(pickle.STRING, pickle.SHORT_BINSTRING, pickle.BINSTRING),
)
_CALLING = (pickle.REDUCE, pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.OBJ, pickle.INST, pickle.STOP)
_CHANGING = (pickle.BUILD, pickle.SETITEM, pickle.SETITEMS, pickle.APPEND, pickle.APPENDS)


def read_all(source: Source, reading: Reading, embedded: Embedded) -> None:
    """One after another, to the end of the file. `embedded` gets what torch would load in turn."""
    makers = {_LOAD_FROM_BYTES: partial(_load_from_bytes, embedded)}
    at = 0
    while not (at and _is_padding(source, at)):
        rest = SliceSource(source, at, source.size - at)
        if catalog.LEGACY.matches(rest.peek(0, HEAD), rest):
            at += LegacyStream(rest, reading, makers, {}).end
        else:
            cursor = PickleCursor(rest, reading)
            cursor.pickle(lambda _: MetaStorage(0), makers)
            at += cursor.position


def read_tar_checkpoint(source: Source, reading: Reading) -> None:
    """Its members mix pickles with numbers, so only its own reader can follow them."""
    catalog.TAR.read(source, SharedReading(shared=reading)).close()


def _load_from_bytes(embedded: Embedded, *args: Node) -> Node:
    """torch hands the argument of this function to `torch.load`, with full trust."""
    if len(args) != 1 or not isinstance(args[0], bytes | str):
        return RECORD_CALL
    embedded[args[0]] = None
    return MetaStorage(0)


def _is_padding(source: Source, at: int) -> bool:
    if source.size - at > _LONGEST_PADDING:
        return False
    rest = source.read(at, source.size - at)
    return not rest.strip(b"\0\r\n ") or rest[:-4] == _SEAL


def objections(
    reading: Reading, transcript: Transcript, permissions: Permissions
) -> Iterator[tuple[str, str]]:
    """Each reason why unpickling is unsafe, after the name that it is about, if any.

    The tree would not do, since a pickle can make a call and then drop its result.
    """

    def is_allowed(name: str) -> bool:
        return name in _INDEX_RECORDS or permissions.allows(Global.parse(name))

    foreign = {str(name) for name in reading.names - _STRUCTURE if is_foreign(name)}
    if interpret.GETATTR in reading.names and not _uses_getattr_freely(transcript):
        foreign.discard(str(interpret.GETATTR))
    for name in sorted(foreign):
        if not is_allowed(name):
            yield name, f"unpickling it would import or run {name[:200]}"
    # The constructors of ordinary values check their arguments. What they decline stays opaque.
    plain = Materializer(budget=reading.budget)
    plain.copy([call for call in transcript.calls if call.name not in foreign])
    called = {call.name for call in transcript.calls}
    for name in sorted((plain.gate.opaque_names.keys() & called) - foreign):
        if name == "<computed>":
            yield "", "it calls the result of another call, which no list of names can vouch for"
        elif not is_allowed(name):
            yield name, f"it calls {name[:200]} as no ordinary value would"
    if any(_Skimmer(MemorySource(data)).leaves_a_frame() for data in transcript.pickles):
        yield "", "its pickle has broken frames, which unpicklers read in different ways"


def _uses_getattr_freely(transcript: Transcript) -> bool:
    """Whether it does more with it than name the two methods that make an array of a record."""
    everything = nodes([transcript.trees, transcript.calls])
    return any(type(node) is Global and node == interpret.GETATTR for node in everything)


def held_bytes(transcript: Transcript) -> list[bytes]:
    """The byte strings in the pickles, which their loader may well unpickle in turn."""
    # Numbers can begin as a compressed file does, by chance.
    arrays = [call for call in transcript.calls if call.name.startswith("numpy.")]
    buffers = [arg for call in arrays for arg in call.args[:1] if type(arg) is Call]
    of_numbers = {id(part) for call in (*arrays, *buffers) for part in (call.args, call.state)}
    holders = (n for n in nodes([transcript.trees, transcript.calls]) if id(n) not in of_numbers)
    return list({id(p): p for node in holders for p in parts(node) if type(p) is bytes}.values())


def would_use_a_name(source: Source) -> bool:
    """Whether an unpickler could get as far as using a name, whatever else the file also is.

    Many opcodes are letters, so a list of words such as "cat" and "dog" names `at.dog`. It has
    no values to change that with, and never gets to call it.
    """
    seen: set[bytes] = set()
    uses_a_name = False

    def decides(opcode: bytes) -> bool:
        nonlocal uses_a_name
        lacks_mark = opcode in (pickle.INST, pickle.OBJ) and pickle.MARK not in seen
        lacks_text = opcode == pickle.STACK_GLOBAL and seen.isdisjoint(_TEXTS)
        # Every zip begins with PERSID, at which pickle.load and torch.load both give up.
        if lacks_mark or lacks_text or opcode == pickle.PERSID:
            return True
        seen.add(opcode)
        if opcode in _CALLING or (opcode in _CHANGING and not seen.isdisjoint(_TEXTS)):
            uses_a_name = not seen.isdisjoint((*_NAMING, pickle.STACK_GLOBAL))
        return uses_a_name

    return _Skimmer(source, decides).leaves_a_frame() or uses_a_name


class _Skimmer(Scanner):
    """Gives `decides` the opcodes of one pickle after another, in almost no memory."""

    def __init__(self, source: Source, decides: Callable[[bytes], bool] = lambda _: False) -> None:
        self._window = _FileBytes(source)
        super().__init__(cast(bytes, self._window), None)
        self._decides = decides
        self._start = self._frame_end = 0
        self._left_its_frame = False

    def leaves_a_frame(self) -> bool:
        """Skim until it is decided, or to the first bytes that cannot be an opcode.

        Where an opcode crosses the end of its frame, unpicklers differ in what they read next.
        """
        try:
            self.skim(self._visit)
        except CorruptError as error:
            if self._window.is_reading:  # the file itself is damaged, and so was not judged
                raise
            return isinstance(error, TruncatedError) and self._start < self._frame_end
        return self._left_its_frame

    def _visit(self, opcode: bytes, operand: bytes | None) -> bool:
        is_in_frame = self._start < self._frame_end
        if opcode in _NAMING:
            self.line()
        if is_in_frame and (self.position > self._frame_end or opcode == pickle.FRAME):
            self._left_its_frame = True
            return True
        if opcode == pickle.FRAME:
            self._frame_end = self.position + int.from_bytes(operand or b"", "little")
        self._start = self.position
        is_impossible = opcode in _NAMING and not _MODULE.fullmatch(operand or b"")
        return self._frame_end > len(self.data) or is_impossible or self._decides(opcode)


class _FileBytes:
    """A file, with as much of `bytes` as skimming needs. Long slices are cut short.

    It reads in blocks. The first is small, since a compressed member gives that much cheaply.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.is_reading = False  # stays set if a read fails
        self._start, self._block = 0, source.peek(0, _FIRST_READ)

    def __len__(self) -> int:
        return self._source.size

    def __getitem__(self, where: int | slice) -> int | bytes:
        if isinstance(where, int):
            return self._peek(where, 1)[0]
        return self._peek(where.start, min(where.stop - where.start, _LONGEST_SLICE))

    def find(self, byte: bytes, at: int) -> int:
        while piece := self._peek(at, _LONGEST_SLICE):
            if (found := piece.find(byte)) >= 0:
                return at + found
            at += len(piece)
        return -1

    def _peek(self, at: int, size: int) -> bytes:
        end = self._start + len(self._block)
        if at < self._start or (at + size > end and end < self._source.size):
            self._start = min(at, self._source.size)
            self.is_reading = True
            self._block = self._source.peek(self._start, _LATER_READS)
            self.is_reading = False
        return self._block[at - self._start : at - self._start + size]
