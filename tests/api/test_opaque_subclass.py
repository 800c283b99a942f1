import pytest
import torch

import tensorkeep as tk
from tests import classes
from tests.support import assert_same, stock_dumps, stock_loads


def test_a_subclass_that_was_loaded_as_numpy_is_saved_as_what_it_was():
    saved = {"tagged": torch.arange(3.0).as_subclass(classes.Tagged)}
    with pytest.warns(tk.OpaqueWarning):
        loaded = tk.loads(stock_dumps(saved), framework="numpy")
    assert_same(stock_loads(tk.dumps(loaded), weights_only=False), saved)
