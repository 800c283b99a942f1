"""Has the C unpickler read runs of opcodes that can only make plain data.

A run holds numbers, short text, lists, dicts and tuples, and is unpickled on a stack and a memo of
its own. So it names nothing, declares no length that is not there, and changes nothing that was
made before it. It has too few tuples for keys to be deep or to collide, and it can refer back only
to text and to small tuples, so hashing is cheap. All else is left to the reader, as is any run that
the unpickler rejects.
"""

from __future__ import annotations

import io
import pickle
import re
import struct
from functools import cache
from itertools import compress
from operator import itemgetter
from typing import Any

from tensorkeep.core.limits import Budget
from tensorkeep.core.tree.nodes import Node
from tensorkeep.frameworks.gate import unpickle_plain

_LONGEST_TEXT = 255
_MOST_TUPLES = 90  # made beside a dict, and as many again referred to
_DEEPEST = 6
_ATTEMPTS = 8
_SHORTEST_WINDOW, _LONGEST_WINDOW = 512, 1 << 16  # the bytes that one attempt looks at
_FIRST_OPCODES = b"XGKMJN\x88\x89hj}]()"
_BATCH_BOUNDARIES = (b"e(", b"u(")

# These go over `codes`, which is the first byte of each opcode.
_LAST_CONTAINER = re.compile(rb".*[eutas\x85-\x87][qr]?", re.DOTALL)
_ENOUGH_TUPLES = re.compile(rb"(?:[^t\x85-\x87]*[t\x85-\x87]){%d}[qr]?" % _MOST_TUPLES)
_pack_get = struct.Struct("<cI").pack
_CONTAINERS = b"}]t\x85\x86\x87"
_PUTS, _GETS, _FLOATS = (bytes(c in codes for c in range(256)) for codes in (b"qr", b"hj", b"G"))


def read_if_plain(data: bytes) -> tuple[Node, int] | None:
    """A trusted file's whole pickle and its length. It gives up at the first name or storage."""
    file = io.BufferedReader(io.BytesIO(data))  # the unpickler reads ahead only if it can peek
    try:
        return unpickle_plain(file)[0], file.tell()
    except Exception:  # the reader says what is wrong, if anything is
        return None


