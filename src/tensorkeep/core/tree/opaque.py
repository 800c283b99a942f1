"""What users get in place of an object whose class was not run, and how to get the real one."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from tensorkeep.core.tree.children import Slot, boxed_slot, contents_slot, flatten_module
from tensorkeep.core.tree.nodes import Call
from tensorkeep.core.tree.paths import MODULE_REGISTRIES, is_module, module_fields
from tensorkeep.errors import UnsafeError, UsageError, listing, printable

_OWN_FIELDS = ("name", "args", "kwargs", "state")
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


class Opaque:
    """An inert record of an object: nothing was imported or called to make it.

    Its saved attributes read as attributes, and its items through `[]`. `name`, `args`, `kwargs`
    and `state` describe the record, unless the object itself had those names; `pickled`
    has all four in any case, and the `items` of a list or the `entries` of a mapping.
    Saving it with `tensorkeep.save` writes the original object back.
    """

    __slots__ = ("__weakref__", "pickled")
    pickled: Call

    def __init__(self, pickled: Call) -> None:
        object.__setattr__(self, "pickled", pickled)

    def __getattr__(self, name: str) -> Any:
        if name == "pickled" or name.startswith("__"):
            raise AttributeError(name)  # a file must not answer for Python's protocols
        if (holder := self._holder_of(name)) is not None:
            return holder[name]
        try:
            return self[name]
        except KeyError:
            if name in _OWN_FIELDS:
                return getattr(self.pickled, name)
            raise AttributeError(
                f"{self!r} has no saved attribute {name!r}. {self._how_to_allow()}"
            ) from None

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
        sequence = self._sequence()
        if sequence is not None and isinstance(key, int | slice):
            return sequence[key]
        for saved_key, value in self.items():
            if saved_key is key or (type(saved_key) is type(key) and saved_key == key):
                return value
        raise KeyError(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if slot := contents_slot(self.pickled):
            holder, key = _entry_slots(slot.value).get(key, (slot.value, key))
            holder[key] = value
            return
        entries = self.pickled.entries
        if not entries:
            raise TypeError(f"{self!r} was not saved as a mapping, so it takes no entries")
        keys = [saved_key for saved_key, _ in entries]
        at = keys.index(key) if key in keys else len(keys)
        entries[at : at + 1] = [(key, value)]

    def __iter__(self) -> Iterator[Any]:
        sequence = self._sequence()
        return iter(self.keys() if sequence is None else sequence)

    def __contains__(self, key: Any) -> bool:
        return any(key is saved or key == saved for saved in [*self, *self.keys()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True

    def items(self) -> list[tuple[Any, Any]]:
        """The entries of a mapping, or else the attributes."""
        if self.pickled.entries:
            return list(self.pickled.entries)
        if slot := contents_slot(self.pickled):
            return [(key, entry.value) for key, entry in _entry_slots(slot.value).items()]
        return [entry for holder in self._holders() for entry in holder.items()]

    def keys(self) -> list[Any]:
        return [key for key, _ in self.items()]

    def values(self) -> list[Any]:
        return [value for _, value in self.items()]

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except LookupError:
            return default

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> OrderedDict[str, Any]:
        """The parameters and persistent buffers of a module, named as the module would."""
        if not is_module(self.pickled):
            raise UsageError(f"{self!r} is not a torch.nn.Module", f"{self._how_to_allow()}")
        state = flatten_module(self.pickled, prefix)
        if destination is None:
            return state
        destination.update(state)  # for an allowed module that holds this one
        return destination  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsafeError(f"{self!r} is a record and cannot be called", f"{self._how_to_allow()}")

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Opaque,), self.pickled  # state comes last, so cycles copy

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
        """The items of a list, of a numbered module such as Sequential, or of a named tuple."""
        call = self.pickled
        if slot := contents_slot(call):
            return self.values() if type(slot.value) is list else None
        if call.items or isinstance(call.state, list):
            return call.items or call.state
        if "0" in (layers := module_fields(call).get("_modules", {})):
            return list(layers.values())
        return call.args if call.args and not call.entries and not self._holders() else None

    def _how_to_allow(self) -> str:
        advice = "To get the real object, import {} and pass it to load() in allow=[...]"
        return allow_advice([self.pickled.name], advice, are_classes=self.pickled.how == "new")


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
