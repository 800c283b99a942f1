"""Makes torch's tensors, storages and ordinary values from a tree."""

from __future__ import annotations

import sys
from functools import cache, partial
from typing import Any

import torch
from torch.nn import Parameter

from tensorkeep.core import limits
from tensorkeep.core.limits import Budget
from tensorkeep.core.progress import Progress
from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.storage import Storage, WindowStorage
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor
from tensorkeep.core.tree.nodes import Global, Node, Table
from tensorkeep.errors import CorruptError, TensorkeepError, UnsafeError, UsageError
from tensorkeep.frameworks.materialize import Materializer
from tensorkeep.frameworks.permissions import REFUSED, Permissions
from tensorkeep.frameworks.safe_types import torch_names
from tensorkeep.frameworks.safe_types.registry import Known, SafeType, only, require
from tensorkeep.frameworks.torch.allocate import TorchMemory
from tensorkeep.frameworks.torch.dtypes import to_torch
from tensorkeep.frameworks.torch.map_location import MapLocation, Placer
from tensorkeep.pickling.containers import is_hook
from tensorkeep.pickling.torch_reading import LAYOUT, SIZE, ints


class TorchMaterializer(Materializer):
    def __init__(
        self,
        permissions: Permissions | None = None,
        budget: Budget | None = None,
        map_location: MapLocation = None,
    ) -> None:
        super().__init__(permissions, budget)
        self.memory = TorchMemory(Placer(map_location))
        moved = SafeType(partial(_moved, self.memory.placer))
        movers = dict.fromkeys((torch_names.MOVED, torch_names.MOVED_FROM_NUMPY), moved)
        self._known = Known(_ordinary().kinds | movers, _ordinary().references)

    def read(
        self, table: Table, *, verify: bool = True, mapped: bool = False, progress: Progress = False
    ) -> None:
        """Bring the storages of the tree into memory."""
        self.memory.read(table, verify=verify, mapped=mapped, progress=progress)

    def copy(self, root: Node) -> Any:
        with self.memory.placer.told_to_torch():
            return super().copy(root)

    def known_for(self, name: Global) -> Known:
        return self._known if name.module.partition(".")[0] == "torch" else super().known_for(name)

    def make_storage(self, node: Storage) -> torch.TypedStorage:
        if type(node) is WindowStorage:
            untyped = self.memory.storages[node.parent][node.start : node.start + node.nbytes]
        else:
            untyped = self.memory.storages[node]
        # Typed even if it was saved untyped, as stock has it.
        dtype = to_torch(node.dtype or UINT8)
        return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)

    def make_tensor(self, node: AnyTensor) -> torch.Tensor:
        try:
            if isinstance(node, Composite):
                made = self._composite(node)
            else:
                made = self._quantized(node) if node.quantizer else self._view(node)
            if node.parameter:
                return Parameter(made, node.requires_grad)
            return made.requires_grad_() if node.requires_grad else made
        except (TensorkeepError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, BufferError, TypeError, ValueError, IndexError) as error:
            raise next(node.views()).storage.damaged(f"torch refuses it: {error!s:.300}") from None

    def set_tensor_attributes(self, tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
        self._budget.spend(len(attributes))
        for name, value in attributes.items():
            inherited = getattr(type(tensor), str(name), None)
            # A number may hide a method, as `x.mean = 0.5` does, but nothing that can be called.
            hides = is_hook(str(name)) or (callable(inherited) and callable(value))
            if hides and not self._permissions.everything:
                raise UnsafeError(
                    f"the file tries to replace Tensor.{name:.80}",
                    "If you trust it, pass weights_only=False",
                )
            if inherited is None or name in ("data", "grad", "requires_grad"):
                _set_attribute(tensor, name, value)
            else:
                vars(tensor)[name] = value

    def make_subclass(self, cls: Any, tensor: Any) -> Any:
        if not (isinstance(cls, type) and issubclass(cls, torch.Tensor)):
            return REFUSED
        if not isinstance(tensor, torch.Tensor):
            return REFUSED
        if type(tensor) is cls:
            return tensor
        with torch._C.DisableTorchFunctionSubclass():
            return tensor.detach().as_subclass(cls).requires_grad_(tensor.requires_grad)

    def reduce_tensor(self, tensor: Any) -> Any:
        return tensor.__reduce_ex__(2) if isinstance(tensor, torch.Tensor) else REFUSED

    def set_subclass_state(self, tensor: Any, state: Any) -> None:
        if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
            tensor.__setstate__(state)
            return
        for attributes in state if isinstance(state, tuple) else (state,):
            for name, value in (attributes or {}).items():
                setattr(tensor, name, value)

    def _view(self, node: Tensor) -> torch.Tensor:
        made = self.memory.whole.get(node)
        if made is None:
            storage = self.memory.storages[node.storage]
            made = torch.empty(0, dtype=to_torch(node.dtype), device=storage.device)
            made.set_(storage, node.offset, node.shape, node.strides)
        if node.conj and node.dtype.kind == "complex":
            torch._C._set_conj(made, True)
        if node.neg:
            torch._C._set_neg(made, True)
        return made

    def _quantized(self, node: Tensor) -> torch.Tensor:
        quantizer: Any = node.quantizer
        storage = self.memory.storages[node.storage]
        if storage.device.type == "meta":
            raise UsageError("torch has no quantized tensors on meta", "Use tensorkeep.open")
        where: Any = {"dtype": to_torch(node.dtype), "device": storage.device}
        if quantizer.axis is None:
            made = torch._empty_affine_quantized(
                [0], scale=quantizer.scale, zero_point=quantizer.zero_point, **where
            )
        else:
            limits.check_expansion(node.storage.nbytes, node.nbytes, "a quantized tensor")
            scales, zero_points = self._view(quantizer.scale), self._view(quantizer.zero_point)
            made = torch._empty_per_channel_affine_quantized(
                node.shape, scales=scales, zero_points=zero_points, axis=quantizer.axis, **where
            )
        return made.set_(storage, node.offset, node.shape, node.strides)

    def _composite(self, node: Composite) -> torch.Tensor:
        import numpy as np

        from tensorkeep.core.tensors.sparse import index_fault

        parts = {name: self._view(part) for name, part in node.parts.items()}
        values, storage = parts.pop("values"), node.parts["values"].storage
        if not values.is_meta:
            arrays = {name: np.from_dlpack(part.cpu()) for name, part in parts.items()}
            if fault := index_fault(node, arrays, self._budget):
                raise storage.damaged(fault)
        if node.layout == "nested":
            return torch._nested_view_from_buffer(values, *(p.cpu() for p in parts.values()))
        common: Any = {"size": node.shape, "device": values.device, "check_invariants": False}
        if node.layout == "sparse_coo":
            indices = parts["indices"]
            return torch.sparse_coo_tensor(indices, values, is_coalesced=node.coalesced, **common)
        layout = getattr(torch, node.layout)
        starts, plain = parts.values()
        return torch.sparse_compressed_tensor(starts, plain, values, layout=layout, **common)


def _set_attribute(tensor: torch.Tensor, name: Any, value: Any) -> None:
    try:
        setattr(tensor, name, value)
    except (TypeError, AttributeError, RuntimeError) as error:
        raise CorruptError(f"a tensor cannot take one of its saved attributes: {error}") from None


def _moved(placer: Placer, data: Any, dtype: Any, device: Any, requires_grad: Any) -> torch.Tensor:
    tensor = torch.as_tensor(data) if type(data).__name__ == "ndarray" else only(torch.Tensor, data)
    require(tensor.dtype is dtype or tensor.is_contiguous())
    moved = placer.move(tensor.to(only(torch.dtype, dtype)), only(str, device))
    return moved.requires_grad_(bool(requires_grad))


def _device(kind: Any, *index: Any) -> torch.device:
    return torch.device(only(str, kind), *(only(int, number) for number in index))


def _layout(name: Any) -> torch.layout:
    return only(torch.layout, vars(torch)[only(str, name).removeprefix("torch.")])


@cache
def _ordinary() -> Known:
    named = (*torch_names.CONSTANTS, *torch_names.CLASSES)
    found = {name: vars(sys.modules[name.module]).get(name.name) for name in named}
    return Known(
        {
            SIZE: SafeType(lambda counts=(): torch.Size(ints(counts))),
            LAYOUT: SafeType(_layout),
            torch_names.MOVED_PARAMETER: SafeType(
                lambda data, requires_grad, _: Parameter(only(torch.Tensor, data), requires_grad)
            ),
            torch_names.DEVICE: SafeType(_device),
            torch_names.VERSION: SafeType(lambda text: type(torch.__version__)(only(str, text))),
        },
        {name: value for name, value in found.items() if value is not None},
    )
