"""Turns a pickle into a tree. It imports nothing, and calls nothing that the pickle names.

The C unpickler cannot be made to do this: it allocates whatever a file declares, hashes whatever
a file nests, and applies state to whatever `find_class` returns.
"""

from __future__ import annotations

import _compat_pickle
import copyreg
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, How, Node, expect_dict, nodes
from tensorkeep.errors import FormatError, ProgramError
from tensorkeep.pickling import torch_reading
from tensorkeep.pickling.containers import Containers
from tensorkeep.pickling.interpret import GETATTR, Interpreter, Maker, Python2Strings
from tensorkeep.pickling.scanner import OPCODES_AT_ONCE, Fetch, Scanner
from tensorkeep.pickling.torch_reading import TENSOR_FUNCTION

if TYPE_CHECKING:
    from tensorkeep.pickling.runs import Runs

_RUNS_PAY_FROM = 1 << 16  # bytes of pickle, which repay the compiling of their patterns
_LONGEST_NAME = 1000
_SLOTS_OF_AN_ARRAY = 32  # at most, from its call to the end of its state
_SETATTR = Global("builtins", "setattr")
_UPDATE = Global("builtins", "dict.update")
_HOOKS = Global("collections", "OrderedDict")
_MOST_TENSORS_AT_ONCE = 1000
_SEARCH_PAYS_FROM, _MOST_GETS = 4096, 1 << 18  # for `_recalled_slots`
# The opcodes of an ordinary tensor, for `read_tensors`.
_GET = rb"h.|j...."
_INT = rb"(?:K.|M..|J....)"
_TUPLE = rb"(\(?%b{0,64}[)\x85-\x87t])" % _INT  # `_ints` checks that its two ends agree
_SPELLED_NAMES = (
    *(rb"X\x07\0\0\0storage", rb"ctorch\n\w{1,20}\n"),
    *(rb"X(?:\x03\0\0\0cpu|\x06\0\0\0cuda:\d)", rb"ccollections\nOrderedDict\n"),
)
_NO_PUTS = (None,) * 8
_INTS = re.compile(_INT, re.DOTALL)
_WIDE: dict[Any, Any] = {None: None} | {bytes([n]): bytes([n, 0, 0, 0]) for n in range(256)}


@dataclass
class Transcript:
    """Every call that some pickles make, for `verify --safe`. A tree lacks the discarded ones."""

    pickles: list[bytes] = field(default_factory=list)
    trees: list[Node] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # except those that make containers and tensors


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
    if reading.trusted and not (fetch or reading.encoding):
        from tensorkeep.pickling.runs import read_if_plain

        if found := read_if_plain(data):
            reading.plain = found[0]
            return found
    reader = _TreeUnpickler(data, fetch, reading, persistent, makers or {})
    reader.scan(reading.budget)
    if reading.transcript:
        reading.transcript.pickles.append(reader.data[: reader.position])
        reading.transcript.trees.append(reader.result)
    return reader.result, reader.position