class Runs:
    def __init__(self, stack: list[Node], memo: dict[Any, Node], budget: Budget) -> None:
        self._stack = stack
        self._memo = memo
        self._budget = budget
        self._window = _SHORTEST_WINDOW
        self._misses = 0

    def read_from(self, data: bytes, position: int) -> int:
        """Leave the stack and the memo as the opcodes would, up to the position returned."""
        self._misses += 1
        while length := self._read(data, position):
            position += length
            if length >= _SHORTEST_WINDOW // 2:
                self._misses = 0
        return position

    def should_retry(self) -> bool:
        """An attempt may begin inside a value, so one that fails is repeated a few opcodes on."""
        return self._misses % _ATTEMPTS != _ATTEMPTS - 1

    def _read(self, data: bytes, start: int) -> int:
        if start >= len(data) or data[start] not in _FIRST_OPCODES:
            return 0
        if data.startswith(_BATCH_BOUNDARIES, start - 1):
            return 0
        opcodes = _opcode_pattern().findall(data, start, start + self._window)
        if not opcodes[-1]:
            opcodes.pop()
        length = self._read_prefix(opcodes)
        # Looking far ahead in vain must not cost more than reading does.
        if 2 * length > self._window:
            self._window = min(self._window * 2, _LONGEST_WINDOW)
        elif 2 * length < sum(map(len, opcodes)):
            self._window = max(self._window // 2, _SHORTEST_WINDOW)
        return length

    def _read_prefix(self, opcodes: list[bytes]) -> int:
        """Unpickle the longest prefix of `opcodes` that is a run. Returns its length in bytes."""
        codes = bytes(map(itemgetter(0), opcodes))
        if b"}" in codes and (enough := _ENOUGH_TUPLES.match(codes)):
            codes = enough[0]
        run = _OpcodeRun(opcodes, codes)
        if (refused := run.first_refused_get(self._memo)) is not None:
            run = _OpcodeRun(opcodes, codes[:refused])
        if not run.codes or len(run.slots) != len(run.puts):
            return 0
        try:
            values, memoized = run.unpickle(self._memo)
        except (pickle.UnpicklingError, AttributeError, LookupError, TypeError, ValueError):
            return 0
        self._budget.spend(run.cost())
        self._stack += values
        self._memo.update(zip(run.slots, memoized, strict=True))
        return sum(map(len, run.opcodes))


class _OpcodeRun:
    def __init__(self, opcodes: list[bytes], codes: bytes) -> None:
        """The longest prefix that closes each mark it opens, cut after its last container."""
        codes = codes[: _balanced_pattern().match(codes).end()]  # type: ignore[union-attr]
        self.codes = codes = last[0] if (last := _LAST_CONTAINER.match(codes)) else codes
        self.opcodes = opcodes = opcodes[: len(codes)]
        self.puts = list(compress(range(len(codes)), codes.translate(_PUTS)))
        # Each slot that it fills, with the index of that PUT.
        self.slots = {opcodes[at][1:].ljust(4, b"\0"): at for at in self.puts}
        gets = dict.fromkeys(compress(opcodes, codes.translate(_GETS)))
        self.gets = {get: get[1:].ljust(4, b"\0") for get in gets}

    def first_refused_get(self, memo: dict[Any, Node]) -> int | None:
        tuples = 0
        for get, slot in self.gets.items():
            if slot in self.slots:
                at = self.slots[slot]
                is_harmless = self.codes[at - 1 : at] == b"X" and slot not in memo
            elif type(value := memo.get(slot)) is tuple:
                tuples += 1
                is_harmless = tuples <= _MOST_TUPLES and len(value) <= 8
                is_harmless = is_harmless and all(map(_is_small, value))
            else:
                is_harmless = type(value) is str and _is_small(value)
            if not is_harmless:
                return self.opcodes.index(get)
        return None

    def unpickle(self, memo: dict[Any, Node]) -> tuple[list[Node], list[Node]]:
        """What it leaves on the stack, and in its slots. Those are numbered afresh, from 0."""
        earlier = [slot for slot in dict.fromkeys(self.gets.values()) if slot not in self.slots]
        numbers = {slot: number for number, slot in enumerate([*earlier, *self.slots])}
        renumbered = {
            get: _pack_get(pickle.LONG_BINGET, numbers[slot]) for get, slot in self.gets.items()
        }
        body = list(map(renumbered.get, self.opcodes, self.opcodes))
        for at in self.puts:
            body[at] = pickle.MEMOIZE
        fetch = (pickle.NONE + pickle.BINPERSID + pickle.MEMOIZE + pickle.POP) * len(earlier)
        frame = b"".join((fetch, pickle.MARK, *body, pickle.LIST, pickle.STOP))
        file = io.BytesIO(pickle.FRAME + len(frame).to_bytes(8, "little") + frame)
        values, filled = unpickle_plain(file, [memo[slot] for slot in earlier])
        return values, list(filled.copy().values())[len(earlier) :]

    def cost(self) -> int:
        """What the reader would spend on it."""
        floats = sum(map(len, compress(self.opcodes, self.codes.translate(_FLOATS)))) // 9
        count = len(self.codes) - self.codes.count(b"G") + floats
        return count // 4 + sum(map(self.codes.count, _CONTAINERS))


def _is_small(value: Node) -> bool:
    if type(value) is str:
        return len(value) <= _LONGEST_TEXT
    return value is None or type(value) in (bool, float) or (type(value) is int and not value >> 64)


@cache
def _opcode_pattern() -> re.Pattern[bytes]:
    """One opcode, or several floats. It gives an empty string for all from any other opcode on."""
    texts = (rb"\x%02x\0\0\0.{%d}" % (size, size) for size in range(_LONGEST_TEXT + 1))
    opcodes = (
        rb"[hqK].", rb"[rjJ]....", rb"[(}\])N\x85-\x89ast]", rb"[eu](?!\()", rb"M..",
        rb"(?:G.{8})+", rb"X(?:%b)" % b"|".join(texts),
    )  # fmt: skip
    return re.compile(rb"(%b)|.+" % b"|".join(opcodes), re.DOTALL)


@cache
def _balanced_pattern() -> re.Pattern[bytes]:
    pattern = unmarked = rb"[^(eut]*"
    for _ in range(_DEEPEST):
        pattern = rb"%b(?:\(%b[eut]%b)*" % (unmarked, pattern, unmarked)
    return re.compile(pattern)
