"""Objects that stock saves, and loads with `weights_only=True` (SAFE) or without (TRUSTED)."""

import collections

import numpy as np
import torch
from torch.nn import Parameter

from tests import classes


def with_attributes(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def quantized(dtype):
    return torch.quantize_per_tensor(torch.rand(5, 4), 0.1, 1, dtype)


def per_channel(zero_points):
    return torch.quantize_per_channel(torch.rand(3, 4), torch.rand(3), zero_points, 0, torch.quint8)


def sparse(layout, **options):
    return (torch.rand(4, 6) * (torch.rand(4, 6) > 0.5)).to_sparse(layout=layout, **options)


def cycle():
    tree = {"tensor": torch.ones(2), "list": []}
    tree["list"] += [tree, tree["list"]]
    return tree


SAFE = {
    "atoms": lambda: [None, True, -1, 255, 65536, 2**31, -(2**63), 2**200, 0.5, "é\ud800", b"\xff"],
    "containers": lambda: ((), (1,), (1, 2, 3, 4), {1: {2}}, collections.Counter("aab"), 2j),
    "long containers": lambda: [list(range(5000)), dict.fromkeys(range(2500)), bytearray(b"ab")],
    "torch values": lambda: [torch.Size([1, 2]), torch.device("cuda", 1), torch.bfloat16],
    "layout and scheme": lambda: [torch.sparse_coo, torch.per_tensor_affine, torch.Tensor],
    "cycle": cycle,
    "scalar and empty": lambda: [torch.tensor(3.0), torch.empty(0, 3), torch.empty(0).long()],
    "many alike": lambda: [Parameter(torch.rand(2), i % 2 == 0) for i in range(300)],
    "conj": lambda: torch.randn(9, dtype=torch.complex64)[2:5].conj(),
    "neg": lambda: torch.randn(4, dtype=torch.complex64).conj().imag,
    "requires grad": lambda: torch.rand(3, requires_grad=True),
    "attributes": lambda: with_attributes(torch.rand(9)[:2], note="x", other=torch.ones(1)),
    "parameter attributes": lambda: with_attributes(Parameter(torch.rand(3)), group=2),
    "coo": lambda: sparse(torch.sparse_coo),
    "coo parameter": lambda: Parameter(sparse(torch.sparse_coo)),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[0, 0]], torch.ones(2, 3), (2, 3)),
    "csr": lambda: sparse(torch.sparse_csr),
    "csc": lambda: sparse(torch.sparse_csc),
    "bsr": lambda: sparse(torch.sparse_bsr, blocksize=(2, 3)),
    "bsc": lambda: sparse(torch.sparse_bsc, blocksize=(2, 2)),
    "batched csr": lambda: torch.eye(3).expand(2, 3, 3).to_sparse_csr(),
    "qint8": lambda: quantized(torch.qint8),
    "qint8 column": lambda: quantized(torch.qint8)[:, 1],
    "qint32": lambda: quantized(torch.qint32),
    "quint4x2": lambda: quantized(torch.quint4x2),
    "per channel": lambda: per_channel(torch.tensor([0, 1, 2])),
    "per channel floats": lambda: per_channel(torch.rand(3)),
    "nested": lambda: torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(1, 3)]),
    "storage": lambda: torch.arange(5.0).storage(),
    "meta": lambda: Parameter(torch.empty(3, 4, device="meta")),
    "state dict": lambda: classes.Net().state_dict(),
}


def stateful():
    return with_attributes(torch.rand(2).as_subclass(classes.Stateful), note=3)


def with_setter():
    return with_attributes(classes.WithSetter(), note=torch.ones(1))


def tuple_cycle():
    made = ([], 1)
    made[0].append(made)
    return made


TRUSTED = {
    "module": classes.Net,
    "optimizer": lambda: torch.optim.Adam([Parameter(torch.ones(2))]),
    "subclass": lambda: with_attributes(torch.rand(9)[:3].as_subclass(classes.Tagged), tag=1),
    "subclass state": stateful,
    "objects": lambda: [classes.Config(), classes.Config.Inner(), classes.Slotted(torch.ones(1))],
    "keywords": lambda: classes.Keywords(size=3),
    "setter": with_setter,
    "subclassed containers": lambda: [
        classes.Mapping(a=1),
        classes.Sequence([1]),
        classes.Pair(1, 2),
    ],
    "names": lambda: [classes.Net, classes.Config.Inner, torch.relu, len, type(None)],
    "enum": lambda: [classes.Colour.RED.value, classes.Colour],
    "numpy": lambda: [np.arange(6.0).reshape(2, 3).T, np.float32(2), np.array([None, {}])],
    "tuple cycle": tuple_cycle,
    "huge integer": lambda: [-(2**5000), frozenset({1}), b""],
}
