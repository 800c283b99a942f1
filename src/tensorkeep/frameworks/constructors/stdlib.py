"""The standard library's ordinary values."""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import fractions
import os
import pathlib
import random
import types
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorkeep.core.tree.nodes import Global
from tensorkeep.frameworks.constructors import Constructor, OrdinaryNames, only, require
from tensorkeep.pickling.containers import hidden_method

_NONE = type(None)
_LONGEST_NUMBER = 4300  # digits


def _taking(create: Callable[..., Any], *allowed: type) -> Constructor:
    """A constructor that is harmless for arguments of exactly the `allowed` types."""

    def checked(*args: Any) -> Any:
        require(all(type(arg) in allowed for arg in args))
        return create(*args)

    return Constructor(checked)


def _small(create: Callable[..., Any], *allowed: type) -> Constructor:
    """As `_taking`, for constructors whose time grows faster than their arguments."""

    def checked(*args: Any) -> Any:
        for arg in args:
            require(type(arg) is not int or arg.bit_length() < 4 * _LONGEST_NUMBER)
            require(type(arg) is not str or len(arg) < _LONGEST_NUMBER)
        return create(*args)

    return _taking(checked, *allowed)


def _fraction(*args: Any) -> fractions.Fraction:
    require(not any(type(arg) is str and "e" in arg.lower() for arg in args))  # as in 1e999999999
    return fractions.Fraction(*args)


def _bytearray(data: Any = b"", encoding: Any = None) -> bytearray:
    if encoding in ("latin-1", "latin1"):
        return bytearray(only(str, data), "latin-1")
    require(encoding is None)
    return bytearray(only(bytes, data))  # never a number, which would be a size


def _attributes(target: Any, state: Any) -> Any:
    require(not hidden_method(type(target), only(dict, state)))
    vars(target).update(state)
    return target


def _defaultdict(factory: Any = None) -> collections.defaultdict[Any, Any]:
    return collections.defaultdict(factory)


def _deque(items: Any = (), most: Any = None) -> collections.deque[Any]:
    require(type(items) in (list, tuple) and type(most) in (int, _NONE))
    return collections.deque(items, most)


def _counter(counts: Any = None) -> collections.Counter[Any]:
    return collections.Counter(None if counts is None else only(dict, counts))


def _random_state(generator: random.Random, state: Any) -> random.Random:
    generator.setstate(only(tuple, state))
    return generator


def _uuid_state(_: uuid.UUID, state: Any) -> uuid.UUID:
    return uuid.UUID(int=only(int, only(dict, state).get("int")))


_IS_WINDOWS = os.name == "nt"
_PATHS = {
    "PosixPath": pathlib.PurePosixPath if _IS_WINDOWS else pathlib.PosixPath,
    "WindowsPath": pathlib.WindowsPath if _IS_WINDOWS else pathlib.PureWindowsPath,
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
_MOMENT = (bytes, int, datetime.timezone, _NONE)
_CONSTRUCTORS = {
    "builtins.bytearray": Constructor(_bytearray),
    "builtins.complex": _taking(complex, float, int),
    "builtins.int": _small(int, int, str),
    "builtins.float": _small(float, float, int, str),
    "builtins.range": _small(range, int),
    "builtins.slice": Constructor(slice),
    "argparse.Namespace": Constructor(_taking(argparse.Namespace).create, _attributes),
    "types.SimpleNamespace": Constructor(_taking(types.SimpleNamespace).create, _attributes),
    "collections.defaultdict": Constructor(_defaultdict, container=True),
    "collections.deque": Constructor(_deque, container=True),
    "collections.Counter": Constructor(_counter, container=True),
    "datetime.date": _taking(datetime.date, bytes, int),
    "datetime.time": _taking(datetime.time, *_MOMENT),
    "datetime.datetime": _taking(datetime.datetime, *_MOMENT),
    "datetime.timedelta": _small(datetime.timedelta, int),
    "datetime.timezone": _taking(datetime.timezone, datetime.timedelta, str),
    "decimal.Decimal": _taking(decimal.Decimal, str),
    "fractions.Fraction": _small(_fraction, int, str),
    "random.Random": Constructor(_taking(partial(random.Random, 0)).create, _random_state),
    "uuid.UUID": Constructor(_taking(partial(uuid.UUID, int=0)).create, _uuid_state),
    **{
        f"{module}.{name}": _taking(kind, str)
        for name, kind in _PATHS.items()
        for module in ("pathlib", "pathlib._local")
    },
}
# As the factory of a defaultdict, or the class of a hyperparameter.
_TYPES = (
    *(bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset, object),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter),
)

NAMES = OrdinaryNames(
    {Global.parse(name): kind for name, kind in _CONSTRUCTORS.items()},
    {
        **{Global(kind.__module__, kind.__name__): kind for kind in _TYPES},
        Global("builtins", "Ellipsis"): ...,
    },
)
