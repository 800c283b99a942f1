"""A tensor whose bytes are still in the file."""

from __future__ import annotations

import operator
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from math import prod
from numbers import Number
from typing import TYPE_CHECKING, Any

from tensorkeep.api.indexing import indexed
from tensorkeep.api.open_file import OpenFile
from tensorkeep.api.realize import realize
from tensorkeep.core.compaction import narrow
from tensorkeep.core.tensors.storage import Storage, UncheckedStorage
from tensorkeep.core.tensors.views import AnyTensor, Tensor, flat_view, without_array_form
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import UsageError, about, printable
from tensorkeep.frameworks.stand_ins import StandIn

if TYPE_CHECKING:
    import torch as _torch

    from tensorkeep.frameworks.torch.materialize import MapLocation

_DLPACK_CPU = (1, 0)


class LazyTensor(StandIn):
    """Reads nothing until `numpy()` or `torch()`, and then only its own bytes.

    Indexing gives another lazy tensor. It pickles as a reference to its file.
    """

    def __init__(
        self, file: OpenFile, tensor: AnyTensor, whole: Node, indices: tuple[Any, ...]
    ) -> None:
        """`tensor` is what `indices`, in turn, select of the file's node `whole`."""
        self._file, self._tensor, self._whole, self._indices = file, tensor, whole, indices
        self._node = tensor if indices else whole

    @property
    def dtype(self) -> str:
        return self._tensor.dtype.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of its elements, whatever it shares with others."""
        return self._tensor.nbytes

    @property
    def layout(self) -> str:
        """One of "strided", "quantized", "nested", "sparse_coo", "sparse_csr" and the like."""
        return self._tensor.layout

    @property
    def device(self) -> str:
        """Where it was when it was saved."""
        return self._tensor.device

    @property
    def requires_grad(self) -> bool:
        return self._tensor.requires_grad

    def numpy(self) -> Any:
        """Its values. Quantized and sparse tensors become dense; a nested one, a list."""
        if self._tensor.is_meta:
            raise UsageError("a meta tensor has a shape but no values to read")
        return self._read(framework="numpy")

    def torch(self, device: MapLocation = "cpu") -> _torch.Tensor:
        """The tensor on `device`, or with None where it was saved from."""
        return self._read(map_location=device)  # type: ignore[no-any-return]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor without dimensions has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        """As a tensor's: that of its one value, which is read."""
        if self.layout == "nested" or prod(self.shape) != 1:
            raise UsageError(f"{self!r} is not a single value, so it is neither true nor false")
        return bool(self.numpy())

    def __eq__(self, other: object) -> bool:
        if other is self or not (isinstance(other, Number) or hasattr(other, "__dlpack__")):
            return other is self
        raise TypeError(f"{self!r} has not been read: compare its numpy() or torch()")

    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> LazyTensor:
        tensor = self._tensor
        if (
            not isinstance(tensor, Tensor)
            or tensor.dtype.per_byte > 1
            or (tensor.quantizer and tensor.quantizer.axis is not None)
        ):
            raise UsageError(f"a {self.layout} tensor is read whole: index its numpy() or torch()")
        selected = indexed(tensor, index)
        is_listed = selected.storage is not tensor.storage  # and the caller may reuse the list
        indices = (*self._indices, deepcopy(index) if is_listed else index)
        return LazyTensor(self._file, selected, self._whole, indices)

    def __getitems__(self, rows: list[int]) -> list[_torch.Tensor]:
        """A DataLoader fetches a whole batch through this."""
        return list(self[rows].torch())

    def __dlpack__(self, **options: Any) -> Any:
        """This is how `torch.as_tensor` takes it."""
        return self.torch().detach().resolve_conj().resolve_neg().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_again, (self._file, self._file.numbers[id(self._whole)], self._indices)

    def __repr__(self) -> str:
        notes = [note for note in (self.layout, self.device) if note not in ("strided", "cpu")]
        return printable(f"<LazyTensor {' '.join([f'{self.dtype}{list(self.shape)}', *notes])}>")

    def _is_gathered(self, tensor: Tensor) -> bool:
        whole = flat_view(self._whole) if isinstance(self._whole, Storage) else self._whole
        return type(whole) is Tensor and tensor.storage is not whole.storage

    def _read(self, **options: Any) -> Any:
        tensor = replace(self._tensor, attributes=None)
        if isinstance(tensor, Tensor) and self._is_gathered(tensor):
            # As for a slice, checking the whole storage would cost far more than these rows.
            tensor.storage = UncheckedStorage(tensor.storage, tensor.storage.nbytes)
        with about(self._file.document.name):
            self._file.document.sources[0].check_usable()
            return realize(narrow(without_array_form(tensor)), **options)


def lazy_node(file: OpenFile, node: AnyTensor | Storage) -> LazyTensor:
    """For a tensor or a bare storage of the file."""
    tensor = flat_view(node) if isinstance(node, Storage) else node
    return LazyTensor(file, tensor, node, ())


def _find_again(file: OpenFile, number: int, indices: tuple[Any, ...]) -> LazyTensor:
    return reduce(operator.getitem, indices, lazy_node(file, file.nodes[number]))
