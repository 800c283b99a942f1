"""Judges the names and calls of pickles. Nothing that they name is imported."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkeep.core.tree.nodes import Call, Global, nodes, parts
from tensorkeep.files.sources import MemorySource
from tensorkeep.frameworks.gate import Permissions, is_foreign
from tensorkeep.frameworks.materialize import Materializer
from tensorkeep.pickling import interpret, torch_reading
from tensorkeep.pickling.reader import Reading, Transcript
from tensorkeep.tools.verify.safety.opcodes import has_broken_frames

LOAD_FROM_BYTES = Global("torch.storage", "_load_from_bytes")
# The reader turns ordinary calls of these into nodes. Any other call of them is judged as a call.
_STRUCTURE = {
    *interpret.CONTAINERS,
    *(interpret.NEW, interpret.NEW_WITH_KEYWORDS, interpret.ENCODE, LOAD_FROM_BYTES),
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


def objections(
    reading: Reading, transcript: Transcript, permissions: Permissions
) -> Iterator[tuple[str, str]]:
    """Each name that is objected to, or "" if it is none, with the reason.

    The tree would not do, since a pickle can make a call and then drop its result.
    """

    def is_allowed(name: str) -> bool:
        return name in _INDEX_RECORDS or permissions.allows(Global.parse(name))

    plain = Materializer(Permissions(torch_list=False), reading.budget)
    foreign = {str(name) for name in reading.names - _STRUCTURE if is_foreign(name)}
    if interpret.GETATTR in reading.names and not _uses_getattr_freely(transcript):
        foreign.discard(str(interpret.GETATTR))
    for name in sorted(foreign):
        if not is_allowed(name):
            yield name, f"unpickling it would import or run {name[:200]}"
    # The makers of ordinary values check their arguments, and leave what they decline opaque.
    plain.copy([call for call in transcript.calls if call.name not in foreign])
    called = {call.name for call in transcript.calls}
    for name in sorted((plain.gate.opaque_names.keys() & called) - foreign):
        if name == "<computed>":
            yield "", "it calls the result of another call, which no list of names can vouch for"
        elif not is_allowed(name):
            yield name, f"it calls {name[:200]} as no ordinary value would"
    if any(has_broken_frames(MemorySource(data)) for data in transcript.pickles):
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
