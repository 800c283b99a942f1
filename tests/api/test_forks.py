"""Forked workers read the right bytes, and no thread or worker loses its garbage collector."""

import gc
import gzip
import io
import os
import tempfile
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.core.gc import collector_paused
from tests.support import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
TABLE = torch.arange(400.0).repeat_interleave(500).view(400, 500)


class Rows:
    def __init__(self, tensor):
        self.tensor = tensor

    def __len__(self):
        return len(TABLE)

    def __getitem__(self, index):
        return self.tensor[index].torch()


def read_in_workers(checkpoint):
    rows = Rows(checkpoint.tensors["x"])
    return torch.cat(list(DataLoader(rows, 50, num_workers=2, multiprocessing_context="fork")))


STREAMS = {
    "buffered": lambda path: open(path, "w+b"),  # noqa: SIM115
    "raw": lambda path: open(path, "w+b", buffering=0),  # noqa: SIM115
    "memory": lambda _: io.BytesIO(),
    "temporary": lambda _: tempfile.NamedTemporaryFile(),  # noqa: SIM115
    "spooled": lambda _: tempfile.SpooledTemporaryFile(100),  # noqa: SIM115
}


@pytest.mark.parametrize("kind", STREAMS)
def test_workers_read_their_own_rows_from_a_file_object(tmp_path, kind):
    with STREAMS[kind](tmp_path / "x.pt") as stream:
        stream.write(b"before" + tk.dumps({"x": TABLE}))
        stream.seek(6)
        with tk.open(stream) as checkpoint:
            assert torch.equal(read_in_workers(checkpoint), TABLE)
            assert torch.equal(checkpoint.tensors["x"][7].torch(), TABLE[7])


def test_a_stream_with_a_hidden_position_is_refused_in_workers(tmp_path):
    (tmp_path / "x.gz").write_bytes(gzip.compress(tk.dumps({"x": TABLE})))
    with gzip.open(tmp_path / "x.gz") as stream, tk.open(stream) as checkpoint:
        with pytest.raises(tk.UsageError, match="GzipFile cannot be read from a forked process"):
            read_in_workers(checkpoint)
        assert torch.equal(checkpoint.tensors["x"].torch(), TABLE)


def test_a_save_leaves_the_collector_alone_while_there_are_other_threads():
    seen = []

    class Probe:
        def __reduce__(self):
            seen.append((gc.isenabled(), gc.get_threshold()))
            return dict, ()

    saver = threading.Thread(target=tk.dumps, args=(Probe(),))
    saver.start()
    saver.join()
    assert seen == [(True, gc.get_threshold())]


def test_a_lone_thread_puts_off_only_the_older_generations_and_not_for_its_children():
    code = f"""
import gc, os
from {collector_paused.__module__} import {collector_paused.__name__} as paused
usual, generations = gc.get_threshold(), set()
gc.callbacks.append(lambda phase, info: generations.add(info["generation"]))
with paused():
    with paused():
        pass
    generations.clear()
    kept = [[] for _ in range(100_000)]
    assert gc.isenabled() and generations and 2 not in generations, generations
    if not (child := os.fork()):
        os._exit(not gc.isenabled() or gc.get_threshold() != usual)
assert os.waitpid(child, 0)[1] == 0 and gc.get_threshold() == usual
"""
    run_python(code)
