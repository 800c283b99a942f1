"""Reads the calls by which torch rebuilds tensors, of every age, as tensor nodes.

Only types are checked here. Bounds are checked once the tree is whole and tensors have paths.
"""

from __future__ import annotations

import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

from tensorkeep.core.tensors.dtypes import BY_STORAGE_CLASS, DTYPES, UINT8, DType
from tensorkeep.core.tensors.storage import MemoryStorage, MetaStorage, Storage
from tensorkeep.core.tensors.views import (
    MOST_DIMS,
    PARTS,
    AnyTensor,
    ArrayForm,
    Composite,
    Quantizer,
    Shape,
    Tensor,
    element_span,
)
from tensorkeep.core.tree.nodes import Call, Global, Node, expect, expect_dict, is_tensor

# What a maker returns, compared by identity, to have the call recorded after all.
RECORD_CALL = Global("", "<record the call>")
TENSOR = Global("torch", "Tensor")
PARAMETER = Global("torch.nn.parameter", "Parameter")
TENSOR_FUNCTION = Global("torch._utils", "_rebuild_tensor_v2")
SIZE = Global("torch", "Size")
LAYOUT = Global("torch.serialization", "_get_layout")
FROM_TYPE = Global("torch._tensor", "_rebuild_from_type_v2")
FROM_TYPE_OF_ANY_AGE = [
    Global(module, f"_rebuild_from_type{version}")
    for module in ("torch._tensor", "torch.tensor")
    for version in ("", "_v2")
]
UNTYPED_STORAGE = Global("torch.storage", "UntypedStorage")
_MODULES = ("torch", "torch.cuda")
STORAGE_CLASSES: dict[Global, DType | None] = {
    UNTYPED_STORAGE: None,
    Global("torch", "UntypedStorage"): None,
    Global("torch.storage", "_UntypedStorage"): None,
    **{Global(m, f"{name}Storage"): t for name, t in BY_STORAGE_CLASS.items() for m in _MODULES},
}
# libtorch names a storage class for every element type, also where Python has none.
_LIBTORCH_STORAGES = {
    Global("torch", f"{name.capitalize().replace('Uint', 'UInt')}Storage"): dtype
    for name, dtype in DTYPES.items()
    if not dtype.storage_class
} | {Global("torch", "ComplexHalfStorage"): DTYPES["complex32"]}
_LIBTORCH_LAYOUTS = {1: "sparse_coo", 2: "sparse_csr"}
_ANY_STORAGE_CLASS = {**STORAGE_CLASSES, **_LIBTORCH_STORAGES}
_ONLY_INT = frozenset({int})
_LONGEST_NAME = 4096  # since a pickle can pass the same one any number of times
TO_CPU = Global("torch", "Tensor.cpu")
TO_NUMPY = Global("torch", "Tensor.numpy")
_FLOAT = DTYPES["float32"]
_MOST_ARGUMENTS = 16
_VIEW = 4  # arguments: storage, offset, shape and strides


def rebuild(name: str) -> Global:
    return Global("torch._utils", f"_rebuild_{name}")


def storage_dtype(storage_class: Node) -> DType | None:
    """The element type of a storage class in a persistent id; None for an untyped one."""
    if type(storage_class) is Global and storage_class in _ANY_STORAGE_CLASS:
        return _ANY_STORAGE_CLASS[storage_class]
    raise TypeError("a storage is of no known class")


def ints(value: Node) -> Shape:
    """A shape or strides."""
    if type(value) is Call and value.callee == SIZE and len(value.args) == 1:
        value = value.args[0]
    if (type(value) is not tuple and type(value) is not list) or len(value) > MOST_DIMS:
        raise TypeError(f"a shape is not a tuple of at most {MOST_DIMS} numbers")
    if not _ONLY_INT.issuperset(map(type, value)) or (value and max(map(abs, value)) >> 64):
        raise TypeError("a shape holds something other than 64-bit integers")
    return tuple(value)


def _dtype(name: Node) -> DType:
    if type(name) is not Global or name.module != "torch" or name.name not in DTYPES:
        raise TypeError(f"a tensor has the unknown dtype {name if type(name) is Global else ''}")
    return DTYPES[name.name]


