"""Gives each Lua table its Python form.

That depends on all its keys and on whether anything uses it as a key, while a cycle can refer to
it from its first entry on. So the parser leaves tables as they come, and they are settled here.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorkeep.core.tree.nodes import ATOMS, Call, Node
from tensorkeep.interop.t7 import layout


@dataclass(eq=False, slots=True, repr=False)
class RawTable:
    pairs: list[tuple[Node, Node]] = field(default_factory=list)
    is_key: bool = False
    settled: Node = None


def settle(tables: list[RawTable], calls: list[Call]) -> None:
    """Fill in `settled` for each of `tables`, and put that in their place throughout `calls`."""
    for table in tables:
        table.settled = _empty_form(table)
    for table in tables:
        _fill(table)
    for call in calls:
        call.args = tuple(map(settled, call.args))
        call.items = [settled(item) for item in call.items]
        call.entries = [(settled(key), settled(value)) for key, value in call.entries]
        if call.how == "call":
            call.state["upvalues"] = settled(call.state["upvalues"])
        else:
            call.state = settled(call.state)


def settled(node: Node) -> Node:
    return node.settled if type(node) is RawTable else node


def _empty_form(table: RawTable) -> Node:
    if table.is_key:  # a Call is hashed by identity, as a Lua table is
        return Call(layout.TABLE)
    if _is_sequence(table):
        return []
    keys = [key for key, _ in table.pairs]
    # Arrays cannot be hashed, and Python takes the keys `true` and 1 for the same.
    hashable = all(type(key) in ATOMS or type(key) in (Call, RawTable) for key in keys)
    return {} if hashable and len(set(keys)) == len(keys) else Call(layout.TABLE)


def _is_sequence(table: RawTable) -> bool:
    count = len(table.pairs)
    in_range = all(type(key) is int and 1 <= key <= count for key, _ in table.pairs)
    return count > 0 and in_range and len({key for key, _ in table.pairs}) == count


def _fill(table: RawTable) -> None:
    form = table.settled
    pairs = [(settled(key), settled(value)) for key, value in table.pairs]
    if type(form) is dict:
        form.update(pairs)
    elif type(form) is list or _is_sequence(table):
        items = form if type(form) is list else form.items
        items += [value for _, value in sorted(pairs, key=lambda pair: pair[0])]
    else:
        form.entries = pairs
    table.pairs = []
