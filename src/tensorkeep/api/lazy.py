"""A tensor whose bytes are still in the file."""

from __future__ import annotations

import operator
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any

from tensorkeep.api.realize import realize
from tensorkeep.core.compaction.apply import narrow
from tensorkeep.core.tensors.views import AnyTensor, Tensor, without_array_form
from tensorkeep.errors import UsageError, about, printable
from tensorkeep.formats.document import Document
from tensorkeep.frameworks.stand_ins import StandIn

if TYPE_CHECKING:
    import torch as _torch

    from tensorkeep.frameworks.torch.map_location import MapLocation


class LazyTensor(StandIn):
    """Reads nothing until `numpy()` or `torch()`, and then only its own bytes.

    Indexing with integers, slices, None and `...` gives another lazy tensor.
    """

    def __init__(self, document: Document, node: AnyTensor, saved_as: object = None) -> None:
        self._document = document
        self._tensor = node
        self._node = saved_as or node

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
        return True

    def __getitem__(self, index: Any) -> LazyTensor:
        tensor = self._tensor
        if (
            not isinstance(tensor, Tensor)
            or tensor.dtype.per_byte > 1
            or (tensor.quantizer and tensor.quantizer.axis is not None)
        ):
            raise UsageError(f"a {self.layout} tensor is read whole: index its numpy() or torch()")
        return LazyTensor(self._document, _indexed(tensor, index))

    def __repr__(self) -> str:
        notes = [note for note in (self.layout, self.device) if note not in ("strided", "cpu")]
        return printable(f"<LazyTensor {' '.join([f'{self.dtype}{list(self.shape)}', *notes])}>")

    def _read(self, **options: Any) -> Any:
        with about(self._document.name):
            self._document.sources[0].check_usable()
            return realize(
                narrow(without_array_form(replace(self._tensor, attributes=None))), **options
            )


def _indexed(tensor: Tensor, index: Any) -> Tensor:
    steps = list(index) if isinstance(index, tuple) else [index]
    spare = len(tensor.shape) - sum(step is not None and step is not ... for step in steps)
    ellipses = [at for at, step in enumerate(steps) if step is ...] or [len(steps)]
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for a tensor of shape {list(tensor.shape)}")
    steps[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare
    axes = iter(zip(tensor.shape, tensor.strides, strict=True))
    offset, dims = tensor.offset, []
    for step in steps:
        count, stride = (1, 1) if step is None else next(axes)
        if step is None or isinstance(step, slice):
            taken = range(count)[step or slice(None)]
            if taken.step < 0:
                raise UsageError("a lazy tensor takes only positive steps, as torch's do")
            dims.append((len(taken), stride * min(taken.step, max(count, 1))))
            offset += taken.start * stride
        elif isinstance(step, bool) or not hasattr(step, "__index__"):
            raise TypeError("a lazy tensor takes integers, slices, None and ... as indices")
        elif -count <= (position := operator.index(step)) < count:
            offset += position % count * stride
        else:
            raise IndexError(f"index {position} is out of range for a dimension of size {count}")
    shape, strides = tuple(n for n, _ in dims), tuple(stride for _, stride in dims)
    offset = offset if prod(shape) else 0
    return replace(tensor, shape=shape, strides=strides, offset=offset, parameter=False)
