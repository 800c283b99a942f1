"""`python -m benchmarks.stages`: where the time goes in saving 20,000 small tensors."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.workloads import small
from tensorkeep.core.compaction.apply import compact
from tensorkeep.core.gc import collector_paused
from tensorkeep.core.tree.nodes import Table
from tensorkeep.files.places import open_sink
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.frameworks.capture import capture
from tensorkeep.pickling.writer import write_pickle

times = defaultdict(list)


def timed(stage, function, *args):
    start = time.perf_counter()
    result = function(*args)
    times[stage].append(time.perf_counter() - start)
    return result


def ask_torch(state):
    for t in state.values():
        storage = t.untyped_storage()
        _ = storage._cdata, storage.data_ptr(), storage.nbytes(), t.__dict__, t.is_cpu, t.is_nested
        _ = t.dtype, t.layout, t.shape, t.stride(), t.storage_offset(), t.requires_grad
        _ = t.is_conj(), t.is_neg()


def save(state, path):
    tree = timed("capture", capture, state)
    table = timed("list the tensors", Table.of, tree)
    timed("look for waste", compact, tree, table)
    file = timed("lay out the zip", ZipFile, timed("pickle", write_pickle, tree, table))
    with open_sink(path, durable=False) as sink:
        timed("copy, sum and write", file.write, sink)


if __name__ == "__main__":
    for _ in range(5):
        with tempfile.TemporaryDirectory() as folder, collector_paused():
            save(small(), Path(folder, "small.pt"))
            timed("torch's own getters, within capture", ask_torch, small())
    for stage, taken in times.items():
        print(f"{median(taken) * 1e3:5.0f} ms  {stage}")
