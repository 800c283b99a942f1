"""Ordinary values load as themselves, and their constructors believe nothing."""

import argparse
import collections
import fractions
import pathlib
import pickle
import random

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests.frameworks.samples import VALUES
from tests.handmade import Calls, zipped
from tests.support import assert_same, stock_dumps


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("value", VALUES, ids=lambda value: repr(value)[:30])
def test_as_itself(value, protocol):
    data = pickle.dumps(value, protocol)
    assert_same(tk.loads(zipped(data), weights_only=True), pickle.loads(data))


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "generator",
    [
        np.random.RandomState(1),
        np.random.default_rng(2),
        np.random.Generator(np.random.Philox(3)),
        np.random.Generator(np.random.MT19937(4)),
        random.Random(5),
    ],
)
def test_generators_go_on_where_they_were(generator, protocol):
    generator.random()
    loaded = tk.loads(stock_dumps(generator, pickle_protocol=protocol), weights_only=True)
    assert loaded.random() == generator.random()


def test_cycles_and_tensors_inside_them():
    space = argparse.Namespace(objects=np.empty(2, object), weight=torch.ones(1))
    space.objects[:] = [space, None]
    space.objects[1] = space.objects
    loaded = tk.loads(stock_dumps(space), weights_only=True)
    assert loaded.objects[0] is loaded
    assert loaded.objects[1] is loaded.objects
    assert loaded.weight.item() == 1


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("dtype", ["<U3", ">U3", [("n", "U0"), ("text", ">U3", (2,))]])
def test_every_character_loads(dtype, protocol):
    array = np.zeros(2, dtype)
    (array["text"] if array.dtype.names else array)[...] = "\U0010ffff\uffff\ud800"
    loaded = tk.loads(stock_dumps(array, pickle_protocol=protocol), weights_only=True)
    assert (loaded == array).all()


def test_another_systems_path_is_pure():
    data = zipped(b"\x80\x02cpathlib\nWindowsPath\nX\x04\x00\x00\x00c:/x\x85R.")
    assert tk.loads(data, weights_only=True) == pathlib.PureWindowsPath("c:/x")


def test_arrays_do_not_share_the_files_bytes():
    raw = bytes(4096)
    state = (1, (4096,), np.dtype("u1"), False, raw)
    array = Calls(np.empty(0).__reduce__()[0], np.ndarray, (0,), b"b", state=state)
    loaded, same = tk.loads(stock_dumps([array, raw]))
    loaded[0] = 1
    assert same == raw


def array_of(dtype, data, shape=(1,)):
    reconstruct = np.empty(0).__reduce__()[0]
    return Calls(reconstruct, np.ndarray, (0,), b"b", state=(1, shape, dtype, False, data))


FORGED_OBJECTS = Calls(np.dtype, "O8", False, True, state=(3, "|", None, None, None, -1, -1, 0))
BAD_POSITION = {"bit_generator": "MT19937", "state": {"key": np.zeros(624, "u4"), "pos": 10**6}}


@pytest.mark.parametrize(
    "forgery",
    [
        array_of(FORGED_OBJECTS, b"\x41" * 8),
        array_of(np.dtype("O"), [], (1000,)),
        array_of(np.dtype("f8"), b"", (10**9,)),
        array_of(np.dtype("U2"), b"a\0\0\0\0\0\x11\0"),
        array_of(np.dtype([("n", "u1"), ("text", ">U1", (2,))]), b"\xff\0\0\0a\1\0\0a"),
        Calls(np.float64(0).__reduce__()[0], np.dtype("U1"), b"\xff" * 4),
        Calls(np.ndarray, (10**9,)),
        Calls(np.float64(0).__reduce__()[0], np.dtype("O"), b"\x41" * 8),
        Calls(*np.random.RandomState().__reduce__()[:1], "MT19937", state=BAD_POSITION),
        Calls(bytearray, 10**10),
        Calls(bytes, 10**10),
        Calls(list, range(10**10)),
        Calls(collections.deque, range(10**10)),
        Calls(fractions.Fraction, "1e999999999"),
    ],
)
def test_forgeries_stay_inert(forgery):
    with pytest.warns(tk.OpaqueWarning):
        assert type(tk.loads(stock_dumps(forgery))) is tk.Opaque
    with pytest.raises(tk.UnsafeError):
        tk.loads(stock_dumps(forgery), weights_only=True)


@pytest.mark.parametrize("options", [{}, {"na_object": None}])
@pytest.mark.skipif(np.__version__ < "2", reason="StringDType came with numpy 2")
def test_text_of_any_length(options):
    array = np.array(["a", "b" * 99], np.dtypes.StringDType(**options))
    loaded = tk.loads(stock_dumps(array), weights_only=True)
    assert (loaded.dtype, loaded.tolist()) == (array.dtype, array.tolist())


def test_a_random_state_from_before_2019():
    generator = np.random.RandomState(3)
    state = pickle.dumps(generator.get_state(), 2)[2:-1]
    data = zipped(b"\x80\x02cnumpy.random\n__RandomState_ctor\n)R" + state + b"b.")
    assert tk.loads(data, weights_only=True).rand() == generator.rand()


def test_records_keep_their_attributes():
    records = np.rec.array([(1, 2.0)], names="a,b")
    assert tk.loads(stock_dumps(records), weights_only=False)[0].a == 1
