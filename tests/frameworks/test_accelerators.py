"""The path for accelerators, run on CPU tensors: its logic needs no GPU, though pinning does."""

import torch

from tensorkeep.core.compaction import compact
from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.frameworks.torch.accelerators import DeviceStorage


def test_a_view_is_gathered_in_bounded_pieces():
    base = torch.rand(1500, 1500)
    view = base[3:, 1:1201]
    storage = DeviceStorage(base.untyped_storage(), "cuda:0")
    node = Tensor(storage, DTYPES["float32"], view.shape, view.stride(), view.storage_offset())
    packed = compact(node).storage
    assert packed.location == "cuda:0"
    assert packed.read() == view.contiguous().numpy().tobytes()
    assert storage.read() == base.numpy().tobytes()
