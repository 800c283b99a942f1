"""numpy's arrays, scalars, dtypes and random generators.

numpy's own `__setstate__` believes a dtype's flags, so a file could have raw bytes taken for
pointers. Here a dtype is built anew from its description, through the public constructor.
"""

from __future__ import annotations

import re
import sys
from functools import cache, lru_cache
from math import prod
from typing import Any

import numpy as np

from tensorkeep.core.tree.nodes import Global
from tensorkeep.frameworks.constructors import Constructor, OrdinaryNames, only, require
from tensorkeep.pickling import numpy_arrays
from tensorkeep.pickling.numpy_arrays import NUMPY_MOST_DIMS, item_size

_TYPE_CODE = re.compile(r"[biufcmMOSUV]\d{0,9}")
_TIME_UNIT = re.compile(r"[A-Za-z]{1,7}")
_MOST_FIELDS = 10_000
_LARGEST_POOL = 1024
_PICKLE, _SEEDS = "numpy.random._pickle", "numpy.random.bit_generator"


def names_in(module: str) -> OrdinaryNames:
    if module.startswith("ml_dtypes"):
        return _ml_dtypes_names()
    return _random_names() if module.startswith("numpy.random") else _NAMES


def _dtype(code: Any, _align: Any = False, _copy: Any = True) -> np.dtype[Any]:
    if isinstance(code, type) and issubclass(code, np.generic):  # as ml_dtypes' types are saved
        return np.dtype(code)
    require(_TYPE_CODE.fullmatch(only(str, code)))
    return np.dtype("O" if code[0] == "O" else code)


def _described_dtype(descr: Any) -> np.dtype[Any]:
    require(item_size(descr) is not None)
    return np.lib.format.descr_to_dtype(descr)


def _string_dtype(coerce: Any, *missing: Any) -> Any:
    require(len(missing) < 2 and all(type(value) in (type(None), float, str) for value in missing))
    options = {"na_object": missing[0]} if missing else {}
    return np.dtypes.StringDType(coerce=bool(coerce), **options)


def _restore_dtype(plain: np.dtype[Any], state: Any) -> np.dtype[Any]:
    _, order, subarray, names, fields, itemsize, *more = only(tuple, state)
    metadata = more[2] if len(more) > 2 else None
    if subarray is not None:
        base, shape = only(tuple, subarray)
        return np.dtype((_checked(base), _shape(shape)))
    if names is not None:
        require(plain.kind == "V" and len(only(tuple, names)) <= _MOST_FIELDS)
        members = [only(tuple, only(dict, fields)[only(str, name)]) for name in names]
        description: Any = {
            "names": list(names),
            "formats": [_checked(member[0]) for member in members],
            "offsets": [only(int, member[1]) for member in members],
            "titles": [only(str, member[2]) if len(member) > 2 else None for member in members],
            "itemsize": only(int, itemsize),
        }
        require(_field_count(description["formats"]) <= _MOST_FIELDS)
        is_aligned = len(more) > 1 and only(int, more[1]) & 0x80
        return np.dtype((plain.type, np.dtype(description, align=bool(is_aligned))))
    if plain.kind in "mM":
        metadata, (unit, count, *_) = only(tuple, metadata)
        unit = unit.decode() if type(unit) is bytes else only(str, unit)
        require(_TIME_UNIT.fullmatch(unit))
        if unit != "generic":
            plain = np.dtype(f"{plain.kind}8[{only(int, count)}{unit}]")
    require(order in ("<", ">", "|", "="))
    if order == ">":
        plain = plain.newbyteorder(">")
    return np.dtype(plain, metadata=only(dict, metadata)) if metadata else plain


def _field_count(formats: list[np.dtype[Any]]) -> int:
    """Nested fields too, since a few shared dtypes can stand for billions."""
    pending, count = list(formats), 0
    while pending and count <= _MOST_FIELDS:
        dtype = pending.pop().base
        count += 1
        pending += [dtype[name] for name in dtype.names or ()]
    return count


