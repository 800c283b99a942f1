"""Turns live objects into a tree, as pickle would see them. They are read and never changed."""

from __future__ import annotations

import copyreg
import pickle
import sys
import types
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, reduce
from typing import TYPE_CHECKING, Any

from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Composite, Tensor, without_array_form
from tensorkeep.core.tree.copier import DESCEND, Copier, Steps
from tensorkeep.core.tree.nodes import (
    Call,
    Global,
    Inert,
    Node,
    PlainData,
    Unsavable,
    expect,
    is_tensor,
)
from tensorkeep.errors import TensorkeepError
from tensorkeep.files import urls
from tensorkeep.frameworks.stand_ins import StandIn
from tensorkeep.pickling.containers import Containers
from tensorkeep.pickling.interpret import NEW, NEW_WITH_KEYWORDS, Interpreter

if TYPE_CHECKING:
    from tensorkeep.frameworks.torch.capture import TorchCapture

_NODES = frozenset({Call, Tensor, Composite, Global})
_UNORDERED: list[Any] = [(kind.__reduce__, kind.__iter__) for kind in (set, frozenset)]
_SINGLETON_TYPES = {type(None): None, type(...): ..., type(NotImplemented): NotImplemented}


def capture_tensor(tensor: object) -> Tensor:
    """Of a plain, strided tensor."""
    return expect(capture(tensor), Tensor, "a captured tensor")


def capture(
    obj: object, *, protocol: int = 2, array_records: bool = False, shared: PlainData | None = None
) -> Node:
    """The tree of `obj`. Its storages are `obj`'s own memory, which it keeps alive.

    Args:
        shared: Finds plain data that the tree may use without a copy, if it is written at once.
    """
    live: Any = obj  # `_Capture` takes any object where a Copier takes a node
    try:
        return _Capture(protocol, array_records, shared).copy(live)
    except _MayChange:
        return _Capture(protocol, array_records, None).copy(live)


def downloading(storages: list[Storage]) -> AbstractContextManager[list[Storage]]:
    """The storages to read in the block. Those on accelerators are fetched ahead, in order."""
    if "tensorkeep.frameworks.torch.accelerators" not in sys.modules:  # which defines those
        return nullcontext(storages)
    from tensorkeep.frameworks.torch import transfers

    return transfers.downloading(storages)


@cache
def _torch_capture() -> type[TorchCapture]:
    """An import statement costs as much as describing a tensor, even when it finds the module."""
    from tensorkeep.frameworks.torch.capture import TorchCapture

    return TorchCapture


class _MayChange(Exception):  # noqa: N818
    """An object's own code is about to run, and could change the plain data that was shared."""


