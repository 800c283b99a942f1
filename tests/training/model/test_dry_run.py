"""`load_into` on models that run code of their own while they load."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.support import assert_same
from tests.training.model.support import assert_equal, assert_refused


class Hooked(nn.Linear):
    _version = 5

    def __init__(self):
        super().__init__(2, 3)
        self.seen = []
        self.register_load_state_dict_pre_hook(Hooked.upgrade)
        self.register_load_state_dict_post_hook(lambda m, _: m.seen.append(m.weight.tolist()))

    def upgrade(self, state, prefix, metadata, *_):
        self.seen.append(metadata.get("version"))
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").t() * 2
        state[f"{prefix}bias"] = state.pop(f"{prefix}shift")
        self.kept = state.pop(f"{prefix}kept")

    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        self.seen.append(state)


def test_hooks_extra_state_and_versions(given):
    kernel, shift, extra = torch.randn(2, 3), torch.randn(3), {"scale": torch.ones(2)}
    entries = {"kernel": kernel, "shift": shift, "kept": torch.arange(3), "_extra_state": extra}
    state = OrderedDict((f"module.0.{name}", value) for name, value in entries.items())
    state._metadata = {"": {}, "module.0": {"version": 4, "assign_to_params_buffers": True}}
    model = nn.Sequential(Hooked())
    bias = model[0].bias
    tk.load_into(model, given(state))
    assert_same(model[0].seen, [4, extra, (kernel.t() * 2).tolist()])
    assert_same(model[0].kept, torch.arange(3))
    assert torch.equal(bias, shift)
    assert "set_extra_state" not in vars(model[0])


def test_what_a_hook_computes_is_not_written_early(given):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    model.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(bias=-state["bias"]))
    old = {"weight_g": torch.ones(2, 1), "weight_v": torch.eye(2), "bias": torch.ones(2)}
    assert_refused(model, given(old | {"stray": torch.ones(1)}), "stray")
    tk.load_into(model, given(old))
    assert (model.weight.tolist(), model.bias.tolist()) == ([[1, 0], [0, 1]], [-1, -1])


def test_a_post_hook_may_excuse_keys_and_a_module_may_read_back(given):
    class Doubling(nn.Linear):
        def _load_from_state_dict(self, *args):
            super()._load_from_state_dict(*args)
            self.weight.data.mul_(2)

    model = Doubling(1, 1)
    assert_refused(model, given({"weight": torch.ones(1, 1)}), "lacks 'bias'")
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.remove("bias"))
    assert tk.load_into(model, given({"weight": torch.ones(1, 1)})).missing == ()
    assert model.weight.item() == 2


class Resizable(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.set_extra_state(size)

    def get_extra_state(self):
        return self.head.out_features

    def set_extra_state(self, size):
        self.head = nn.Linear(4, size)


def test_extra_state_may_rebuild_layers_and_is_set_back_on_a_mismatch(given):
    source, model = Resizable(3), Resizable(2)
    with pytest.raises(tk.MismatchError, match="stray"):
        tk.load_into(model, given(source.state_dict() | {"stray": torch.ones(1)}))
    assert model.get_extra_state() == 2
    tk.load_into(model, given(source.state_dict()))
    assert_equal(model, source)


@pytest.mark.parametrize("alias", [torch.Tensor, lambda t: t.as_subclass(torch.Tensor)])
@pytest.mark.parametrize("step", [torch.t, lambda t: t])
def test_a_hook_may_alias_what_it_is_given(given, alias, step):
    def hook(module, state, *_):
        state["weight"] = step(alias(state["weight"]))

    model, weight = nn.Linear(2, 2, bias=False), torch.randn(2, 2)
    model.register_load_state_dict_pre_hook(hook)
    tk.load_into(model, given({"weight": weight}))
    assert torch.equal(model.weight, step(weight))


def test_a_module_may_read_back_through_a_view(given):
    class Summing(nn.Linear):
        def _load_from_state_dict(self, *args):
            super()._load_from_state_dict(*args)
            self.total = self.row.sum().item()

    model = Summing(2, 1, bias=False)
    model.row = model.weight.detach()[0]
    tk.load_into(model, given({"weight": torch.ones(1, 2)}))
    assert model.total == 2


class Overriding(nn.Linear):
    def state_dict(self):
        return super().state_dict()

    def load_state_dict(self, state):
        super().load_state_dict(state)


def test_overrides_with_fewer_parameters(tmp_path):
    source = Overriding(2, 2)
    with tk.meta_parameters():
        model = Overriding(2, 2)
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model=source)
        checkpointer.restore(model=model)
    assert_equal(model, source)
