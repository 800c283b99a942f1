"""Turns a tree into a pickle and a table of storages. How those travel is the caller's choice.

The C pickler cannot do this: it imports every class that it names, and a tree has only names.
The same tree gives the same bytes: sets are sorted, and text and small tuples are shared by value.
"""

from __future__ import annotations

import io
import marshal
import pickle
import struct
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from tensorkeep.core import limits
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import MetaStorage, Storage
from tensorkeep.core.tensors.views import MOST_DIMS, AnyTensor, Composite, Tensor
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, Node, Table, Unsavable, parts
from tensorkeep.errors import LimitError, UnsavableError
from tensorkeep.pickling.containers import Containers, are_cheap_keys, hidden_method
from tensorkeep.pickling.interpret import ENCODE, GETATTR, NEW_WITH_KEYWORDS
from tensorkeep.pickling.torch_writing import NO_HOOKS, TensorSpelling, Unshared

_SMALL_INTEGERS = [b"K%c" % value for value in range(256)]
_pack_short, _pack_int = struct.Struct("<cH").pack, struct.Struct("<ci").pack
_Steps = Iterator[Node]  # yields each node to be written at that point
_OTHER_RECORDS = 8  # of a zip, at most, besides those of its storages
_ONLY_TEXT = frozenset({str})
_BATCH = 1000
_ROWS = 250  # values at a time, so that one odd row slows only its neighbours
_FEW = 16  # values, for which batches would cost more than the values do
_ZERO = pickle.BININT1 + b"\0"


