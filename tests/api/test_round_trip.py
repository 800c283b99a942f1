"""Everything that stock saves comes back equal, whichever of the two writes or reads it."""

import argparse
import collections
import copy
import io
import warnings

import pytest
import torch

import tensorkeep as tk
from tensorkeep.core.tensors.dtypes import DTYPES
from tests import classes
from tests.api.samples import SAFE, TRUSTED
from tests.support import (
    IS_OLD_TORCH,
    assert_same,
    corpus,
    run_python,
    stock_dumps,
    stock_loads,
    storage_id,
)

PLAIN_DTYPES = [
    name for name, dtype in DTYPES.items() if dtype.kind != "quantized" and hasattr(torch, name)
]


@pytest.mark.parametrize("name", SAFE)
def test_safe_values(name, tmp_path):
    obj = SAFE[name]()
    tk.save(obj, path := tmp_path / "ours.pt")
    for mmap in (False, True):
        assert_same(torch.load(path, weights_only=True, mmap=mmap), obj)
        assert_same(tk.load(path, weights_only=True, mmap=mmap), obj)
    assert_same(tk.loads(stock_dumps(obj), weights_only=True), obj)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("name", TRUSTED)
def test_trusted_values(name, protocol):
    obj = TRUSTED[name]()
    theirs = stock_dumps(obj, pickle_protocol=protocol)
    ours, want = tk.dumps(obj, pickle_protocol=protocol), stock_loads(theirs, weights_only=False)
    assert_same(stock_loads(ours, weights_only=False), want)
    assert_same(tk.loads(ours, weights_only=False), want)
    assert_same(tk.loads(theirs, weights_only=False), want)


@pytest.mark.parametrize("name", [*SAFE, *TRUSTED])
@pytest.mark.filterwarnings("ignore::tensorkeep.OpaqueWarning")
def test_rewriting_without_the_classes_keeps_the_object(name):
    theirs = stock_dumps((SAFE | TRUSTED)[name]())
    want = stock_loads(theirs, weights_only=False)
    assert_same(stock_loads(tk.dumps(tk.loads(theirs)), weights_only=False), want)
    with tk.open(io.BytesIO(theirs)) as checkpoint:
        assert_same(stock_loads(tk.dumps(checkpoint.tree), weights_only=False), want)


@pytest.mark.parametrize("name", PLAIN_DTYPES)
def test_every_dtype(name):
    tensor = torch.randint(2, (6, 32), dtype=torch.uint8).view(getattr(torch, name))[1::2, :1]
    data = tk.dumps(tensor)
    allowed = [(tensor.dtype, str(tensor.dtype))] if IS_OLD_TORCH else []
    with torch.serialization.safe_globals(allowed):
        assert_same(stock_loads(data), tensor)
    assert_same(tk.loads(data), tensor)


def test_float8_keeps_requires_grad_although_stock_cannot_load_its_own():
    tensor = torch.rand(4).to(torch.float8_e4m3fn).requires_grad_()
    assert_same(stock_loads(tk.dumps(tensor)), tensor)
    assert_same(tk.loads(stock_dumps(tensor)), tensor)


def test_wrapper_subclass():
    data = tk.dumps(classes.Wrapper(torch.arange(100.0)[:3]))
    with torch.serialization.safe_globals([classes.Wrapper]):
        for loaded in (stock_loads(data), tk.loads(data, weights_only=True)):
            assert type(loaded) is classes.Wrapper
            assert loaded.inner.tolist() == [0, 1, 2]


def test_jagged():
    rows = [torch.rand(2, 3), torch.rand(4, 3)]
    data = tk.dumps(torch.nested.nested_tensor(rows, layout=torch.jagged))
    import torch._dynamo as _  # noqa: F401 - it is what tells torch that these are safe

    for loaded in (stock_loads(data), tk.loads(data, weights_only=True)):
        assert_same(list(loaded.unbind()), rows)


def test_identity_and_bare_storages():
    tensor = torch.arange(100.0)
    view = tensor[3:5]
    data = tk.dumps([view, view, tensor.untyped_storage()])
    for first, second, storage in (stock_loads(data), tk.loads(data)):
        assert first is second
        assert (first.storage_offset(), first.tolist()) == (3, [3, 4])
        assert storage.untyped()._cdata == storage_id(first)


def test_saving_leaves_the_objects_alone():
    model = classes.Net()
    before = copy.deepcopy(model)
    tk.dumps({"model": model, "view": model.mask[:1]}, drop="model.body")
    assert_same(model, before)
    assert model.mask.untyped_storage().resizable()


