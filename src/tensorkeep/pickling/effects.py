"""Calls by which a pickle completes an object that it has just made.

dill saves a class or a function by value. Since those refer to themselves, it first makes one, and
then sets what was missing, with calls whose results it discards. They stay with the object, as its
`effects`, so that a rewritten file makes them too.
"""

from __future__ import annotations

from tensorkeep.core.tree.nodes import Call, Global, Node

_SETATTR = Global("builtins", "setattr")
_GETATTR = Global("builtins", "getattr")
_UPDATE = Global("builtins", "dict.update")


def is_completion(call: Call) -> bool:
    """Whether it only changes something that the pickle itself has made."""
    if call.how != "call" or call.state is not None or call.items or call.entries:
        return False
    if call.callee == _UPDATE:
        return len(call.args) == 2 and type(call.args[0]) is dict
    return len(call.args) == 3 and type(call.args[0]) is Call and _is_setattr(call.callee)


def late_entries(mapping: dict[Node, Node], entries: dict[Node, Node]) -> Call:
    """A function's globals may hold its own class, so they cannot be among its arguments."""
    return Call(_UPDATE, args=(mapping, entries))


def _is_setattr(callee: Node) -> bool:
    """dill asks for a function of its own, with the builtin one as the default."""
    if type(callee) is Call and callee.callee == _GETATTR and len(callee.args) == 3:
        return bool(callee.args[1] == "_setattr" and callee.args[2] == _SETATTR)
    return bool(callee == _SETATTR)
