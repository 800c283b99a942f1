"""torch's ordinary values, as the stand-ins that need no torch."""

from __future__ import annotations

from typing import Any

from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tree.nodes import Call, Global
from tensorkeep.frameworks.safe_types.registry import Known, SafeType, only, require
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


KNOWN = Known(
    {
        SIZE: SafeType(_size),
        DEVICE: SafeType(_device),
        LAYOUT: SafeType(_layout),
        VERSION: SafeType(_version),
        MOVED_PARAMETER: SafeType(lambda data, *_: data),
        MOVED: SafeType(lambda data, *_: data),
        MOVED_FROM_NUMPY: SafeType(lambda data, *_: data),
    },
    {
        **{name: TorchName(name.name)._standing_for_(name) for name in CONSTANTS},
        **{name: TorchName(name)._standing_for_(name) for name in CLASSES},
    },
)