class _TreeUnpickler(Scanner):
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
        self._memo: dict[bytes | None, Node] = {None: None}  # where `read_tensors` found no PUT
        self._recalled = None if fetch else _recalled_slots(data)  # other slots may stay empty
        self._names: dict[tuple[str, str], Global] = {}
        self._discarded: list[Node] = []
        self._protocol = 0
        self._runs: Runs | None = None
        self._has_python2_strings = False
        self.do_push = self._stack.append

    def read_ahead(self) -> int:
        # A run would not keep two of Python 2's spellings of one key apart.
        if len(self.data) < _RUNS_PAY_FROM or self._has_python2_strings:
            return OPCODES_AT_ONCE
        if self._runs is None:
            from tensorkeep.pickling.runs import Runs

            self._runs = Runs(self._stack, self._memo, self._reading.budget)
        self.position = self._runs.read_from(self.data, self.position)
        return 1 if self._runs.should_retry() else OPCODES_AT_ONCE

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
        rest = self._discarded + self._stack
        if rest and (dropped := [node for node in nodes(rest) if type(node) is Call]):
            kept = set(map(id, nodes(self.result)))
            self._reading.side_effects += [call for call in dropped if id(call) not in kept]
        return True

    def do_mark(self, _: None) -> None:
        if self._stack and self._stack[-1] is TENSOR_FUNCTION:
            state = self._stack, self._memo, self._recalled, self._persistent, self._reading
            count, end = read_tensors(self.data, self.position - 1, *state)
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
        below = self._stack[-1] if self._stack else None
        if type(top) is Call and type(below) is Call and _is_state_setter(top, below):
            below.setter, below.state = top.callee, top.args[1]
        elif type(top) is Call and type(below) is Call and _is_completion(top):
            self._spend(len(below.effects) // 8)
            below.effects += (top,)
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
        if self._recalled is not None:  # the next slot is not known, but no pickler does this
            raise ValueError("it fills its memo in the ways of two protocols")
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
        self._has_python2_strings = True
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
        self._stack.append(self._global(str(module), str(name)))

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
        """A call turns out to be an array only from its state, so its memo slot is updated too."""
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
            found = self._names[module, name] = _named(module, name, self._protocol < 3)
            self._reading.names.add(found)
        return found

    def _instantiate(self, callee: Node, args: list[Node]) -> None:
        self._stack.append(self._interpreter.call(callee, "call" if args else "new", tuple(args)))

    def _add_late_entries(self, target: dict[Node, Node], entries: list[Any]) -> None:
        if len(self._stack) > 1 and type(self._stack[-2]) is Call:
            late = expect_dict(self._containers.make(dict, entries))
            self._stack[-1] = _late_entries(target, late)
        else:
            self._containers.add_entries(target, entries)


def _named(module: str, name: str, is_old: bool) -> Global:
    """Protocols 0 to 2 call things by their names in Python 2."""
    if is_old:
        renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
    return TENSOR_FUNCTION if (module, name) == TENSOR_FUNCTION else Global(module, name)


def _pairs(values: list[Node]) -> list[tuple[Node, Node]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _no_storages(key: Any) -> Node:
    shown = key if type(key) in ATOMS else "a storage"
    raise FormatError(
        f"the pickle refers to {shown!s:.80}, which is kept outside it",
        "If it was unpacked from a checkpoint, open the whole checkpoint",
    )


def _is_state_setter(call: Call, target: Call) -> bool:
    is_of_target = len(call.args) == 2 and call.args[0] is target
    return is_of_target and target.state is None and call.how == "call"


def _is_completion(call: Call) -> bool:
    """Whether it only changes something that the pickle itself has made.

    dill saves a class or a function by value: it makes one, and then sets what was missing, with
    calls whose results it discards. They become the object's `effects`, which a rewrite keeps.
    """
    if call.how != "call" or call.state is not None or call.items or call.entries:
        return False
    if call.callee == _UPDATE:
        return len(call.args) == 2 and type(call.args[0]) is dict
    return len(call.args) == 3 and type(call.args[0]) is Call and _is_setattr(call.callee)


def _late_entries(mapping: dict[Node, Node], entries: dict[Node, Node]) -> Call:
    """A function's globals may hold its own class, so they cannot be among its arguments."""
    return Call(_UPDATE, args=(mapping, entries))


def _is_setattr(callee: Node) -> bool:
    """dill asks for a function of its own, with the builtin one as the default."""
    if type(callee) is Call and callee.callee == GETATTR and len(callee.args) == 3:
        return bool(callee.args[1] == "_setattr" and callee.args[2] == _SETATTR)
    return bool(callee == _SETATTR)


def _recalled_slots(data: bytes) -> set[bytes] | None:
    """Every slot that a GET could name, in a pickle of many tensors. Stock fills 7 for each."""
    if len(data) < _SEARCH_PAYS_FROM or data[:2] != b"\x80\x02" or b"_rebuild_tensor" not in data:
        return None
    if data.count(b"j") > _MOST_GETS or re.search(rb"g[\s\d_+-]+\n", data):  # protocol 0's GET
        return None
    return {*re.findall(rb"j(?=(....))", data, re.DOTALL), *filter(None, _WIDE.values())}


def read_tensors(
    data: bytes,
    position: int,
    stack: list[Node],
    memo: dict[Any, Node],
    recalled: set[bytes] | None,
    persistent: Callable[[Any], Node],
    reading: Reading,
) -> tuple[int, int]:
    """Read each ordinary tensor in one step, and not in 25. Returns their count and their end.

    It starts at a MARK, with `TENSOR_FUNCTION` on the stack, and goes on while tensors follow,
    named or not. It leaves the stack and the `recalled` slots as the opcodes would, and leaves to
    them what it does not recognise. The pattern admits only integers where they would be checked.
    """
    is_narrow = len(memo) <= 256  # so a pickler's next slot takes one byte
    match_tensor, match_next = _patterns(is_narrow)
    for count in range(_MOST_TENSORS_AT_ONCE):
        match = match_tensor(data, position)
        if match is None:
            return count, position
        (
            tag, kind, key_length, key, key_slot, location, size, id_slot, storage_slot,
            offset, shape, shape_slot, strides, strides_slot, flag, hooks, hooks_slot,
            args_slot, tensor_slot,
        ) = match.groups()  # fmt: skip
        puts: tuple[Any, ...] = (
            key_slot, id_slot, storage_slot, shape_slot, strides_slot, hooks_slot, args_slot,
            tensor_slot,
        )  # fmt: skip
        slots, gets, spelled, added = _names(tag, kind, location, hooks)
        if is_narrow and puts != _NO_PUTS:
            puts = tuple(map(_WIDE.get, puts))
        has_puts = puts != _NO_PUTS if recalled is None else not recalled.isdisjoint(puts)
        # Where the opcodes use one slot twice, their order matters.
        if slots is None or key_length[0] != len(key) or (has_puts and not slots.isdisjoint(puts)):
            return count, position
        size, offset, shape, strides = _numbers(size, offset, shape, strides)
        if shape is None or strides is None or (spelled[3] or memo.get(gets[3])) != _HOOKS:
            return count, position
        if added is not None:
            reading.names.update(filter(None, spelled[1::2]))
            memo.update(added)
        identity = (
            spelled[0] or memo[gets[0]], spelled[1] or memo[gets[1]], key := key.decode(),
            spelled[2] or memo[gets[2]], size,
        )  # fmt: skip
        if not isinstance(storage := persistent(identity), Storage):
            raise TypeError("a tensor's storage is not one")
        stack[-1] = tensor = Tensor.on(storage, storage.dtype or UINT8, shape, strides, offset)
        tensor.requires_grad = grad = flag == b"\x88"
        if has_puts:
            memo[puts[0]] = key
            memo[puts[1]] = identity
            memo[puts[2]] = storage
            memo[puts[3]] = shape
            memo[puts[4]] = strides
            memo[puts[5]] = hooks = OrderedDict()
            memo[puts[6]] = (storage, offset, shape, strides, grad, hooks)
            memo[puts[7]] = tensor

        position = name_end = match.end()
        if is_named := data.startswith(b"X", position):
            name_end += 5 + int.from_bytes(data[position + 1 : position + 5], "little")
        following = match_next(data, name_end)
        if following is None or count == _MOST_TENSORS_AT_ONCE - 1:
            break
        name_slot, narrow_get, function = following.groups()
        function, name = function or _WIDE[narrow_get], data[position + 5 : name_end]
        name_slot = _WIDE[name_slot] if is_narrow else name_slot
        if memo.get(function) is not TENSOR_FUNCTION or name_slot == function or not name.isascii():
            break
        if is_named:
            stack.append(name.decode())
        memo[name_slot] = stack[-1]
        stack.append(TENSOR_FUNCTION)
        position = following.end()
    return count + 1, position


@cache
def _patterns(is_narrow: bool) -> list[Callable[[bytes, int], re.Match[bytes] | None]]:
    """For a tensor, and for what leads from the name after it to the next one."""
    put = rb"(?:q(.)|)" if is_narrow else rb"(?:r(....)|)"  # faster than with a question mark
    tag, kind, location, hooks = (rb"(%b|%b(?:q.|r....|))" % (_GET, n) for n in _SPELLED_NAMES)
    tensor = b"".join((
        rb"\(\(", tag, kind, rb"X(.)\0\0\0(\d+)", put, location, rb"(%b)t" % _INT, put, b"Q", put,
        rb"(%b)" % _INT, _TUPLE, put, _TUPLE, put,  # offset, shape, strides
        rb"([\x88\x89])", hooks, rb"\)R", put, b"t", put, b"R", put,  # requires_grad, hooks
    ))  # fmt: skip
    following = put + rb"(?:h(.)|j(....))(?=\()"
    return [re.compile(pattern, re.DOTALL).match for pattern in (tensor, following)]


@lru_cache(maxsize=256)
def _names(*opcodes: bytes) -> tuple[set[bytes] | None, list[bytes], list[Any], Any]:
    """All their slots, unless one is used twice; each one's GET or else value; and their PUTs."""
    gets, spelled, added, slots = [], [], {}, []
    for each in opcodes:
        value: Any = None
        if each.startswith(b"X"):
            value, each = each[5 : 5 + each[1]].decode(), each[5 + each[1] :]
        elif each.startswith(b"c"):
            module, name, each = each[1:].split(b"\n", 2)
            value = Global(module.decode(), name.decode())
        if each:
            slots.append(each[1:].ljust(4, b"\0"))
        if each and value:
            added[slots[-1]] = value
        gets.append(b"" if value else slots[-1])
        spelled.append(value)
    distinct = set(slots) if len(set(slots)) == len(slots) else None
    return distinct, gets, spelled, added if any(spelled) else None


@lru_cache(maxsize=4096)
def _numbers(
    size: bytes, offset: bytes, shape: bytes, strides: bytes
) -> tuple[int, int, Shape | None, Shape | None]:
    return _int(size), _int(offset), _ints(shape), _ints(strides)


@lru_cache(maxsize=4096)
def _int(raw: bytes) -> int:
    return int.from_bytes(raw[1:], "little", signed=len(raw) == 5)


def _ints(raw: bytes) -> Shape | None:
    is_marked = raw.startswith(b"(")
    values = tuple(map(_int, _INTS.findall(raw, is_marked, len(raw) - 1)))
    ending = b"t" if is_marked else b")\x85\x86\x87"[len(values) : len(values) + 1]
    return values if raw[-1:] == ending else None
