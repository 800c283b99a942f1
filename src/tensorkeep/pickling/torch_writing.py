"""Spells tensor nodes as the calls that stock torch's safe loader accepts."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import replace
from functools import cache

from tensorkeep.core.tensors.dtypes import UINT8, DType
from tensorkeep.core.tensors.storage import MetaStorage, Storage
from tensorkeep.core.tensors.views import Composite, Tensor
from tensorkeep.core.tree.nodes import Call, Global, Node, Table, expect
from tensorkeep.errors import UnsavableError
from tensorkeep.pickling.torch_reading import (
    FROM_TYPE,
    LAYOUT,
    SIZE,
    TENSOR,
    TO_CPU,
    TO_NUMPY,
    UNTYPED_STORAGE,
    original_arguments,
    rebuild,
    takes_a_view,
)

NO_HOOKS = Call(Global("collections", "OrderedDict"))  # written afresh at each use


class Unshared(tuple[int, ...]):
    """Written afresh at each use, so that one tensor's opcodes are regular like the next one's."""


class TensorSpelling:
    def __init__(self, table: Table) -> None:
        self._groups = table.by_storage()
        self._bare = set(table.bare)
        self._meta_stand_ins: dict[Storage, Node] = {}
        # The one element type that the file gives a storage. Views of other types name their own.
        self.declared_dtypes = {
            storage: self._declare(storage, views)
            for storage, views in self._groups.items()
            if type(storage) is not MetaStorage
        }

    def _declare(self, storage: Storage, views: list[Tensor]) -> DType | None:
        if len(views) == 1 and not self._bare:
            fixed = views[0].dtype
            if fixed.storage_class and not storage.nbytes % fixed.itemsize:
                return fixed
        needed = {view.dtype for view in views if view.quantizer}
        if storage in self._bare and (storage.dtype or not needed):
            needed.add(storage.dtype or UINT8)
        if len(needed) > 1:
            raise UnsavableError(
                f"one storage is saved as {' and '.join(sorted(map(str, needed)))}, and the "
                "format can declare only one of them",
                "Clone one of the two",
            )
        for dtype in needed or (view.dtype for view in views):
            if dtype.storage_class and not storage.nbytes % dtype.itemsize:
                return dtype
        return None

    @staticmethod
    @cache
    def storage_class(dtype: DType | None) -> Global:
        return Global("torch", f"{dtype.storage_class}Storage") if dtype else UNTYPED_STORAGE

    def call(self, node: Node) -> Call:
        """The call that makes a tensor, or an instance of a subclass."""
        if isinstance(node, Call) and node.how == "rebuilt":
            return self._through_its_function(node)
        if isinstance(node, Call):
            inner = node.args[0]
            made = inner if type(inner) is Call and inner.how == "call" else self.call(inner)
            return _from_type(made, node.callee, node.state)
        if not isinstance(node, (Tensor, Composite)):
            cause = f"a tensor subclass has a {type(node).__name__} in the place of its tensor"
            raise UnsavableError(cause, "No loader could rebuild it. Leave it out with drop=")
        if isinstance(node, Tensor) and node.array:
            return self._array(node)
        if node.parameter:
            data = replace(node, parameter=False, requires_grad=False, attributes=None)
            args = (self.call(data), node.requires_grad, NO_HOOKS)
            if node.attributes:
                return Call(rebuild("parameter_with_state"), args=(*args, node.attributes))
            return Call(rebuild("parameter"), args=args)
        made, has_flag = self._view(node) if isinstance(node, Tensor) else (_composite(node), False)
        if node.requires_grad and not has_flag:
            made = _from_type(made, TENSOR, {"requires_grad": True})
        return _from_type(made, TENSOR, node.attributes) if node.attributes else made

    def _array(self, node: Tensor) -> Call:
        from tensorkeep.pickling.numpy_arrays import array_call, is_in_a_record

        if not is_in_a_record(node):
            return array_call(node)
        return Call(TO_NUMPY, args=(Call(TO_CPU, args=(self._view(node)[0],)),))

    def _through_its_function(self, node: Call) -> Call:
        made = self.call(node.args[0])
        if takes_a_view(node.args) and made.callee != rebuild("tensor_v2"):
            raise UnsavableError(
                f"{node.name} takes a tensor's dtype from its storage, and no storage can be "
                f"declared as {expect(node.args[0], Tensor, 'a view').dtype} here",
                "Leave that tensor's dtype as it is",
            )
        return replace(node, how="call", args=original_arguments(node.args, made.callee, made.args))

    def _view(self, tensor: Tensor) -> tuple[Call, bool]:
        """The call, and whether it carries `requires_grad`."""
        storage: Node = tensor.storage
        dtype = Global("torch", tensor.dtype.name)
        geometry = (tensor.offset, Unshared(tensor.shape), Unshared(tensor.strides))
        bits = {name: True for name in ("conj", "neg") if getattr(tensor, name)}
        if tensor.is_meta:
            alone = len(self._groups[tensor.storage]) == 1 and tensor.end == tensor.storage.nbytes
            if alone and not tensor.offset and not bits:
                args = (dtype, tensor.shape, tensor.strides, tensor.requires_grad)
                return Call(rebuild("meta_tensor_no_storage"), args=args), True
            declared: DType | None = self._groups[tensor.storage][0].dtype
            storage = self._meta_stand_in(tensor.storage)
        else:
            declared = self.declared_dtypes[tensor.storage]
        if quantizer := tensor.quantizer:
            axis = () if quantizer.axis is None else (quantizer.axis,)
            how = (Global("torch", quantizer.scheme), quantizer.scale, quantizer.zero_point, *axis)
            return Call(rebuild("qtensor"), args=(storage, *geometry, how, False, NO_HOOKS)), True
        extra = (bits,) if bits else ()
        if tensor.dtype is declared:
            rest: tuple[Node, ...] = (tensor.requires_grad, NO_HOOKS, *extra)
            return Call(rebuild("tensor_v2"), args=(storage, *geometry, *rest)), True
        # Stock's v3 sets requires_grad before the storage, and then fails on its own flag.
        rest = (False, NO_HOOKS, dtype, *extra)
        return Call(rebuild("tensor_v3"), args=(storage, *geometry, *rest)), False

    def _meta_stand_in(self, storage: Storage) -> Node:
        """Stock has no spelling for a meta storage, but reads just two attributes of any storage.

        An OrderedDict is the one object that its safe loader lets a file give attributes. The
        alternative, `set_` through BUILD, fails under FakeTensorMode and loses the conj bit.
        """
        if storage not in self._meta_stand_ins:
            stand_in = self._meta_stand_ins[storage] = OrderedDict()
            whole = (Global("torch", "uint8"), (storage.nbytes,), (1,), False)
            vars(stand_in).update(
                dtype=Global("torch", self._groups[storage][0].dtype.name),
                _untyped_storage=Call(rebuild("meta_tensor_no_storage"), args=whole),
            )
        return self._meta_stand_ins[storage]


def _from_type(made: Call, cls: Node, state: Node) -> Call:
    return Call(FROM_TYPE, args=(made.callee, cls, made.args, state))


def _composite(tensor: Composite) -> Call:
    parts = tuple(tensor.parts.values())
    if tensor.layout == "nested":
        return Call(rebuild("nested_tensor"), args=parts)
    data: tuple[Node, ...] = (*parts, Call(SIZE, args=(tensor.shape,)))
    data += () if tensor.coalesced is None else (tensor.coalesced,)
    layout = Call(LAYOUT, args=(f"torch.{tensor.layout}",))
    return Call(rebuild("sparse_tensor"), args=(layout, data))
