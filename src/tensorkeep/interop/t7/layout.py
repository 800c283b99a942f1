"""What the reader and the writer agree on: tags, class names, and how a tree spells Lua.

An object of a Torch class is a `Call` made with "new". Lua's own values that Python has no match
for are made with "call", so that no class in a file can pass for one of them.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorkeep.core.tensors.dtypes import BY_STORAGE_CLASS, DType
from tensorkeep.core.tree.nodes import Global


class Tag:
    NIL, NUMBER, STRING, TABLE, OBJECT, BOOLEAN = range(6)
    UNINDEXED_FUNCTION, LEGACY_FUNCTION, FUNCTION = range(6, 9)


TABLE = Global("lua", "table")  # one that a list or dict cannot stand for
FUNCTION = Global("lua", "function")  # its upvalues have names and values
LEGACY_FUNCTION = Global("lua", "legacy_function")  # its upvalues are bare values
VEC, HASH = Global("tds", "Vec"), Global("tds", "Hash")
VERSION = "__version"  # in a Call's kwargs, unless it is the usual one
EXACT = 1 << 53  # a Lua number holds every integer up to this


def usual_version(name: Global) -> int:
    return 0 if name in (VEC, HASH) else 1


class Elements(NamedTuple):
    """What a family of tensor and storage classes holds, and where."""

    dtype: DType
    location: str


_TYPES = ("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double")
_FLOAT = BY_STORAGE_CLASS["Float"]
# By what comes before "Tensor" or "Storage" in the name of the class.
FAMILIES = {
    "torch.": Elements(BY_STORAGE_CLASS["Double"], "cpu"),  # before there were other types
    **{f"torch.{name}": Elements(BY_STORAGE_CLASS[name], "cpu") for name in _TYPES},
    **{f"torch.Cuda{name}": Elements(BY_STORAGE_CLASS[name], "cuda:0") for name in _TYPES},
    "torch.Cuda": Elements(_FLOAT, "cuda:0"),
    "torch.Cl": Elements(_FLOAT, "opencl:0"),
}
# Of two names for the same elements, the later is the one that Torch7 itself writes.
FAMILY_NAMES = {elements: name for name, elements in FAMILIES.items()}