def _checked(dtype: Any) -> np.dtype[Any]:
    require(isinstance(dtype, np.dtype))
    return dtype  # type: ignore[no-any-return]


def _shape(shape: Any) -> tuple[int, ...]:
    require(len(only(tuple, shape)) <= NUMPY_MOST_DIMS)
    require(all(0 <= only(int, count) < 1 << 63 for count in shape))
    return shape  # type: ignore[no-any-return]


def _blank_array(cls: Any, *_: Any) -> Any:
    require(cls is np.ndarray)
    return np.empty(0, np.int8)


def _restore_array(array: Any, state: Any) -> Any:
    shape, dtype, is_fortran, data = only(tuple, state)[-4:]
    count, dtype = prod(_shape(shape)), _checked(dtype)
    require(dtype.subdtype is None)
    if dtype.hasobject:
        require(len(only(list, data)) == count and dtype.itemsize <= 1024)
        require(dtype.kind != "T" or all(type(text) in (type(None), float, str) for text in data))
    else:
        data = _elements(data, dtype)
        require(len(data) == count * dtype.itemsize and (dtype.itemsize or count < 1 << 20))
        data = bytes(bytearray(data))  # numpy adopts these, and writes to them
    # In place, since an array of objects may contain itself.
    array.__setstate__((1, shape, dtype, bool(is_fortran), data))
    return array


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    """Protocol 5's spelling of an array."""
    require(not _checked(dtype).hasobject and order in ("C", "F", "K"))
    array = np.frombuffer(bytearray(_elements(data, dtype)), dtype)
    if axes is not None:
        return array.reshape(_shape(shape)).transpose(_shape(axes))
    return array.reshape(_shape(shape), order=order)


def _scalar(dtype: Any, data: Any) -> Any:
    require(not _checked(dtype).hasobject and len(_bytes(data)) == dtype.itemsize)
    return np.frombuffer(bytearray(_elements(data, dtype)), dtype)[0] if data else dtype.type()


def _elements(data: Any, dtype: np.dtype[Any]) -> bytes | bytearray:
    """numpy takes any four bytes for a character, and fails only when one is looked at."""
    raw = _bytes(data)
    if raw and dtype.base.kind in "UV":
        rows = np.frombuffer(raw, np.uint8).reshape(-1, dtype.itemsize)
        require((rows.max(axis=0) <= _highest_bytes(dtype)).all())
    return raw


