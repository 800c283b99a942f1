"""Ordinary values, which load as themselves."""

import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import random
import types
import uuid

import ml_dtypes
import numpy as np
import torch

ZONE = datetime.timezone(datetime.timedelta(hours=2), "east")


VALUES = [
    argparse.Namespace(lr=0.1, inner=types.SimpleNamespace(sizes=[1])),
    [pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/x")],
    [
        collections.defaultdict(list, a=[1]),
        collections.defaultdict(None),
        collections.Counter("aa"),
    ],
    [collections.deque([1, 2], 5), collections.deque(), {1, 2}, frozenset({(1, 2)})],
    [
        range(1, 9, 2),
        slice(1, None),
        ...,
        b"",
        b"\xff",
        bytearray(b"\xfe"),
        bytearray(),
        2j,
        7**900,
    ],
    [datetime.date(2020, 1, 2), datetime.time(3, 4), datetime.datetime(2021, 2, 3, tzinfo=ZONE)],
    [decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5), dict, list, float],
    [torch.__version__, {torch.Size([1]): torch.device("cpu")}],
    [np.arange(6).reshape(2, 3), np.arange(6.0).reshape(2, 3).T, np.ones(()), np.empty((0, 2))],
    [np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2), np.arange(3, dtype=">i2")],
    [np.array(["ab", "é"]), np.array([b"x"]), np.array([1, {"a": None}], object)],
    [np.array(["2020-01-01"], "M8[D]"), np.timedelta64(3, "25ms"), np.datetime64("NaT", "s")],
    [
        np.zeros(2, [("a", "<i4", (2,)), ("b", [("c", "?")])]),
        np.zeros(1, [("o", "O"), ("n", "i1")]),
    ],
    [np.zeros(1, np.dtype([("a", "u1"), ("b", "f8")], align=True)), np.ones(2, ml_dtypes.bfloat16)],
    [np.float32(1.5), np.bool_(True), np.str_("x"), np.str_(""), np.complex64(1j), np.int64(-1)],
    [np.dtype("f2"), np.dtype("U3"), np.float32, np.random.get_state(), random.getstate()],
]
