"""What users get in place of an object whose class was not run, and how to get the real one."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from tensorkeep.core.tree.children import (
    MODULE_REGISTRIES,
    Slot,
    boxed_slot,
    contents_slot,
    flatten_module,
    is_module,
    module_fields,
)
from tensorkeep.core.tree.copier import COPYING
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, Inert, expect_dict
from tensorkeep.errors import UnsafeError, UsageError, listing, printable

_OWN_FIELDS = ("name", "args", "kwargs", "state")
_MODULE_LISTS = [
    f"torch.nn.modules.container.{name}" for name in ("Sequential", "ModuleList", "ParameterList")
]
# The parts of the standard library whose classes only hold data. Any other may start a process,
# open a file or compile code, and `__main__` is the user's own.
_DATA = (
    *("__main__.", "argparse.Namespace", "array.", "collections.", "datetime.", "decimal."),
    *("enum.", "fractions.", "ipaddress.", "pathlib.", "random.", "types.SimpleNamespace", "uuid."),
    *("zoneinfo.", "typing.Any"),
)
_PYTHON_2 = ("__builtin__", "commands", "cPickle", "popen2")
# Libraries, and parts of them, whose purpose is to load or run more code.
_LOADERS = (
    *("cloudpickle.", "dill.", "joblib.", "pip.", "setuptools.", "yaml.", "pandas.io.", "IPython."),
    *("numpy.load", "numpy.f2py.", "numpy.testing.", "torch.hub.", "torch.load", "torch.package."),
    *("torch.serialization.", "torch.storage._load_from_bytes", "torch.utils.collect_env."),
    *("torch.utils.cpp_extension.", "torch.utils.bottleneck.", "torch.fx.graph_module."),
)


class Opaque(Inert):
    """An inert record of an object: nothing was imported or called to make it.

    Its saved attributes read as attributes, and its items through `[]`. `name`, `args`, `kwargs`
    and `state` describe the record, unless the object itself had those names; `pickled`
    has all four in any case, and the `items` of a list or the `entries` of a mapping.
    Saving it with `tensorkeep.save` writes the original object back.

    What only its class could answer raises `TypeError`: whether it equals something, its hash, and
    its truth, length and members unless it was saved as a container.
    """

    __slots__ = ("__is_key__", "__weakref__")

    def __init__(self, pickled: Call) -> None:
        object.__setattr__(self, "pickled", pickled)

    def __getattr__(self, name: str) -> Any:
        if name == "pickled" or name.startswith("__"):
            raise AttributeError(name)  # a file must not answer for Python's protocols
        if (holder := self._holder_of(name)) is not None:
            return holder[name]
        for key, value in self.items():
            if type(key) is str and key == name:
                return value
        # The name of an enum's member is in no file, and that of its class would pass for it.
        if name in _OWN_FIELDS and not (name == "name" and _may_be_enum(self.pickled)):
            return getattr(self.pickled, name)
        raise AttributeError(f"{self!r} has no saved attribute {name!r}. {self._how_to_allow()}")

    def __setattr__(self, name: str, value: Any) -> None:
        if contents_slot(self.pickled) and not name.startswith("_"):
            self[name] = value
            return
        holders = self.pickled.attribute_dicts()
        if not holders:
            raise AttributeError(f"{self!r} was saved without attributes, so it takes none")
        (self._holder_of(name) or holders[0])[name] = value

    def __dir__(self) -> list[str]:
        saved = [name for holder in self._holders() for name in holder if isinstance(name, str)]
        return [*object.__dir__(self), *_OWN_FIELDS, *saved]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            if (sequence := self._sequence()) is not None:
                return sequence[key]
            if isinstance(self.pickled.state, list):  # as a Lua object's table can be
                return self.pickled.state[key]
        if (at := _position(entries := self.items(), key)) is None:
            raise KeyError(key)
        return entries[at][1]

    def __setitem__(self, key: Any, value: Any) -> None:
        if slot := contents_slot(self.pickled):
            holder: Any  # it holds live objects
            holder, key = _entry_slots(slot.value).get(key, (slot.value, key))
            holder[key] = value
            return
        entries = self.pickled.entries
        if not entries:
            raise TypeError(f"{self!r} was not saved as a mapping, so it takes no entries")
        if (at := _position(entries, key)) is None:
            entries.append((key, value))
        else:
            entries[at] = (key, value)

    def __iter__(self) -> Iterator[Any]:
        members: Iterator[Any] = iter(self._members("what it iterates over"))
        return members

    def __len__(self) -> int:
        return len(self._members("its length"))

    def __contains__(self, key: Any) -> bool:
        if (sequence := self._sequence()) is not None:
            return key in sequence
        if _position(self.items(), key) is not None:
            return True
        members = self._members(f"whether it holds {key!r:.80}")
        # Comparing a record raises, unless the answer is known.
        return key in [each for each in members if Opaque in (type(each), type(key))]

    def __bool__(self) -> bool:
        if is_module(self.pickled) and self._sequence() is None and not self._is_mapping():
            return True
        return bool(self._members("whether it is true"))

    def __eq__(self, other: object) -> bool:
        if other is self:
            return True
        if other is None or type(other) is Global or is_module(self.pickled):
            return False
        mine, theirs = self.pickled, other.pickled if type(other) is Opaque else None
        if theirs and mine.how == theirs.how == "reference" and mine.callee == theirs.callee:
            return True
        raise self._unknown("what it equals")

    def __hash__(self) -> int:
        """By identity, which is right for a module, and lets the file's own dicts be built."""
        if COPYING.get():
            object.__setattr__(self, "__is_key__", True)
        elif not (hasattr(self, "__is_key__") or is_module(self.pickled)):
            raise self._unknown("its hash")
        return object.__hash__(self)

    def __str__(self) -> str:
        call = self.pickled
        if call.args and call.how in ("call", "new") and not is_module(call):
            raise self._unknown("its text")  # a value, such as a path or a member of an enum
        return repr(self)

    def items(self) -> list[tuple[Any, Any]]:
        """The entries of a mapping, or else the attributes."""
        if self.pickled.entries:
            return list(self.pickled.entries)
        if slot := contents_slot(self.pickled):
            return [(key, entry.value) for key, entry in _entry_slots(slot.value).items()]
        if self._is_mapping():  # a ModuleDict or a ParameterDict
            return list(_registered(self.pickled).items())
        return [entry for holder in self._holders() for entry in holder.items()]

    def keys(self) -> list[Any]:
        return [key for key, _ in self.items()]

    def values(self) -> list[Any]:
        return [value for _, value in self.items()]

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except LookupError:
            if self._sequence() is None:
                _ = key in self  # raises if the object may have held it in a way of its own
            return default

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> OrderedDict[str, Any]:
        """The parameters and persistent buffers of a module, named as the module would."""
        if not is_module(self.pickled):
            raise UsageError(f"{self!r} is not a torch.nn.Module", f"{self._how_to_allow()}")
        unreadable: list[str] = []
        state = flatten_module(self.pickled, prefix, unreadable)
        if unreadable:
            raise UsageError(
                f"only their classes can give the weights of {listing(unreadable)} in {self!r}",
                "If you trust the file, load it with weights_only=False",
                paths=unreadable,
            )
        for name, value in () if keep_vars else state.items():
            if hasattr(type(value), "detach"):
                state[name] = value.detach()
        if destination is None:
            return state
        destination.update(state)  # for an allowed module that holds this one
        return destination  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsafeError(f"{self!r} is a record and cannot be called", f"{self._how_to_allow()}")

    def __reduce__(self) -> tuple[Any, ...]:
        new = _new_key if hasattr(self, "__is_key__") else object.__new__
        return new, (Opaque,), self.pickled  # state comes last, so cycles copy

    def __setstate__(self, pickled: Call) -> None:
        object.__setattr__(self, "pickled", pickled)

    def __repr__(self) -> str:
        names = [key[:30] for key in self.keys() if isinstance(key, str) and key[:1] != "_"]
        shown = ", ".join([*names[:4], "..."] if len(names) > 4 else names)
        return printable(f"<Opaque {self.pickled.name[:200]}{f': {shown}' if shown else ''}>")

    def _holders(self) -> list[dict[Any, Any]]:
        if fields := module_fields(self.pickled):
            registries = [fields.get(name) for name in MODULE_REGISTRIES]
            return [*(found for found in registries if isinstance(found, dict)), fields]
        return self.pickled.attribute_dicts()

    def _holder_of(self, name: str) -> dict[Any, Any] | None:
        return next((holder for holder in self._holders() if name in holder), None)

    def _sequence(self) -> Any:
        """The items of a list, of a module such as Sequential, or of a named tuple."""
        call = self.pickled
        if slot := contents_slot(call):
            return self.values() if type(slot.value) is list else None
        if call.items:
            return call.items
        if fields := module_fields(call):
            inside = _registered(call)
            is_numbered = "0" in expect_dict(fields["_modules"]) and not self._is_mapping()
            return list(inside.values()) if is_numbered or call.name in _MODULE_LISTS else None
        # One argument is as likely the value of a subclass of int, str or tuple.
        is_named_tuple = call.how == "new" and len(call.args) > 1
        return call.args if is_named_tuple and not call.entries and call.state is None else None

    def _is_mapping(self) -> bool:
        call = self.pickled
        if is_module(call):
            return call.name.endswith(("ModuleDict", "ParameterDict"))
        return bool(call.entries or contents_slot(call))

    def _members(self, question: str) -> Any:
        """Its items or its keys, if it is known to be a container."""
        if (sequence := self._sequence()) is not None:
            return sequence
        if self._is_mapping():
            return self.keys()
        raise self._unknown(question)

    def _unknown(self, question: str) -> TypeError:
        cause = f"{self!r} is a record, and only its class could tell {question}"
        return TypeError(f"{cause}. {self._how_to_allow()}")

    def _how_to_allow(self) -> str:
        advice = "To get the real object, import {} and pass it to load() in allow=[...]"
        return allow_advice([self.pickled.name], advice, are_classes=self.pickled.how == "new")


