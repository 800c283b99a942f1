"""Two questions about a pickle that need only its opcodes, and so almost no memory."""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorkeep.files.sources import Source
from tensorkeep.pickling.scanner import LINE, OPCODES

_FIRST_READ, _LATER_READS = 512, 1 << 16
_MODULE_LINE = re.compile(rb"[\w.\x80-\xff-]+(\n|\Z)")
_NAMING = (pickle.GLOBAL, pickle.INST)
_TEXTS = (
    *(pickle.UNICODE, pickle.SHORT_BINUNICODE, pickle.BINUNICODE, pickle.BINUNICODE8),
    *(pickle.STRING, pickle.SHORT_BINSTRING, pickle.BINSTRING),
)
_CALLING = (pickle.REDUCE, pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.OBJ, pickle.INST, pickle.STOP)
_CHANGING = (pickle.BUILD, pickle.SETITEM, pickle.SETITEMS, pickle.APPEND, pickle.APPENDS)


class _Step(NamedTuple):
    opcode: bytes
    leaves_its_frame: bool


def would_use_a_name(source: Source) -> bool:
    """Whether an unpickler could get as far as using a name, whatever else the file also is.

    Many opcodes are letters, so a list of words such as "cat" and "dog" names `at.dog`. It has
    no values to change that with, and never gets to call it.
    """
    has_text = has_name = has_mark = False
    for opcode, leaves_its_frame in _steps(source):
        if leaves_its_frame:
            return True
        lacks_mark = opcode in (pickle.INST, pickle.OBJ) and not has_mark
        lacks_text = opcode == pickle.STACK_GLOBAL and not has_text
        # Every zip begins with PERSID, at which pickle.load and torch.load both give up.
        if lacks_mark or lacks_text or opcode == pickle.PERSID:
            return False
        has_mark |= opcode == pickle.MARK
        has_text |= opcode in _TEXTS
        has_name |= opcode in (*_NAMING, pickle.STACK_GLOBAL)
        if has_name and (opcode in _CALLING or (opcode in _CHANGING and has_text)):
            return True
    return False


def has_broken_frames(source: Source) -> bool:
    """Where an opcode crosses the end of a frame, unpicklers differ in what they read next."""
    return any(step.leaves_its_frame for step in _steps(source))


def _steps(source: Source) -> Iterator[_Step]:
    """The opcodes of one pickle after another, up to the first that cannot be one."""
    window = _Window(source)
    at = frame_end = 0
    while (opcode := window.peek(at, 1)) in OPCODES:
        _, width, counted, *_ = OPCODES[opcode]
        is_in_frame, end = at < frame_end, at + 1 + width
        number = int.from_bytes(window.peek(at + 1, max(width, 0)), "little")
        is_possible = opcode not in _NAMING or _MODULE_LINE.match(window.peek(at + 1, 256))
        if width == LINE:
            end = window.end_of_line(at + 1)
            end = window.end_of_line(end) if opcode in _NAMING else end
        elif counted:
            end += number
        if is_in_frame and (end > frame_end or opcode == pickle.FRAME):
            yield _Step(opcode, leaves_its_frame=True)
        if opcode == pickle.FRAME:
            frame_end = end + number
        if max(end, frame_end) > source.size or not is_possible:
            return
        yield _Step(opcode, leaves_its_frame=False)
        at = end


class _Window:
    """Reads in blocks. The first is small, since a compressed member gives that much cheaply."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._start, self._block = 0, source.peek(0, _FIRST_READ)

    def peek(self, at: int, size: int) -> bytes:
        end = self._start + len(self._block)
        if at < self._start or (at + size > end and end < self._source.size):
            self._start = min(at, self._source.size)
            self._block = self._source.peek(self._start, _LATER_READS)
        return self._block[at - self._start : at - self._start + size]

    def end_of_line(self, at: int) -> int:
        """The offset after the next newline, which is past the end if there is none."""
        while piece := self.peek(at, 256):
            if (found := piece.find(b"\n")) >= 0:
                return at + found + 1
            at += len(piece)
        return self._source.size + 1
