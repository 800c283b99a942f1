"""numpy's random generators. Their own setters accept positions that lie outside their state."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkeep.core.tree.nodes import Global
from tensorkeep.frameworks.safe_types.registry import Known, SafeType, only, require

_ENGINES = {
    engine.__name__: engine
    for engine in (
        *(np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM),
        *(np.random.Philox, np.random.SFC64),
    )
}
_LARGEST_POOL = 1024


def _engine(which: Any = "MT19937", _maker: Any = None) -> np.random.BitGenerator:
    """Each release of numpy names it differently: by text, by class, or as an instance."""
    if type(which) in _ENGINES.values():
        return which  # type: ignore[no-any-return]
    name = which.__name__ if any(which is kind for kind in _ENGINES.values()) else only(str, which)
    return _ENGINES[name](0)


def _checked(state: Any) -> Any:
    inner = only(dict, only(dict, state).get("state"))
    require(0 <= inner.get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4)
    return state


def _restore_engine(engine: Any, state: Any) -> Any:
    if type(state) is tuple and state[1] is not None:
        engine = type(engine)(only(np.random.SeedSequence, state[1]))
    engine.state = _checked(state[0] if type(state) is tuple else state)
    return engine


def _restore_generator(generator: np.random.Generator, state: Any) -> np.random.Generator:
    generator.bit_generator.state = _checked(state)
    return generator


def _restore_legacy(generator: np.random.RandomState, state: Any) -> np.random.RandomState:
    if type(state) is tuple:  # until numpy 1.17
        require(0 <= only(int, state[2]) <= 624)
    generator.set_state(state if type(state) is tuple else _checked(state))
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


_PICKLE, _SEEDS = "numpy.random._pickle", "numpy.random.bit_generator"
KNOWN = Known(
    {
        Global(_PICKLE, "__bit_generator_ctor"): SafeType(_engine, _restore_engine),
        Global(_PICKLE, "__generator_ctor"): SafeType(
            lambda *args: np.random.Generator(_engine(*args)), _restore_generator
        ),
        Global(_PICKLE, "__randomstate_ctor"): SafeType(
            lambda *args: np.random.RandomState(_engine(*args)), _restore_legacy
        ),
        Global("numpy.random", "__RandomState_ctor"): SafeType(
            lambda: np.random.RandomState(0), _restore_legacy
        ),
        Global(_SEEDS, "__pyx_unpickle_SeedSequence"): SafeType(_seeds, _restore_seeds),
    },
    {
        Global(_SEEDS, "SeedSequence"): np.random.SeedSequence,
        **{Global(engine.__module__, name): engine for name, engine in _ENGINES.items()},
    },
)