def test_bytes_depend_on_neither_process_nor_name(tmp_path):
    code = """
        import sys, tensorkeep as tk
        words = ["".join(["wo", "rd"]), "word"] if "a" in sys.argv[1][-4:] else ["word"] * 2
        tk.save([words, {"x", "y", "z", ("p", "q"), frozenset("abc")}], sys.argv[1])
    """
    for name, seed in (("a.pt", "1"), ("b.pt", "2")):
        run_python(code, tmp_path / name, env={"PYTHONHASHSEED": seed})
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()


def test_stock_needs_no_tensorkeep(tmp_path):
    tk.save({name: make() for name, make in SAFE.items()}, tmp_path / "all.pt")
    code = """
        import sys, torch
        sys.modules["tensorkeep"] = None
        print(len(torch.load(sys.argv[1], weights_only=True)))
    """
    assert int(run_python(code, tmp_path / "all.pt")) == len(SAFE)


@pytest.mark.parametrize(
    ("obj", "path", "cause"),
    [
        ({"hooks": [lambda: 0]}, "hooks.0", "(cannot be found again|not found as)"),
        ({"steps": (x for x in ())}, "steps", "generator"),
    ],
)
def test_what_cannot_be_saved_is_named_and_can_be_dropped(obj, path, cause, tmp_path):
    with pytest.raises(tk.UnsavableError, match=f"x.pt: '{path}' cannot be saved.*{cause}"):
        tk.save(obj, tmp_path / "x.pt")
    assert not list(tmp_path.iterdir())
    assert stock_loads(tk.dumps(obj, drop=path)) in ({}, {"hooks": [None]})


def test_a_freed_storage_is_refused_at_once():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(tk.UnsavableError, match=r"'w' cannot be saved: its storage was freed"):
        tk.dumps({"w": tensor})


@pytest.mark.parametrize(
    "entry", corpus(lambda e: e["format"] == "zip" and e["stock_loads_safely"])
)
def test_real_files(entry):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        want = torch.load(entry["file"], "cpu", weights_only=True)
    loaded = tk.load(entry["file"], "cpu", weights_only=True)
    assert_same(loaded, want)
    assert_same(stock_loads(tk.dumps(loaded)), want)


@pytest.mark.parametrize("weights_only", [None, True, False])
def test_attributes_with_unusual_names(weights_only):
    tensor, state = torch.ones(1), collections.OrderedDict()
    tensor.mean, tensor.index, tensor.__origin__, state.__version__ = torch.zeros(1), 3, "lab", 2
    data = stock_dumps([tensor, state, argparse.Namespace(__doc__="text", __file__="a.py")])
    got, want = tk.loads(data, weights_only=weights_only), stock_loads(data, weights_only=False)
    assert_same([vars(each) for each in got], [vars(each) for each in want])


def test_trust_admits_attributes_that_hide_methods():
    state = collections.OrderedDict()
    state.pop = 1
    assert tk.loads(stock_dumps(state), weights_only=False).pop == 1


@pytest.mark.parametrize(
    "obj", [[(0.9, 0.999)] * 5000, [(224, 224)] * 5000, [torch.empty(0) for _ in range(500)]]
)
def test_repetitive_files_are_no_larger_than_stocks(obj, tmp_path):
    tk.save(obj, tmp_path / "a")
    torch.save(obj, tmp_path / "b")
    assert (tmp_path / "a").stat().st_size <= (tmp_path / "b").stat().st_size * 1.01 + 1024
    for load in (torch.load, tk.load):
        assert_same(got := load(tmp_path / "a", mmap=True), obj)
        assert (got[0] is got[1]) == (obj[0] is obj[1])


def test_tuples_that_only_compare_equal_stay_apart():
    obj = [(1, 0.0), (True, 0.0), (1.0, 0.0), (1, -0.0), ("a",), (b"a",)]
    assert repr(stock_loads(tk.dumps(obj))) == repr(obj)


class Names(set):
    pass


class NamesInOrder(set):
    def __iter__(self):
        return iter(sorted(super().__iter__(), reverse=True))


def test_a_set_of_ones_own_is_sorted_unless_it_has_an_order():
    for kind, order in ((Names, "abcdefgh"), (NamesInOrder, "hgfedcba")):
        with tk.open(io.BytesIO(tk.dumps(kind("abcdefgh")))) as checkpoint:
            assert checkpoint.tree.args == (list(order),)
