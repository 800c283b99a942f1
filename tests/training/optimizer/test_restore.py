import copy
from collections import OrderedDict, deque, namedtuple

import numpy as np
import pytest
import torch
from torch import nn, optim

import tensorkeep as tk
from tests.support import assert_same, needs_cuda, needs_new_torch, storage_id
from tests.training.optimizer.support import Custom, assert_refused, net, step
from tests.training.runs import OPTIMIZERS, Run

Pair = namedtuple("Pair", "first second")


def precise(parameter):
    return {"master": torch.randn(parameter.shape), "own": torch.randn_like(parameter)}


def dtypes(optimizer):
    return {key: value.dtype for key, value in next(iter(optimizer.state.values())).items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stock_state_steps_on_another_dtype(name, dtype):
    old, new = Run(name, "float32", 0), Run(name, dtype, 0)
    old.train(3)
    report = tk.restore_optimizer(new.optimizer, old.optimizer.state_dict())
    assert {(cast.saved, cast.live) for cast in report.casts} == {("float32", dtype)}
    assert not [c for c in report.casts if c.name.endswith(("step", "mu_product", "eta", "mu"))]
    new.train(2)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("capturable", [False, True])
def test_state_moves_to_its_parameter_and_step_to_where_it_is_needed(device, capturable):
    state = step(optim.Adam(net().parameters())).state_dict()
    state["state"]["global"] = {"sum": torch.ones(2, dtype=torch.float64)}
    optimizer = optim.Adam(net().to(device).parameters(), capturable=capturable)
    tk.restore_optimizer(optimizer, state)
    found = optimizer.state[optimizer.param_groups[0]["params"][0]]
    assert found["exp_avg"].device.type == device
    assert found["step"].device.type == (device if capturable else "cpu")
    assert_same(optimizer.state["global"], state["state"]["global"])


def test_master_weights_survive_and_only_the_old_dtype_follows():
    old = Custom(net(torch.bfloat16).parameters(), precise)
    state, same = tk.optimizer_state(old), Custom(net(torch.bfloat16).parameters())
    assert tk.restore_optimizer(same, state).casts == ()
    assert_same(same.state_dict()["state"], state["state"])
    other = Custom(net(torch.float16).parameters())
    report = tk.restore_optimizer(other, state)
    assert dtypes(other) == {"master": torch.float32, "own": torch.float16}
    assert [str(cast) for cast in report.casts] == [
        f"#{at}.own: bfloat16 -> float16" for at in range(4)
    ]


def test_narrowing_unknown_state_needs_a_choice():
    state = Custom(net(torch.bfloat16).parameters(), precise).state_dict()
    optimizer = Custom(net(torch.bfloat16).parameters())
    assert_refused(optimizer, state, match="master of '#0'.*cast='keep'.*cast='parameter'")
    for rule, dtype in [("keep", torch.float32), ("parameter", torch.bfloat16)]:
        tk.restore_optimizer(optimizer, state, cast=rule)
        assert dtypes(optimizer)["master"] == dtype
    wide = Custom(net(torch.float64).parameters())
    tk.restore_optimizer(wide, state)
    assert set(dtypes(wide).values()) == {torch.float64}


def test_other_state_comes_back_as_it_was_and_is_not_shared():
    def make(parameter):
        kinds = (torch.int64, torch.uint8, torch.bool, torch.complex64, torch.float8_e4m3fn)
        return {
            **{str(kind): torch.ones(parameter.shape).to(kind) for kind in kinds},
            "big": torch.tensor([16777217]),
            "scalar": torch.tensor(0.091214),
            "things": ["text", b"bytes", None, range(3), np.arange(3), OrderedDict(a=1)],
            "pair": Pair(torch.tensor(1), 2),
            "history": deque([1], maxlen=4),
        }

    state = Custom(net().parameters(), make).state_dict()
    optimizer = Custom(net(torch.bfloat16).parameters())
    assert tk.restore_optimizer(optimizer, state, cast="parameter").casts == ()
    got, want = optimizer.state_dict()["state"][0], state["state"][0]
    assert_same(got, want)
    assert got["history"].maxlen == 4
    assert got["things"][4] is not want["things"][4]
    assert storage_id(got["big"]) != storage_id(want["big"])


def test_steps_do_not_reach_the_source():
    state = step(optim.Adam(net().parameters(), lr=torch.tensor(0.1))).state_dict()
    before, optimizer = copy.deepcopy(state), optim.Adam(net().parameters())
    tk.restore_optimizer(optimizer, state)
    step(optimizer).param_groups[0]["lr"].zero_()
    assert_same(state, before)


@pytest.mark.parametrize("dtypes", [("float32", "float64"), ("complex64", "complex128")])
def test_scalar_and_complex_parameters(dtypes):
    old, new = (
        optim.NAdam([nn.Parameter(torch.ones((), dtype=getattr(torch, d)))]) for d in dtypes
    )
    report = tk.restore_optimizer(new, step(old).state_dict())
    assert [cast.name for cast in report.casts] == ["#0.exp_avg", "#0.exp_avg_sq"]
    step(new)


@pytest.mark.parametrize("recorded", [True, False])
def test_names_match_through_order_and_wrappers(recorded):
    old_model, model = nn.ModuleDict({"module": net()}), nn.ModuleDict({"_orig_mod": net()})
    old = step(optim.Adam(old_model.parameters() if recorded else old_model.named_parameters()))
    state = tk.optimizer_state(old, old_model) if recorded else old.state_dict()
    named = [*model.named_parameters()][::-1]
    optimizer = optim.Adam(named)
    assert tk.restore_optimizer(optimizer, state).matched_by == "name"
    for before, after in zip(old_model.parameters(), model.parameters(), strict=True):
        assert_same(optimizer.state[after], old.state[before])
    assert optimizer.param_groups[0]["param_names"] == [name for name, _ in named]


def test_split_groups_keep_what_sets_them_apart():
    old_model, model = net(), net()
    old = step(optim.AdamW(old_model.parameters(), lr=0.5, weight_decay=0.1))
    groups = [{"params": model.b.parameters(), "weight_decay": 0}, {"params": model.a.parameters()}]
    optimizer = optim.AdamW(groups, weight_decay=0.1)
    report = tk.restore_optimizer(optimizer, tk.optimizer_state(old, old_model), model)
    assert [(g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [(0.5, 0), (0.5, 0.1)]
    assert report.kept == ("0.weight_decay",)
    assert_same(optimizer.state[model.b.weight], old.state[old_model.b.weight])


def test_a_parameter_outside_the_model():
    def build(model):
        return optim.Adam([nn.Parameter(torch.ones(1)), *model.parameters()])

    old_model, model = net(), net()
    state = tk.optimizer_state(step(build(old_model)), old_model)
    assert tk.restore_optimizer(build(model), state, model).restored[:2] == ("#0", "a.weight")


@pytest.mark.parametrize("kind", [optim.Adam, optim.Adafactor])
@pytest.mark.parametrize("recorded", [True, False])
def test_transposed_state_is_refused(kind, recorded):
    old = step(kind([nn.Parameter(torch.ones(2, 3))]))
    optimizer = step(kind([nn.Parameter(torch.ones(3, 2))]))
    state = tk.optimizer_state(old) if recorded else old.state_dict()
    assert_refused(optimizer, state, match=r"'#0' .*\[3, 2\]")


def test_the_adafactor_of_transformers_resumes_from_a_stock_dict():
    adafactor = pytest.importorskip("transformers.optimization").Adafactor
    model = nn.Sequential(nn.Conv2d(2, 3, (4, 5)), nn.Linear(3, 1))
    old, new = (adafactor(model.parameters(), beta1=0.9) for _ in range(2))
    tk.restore_optimizer(new, step(old).state_dict())
    assert_same(new.state_dict(), old.state_dict())


def test_low_rank_state_fits_by_the_groups_rank_or_the_live_state():
    def projected(_):
        return {"exp_avg": torch.ones(2, 6), "basis": torch.ones(5, 2)}

    def made(rows, make=None, **settings):
        return Custom([{"params": [nn.Parameter(torch.ones(rows, 6))], **settings}], make)

    state = made(5, projected).state_dict()
    assert tk.restore_optimizer(made(5, rank=2), state).restored == ("#0",)
    assert tk.restore_optimizer(made(5, projected), state).restored == ("#0",)
    assert_refused(made(5), state, match="exp_avg has")


def test_adafactor_refuses_state_without_steps():
    state = step(optim.SGD(net().parameters(), momentum=0.9)).state_dict()
    assert_refused(optim.Adafactor(net().parameters()), state, match="not the state of Adafactor")


def test_fused_on_channels_last_updates_the_right_elements():
    plain = nn.Parameter(torch.randn(4, 3, 2, 2))
    old = step(optim.AdamW([plain], lr=0.1, foreach=True))
    last = nn.Parameter(plain.detach().contiguous(memory_format=torch.channels_last))
    optimizer = optim.AdamW([last], fused=True)
    report = tk.restore_optimizer(optimizer, old.state_dict())
    assert set(report.kept) == {"0.foreach", "0.fused"}
    assert [optimizer.param_groups[0][key] for key in ("lr", "fused")] == [0.1, True]
    last.grad = torch.empty_like(last).copy_(plain.grad)
    old.step()
    optimizer.step()
    torch.testing.assert_close(last, plain)


@needs_new_torch
def test_adamw_state_leaves_adam_adam():
    optimizer = optim.Adam(net().parameters())
    report = tk.restore_optimizer(optimizer, step(optim.AdamW(net().parameters())).state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is False
    assert report.kept == ("0.decoupled_weight_decay",)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda parameters: optim.SGD(parameters, momentum=0.9), optim.Adam),
        (optim.SGD, optim.Adam),
        (optim.Adam, optim.Adamax),
        (optim.Adam, optim.Adafactor),
    ],
)
def test_another_optimizers_state_changes_nothing(old, new):
    state = step(old(net().parameters())).state_dict()
    assert_refused(step(new(net().parameters())), state, match="not the state of")


def test_old_stock_state_and_keys_from_json():
    state = step(optim.Adam(net().parameters())).state_dict()
    state["state"] = {str(key): {**value, "step": 7} for key, value in state["state"].items()}
    for key in ("amsgrad", "maximize", "foreach", "fused", "decoupled_weight_decay"):
        state["param_groups"][0].pop(key, None)
    optimizer = optim.Adam(net().parameters(), amsgrad=True)
    tk.restore_optimizer(optimizer, state)
    assert [found["step"] for found in step(optimizer).state.values()] == [8] * 4


def test_added_frozen_and_resized_layers():
    old_model, model = net(a=(3, 3), b=(3, 3), c=(3, 3)), net(d=(3, 3), c=(3, 2), a=(3, 3))
    old, optimizer = step(optim.Adam(old_model.parameters())), step(optim.Adam(model.parameters()))
    state, own = tk.optimizer_state(old, old_model), copy.deepcopy(optimizer.state[model.d.bias])
    assert_refused(optimizer, state, model, match=r"'d.weight'.*'b.weight'.*'c.weight'.*strict=")
    report = tk.restore_optimizer(optimizer, state, model, strict=False)
    assert str(report).splitlines() == [
        "restored 2 parameters by name",
        "  missing: 'd.weight', 'd.bias'",
        "  unexpected: 'b.weight', 'b.bias'",
        "  mismatched: 'c.weight', 'c.bias'",
    ]
    assert_same(optimizer.state[model.a.bias], old.state[old_model.a.bias])
    assert_same(optimizer.state[model.d.bias], own)
    other = net(x=(3, 3))
    assert_refused(optim.Adam(other.parameters()), state, other, strict=False, match="'x.weight'")


def test_lbfgs_cannot_be_reordered():
    run = Run("LBFGS", "float32", 0)
    run.train(2)
    optimizer = optim.LBFGS([*run.model.parameters()][::-1])
    state = tk.optimizer_state(run.optimizer, run.model)
    assert_refused(optimizer, state, run.model, strict=False, match="another order")


def test_hooks_and_overrides_run_once_and_a_failing_one_changes_nothing():
    calls = []

    class Own(optim.Adam):
        def load_state_dict(self, state):
            calls.append("override")
            super().load_state_dict(state)

    state, optimizer = step(optim.Adam(net().parameters())).state_dict(), Own(net().parameters())
    optimizer.register_load_state_dict_pre_hook(lambda _, d: calls.append("pre") or d["inner"])
    failing = optimizer.register_load_state_dict_post_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tk.restore_optimizer(optimizer, {"inner": state})
    assert not optimizer.state
    failing.remove()
    calls.clear()
    optimizer.register_load_state_dict_post_hook(lambda o: calls.append(len(o.state)))
    tk.restore_optimizer(optimizer, {"inner": state})
    assert calls == ["pre", "override", 4]


def test_wrong_arguments():
    optimizer = optim.Adam(net().parameters())
    assert_refused(optimizer, {"optimizer": {}}, match="this has 'optimizer'")
    with pytest.raises(tk.UsageError, match="none of the optimizer's parameters"):
        tk.optimizer_state(optimizer, net())
    with pytest.raises(tk.UsageError, match="cast is"):
        tk.restore_optimizer(optimizer, optimizer.state_dict(), cast="yes")


def test_a_stock_state_follows_the_layers_that_are_still_trained():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    old, new = step(optim.Adam(model.parameters())), optim.Adam(model[1:].parameters())
    with pytest.warns(tk.TensorkeepWarning, match="by position"):
        tk.restore_optimizer(new, old.state_dict(), strict=False)
    report = tk.restore_optimizer(new, old.state_dict(), model, strict=False)
    assert report.unexpected == ("0.weight", "0.bias")
    assert_same(new.state[model[1].weight], old.state[model[1].weight])
