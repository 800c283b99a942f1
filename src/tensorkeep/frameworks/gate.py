"""The gate: all that decides whether a file's code runs.

Readers only record names and calls, as `Global` and `Call`. No other module imports such a name,
calls it, or gives a file to `torch.load` or to the C unpickler. `Trust` says what the caller's
arguments mean, `Permissions` which names may be used, and `Gate` makes each object in one of three
ways: by a checked constructor of ours, by a name that was allowed, or as an inert `Opaque`.
"""

from __future__ import annotations

import copyreg
import enum
import importlib
import os
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cache, cached_property, reduce
from typing import IO, Any, NamedTuple, NoReturn

from tensorkeep.core.tree.nodes import CLASS_HELPERS, Call, Global, Inert, Table, expect
from tensorkeep.errors import (
    CorruptError,
    OpaqueWarning,
    TensorkeepError,
    UnsafeError,
    UsageError,
    listing,
    printable,
)
from tensorkeep.frameworks.constructors import Constructor, OrdinaryNames
from tensorkeep.pickling.containers import Containers, hides_tensor_method
from tensorkeep.pickling.torch_reading import original_arguments

REFUSED: Any = object()
_RECONSTRUCTOR = Global("copyreg", "_reconstructor")
_RENAMED = {"torch.tensor": "torch._tensor"}
_TENSOR_MAKERS = ("torch.nested.", "torch.distributed.tensor.")  # fail on anything but tensors
_DECLINED = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RuntimeError)
_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum)


# What the caller allows


class StockCaller(NamedTuple):
    """The `weights_only` of code that believes it calls `torch.load`, and knows no `Opaque`."""

    weights_only: bool | None


class Trust:
    """What becomes of a name that is neither ordinary nor allowed: it runs, fails or is inert."""

    def __init__(
        self, weights_only: bool | StockCaller | None, allow: Any, pickle_module: Any = None
    ) -> None:
        self.for_stock_caller = isinstance(weights_only, StockCaller)
        if isinstance(weights_only, StockCaller):
            weights_only = weights_only.weights_only
        on = _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD")
        off = _is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
        if on and off:
            raise UsageError(
                "only one of TORCH_FORCE_WEIGHTS_ONLY_LOAD and TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD "
                "may be set"
            )
        if on:
            weights_only = True
        elif weights_only is None and (off or pickle_module is not None):
            if off:
                message = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD is set, forcing weights_only=False"
                warnings.warn(message, UserWarning, stacklevel=3)
            weights_only = False
        if weights_only and pickle_module is not None:
            raise UsageError("weights cannot be loaded safely through an explicit pickle_module")
        self.runs_everything = weights_only is not None and not weights_only
        self._refuses = self.for_stock_caller if weights_only is None else bool(weights_only)
        self._allow, self._pickle_module = allow, pickle_module

    def permissions(self, *, python: bool = True, torch: bool = True) -> Permissions:
        """Names from Lua or TorchScript are never Python's, whatever they look like."""
        if not python:
            return Permissions(torch_list=False)
        return Permissions(self._allow, everything=self.runs_everything, makes_tensors=torch)

    def refuse_foreign(self, gate: Gate, table: Table, discarded: list[Call]) -> None:
        """Under `weights_only=True`, name all that is foreign before anything is made."""
        if self._refuses:
            found = table.others + Table.of(discarded).others
            _refuse(sorted({str(n) for n in found if type(n) is Global and gate.is_foreign(n)}))

    def report_opaque(self, names: Collection[str], file: str, *, python: bool) -> None:
        if self._refuses:
            _refuse(names)
        elif names:
            from tensorkeep.core.tree.opaque import allow_advice

            how = "To get the real objects, pass {} in allow=[...]"
            advice = allow_advice(names, how) if python else ""
            warnings.warn(
                f"{printable(file)}: objects of {listing(names, 100)} were loaded as "
                f"inert tensorkeep.Opaque, and none of their code ran. {advice}".strip(),
                OpaqueWarning,
                stacklevel=4,
            )

    def leaves_to_stock(self, side_effects: list[Call], holds_code: bool) -> bool:
        """A trusted file that does more than describe objects is run by stock.

        So is TorchScript for a caller of `torch.load`, who expects a module that runs.
        """
        return self.runs_everything and bool(side_effects or (holds_code and self.for_stock_caller))

    def load_with_stock(self, f: Any, map_location: Any, **options: Any) -> Any:
        """Unless everything may run, this is stock's own safe load, with what is allowed."""
        from torch import serialization

        load = getattr(serialization.load, "tensorkeep_replaces", serialization.load)
        # Leaving `safe_globals` forgets its entries, even those that were there before.
        before = serialization.get_safe_globals()
        added: Any = [entry for entry in self.permissions().pairs() if entry not in before]
        with serialization.safe_globals(added):
            weights_only = not self.runs_everything
            return load(f, map_location, self._pickle_module, weights_only=weights_only, **options)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


