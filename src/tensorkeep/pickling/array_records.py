"""A numpy array whose bytes are a record of the zip file, and not part of the pickle.

It is spelled `tensor.cpu().numpy()`, which names nothing but torch. The first call undoes a
`map_location`, which stock applies to every record.
"""

from __future__ import annotations

from dataclasses import replace

from tensorkeep.core.tensors.views import ArrayForm, Tensor
from tensorkeep.core.tree.nodes import Call, Global, Node
from tensorkeep.pickling.numpy_arrays import TYPE_CODES

LEAST_BYTES = 64 << 10  # a smaller array stays in the pickle
IN_A_RECORD = ArrayForm(in_record=True)
_TO_CPU = Global("torch", "Tensor.cpu")
_TO_NUMPY = Global("torch", "Tensor.numpy")


def is_in_a_record(array: Tensor) -> bool:
    """Whether it is to be written so. A cast may have left a type that torch gives no array of."""
    return array.array == IN_A_RECORD and array.dtype in TYPE_CODES


def record_call(tensor_call: Call) -> Call:
    return Call(_TO_NUMPY, args=(Call(_TO_CPU, args=(tensor_call,)),))


def _is_plain(args: tuple[Node, ...]) -> bool:
    if len(args) != 1 or type(tensor := args[0]) is not Tensor:
        return False
    has_more = tensor.array or tensor.attributes or tensor.parameter or tensor.requires_grad
    is_lazy = tensor.quantizer or tensor.conj or tensor.neg
    # `verify --safe` opens no record, and reads each as an empty storage.
    is_on_cpu = tensor.device == "cpu" or tensor.end > tensor.storage.nbytes == 0
    return not (has_more or is_lazy) and is_on_cpu and tensor.dtype in TYPE_CODES


def _to_cpu(*args: Node) -> Node:
    return args[0] if _is_plain(args) else NotImplemented


def _to_numpy(*args: Node) -> Node:
    return replace(args[0], array=IN_A_RECORD) if _is_plain(args) else NotImplemented


MAKERS = {_TO_CPU: _to_cpu, _TO_NUMPY: _to_numpy}
