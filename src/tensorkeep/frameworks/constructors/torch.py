"""torch's ordinary values: as themselves, or as the stand-ins that need no torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tree.nodes import Call, Global
from tensorkeep.frameworks.constructors import Constructor, OrdinaryNames, only, require
from tensorkeep.frameworks.stand_ins import TorchName, TorchSize
from tensorkeep.pickling.torch_reading import (
    LAYOUT,
    MAKERS,
    PARAMETER,
    SIZE,
    STORAGE_CLASSES,
    ints,
    rebuild,
)

DEVICE = Global("torch", "device")
VERSION = Global("torch.torch_version", "TorchVersion")
MOVED = rebuild("device_tensor_from_cpu_tensor")
MOVED_FROM_NUMPY = rebuild("device_tensor_from_numpy")
MOVED_PARAMETER = rebuild("parameter")  # of any other tensor, the reader has made a node
_SCHEMES = [
    f"per_{unit}_{way}" for unit in ("tensor", "channel") for way in ("affine", "symmetric")
]
CONSTANTS = [
    Global("torch", name) for name in (*DTYPES, *_SCHEMES, "per_channel_affine_float_qparams")
]
CLASSES = [PARAMETER, *STORAGE_CLASSES, *(name for name in MAKERS if name.name.endswith("Tensor"))]


def _size(counts: Any = ()) -> Any:
    return TorchSize(ints(counts))._standing_for_(Call(SIZE, args=(ints(counts),)))


def _device(kind: Any, *index: Any) -> Any:
    require(len(index) <= 1)
    text = ":".join([only(str, kind), *(str(only(int, number)) for number in index)])
    return TorchName(text)._standing_for_(Call(DEVICE, args=(kind, *index)))


def _layout(name: Any) -> Any:
    text = only(str, name).removeprefix("torch.")
    return TorchName(text)._standing_for_(Call(LAYOUT, args=(name,)))


def _version(text: Any) -> Any:
    return TorchName(only(str, text))._standing_for_(Call(VERSION, "new", (text,)))


STAND_INS = OrdinaryNames(
    {
        SIZE: Constructor(_size),
        DEVICE: Constructor(_device),
        LAYOUT: Constructor(_layout),
        VERSION: Constructor(_version),
        MOVED_PARAMETER: Constructor(lambda data, *_: data),
        MOVED: Constructor(lambda data, *_: data),
        MOVED_FROM_NUMPY: Constructor(lambda data, *_: data),
    },
    {
        **{name: TorchName(name.name)._standing_for_(name) for name in CONSTANTS},
        **{name: TorchName(name)._standing_for_(name) for name in CLASSES},
    },
)


def real_names(move: Callable[[Any, str], Any]) -> OrdinaryNames:
    """`move` puts a tensor where `map_location` sends those of a device."""
    import torch

    def moved(data: Any, dtype: Any, device: Any, requires_grad: Any) -> Any:
        is_array = type(data).__name__ == "ndarray"
        tensor = torch.as_tensor(data) if is_array else only(torch.Tensor, data)
        require(tensor.dtype is dtype or tensor.is_contiguous())
        placed = move(tensor.to(only(torch.dtype, dtype)), only(str, device))
        return placed.requires_grad_(bool(requires_grad))

    def device(kind: Any, *index: Any) -> torch.device:
        return torch.device(only(str, kind), *(only(int, number) for number in index))

    def layout(name: Any) -> torch.layout:
        return only(torch.layout, vars(torch)[only(str, name).removeprefix("torch.")])

    def parameter(data: Any, requires_grad: Any, _hooks: Any) -> torch.Tensor:
        return torch.nn.Parameter(only(torch.Tensor, data), requires_grad)

    return OrdinaryNames(
        {
            SIZE: Constructor(lambda counts=(): torch.Size(ints(counts))),
            DEVICE: Constructor(device),
            LAYOUT: Constructor(layout),
            VERSION: Constructor(lambda text: type(torch.__version__)(only(str, text))),
            MOVED_PARAMETER: Constructor(parameter),
            MOVED: Constructor(moved),
            MOVED_FROM_NUMPY: Constructor(moved),
        },
        _real_references(),
    )


@cache
def _real_references() -> dict[Global, Any]:
    found = {name: vars(sys.modules[name.module]).get(name.name) for name in CONSTANTS + CLASSES}
    return {name: value for name, value in found.items() if value is not None}
