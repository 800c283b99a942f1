"""Turns a pickle into a tree. It imports nothing, and calls nothing that the pickle names.

The C unpickler cannot be made to do this: it allocates whatever a file declares, hashes whatever
a file nests, and applies state to whatever `find_class` returns.
"""

from __future__ import annotations

import _compat_pickle
import copyreg
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, How, Node, nodes
from tensorkeep.errors import FormatError, ProgramError
from tensorkeep.pickling import effects, torch_reading
from tensorkeep.pickling.containers import Containers
from tensorkeep.pickling.interpret import Interpreter, Maker
from tensorkeep.pickling.runs import Runs
from tensorkeep.pickling.scanner import OPCODES_AT_ONCE, Fetch, Scanner
from tensorkeep.pickling.shortcut import TENSOR_FUNCTION, read_tensors
from tensorkeep.pickling.strings import Python2Strings
from tensorkeep.pickling.trusted import read_if_plain


@dataclass
class Transcript:
    """All that some pickles do, for judging them. A tree has only what they keep."""

    pickles: list[bytes] = field(default_factory=list)
    trees: list[Node] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # but those that make containers and tensors


@dataclass
class Reading:
    """What the pickles of one file share, and what they were found to hold besides their trees."""

    budget: Budget
    encoding: str | None = None  # of Python 2 strings; None works it out
    trusted: bool = False  # whether the caller would let the file run, and wants only its value
    plain: Node = None  # the tree of a trusted pickle, if it turned out to be that value already
    torchscript: bool = False  # whether to accept that dialect's departures from pickle
    names: set[Global] = field(default_factory=set)  # every one that was mentioned
    protocol: int = 0
    side_effects: list[Call] = field(default_factory=list)  # calls that no tree holds
    transcript: Transcript | None = None  # is filled if it is given


def read_pickle(
    data: bytes,
    reading: Reading,
    persistent: Callable[[Any], Node] | None = None,
    *,
    fetch: Fetch | None = None,
    makers: Mapping[Global, Maker] | None = None,
) -> tuple[Node, int]:
    """The tree of the pickle that `data` begins, and its length. `fetch` continues `data`."""
    if reading.trusted and not (fetch or reading.encoding) and (found := read_if_plain(data)):
        reading.plain = found[0]
        return found
    reader = _Reader(data, fetch, reading, persistent, makers or {})
    reader.scan(reading.budget)
    if reading.transcript:
        reading.transcript.pickles.append(reader.data[: reader.position])
        reading.transcript.trees.append(reader.result)
    return reader.result, reader.position