def spell_int(value: int) -> bytes:
    if 0 <= value < 1 << 8:
        return _SMALL_INTEGERS[value]
    if 0 <= value < 1 << 16:
        return _pack_short(b"M", value)
    if -(1 << 31) <= value < 1 << 31:
        return _pack_int(b"J", value)
    # libtorch reads exactly 8 bytes here, and no other length.
    size = max(8, (value + (value < 0)).bit_length() // 8 + 1)
    head = pickle.LONG1 + bytes([size]) if size < 256 else pickle.LONG4 + size.to_bytes(4, "little")
    return head + value.to_bytes(size, "little", signed=True)


def spell_numbers(values: list[Any]) -> bytes | None:
    """The opcodes of many floats or many integers at once, or None for any other values."""
    kinds = set(map(type, values))
    is_narrow = kinds == {int} and min(values) >= -(1 << 31) and max(values) < 1 << 31
    if len(values) < 4 or not (is_narrow or kinds == {float}):
        return None
    # Before them come PROTO 2 and MARK, and after them TUPLE, BINPUT 0 and STOP.
    return pickle.dumps(tuple(values), 2)[3:-4]


def spell_text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    size = len(data)
    return b"X%c\0\0\0%b" % (size, data) if size < 256 else _counted(pickle.BINUNICODE, data)


def spell_bytes(value: bytes) -> bytes:
    """From protocol 3 on."""
    return _counted(pickle.BINBYTES, value)


def spell_name(value: Global) -> bytes:
    return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()


def spell_put(slot: int) -> bytes:
    return b"q%c" % slot if slot < 256 else pickle.LONG_BINPUT + slot.to_bytes(4, "little")


def spell_get(slot: int) -> bytes:
    return b"h%c" % slot if slot < 256 else pickle.LONG_BINGET + slot.to_bytes(4, "little")


def _counted(opcode: bytes, data: bytes) -> bytes:
    if len(data) >> 32:
        raise UnsavableError(
            "a string, bytes or numpy array of 4 GiB or more does not fit in a pickle that stock "
            "torch reads",
            "Save it as a tensor",
        )
    return opcode + len(data).to_bytes(4, "little") + data


UNSHARED: dict[type, Callable[[Any], bytes]] = {
    type(None): {None: pickle.NONE}.__getitem__,
    bool: (pickle.NEWFALSE, pickle.NEWTRUE).__getitem__,
    int: spell_int,
    float: partial(struct.Struct(">cd").pack, pickle.BINFLOAT),
}


class Pickled(NamedTuple):
    data: bytes
    storages: list[Storage]  # the key of each is its index


def write_pickle(root: Node, table: Table | None = None, *, protocol: int = 2) -> Pickled:
    """What the reader would refuse is not written. `table`, if it is root's, saves a pass."""
    table = table or Table.of(root)
    writer = _Writer(TensorSpelling(table), protocol)
    try:
        pickled = writer.write(root)
        _check_limits(pickled, table, writer.keyed)
        return pickled
    except _Refused as refused:
        from tensorkeep.core.tree.paths import walk

        node, cause = refused.args
        path = next((visit.path for visit in walk(root) if visit.value is node), "")
        way_out = f"Remove it, or leave it out with drop={path!r}" if path else "Remove it"
        what = repr(path) if path else "part of the object"
        raise UnsavableError(f"{what} cannot be saved: {cause}", way_out) from cause


def _check_limits(
    pickled: Pickled, table: Table, keyed: list[tuple[Node, Collection[Node]]]
) -> None:
    """Spend what a load will on all that can cost more than its size in the file."""
    # Half of the pickle's share is left for its opcodes.
    size = len(pickled.data) // 2
    if keyed or table.others:
        size += sum([storage.nbytes for storage in pickled.storages])
    containers = Containers(limits.Budget(size))
    # Text is written once, but a constructor such as Path's copies it each time.
    copied = [
        len(argument)
        for call in table.others
        if type(call) is Call and type(call.callee) is Global
        if call.callee.module.partition(".")[0] in sys.stdlib_module_names
        for argument in call.args
        if type(argument) is str
    ]
    try:
        limits.check("records", len(pickled.storages) + _OTHER_RECORDS, "records")
        containers.budget.spend_bytes(sum(copied))
    except LimitError as error:
        advice = "Raise the limit with tensorkeep.limits, both to save it and to load it"
        raise UnsavableError(f"the file would not load: {error.cause}", advice) from None
    for node, keys in keyed:
        try:
            before = containers.budget.left
            containers.check_keys([], keys)
            # Objects are made from the tree one key at a time, which costs as much again.
            containers.budget.spend(before - containers.budget.left + 2 * len(keys))
        except LimitError as error:
            raise _Refused(node, LimitError(f"its keys would not load: {error.cause}")) from None


class _Opcode(bytes):
    """Among the nodes to be written, it stands for itself."""


_APPENDS, _SETITEMS = (_Opcode(pickle.APPENDS),), (_Opcode(pickle.SETITEMS),)
_SHORT_TUPLES = [*map(_Opcode, (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3))]


class _Refused(Exception):  # noqa: N818
    """A node that cannot be saved, and the error that says why."""


class _Writer:
    def __init__(self, spelling: TensorSpelling, protocol: int) -> None:
        self._spelling = spelling
        self._protocol = protocol
        self._out = [pickle.PROTO + bytes([protocol])]
        self._storages: list[Storage] = []
        self.keyed: list[tuple[Node, Collection[Node]]] = []  # containers whose keys cost to hash
        # Only what is met twice gets a memo slot: its PUT is then added to the bytes that made it.
        self._written: dict[Any, int | bytes] = {}  # an index into `_out`, or the GET
        self._slots = 0
        self._alive: list[Node] = []
        self._templates: dict[Any, tuple[bytes, bytes] | None] = {}
        self._id_templates: dict[Any, bytes] = {}

    def write(self, root: Node) -> Pickled:
        # Not an attribute, since a cycle through `self` would keep the whole tree alive.
        branches: dict[type, Callable[[Any], _Steps | None]] = {
            bytes: self._bytes,
            Global: self._global,
            tuple: self._tuple,
            Unshared: self._unshared_tuple,
            list: self._list,
            dict: self._dict,
            OrderedDict: self._ordered_dict,
            set: self._set,
            frozenset: self._set,
            Call: self._object,
            Tensor: self._tensor,
            Composite: self._rebuilt,
        }
        out, written, unshared, other = self._out, self._written, UNSHARED, self._storage
        stack: list[Iterator[Any]] = [iter((root,))]  # mypy cannot follow the dispatch on `kind`
        while stack:
            for node in stack[-1]:
                kind = type(node)
                if kind is str:
                    if (found := written.get(node)) is None:
                        written[node] = len(out)
                        out.append(spell_text(node))
                    else:
                        out.append(found if type(found) is bytes else self._recall(node))
                elif kind in unshared:
                    out.append(unshared[kind](node))
                elif kind is _Opcode:
                    out.append(node)
                elif (key := node if kind is Global else id(node)) in written:
                    out.append(self._recall(key))
                elif steps := branches.get(kind, other)(node):
                    stack.append(steps)
                    break
            else:
                stack.pop()
        out.append(pickle.STOP)
        file = io.BytesIO()
        file.writelines(out)  # `join` would need 80 more bytes for each piece
        return Pickled(file.getvalue(), self._storages)

    def _emit(self, node: Node, opcodes: bytes, key: Any = None) -> None:
        """Write the opcodes that leave `node` on the stack, and remember where they are."""
        self._written[id(node) if key is None else key] = len(self._out)
        self._out.append(opcodes)

    def _recall(self, key: Any) -> bytes:
        """The GET of something that was written before."""
        found = self._written[key]
        if isinstance(found, int):
            self._out[found] += spell_put(self._slots)
            found = self._written[key] = spell_get(self._slots)
            self._slots += 1
        return found

    def _finish(self, node: Node, opcodes: bytes) -> bool:
        """As `_emit`, unless a cycle through the node's own parts has written it meanwhile."""
        if id(node) in self._written:
            self._out.append(opcodes + pickle.POP + self._recall(id(node)))
            return False
        self._alive.append(node)  # it may be a tuple of our own making, whose id must stay its own
        self._emit(node, opcodes)
        return True

    def _bytes(self, value: bytes) -> _Steps:
        if self._protocol >= 3:
            self._emit(value, spell_bytes(value))
        else:
            yield ENCODE
            self._out.append(spell_text(value.decode("latin-1")))
            yield "latin1"
            self._emit(value, pickle.TUPLE2 + pickle.REDUCE)

    def _global(self, name: Global) -> _Steps:
        outer, _, inner = name.name.rpartition(".")
        if outer and self._protocol < 4:
            yield from (GETATTR, Global(name.module, outer), inner)
            self._emit(name, pickle.TUPLE2 + pickle.REDUCE, name)
        else:
            self._emit(name, spell_name(name), name)

    def _tuple(self, values: tuple[Any, ...]) -> _Steps | None:
        if len(values) > 64 or not ATOMS.issuperset(map(type, values)):
            return self._new_tuple(values, None)
        key = marshal.dumps(values, 2)  # by value, since Python shares these as it likes
        if key in self._written:
            self._out.append(self._recall(key))
            return None
        if 0 < len(values) < len(_SHORT_TUPLES) and bytes not in map(type, values):
            self._written[key] = len(self._out) + len(values)  # each value is one piece
            return iter((*values, _SHORT_TUPLES[len(values)]))
        return self._new_tuple(values, key)

    def _new_tuple(self, values: tuple[Node, ...], key: bytes | None) -> _Steps:
        yield from self._unshared_tuple(values)
        if key is None:
            self._finish(values, b"")
        elif values:
            self._emit(values, b"", key)

    def _unshared_tuple(self, values: tuple[Node, ...]) -> _Steps:
        short = len(values) < len(_SHORT_TUPLES)
        self._out.append(b"" if short else pickle.MARK)
        yield from values
        self._out.append(_SHORT_TUPLES[len(values)] if short else pickle.TUPLE)

    def _list(self, values: list[Node]) -> _Steps:
        self._emit(values, pickle.EMPTY_LIST)
        if 0 < len(values) < _FEW:
            self._out.append(pickle.MARK)
            return chain(values, _APPENDS)
        return self._batches(values, pickle.APPENDS)

    def _dict(self, mapping: dict[Node, Node]) -> _Steps:
        self._emit(mapping, pickle.EMPTY_DICT)
        if not _ONLY_TEXT.issuperset(map(type, mapping)):
            self._note_keys(mapping, mapping)
        if 0 < len(mapping) < _FEW:
            self._out.append(pickle.MARK)
            return chain(*mapping.items(), _SETITEMS)
        return self._batches(chain.from_iterable(mapping.items()), pickle.SETITEMS)

    def _ordered_dict(self, mapping: OrderedDict[Node, Node]) -> _Steps:
        state = vars(mapping) or None
        if state and (name := hidden_method(OrderedDict, state)):
            raise _Refused(mapping, TypeError(f"its attribute {name!r:.80} hides a method"))
        self._note_keys(mapping, mapping)
        return self._call(mapping, Call(NO_HOOKS.callee, entries=[*mapping.items()], state=state))

    def _set(self, values: set[Node] | frozenset[Node]) -> _Steps:
        name = Global("builtins", type(values).__name__)
        self._note_keys(values, values)
        # EMPTY_SET alone is one byte for a large object, of which a reader allows only so many.
        if type(values) is frozenset or self._protocol < 4 or not values:
            yield from self._call(values, Call(name, args=(sorted(values, key=_order),)))
        else:
            self._emit(values, pickle.EMPTY_SET)
            yield from self._batches(sorted(values, key=_order), pickle.ADDITEMS)

    def _note_keys(self, node: Node, keys: Collection[Node]) -> None:
        if not are_cheap_keys(keys):
            self.keyed.append((node, keys))

    def _batches(self, values: Iterable[Node], opcode: bytes) -> _Steps:
        def batches(rest: _Steps) -> Iterator[list[Node]]:
            while batch := list(islice(rest, 2 * _BATCH)):
                self._out.append(pickle.MARK)
                if numbers := spell_numbers(batch):
                    self._out.append(numbers)
                else:
                    for start in range(0, len(batch), _ROWS):
                        if not self._columns(rows := batch[start : start + _ROWS], width):
                            yield rows
                self._out.append(opcode)

        width = 2 if opcode == pickle.SETITEMS else 1
        return chain.from_iterable(batches(iter(values)))

    def _columns(self, values: list[Node], width: int) -> bool:
        """Write rows of `width` values each, if they are plain and alike."""
        if len(values) < _FEW:
            return False
        from tensorkeep.pickling.columns import Columns

        columns, out, written = Columns(self._written, UNSHARED), self._out, self._written
        if not all(columns.add(values[at::width]) for at in range(width)):
            return False
        start, step = len(out), len(columns.pieces)
        out += chain.from_iterable(zip(*columns.pieces, strict=True))
        for at, keys in columns.made.items():
            written.update(zip(keys, range(start + at, len(out), step), strict=True))
        places = (range(start + at, len(out), step) for at in columns.unspelled)
        for at in chain.from_iterable(zip(*places, strict=True)):
            value: Node = out[at]
            if type(value) is not str:
                out[at] = UNSHARED[type(value)](value)
            elif written.setdefault(value, at) == at:
                out[at] = spell_text(value)
            else:
                out[at] = self._recall(value)
        return True

    def _object(self, call: Call) -> _Steps:
        if call.entries:
            self._note_keys(call, [key for key, _ in call.entries])
        return (
            self._rebuilt(call) if call.how in ("subclass", "rebuilt") else self._call(call, call)
        )

    def _rebuilt(self, node: AnyTensor | Call) -> _Steps:
        if type(node) is Tensor and len(node.shape) > MOST_DIMS:
            raise _Refused(node, ValueError(f"it has more than {MOST_DIMS} dimensions"))
        if type(node) is Tensor and (fault := node.fault()):
            raise _Refused(node, ValueError(f"it would not load, since {fault}"))
        return self._call(node, self._spelling.call(node))

    def _call(self, node: Node, call: Call) -> _Steps:
        self._alive.append(call)  # its parts may be of our own making, and are known by their ids
        if call.kwargs:
            yield from (NEW_WITH_KEYWORDS, (call.callee, call.args, call.kwargs))
        else:
            yield call.callee
            yield from self._unshared_tuple(call.args)
        opcode = pickle.NEWOBJ if call.how == "new" and not call.kwargs else pickle.REDUCE
        if call is NO_HOOKS:
            self._out.append(opcode)
        elif self._finish(node, opcode):
            yield from self._batches(call.items, pickle.APPENDS)
            yield from self._batches(chain.from_iterable(call.entries), pickle.SETITEMS)
            if call.setter is not None:
                yield from (call.setter, node, call.state)
                self._out.append(pickle.TUPLE2 + pickle.REDUCE + pickle.POP)
            elif call.state is not None:
                yield call.state
                self._out.append(pickle.BUILD)
            for effect in call.effects:
                yield effect
                self._out.append(pickle.POP)

    def _tensor(self, tensor: Tensor) -> _Steps | None:
        """Most tensors differ from an earlier one only in their storage and offset.

        The second of a kind is written wholly in terms of the memo, so its bytes around those two
        can serve for all that follow.
        """
        storage, dtype, out, written = tensor.storage, tensor.dtype, self._out, self._written
        if tensor.attributes or tensor.quantizer or tensor.conj or tensor.neg or tensor.array:
            return self._rebuilt(tensor)
        if self._spelling.declared_dtypes.get(storage) is not dtype:
            return self._rebuilt(tensor)
        kind = (tensor.shape, tensor.strides, dtype, tensor.requires_grad, tensor.parameter)
        if not (template := self._templates.get(kind)):
            return self._make_template(tensor, kind)
        at, offset = len(out), spell_int(tensor.offset) if tensor.offset else _ZERO
        if written.setdefault(id(storage), at) == at:
            out.append(template[0] + self._persistent_id(storage, dtype))
        else:
            out.append(template[0] + self._recall(id(storage)))
        written[id(tensor)] = at + 1
        out.append(offset + template[1])
        return None

    def _make_template(self, tensor: Tensor, kind: Any) -> _Steps:
        start = len(self._out)
        yield from self._rebuilt(tensor)
        if kind in self._templates:
            pieces = self._out[start:]
            at = self._written[id(tensor.storage)]
            at = pieces.index(at) if isinstance(at, bytes) else at - start
            self._templates[kind] = b"".join(pieces[:at]), b"".join(pieces[at + 2 :])
        else:
            self._templates[kind] = None

    def _storage(self, storage: Storage | Unsavable) -> None:
        if isinstance(storage, Unsavable):
            raise _Refused(storage, storage.cause)
        if type(storage) is MetaStorage:
            raise _Refused(storage, TypeError("a meta storage can only be saved inside a tensor"))
        self._emit(storage, self._persistent_id(storage, self._spelling.declared_dtypes[storage]))

    def _persistent_id(self, storage: Storage, dtype: DType | None) -> bytes:
        """Memoising its result keeps sharing where stock's own files lose it, as in libtorch."""
        key = b"%d" % len(self._storages)
        self._storages.append(storage)
        kind = (dtype, storage.location, storage.nbytes)
        if template := self._id_templates.get(kind):
            return template % (len(key), key)
        first = self._id_template(storage, dtype)
        self._id_templates[kind] = self._id_template(storage, dtype)  # now in terms of the memo
        return first % (len(key), key)

    def _id_template(self, storage: Storage, dtype: DType | None) -> bytes:
        """A format that takes the key's length and the key."""
        count = spell_int(storage.nbytes // dtype.itemsize if dtype else storage.nbytes)
        before = self._constant("storage") + self._constant(self._spelling.storage_class(dtype))
        after = self._constant(storage.location) + count
        escaped = (part.replace(b"%", b"%%") for part in (before, after))
        return pickle.MARK + b"X%c\0\0\0%b".join(escaped) + pickle.TUPLE + pickle.BINPERSID

    def _constant(self, value: str | Global) -> bytes:
        """A name that most storages use, so that it gets a memo slot at once."""
        if value in self._written:
            return self._recall(value)
        made = spell_text(value) if isinstance(value, str) else spell_name(value)
        self._written[value] = spell_get(self._slots)
        self._slots += 1
        return made + spell_put(self._slots - 1)


def _order(node: Node) -> tuple[str, Any]:
    """An order for the members of a set that does not depend on the process's hash seed."""
    return type(node).__name__, _fingerprint(node, 4)


def _fingerprint(node: Node, depth: int) -> str:
    if type(node) is int:
        return hex(node)
    if type(node) in ATOMS or type(node) is Global:
        return repr(node)
    inside = (_fingerprint(part, depth - 1) for part in islice(parts(node), 16 if depth else 0))
    return ",".join(sorted(inside) if type(node) in (set, frozenset) else inside)
