"""The node for the one array of a `.npy` file, alone or inside a `.npz`."""

from __future__ import annotations

from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import LostStorage, Storage, SwappedStorage
from tensorkeep.core.tensors.views import ArrayForm
from tensorkeep.core.tree.nodes import Node
from tensorkeep.formats.legacy.embedded import embedded_storages
from tensorkeep.interop.numpy.header import Header
from tensorkeep.pickling.numpy_arrays import BY_TYPE_CODE, Described, array_on
from tensorkeep.pickling.reader import Reading, read_pickle


def tensor_dtype(header: Header) -> DType | None:
    """None for text, times, records and objects."""
    return BY_TYPE_CODE.get(header.descr.lstrip("<>|=")) if type(header.descr) is str else None


def array_node(header: Header, data: Storage, reading: Reading) -> Node:
    """An array of numbers stays in the file. Any other is read now, and objects are only parsed."""
    if dtype := tensor_dtype(header):
        data.dtype = dtype
        is_big_endian = header.descr.startswith(">") and dtype.itemsize > 1
        if is_big_endian and type(data) is not LostStorage:
            data = SwappedStorage(data)
        form = ArrayForm(big_endian=is_big_endian)
        return array_on(data, dtype, header.shape, form, fortran=header.fortran)
    data.verify()
    if header.data_bytes is None:
        return read_pickle(data.read(), reading, makers=embedded_storages(reading))[0]
    return Described(data.read(), header.descr, header.shape, header.fortran).call()
