"""Reads a pickle with and without the fast path for plain data. The fuzzer uses this too."""

from contextlib import contextmanager

import pytest

from tensorkeep.core.limits import Budget
from tensorkeep.core.tree.nodes import Call, parts
from tensorkeep.errors import LimitError, TensorkeepError
from tensorkeep.pickling import reader


def outline(root):
    """Every value in order, with its type. A list or dict that comes again is given by number."""
    seen, found, stack = {}, [], [root]
    while stack and len(found) < 100_000:  # shared tuples can stand for billions
        value = stack.pop()
        if isinstance(value, list | dict | Call) and id(value) in seen:
            found.append(seen[id(value)])
        elif isinstance(value, list | dict | tuple | Call):
            seen[id(value)] = len(found)
            inside = list(value if isinstance(value, tuple) else parts(value))
            found.append((type(value), len(inside)))
            stack += inside
        elif isinstance(value, set | frozenset):
            found.append((type(value), len(value)))
        else:
            found.append(hex(value) if type(value) is int else repr(value))
    return found


@contextmanager
def runs_everywhere(enabled=True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_RUNS_PAY_FROM", 0 if enabled else 1 << 60)
        for module in ("scanner", "reader"):
            patch.setattr(f"tensorkeep.pickling.{module}.OPCODES_AT_ONCE", 3)
        yield


def read(data):
    return reader.read_pickle(data, reader.Reading(Budget(len(data))))[0]


def compare_paths(opcodes):
    """Both paths must give the same tree, or both refuse. Returns whether they gave one."""
    data = b"\x80\x02(]q\0X\1\0\0\0zq\1" + opcodes + b"h\0h\1l."
    outcomes = []
    for enabled in (True, False):
        with runs_everywhere(enabled):
            try:
                outcomes.append(outline(read(data)))
            except LimitError:
                return False  # the two do not charge exactly alike
            except TensorkeepError:
                outcomes.append(None)
    assert outcomes[0] == outcomes[1], data
    return outcomes[0] is not None
