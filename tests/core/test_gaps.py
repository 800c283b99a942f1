"""No byte that the saved tensors do not reach gets out, by any way of writing."""

import io
import pickle
import random

import pytest
import torch

import tensorkeep as tk
from tests.support import assert_same, needs_cuda, needs_new_torch, stock_dumps, stock_loads

SECRET, PUBLIC = 0xEE, 0x11
DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)


def raw(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def reached(views):
    """By torch's own indexing: whether any of `views` reaches each byte of their storage."""
    flags = torch.zeros(len(raw(views[0])), dtype=torch.bool)
    for view in views:
        size = view.element_size()
        strides = [*(stride * size for stride in view.stride()), 1]
        numbers = torch.arange(len(flags))
        flags[numbers.as_strided([*view.shape, size], strides, view.storage_offset() * size)] = True
    return flags


def random_views(rng):
    """Slices of a matrix, any strides at all, or nearly everything, on bytes that are never 0."""
    rows, columns = rng.randint(2, 60), 8 * rng.choice([1, 3, 16, 150])
    seeded = torch.Generator().manual_seed(rng.getrandbits(32))
    base = torch.randint(1, 256, (rows, columns), dtype=torch.uint8, generator=seeded)
    dtype, views = rng.choice(DTYPES), []
    for _ in range(rng.randint(1, 5)):
        matrix = base.view(dtype if rng.random() < 0.8 else rng.choice(DTYPES))
        flat, kind = matrix.view(-1), rng.randrange(8)
        if kind < 3:
            cuts = [sorted(rng.sample(range(count + 1), 2)) for count in matrix.shape]
            view = matrix[tuple(slice(*cut, rng.choice([1, 1, 2, 3])) for cut in cuts)]
            view = view.T if kind else view
        elif kind == 3:
            view = rng.choice([matrix[-1], matrix[:, 0], matrix.diagonal()])
        elif kind == 4:
            view = rng.choice([flat[1:], flat[:-1], matrix[:, :-1], matrix[:, 1:]])
        else:
            room, sizes, strides = len(flat) - 1, [], []
            for _ in range(rng.randint(0, 4)):
                sizes.append(rng.randint(1, 7))
                strides.append(rng.randint(0, min(room // sizes[-1], rng.choice([6, room]))))
                room -= (sizes[-1] - 1) * strides[-1]
            view = flat.as_strided(sizes, strides, rng.randint(0, room))
        views.append(view)
    return views


def on(device, views):
    storage = raw(views[0]).to(device).untyped_storage()
    return [
        torch.empty(0, dtype=view.dtype, device=device).set_(
            storage, view.storage_offset(), view.shape, view.stride()
        )
        for view in views
    ]


def through_split(obj, _):
    return tk.join(*tk.split(obj))


def through_save(obj, _):
    return stock_loads(tk.dumps(obj))


def through_packed(obj, _):
    return pickle.loads(pickle.dumps(tk.Packed(obj)))


def through_create(obj, folder):
    with tk.create(folder / "new.pt", durable=False) as out:
        out["views"] = obj
    return torch.load(folder / "new.pt")["views"]


def through_checkpointer(obj, folder):
    run = folder / f"run{len(list(folder.iterdir()))}"
    with tk.Checkpointer(run) as checkpointer:
        checkpointer.save(1, views=obj)
    return torch.load(next(run.glob("*.pt")))["views"]


def through_shrink(obj, folder):
    tk.save(obj, folder / "old.pt", compact=False, durable=False)
    tk.shrink(folder / "old.pt", folder / "new.pt", force=True)
    return torch.load(folder / "new.pt")


WAYS = [
    (through_save, 250),
    (through_packed, 100),
    (through_create, 20),
    (through_shrink, 30),
    (through_checkpointer, 10),
]


@pytest.mark.parametrize(("through", "count"), WAYS)
def test_exactly_the_reached_bytes_are_written(through, count, tmp_path):
    rng = random.Random(count)
    for _ in range(count):
        views = random_views(rng)
        loaded = through(views, tmp_path)
        assert_same(loaded, views)
        assert torch.equal(raw(loaded[0]) != 0, reached(loaded))
        assert reached(loaded).sum() == reached(views).sum()  # so they overlap as they did


def test_a_dropped_part_of_a_flat_buffer_is_gone(tmp_path):
    flat = torch.full((1_000_000,), PUBLIC, dtype=torch.uint8)
    state = {"body": flat[:-5000], "head": flat[-5000:].fill_(SECRET)}
    torch.save(state, tmp_path / "old.pt")
    tk.shrink(tmp_path / "old.pt", tmp_path / "new.pt", drop="head")
    saved = [tk.dumps(state, drop="head", compact=compact) for compact in (True, False)]
    for data in (*saved, (tmp_path / "new.pt").read_bytes()):
        assert bytes([SECRET] * 8) not in data
        assert_same(stock_loads(data), {"body": state["body"]})
    assert (state["head"] == SECRET).all()


def test_gaps_are_zeroed_across_buffers():
    matrix = torch.ones(3001, 1001)
    loaded = stock_loads(tk.dumps(matrix[:, :-1]))
    assert (loaded.stride(), loaded.sum()) == ((1001, 1), 3001_000)
    assert raw(loaded).view(torch.float32).sum() == 3001_000


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@needs_new_torch
def test_the_other_half_of_a_nested_tensor_is_gone(tmp_path):
    rows = torch.tensor([PUBLIC] * 8 + [SECRET] * 8, dtype=torch.uint8)
    half = torch.nested.nested_tensor([rows.repeat(2, 1), rows.repeat(3, 1)]).chunk(2, -1)[0]
    torch.save(half, tmp_path / "old.pt")
    tk.shrink(tmp_path / "old.pt", tmp_path / "new.pt")
    assert bytes([SECRET] * 8) in (tmp_path / "old.pt").read_bytes()
    for data in (tk.dumps(half), (tmp_path / "new.pt").read_bytes()):
        assert bytes([SECRET] * 8) not in data
        assert_same(stock_loads(data).unbind(), half.unbind())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_rest_of_a_packed_quantized_tensor_is_gone():
    values = torch.tensor([1.0] * 64 + [14.0] * 64)
    part = torch.quantize_per_tensor(values, 1.0, 0, torch.quint4x2)[:32]
    assert bytes([SECRET] * 8) in stock_dumps(part)
    assert bytes([SECRET] * 8) not in (data := tk.dumps(part))
    assert torch.equal(torch.load(io.BytesIO(data)).dequantize(), values[:32])


@pytest.mark.parametrize(
    "cut", [lambda m: m.unbind(1), lambda m: m.chunk(3, 1), lambda m: [m[1:, 2], m[:5], m[5:]]]
)
def test_a_storage_that_is_reached_in_full_is_not_copied(cut):
    matrix = torch.rand(30, 51)
    assert tk.split(cut(matrix))[1][0].data_ptr() == matrix.data_ptr()


def test_the_work_does_not_follow_the_count_of_elements():
    flat = torch.ones(20_000, dtype=torch.uint8)
    view = flat.as_strided([500] * 5, [4, 6, 10, 8, 12])  # 3e13 elements, at even offsets but two
    assert raw(stock_loads(tk.dumps(view))).sum() == len(range(0, 499 * 40 + 1, 2)) - 2


def test_views_that_would_take_too_long_to_trace_are_refused():
    flat = torch.ones(100_000, dtype=torch.uint8)
    views = [flat.as_strided((100, 100), (2 * n, 2 * n + 6)) for n in range(1, 240)]
    with tk.limits(expansion=1, expansion_floor=0), pytest.raises(tk.LimitError, match="overlap"):
        tk.dumps(views)
    assert raw(stock_loads(tk.dumps(views))[0]).sum() == reached(views).sum()


@needs_cuda
@pytest.mark.parametrize("through", [through_save, through_checkpointer, through_split])
def test_on_a_device_too(through, tmp_path):
    rng = random.Random(0)
    for _ in range(15):
        views = random_views(rng)
        loaded = through(on("cuda", views), tmp_path)
        assert all(view.is_cuda for view in loaded)
        assert_same(loaded := on("cpu", loaded), views)
        assert torch.equal(raw(loaded[0]) != 0, reached(loaded))
