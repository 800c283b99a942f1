"""Reads Torch7 files, which have no magic number and do not say how they were written."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import CorruptError, TruncatedError
from tensorkeep.files.sources import Source
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.interop.t7.cursors import AsciiCursor, BinaryCursor, Cursor
from tensorkeep.interop.t7.layout import Tag
from tensorkeep.interop.t7.parser import Parser

_PLAIN_VALUES = 32  # at the start of a file, that are taken as proof enough
_LONGEST_NAME = 256
_MOST_GUESSES = 3  # at classes that write a second table


def matches(head: bytes, source: Source) -> bool:
    """Whether plain values lead up to the end, or to a first table, object or function."""
    cursor = AsciiCursor(source) if _is_ascii(head) else BinaryCursor(source, 8)
    try:
        for _ in range(_PLAIN_VALUES):
            if (verdict := _judge_next(cursor)) is not None:
                return verdict
    except CorruptError:
        return False
    return True


def read(source: Source, options: ReadOptions) -> Document:
    if _is_ascii(source.peek(0, 1)):
        cursors: list[Callable[[], Cursor]] = [partial(AsciiCursor, source)]
    else:
        cursors = [partial(BinaryCursor, source, long_bytes) for long_bytes in (8, 4)]
    failures: list[_Attempt] = []
    for new_cursor in cursors:
        attempt = _best_attempt(new_cursor, options)
        parser, cursor = attempt.parser, attempt.parser.cursor
        if not attempt.error:
            source.consumed(source.size)
            document = Document(catalog.T7, attempt.tree, [source], parser.reading)
            document.structure_bytes = source.size - cursor.element_bytes
            return document
        failures.append(attempt)
        if isinstance(cursor, BinaryCursor) and not cursor.met_long:
            break
    raise max(failures, key=_Attempt.credibility).explained()


def _is_ascii(head: bytes) -> bool:
    return head[:1].isdigit()


def _judge_next(cursor: Cursor) -> bool | None:
    """None for a plain value with more to come, which proves nothing yet."""
    is_first = cursor.position == 0
    tag = cursor.integer()
    if tag == Tag.TABLE:
        return cursor.integer() == 1 and cursor.integer() >= 0
    if tag == Tag.OBJECT:
        return cursor.integer() == 1 and 0 < cursor.integer() <= _LONGEST_NAME
    if tag in (Tag.UNINDEXED_FUNCTION, Tag.LEGACY_FUNCTION, Tag.FUNCTION):
        numbered = tag == Tag.UNINDEXED_FUNCTION or cursor.integer() == 1
        return numbered and cursor.string().startswith(b"\x1bL")
    if tag == Tag.NUMBER:
        cursor.double()
    elif tag == Tag.STRING:
        cursor.string()
    elif tag == Tag.BOOLEAN:
        if cursor.integer() not in (0, 1):
            return False
    elif tag != Tag.NIL or is_first:
        return False
    return cursor.at_end() or None


class _Attempt:
    """One way of reading the file, and what came of it."""

    def __init__(self, cursor: Cursor, options: ReadOptions, headed: list[str]) -> None:
        self.parser = Parser(cursor, options.reading(cursor.source), headed)
        self.tree: Node = None
        self.error: CorruptError | None = None
        try:
            self.tree = self.parser.parse()
        except CorruptError as error:
            self.error = error

    @property
    def found_one_object(self) -> bool:
        return self.error is None and type(self.tree) is not tuple

    def credibility(self) -> tuple[int, bool]:
        """The wrong size of long fails at the first array, so a later failure is the real one."""
        return self.parser.arrays_read, isinstance(self.error, TruncatedError)

    def explained(self) -> CorruptError:
        advice = "Fetch the file again"
        if self.parser.last_class and not isinstance(self.error, TruncatedError):
            advice += (
                f". If it is intact, a class such as {self.parser.last_class!r:.200} writes itself "
                "in a way of its own: save the tensors from Lua, in a plain table"
            )
        return type(self.error or CorruptError())(f"{self.error}. {advice}")


def _best_attempt(new_cursor: Callable[[], Cursor], options: ReadOptions) -> _Attempt:
    """An unknown class that writes two tables shifts all after it, and leaves objects over.

    A guess at which class does so is believed only if the file then holds exactly one object.
    """
    headed: list[str] = []
    first = latest = _Attempt(new_cursor(), options, headed)
    while not latest.found_one_object:
        suspect = latest.parser.suspect
        if suspect is None or suspect in headed or len(headed) == _MOST_GUESSES:
            return first
        headed.append(suspect)
        latest = _Attempt(new_cursor(), options, headed)
    return latest