def _refuse(names: Collection[str]) -> None:
    if names:
        from tensorkeep.core.tree.opaque import allow_advice

        how = "If you trust {}, use allow=[...] or torch.serialization.add_safe_globals"
        raise UnsafeError(
            f"with weights_only=True, it cannot use {listing(names, 1000)}",
            f"{allow_advice(names, how)}. tensorkeep.load(f) gives inert objects instead",
        )


class Permissions:
    """`allow` holds classes and functions, `(object, "saved.name")` pairs, or dotted names."""

    def __init__(
        self,
        allow: Any = (),
        *,
        everything: bool = False,
        torch_list: bool = True,
        makes_tensors: bool = True,
    ) -> None:
        self.everything = everything
        self._names: set[str] = set()
        self._allowed = self._by_name(_entries(allow)) if allow != () else {}
        self._torch_list, self._makes_tensors = torch_list, makes_tensors

    @cached_property
    def _objects(self) -> dict[str, Any]:
        """Most files name nothing that needs a permission."""
        torch = self._torch_list and sys.modules.get("torch")
        found = self._by_name(torch.serialization.get_safe_globals() if torch else ())
        return {
            name: obj
            for name, obj in (found | self._allowed).items()
            if self._makes_tensors or not name.startswith(_TENSOR_MAKERS)
        }

    def allows(self, name: Global) -> bool:
        return self.everything or str(name) in self._objects or str(name) in self._names

    def allows_object(self, obj: object) -> bool:
        return self.everything or any(obj is allowed for allowed in self._objects.values())

    def pairs(self) -> list[tuple[Any, str]]:
        """What is allowed, in the form that torch's `safe_globals` takes."""
        return [(self.resolve(Global.parse(name)), name) for name in {*self._objects, *self._names}]

    def resolve(self, name: Global) -> Any:
        """The object of that name, or `REFUSED`. This is where a file's name is imported."""
        if str(name) in self._objects:
            return self._objects[str(name)]
        if not self.allows(name):
            return REFUSED
        found = self._objects[str(name)] = _imported(name)
        return found

    def _by_name(self, entries: Iterable[Any]) -> dict[str, Any]:
        objects: dict[str, Any] = {}
        for entry in entries:
            if isinstance(entry, str):
                self._names.add(entry)
                # A file names a class where it is defined, and not where it is imported from.
                module, name = Global.parse(entry)
                found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
                objects |= self._by_name([found] if isinstance(found, type) else [])
            elif isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], str):
                objects[entry[1]] = entry[0]
            elif hasattr(entry, "__qualname__"):
                objects[f"{entry.__module__}.{entry.__qualname__}"] = entry
            else:
                raise UsageError(
                    f"allow= takes classes, functions, dotted names or (object, name) pairs, "
                    f"not {entry!r:.80}"
                )
        return objects


def _entries(allow: Any) -> Any:
    return [allow] if isinstance(allow, str) or callable(allow) else allow


def _imported(name: Global) -> Any:
    module = importlib.import_module(_RENAMED.get(name.module, name.module))
    return reduce(getattr, name.name.split("."), module)


def allow_classes_of(tensors: Iterable[Any], allow: Any) -> list[Any]:
    """`allow`, and the classes that a program's own live tensors are made of, which it trusts."""
    from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

    classes = {cls for tensor in tensors for cls in _data_classes(tensor, set())}
    return [*_entries(allow), *classes, UninitializedParameter, UninitializedBuffer]


def _data_classes(value: Any, seen: set[int]) -> Iterator[type]:
    """Tensor subclasses, dataclasses, enums and named tuples. Any other class needs `allow`."""
    import torch

    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    if id(value) in seen or is_plain or isinstance(value, type):
        return
    seen.add(id(value))
    parts: Iterable[Any] = ()
    if isinstance(value, torch.Tensor) or is_dataclass(value):
        yield type(value)
        parts = getattr(value, "__dict__", {}).values()
    elif isinstance(value, enum.Enum) or hasattr(value, "_fields"):
        yield type(value)
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
    for part in parts:
        yield from _data_classes(part, seen)


# What needs no permission


def ordinary_names(name: Global) -> OrdinaryNames:
    """The one table that could have `name`. Each costs imports, so the others are left alone."""
    package = name.module.partition(".")[0]
    if package == "torch":
        return _constructors("torch").STAND_INS  # type: ignore[no-any-return]
    if package in ("numpy", "ml_dtypes"):
        return _constructors("numpy").names_in(name.module)  # type: ignore[no-any-return]
    return _constructors("stdlib").NAMES  # type: ignore[no-any-return]


