"""The devices that a run uses, the global random generators, and moving both to other devices."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.errors import TensorkeepWarning, listing
from tensorkeep.sharded.assembly import AssembledStorage
from tensorkeep.training.live import live_parameters

Devices = dict[str, list[str]]  # for each object's name, its accelerators in order of first use
_CURRENT = ""  # in place of a name: the current device of each kind that has started


def _devices_of(objects: Mapping[str, Any]) -> Devices:
    devices = {name: found for name, obj in objects.items() if (found := _accelerators(obj))}
    kinds = ("cuda", "xpu", "mtia", "hpu", torch._C._get_privateuse1_backend_name())
    # Asking one that has not started would start it. MPS cannot say, and shows by its tensors.
    started = filter(_has_started, kinds)
    devices[_CURRENT] = [f"{kind}:{getattr(torch, kind).current_device()}" for kind in started]
    return devices


def _in_use(devices: Devices) -> list[str]:
    """The objects' devices, or if they are on none, the current ones."""
    named = {name: found for name, found in devices.items() if name != _CURRENT}
    return _each_device(named or devices)


def _has_started(kind: str) -> bool:
    is_initialized = getattr(getattr(torch, kind, None), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def _is_present(location: str) -> bool:
    kind, _, index = location.partition(":")
    module: Any = getattr(torch, kind, None)
    if not (hasattr(module, "device_count") and module.is_available()):
        return False
    return (index or "0").isdigit() and int(index or 0) < int(module.device_count())


def parameters_of(owner: object) -> list[torch.Tensor]:
    if isinstance(owner, torch.optim.Optimizer):
        return live_parameters(owner)
    return list(owner.parameters()) if isinstance(owner, torch.nn.Module) else []


class Relocation:
    """Maps each saved device to the one that its objects are on now, or else to the current one.

    Args:
        saved: What `_devices_of` gave when this rank saved.
        has_peers: Whether other ranks run too, whose devices this one must keep off.
    """

    def __init__(
        self, saved: Devices, objects: Mapping[str, Any], *, has_peers: bool = False
    ) -> None:
        live = _devices_of(objects)
        self._has_peers = has_peers
        self._live, self._saved = _in_use(live), _in_use(saved)
        self.moves: dict[str, str] = {}
        for name in live:
            for kind in {_kind_of(device) for device in live[name]}:
                if name == _CURRENT and _of_kind(kind, self.moves):
                    continue  # objects are better evidence: the current device may be the default
                before, now = (_of_kind(kind, each.get(name, ())) for each in (saved, live))
                for old, new in zip(before, now, strict=False):
                    self.moves.setdefault(old, new)

    def map_location(self, node: Node) -> str | dict[str, str]:
        """Where the tensors of `node` go, for which no live tensor is a template."""
        if not torch.accelerator.is_available():
            return "cpu"
        storages = Table.of(node).by_storage()
        for storage in storages:
            if isinstance(storage, AssembledStorage):
                storage.find_location()
        return {place: self._place(place) for place in {each.location for each in storages}}

    def _place(self, location: str) -> str:
        if location in self.moves or location in ("cpu", "meta"):
            return self.moves.get(location, location)
        # What is equal on all ranks is stored once, from the device of one of them.
        is_own = location in self._live or location in self._saved or not self._has_peers
        if is_own and _is_present(location):
            return location
        kind = _kind_of(location)
        return [*_of_kind(kind, self._live), kind][0] if _is_present(kind) else "cpu"


def _accelerators(obj: object) -> list[str]:
    tensors = [obj] if isinstance(obj, torch.Tensor) else parameters_of(obj)
    devices = dict.fromkeys(tensor.device for tensor in tensors)
    return [f"{d.type}:{d.index or 0}" for d in devices if d.type not in ("cpu", "meta")]


def _each_device(devices: Devices) -> list[str]:
    return list(dict.fromkeys(device for found in devices.values() for device in found))


def _kind_of(device: str) -> str:
    return device.partition(":")[0]


def _of_kind(kind: str, devices: Iterable[str]) -> list[str]:
    return [device for device in devices if _kind_of(device) == kind]


def random_state(objects: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`objects` show which accelerators the run uses, besides the current ones."""
    version, words, gaussian = random.getstate()
    devices = _devices_of(objects or {})
    others = [device for device in _each_device(devices) if _kind_of(device) != "cuda"]
    return {
        "python": (version, torch.from_numpy(np.array(words, np.int64)), gaussian),
        "numpy": tree_map_only(np.ndarray, torch.from_numpy, np.random.get_state(legacy=False)),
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
    _set_numpy_state(tree_map_only(torch.Tensor, torch.Tensor.numpy, state["numpy"]))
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


def _set_numpy_state(state: dict[str, Any]) -> None:
    """The saved run may have given numpy's global generator another algorithm."""
    if (name := state["bit_generator"]) != type(np.random.mtrand.get_bit_generator()).__name__:
        kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
        np.random.mtrand.set_bit_generator(kinds[name]())
    np.random.set_state(state)


def _set_on_devices(
    saved: dict[str, torch.Tensor], devices: Devices | None, objects: Mapping[str, Any]
) -> list[str]:
    """Returns the devices that the run used, and whose state has nowhere to go."""
    kinds = {_kind_of(device) for device in saved}
    usable = {kind for kind in kinds if _start(kind)}
    copies = [
        (device, device) for device in saved if _kind_of(device) in usable and _is_present(device)
    ]
    # The moves come last and in reverse, so that of two claims on a device the first object's wins.
    moves = reversed(Relocation(devices or {}, objects).moves.items())
    copies += [(new, old) for old, new in moves if old in saved]
    for device, source in copies:
        _module(device).set_rng_state(saved[source], torch.device(device))
    used = [*saved] if devices is None else _in_use(devices)
    return [device for device in used if device in saved and device not in dict(copies).values()]


def _start(kind: str) -> bool:
    """Start this kind of device. Before that, torch would replay an earlier seed over a state."""
    with suppress(RuntimeError):  # as in a forked child
        if _is_present(kind):
            _module(kind).get_rng_state(torch.device(kind))
            return True
    return False


def _module(device: str) -> Any:
    return getattr(torch, _kind_of(device), None)
