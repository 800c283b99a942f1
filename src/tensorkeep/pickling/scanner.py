"""The pickle format as a table, and the one loop that steps through its opcodes."""

from __future__ import annotations

import codecs
import pickle
import struct
import sys
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from tensorkeep.core import limits
from tensorkeep.errors import CorruptError, TensorkeepError, TruncatedError

LINE = -1
Fetch = Callable[[int, int], bytes]  # up to so many bytes from an offset; fewer at the end
OPCODES_AT_ONCE = 1024
_LONG_TEXT = 1 << 16  # is decoded where it lies: it may be all the bytes of an array
# What the actions raise when the pickle's stack, memo or values are not what the opcode needs.
_MALFORMED = (
    LookupError,
    TypeError,
    ValueError,
    OverflowError,
    struct.error,
    DeprecationWarning,
    RecursionError,
)


class Opcode(NamedTuple):
    action: str  # a method of the reader, which gets the operand
    width: int = 0  # of the operand or its length, in bytes; LINE if a newline ends it
    counted: bool = False  # whether those bytes give the length of the real operand
    decode: Callable[[bytes], Any] | None = None
    constant: Any = None  # the operand of an opcode that has none in the file


def _unsigned(raw: bytes) -> int:
    return int.from_bytes(raw, "little")


def _signed(raw: bytes) -> int:
    return int.from_bytes(raw, "little", signed=True)


def _double(raw: bytes) -> float:
    return struct.unpack(">d", raw)[0]  # type: ignore[no-any-return]


