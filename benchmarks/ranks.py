"""Planning and the index of a sharded checkpoint, with many ranks played by one process in turn.

The shards are tiny and nothing is sent, so this shows what grows with the number of ranks, and not
the disk or the network. The folder that it writes is a real checkpoint.
"""

import argparse
import pickle
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.metadata import TensorProperties as Properties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from tensorkeep.distributed import Writer
from tensorkeep.files import system
from tensorkeep.runs.header import Header
from tensorkeep.training.background import Snapshots
from tensorkeep.training.checkpointer.sharded import ShardedStore
from tensorkeep.training.checkpointer.sharded_entries import Placement, SnapshotPlanner
from tensorkeep.training.checkpointer.state import LiveState
from tensorkeep.training.ranks import Ranks

HEADER = Header(1, {}, "0" * 16, ("model",), {}, 1, ())


class Row(torch.Tensor):
    """One rank's row of a matrix. It tells the planner what a DTensor would."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __create_write_items__(self, name, _):
        offsets, whole = torch.Size([self.rank, 0]), torch.Size([self.ranks, self.shape[1]])
        data = TensorWriteData(ChunkStorageMetadata(offsets, self.shape), Properties(), whole)
        return [WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data)]

    def __get_tensor_shard__(self, _):
        return self.as_subclass(torch.Tensor)


def planner_of(rank, ranks, tensors):
    # As in a transformer, some matrices are wider than they are high.
    rows = [torch.ones(1, 16 if n % 4 else ranks + 1).as_subclass(Row) for n in range(tensors)]
    for row in rows:
        row.rank, row.ranks = rank, ranks
    state = {f"model.layers.{n}.self_attn.q_proj.weight": row for n, row in enumerate(rows)}
    group = Ranks()
    group.rank, group.count = rank, ranks
    live = LiveState.of({"model": state})
    placed = {"model": Placement(0, {})}
    entries, _ = ShardedStore(group)._entries(HEADER, live.states, placed, live)
    return SnapshotPlanner(entries, Snapshots())


@contextmanager
def stage(title, *, shared_by=1):
    """Print its time and the bytes that it read, for one of the ranks that share it."""
    sizes, read_at = [], system.read_at
    with patch.object(system, "read_at", lambda *a: sizes.append(read_at(*a)) or sizes[-1]):
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
    print(f"| {title} | {seconds / shared_by:.3f} | {sum(sizes) // shared_by:,} |", flush=True)


def measure(path, ranks, tensors):
    print("| stage | seconds | bytes read |\n| --- | --- | --- |")
    with stage("save: each rank plans and copies, in the pause", shared_by=ranks):
        planners = [planner_of(rank, ranks, tensors) for rank in range(ranks)]
    writer = Writer(path)
    sent = [pickle.dumps(writer.prepare_local_plan(each.create_local_plan())) for each in planners]
    with stage("save: rank 0 joins the plans"):
        plans, metadata = planners[0].create_global_plan([*map(pickle.loads, sent)])
        plans = writer.prepare_global_plan(plans)
    with stage("save: each rank writes its file", shared_by=ranks):
        results = [writer.write_data(*pair).value() for pair in zip(plans, planners, strict=True)]
    with stage("save: rank 0 writes the index"):
        writer.finish(metadata, results)
    del planners, plans, metadata, results

    store = ShardedStore(Ranks())
    with stage("verify: rank 0 reads the index and divides it"):
        shares = store.shares(path, ranks)
    sample = shares[:: max(ranks // 16, 1)]
    with stage("verify: each rank reads its share", shared_by=len(sample)):
        for share in sample:
            store.verify_share(path, share)
    with stage("restore: each rank reads the index and the ranks' records"):
        store._open(path).close()

    files = sum(file.stat().st_size for file in Path(path).glob("*.distcp"))
    index = Path(path, ".metadata").stat().st_size
    print(f"\n{ranks} ranks of {tensors} tensors: the index has {index:,} bytes,")
    print(f"a rank's file {files // ranks:,}, and a rank's plan {len(sent[-1]):,}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--tensors", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(str(Path(folder, "step-00000001")), options.ranks, options.tensors)