def _view(storage: Node, offset: Node, shape: Node, strides: Node, dtype: Node = None) -> Tensor:
    declared = _dtype(dtype) if dtype else None
    if type(storage) is OrderedDict:  # how we share a meta storage: see `torch_writing`
        base = expect(vars(storage).get("_untyped_storage"), Tensor, "a meta storage")
        storage, declared = base.storage, declared or _dtype(vars(storage).get("dtype"))
    if not isinstance(storage, Storage):
        raise TypeError(f"a tensor's storage is a {type(storage).__name__}")
    offset = expect(offset, int, "a tensor's offset")
    return Tensor.on(
        storage, declared or storage.dtype or UINT8, ints(shape), ints(strides), offset
    )


def _tensor_v1(storage: Node, offset: Node, shape: Node, strides: Node) -> Tensor:
    if isinstance(storage, Storage) and not storage.nbytes and not ints(shape):
        shape, strides = (0,), (1,)  # no dimensions meant no elements then
    return _view(storage, offset, shape, strides)


def _tensor_v2(
    storage: Node,
    offset: Node,
    shape: Node,
    strides: Node,
    requires_grad: Node = False,
    _hooks: Node = None,
    bits: Node = None,
    dtype: Node = None,
) -> Tensor:
    tensor = _view(storage, offset, shape, strides, dtype)
    tensor.requires_grad = bool(requires_grad)
    if bits:
        bits = expect(bits, dict, "a tensor's metadata")
        if len(bits) > 2 or bits.keys() - {"conj", "neg"}:
            raise ValueError("a tensor has metadata that only its own device understands")
        tensor.conj, tensor.neg = bool(bits.get("conj")), bool(bits.get("neg"))
    return tensor


def _tensor_v3(*args: Node) -> Tensor:
    storage, offset, shape, strides, requires_grad, hooks, dtype, bits = (*args, None)[:8]
    return _tensor_v2(storage, offset, shape, strides, requires_grad, hooks, bits, dtype)


def _meta(dtype: Node, shape: Node, strides: Node, requires_grad: Node) -> Tensor:
    element, shape, strides = _dtype(dtype), ints(shape), ints(strides)
    storage = MetaStorage(element_span(shape, strides) * element.itemsize)
    return Tensor(storage, element, shape, strides, 0, bool(requires_grad))


def _parameter(data: Node, requires_grad: Node, _hooks: Node = None, state: Node = None) -> Node:
    if not _is_torch_tensor(data):
        return RECORD_CALL
    parameter = replace(data, parameter=True, requires_grad=bool(requires_grad))
    return _with_state(parameter, state)


def _is_torch_tensor(node: Node) -> TypeGuard[AnyTensor]:
    return type(node) is Composite or (type(node) is Tensor and not node.array)


def _with_state(tensor: AnyTensor, state: Node) -> AnyTensor:
    if type(state) is tuple and len(state) == 2:  # (__dict__, __slots__)
        own, slots = state
        state = {**expect_dict(own or {}), **expect_dict(slots)} if slots else own
    if state is not None:
        attributes = expect(state, dict, "a tensor's attributes")
        if "requires_grad" in attributes and len(attributes) == 1:
            tensor.requires_grad = bool(attributes["requires_grad"])
        else:
            tensor.attributes = attributes  # not a copy: a cycle may still be filling it
    return tensor


def from_type(
    call: Callable[[Node, Node], Node], function: Node, cls: Node, args: Node, state: Node
) -> Node:
    """A tensor with attributes, or of a subclass."""
    inner = call(function, args)
    if type(cls) is Global and cls in (TENSOR, PARAMETER) and _is_torch_tensor(inner):
        return _with_state(replace(inner, parameter=cls == PARAMETER), state)
    if type(cls) is not Global:
        raise TypeError("the class of a tensor has no name")
    return Call(cls, "subclass", (inner,), state=state)


def _quantized(
    storage: Node, offset: Node, shape: Node, strides: Node, parameters: Node, *_: Node
) -> Tensor:
    tensor = _view(storage, offset, shape, strides)
    scheme, scale, zero_point, *axis = expect(parameters, tuple, "quantization parameters")
    name = expect(scheme, Global, "a quantization scheme").name
    if name == "per_tensor_affine":
        zero_point = expect(zero_point, int, "a zero point")
        tensor.quantizer = Quantizer(name, expect(scale, float, "a scale"), zero_point)
    elif name in ("per_channel_affine", "per_channel_affine_float_qparams"):
        scale, zero_point = _channel_values(scale), _channel_values(zero_point)
        tensor.quantizer = Quantizer(name, scale, zero_point, expect(axis[0], int, "an axis"))
    else:
        raise ValueError(f"there is no quantization scheme {name}")
    return tensor