@lru_cache(maxsize=16)
def _highest_bytes(dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    highest = np.full(dtype.itemsize, 0xFF, np.uint8)
    pending = [np.frombuffer(highest.data, dtype)]
    while pending:
        field = pending.pop()
        pending += [field[name] for name in field.dtype.names or ()]
        if field.dtype.kind == "U":
            field[...] = chr(sys.maxunicode) * (field.itemsize // 4)
    return highest


def _bytes(data: Any) -> bytes | bytearray:
    if type(data) is str:
        return data.encode("latin-1")
    require(type(data) in (bytes, bytearray))
    return data  # type: ignore[no-any-return]


def _scalar_types() -> dict[Global, Any]:
    names = {
        Global("numpy", name): kind for name, kind in np.sctypeDict.items() if type(name) is str
    }
    return names | {Global("numpy", "record"): np.record}


_NAMES = OrdinaryNames(
    {
        numpy_arrays.DTYPE: Constructor(_dtype, _restore_dtype),
        Global("numpy._core._internal", "_convert_to_stringdtype_kwargs"): Constructor(
            _string_dtype
        ),
        numpy_arrays.FROM_DESCR: Constructor(_described_dtype),
        **dict.fromkeys(numpy_arrays.RECONSTRUCT, Constructor(_blank_array, _restore_array)),
        **dict.fromkeys(numpy_arrays.SCALAR, Constructor(_scalar)),
        **dict.fromkeys(numpy_arrays.FROM_BUFFER, Constructor(_from_buffer)),
    },
    {numpy_arrays.NDARRAY: np.ndarray, **_scalar_types()},
)


# Random generators. Their own setters accept positions that lie outside their state.


@cache
def _engines() -> dict[str, Any]:
    names = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
    return {name: getattr(np.random, name) for name in names}


def _engine(which: Any = "MT19937", _maker: Any = None) -> np.random.BitGenerator:
    """Each release of numpy names it differently: by text, by class, or as an instance."""
    if type(which) in _engines().values():
        return which  # type: ignore[no-any-return]
    name = (
        which.__name__ if any(which is kind for kind in _engines().values()) else only(str, which)
    )
    return _engines()[name](0)  # type: ignore[no-any-return]


def _checked_state(state: Any) -> Any:
    inner = only(dict, only(dict, state).get("state"))
    require(0 <= inner.get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4)
    return state


def _restore_engine(engine: Any, state: Any) -> Any:
    if type(state) is tuple and state[1] is not None:
        engine = type(engine)(only(np.random.SeedSequence, state[1]))
    engine.state = _checked_state(state[0] if type(state) is tuple else state)
    return engine


def _restore_generator(generator: np.random.Generator, state: Any) -> np.random.Generator:
    generator.bit_generator.state = _checked_state(state)
    return generator


def _restore_legacy(generator: np.random.RandomState, state: Any) -> np.random.RandomState:
    if type(state) is tuple:  # until numpy 1.17
        require(0 <= only(int, state[2]) <= 624)
    generator.set_state(state if type(state) is tuple else _checked_state(state))
    return generator


def _seeds(_cls: Any, _checksum: Any, state: Any) -> np.random.SeedSequence:
    blank = np.random.SeedSequence(0)
    return blank if state is None else _restore_seeds(blank, state)


def _restore_seeds(_: np.random.SeedSequence, state: Any) -> np.random.SeedSequence:
    entropy, spawned, _pool, pool_size, key = only(tuple, state)[:5]
    words = [entropy] if isinstance(entropy, int | np.integer) else entropy
    require(len(words) + len(only(tuple, key)) + only(int, pool_size) <= _LARGEST_POOL)
    require(all(isinstance(word, int | np.integer) for word in (*words, *key)))
    require(all(int(word).bit_length() <= 4096 for word in (*words, *key)))
    return np.random.SeedSequence(
        entropy, spawn_key=key, pool_size=pool_size, n_children_spawned=only(int, spawned)
    )


@cache
def _random_names() -> OrdinaryNames:
    """Made on demand, since numpy.random takes long to import."""
    return OrdinaryNames(
        {
            Global(_PICKLE, "__bit_generator_ctor"): Constructor(_engine, _restore_engine),
            Global(_PICKLE, "__generator_ctor"): Constructor(
                lambda *args: np.random.Generator(_engine(*args)), _restore_generator
            ),
            Global(_PICKLE, "__randomstate_ctor"): Constructor(
                lambda *args: np.random.RandomState(_engine(*args)), _restore_legacy
            ),
            Global("numpy.random", "__RandomState_ctor"): Constructor(
                lambda: np.random.RandomState(0), _restore_legacy
            ),
            Global(_SEEDS, "__pyx_unpickle_SeedSequence"): Constructor(_seeds, _restore_seeds),
        },
        {
            Global(_SEEDS, "SeedSequence"): np.random.SeedSequence,
            **{Global(engine.__module__, name): engine for name, engine in _engines().items()},
        },
    )


@cache
def _ml_dtypes_names() -> OrdinaryNames:
    """The scalar types that ml_dtypes adds to numpy, such as bfloat16."""
    import ml_dtypes

    exported = (getattr(ml_dtypes, name) for name in ml_dtypes.__all__)
    scalars = (kind for kind in exported if isinstance(kind, type) and issubclass(kind, np.generic))
    return OrdinaryNames(references={Global("ml_dtypes", kind.__name__): kind for kind in scalars})
