import hashlib

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.frameworks.torch.digest import digests_of
from tests.support import needs_cuda

DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def value_digest(value):
    return digests_of([[value]])[0]


def by_the_definition(array):
    """The digest as the module's opening describes it, without torch."""
    keys = np.frombuffer(hashlib.shake_256(b"tensorkeep digest 1").digest(65536), "<i8")
    data = array.tobytes()
    words = np.frombuffer(data + bytes(-len(data) % 16384), "<i4").astype(np.int64)
    sums = words.reshape(-1, 4096) @ keys.reshape(2, 4096).T
    facts = repr([array.dtype.name, list(array.shape), False, False, False]).encode()
    return hashlib.sha256(hashlib.sha256(facts + sums.tobytes()).digest()).hexdigest()


@pytest.mark.parametrize("device", DEVICES)
def test_a_digest_is_of_the_values_in_any_layout_on_any_device(device):
    base = torch.randn(700, 301, generator=torch.Generator().manual_seed(0))
    views = [
        lambda t: t,
        lambda t: t.t(),
        lambda t: t[3:, 1::2],
        lambda t: t[0, :3].expand(9, 3),
        lambda t: t[1, 1],
        lambda t: t[:0],
        lambda t: t.view(torch.int8)[0, 1:8],
    ]
    there = base.to(device)
    wanted = [by_the_definition(view(base).numpy()) for view in views]
    assert digests_of(view(there) for view in views) == wanted
    assert digests_of([], (view(there) for view in views)) == wanted


def test_changes_that_keep_every_sum_change_the_digest():
    base = torch.arange(1.0, 8193.0)
    swapped, negated, moved = base.clone(), base.clone(), base.clone()
    swapped[:2] = base[:2].flip(0)
    negated[[1, 3]] *= -1
    moved.view(torch.int32)[:2] += torch.tensor([1, -1], dtype=torch.int32)
    others = [base.roll(4096), base.view(2, -1), base.view(torch.int32), base.to("meta")]
    zeros = [torch.zeros(1), -torch.zeros(1), torch.zeros(2), torch.zeros(())]
    tensors = [base, swapped, negated, moved, *others, *zeros]
    assert len(set(digests_of(tensors))) == len(tensors)


def unusual(value):
    dense = torch.eye(3) * value
    return [
        dense.to_sparse(),
        dense.to_sparse_csr(),
        torch.quantize_per_tensor(dense, value, 0, torch.qint8),
        torch.quantize_per_channel(dense, torch.full((3,), value), torch.zeros(3), 0, torch.qint8),
        torch.nested.nested_tensor([dense, dense[:1]]),
        (dense * 1j).conj(),
        torch.nn.Parameter(dense.bfloat16()),
    ]


@pytest.mark.parametrize("digests", [digests_of, lambda each: [*map(value_digest, each)]])
def test_tensors_of_every_kind(digests):
    assert digests(unusual(1.0)) == digests(unusual(1.0))
    assert len({*digests(unusual(1.0)), *digests(unusual(2.0))}) == 2 * len(unusual(1.0))


@pytest.mark.parametrize("device", DEVICES)
def test_a_value_is_told_by_all_but_its_device(device):
    def value(where, number=1, stored=1, note=""):
        tensor = torch.ones(2).to(where)
        tensor.note = note
        return {"n": number, "t": tensor, "s": torch.full((2,), stored).to(where).untyped_storage()}

    assert value_digest(value(device)) == value_digest(value("cpu"))
    changes = [{}, {"number": 2}, {"stored": 2}, {"note": "x"}]
    assert len({value_digest(value(device, **change)) for change in changes}) == len(changes)


def test_an_unsavable_value_is_named():
    with pytest.raises(tk.UnsavableError, match=r"\bf'"):
        value_digest({"f": lambda: None})