@cache
def _constructors(library: str) -> Any:
    return importlib.import_module(f"{__package__}.constructors.{library}")


def is_foreign(name: Global) -> bool:
    """Whether the name is not that of an ordinary value. What it names is not imported."""
    return name not in CLASS_HELPERS and name not in ordinary_names(name)


def subject_of(call: Call) -> Global | None:
    """The name that decides whether the call may run. None if it calls another call's result."""
    if type(call.callee) is not Global:
        return None
    if call.callee in CLASS_HELPERS and call.args and type(call.args[0]) is Global:
        return call.args[0]
    return call.callee


def unpickle_plain(file: IO[bytes], persistent: Sequence[Any] = ()) -> tuple[Any, Any]:
    """The value and the memo, from a C unpickler that fails at any name.

    It bounds neither time nor memory, so the bytes must be screened, or else trusted. Their
    persistent ids stand for the values of `persistent`, in order.
    """
    if vars(copyreg)["_extension_cache"]:  # it takes classes from there without `find_class`
        raise pickle.UnpicklingError("names could be used by their copyreg codes")
    unpickler = _PlainUnpickler(file)
    unpickler.persistent = list(reversed(persistent))
    return unpickler.load(), unpickler.memo


class _PlainUnpickler(pickle.Unpickler):
    persistent: list[Any]

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it is not plain data")

    def persistent_load(self, _: Any) -> Any:
        return self.persistent.pop()


# Making objects


class Gate:
    """Makes the objects of one file. Each `Call` that it is given has live arguments."""

    def __init__(self, permissions: Permissions, containers: Containers) -> None:
        self.opaque_names: dict[str, None] = {}  # of what became Opaque, in order
        self.move_tensor: Callable[[Any, str], Any] | None = None  # set if torch's values are real
        self._permissions = permissions
        self._containers = containers

    def is_foreign(self, name: Global) -> bool:
        """Whether the name is neither an ordinary value's nor allowed."""
        is_ordinary = name in CLASS_HELPERS or name in self._ordinary(name)
        return not is_ordinary and not self._permissions.allows(name)

    def reference(self, name: Global) -> Any:
        """The value of a name that the file holds without calling it."""
        found = self._ordinary(name).references.get(name, REFUSED)
        if found is REFUSED:
            found = self._permissions.resolve(name)
        if found is REFUSED:
            if self.is_foreign(name):
                self.opaque_names[str(name)] = None
            return _inert(Call(name, "reference"))
        return found

    def create(self, name: Global | None, call: Call) -> tuple[Any, Constructor | None]:
        """The object, still without contents or state, and its constructor if it is ordinary."""
        is_tensor = call.how in ("subclass", "rebuilt")
        if name and not is_tensor and (constructor := self._ordinary(name).constructors.get(name)):
            made = _unless_declined(self._create_ordinary, constructor, call)
            if made is not REFUSED:
                return made, constructor
        return self._create_foreign(name, call), None

    def complete(
        self, name: Global | None, call: Call, made: Any, constructor: Constructor | None
    ) -> Any:
        """The finished object, once `call` has its contents and state. It may be a new one."""
        if constructor:
            made = _unless_declined(self._complete_ordinary, constructor, call, made)
            if made is not REFUSED:
                return made
            made = self._create_foreign(name, call)
        if not (issubclass(type(made), Inert) and made.pickled is call):
            self._complete_allowed(made, call)
        return made

    def set_tensor_attributes(self, tensor: Any, attributes: dict[str, Any]) -> None:
        self._containers.budget.spend(len(attributes))
        for name, value in attributes.items():
            if not self._permissions.everything and hides_tensor_method(type(tensor), name, value):
                raise UnsafeError(
                    f"the file tries to replace Tensor.{name:.80}",
                    "If you trust it, pass weights_only=False",
                )
            is_inherited = getattr(type(tensor), str(name), None) is not None
            if is_inherited and name not in ("data", "grad", "requires_grad"):
                vars(tensor)[name] = value
                continue
            try:
                setattr(tensor, name, value)
            except (TypeError, AttributeError, RuntimeError) as error:
                cause = f"a tensor cannot take one of its saved attributes: {error}"
                raise CorruptError(cause) from None

    def _ordinary(self, name: Global) -> OrdinaryNames:
        is_torchs = self.move_tensor and name.module.partition(".")[0] == "torch"
        return self._torch_names if is_torchs else ordinary_names(name)

    @cached_property
    def _torch_names(self) -> OrdinaryNames:
        return _constructors("torch").real_names(self.move_tensor)  # type: ignore[no-any-return]

    def _create_ordinary(self, constructor: Constructor, call: Call) -> Any:
        args: tuple[Any, ...] = call.args  # live objects by now
        if call.callee == _RECONSTRUCTOR:  # protocols 0 and 1: (class, base class, base value)
            args = () if args[1:2] == (object,) else args[2:]
        self._containers.pay_for_copies(args)
        return REFUSED if call.kwargs else constructor.create(*args)

    def _complete_ordinary(self, constructor: Constructor, call: Call, made: Any) -> Any:
        has_contents = call.items or call.entries
        if call.setter or (has_contents and not constructor.container):
            return REFUSED
        if has_contents:
            self._containers.check_keys(made, [key for key, _ in call.entries])
            _add_contents(made, call)
        if call.state is None:
            return made
        self._containers.pay_for_copies(call.state if type(call.state) is tuple else (call.state,))
        return constructor.restore(made, call.state) if constructor.restore else REFUSED

    def _create_foreign(self, name: Global | None, call: Call) -> Any:
        made = self._create_allowed(name, call)
        if made is REFUSED:
            self.opaque_names[call.name] = None
            return _inert(call)
        return made

    def _create_allowed(self, name: Global | None, call: Call) -> Any:
        target: Any
        if name is None:  # it calls the result of another call, which no allow list can vouch for
            target = call.callee if self._permissions.everything else REFUSED
        else:
            target = self._permissions.resolve(name)
        if target is REFUSED or issubclass(type(target), Inert):
            return REFUSED
        if call.how in ("subclass", "rebuilt"):
            return _create_tensor(target, call)
        if name is not None and name is not call.callee:  # the callee is one of CLASS_HELPERS
            is_class = isinstance(target, type) and _has_own_base(call, target)
            helper = expect(call.callee, Global, "a helper")
            return _imported(helper)(target, *call.args[1:]) if is_class else REFUSED
        if call.how == "new":
            if not isinstance(target, type):
                return REFUSED
            return target.__new__(target, *call.args, **(call.kwargs or {}))
        return target(*call.args)

    def _complete_allowed(self, made: Any, call: Call) -> None:
        if not (call.items or call.entries or call.state is not None or call.setter is not None):
            return
        if isinstance(made, _SHARED) and not self._permissions.everything:
            raise UnsafeError(f"the file tries to modify {made!r:.100}, which is not its own")
        _add_contents(made, call)
        if call.how == "subclass":
            _set_tensor_state(made, call.state)
        elif call.setter is not None:
            if not self._permissions.allows_object(call.setter):
                raise UnsafeError(
                    f"{call.name} gets its state from {call.setter!r:.100}",
                    "That is a function, which the file would call with arguments of its choice. "
                    f"Leave {call.name} inert, unless you trust both",
                )
            setter: Any = call.setter  # a live function by now
            setter(made, call.state)
        elif call.state is not None:
            _set_state(made, call.state)


