import contextlib
import copy
import enum
from collections import OrderedDict, UserDict, defaultdict

import pytest
import torch

import tensorkeep as tk
from tests import classes
from tests.support import assert_same, stock_dumps, stock_loads

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.OpaqueWarning")


def inert(obj, **options):
    return tk.loads(stock_dumps(obj), **options)


def test_it_reads_naturally():
    config, mapping, sequence, pair, slotted = inert(
        [
            *(classes.Config(), classes.Mapping(a=1), classes.Sequence([4, 5])),
            *(classes.Pair(6, 7), classes.Slotted(8)),
        ]
    )
    assert (config.name, config["lr"], config.pickled.name) == (
        "resnet",
        0.1,
        "tests.classes.Config",
    )
    assert (mapping.name, mapping["a"], mapping.a) == ("tests.classes.Mapping", 1, 1)
    assert (dict(mapping), "a" in mapping, mapping.get("b")) == ({"a": 1}, True, None)
    assert (sequence[-1], list(pair), len(pair), slotted.value) == (5, [6, 7], 2, 8)
    assert repr(config) == "<Opaque tests.classes.Config: name, lr>"
    with pytest.raises(AttributeError, match=r"no saved attribute 'momentum'.*allow="):
        _ = config.momentum


def test_a_module():
    model = classes.Net()
    opaque = inert(model)
    assert opaque.owner[0] is opaque
    assert torch.equal(opaque.body[0].weight, model.body[0].weight)
    assert list(opaque.state_dict()) == list(model.state_dict())
    classes.Net().load_state_dict(opaque.state_dict(), strict=True)
    with pytest.raises(tk.UnsafeError, match=r"tests.classes.Net.*allow="):
        opaque(torch.zeros(1))


def test_a_module_with_some_classes_allowed():
    model = classes.Net()
    opaque = inert(model, allow=[torch.nn.Linear])
    assert type(opaque.head) is torch.nn.Linear
    assert list(opaque.state_dict()) == list(model.state_dict())


def test_it_is_saved_as_the_original_with_its_edits():
    model, tokens = classes.Net().eval(), torch.tensor([1, 2])
    opaque, config = copy.deepcopy(inert([model, classes.Config()]))
    config.lr = 0.5
    again, config = stock_loads(tk.dumps([opaque, config]), weights_only=False)
    assert again.owner[0] is again
    assert again.head.weight is again.embed.weight
    assert_same(again(tokens), model(tokens))
    assert config == classes.Config(lr=0.5)


def test_entries_win_over_the_records_own_fields():
    opaque = inert(classes.Mapping(name="run", args=3))
    assert (opaque.name, opaque.args, opaque.pickled.name) == ("run", 3, "tests.classes.Mapping")


def test_an_allowed_module_may_hold_inert_ones():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    loaded = inert(model, allow=["torch.nn.Sequential"])
    assert type(loaded) is torch.nn.Sequential
    assert list(loaded.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize(
    "options", [{"pickle_protocol": 1}, {"_use_new_zipfile_serialization": False}]
)
def test_stocks_pickler_is_not_given_a_record(options):
    with pytest.raises(tk.UsageError, match="needs the zip format"):
        tk.dumps([inert(classes.Config())], **options)


class Precision(enum.IntEnum):
    FULL = 0
    HALF = 1


class Label(str):
    __slots__ = ()


class Shape(tuple):
    __slots__ = ()


class Table(UserDict):
    pass


QUESTIONS = [
    *(bool, len, list, str, "{}".format, "{:>9}".format, lambda x: x == 0, lambda x: x != "abc"),
    *(lambda x: x in (1, "abc"), lambda x: "b" in x, lambda x: x.get("b"), lambda x: x[0]),
    lambda x: {0: "zero", "abc": "text", (3, 4): "pair"}.get(x),
]


@pytest.mark.parametrize(
    "value",
    [
        *(Precision.FULL, Precision.HALF, Label("abc"), Label(""), Shape((3, 4)), Table(b=1)),
        *(classes.Mapping(), classes.Mapping(b=1), classes.Sequence(), classes.Sequence(["b"])),
        *(classes.Pair(3, 4), torch.nn.ModuleList(), torch.nn.ModuleDict(), torch.nn.ReLU()),
    ],
    ids=repr,
)
def test_it_answers_as_the_object_would_or_raises(value):
    opaque = inert(value)
    for question in QUESTIONS:
        try:
            answer = question(opaque)
        except (TypeError, LookupError):
            continue
        if answer != repr(opaque):  # an object that is no single value prints as its record
            with contextlib.suppress(TypeError, AttributeError):  # only the record can be asked
                assert answer == question(value)


def test_a_member_of_an_enum_has_neither_text_nor_name():
    member = inert(Precision.HALF)
    with pytest.raises(TypeError, match=r"only its class could tell its text.*allow="):
        _ = f"run-{member}"
    assert (hasattr(member, "name"), member.args) == (False, (1,))


def test_containers_of_modules_hold_what_they_held():
    named = torch.nn.Sequential(OrderedDict(first=torch.nn.ReLU(), second=torch.nn.Tanh()))
    named, by_key = inert([named, torch.nn.ModuleDict({"0": torch.nn.ReLU()})])
    assert (len(named), named[1] is named.second, list(by_key)) == (2, True, ["0"])


def test_records_can_be_the_keys_of_a_file():
    keys = [Precision.HALF, (Label("a"), 1), frozenset([Label("b")])]
    obj = [dict.fromkeys(keys, 1), defaultdict(int, {Label("c"): 2}), {Label("d")}]
    loaded = copy.deepcopy(inert(obj))
    assert [loaded[0][key] for key in loaded[0]] == [1, 1, 1]
    assert stock_loads(tk.dumps(loaded), weights_only=False) == obj


def test_a_state_dict_is_detached():
    layer = inert(torch.nn.Linear(2, 2))
    weight = layer.state_dict()["weight"]
    assert (type(weight), weight.requires_grad) == (torch.Tensor, False)
    assert weight.data_ptr() == layer.weight.data_ptr()
    assert layer.state_dict(keep_vars=True)["weight"] is layer.weight


@pytest.mark.filterwarnings("ignore")
def test_a_state_dict_never_lacks_the_weights_of_a_quantized_layer():
    model = torch.nn.Sequential(torch.ao.nn.quantized.Conv2d(2, 2, 1), torch.nn.Linear(2, 2))
    with pytest.raises(tk.UsageError, match="only their classes can give the weights of"):
        inert(model).state_dict()
