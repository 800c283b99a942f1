"""numpy arrays that count as tensors, and others that do not."""

import io

import numpy as np

CUBE = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
TENSORS = {
    "plain": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "big_endian": np.asfortranarray(CUBE.astype(">c8") * (1 + 2j)).astype(">c8"),
    "a/b": np.array(2.5, np.float16),
    "empty": np.zeros((0, 3), np.uint64),
    "größe": np.array([True, False]),
}
OTHERS = {
    "text": np.array([["a", "bc"]]),
    "days": np.array(["2020-01-02"], "M8[D]"),
    "records": np.ones(2, np.dtype([("名", "u1"), ("b", [("c", ">f8")], (2,))], align=True)),
    "objects": np.array([{"a": 1}, None], object),
}


def written(save, *args, **arrays):
    buffer = io.BytesIO()
    save(buffer, *args, **arrays)
    return buffer.getvalue()
