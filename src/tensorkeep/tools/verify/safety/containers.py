"""What the search for hazards must know of the formats that hold pickles."""

from __future__ import annotations

import base64
import io
import re
import tarfile
from collections.abc import Iterator

import numpy as np

from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import Source
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.directory import Record

NPY_MARK = b"\x93NUMPY"
_LONGEST_TAIL = layout.END_64.size + layout.LOCATOR.size + layout.END.size + 0xFFFF
_LONGEST_NPY_HEADER = 1 << 16
_SERIALIZED = ":serialized:"
# A record that marks the format, and what its loader does. torch ignores the case of names.
_PROGRAMS = {
    r"[^/]+/(constants\.pkl|bytecode\.pkl|code/.*\.debug_pkl)": "TorchScript code",
    r"[^/]+/\.data/extern_modules": "the code of a torch.package",
    r"([^/]+/)?(archive_format|serialized_exported_program\.json)": "a torch.export program",
}


def programs_in(records: list[Record]) -> Iterator[str]:
    paths = [record.path.decode("utf-8", "replace").lower() for record in records]
    found = [what for mark, what in _PROGRAMS.items() if any(re.fullmatch(mark, p) for p in paths)]
    below_root = {path.partition("/")[2] for path in paths}
    if "version" in below_root and any(path.startswith("code/") for path in below_root):
        found.append("TorchScript code")
    return (f"it holds {what}, which runs when it is loaded" for what in dict.fromkeys(found))


def has_one_directory(source: Source, records: list[Record]) -> bool:
    """Whether every zip reader finds these records, whichever way it looks for the directory."""
    start = max(source.size - _LONGEST_TAIL, 0)
    tail = source.read(start, source.size - start)
    at = tail.rfind(layout.END_MARK)
    if not records or not 0 <= at <= len(tail) - layout.END.size:
        return False
    *_, size, offset, comment = layout.END.unpack_from(tail, at)
    if any(tail[at + layout.END.size + comment :]):
        return False
    if at >= layout.LOCATOR.size and tail.startswith(layout.LOCATOR_MARK, at - layout.LOCATOR.size):
        stated = layout.LOCATOR.unpack_from(tail, at - layout.LOCATOR.size)[1]
        at -= layout.LOCATOR.size + layout.END_64.size
        if at < 0 or stated != start + at:
            return False
        size, offset = layout.END_64.unpack_from(tail, at)[-2:]
    return bool(offset == records[-1].limit and offset + size == start + at)


def opens_as_tar(head: bytes) -> bool:
    """As `torch.load` would find, which tries that first and needs no magic number."""
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def pickles_in_json(source: Source) -> list[bytes]:
    """Stable-Baselines3 keeps cloudpickles as text, in a member of its zip that is named "data"."""
    fields = read_json(source, 0, source.size, "data").values()
    texts = [each[_SERIALIZED] for each in fields if type(each) is dict and _SERIALIZED in each]
    try:
        return [base64.b64decode(text.encode()) for text in texts]
    except (AttributeError, ValueError):
        raise CorruptError("a pickle in it is not in base64") from None


def pickle_in_npy(source: Source) -> int | None:
    """Where the pickle of an array of objects begins. None for an array of anything else."""
    header = io.BytesIO(source.peek(0, _LONGEST_NPY_HEADER))
    try:
        major, _ = np.lib.format.read_magic(header)
        old = major == 1
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        dtype = read(header)[2]
    except Exception as error:  # numpy evaluates the header as a literal, which can raise anything
        raise CorruptError(f"the header of the array is damaged: {error!s:.200}") from None
    return header.tell() if dtype.hasobject else None
