import copy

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