def _inert(call: Call) -> Inert:
    from tensorkeep.core.tree.opaque import Opaque

    return Opaque(call)


def _unless_declined(step: Callable[..., Any], *args: Any) -> Any:
    try:
        return step(*args)
    except TensorkeepError:
        raise
    except _DECLINED:
        return REFUSED


def _has_own_base(call: Call, cls: type) -> bool:
    """`copyreg._reconstructor` also runs the base class that it is given."""
    if call.callee != _RECONSTRUCTOR:
        return True
    args: tuple[object, ...] = call.args
    return len(args) == 3 and any(args[1] is base for base in cls.__mro__)


def _create_tensor(target: Any, call: Call) -> Any:
    """Through a subclass, or a library's own function. Neither can take a numpy array."""
    torch, tensor = sys.modules.get("torch"), call.args[0]
    if not torch or not isinstance(tensor, torch.Tensor):
        return REFUSED
    if call.how == "rebuilt":
        return target(*original_arguments(call.args, *tensor.__reduce_ex__(2)))
    if not (isinstance(target, type) and issubclass(target, torch.Tensor)):
        return REFUSED
    if type(tensor) is target:
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().as_subclass(target).requires_grad_(tensor.requires_grad)


def _add_contents(made: Any, call: Call) -> None:
    if call.items and hasattr(made, "extend"):
        made.extend(call.items)
    else:
        for item in call.items:
            made.append(item)
    for key, value in call.entries:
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


def _set_tensor_state(tensor: Any, state: Any) -> None:
    """As torch's `_rebuild_from_type_v2` does."""
    if type(tensor).__setstate__ is not sys.modules["torch"].Tensor.__setstate__:
        tensor.__setstate__(state)
        return
    for attributes in state if isinstance(state, tuple) else (state,):
        for name, value in (attributes or {}).items():
            setattr(tensor, name, value)
