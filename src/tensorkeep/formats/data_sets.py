"""Tells the data sets that lie beside checkpoints, so that a search does not unpack them."""

from __future__ import annotations

from contextlib import suppress

from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import MemorySource, Source
from tensorkeep.formats import tar_headers, wrong_files
from tensorkeep.formats.compression import codec_of, peek_content
from tensorkeep.interop.archives.kinds import HEAD

REASON = "it looks like a data set; name it to look inside"
MOST_MEMBERS = 5_000
_SAMPLE = 32 << 20  # a file that is no larger is simply decompressed
_MOST_IN_SAMPLE = 100


def is_compressed_data(source: Source, is_marked: bool) -> bool:
    """Whether a large compressed file begins as no checkpoint, or as a tar of many other files."""
    if source.size <= _SAMPLE or not (codec := codec_of(source.peek(0, HEAD))):
        return False
    if not is_marked:
        return True
    sample, names = MemorySource(peek_content(source, codec, _SAMPLE)), []
    with suppress(CorruptError):  # at the end of the sample, or at once if it is no tar
        for member in tar_headers.members(sample):
            names.append(member.header.name)  # noqa: PERF401 - kept if the loop raises
    return len(names) > _MOST_IN_SAMPLE and not any(map(wrong_files.is_named_as_checkpoint, names))
