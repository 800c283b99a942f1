"""`key=` means the same in `convert`, `diff` and `load_into`."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.support import assert_same


def layer():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def split(state, first):
    return ({k: v for k, v in state.items() if k.startswith(first) is b} for b in (True, False))


def prefixed(prefix, state):
    return {f"{prefix}.{name}": value for name, value in state.items()}


def nested_and_flat(model):
    linear, norm = split(model.state_dict(), "0.")
    return {"a": {"m": linear}, **prefixed("a.m", norm)}


def two_spellings(model):
    linear, norm = split(model.state_dict(), "0.")
    return {"a": {"m": linear}, "a.m": norm}


def module_and_flat(model):
    return {"a": {"m": model[:1], **prefixed("m.1", model[1].state_dict())}}


def holder(model):
    return nn.ModuleDict({"a": nn.ModuleDict({"m": model, "mm": nn.Linear(1, 1)})})


SPELLINGS = {
    "nested": lambda model: {"a": {"m": model.state_dict(), "mm": torch.ones(1)}},
    "flat": lambda model: holder(model).state_dict(),
    "module": holder,
    "dotted key": lambda model: {"a.m": model.state_dict()},
    "nested and flat": nested_and_flat,
    "two spellings": two_spellings,
    "module and flat": module_and_flat,
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_all_below_the_key_is_taken(spell, tmp_path):
    model, source, wanted, out = layer(), *(tmp_path / f"{name}.pt" for name in "swo")
    torch.save(spell(model), source)
    torch.save(model.state_dict(), wanted)
    state = dict(model.state_dict())

    assert not tk.convert(source, out, key="a.m").left_out
    converted = torch.load(out)
    assert_same({name: value.detach() for name, value in converted.items()}, state)

    assert tk.diff(source, wanted, key="a.m", tensors_only=True).same
    for given in (source, spell(model)):
        tk.load_into(other := layer(), given, key="a.m")
        assert_same(dict(other.state_dict()), state)


def test_the_versions_of_modules_follow_the_key(tmp_path):
    torch.save(holder(model := layer()).state_dict(), tmp_path / "in.pt")
    tk.convert(tmp_path / "in.pt", tmp_path / "out.pt", key="a.m")
    assert torch.load(tmp_path / "out.pt")._metadata == model.state_dict()._metadata


def test_a_tensor_at_the_key_stays_beside_those_below_it(tmp_path):
    saved = OrderedDict([("w", torch.ones(2)), ("w.absmax", torch.zeros(1))])
    torch.save(saved, tmp_path / "in.pt")
    tk.convert(tmp_path / "in.pt", tmp_path / "out.pt", key="w")
    assert_same(dict(torch.load(tmp_path / "out.pt")), {"w": saved["w"], "absmax": torch.zeros(1)})


@pytest.mark.parametrize(
    ("key", "cause"), [("m", "several values have the path 'm.bias'"), ("n", "key 'n'")]
)
def test_a_key_that_is_ambiguous_or_absent_is_refused(key, cause, tmp_path):
    source = tmp_path / "in.pt"
    torch.save({"m": nn.Linear(2, 2).state_dict(), "m.bias": torch.ones(2)}, source)
    for call in (
        lambda: tk.convert(source, tmp_path / "out.pt", key=key),
        lambda: tk.diff(source, source, key=key),
        lambda: tk.load_into(nn.Linear(2, 2), source, key=key),
    ):
        with pytest.raises(tk.UsageError, match=cause):
            call()
    assert list(tmp_path.iterdir()) == [source]
