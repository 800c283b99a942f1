"""Models that `load_state_dict` restores: tensor subclasses, lazy modules and split ties."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.parameter import is_lazy

import tensorkeep as tk
from tests.support import storage_id
from tests.training.model.support import assert_equal

aten = torch.ops.aten


@dataclasses.dataclass
class Scheme:
    bits: int


class Packed(torch.Tensor):
    """A wrapper with no memory of its own, as quantized weights are."""

    def __new__(cls, codes, scheme):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, scheme):
        self.codes, self.scheme = codes, scheme

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (aten.detach.default, aten.clone.default):
            return Packed(func(args[0].codes), args[0].scheme)
        if func is aten.copy_.default and args[0].scheme == args[1].scheme:
            args[0].codes.copy_(args[1].codes)
            return args[0]
        raise NotImplementedError(func)


class Scaled(torch.Tensor):
    """Has memory of its own, and an attribute that its `copy_` takes along."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        made = super().__torch_function__(func, types, args, kwargs)
        if func is torch.Tensor.copy_:
            args[0].scale = args[1].scale
        elif isinstance(made, Scaled) and hasattr(args[0], "scale"):
            made.scale = args[0].scale
        return made


def packed(bits=8, tied=False):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    for layer in model:
        codes = torch.randint(100, (3, 3), dtype=torch.int8)
        layer.weight = nn.Parameter(Packed(codes, Scheme(bits)), requires_grad=False)
    if tied:
        model[1].weight = model[0].weight
    return model


def codes(model):
    return [layer.weight.codes.tolist() for layer in model]


@pytest.mark.parametrize("tied", [False, True])
def test_a_wrapper_subclass_needs_no_allow(given, tied):
    source, model = packed(tied=tied), packed(tied=tied)
    address = model[0].weight.codes.data_ptr()
    tk.load_into(model, given({"epoch": 1, "model": source.state_dict()}))
    assert codes(model) == codes(source)
    assert model[0].weight.codes.data_ptr() == address


@pytest.mark.filterwarnings("ignore::tensorkeep.TensorkeepWarning")  # stock needs its classes too
def test_a_checkpointer_restores_its_own_save_of_a_subclass(tmp_path):
    source, model = packed(), packed()
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model=source)
        checkpointer.restore(model=model)
    assert codes(model) == codes(source)


@pytest.mark.parametrize(
    ("make", "tied", "match"),
    [
        (lambda: packed(4), False, "'0.weight' was saved as Packed.*does not take"),
        (lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), False, "saved as Tensor"),
        (packed, True, "different values"),
    ],
)
def test_a_subclass_that_refuses_leaves_the_model_alone(given, make, tied, match):
    model = packed(tied=tied)
    before = codes(model), model[0].bias.tolist()
    with pytest.raises(tk.MismatchError, match=match):
        tk.load_into(model, given(make().state_dict()))
    assert (codes(model), model[0].bias.tolist()) == before


def test_a_meta_model_takes_the_saved_class_and_its_own_memory(given):
    source = packed(tied=True)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).requires_grad_(False)
    tk.load_into(model, given(source.state_dict()), allow=[Packed, Scheme])
    assert codes(model) == codes(source)
    assert isinstance(model[0].weight, nn.Parameter)
    assert len({storage_id(layer.weight.codes) for layer in (*model, source[0])}) == 3


def test_a_subclass_copies_its_own_attributes(given):
    def scaled(scale):
        model = nn.Module()
        model.register_buffer("table", torch.randn(3).as_subclass(Scaled))
        model.table.scale = scale
        return model

    source, model = scaled(2.0), scaled(1.0)
    tk.load_into(model, given(source.state_dict()))
    assert (model.table.tolist(), model.table.scale) == (source.table.tolist(), 2.0)


def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 2))


def test_lazy_modules_saved_before_and_after_they_ran(given):
    source, model = lazy(), lazy()
    tk.load_into(model, given({"model": source.state_dict()}))
    assert is_lazy(model[0].weight)
    assert_equal(model[2], source[2])
    alone = tk.load_into(nn.LazyLinear(4), given({"model": source[0].state_dict()}))
    assert alone.key == "model"
    source(torch.randn(5, 3))
    tk.load_into(model, given(source.state_dict()))
    assert_equal(model, source)
    with pytest.raises(tk.MismatchError, match=r"'0\.weight' was saved before its lazy module"):
        tk.load_into(model, given(lazy().state_dict()))


def test_a_refused_load_leaves_lazy_modules_lazy(given):
    source, model = lazy(), lazy()
    source(torch.randn(5, 3))
    with pytest.raises(tk.MismatchError, match="has no 'more'"):
        tk.load_into(model, given({**source.state_dict(), "more": torch.ones(1)}))
    assert is_lazy(model[0].weight)
    assert is_lazy(model[1].running_mean)
    assert model(torch.randn(5, 7)).isfinite().all()


@pytest.mark.parametrize("names", [["0.weight"], ["1.weight"], ["0.weight", "1.weight"]])
def test_two_meta_parameters_on_one_memory_become_one(given, names):
    model = nn.Sequential(*(nn.Linear(2, 2, False, "meta") for _ in range(2)))
    model[1].weight = nn.Parameter(model[0].weight)
    tk.load_into(model, given(dict.fromkeys(names, torch.ones(2, 2))))
    assert model[1].weight is model[0].weight
    assert model[0].weight.tolist() == [[1, 1], [1, 1]]
