"""Decides which node a call in a pickle stands for.

Calls that make a container or a tensor become one. Every other call is only recorded.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensorkeep.core.limits import Budget
from tensorkeep.core.tree.nodes import SEQUENCES, Call, Global, How, Node, is_sequence
from tensorkeep.pickling import torch_reading
from tensorkeep.pickling.containers import Containers
from tensorkeep.pickling.torch_reading import RECORD_CALL, TENSOR_FUNCTION, as_rebuilt

Maker = Callable[..., Node]  # may return RECORD_CALL
NEW = Global("copyreg", "__newobj__")
NEW_WITH_KEYWORDS = Global("copyreg", "__newobj_ex__")
ENCODE = Global("_codecs", "encode")
GETATTR = Global("builtins", "getattr")
CONTAINERS = {
    Global(kind.__module__, kind.__name__): kind for kind in (*SEQUENCES, dict, OrderedDict)
}
_DILLS_TYPES = {
    kind.__name__
    for kind in (*SEQUENCES, dict, bool, bytearray, bytes, complex, float, int, range, slice, str)
}
# How libtorch tells its own reader the element types of containers, which Python has no use for.
_TYPE_TAGS = [
    Global("torch.jit._pickle", name)
    for name in (
        "restore_type_tag", "build_intlist", "build_doublelist", "build_boollist",
        "build_tensorlist",
    )
]  # fmt: skip
_LONGEST_KEY = 4096  # that is told apart by its spelling, which is compared at each use
_MOMENTS = {Global("datetime", name) for name in ("date", "time", "datetime")}


class Interpreter:
    def __init__(
        self,
        containers: Containers,
        budget: Budget,
        strings: Python2Strings | None = None,
        makers: Mapping[Global, Maker] | None = None,
    ) -> None:
        self._containers = containers
        self._budget = budget
        self._strings = strings or Python2Strings(None)
        self._makers = makers or {}
        self._depth = 0
        self.calls: list[Call] | None = None  # gets each recorded call, if it is set
        self._spells_bytes_as_text = False

    def call(self, callee: Node, how: How, args: Node, kwargs: Node = None) -> Node:
        if type(args) is not tuple or not (kwargs is None or type(kwargs) is dict):
            raise TypeError("the arguments of a call are not a tuple")
        self._budget.spend(2 + len(args) // 8)
        if type(callee) is Global:
            method = _METHODS.get(callee)
            maker = partial(method, self) if method else _MAKERS.get(callee)
            if not kwargs and (maker := self._makers.get(callee, maker)):
                if args and callee is not TENSOR_FUNCTION:
                    self._pay_for_copies(args)
                made = maker(*args)
                if made is not RECORD_CALL:
                    return made
        elif type(callee) is not Call:
            raise TypeError(f"a {type(callee).__name__} cannot be called")
        if how == "call" and (rebuilt := as_rebuilt(callee, args)):
            self._pay_for_copies(args)
            self._record(rebuilt)
            return rebuilt
        call = Call(callee, how, args, kwargs or None)
        self._strings.restore_arguments(call)
        self._record(call)
        may_be_array = type(callee) is Global and callee.name == "_frombuffer"
        return self._array_or(call) if may_be_array else call

    def set_state(self, call: Call, state: Node) -> Node:
        """What the call stands for with that state: itself, or a numpy array."""
        if type(call.state) is dict and type(state) is dict and state is not call.state:
            state = self._containers.make(dict, [*call.state.items(), *state.items()])
        call.state = state
        self._strings.restore_state(call)
        may_be_array = type(call.callee) is Global and call.callee.name == "_reconstruct"
        return self._array_or(call) if may_be_array else call

    def _array_or(self, call: Call) -> Node:
        from tensorkeep.pickling.numpy_arrays import as_array  # only for files that have arrays

        if array := as_array(call, as_text=self._spells_bytes_as_text):
            self._budget.spend_bytes(array.nbytes)  # many arrays may be made of the same bytes
        return array or call

    def _record(self, call: Call) -> None:
        if self.calls is not None:
            self.calls.append(call)

    def _pay_for_copies(self, args: tuple[Node, ...]) -> None:
        """Makers copy the lists and dicts that they find in a tuple, such as a tensor's state."""
        inner = (part for arg in args[:8] if type(arg) is tuple for part in arg[:8])
        self._budget.spend(sum(len(part) for part in inner if type(part) in (list, dict)) // 2)

    def _inner_call(self, callee: Node, args: Node, how: How = "call", kwargs: Node = None) -> Node:
        if self._depth > 8:
            raise ValueError("calls are wrapped in one another too deeply")
        self._depth += 1
        try:
            return self.call(callee, how, args, kwargs)
        finally:
            self._depth -= 1

    def _container(self, *args: Node, kind: type) -> Node:
        if not args:
            return self._containers.empty(kind)
        values = args[0]
        if len(args) > 1 or not (isinstance(values, dict) or is_sequence(values)):
            return RECORD_CALL
        self._budget.spend(len(values) // 2)
        if not issubclass(kind, dict):
            return self._containers.make(kind, list(values))
        pairs: list[Any] = list(values.items() if isinstance(values, dict) else values)
        if not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in pairs):
            return RECORD_CALL
        return self._containers.make(kind, self._strings.kept_apart(pairs))

    def _from_type(self, *args: Node) -> Node:
        return torch_reading.from_type(self._inner_call, *args)

    def _dills_array(self, *args: Node) -> Node:
        """numpy's own reduction, and then the attributes of a subclass."""
        if len(args) != 4 or args[3] or type(made := self._inner_call(*args[:2])) is not Call:
            return RECORD_CALL
        return self.set_state(made, args[2])

    def _attribute(self, *args: Node) -> Node:
        name = _nested_name(*args)
        if name is not RECORD_CALL and name not in (torch_reading.TO_CPU, torch_reading.TO_NUMPY):
            self._record(Call(GETATTR, args=args))  # any other unpickler would look it up
        return name

    def _encode(self, *args: Node) -> Node:
        """How protocols 0 to 2 spell bytes. Any other codec would be looked up by importing it."""
        if len(args) != 2 or type(args[0]) is not str or args[1] not in ("latin1", "latin-1"):
            return RECORD_CALL
        self._budget.spend_bytes(len(args[0]))
        self._spells_bytes_as_text = True
        return args[0].encode("latin-1")


def _dills_type(*args: Node) -> Node:
    name = args[0] if len(args) == 1 else None
    return Global("builtins", name) if type(name) is str and name in _DILLS_TYPES else RECORD_CALL


def _nested_name(*args: Node) -> Node:
    """How protocols 0 to 3 spell a class inside a class. It stays a name: nothing is looked up."""
    if len(args) != 2 or type(args[0]) is not Global or type(args[1]) is not str:
        return RECORD_CALL
    if len(args[0].name) + len(args[1]) > 1000 or not args[1].isidentifier():
        return RECORD_CALL
    return Global(args[0].module, f"{args[0].name}.{args[1]}")


_MAKERS: dict[Global, Maker] = {
    **dict.fromkeys(_TYPE_TAGS, lambda value, *_: value),
    **torch_reading.MAKERS,
    Global("dill._dill", "_load_type"): _dills_type,
    Global("builtins", "bytes"): lambda *args: RECORD_CALL if args else b"",
}
_METHODS: dict[Global, Maker] = {  # makers that take the interpreter first
    **{name: partial(Interpreter._container, kind=kind) for name, kind in CONTAINERS.items()},
    **dict.fromkeys(torch_reading.FROM_TYPE_OF_ANY_AGE, Interpreter._from_type),
    NEW: lambda self, cls, *args: self._inner_call(cls, args, "new"),
    NEW_WITH_KEYWORDS: lambda self, cls, args, kwargs: self._inner_call(cls, args, "new", kwargs),
    ENCODE: Interpreter._encode,
    GETATTR: Interpreter._attribute,
    Global("dill._dill", "_create_array"): Interpreter._dills_array,
}


class Python2Strings:
    """Python 2 had one type for text and for bytes. What receives a string tells which it was."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self._raw: dict[int, tuple[str, bytes]] = {}
        self._keys: dict[str, bytes] = {}  # how each was first spelled

    def decode(self, raw: bytes) -> str | bytes:
        if self._encoding == "bytes":
            return raw
        try:
            text = raw.decode(self._encoding or "utf-8")
        except UnicodeDecodeError:
            text = raw.decode("latin-1")  # loses nothing: encoding it again gives the bytes
        if self._raw.get(id(text), (text, raw))[1] != raw:  # Python has one object for each letter
            text = _escaped(raw)
        self._raw[id(text)] = (text, raw)
        return text

    def kept_apart(self, entries: list[Any]) -> list[Any]:
        """The entries, with distinct keys for different bytes that decode to the same text."""
        return [(self._as_key(key), value) for key, value in entries] if self._raw else entries

    def _as_key(self, key: Node) -> Node:
        text, raw = self._raw.get(id(key), ("", b""))
        if text.isascii() or len(text) > _LONGEST_KEY:
            return key
        is_first = self._keys.setdefault(text, raw) == raw
        return key if is_first else _escaped(raw)

    def restore_arguments(self, call: Call) -> None:
        if self._raw and type(call.callee) is Global:
            from tensorkeep.pickling.numpy_arrays import SCALAR

            if call.callee in SCALAR or call.callee in _MOMENTS:
                call.args = self._as_bytes(call.args, 1 if call.callee in SCALAR else 0)

    def restore_state(self, call: Call) -> None:
        if self._raw and type(call.state) is tuple:
            from tensorkeep.pickling.numpy_arrays import RECONSTRUCT, calls

            if calls(call, RECONSTRUCT):
                call.state = self._as_bytes(call.state, len(call.state) - 1)

    def _as_bytes(self, values: tuple[Node, ...], at: int) -> tuple[Node, ...]:
        if len(values) > 8 or not 0 <= at < len(values) or id(values[at]) not in self._raw:
            return values
        return (*values[:at], self._raw[id(values[at])][1], *values[at + 1 :])


def _escaped(raw: bytes) -> str:
    return raw.decode("ascii", "surrogateescape")
