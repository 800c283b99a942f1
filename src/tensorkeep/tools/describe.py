"""A few words for each kind of node, worked out without numpy, torch or the node's class."""

from __future__ import annotations

import struct
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.nodes import ATOMS, SEQUENCES, Call, Global, Node, is_array, is_sequence
from tensorkeep.pickling.numpy_arrays import NDARRAY, RECONSTRUCT, SCALAR, Described, calls

Texts = dict[tuple[int, int], str | None]  # by a node's id and the depth left
_LONGEST = 60
_MOST_INLINE = 8
_NUMPY_CODES = {
    f"{kind}{struct.calcsize('<' + code)}": code
    for kind, codes in {"f": "efd", "i": "bhiq", "u": "BHIQ", "b": "?"}.items()
    for code in codes
}
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}


def tensor_text(tensor: AnyTensor | Storage) -> str:
    if isinstance(tensor, Storage):
        return f"storage of {tensor.dtype or 'bytes'}"
    notes = [note for note in (tensor.layout, tensor.device) if note not in ("strided", "cpu")]
    text = " ".join([f"{tensor.dtype}{list(tensor.shape)}", *map(shortened, notes)])
    return f"numpy {text}" if is_array(tensor) else text


def value_text(node: Node, known: Texts | None = None, depth: int = 2) -> str | None:
    """All that is worth saying of a plain value, or None if `node` has contents to list.

    A long list may be shared by very many objects, so pass the same `known` for all of one tree.
    """
    known = {} if known is None else known
    if (key := (id(node), depth)) not in known:
        known[key] = _value_text(node, known, depth)
    return known[key]


def _value_text(node: Node, known: Texts, depth: int) -> str | None:
    kind = type(node)
    if kind in ATOMS:
        return _atom_text(node)
    if kind is Global:
        return shortened(str(node))
    if isinstance(node, dict):
        return None if node else "{}"
    if is_sequence(node):
        if len(node) > _MOST_INLINE and ATOMS.issuperset(map(type, node)):
            return f"{kind.__name__} of {len(node):,} values"
        inner = _inline(node, known, depth)
        return None if inner is None else inner.join(_BRACKETS[kind])
    if type(node) is not Call:
        return None
    if text := numpy_text(node):
        return text
    if node.items or node.entries or node.kwargs or node.state is not None:
        return None
    if node.name.startswith("pathlib.") and all(type(step) is str for step in node.args):
        return f"Path({_atom_text('/'.join(map(str, node.args)).replace('//', '/', 1))})"
    inner = _inline(node.args, known, depth)
    return None if inner is None else f"{shortened(node.name)}({inner})"


def object_text(value: Any) -> str:
    """As `value_text`, but also for a value that was built from its node, such as a date."""
    if type(value) in ATOMS or type(value) in SEQUENCES or type(value) is Global:
        return value_text(value) or kind_text(value)
    return shortened(" ".join(repr(value).split()), 80)


def numpy_text(node: Node) -> str | None:
    """For a numpy scalar, or an array that is no tensor and holds no objects."""
    if type(node) is not Call or not node.name.startswith("numpy."):
        return None
    with suppress(TypeError, ValueError, LookupError, AttributeError, struct.error):
        args: Any = node.args  # what has another form than numpy's fails, and is suppressed
        state: Any = node.state
        if calls(node, SCALAR):
            dtype, data = args
            order = ">" if dtype.state[1] == ">" else "<"
            raw = data.encode("latin1") if type(data) is str else data
            return f"{struct.unpack(order + _NUMPY_CODES[_code(dtype)], raw)[0]:.9g}"
        if described := Described.of(node):
            return shortened(f"numpy {described.descr!s:.40}{list(described.shape[:16])}")
        if calls(node, RECONSTRUCT):
            shape, dtype, _, data = state[-4:]
        else:
            data, dtype, shape, _ = args
        if type(data) is not list and all(type(n) is int and 0 <= n < 1 << 63 for n in shape):
            code = _code(dtype)
            name = f"{_NUMPY_KINDS[code[0]]}{int(code[1:]) * 8}" if code[0] in "fiuc" else code
            return shortened(f"numpy {'bool' if code == 'b1' else name}{list(shape[:16])}")
    return None


def kind_text(node: Node) -> str:
    """What sort of container or object `node` is."""
    if type(node) is not Call:
        return type(node).__name__
    if calls(node, RECONSTRUCT) and node.args[:1] == (NDARRAY,):
        return "numpy array"
    if node.name.startswith("torch.nn.modules."):
        return shortened(f"torch.nn.{node.name.rpartition('.')[2]}")
    return shortened(node.name)


def shortened(text: str, most: int = _LONGEST) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def _code(dtype: Call) -> str:
    if type(code := dtype.args[0]) is not str:
        raise TypeError("not a type code")
    return code[:16]


def _atom_text(atom: Node) -> str:
    if type(atom) is bytes and len(atom) > 16:
        return f"{atom[:12]!r}... ({len(atom):,} bytes)"
    if type(atom) is str and len(atom) > _LONGEST:
        return f"{atom[: _LONGEST - 20]!r}... ({len(atom):,} characters)"
    if type(atom) is int and atom.bit_length() > 256:
        return f"an integer of {atom.bit_length():,} bits"
    return repr(atom)


def _inline(values: Collection[Node], known: Texts, depth: int) -> str | None:
    if len(values) > _MOST_INLINE or (values and not depth):
        return None
    texts = []
    for value in values:
        if (text := value_text(value, known, depth - 1)) is None:
            return None
        texts.append(text)
    return shortened(", ".join(texts))