def _channel_values(values: Node) -> Tensor:
    """Files from 2019 have lists here."""
    if type(values) is not list:
        return _plain(values)
    whole = _ONLY_INT.issuperset(map(type, values))
    memory = memoryview(array.array("q" if whole else "d", values)).cast("B")
    dtype = DTYPES["int64" if whole else "float64"]
    return Tensor.contiguous(MemoryStorage(memory), dtype, (len(values),))


def _plain(part: Node) -> Tensor:
    tensor = expect(part, Tensor, "part of a tensor")
    if tensor.quantizer or tensor.array:
        raise TypeError("part of a tensor is itself quantized, or a numpy array")
    return replace(tensor, requires_grad=False, parameter=False, attributes=None)


def _sparse(layout: Node, data: Node, *rest: Node) -> Composite:
    if type(layout) is int:  # libtorch's spelling: layout, shape, requires_grad, parts, hooks
        name = _LIBTORCH_LAYOUTS[layout]
        parts = dict(zip(PARTS[name], map(_plain, rest[1:-1]), strict=True))
        return Composite(name, ints(data), parts, requires_grad=bool(rest[0]))
    data = expect(data, tuple, "a sparse tensor")
    layout = expect(layout, Call, "a layout")
    if layout.callee != LAYOUT:
        raise TypeError("a sparse tensor has no layout")
    name = expect(layout.args[0], str, "a layout").removeprefix("torch.")
    if not name.startswith("sparse_") or name not in PARTS:
        raise ValueError(f"there is no sparse layout {name:.80}")
    count = len(PARTS[name])
    parts = dict(zip(PARTS[name], map(_plain, data[:count]), strict=True))
    coalesced = data[3] if name == "sparse_coo" and len(data) > 3 else None
    coalesced = None if coalesced is None else bool(coalesced)
    return Composite(name, ints(data[count]), parts, coalesced, data[count - 1].requires_grad)


def _nested(*parts: Node) -> Composite:
    named = dict(zip(PARTS["nested"], map(_plain, parts), strict=True))
    return Composite("nested", (), named, requires_grad=_plain(parts[0]).requires_grad)


def _blank(dtype: DType, parameter: bool, *args: Node) -> Node:
    """Until 2018 a tensor was pickled as its class, and then given its storage as state."""
    if parameter and args and is_tensor(args[0]):
        return _parameter(args[0], args[1] if len(args) > 1 else True)
    if args:
        return RECORD_CALL
    return Tensor(MemoryStorage(memoryview(b"")), dtype, (0,), (1,), parameter=parameter)


def set_tensor_state(tensor: Tensor, state: Node) -> None:
    state = expect(state, tuple, "a tensor's state")
    if len(state) == 3:  # (requires_grad, volatile, hooks)
        tensor.requires_grad = bool(state[0])
        return
    if len(state) == 5:  # (data, grad, hooks, requires_grad, volatile)
        view, tensor.requires_grad = _plain(state[0]), bool(state[3])
    elif state[0] is None or (not ints(state[2]) and isinstance(state[0], Storage)):
        return  # no dimensions meant no elements then
    elif type(state[0]) is Tensor:
        view = replace(_view(state[0].storage, *state[1:]), dtype=tensor.dtype)
    else:
        view = _view(*state)
    for name in ("storage", "dtype", "shape", "strides", "offset"):
        setattr(tensor, name, getattr(view, name))


def _can_be_an_array(args: tuple[Node, ...]) -> bool:
    """An array in a zip record is spelled `tensor.cpu().numpy()`, which names nothing but torch.

    The first call undoes a `map_location`, which stock applies to every record.
    """
    from tensorkeep.pickling.numpy_arrays import TYPE_CODES

    if len(args) != 1 or type(tensor := args[0]) is not Tensor:
        return False
    has_more = tensor.array or tensor.attributes or tensor.parameter or tensor.requires_grad
    is_lazy = tensor.quantizer or tensor.conj or tensor.neg
    # `verify --safe` opens no record, and reads each as an empty storage.
    is_on_cpu = tensor.device == "cpu" or tensor.end > tensor.storage.nbytes == 0
    return not (has_more or is_lazy) and is_on_cpu and tensor.dtype in TYPE_CODES


