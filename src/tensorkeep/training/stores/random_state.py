"""The global random generators, as values that `weights_only=True` loads."""

from __future__ import annotations

import random
import warnings
from typing import Any

import numpy as np
import torch

from tensorkeep.errors import TensorkeepWarning


def random_state() -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    # Asking would start CUDA in a process that has not used it.
    on_devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {
        "python": (version, torch.from_numpy(np.array(words, np.int64)), gaussian),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        "cuda": on_devices,
    }


def set_random_state(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(_with_arrays(state["numpy"]))
    torch.set_rng_state(state["torch"])
    devices = torch.cuda.device_count() if state["cuda"] else 0
    for device, saved in enumerate(state["cuda"][:devices]):
        torch.cuda.set_rng_state(saved, device)
    if devices < len(state["cuda"]):
        warnings.warn(
            f"the checkpoint has the random state of {len(state['cuda'])} CUDA devices and this "
            f"process has {devices}, so random numbers may differ from the saved run's",
            TensorkeepWarning,
            stacklevel=2,
        )


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(inner) for key, inner in value.items()}
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(inner) for key, inner in value.items()}
    return value.numpy() if isinstance(value, torch.Tensor) else value
