"""What every format promises."""

import io
import json
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.errors import UsageError
from tensorkeep.files.sources import MemorySource, Source
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.opening import open_document
from tests.formats.fixtures import ARRAYS, CHECKSUMMED, FIXTURES, FOLDERS, weights
from tests.support import run_python, stock_loads

every_format = pytest.mark.parametrize("name", FIXTURES)
every_file = pytest.mark.parametrize("name", [name for name in FIXTURES if name not in FOLDERS])


def facts(tensors):
    """Comparable by ==, whether they are torch's, numpy's or lazy."""
    arrays = {k: np.asarray(v.detach() if torch.is_tensor(v) else v) for k, v in tensors.items()}
    return {k: (str(array.dtype), array.shape, array.tobytes()) for k, array in arrays.items()}


WANT = facts(weights())


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name)) for name, write in FIXTURES.items()}


def load_weights(place, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tk.OpaqueWarning)
        loaded = tk.load(place, **options)
    return loaded.state_dict() if isinstance(loaded, tk.Opaque) else loaded


@every_format
def test_open_lists_and_reads_every_tensor(name, paths):
    with tk.open(paths[name]) as checkpoint:
        assert checkpoint.format == name.partition("-")[0]
        assert facts(checkpoint.tensors) == WANT
        weight = checkpoint.tensors["linear.weight"]
        assert (weight.dtype, weight.shape, weight.device) == ("float32", (2, 3), "cpu")
        assert torch.equal(weight[1:, ::2].torch(), weights()["linear.weight"][1:, ::2])


@every_format
@pytest.mark.parametrize(
    "options", [{}, {"framework": "numpy"}, {"mmap": True}, {"weights_only": False}], ids=str
)
def test_load(name, options, paths):
    assert facts(load_weights(paths[name], **options)) == WANT


@every_format
def test_only_loads_what_is_asked_for(name, paths):
    got = load_weights(paths[name], only="linear.bias")
    assert facts({k: v for k, v in got.items() if v is not None and len(v)}) == {
        "linear.bias": WANT["linear.bias"]
    }


@every_format
def test_loaded_tensors_are_the_callers_own(name, paths):
    for tensor in load_weights(paths[name]).values():
        torch.as_tensor(tensor).detach().zero_()
    assert facts(load_weights(paths[name])) == WANT


@every_format
def test_stock_reads_what_is_saved_from_lazy_tensors(name, paths):
    with tk.open(paths[name]) as checkpoint:
        data = tk.dumps(dict(checkpoint.tensors))
    assert facts(stock_loads(data, weights_only=name not in ARRAYS)) == WANT


@every_format
def test_threads_share_one_checkpoint(name, paths):
    with tk.open(paths[name]) as checkpoint, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(facts, [checkpoint.tensors] * 8)) == [WANT] * 8


@every_format
def test_a_closed_checkpoint_says_so(name, paths):
    with tk.open(paths[name]) as checkpoint:
        tensor = checkpoint.tensors["steps"]
    with pytest.raises(UsageError, match="closed"):
        tensor.numpy()


@every_format
def test_the_document_describes_itself(name, paths):
    with open_document(paths[name]) as document:
        assert document.checksummed == (name in CHECKSUMMED)
        assert 0 < document.structure_bytes < document.file_bytes + (name == "pickle-of-arrays")
        assert document.trailing_bytes == 0
        assert document.python == (not name.startswith(("torchscript", "t7")))


@every_format
def test_salvaging_a_sound_file_loses_nothing(name, paths):
    with open_document(paths[name], ReadOptions(salvage=True)) as document:
        assert facts(tk.Checkpoint(document).tensors) == WANT


@every_file
def test_a_stream_is_read_from_where_it_stands_and_left_at_the_end(name, paths):
    stream = io.BytesIO(b"before" + paths[name].read_bytes())
    stream.seek(len(b"before"))
    assert facts(load_weights(stream)) == WANT
    assert stream.read() == b""


def read_damaged(data):
    """Its tensors, or None if it was refused in the proper way."""
    source = MemorySource(data)
    try:
        with tk.Checkpoint(open_document(source)) as checkpoint:
            return facts({k: v for k, v in checkpoint.tensors.items() if v.nbytes < 1 << 20})
    except tk.TensorkeepError as error:
        refusal = error
    assert refusal.file.partition("/")[0] == source.name  # or a member of it
    return None


@every_file
def test_a_truncated_file_is_refused_or_whole(name, paths):
    data = paths[name].read_bytes()
    for size in range(0, len(data), len(data) // 40):
        assert read_damaged(data[:size]) in (None, WANT), size


@every_file
def test_a_flipped_bit_is_refused_or_harmless_where_there_are_checksums(name, paths):
    data, dice = paths[name].read_bytes(), random.Random(name)
    for _ in range(40):
        damaged = bytearray(data)
        damaged[at := dice.randrange(len(data))] ^= 1 << dice.randrange(8)
        assert read_damaged(damaged) in (None, WANT) or name not in CHECKSUMMED, at


@every_format
def test_every_source_is_closed_with_the_document_or_on_failure(name, tmp_path, monkeypatch):
    path, made, initialize = FIXTURES[name](tmp_path), [], Source.__init__

    def track(source, *args):
        initialize(source, *args)
        made.append(source)

    def left_open():
        return [
            source for source in made if getattr(source, "_release", None) and not source.closed
        ]

    monkeypatch.setattr(Source, "__init__", track)
    with open_document(path):
        assert left_open()
    assert not left_open()
    victim = max((file for file in tmp_path.iterdir() if "json" not in file.name), key=str)
    victim.write_bytes(victim.read_bytes()[:60])
    with pytest.raises(tk.CorruptError):
        open_document(path)
    assert not left_open()


def test_no_format_needs_torch(paths):
    code = """
        import json, sys, warnings
        import tensorkeep as tk
        from tests.formats.digests import block_torch

        block_torch()
        warnings.simplefilter("ignore", tk.OpaqueWarning)
        for path in sys.argv[1:]:
            with tk.open(path) as checkpoint:
                opened = {name: t.numpy() for name, t in checkpoint.tensors.items()}
            loaded = tk.load(path, framework="numpy")
            loaded = loaded.state_dict() if isinstance(loaded, tk.Opaque) else loaded
            for arrays in (opened, loaded):
                print(json.dumps({name: array.tolist() for name, array in arrays.items()}))
    """
    lines = run_python(code, *paths.values()).splitlines()
    want = {name: tensor.tolist() for name, tensor in weights().items()}
    assert [json.loads(line) for line in lines] == [want] * 2 * len(paths)