def _new_key(cls: type[Opaque]) -> Opaque:
    """The copy of a key, which has to be hashed again."""
    made = object.__new__(cls)
    object.__setattr__(made, "__is_key__", True)
    return made


def _position(entries: list[tuple[Any, Any]], key: Any) -> int | None:
    """Of the entry for `key`. One of the same type wins, since to Lua 1 and true are two keys."""
    equal = None
    for at, (saved, _) in enumerate(entries):
        are_records = type(saved) is Opaque or type(key) is Opaque
        if saved is key or (not are_records and (saved == key) is True):
            if type(saved) is type(key):
                return at
            equal = at
    return equal


def _may_be_enum(call: Call) -> bool:
    """Whether it is a class of the user's or of a library, called with one plain value."""
    is_class = call.name.rpartition(".")[2][:1].isupper() and not reaches_the_system(call.name)
    has_value = len(call.args) == 1 and type(call.args[0]) in ATOMS
    return call.how == "call" and is_class and has_value and call.state is None


def _registered(module: Call) -> dict[Any, Any]:
    """What a module that is a container holds: its parameters, or else its modules."""
    registry = (
        "_parameters" if module.name.endswith(("ParameterList", "ParameterDict")) else "_modules"
    )
    return expect_dict(module_fields(module)[registry])


