"""The global random generators, as values that `weights_only=True` loads."""

from __future__ import annotations

import random
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tensorkeep.errors import TensorkeepWarning, listing
from tensorkeep.training.stores.devices import (
    Devices,
    Relocation,
    devices_of,
    each_device,
    in_use,
    is_present,
    kind_of,
)


def random_state(objects: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`objects` show which accelerators the run uses, besides the current ones."""
    version, words, gaussian = random.getstate()
    devices = devices_of(objects or {})
    others = [device for device in each_device(devices) if kind_of(device) != "cuda"]
    return {
        "python": (version, torch.from_numpy(np.array(words, np.int64)), gaussian),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        # Asking would start CUDA in a process that has not used it.
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "accelerators": {
            device: _module(device).get_rng_state(torch.device(device))
            for device in others
            if hasattr(_module(device), "get_rng_state")
        },
        "devices": devices,
    }


def set_random_state(state: dict[str, Any], objects: Mapping[str, Any] | None = None) -> None:
    """An accelerator's state follows its `objects` to the index that they are on now."""
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(_with_arrays(state["numpy"]))
    torch.set_rng_state(state["torch"])
    saved = {f"cuda:{index}": each for index, each in enumerate(state["cuda"])}
    saved |= state.get("accelerators", {})  # 0.1.0 has neither these nor the devices
    if lost := _set_on_devices(saved, state.get("devices"), objects or {}):
        warnings.warn(
            f"the checkpoint has the random state of {listing(lost)}, which this process has no "
            "device for, so random numbers may differ from the saved run's",
            TensorkeepWarning,
            stacklevel=2,
        )


def _set_on_devices(
    saved: dict[str, torch.Tensor], devices: Devices | None, objects: Mapping[str, Any]
) -> list[str]:
    """Returns the devices that the run used, and whose state has nowhere to go."""
    kinds = {kind_of(device) for device in saved}
    usable = {kind for kind in kinds if _start(kind)}
    copies = [
        (device, device) for device in saved if kind_of(device) in usable and is_present(device)
    ]
    # The moves come last and in reverse, so that of two claims on a device the first object's wins.
    moves = reversed(Relocation(devices or {}, objects).moves.items())
    copies += [(new, old) for old, new in moves if old in saved]
    for device, source in copies:
        _module(device).set_rng_state(saved[source], torch.device(device))
    used = [*saved] if devices is None else in_use(devices)
    return [device for device in used if device in saved and device not in dict(copies).values()]


def _start(kind: str) -> bool:
    """Until it has started, a state is only queued, and an earlier seed is replayed over it."""
    with suppress(RuntimeError):  # as in a forked child
        if is_present(kind):
            _module(kind).get_rng_state(torch.device(kind))
            return True
    return False


def _module(device: str) -> Any:
    return getattr(torch, kind_of(device), None)


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(inner) for key, inner in value.items()}
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(inner) for key, inner in value.items()}
    return value.numpy() if isinstance(value, torch.Tensor) else value
