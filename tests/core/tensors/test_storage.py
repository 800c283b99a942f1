import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkeep.core.tensors import storage
from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.files.sources import MemorySource
from tensorkeep.files.stored import StoredRange

BASE = np.arange(5 * 6 * 7, dtype=np.int16).reshape(5, 6, 7)


@given(st.permutations(range(3)), st.integers(1, 3), st.integers(1, 200), st.booleans())
def test_any_view_streams_in_row_major_order_in_pieces_of_any_size(axes, step, size, in_memory):
    view, raw = BASE[1:, ::step].transpose(axes), BASE.tobytes()
    whole = (
        storage.MemoryStorage(memoryview(raw))
        if in_memory
        else StoredRange(MemorySource(raw), 0, len(raw))
    )
    tensor = Tensor(whole, DTYPES["int16"], view.shape, tuple(s // 2 for s in view.strides), 42)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_BLOCK", 100)
        assert b"".join(map(bytes, tensor.row_major().chunks(size))) == view.tobytes()