def _to_cpu(*args: Node) -> Node:
    return args[0] if _can_be_an_array(args) else RECORD_CALL


def _to_numpy(*args: Node) -> Node:
    if not _can_be_an_array(args):
        return RECORD_CALL
    return replace(expect(args[0], Tensor, "an array"), array=ArrayForm(in_record=True))


MAKERS: dict[Global, Any] = {
    rebuild("tensor"): _tensor_v1,
    rebuild("tensor_v2"): _tensor_v2,
    rebuild("tensor_v3"): _tensor_v3,
    rebuild("meta_tensor_no_storage"): _meta,
    rebuild("parameter"): _parameter,
    rebuild("parameter_with_state"): _parameter,
    rebuild("qtensor"): _quantized,
    rebuild("sparse_tensor"): _sparse,
    rebuild("sparse_csr_tensor"): _sparse,
    rebuild("nested_tensor"): _nested,
    TO_CPU: _to_cpu,
    TO_NUMPY: _to_numpy,
    TENSOR: partial(_blank, _FLOAT, False),
    PARAMETER: partial(_blank, _FLOAT, True),
    Global("torch.autograd.variable", "Variable"): partial(_blank, _FLOAT, False),
    **{
        Global(module, f"{name}Tensor"): partial(_blank, dtype, False)
        for name, dtype in BY_STORAGE_CLASS.items()
        for module in _MODULES
        if dtype.kind in ("float", "int", "bool")
    },
}


def text(value: Node) -> Node:
    """A name that the format defines, even if Python 2 strings are being read as bytes."""
    if isinstance(value, (str, bytes)) and len(value) > _LONGEST_NAME:
        raise ValueError("a storage's key or device is absurdly long")
    return value.decode("latin-1") if type(value) is bytes else value


def storage_name(value: Node) -> str:
    """A storage's key or device."""
    if type(value) is not str or len(value) > _LONGEST_NAME:
        value = text(value)
        if type(value) is not str:
            raise TypeError("a storage's key or device is not text")
    return value


_REBUILDERS = {name: maker for name, maker in MAKERS.items() if name.name.startswith("_rebuild_")}


def as_rebuilt(callee: Node, args: tuple[Node, ...]) -> Call | None:
    """A tensor that a library rebuilds through a function of its own, as fastai does, or None.

    Such a function is given either torch's function with its arguments, or a storage with an
    offset, a shape and strides. The arguments of the result are the tensor, the places that it was
    taken from, and all the others.
    """
    if not 2 <= len(args) <= _MOST_ARGUMENTS:
        return None
    starts = [at for at, argument in enumerate(args) if _starts_a_tensor(argument)]
    if len(starts) != 1:
        return None
    with suppress(TypeError, ValueError, LookupError, AttributeError):
        (at,) = starts
        tensor, places = _from_view(args, at) if type(args[at]) is not Global else _called(args, at)
        if is_tensor(tensor):
            others = (argument for at, argument in enumerate(args) if at not in places)
            return Call(callee, "rebuilt", (tensor, places, *others))
    return None


def original_arguments(
    rebuilt: Sequence[Any], function: Any, its_arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    """The arguments for the library's function, given how torch would rebuild the tensor."""
    _, places, *arguments = rebuilt
    taken = its_arguments[:_VIEW] if takes_a_view(rebuilt) else (function, its_arguments)
    for at, argument in zip(places, taken, strict=True):
        arguments.insert(at, argument)
    return tuple(arguments)


def takes_a_view(rebuilt: Sequence[Any]) -> bool:
    return len(rebuilt[1]) == _VIEW


def _starts_a_tensor(argument: Node) -> bool:
    return argument in _REBUILDERS if type(argument) is Global else isinstance(argument, Storage)


def _called(args: tuple[Any, ...], at: int) -> tuple[Node, tuple[int, ...]]:
    (later,) = (place for place in range(at + 1, len(args)) if type(args[place]) is tuple)
    return _REBUILDERS[args[at]](*args[later]), (at, later)


def _from_view(args: tuple[Any, ...], at: int) -> tuple[Tensor | None, tuple[int, ...]]:
    """Nothing names these arguments, so they count only if they make a sound tensor."""
    tensor = _REBUILDERS[rebuild("tensor_v2")](*args[at : at + _VIEW])
    is_sound = args[at].dtype and not tensor.is_meta and not tensor.fault()
    return tensor if is_sound else None, tuple(range(at, at + _VIEW))
