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
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

from tensorkeep.core import limits
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import MetaStorage, Storage
from tensorkeep.core.tensors.views import MOST_DIMS, AnyTensor, Composite, Shape, Tensor
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, Node, Table, Unsavable, parts
from tensorkeep.errors import LimitError, UnsavableError
from tensorkeep.pickling.containers import Containers, are_cheap_keys, hidden_method
from tensorkeep.pickling.interpret import ENCODE, GETATTR, NEW_WITH_KEYWORDS
from tensorkeep.pickling.torch_reading import TENSOR_FUNCTION, rebuild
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
_PARAMETER_FUNCTION, _HOOKS = rebuild("parameter"), Global("collections", "OrderedDict")
_TENSOR_END = pickle.EMPTY_TUPLE + pickle.REDUCE + pickle.TUPLE + pickle.REDUCE  # after `_HOOKS`
_PARAMETER_END = pickle.EMPTY_TUPLE + pickle.REDUCE + pickle.TUPLE3 + pickle.REDUCE
_PERSISTENT_END = pickle.TUPLE + pickle.BINPERSID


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


@lru_cache(maxsize=256)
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
    writer = _TreePickler(TensorSpelling(table), protocol)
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
    try:
        limits.check("records", len(pickled.storages) + _OTHER_RECORDS, "records")
    except LimitError as error:
        raise _past_a_limit(error) from None
    if not (keyed or table.others):
        return
    # Half of the pickle's share is left for its opcodes.
    size = len(pickled.data) // 2 + sum([storage.nbytes for storage in pickled.storages])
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
        containers.budget.spend_bytes(sum(copied))
    except LimitError as error:
        raise _past_a_limit(error) from None
    for node, keys in keyed:
        try:
            before = containers.budget.left
            containers.check_keys([], keys)
            # Objects are made from the tree one key at a time, which costs as much again.
            containers.budget.spend(before - containers.budget.left + 2 * len(keys))
        except LimitError as error:
            raise _Refused(node, LimitError(f"its keys would not load: {error.cause}")) from None


def _past_a_limit(error: LimitError) -> UnsavableError:
    advice = "Raise the limit with tensorkeep.limits, both to save it and to load it"
    return UnsavableError(f"the file would not load: {error.cause}", advice)


class _RawOpcode(bytes):
    """Among the nodes to be written, it stands for itself."""


_APPENDS, _SETITEMS = (_RawOpcode(pickle.APPENDS),), (_RawOpcode(pickle.SETITEMS),)
_SHORT_TUPLES = [
    *map(_RawOpcode, (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3))
]


class _Refused(Exception):  # noqa: N818
    """A node that cannot be saved, and the error that says why."""


