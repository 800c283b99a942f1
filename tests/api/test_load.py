import collections
import io
import os
import threading
import zipfile

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests import classes
from tests.support import (
    CountingFile,
    assert_same,
    needs_cuda,
    needs_posix,
    stock_dumps,
    stock_loads,
)


def flipped(data, tensor):
    at = data.index(tensor.numpy().tobytes()[-64:])
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("dumps", [tk.dumps, stock_dumps])
@pytest.mark.parametrize("count", [16, 100_000, 5_000_000])
@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_a_flipped_bit_names_the_tensor(dumps, count, framework, tmp_path):
    state = {"model": {"good": torch.rand(count), "bad": torch.rand(count)}}
    (path := tmp_path / "hurt.pt").write_bytes(flipped(dumps(state), state["model"]["bad"]))
    with pytest.raises(tk.CorruptError, match=r"hurt.pt: tensor 'model.bad' is damaged.*CRC"):
        tk.load(path, framework=framework)
    for options in ({"verify": False}, {"mmap": True}, {"only": "model.good"}):
        loaded = tk.load(path, framework=framework, **options)
        assert np.array_equal(loaded["model"]["good"], state["model"]["good"])


def test_mmap_gives_right_values_for_deflated_records(tmp_path):
    tensor = torch.rand(1000)
    with (
        zipfile.ZipFile(io.BytesIO(stock_dumps(tensor))) as source,
        zipfile.ZipFile(tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert torch.equal(tk.load(tmp_path / "small.pt", mmap=True), tensor)


@needs_posix
def test_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    tensor = torch.rand(100_000)
    writer = threading.Thread(target=tk.save, args=(tensor, pipe))
    writer.start()
    assert torch.equal(tk.load(pipe), tensor)
    writer.join()
    assert pipe.is_fifo()


def test_a_file_object_may_keep_what_it_is_given():
    class Keeper(list):
        write = list.append

    tensor = torch.rand(3_000_000)
    tk.save(tensor, pieces := Keeper())
    assert torch.equal(stock_loads(b"".join(pieces)), tensor)


def test_weights_only_table():
    data = stock_dumps([classes.Config(), classes.Pair(1, torch.ones(1))])
    with pytest.warns(tk.OpaqueWarning, match="classes.Config.*classes.Pair.*allow=") as caught:
        assert [type(value) for value in tk.loads(data)] == [tk.Opaque] * 2
    assert len(caught) == 1
    with pytest.raises(tk.UnsafeError, match=r"classes.Config.*classes.Pair"):
        tk.loads(data, weights_only=True)
    for options in (
        {"weights_only": False},
        {"weights_only": True, "allow": [classes.Config, "tests.classes.Pair"]},
    ):
        assert [type(value) for value in tk.loads(data, **options)] == [
            classes.Config,
            classes.Pair,
        ]


def test_only_reads_only_what_it_names():
    flat = torch.rand(1_000_000)
    model = {"encoder.w": flat[:1000], "encoder.b": torch.rand(10), "decoder.w": flat[1000:]}
    file = CountingFile(stock_dumps({"model": model, "optimizer": [torch.rand(10**6)], "epoch": 3}))
    loaded = tk.load(file, only=["model.encoder.*", "epoch"])
    del model["decoder.w"]
    assert_same(loaded, {"model": model, "epoch": 3})
    assert file.count < 10_000


def test_numpy_views_share_memory():
    base = torch.arange(12.0).view(3, 4)
    whole, column, half = tk.loads(
        stock_dumps([base, base[:, 1], base.bfloat16()]), framework="numpy"
    )
    whole[2, 1] = -1
    assert column.tolist() == [1, 5, -1]
    assert (half.dtype.name, half.astype(float).tolist()) == ("bfloat16", base.tolist())


def test_loaded_tensors_are_ordinary():
    state = tk.loads(tk.dumps(collections.OrderedDict(w=torch.nn.Parameter(torch.ones(3)))))
    state["w"].sum().backward()
    torch.optim.Adam(state.values()).step()
    assert state["w"].data_ptr() % 64 == 0
    assert state["w"].data.resize_(100).share_memory_().is_shared()


def test_progress(capsys):
    seen = []
    data = tk.dumps(torch.rand(2_000_000), progress=lambda *counts: seen.append(counts))
    assert seen == sorted(seen)
    assert seen[-1] == (len(data), len(data))
    tk.loads(data, progress=True)
    assert capsys.readouterr().err == "reading: 8.0 of 8.0 MB (100%)\n"


def test_more_records_than_a_plain_zip_can_count(tmp_path):
    tk.save([torch.tensor(index) for index in range(66_000)], path := tmp_path / "many.pt")
    assert tk.load(path)[-1] == 65_999
    assert len(zipfile.ZipFile(path).namelist()) > 66_000
    assert torch._C.PyTorchFileReader(str(path)).get_record("data/65999")[:3] == b"\xcf\x01\x01"


@pytest.mark.slow
def test_over_four_gibibytes(tmp_path):
    big = torch.zeros(2**32 + 7, dtype=torch.uint8)
    big[-1] = 9
    tk.save([big, torch.arange(3)], path := tmp_path / "big.pt")
    del big
    assert zipfile.ZipFile(path).testzip() is None
    for load, mmap in ((torch.load, False), (torch.load, True), (tk.load, False)):
        loaded = load(path, mmap=mmap)
        assert (len(loaded[0]), loaded[0][-1], loaded[1].tolist()) == (2**32 + 7, 9, [0, 1, 2])
    torch.save(loaded, path)
    assert_same(tk.load(path)[1], loaded[1])


@needs_cuda
def test_cuda_views():
    base = torch.rand(3000, 3000, device="cuda")
    views = [base[:, :700], base[5:9, 2000:].T]
    data = tk.dumps(views)
    assert len(data) < base.nbytes / 4
    assert_same(stock_loads(data), views)
    assert_same(tk.loads(data), views)


def test_tensors_as_keys_without_torch():
    weight = torch.ones(2)
    obj = [{weight: 1}, {weight}, collections.defaultdict(dict, {weight: 2})]
    for container in tk.loads(stock_dumps(obj), framework="numpy", weights_only=True):
        assert [key.tolist() for key in container] == [[1, 1]]
        assert_same(list(tk.loads(tk.dumps(container), weights_only=True)), [weight])


def test_mix_ups_of_bytes_and_streams_are_named():
    torch.save(torch.ones(1), stream := io.BytesIO())
    with pytest.raises(EOFError, match=r"seek\(0\)"):
        tk.load(stream)
    with pytest.raises(tk.UsageError, match="loads"):
        tk.load(stream.getvalue())


def test_a_quantized_tensor_on_meta_is_not_called_damaged():
    data = stock_dumps(torch.quantize_per_tensor(torch.ones(1), 1.0, 0, torch.qint8))
    with pytest.raises(tk.UsageError, match="quantized"):
        tk.loads(data, map_location="meta")
