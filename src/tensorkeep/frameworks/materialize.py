"""Turns a tree into live objects. This is the only place where a name from a file can run."""

from __future__ import annotations

import enum
import importlib
import sys
import types
from functools import cache
from typing import Any

from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor
from tensorkeep.core.tree.copier import DESCEND, Copier, Steps
from tensorkeep.core.tree.nodes import CLASS_HELPERS, Call, Global, Node
from tensorkeep.core.tree.opaque import Opaque
from tensorkeep.errors import CorruptError, TensorkeepError, UnsafeError
from tensorkeep.frameworks.permissions import REFUSED, Permissions
from tensorkeep.frameworks.safe_types.registry import Known, SafeType
from tensorkeep.pickling.containers import Containers
from tensorkeep.pickling.rebuilders import original_arguments

_RECONSTRUCTOR = Global("copyreg", "_reconstructor")
_TABLES = {"torch": "torch_names", "numpy": "numpy", "ml_dtypes": "ml_dtypes_names"}
_DECLINED = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RuntimeError)
_NOT_THE_FILES = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum)


class Materializer(Copier):
    """Makes everything but tensors. A subclass makes those, for one framework."""

    def __init__(
        self, permissions: Permissions | None = None, budget: Budget | None = None
    ) -> None:
        super().__init__()
        self._permissions = permissions or Permissions(torch_list=False)
        self._budget = budget or Budget(sys.maxsize)
        self._containers = Containers(self._budget)
        self.opaque_names: dict[str, None] = {}  # of what became Opaque, in order

    def make_tensor(self, node: AnyTensor) -> Any:
        return node

    def make_array(self, node: Tensor) -> Any:
        from tensorkeep.frameworks.arrays import copied_array

        return copied_array(node)

    def make_storage(self, node: Storage) -> Any:
        return node

    def set_tensor_attributes(self, tensor: Any, attributes: dict[str, Any]) -> None:
        """Where the framework's arrays can have any."""

    def make_subclass(self, cls: Any, tensor: Any) -> Any:
        """`tensor` as an instance of an allowed class, or `REFUSED` if the framework has none."""
        return REFUSED

    def reduce_tensor(self, tensor: Any) -> Any:
        """The function and arguments that pickle `tensor`, or `REFUSED` if it is not torch's."""
        return REFUSED

    def set_subclass_state(self, tensor: Any, state: Any) -> None:
        raise NotImplementedError

    def known_for(self, name: Global) -> Known:
        """The table of ordinary values that would have `name`. Each costs imports, so only that."""
        package = name.module.partition(".")[0]
        if name.module.startswith("numpy.random"):
            return _table("numpy_random")
        return _table(_TABLES.get(package))

    def is_foreign(self, name: Global) -> bool:
        """Whether the name is neither an ordinary value's nor allowed."""
        harmless = name in CLASS_HELPERS or name in self.known_for(name)
        return not harmless and not self._permissions.allows(name)

    def leaf(self, node: Node) -> Any:
        kind = type(node)
        if kind is Tensor and node.array:
            return self.make_array(node)
        if kind is Tensor or kind is Composite:
            return DESCEND if node.attributes else self.make_tensor(node)
        if kind is Global:
            return self._reference(node)
        return self.make_storage(node) if isinstance(node, Storage) else super().leaf(node)

    def as_key(self, container: Any, key: Any) -> Any:
        try:
            self._containers.check_keys(container, (key,))
        except (TypeError, ValueError) as error:
            raise CorruptError(f"a key cannot be used as one: {error}") from None
        return key

    def tensor(self, node: AnyTensor) -> Steps:
        made = self.copies[id(node)] = self.make_tensor(node)
        self.set_tensor_attributes(made, (yield node.attributes))
        return made

    def call(self, node: Call) -> Steps:
        name = _subject(node)
        callee = node.callee if type(node.callee) is Global else (yield node.callee)
        # The class that a helper is given is part of the call, and not a value of its own.
        skip = 1 if name is not None and name is not node.callee else 0
        args, kwargs = yield from self.each((node.args[skip:], node.kwargs))
        if id(node) in self.copies:
            return self.copies[id(node)]
        live = Call(callee, node.how, node.args[:skip] + args, kwargs)
        is_tensor = node.how in ("subclass", "rebuilt")
        kind = self.known_for(name).kinds.get(name) if name and not is_tensor else None
        made = self._create_ordinary(kind, live) if kind else REFUSED
        if made is REFUSED:
            kind, made = None, self._create_foreign(name, live)
        self.copies[id(node)] = made
        yield from self.fill(live, node)
        if kind and (made := self._finish_ordinary(kind, made, live)) is REFUSED:
            kind, made = None, self._create_foreign(name, live)
        if not kind and not (type(made) is Opaque and made.pickled is live):
            self._finish_allowed(made, live)
        self.copies[id(node)] = made
        return made

    def _reference(self, name: Global) -> Any:
        found = self.known_for(name).references.get(name, REFUSED)
        if found is REFUSED:
            found = self._permissions.resolve(name)
        if found is REFUSED:
            if self.is_foreign(name):
                self.opaque_names[str(name)] = None
            return Opaque(Call(name, "reference"))
        return found

    def _create_ordinary(self, kind: SafeType, live: Call) -> Any:
        args = live.args
        if live.callee == _RECONSTRUCTOR:  # protocols 0 and 1: (class, base class, base value)
            args = () if args[1:2] == (object,) else args[2:]
        self._pay_for(args)
        try:
            return REFUSED if live.kwargs else kind.create(*args)
        except TensorkeepError:
            raise
        except _DECLINED:
            return REFUSED

    def _finish_ordinary(self, kind: SafeType, made: Any, live: Call) -> Any:
        has_contents, has_state = live.items or live.entries, live.state is not None
        if (has_contents and not kind.container) or (has_state and not kind.restore) or live.setter:
            return REFUSED
        try:
            self._containers.check_keys(made, [key for key, _ in live.entries])
            _add_contents(made, live)
            if has_state and kind.restore:
                self._pay_for(live.state if type(live.state) is tuple else (live.state,))
                return kind.restore(made, live.state)
        except TensorkeepError:
            raise
        except _DECLINED:
            return REFUSED
        return made

    def _pay_for(self, values: tuple[Any, ...]) -> None:
        """A constructor copies its arguments, and a file can pass the same ones many times."""
        self._budget.spend(len(values) // 8)
        for value in values:
            if type(value) in (bytes, bytearray, str):
                self._budget.spend_bytes(len(value))
            elif type(value) in (list, tuple, dict):
                self._budget.spend(len(value) // 2)

    def _create_foreign(self, name: Global | None, live: Call) -> Any:
        made = self._create_allowed(name, live)
        if made is REFUSED:
            self.opaque_names[live.name] = None
            return Opaque(live)
        return made

    def _create_allowed(self, name: Global | None, live: Call) -> Any:
        if name is None:  # it calls the result of another call, which no allow list can vouch for
            target = live.callee if self._permissions.everything else REFUSED
        else:
            target = self._permissions.resolve(name)
        if target is REFUSED or type(target) is Opaque:
            return REFUSED
        if live.how == "subclass":
            return self.make_subclass(target, live.args[0])
        if live.how == "rebuilt":
            reduced = self.reduce_tensor(live.args[0])
            is_refused = reduced is REFUSED
            return REFUSED if is_refused else target(*original_arguments(live.args, *reduced))
        if name is not None and name is not live.callee:
            if not isinstance(target, type) or not _is_plain_base(live, target):
                return REFUSED
            helper = getattr(importlib.import_module(live.callee.module), live.callee.name)
            return helper(target, *live.args[1:])
        if live.how == "new":
            if not isinstance(target, type):
                return REFUSED
            return target.__new__(target, *live.args, **(live.kwargs or {}))
        return target(*live.args)

    def _finish_allowed(self, made: Any, live: Call) -> None:
        if not (live.items or live.entries or live.state is not None or live.setter is not None):
            return
        if isinstance(made, _NOT_THE_FILES) and not self._permissions.everything:
            raise UnsafeError(f"the file tries to modify {made!r:.100}, which is not its own")
        _add_contents(made, live)
        if live.how == "subclass":
            self.set_subclass_state(made, live.state)
        elif live.setter is not None:
            self._apply_setter(made, live)
        elif live.state is not None:
            _set_state(made, live.state)

    def _apply_setter(self, made: Any, live: Call) -> None:
        setter = live.setter
        if not self._permissions.everything and not self._permissions.has(setter):
            raise UnsafeError(
                f"{live.name} gets its state from {setter!r:.100}",
                "That is a function, which the file would call with arguments of its choice. "
                f"Leave {live.name} inert, unless you trust both",
            )
        setter(made, live.state)


@cache
def _table(module: str | None) -> Known:
    known: Known = importlib.import_module(f"{__package__}.safe_types.{module or 'stdlib'}").KNOWN
    return known


def _subject(call: Call) -> Global | None:
    """The name that decides whether the call may run."""
    if type(call.callee) is not Global:
        return None
    if call.callee in CLASS_HELPERS and call.args and type(call.args[0]) is Global:
        return call.args[0]
    return call.callee


def _is_plain_base(live: Call, cls: type) -> bool:
    """`copyreg._reconstructor` also runs the base class that it is given."""
    if live.callee != _RECONSTRUCTOR:
        return True
    return len(live.args) == 3 and any(live.args[1] is base for base in cls.__mro__)


def _add_contents(made: Any, live: Call) -> None:
    if live.items and hasattr(made, "extend"):
        made.extend(live.items)
    else:
        for item in live.items:
            made.append(item)
    for key, value in live.entries:
        made[key] = value


def _set_state(made: Any, state: Any) -> None:
    """As pickle's BUILD does."""
    if (setter := getattr(made, "__setstate__", None)) is not None:
        setter(state)
        return
    state, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if state:
        vars(made).update({sys.intern(k) if type(k) is str else k: v for k, v in state.items()})
    for name, value in (slots or {}).items():
        setattr(made, name, value)
