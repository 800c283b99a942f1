"""Steps through the opcodes of a pickle, believing no length before its bytes have been seen."""

from __future__ import annotations

import struct
from collections.abc import Callable
from operator import attrgetter

from tensorkeep.core import limits
from tensorkeep.errors import CorruptError, TensorkeepError, TruncatedError
from tensorkeep.pickling.opcodes import LINE, OPCODES

Fetch = Callable[[int, int], bytes]  # up to so many bytes from an offset; fewer at the end
OPCODES_AT_ONCE = 1024
_ACTIONS = sorted({opcode.action for opcode in OPCODES.values()})
_ACTIONS_OF = attrgetter(*(f"do_{action}" for action in _ACTIONS))
_PUSH_TEXT = _ACTIONS.index("push_text")
_LONG_TEXT = 1 << 16  # is decoded where it lies: it may be all the bytes of an array
_STEPS = {code[0]: (_ACTIONS.index(each.action), *each[1:]) for code, each in OPCODES.items()}
# What the actions raise when the pickle's stack, memo or values are not what the opcode needs.
_MALFORMED = (LookupError, TypeError, ValueError, OverflowError, struct.error, DeprecationWarning)


class Scanner:
    """Calls `do_<action>(operand)` for each opcode. `do_stop` ends the run by returning True."""

    def __init__(self, data: bytes, fetch: Fetch | None) -> None:
        self.data = data
        self.position = 0
        self._fetch = fetch

    def scan(self, budget: limits.Budget) -> None:
        actions = _ACTIONS_OF(self)
        data, start, count = self.data, 0, OPCODES_AT_ONCE
        try:
            while True:
                for _ in range(count):
                    start = self.position
                    if start + 9 > len(data):
                        data = self._have(start + 9, at_least=start + 1)
                    action, width, counted, decode, operand = _STEPS[data[start]]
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