class _Capture(Copier):
    def __init__(self, protocol: int, array_records: bool, shared: PlainData | None) -> None:
        super().__init__()
        self.shared = shared
        self._protocol = min(protocol, 4)  # 5 only adds buffers that travel outside the pickle
        self._array_records = array_records and "numpy" in sys.modules
        # Without torch, there is nothing of torch's to find.
        self._torch = _torch_capture()() if sys.modules.get("torch") else None

    @cached_property
    def _interpreter(self) -> Interpreter:
        budget = Budget(sys.maxsize)
        return Interpreter(Containers(budget), budget)

    def leaf(self, node: Any) -> Any:
        kind = type(node)
        if self._torch and kind in self._torch.PLAIN:
            return DESCEND if node.__dict__ else self._torch.view(node) or DESCEND
        if kind in _NODES or issubclass(kind, Storage):
            return super().leaf(node)
        return urls.shown(node) if kind is urls.Url else DESCEND  # without its credentials

    def branch(self, node: Any) -> Steps:
        kind = type(node)
        if kind in _NODES:
            return (yield from super().branch(node))
        if issubclass(kind, Inert) and node.pickled.how != "reference":
            from tensorkeep.pickling.numpy_arrays import as_array

            call = yield from self.refill(node, node.pickled)
            # Loaded as numpy, the tensor inside a subclass became an array.
            if call.how in ("subclass", "rebuilt") and (array := as_array(call.args[0])):
                call.args = (without_array_form(array), *call.args[1:])
            return call
        if self.shared and self.shared.containers:
            raise _MayChange
        self.shared = None
        try:
            described = self._describe(node)
        except TensorkeepError:
            raise
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            described = Unsavable(error)
        if type(described) is Call and not issubclass(kind, StandIn):
            return (yield from self._interpret(node, described))
        if type(described) is Tensor and not issubclass(kind, StandIn):
            view = self.copies[id(node)] = replace(described)  # known before a cycle returns to it
            view.attributes = yield described.attributes
            return view
        copy = described if type(described) is Unsavable else (yield described)
        return self.copies.setdefault(id(node), copy)

    def _describe(self, obj: Any) -> Any:
        """A node for `obj`, whose parts are still live objects."""
        kind = type(obj)
        if issubclass(kind, Inert):
            return obj.pickled.callee
        if issubclass(kind, StandIn):
            return obj._saved_as_()
        if self._torch and (described := self._torch.describe(obj)) is not None:
            return described
        if self._array_records:
            from tensorkeep.frameworks.arrays import as_record

            if record := as_record(obj):
                return record
        if kind is type and obj in _SINGLETON_TYPES:
            live: Any = type, "call", (_SINGLETON_TYPES[obj],)
            return Call(*live)
        reducer = copyreg.dispatch_table.get(kind)
        if kind is types.FunctionType or (issubclass(kind, type) and not reducer):
            return _name(obj, obj.__qualname__)
        reduced = reducer(obj) if reducer else obj.__reduce_ex__(self._protocol)
        if isinstance(reduced, str):
            return _name(obj, reduced)
        if not isinstance(reduced, tuple) or not 2 <= len(reduced) <= 6:
            raise pickle.PicklingError(f"{kind.__name__}.__reduce__ gave no tuple of 2 to 6")
        callee, args, state, items, entries, setter = (*reduced, None, None, None, None)[:6]
        if (kind.__reduce__, getattr(kind, "__iter__", None)) in _UNORDERED and args == ([*obj],):
            args = (sorted(obj, key=lambda member: member if type(member) is str else ""),)
        items, entries = list(items or ()), list(entries or ())
        return Call(callee, "call", tuple(args or ()), None, items, entries, state, setter)

    def _interpret(self, obj: Any, live: Call) -> Steps:
        """Read a reduction just as if it came from a file."""
        callee, args = yield from self.each((live.callee, live.args))
        if id(obj) in self.copies:
            return self.copies[id(obj)]
        made: Node = _first_unsavable(callee, args)
        if made is None and live.how == "call":
            try:
                made = self._interpreter.call(callee, "call", args)
            except TensorkeepError:
                raise
            except (LookupError, TypeError, ValueError) as error:  # a reader would refuse it too
                made = Unsavable(error)
        if is_tensor(made) and self._torch and (fault := self._torch.fault(obj, made)):
            made = Unsavable(ValueError(fault))
        has_more = live.items or live.entries or live.state is not None
        if made is None or (has_more and type(made) not in (Call, Unsavable)):
            made = Call(callee, live.how, args)
        self.copies[id(obj)] = made
        if type(made) is Call and (has_more or made.how != "subclass"):
            yield from self.fill(made, live)
        return made


def _first_unsavable(callee: Node, args: tuple[Node, ...]) -> Unsavable | None:
    """An object whose class cannot be named is itself the thing that cannot be saved."""
    if type(callee) is Global and callee in (NEW, NEW_WITH_KEYWORDS) and args:
        callee = args[0]
    return Unsavable(callee.cause) if type(callee) is Unsavable else None


def _name(obj: object, name: str) -> Global:
    module = pickle.whichmodule(obj, name)  # type: ignore[attr-defined]
    try:
        __import__(module)
        found = reduce(getattr, name.split("."), sys.modules[module])
    except (ImportError, KeyError, AttributeError):
        found = None
    if found is not obj:
        raise pickle.PicklingError(f"{obj!r} cannot be found again as {module}.{name}")
    return Global(module, name)
