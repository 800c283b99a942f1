"""Describes live torch tensors and storages as nodes, without copying or changing them."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch.nn import Parameter

from tensorkeep.core.tensors.storage import MemoryStorage, MetaStorage, Storage
from tensorkeep.core.tensors.views import AnyTensor, Composite, Shape, Tensor, element_span
from tensorkeep.core.tree.nodes import Call, Node, Unsavable
from tensorkeep.files.memory import memory_at
from tensorkeep.frameworks.torch import FROM_TORCH
from tensorkeep.frameworks.torch.stock import has_custom_packages
from tensorkeep.pickling.containers import hides_tensor_method

_PLAIN_DEVICES = ("cpu", "meta", "cuda", "mps", "xpu", "hpu")
_PLAIN_DTYPES = {theirs: ours for theirs, ours in FROM_TORCH.items() if ours.kind != "quantized"}


class TorchCapture:
    """Strided tensors are read directly. The rest go through torch's own `__reduce_ex__`."""

    PLAIN = (torch.Tensor, Parameter)

    def __init__(self) -> None:
        self._storages: dict[int, Storage] = {}
        self._alive: list[torch.UntypedStorage] = []
        self._asks_location = has_custom_packages()

    def describe(self, obj: object) -> Node:
        """A node whose parts are still live objects, or None if `obj` has to be reduced."""
        if isinstance(obj, torch.UntypedStorage):
            return self._storage(obj, obj.device.type == "cpu")
        if isinstance(obj, torch.TypedStorage):
            return self._typed_storage(obj)
        if not isinstance(obj, torch.Tensor):
            return None
        if type(obj) in self.PLAIN:
            view = self.view(obj)
            if type(view) is Tensor:
                view.attributes = own = vars(obj)
                if "__reduce_ex__" in own:  # as `split` gives its tensors; it is no state
                    view.attributes = {k: v for k, v in own.items() if k != "__reduce_ex__"}
                if fault := self.fault(obj, view):
                    raise TypeError(fault)
            return view
        return self._meta_subclass(obj)

    def view(self, tensor: torch.Tensor) -> Tensor | Unsavable | None:
        """None unless it is an ordinary strided tensor. Its attributes are left out."""
        dtype = _PLAIN_DTYPES.get(tensor.dtype)
        on_cpu = tensor.is_cpu
        if dtype is None or tensor.layout is not torch.strided or tensor.is_nested:
            return None
        if not on_cpu and tensor.device.type not in _PLAIN_DEVICES:
            return None
        try:
            storage = self._storage(tensor.untyped_storage(), on_cpu)
        except RuntimeError as error:  # such as a tensor inside vmap, which has no storage
            return Unsavable(error)
        shape, strides, span = _layout(tensor.shape, tensor.stride())
        view = Tensor(
            storage, dtype, shape, strides, offset := tensor.storage_offset(),  # type: ignore[arg-type]
            tensor.requires_grad, type(tensor) is Parameter, None,
            dtype.kind == "complex" and tensor.is_conj(), tensor.is_neg(),
        )  # fmt: skip
        if span and (offset + span) * dtype.itemsize > storage.nbytes:
            return Unsavable(ValueError(f"its storage was freed or shrunk: {view.fault()}"))
        return view

    @staticmethod
    def fault(live: object, node: AnyTensor) -> str | None:
        """Why a load would refuse `node`, which was made of `live`, if there is a reason."""
        if not isinstance(live, torch.Tensor):
            return None
        for name, value in vars(live).items():
            if name in (node.attributes or ()) and hides_tensor_method(type(live), name, value):
                return f"its attribute {name!r:.80} hides a method of tensors"
        if type(node) is not Composite or live.is_meta:
            return None
        from tensorkeep.core.tensors.sparse import index_fault
        from tensorkeep.frameworks.arrays import viewed_array

        indices = {
            name: viewed_array(part) for name, part in node.parts.items() if name != "values"
        }
        return index_fault(node, indices)

    def _meta_subclass(self, tensor: torch.Tensor) -> Call | None:
        """torch's reduction of a meta tensor forgets its storage, so put the view in its place."""
        if not tensor.is_meta or type(tensor).__reduce_ex__ is not torch.Tensor.__reduce_ex__:
            return None
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        view = self.view(tensor)
        state = tensor.__reduce_ex__(2)[1][3]
        live_class: Any = type(tensor)
        return Call(live_class, "subclass", (view,), state=state) if view else None

    def _typed_storage(self, live: torch.TypedStorage) -> Storage:
        untyped, dtype = live._untyped_storage, FROM_TORCH[live.dtype]
        storage = self._storage(untyped, untyped.device.type == "cpu")
        if storage.dtype not in (None, dtype):
            if storage.nbytes and untyped.device.type != "meta":
                raise TypeError("one storage is saved as two element types; clone one of them")
            # It has no bytes to share, so another like it can carry the second type.
            other = torch.UntypedStorage(storage.nbytes, device=untyped.device)
            storage = self._storage(other, other.device.type == "cpu")
        storage.dtype = dtype
        return storage

    def _storage(self, live: torch.UntypedStorage, on_cpu: bool) -> Storage:
        # By identity and not by address, which meta and empty storages do not have.
        storage = self._storages.get(identity := live._cdata)
        if storage is None:
            asks = self._asks_location or not on_cpu
            location = torch.serialization.location_tag(live) if asks else "cpu"
            if on_cpu:
                address, size = live.data_ptr(), live.nbytes()
                if size and not address:
                    raise RuntimeError("it has a size but no memory")
                storage = MemoryStorage(memory_at(address, size), location, None, live)
            elif live.device.type == "meta":
                storage = MetaStorage(live.nbytes())
                self._alive.append(live)
            else:
                from tensorkeep.frameworks.torch.accelerators import DeviceStorage

                storage = DeviceStorage(live, location)
            self._storages[identity] = storage
        return storage


@lru_cache(maxsize=4096)
def _layout(size: torch.Size, strides: Shape) -> tuple[Shape, Shape, int]:
    """Tuples that tensors of one layout share, and the elements from its first to its last."""
    return tuple(size), strides, element_span(tuple(size), strides)
