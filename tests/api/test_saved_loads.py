"""What `save` accepts, `load` reads back under the same limits."""

import itertools
import sys
from collections import Counter, OrderedDict
from decimal import Decimal

import pytest
import torch

import tensorkeep as tk
from tests.support import stock_dumps, stock_loads


def nested(depth, kind=tuple):
    value = kind()
    for _ in range(depth):
        value = kind([value])
    return value


def having(value, **attributes):
    vars(value).update(attributes)
    return value


LONG_TEXT, LONG_TUPLE = "x" * (1 << 20), tuple(range(5000))
KEY = LONG_TUPLE[:200]
UNUSUAL = {
    "deep key": lambda: {nested(150): 1},
    "deep member": lambda: {nested(150)},
    "deep key of a counter": lambda: Counter({nested(150): 1}),
    "deep frozenset": lambda: nested(120, frozenset),
    "colliding numbers": lambda: {n * sys.hash_info.modulus: 1 for n in range(400)},
    "colliding tuples": lambda: dict.fromkeys(itertools.product((-1, -2), repeat=9)),
    "one long key in many dicts": lambda: [{LONG_TEXT: n} for n in range(400)],
    "long size": lambda: torch.Size([1] * 65),
}
UNLOADABLE = {
    "dimensions": lambda: torch.ones([1] * 300),
    "do not describe a tensor": lambda: torch.ones(1).expand(2**31, 2**31),
    "nested 1000 or more deep": lambda: {nested(1500): 1},
    "keys would not load": lambda: [{LONG_TUPLE: 1} for _ in range(400)],
    "limit objects": lambda: {n * sys.hash_info.modulus for n in range(4000)},
    "'keys' hides a method": lambda: having(OrderedDict(), keys=1),
    "'mean' hides a method": lambda: having(torch.ones(1), mean=int),
    "'__array__' hides a method": lambda: having(torch.eye(2).to_sparse(), __array__=1),
    "index lies outside": lambda: torch.sparse_coo_tensor([[5]], [1], [2], check_invariants=False),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_what_stock_saves_and_loads_works(kind):
    value = UNUSUAL[kind]()
    assert tk.loads(tk.dumps(value), weights_only=True) == value
    assert tk.loads(stock_dumps(value), weights_only=True) == value


def test_a_tensor_has_more_dimensions_than_numpy_allows():
    saved = torch.arange(12.0).view(3, *[1] * 70, 4)[1:, ..., ::2]
    for loaded in (tk.loads(data := tk.dumps(saved)), stock_loads(data)):
        assert loaded.shape == saved.shape
        assert loaded.squeeze().equal(saved.squeeze())
    with pytest.raises(tk.UsageError, match="72 dimensions"):
        tk.loads(data, framework="numpy")


@pytest.mark.parametrize("cause", UNLOADABLE)
def test_what_would_not_load_is_not_saved(cause, tmp_path):
    with pytest.raises(tk.UnsavableError, match=f"'odd.*{cause}"):
        tk.save({"fine": 1, "odd": UNLOADABLE[cause]()}, tmp_path / "a.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("limit", "make", "sizes"),
    [
        ({"records": 20}, lambda n: [torch.ones(1) for _ in range(n)], range(10, 22)),
        ({"nesting": 30}, lambda n: nested(n, list), range(24, 33)),
        ({"nesting": 30}, lambda n: [nested(n, list)] * 20, range(24, 33)),
        ({"nesting": 30}, lambda n: having(torch.ones(1), a=nested(n, list)), range(22, 33)),
        ({"nesting": 30}, lambda n: Counter(a=nested(n, list)), range(20, 33)),
        (
            {"expansion_floor": 1, "expansion": 9},
            lambda n: [Decimal("1" * 9999) for _ in range(n)],
            range(1, 12),
        ),
        ({"objects": 500}, lambda n: [{KEY: 1} for _ in range(n)], range(0, 40, 3)),
    ],
)
def test_save_stops_at_a_limit_no_later_than_load(limit, make, sizes):
    saved = []
    with tk.limits(**limit):
        for size in sizes:
            try:
                saved.append(tk.dumps(make(size)))
            except tk.TensorkeepError:
                continue
            tk.loads(saved[-1])
    assert 0 < len(saved) < len(sizes)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("kind", [set, list, dict, OrderedDict, Counter, bytearray])
def test_the_smallest_objects_stay_within_the_budget(kind, protocol):
    saved = [kind() for _ in range(3000)]
    with tk.limits(objects=100):
        assert tk.loads(tk.dumps(saved, pickle_protocol=protocol)) == saved


def test_the_tensors_of_a_split_can_be_saved():
    _, table = tk.split([torch.arange(3.0)])
    assert tk.loads(tk.dumps(table))[0].equal(table[0])