def _entry_slots(contents: Any) -> dict[Any, Slot]:
    """Where each value is, of an object that stands for a dict or a list."""
    keys = contents if isinstance(contents, dict) else range(len(contents))
    records = {key: each.pickled if type(each := contents[key]) is Opaque else None for key in keys}
    return {key: boxed_slot(record) or Slot(contents, key) for key, record in records.items()}


def reaches_the_system(name: str) -> bool:
    """Whether a file that may use this dotted name could do harm with it."""
    package = name.partition(".")[0]
    is_standard = package in sys.stdlib_module_names or package in _PYTHON_2
    is_reexported = ".subprocess." in name or ".os." in name  # by a module that imports them
    return (
        (is_standard and not name.startswith(_DATA)) or name.startswith(_LOADERS) or is_reexported
    )


def allow_advice(names: Iterable[str], advice: str, *, are_classes: bool = False) -> str:
    """`advice` on allowing, with `{}` for the classes among `names`, and warnings on the rest.

    Nothing is imported to find out, so `allow=` is advised only for what looks like a class of a
    library or of the user's own. A function, once allowed, runs on any arguments that a file has.
    """
    classes, functions, harmful = [], [], []
    for name in names:
        if reaches_the_system(name):
            harmful.append(name)
        elif are_classes or name.rpartition(".")[2].lstrip("_")[:1].isupper():
            classes.append(name)
        else:
            functions.append(name)
    sentences = []
    if harmful:
        sentences.append(f"Through {listing(harmful)} a file could run any code, so leave it inert")
    if functions:
        sentences.append(
            f"{listing(functions)} may be a function, which a file can call with any arguments"
        )
    if classes:
        sentences.append(advice.format(listing(classes)))
    return ". ".join(sentences)
