"""Live values as plain tensors by name, which is all that `save` can write as safetensors."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Call, expect_dict
from tensorkeep.core.tree.selection import Patterns, select
from tensorkeep.errors import UnsavableError
from tensorkeep.formats.safetensors import SafetensorsFile, why_not
from tensorkeep.frameworks.capture import capture
from tensorkeep.frameworks.stand_ins import StandIn

_ADVICE = "Name the file .pt, or save a flat dict of dense tensors, such as a state dict"


def dense_tensor(value: Any) -> Tensor | None:
    """The node for the values of a tensor, a lazy tensor or an array. None if it is not dense."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    is_array = numpy and isinstance(value, numpy.ndarray | numpy.generic)
    if numpy and is_array and (dtype := DTYPES.get(value.dtype.name)):
        flat = numpy.ravel(value).astype(dtype.numpy, copy=False).view(numpy.uint8)
        return Tensor.contiguous(MemoryStorage(flat.data), dtype, value.shape)
    if torch and isinstance(value, torch.Tensor):
        value = value.detach().resolve_conj().resolve_neg()
    elif not isinstance(value, StandIn | Tensor):
        return None
    node = capture(value)
    node = node.args[0] if type(node) is Call and node.how == "subclass" else node
    if type(node) is not Tensor or node.quantizer or node.is_meta:
        return None
    return replace(node, array=None, attributes=None)


def named_tensor(name: object, value: object) -> Tensor:
    if not isinstance(name, str):
        raise UnsavableError(f"safetensors has only text for names, not {name!r:.80}", _ADVICE)
    tensor = dense_tensor(value)
    reason = why_not(name, tensor) if tensor else "safetensors holds only dense tensors"
    if reason or not tensor:
        cause = f"{name!r:.200} ({type(value).__name__}) cannot be written: {reason}"
        raise UnsavableError(cause, _ADVICE, paths=[name])
    return tensor


def safetensors_file(obj: object, drop: Patterns = ()) -> SafetensorsFile:
    """Each name of a tied tensor gets a copy, so that `load_state_dict` finds them all."""
    if not isinstance(obj, Mapping):
        raise UnsavableError(f"safetensors cannot hold a {type(obj).__name__}", _ADVICE)
    kept = expect_dict(select(capture(dict(obj)), drop=drop).tree) if drop else obj
    tensors = {name: named_tensor(name, obj[name]) for name in kept}
    return SafetensorsFile(tensors, {"format": "pt"})  # without which transformers refuses it