class _Reader(Scanner):
    result: Node

    def __init__(
        self,
        data: bytes,
        fetch: Fetch | None,
        reading: Reading,
        persistent: Callable[[Any], Node] | None,
        makers: Mapping[Global, Maker],
    ) -> None:
        super().__init__(data, fetch)
        self._reading = reading
        self._persistent = persistent or _no_storages
        self._spend = reading.budget.spend
        self._containers = Containers(reading.budget)
        self._strings = Python2Strings(reading.encoding)
        self._interpreter = Interpreter(self._containers, reading.budget, self._strings, makers)
        self._interpreter.calls = reading.transcript.calls if reading.transcript else None
        self._stack: list[Node] = []
        self._marks: list[int] = []
        self._memo: dict[bytes | None, Node] = {None: None}  # None takes the shortcut's non-slots
        self._names: dict[tuple[str, str], Global] = {}
        self._discarded: list[Node] = []
        self._protocol = 0
        self._runs: Runs | None = Runs(self._stack, self._memo, reading.budget)
        self.do_push = self._stack.append

    def read_ahead(self) -> int:
        if self._runs is None:
            return OPCODES_AT_ONCE
        self.position = self._runs.read_from(self.data, self.position)
        return 1 if self._runs.may_be_near() else OPCODES_AT_ONCE

    # The stack

    def do_protocol(self, version: int) -> None:
        if version > 5:
            raise ValueError(f"there is no protocol {version}")
        self._protocol = version
        self._reading.protocol = max(version, self._reading.protocol)

    def do_ignore(self, _: object) -> None:
        pass

    def do_stop(self, _: None) -> bool:
        self.result = self._stack.pop()
        if dropped := [node for node in nodes(self._discarded + self._stack) if type(node) is Call]:
            kept = set(map(id, nodes(self.result)))
            self._reading.side_effects += [call for call in dropped if id(call) not in kept]
        return True

    def do_mark(self, _: None) -> None:
        if self._stack and self._stack[-1] is TENSOR_FUNCTION:
            count, end = read_tensors(
                self.data, self.position - 1, self._stack, self._memo, self._persistent
            )
            if count:
                self.position = end
                self._spend(6 * count)
                return
        self._marks.append(len(self._stack))

    def do_pop(self, _: None) -> None:
        if self._marks and self._marks[-1] == len(self._stack):
            self._marks.pop()
            return
        top = self._stack.pop()
        if type(top) is Call and self._is_state_setter(top):
            top.args[0].setter, top.args[0].state = top.callee, top.args[1]
        elif type(top) is Call and self._top_is_a_call() and effects.is_completion(top):
            self._spend(len(self._stack[-1].effects) // 8)
            self._stack[-1].effects += (top,)
        elif not self.data.startswith((b"g", b"h", b"j"), self.position):
            # Followed by a GET, it is the pickler's own second copy of an object in a cycle.
            self._discarded.append(top)

    def do_pop_marked(self, _: None) -> None:
        self._discarded += self._take(None)

    def do_duplicate(self, _: None) -> None:
        self._stack.append(self._stack[-1])

    def do_put(self, slot: bytes) -> None:
        self._memo[slot] = self._stack[-1]

    def do_put_next(self, _: None) -> None:
        self._memo[(len(self._memo) - 1).to_bytes(4, "little")] = self._stack[-1]

    def do_get(self, slot: bytes) -> None:
        self._stack.append(self._memo[slot])

    # Values and containers

    def do_push_text(self, raw: bytes | memoryview) -> None:
        try:
            self._stack.append(str(raw, "utf-8", "surrogatepass"))
        except UnicodeDecodeError:
            if not self._reading.torchscript:
                raise
            self._stack.append(bytes(raw))  # a C++ string may hold any bytes

    def do_push_bytearray(self, data: bytes) -> None:
        self._stack.append(Call(self._global("builtins", "bytearray"), args=(data,)))

    def do_push_python2_string(self, raw: bytes) -> None:
        self._runs = None  # they would not keep two spellings of one key apart
        self._stack.append(self._strings.decode(raw))

    def do_push_empty(self, kind: type) -> None:
        self._stack.append(self._containers.empty(kind))

    def do_tuple_of_last(self, count: int) -> None:
        self._spend(1)
        self._stack.append(tuple(self._take(count)))

    def do_collect(self, kind: type) -> None:
        values = self._take(None)
        values = self._strings.kept_apart(_pairs(values)) if kind is dict else values
        self._stack.append(self._containers.make(kind, values))

    def do_add_items(self, count: int | None) -> None:
        items = self._take(count)
        target = self._target()
        if type(target) is Call:
            target.items += items
        else:
            self._containers.add_items(target, items)

    def do_add_entries(self, count: int | None) -> None:
        entries = self._strings.kept_apart(_pairs(self._take(count)))
        target = self._target()
        if type(target) is Call:
            target.entries += entries
        elif type(target) is dict and self.data.startswith(b"0", self.position):  # then POP
            self._add_late_entries(target, entries)
        else:
            self._containers.add_entries(target, entries)

    # Objects

    def do_name(self, module: str) -> None:
        self._stack.append(self._global(module, self.line().decode()))

    def do_name_from_stack(self, _: None) -> None:
        module, name = self._take(2)
        for text in (module, name):
            if type(text) is not str or len(text) > _LONGEST_NAME or "\n" in text:
                raise ValueError("a class name is not a line of text")
        self._stack.append(self._global(module, name))

    def do_reduce(self, how: How) -> None:
        args = self._stack.pop()
        if self._reading.torchscript and type(args) is not tuple:
            args = (args,)  # it gives an enum its bare value
        self._stack[-1] = self._interpreter.call(self._stack[-1], how, args)

    def do_new_with_keywords(self, _: None) -> None:
        callee, args, kwargs = self._take(3)
        self._stack.append(self._interpreter.call(callee, "new", args, kwargs))

    def do_instance_of_name(self, module: str) -> None:
        self._instantiate(self._global(module, self.line().decode()), self._take(None))

    def do_instance(self, _: None) -> None:
        callee, *args = self._take(None)
        self._instantiate(callee, args)

    def do_build(self, _: None) -> None:
        state = self._stack.pop()
        target = self._target()
        if type(target) is Call:
            if (made := self._interpreter.set_state(target, state)) is not target:
                self._replace_top(made)
        elif type(target) is Tensor and not target.array:
            torch_reading.set_tensor_state(target, state)
        elif type(target) is OrderedDict:
            self._containers.set_attributes(target, state)
        else:
            raise TypeError(f"a {type(target).__name__} takes no state")

    def do_persistent(self, key: Any) -> None:
        self._stack.append(self._persistent(key))

    def do_persistent_from_stack(self, _: None) -> None:
        self._stack[-1] = self._persistent(self._stack[-1])

    def do_extension(self, code: int) -> None:
        registered = vars(copyreg)["_inverted_registry"].get(code)
        if registered is None:
            raise FormatError(
                f"the pickle names a class by code {code}", "Register it with copyreg"
            )
        self._stack.append(self._global(*registered))

    def do_out_of_band(self, _: None) -> None:
        raise FormatError("the pickle's buffers were sent out of band, and are not in the file")

    def _take(self, count: int | None) -> list[Node]:
        """Pop `count` values, or with None all since the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        if not 0 <= start <= len(self._stack):
            raise IndexError
        values = self._stack[start:]
        del self._stack[start:]
        return values

    def _replace_top(self, node: Node) -> None:
        """An array is known for one only from its state, by when the memo has the bare call."""
        old, self._stack[-1] = self._stack[-1], node
        for slot in islice(reversed(self._memo), _SLOTS_OF_AN_ARRAY):
            if self._memo[slot] is old:
                self._memo[slot] = node
                return

    def _target(self) -> Node:
        target = self._stack[-1]
        if type(target) is Global:
            raise ProgramError(
                f"the pickle tries to modify {target}, which is not its own",
                "Only if you trust the file, load it with weights_only=False",
            )
        return target

    def _global(self, module: str, name: str) -> Global:
        found = self._names.get((module, name))
        if found is None:
            self._spend(2 + len(module + name) // 64)
            found = Global(*_modern(module, name)) if self._protocol < 3 else Global(module, name)
            found = self._names[module, name] = _SINGLETONS.get(found, found)
            self._reading.names.add(found)
        return found

    def _instantiate(self, callee: Node, args: list[Node]) -> None:
        self._stack.append(self._interpreter.call(callee, "call" if args else "new", tuple(args)))

    def _top_is_a_call(self) -> bool:
        return bool(self._stack) and type(self._stack[-1]) is Call

    def _add_late_entries(self, target: dict[Node, Node], entries: list[Any]) -> None:
        if len(self._stack) > 1 and type(self._stack[-2]) is Call:
            self._stack[-1] = effects.late_entries(target, self._containers.make(dict, entries))
        else:
            self._containers.add_entries(target, entries)

    def _is_state_setter(self, call: Call) -> bool:
        target = self._stack[-1] if self._stack else None
        return (
            type(target) is Call
            and target.state is None
            and len(call.args) == 2
            and call.args[0] is target
            and call.how == "call"
        )


_LONGEST_NAME = 1000
_SLOTS_OF_AN_ARRAY = 32  # at most, from its call to the end of its state
_SINGLETONS = {TENSOR_FUNCTION: TENSOR_FUNCTION}


def _modern(module: str, name: str) -> tuple[str, str]:
    """Python 3's name for what protocols 0 to 2 call by Python 2's."""
    if (module, name) in _compat_pickle.NAME_MAPPING:
        return _compat_pickle.NAME_MAPPING[module, name]
    return _compat_pickle.IMPORT_MAPPING.get(module, module), name


def _pairs(values: list[Node]) -> list[tuple[Node, Node]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _no_storages(key: Any) -> Node:
    shown = key if type(key) in ATOMS else "a storage"
    raise FormatError(
        f"the pickle refers to {shown!s:.80}, which is kept outside it",
        "If it was unpacked from a checkpoint, open the whole checkpoint",
    )
