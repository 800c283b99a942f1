"""Each rank of a mesh in turn, in one process. No rank has to talk to another."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, debug, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import tensorkeep as tk
from tensorkeep.distributed import Writer
from tests import sharding
from tests.support import needs_new_torch

pytestmark = needs_new_torch
SHAPES = [(8, 6), (7, 5), (1, 3)]
PLACEMENTS = [
    *itertools.product([Shard(0), Shard(1), Replicate()], repeat=2),
    (_StridedShard(0, split_factor=2), Shard(0)),  # FSDP over tensor parallelism
    (_StridedShard(0, split_factor=2), Replicate()),  # which is no single block
]


@pytest.fixture(params=range(4))
def mesh(request):
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=fake.FakeStore(), rank=request.param, world_size=4)
    yield init_device_mesh("cpu", (2, 2))
    dist.destroy_process_group()
    debug._clear_sharding_prop_cache()  # which would give the next rank this one's mesh


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    state = {str(shape): torch.randn(shape[::-1]).t() for shape in SHAPES}
    torch.save(state, root / "whole.pt")
    cuts = {"(8, 6)": sharding.grid((8, 6), [4]), "(7, 5)": sharding.grid((7, 5), [3], [1, 4])}
    for name in ("sharded", "damaged"):
        sharding.save(state, None, cuts, Writer(root / name))
    sharding.flip(root / "damaged", state["(8, 6)"][4:])
    return root, state


def assert_loads(path, wanted):
    model = torch.nn.Module()
    for key, tensor in wanted.items():
        model.register_buffer(key, torch.zeros_like(tensor))
    tk.load_into(model, path, strict=False)
    for key, tensor in wanted.items():
        assert torch.equal(model.get_buffer(key).to_local(), tensor.to_local()), tensor.placements


@pytest.mark.parametrize("name", ["whole.pt", "sharded"])
def test_a_rank_gets_what_torch_would_give_it(saved, mesh, name):
    root, state = saved
    for placements in PLACEMENTS:
        split = partial(distribute_tensor, device_mesh=mesh, placements=placements)
        wanted = {key: split(whole.double(), src_data_rank=None) for key, whole in state.items()}
        assert_loads(root / name, wanted)


def test_a_rank_reads_and_checks_only_its_own_shards(saved, mesh):
    root, state = saved
    wanted = distribute_tensor(state["(8, 6)"], mesh, [Shard(0), Shard(1)], src_data_rank=None)
    if mesh.get_coordinate()[0] == 0:
        assert_loads(root / "damaged", {"(8, 6)": wanted})
    else:
        with pytest.raises(tk.CorruptError, match=r"\(8, 6\).*partly overwritten"):
            assert_loads(root / "damaged", {"(8, 6)": wanted})
