"""Models without memory: building one, and giving it memory later."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Build models with their parameters on the meta device and their buffers real.

    `load_into` then fills the parameters. Under `torch.device("meta")` the buffers would be empty
    too, and no file holds those that are not persistent. Other threads are not affected.
    """
    thread = threading.get_ident()
    twins = WeakIdKeyDictionary()  # so that a parameter that is registered twice stays one

    def to_meta(_: Module, __: str, parameter: Parameter) -> Any:
        if threading.get_ident() != thread or parameter.is_meta or is_lazy(parameter):
            return parameter
        if parameter not in twins:  # a new one, since this may belong to another model too
            empty = torch.empty_like(parameter.detach(), device="meta")
            twin = torch.Tensor._make_subclass(type(parameter), empty, parameter.requires_grad)
            vars(twin).update(vars(parameter))
            twins[parameter] = twin
        return twins[parameter]

    with register_module_parameter_registration_hook(to_meta):
        yield


def _become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `tensor` the memory of `other`, so that ties and optimizers that hold it still do."""
    # `.data =` cannot leave or enter meta, and `swap_tensors` refuses the weights of an RNN.
    torch._C._swap_tensor_impl(tensor, other.detach().requires_grad_(tensor.requires_grad))
    if hasattr(other, "__tensor_flatten__"):  # a DTensor, say, whose memory is in an attribute
        for name in other.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(other, name), torch.Tensor):
                setattr(tensor, name, inner)


class Allocation:
    """Memory for meta tensors, shared as theirs is. They stay on meta until `commit`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def real(self, tensor: torch.Tensor) -> torch.Tensor:
        """Where to write the values of `tensor`."""
        if not tensor.is_meta:
            return tensor
        if id(tensor) not in self._made:
            self._made[id(tensor)] = (tensor, self._allocate(tensor))
        return self._made[id(tensor)][1]

    def commit(self) -> None:
        while self._made:
            _become(*self._made.popitem()[1])

    def _allocate(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_strided(tensor):
            return torch.empty_like(tensor, device=self._device)
        meta = tensor.untyped_storage()
        if meta not in self._storages:
            self._storages[meta] = torch.UntypedStorage(meta.nbytes(), device=self._device)
        made = torch.empty(0, dtype=tensor.dtype, device=self._device)
        storage = self._storages[meta]
        return made.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether it is just a strided view of a storage."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and tensor.device.type not in ("xla", "lazy")
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )
