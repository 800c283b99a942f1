"""Saving from a device and loading onto one: the values, their order on streams, and the costs."""

import io
import random
import threading
import zipfile

import pytest
import torch

import tensorkeep as tk
from tensorkeep.distributed import Reader, Writer
from tensorkeep.frameworks.capture import capture, downloading
from tensorkeep.frameworks.torch import transfers
from tests import sharding
from tests.platforms.device import simulated
from tests.platforms.device.support import (
    KINDS,
    MIB,
    copy_later,
    costs,
    counters,
    holding,
    needs_simulation,
    needs_two_gpus,
    numbers,
    other_stream,
    synchronize,
    views,
)
from tests.support import assert_same, bits, needs_cuda, stock_dumps, stock_loads, storage_id

pytestmark = needs_cuda


@pytest.fixture
def small_batches(monkeypatch):
    """So that small tensors go round the ring many times."""
    monkeypatch.setattr(transfers, "BATCH", 4096)


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loads", [stock_loads, tk.loads])
@pytest.mark.parametrize("dumps", [stock_dumps, tk.dumps])
def test_views_come_back_as_from_stock(dumps, loads, kind):
    saved = views(kind)
    loaded = loads(dumps(saved))
    assert_same(loaded, saved)
    assert storage_id(loaded["small"]) == storage_id(loaded["transposed"])


@pytest.mark.usefixtures("small_batches")
def test_the_file_is_that_of_the_same_values_on_the_host():
    def records(device):
        file = zipfile.ZipFile(io.BytesIO(tk.dumps(views(device))))
        return [file.read(name) for name in file.namelist() if "/data/" in name]

    assert records("cuda") == records("cpu")


@needs_two_gpus
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    "where", ["cpu", "cuda", "cuda:1", {"cuda:0": "cuda:1"}, lambda storage, _: storage.cuda(1)]
)
def test_map_location_means_what_it_does_for_stock(tmp_path, where, mmap):
    torch.save([views("cuda:0"), views("cuda:1")], file := tmp_path / "a.pt")
    options = {"map_location": where, "mmap": mmap}
    assert_same(tk.load(file, **options), torch.load(file, **options))
    assert torch.cuda.current_device() == 0


def test_a_missing_device_is_explained():
    with pytest.raises(tk.UsageError, match="'cuda:99', which this machine cannot use"):
        tk.loads(tk.dumps(numbers(3)), map_location="cuda:99")


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("in_memory", [False, True])
def test_load_into_casts_and_keeps_the_layout(kind, dtype, in_memory):
    square = numbers(4900).view(70, 70)
    state = holding([square, square, square.t(), square[3:9, ::2], square[0, 0]]).state_dict()
    targets = [torch.zeros(each.shape, dtype=dtype).to(kind) for each in state.values()]
    targets[1] = targets[1].t()
    model = holding(targets)
    tk.load_into(model, state if in_memory else io.BytesIO(stock_dumps(state)))
    assert [bits(each) for each in targets] == [bits(each.to(dtype)) for each in state.values()]


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("count", [10, 5000])
def test_damage_is_found_in_whichever_batch(count):
    saved = {"sound": numbers(700, 1), "damaged": numbers(count), "last": numbers(3000, 2)}
    data = bytearray(tk.dumps(saved))
    data[data.index(bits(saved["damaged"])) + 1] ^= 1
    with pytest.raises(tk.CorruptError, match="'damaged'"):
        tk.loads(bytes(data), map_location="cuda")
    assert counters is None or not counters.pending


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stream", [other_stream, torch.no_grad], ids=["another", "default"])
def test_saving_comes_after_the_callers_work(kind, stream):
    wanted = numbers(5000)
    source, tensor = wanted.to(kind), torch.zeros(5000).to(kind)
    with stream():
        copy_later(tensor, source)
        data = tk.dumps(tensor)
    assert torch.equal(stock_loads(data, map_location="cpu"), wanted)


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("kind", KINDS)
def test_loading_comes_after_the_callers_work_and_is_over_when_it_returns(kind):
    old, new = numbers(5000), numbers(5000, 1)
    data, tensor, kept = tk.dumps({"0": new}), old.to(kind), torch.zeros(5000).to(kind)
    copy_later(kept, tensor)
    tk.load_into(holding([tensor]), io.BytesIO(data))
    with other_stream():
        assert torch.equal(tensor.cpu(), new)
    assert torch.equal(kept.cpu(), old)


@needs_simulation
@pytest.mark.usefixtures("small_batches")
def test_the_copies_overlap_the_writing_and_none_outlives_a_failure():
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(f"{counters.pending} copies were under way")

    tensor = numbers(2 * MIB).cuda()
    with pytest.raises(OSError, match="1 copies"):
        tk.save(tensor, Full())
    assert not counters.pending


@needs_simulation
@pytest.mark.usefixtures("small_batches")
def test_the_copies_overlap_the_reading():
    class Watched(io.BytesIO):
        def readinto(self, buffer):
            seen.append(counters.pending)
            return super().readinto(buffer)

    seen = []
    synchronize()
    tk.load(Watched(tk.dumps(numbers(50_000))), map_location="cuda")
    assert all(seen[-40:])


@needs_two_gpus
@pytest.mark.usefixtures("small_batches")
def test_a_download_may_be_read_in_any_order_from_any_thread():
    values = [numbers(1500, seed) for seed in range(8)]
    tensors = [value.to(f"cuda:{number % 2}") for number, value in enumerate(values)]
    order, found = random.Random(0).choices(range(8), k=60), []
    with downloading([node.storage for node in capture(tensors)]) as storages:
        thread = threading.Thread(target=lambda: found.extend(storages[n].read() for n in order))
        thread.start()
        thread.join()
    assert found == [bits(values[number]) for number in order]


@pytest.mark.usefixtures("small_batches")
def test_threads_take_turns_at_a_download(monkeypatch):
    """The first reader is held up with its batch in hand, while a second wants that buffer."""
    values = numbers(4096)
    with downloading([capture(values.cuda()).storage]) as (storage,):
        second = threading.Thread(target=storage.read_into, args=(8192, memoryview(bytearray(4))))

        def wait_and_linger(self, batch, wait=transfers.Ring.wait):
            memory = wait(self, batch)
            if batch == 0 and threading.current_thread() is not second:
                second.start()
                second.join(0.2)
            return memory

        storage.read_into(0, first := memoryview(bytearray(4)))
        monkeypatch.setattr(transfers.Ring, "wait", wait_and_linger)
        storage.read_into(0, first)
        second.join()
    assert first == bits(values[0])


@needs_simulation
@pytest.mark.usefixtures("small_batches")
def test_the_side_stream_leaves_the_callers_free():
    stream = torch.cuda.current_stream()
    with downloading([capture(numbers(4096).cuda()).storage]) as (storage,):
        storage.read_into(0, memoryview(bytearray(4)))
        assert torch.cuda.current_stream() == stream
        stream.synchronize()
        assert counters.pending


@needs_simulation
@pytest.mark.parametrize("kind", KINDS)
def test_a_thousand_small_tensors_cost_a_few_waits(tmp_path, kind):
    flat = numbers(16_000).to(kind)
    model = holding([flat[at * 16 : at * 16 + 8].clone() for at in range(1000)])
    state, file = model.state_dict(), tmp_path / "a.pt"
    on_host = {name: tensor.cpu() for name, tensor in state.items()}
    jobs = {
        "save views": lambda: tk.save([flat[at * 16 : at * 16 + 8] for at in range(1000)], file),
        "save": lambda: tk.save(state, file),
        "load": lambda: tk.load(file),
        "load_into": lambda: tk.load_into(model, file),
        "load_into from memory": lambda: tk.load_into(model, on_host),
        "Writer": lambda: sharding.save(state, None, writer=Writer(tmp_path / "sharded")),
        "Reader": lambda: sharding.load(state, Reader(tmp_path / "sharded")),
    }
    for name, job in jobs.items():
        with costs() as cost:
            job()
        assert 0 < cost["waits"] <= 3, name
    assert_same({name: tensor.cpu() for name, tensor in state.items()}, on_host)


@needs_simulation
def test_memory_is_bounded_however_large_a_tensor(tmp_path):
    tensor = torch.empty(2, 80 * MIB, dtype=torch.float16, device="cuda").t()
    strided, cast = tensor[:, :1].t()[:, ::2], holding([tensor.t().view(torch.int16)])
    pinned = counters.pinned
    with costs() as saving:
        tk.save({"0": tensor.t()}, tmp_path / "a.pt")
        tk.save(strided, tmp_path / "b.pt")
    with costs() as filling:
        tk.load_into(cast, tmp_path / "a.pt")
    with costs() as loading:
        tk.load(tmp_path / "a.pt")
    assert max(saving["memory"], filling["memory"], loading["memory"] - tensor.nbytes) <= 8 * MIB
    assert counters.pinned - pinned <= 128 * MIB


@needs_simulation
def test_a_full_device_can_still_be_saved_and_filled(monkeypatch):
    saved, target = views("cuda"), torch.zeros(50, dtype=torch.float16).cuda()
    with monkeypatch.context() as patch:
        patch.setattr(counters, "limit", counters.used)
        data = tk.dumps(saved)
        tk.load_into(holding([target]), io.BytesIO(tk.dumps({"0": numbers(50)})))
    assert_same(stock_loads(data), saved)
    assert torch.equal(target.cpu(), numbers(50).half())


@needs_simulation
def test_a_device_that_demands_aligned_host_addresses_gets_them(tmp_path):
    def pieces(values):
        return [values[:101], values[1001:2000], values[2501:3900:3], values[4001:]]

    values = numbers(5 * MIB).bfloat16()  # the last piece is too large for one copy
    there = values.to("sim")
    with simulated.like_mps(), tk.Checkpointer(tmp_path) as checkpointer:
        data = tk.dumps(pieces(there))
        checkpointer.save(1, pieces=pieces(there))
    assert_same(stock_loads(data, map_location="cpu"), pieces(values))
    assert_same(torch.load(checkpointer.list()[0].path, "cpu")["pieces"], pieces(values))


def test_a_default_device_and_inference_mode_change_nothing():
    saved = views("cuda")
    with torch.device("cuda"), torch.inference_mode():
        loaded = tk.loads(tk.dumps(saved))
    assert_same(loaded, saved)
