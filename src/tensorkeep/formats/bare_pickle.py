"""A file that `pickle.dump` wrote. Its tensors are inside the pickle, so opening reads them."""

from __future__ import annotations

import struct
from functools import partial

from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tree.nodes import Global, Node
from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import Source
from tensorkeep.formats import catalog, wrong_files
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.legacy import PickleCursor, embedded_storages
from tensorkeep.pickling.interpret import Maker
from tensorkeep.pickling.reader import Reading
from tensorkeep.pickling.torch_reading import RECORD_CALL, STORAGE_CLASSES

_STRUCT_CODES: dict[str | None, str] = {
    "Double": "d", "Float": "f", "Half": "e",
    "Long": "q", "Int": "i", "Short": "h", "Char": "b", "Byte": "B",
}  # fmt: skip


def read(source: Source, options: ReadOptions) -> Document:
    reading = options.reading(source)
    cursor = PickleCursor(source, reading)
    try:
        tree = cursor.pickle(makers=embedded_storages(reading) | _listed_storages(reading))
    except CorruptError:
        if any(name.module.endswith("joblib.numpy_pickle") for name in reading.names):
            raise wrong_files.joblib_file() from None
        raise
    document = Document(catalog.PICKLE, tree, [source], reading)
    document.trailing_bytes = source.size - cursor.position
    if type(tree) is int and document.trailing_bytes:
        raise CorruptError("it begins as a torch stream does, but with the wrong magic number")
    held = sum(
        storage.nbytes
        for storage, views in document.table.by_storage().items()
        if type(storage) is MemoryStorage and not (views and views[0].array)
    )  # arrays count as part of the pickle, as they do in other formats
    document.structure_bytes = max(cursor.position - held, 0)
    source.consumed(cursor.position)
    return document


def _listed_storages(reading: Reading) -> dict[Global, Maker]:
    """Until 2018 a storage pickled itself as its class, called with a list of its elements."""

    def make(dtype: DType, *args: Node) -> Node:
        if len(args) != 1 or type(values := args[0]) is not list:
            return RECORD_CALL
        reading.budget.spend(len(values) // 2)
        if not {int, float}.issuperset(map(type, values)):
            return RECORD_CALL
        packed = struct.pack(f"<{len(values)}{_STRUCT_CODES[dtype.storage_class]}", *values)
        return MemoryStorage(memoryview(packed), dtype=dtype)

    return {
        name: partial(make, dtype)
        for name, dtype in STORAGE_CLASSES.items()
        if dtype and dtype.storage_class in _STRUCT_CODES
    }
