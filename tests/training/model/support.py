"""Checks that these tests share."""

import copy

import pytest

import tensorkeep as tk
from tests.support import assert_same


def assert_equal(model, other):
    assert_same(dict(model.state_dict()), dict(other.state_dict()))


def assert_refused(model, f, match, error=tk.MismatchError, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=match):
        tk.load_into(model, f, **options)
    assert_same(model.state_dict(), before)