def _utf8(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _decimal(raw: bytes) -> int:
    if len(raw) > 4300:  # Python's own limit, since conversion takes quadratic time
        raise ValueError(f"a number has {len(raw):,} digits")
    return raw == b"01" if raw in (b"00", b"01") else int(raw)


def _quoted(raw: bytes) -> bytes:
    if len(raw) < 2 or raw[0] != raw[-1] or raw[0] not in b"\"'":
        raise ValueError("a string lacks its quotes")
    return codecs.escape_decode(raw[1:-1])[0]


def _slot(raw: bytes) -> bytes:
    """A memo slot is kept as four bytes, as LONG_BINPUT and LONG_BINGET spell it."""
    return raw + b"\0\0\0"


def _decimal_slot(raw: bytes) -> bytes:
    return _decimal(raw).to_bytes(4, "little")


OPCODES = {
    pickle.PROTO: Opcode("protocol", 1, decode=ord),
    pickle.FRAME: Opcode("ignore", 8),
    pickle.STOP: Opcode("stop"),
    pickle.MARK: Opcode("mark"),
    pickle.POP: Opcode("pop"),
    pickle.POP_MARK: Opcode("pop_marked"),
    pickle.DUP: Opcode("duplicate"),
    # Atoms
    pickle.NONE: Opcode("push"),
    pickle.NEWTRUE: Opcode("push", constant=True),
    pickle.NEWFALSE: Opcode("push", constant=False),
    pickle.EMPTY_TUPLE: Opcode("push", constant=()),
    pickle.INT: Opcode("push", LINE, decode=_decimal),
    pickle.LONG: Opcode("push", LINE, decode=lambda raw: int(_decimal(raw.removesuffix(b"L")))),
    pickle.BININT1: Opcode("push", 1, decode=ord),
    pickle.BININT2: Opcode("push", 2, decode=_unsigned),
    pickle.BININT: Opcode("push", 4, decode=_signed),
    pickle.LONG1: Opcode("push", 1, True, _signed),
    pickle.LONG4: Opcode("push", 4, True, _signed),
    pickle.FLOAT: Opcode("push", LINE, decode=float),
    pickle.BINFLOAT: Opcode("push", 8, decode=_double),
    pickle.UNICODE: Opcode("push", LINE, decode=lambda raw: raw.decode("raw-unicode-escape")),
    pickle.SHORT_BINUNICODE: Opcode("push_text", 1, True),
    pickle.BINUNICODE: Opcode("push_text", 4, True),
    pickle.BINUNICODE8: Opcode("push_text", 8, True),
    pickle.SHORT_BINBYTES: Opcode("push", 1, True),
    pickle.BINBYTES: Opcode("push", 4, True),
    pickle.BINBYTES8: Opcode("push", 8, True),
    pickle.BYTEARRAY8: Opcode("push_bytearray", 8, True),
    pickle.STRING: Opcode("push_python2_string", LINE, decode=_quoted),
    pickle.SHORT_BINSTRING: Opcode("push_python2_string", 1, True),
    pickle.BINSTRING: Opcode("push_python2_string", 4, True),
    # Containers
    pickle.EMPTY_LIST: Opcode("push_empty", constant=list),
    pickle.EMPTY_DICT: Opcode("push_empty", constant=dict),
    pickle.EMPTY_SET: Opcode("push_empty", constant=set),
    pickle.TUPLE1: Opcode("tuple_of_last", constant=1),
    pickle.TUPLE2: Opcode("tuple_of_last", constant=2),
    pickle.TUPLE3: Opcode("tuple_of_last", constant=3),
    pickle.TUPLE: Opcode("collect", constant=tuple),
    pickle.LIST: Opcode("collect", constant=list),
    pickle.DICT: Opcode("collect", constant=dict),
    pickle.FROZENSET: Opcode("collect", constant=frozenset),
    pickle.APPEND: Opcode("add_items", constant=1),
    pickle.APPENDS: Opcode("add_items"),
    pickle.ADDITEMS: Opcode("add_items"),
    pickle.SETITEM: Opcode("add_entries", constant=2),
    pickle.SETITEMS: Opcode("add_entries"),
    # The memo
    pickle.PUT: Opcode("put", LINE, decode=_decimal_slot),
    pickle.BINPUT: Opcode("put", 1, decode=_slot),
    pickle.LONG_BINPUT: Opcode("put", 4),
    pickle.MEMOIZE: Opcode("put_next"),
    pickle.GET: Opcode("get", LINE, decode=_decimal_slot),
    pickle.BINGET: Opcode("get", 1, decode=_slot),
    pickle.LONG_BINGET: Opcode("get", 4),
    # Objects
    pickle.GLOBAL: Opcode("name", LINE, decode=_utf8),
    pickle.STACK_GLOBAL: Opcode("name_from_stack"),
    pickle.REDUCE: Opcode("reduce", constant="call"),
    pickle.NEWOBJ: Opcode("reduce", constant="new"),
    pickle.NEWOBJ_EX: Opcode("new_with_keywords"),
    pickle.INST: Opcode("instance_of_name", LINE, decode=_utf8),
    pickle.OBJ: Opcode("instance"),
    pickle.BUILD: Opcode("build"),
    pickle.PERSID: Opcode("persistent", LINE, decode=_utf8),
    pickle.BINPERSID: Opcode("persistent_from_stack"),
    pickle.EXT1: Opcode("extension", 1, decode=_unsigned),
    pickle.EXT2: Opcode("extension", 2, decode=_unsigned),
    pickle.EXT4: Opcode("extension", 4, decode=_unsigned),
    pickle.NEXT_BUFFER: Opcode("out_of_band"),
    pickle.READONLY_BUFFER: Opcode("ignore"),
}


_ACTIONS = sorted({opcode.action for opcode in OPCODES.values()})
_ACTIONS_OF = attrgetter(*(f"do_{action}" for action in _ACTIONS))
_PUSH_TEXT = _ACTIONS.index("push_text")
_STEPS = {code[0]: (_ACTIONS.index(each.action), *each[1:]) for code, each in OPCODES.items()}


class Scanner:
    """Steps through opcodes, and believes no length before its bytes have been seen."""

    def __init__(self, data: bytes, fetch: Fetch | None) -> None:
        self.data = data
        self.position = 0
        self._fetch = fetch

    def scan(self, budget: limits.Budget) -> None:
        """Call `do_<action>(operand)` for each opcode, until `do_stop` returns True."""
        self._run(_STEPS, _ACTIONS_OF(self), budget)

    def skim(self, visit: Callable[[bytes, bytes | None], bool]) -> None:
        """Call `visit(opcode, operand)` instead, until it returns True. Nothing is decoded."""
        steps = {code[0]: (-code[0], *each[1:3], None, None) for code, each in OPCODES.items()}
        actions = {-code[0]: partial(visit, code) for code in OPCODES}
        self._run(steps, actions, limits.Budget(sys.maxsize))

    def _run(
        self, steps: Mapping[int, tuple[Any, ...]], actions: Any, budget: limits.Budget
    ) -> None:
        data, start, count = self.data, 0, OPCODES_AT_ONCE
        try:
            while True:
                for _ in range(count):
                    start = self.position
                    if start + 9 > len(data):
                        data = self._have(start + 9, at_least=start + 1)
                    action, width, counted, decode, operand = steps[data[start]]
                    end = start + 1 + width
                    if width == LINE:
                        self.position = start + 1
                        operand = self.line()
                        end = self.position
                    elif width:
                        if end > len(data):
                            data = self._have(end)
                        operand = data[start + 1 : end]
                        if counted:
                            begin, end = end, end + int.from_bytes(operand, "little")
                            if end > len(data):
                                data = self._have(end)
                            in_place = end - begin > _LONG_TEXT and action == _PUSH_TEXT
                            operand = (memoryview(data) if in_place else data)[begin:end]
                    self.position = end
                    if actions[action](decode(operand) if decode else operand):
                        return
                budget.spend(count // 4)  # an opcode that makes no container costs a quarter of one
                count = self.read_ahead()
        except TensorkeepError:
            raise
        except _MALFORMED as error:
            known = self.data[start] in _STEPS
            cause = _explain(error) if known else f"{self.data[start]:#04x} is not an opcode"
            raise CorruptError(f"the pickle is damaged at byte {start:,}: {cause}") from None

    def read_ahead(self) -> int:
        """A chance to take many opcodes in one step. Returns how many to scan before the next."""
        return OPCODES_AT_ONCE

    def line(self) -> bytes:
        searched = self.position
        while (end := self.data.find(b"\n", searched)) < 0:
            searched = len(self.data)
            self._have(searched + 1)
        text, self.position = self.data[self.position : end], end + 1
        return text

    def _have(self, size: int, at_least: int | None = None) -> bytes:
        if self._fetch and size > len(self.data):
            wanted = max(size - len(self.data), len(self.data), 4096)
            more = self._fetch(len(self.data), wanted)
            self.data += more
            if len(more) < wanted:
                self._fetch = None
        needed = at_least or size
        if len(self.data) < needed:
            raise TruncatedError(
                f"the pickle is truncated: expected {needed - self.position:,} bytes at byte "
                f"{self.position:,}, found {len(self.data) - self.position:,}"
            )
        return self.data


def _explain(error: Exception) -> str:
    if isinstance(error, IndexError):
        return "an opcode lacks its operands"
    if isinstance(error, KeyError):
        return "it refers to something that was never defined"
    return str(error)[:300]
