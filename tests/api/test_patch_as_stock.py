"""What callers of stock torch rely on, and still get under `patch()`."""

import argparse
import io
import pickle

import pytest
import torch

import tensorkeep as tk
from tests.support import stock_dumps, stock_loads


class Foreign:
    pass


@pytest.mark.parametrize("weights_only", [None, True])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_refusal_has_stocks_words(weights_only, zipped):
    data = stock_dumps(argparse.Namespace(a=Foreign()), _use_new_zipfile_serialization=zipped)
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        torch.load(io.BytesIO(data), weights_only=weights_only)
    with tk.patch(), pytest.raises(tk.UnsafeError, match=r"Weights only load failed.*Foreign"):
        torch.load(io.BytesIO(data), weights_only=weights_only)


def test_damage_is_not_called_a_refusal():
    with tk.patch(), pytest.raises(tk.CorruptError) as raised:
        torch.load(io.BytesIO(stock_dumps(torch.ones(99))[:-200]))
    assert "Weights only" not in str(raised.value)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("zipped", [True, False])
def test_an_empty_storage_may_be_saved_as_two_types(zipped):
    empty = torch.empty(0)
    ints = torch.TypedStorage(wrap_storage=empty.untyped_storage(), dtype=torch.int32)
    obj = [empty.storage(), ints, empty, empty.view(torch.int32)]
    stock_dumps(obj, _use_new_zipfile_serialization=zipped)
    with tk.patch():
        torch.save(obj, ours := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    for loaded in (stock_loads(ours.getvalue()), tk.loads(ours.getvalue())):
        assert [len(each) for each in loaded] == [0] * 4
        assert not zipped or [each.dtype for each in loaded] == [each.dtype for each in obj]