class _TreePickler:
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
        self._templates: dict[Any, tuple[bytes, bytes]] = {}  # of tensors and of persistent ids

    def write(self, root: Node) -> Pickled:
        out, written, unshared = self._out, self._written, UNSHARED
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
                elif kind is _RawOpcode:
                    out.append(node)
                elif (key := node if kind is Global else id(node)) in written:
                    out.append(self._recall(key))
                elif steps := _BRANCHES.get(kind, _TreePickler._storage)(self, node):
                    stack.append(steps)
                    break
            else:
                stack.pop()
        out.append(pickle.STOP)
        if len(out) < _BATCH:
            return Pickled(b"".join(out), self._storages)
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
        """An ordinary tensor, with the opcodes of `_rebuilt` but in one step.

        Once all its names are in the memo, its bytes around the storage and the offset are a
        template for every later tensor of its kind.
        """
        storage, dtype, out, written = tensor.storage, tensor.dtype, self._out, self._written
        if tensor.attributes or tensor.quantizer or tensor.conj or tensor.neg or tensor.array:
            return self._rebuilt(tensor)
        if self._spelling.declared_dtypes.get(storage) is not dtype:
            return self._rebuilt(tensor)
        kind = (tensor.shape, tensor.strides, dtype, tensor.requires_grad, tensor.parameter)
        start = len(out)
        if template := self._templates.get(kind):
            before = template[0]
        elif tensor.fault():
            return self._rebuilt(tensor)
        else:
            names = (_PARAMETER_FUNCTION, TENSOR_FUNCTION, _HOOKS)[not tensor.parameter :]
            before, has_old_names = pickle.MARK, all(map(written.__contains__, names))
            if tensor.parameter:
                self._name(_PARAMETER_FUNCTION)
            self._name(TENSOR_FUNCTION)
        at = len(out)
        if written.setdefault(id(storage), at) == at:
            out.append(before + self._persistent_id(storage, dtype))
        else:
            out.append(before + self._recall(id(storage)))
        offset = spell_int(tensor.offset) if tensor.offset else _ZERO
        if template:
            written[id(tensor)] = at + 1
            out.append(offset + template[1])
            return None
        flag = pickle.NEWTRUE if tensor.requires_grad else pickle.NEWFALSE
        own_flag = pickle.NEWFALSE if tensor.parameter else flag
        out += offset, _spell_shape(tensor.shape) + _spell_shape(tensor.strides) + own_flag
        self._name(_HOOKS)
        if tensor.parameter:
            out.append(_TENSOR_END + flag)
            self._name(_HOOKS)
        self._emit(tensor, _PARAMETER_END if tensor.parameter else _TENSOR_END)
        if has_old_names:
            self._templates[kind] = b"".join(out[start:at]) + before, b"".join(out[at + 2 :])
        return None

    def _name(self, name: Global) -> None:
        if self._written.setdefault(name, at := len(self._out)) == at:
            self._out.append(spell_name(name))
        else:
            self._out.append(self._recall(name))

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
        if not (template := self._templates.get(kind)):
            slots, name = self._slots, self._spelling.storage_class(dtype)
            before = pickle.MARK + self._constant("storage") + self._constant(name)
            count = spell_int(storage.nbytes // dtype.itemsize if dtype else storage.nbytes)
            template = before, self._constant(storage.location) + count + _PERSISTENT_END
            if slots == self._slots:  # it is wholly in terms of the memo
                self._templates[kind] = template
        return b"%bX%c\0\0\0%b%b" % (template[0], len(key), key, template[1])

    def _constant(self, value: str | Global) -> bytes:
        """A name that most storages use, so that it gets a memo slot at once."""
        if value in self._written:
            return self._recall(value)
        made, self._written[value] = _spell_constant(value, self._slots)
        self._slots += 1
        return made


_BRANCHES: dict[type, Callable[[_TreePickler, Any], _Steps | None]] = {
    bytes: _TreePickler._bytes,
    Global: _TreePickler._global,
    tuple: _TreePickler._tuple,
    Unshared: _TreePickler._unshared_tuple,
    list: _TreePickler._list,
    dict: _TreePickler._dict,
    OrderedDict: _TreePickler._ordered_dict,
    set: _TreePickler._set,
    frozenset: _TreePickler._set,
    Call: _TreePickler._object,
    Tensor: _TreePickler._tensor,
    Composite: _TreePickler._rebuilt,
}


@lru_cache(maxsize=256)
def _spell_constant(value: str | Global, slot: int) -> tuple[bytes, bytes]:
    """With its PUT, and then its GET."""
    made = spell_text(value) if isinstance(value, str) else spell_name(value)
    return made + spell_put(slot), spell_get(slot)


_spell_count = lru_cache(maxsize=4096)(spell_int)  # shapes differ more often than their numbers do


def _spell_shape(numbers: Shape) -> bytes:
    values = b"".join(map(_spell_count, numbers))
    if len(numbers) < len(_SHORT_TUPLES):
        return values + _SHORT_TUPLES[len(numbers)]
    return pickle.MARK + values + pickle.TUPLE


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
