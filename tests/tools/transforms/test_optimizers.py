"""`--drop-optimizer` takes an optimizer's statistics, and never the only copy of a weight."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.support import CORPUS, assert_same

STACKS = CORPUS.parent / "stacks"
OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind.__name__ not in ("Optimizer", "SparseAdam", "Muon")
]


def trained(kind=torch.optim.Adam, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.Linear(5, 3))
    optimizer = kind(model.parameters(), **options)

    def loss():
        optimizer.zero_grad()
        value = model(torch.arange(12.0).view(2, 6)).square().mean()
        value.backward()
        return value

    optimizer.step(loss)
    return model, optimizer


MODEL, ADAM = trained()
WEIGHTS = dict(MODEL.state_dict())
HALF = {name: weight.bfloat16() for name, weight in WEIGHTS.items()}
OTHER = {name: weight + 1 for name, weight in HALF.items()}
MASTERS = [weight.clone() for weight in WEIGHTS.values()]
FLAT = torch.cat([*(weight.flatten() for weight in reversed(MASTERS)), torch.zeros(3)])
STATE = ADAM.state_dict()


def with_slot(name):
    state = {n: {**entry, name: MASTERS[n]} for n, entry in STATE["state"].items()}
    return {**STATE, "state": state}


def flat(state, prefix):
    entries = zip(WEIGHTS, state["state"].values(), strict=True)
    return {f"{prefix}{p}.{key}": value for p, entry in entries for key, value in entry.items()}


def moments(name):
    return [entry[name] for entry in STATE["state"].values()]


# Each has the moments, and MASTERS or FLAT.
WITH_MASTERS = {
    "megatron": {"optimizer": {"optimizer": STATE, "fp32_from_fp16_params": [MASTERS]}},
    "apex": {"opt": {"optimizer_state_dict": STATE, "fp32_from_fp16": [MASTERS]}},
    "deepspeed fp16": {"optimizer": {"optimizer_state_dict": STATE, "fp32_groups_flat": [FLAT]}},
    "beside the state": {"opt": {**STATE, "shadow": MASTERS}},
    "by name": {"opt": {**STATE, "master_weights": dict(zip(WEIGHTS, MASTERS, strict=True))}},
    "in the groups": {"opt": {**STATE, "param_groups": [{"params": MASTERS}]}},
    "transformer engine": {"opt": with_slot("master_param")},
    "an unknown library": {"opt": with_slot("hi")},
    "torchsharp": {"opt": with_slot("_parameter")},
    "lightning": {"optimizer_states": [with_slot("master")]},
    "no groups": {"opt": with_slot("param")["state"]},
    "flattened": flat(with_slot("fp32_copy"), "optim.state."),
}


def values(path):
    with tk.open(path) as checkpoint:
        stored = {name: t for name, t in checkpoint.tensors.items() if t.nbytes}
        return {
            name: None if tensor.device == "meta" else tensor.torch().flatten().tolist()
            for name, tensor in stored.items()
        }


@pytest.fixture
def drop(tmp_path):
    def run(obj, **options):
        torch.save(obj, tmp_path / "in.pt")
        options = {"drop_optimizer": True, "force": True, **options}
        report = tk.shrink(tmp_path / "in.pt", tmp_path / "out.pt", **options)
        return set(values(tmp_path / "out.pt")), report

    return run


def under(prefix, names=WEIGHTS):
    return {f"{prefix}.{name}" for name in names}


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_the_state_of_each_stock_optimizer_goes(drop, tmp_path, kind):
    options = {"momentum": 0.9} if kind.__name__ in ("SGD", "RMSprop") else {}
    model, optimizer = trained(kind, **options)
    _, report = drop({"net": model.state_dict(), "foo": optimizer.state_dict(), "optimizer": "x"})
    assert report.kept == []
    assert_same(torch.load(tmp_path / "out.pt"), {"net": model.state_dict(), "optimizer": "x"})


@pytest.mark.parametrize(
    "state",
    [
        {"optimizer_states": [STATE, STATE]},
        {"last_optimizer_state": {**STATE, "loss_scale": 128.0}},
        {"optimizer": tk.optimizer_state(ADAM, MODEL)},
        {"opt": STATE["state"]},
        {"opt": {"exp_avg": moments("exp_avg"), "exp_avg_sq": moments("exp_avg_sq")}},
        {"opt": [{"momentum_buffer": each} for each in moments("exp_avg")]},
        {"optimState": {"m": FLAT * 2, "v": FLAT * 3, "t": 4}},
        flat(STATE, "optimizer.state."),
        flat(STATE, "adam."),
        {"opt": {**STATE, "param_groups": [{"params": [0], "lr": torch.tensor(0.1)}]}},
    ],
    ids=lambda state: next(iter(state)),
)
def test_other_layouts_go_whole(drop, tmp_path, state):
    drop({"model": WEIGHTS, **state})
    assert list(torch.load(tmp_path / "out.pt")) == ["model"]


def test_flattened_state_is_known_by_the_groups_beside_it(drop):
    state = flat(trained(torch.optim.Adagrad)[1].state_dict(), "state.")
    left, _ = drop({"model": WEIGHTS, "opt": {**state, "param_groups.0.weight.lr": 0.1}})
    assert left == under("model")


@pytest.mark.parametrize("layout", WITH_MASTERS)
def test_master_weights_go_where_the_model_is_their_rounding(drop, layout):
    left, report = drop({"model": HALF, **WITH_MASTERS[layout]})
    assert (left, report.kept) == (under("model"), [])


@pytest.mark.parametrize("layout", WITH_MASTERS)
@pytest.mark.parametrize(
    "model",
    [{}, OTHER, {**HALF, "2.bias": OTHER["2.bias"]}, {n: w.to("meta") for n, w in HALF.items()}],
    ids=["no model", "another model", "one stale weight", "a meta model"],
)
def test_master_weights_stay_and_are_listed_otherwise(drop, tmp_path, layout, model):
    obj = {"model": model, **WITH_MASTERS[layout]}
    left, report = drop(obj)
    masters = left - under("model")
    got = sorted(each for name, each in values(tmp_path / "out.pt").items() if name in masters)
    assert got in (sorted(each.flatten().tolist() for each in MASTERS), [FLAT.tolist()])
    (kept,) = report.kept
    assert f"--drop {kept.drop[0]}" in str(report).replace("'", "")
    assert not any("do not use it" in each.loses for each in tk.explain(obj).findings)
    assert drop(obj, drop=kept.drop)[0] == left - masters


def test_a_model_that_is_dropped_proves_nothing(drop):
    left, _ = drop({"model": HALF, **WITH_MASTERS["megatron"]}, drop="model")
    assert len(left) == len(MASTERS)


def test_a_model_and_values_beside_the_state_stay(drop, tmp_path):
    drop({"G": {"model": MODEL.state_dict(), "epoch": 3, **STATE}})
    assert_same(torch.load(tmp_path / "out.pt"), {"G": {"model": MODEL.state_dict(), "epoch": 3}})


@pytest.mark.parametrize(
    "learned",
    [
        {"camera_optimizer": {"pose_adjustment": torch.rand(50, 6)}},
        {"camera_optimizer": {"pose_adjustment": torch.zeros(5)}, "bias": torch.zeros(5)},
        {"optim_results": {"latent": torch.rand(4, 4), "v": torch.rand(3), "step": torch.ones(1)}},
        {"optimizer": torch.rand(9)},
        {"norm.exp_avg": torch.rand(3), "norm.exp_avg_sq": torch.rand(3)},
        {"opt": {"state": dict(OTHER), "param_groups": []}},
    ],
    ids=lambda learned: next(iter(learned)),
)
def test_a_name_drops_nothing(drop, tmp_path, learned):
    obj = {"model": WEIGHTS, **learned}
    _, report = drop(obj)
    assert_same(torch.load(tmp_path / "out.pt"), obj)
    assert report.kept
    assert report.lossless
    assert "optimizer" not in [finding.kind for finding in tk.explain(obj).findings]


def test_averages_and_arrays_beside_an_optimizer_stay(drop, tmp_path):
    extra = {"ema": {"shadow_params": [each * 2 for each in MASTERS]}, "poses": np.ones(3)}
    drop({"model": WEIGHTS, "optimizer": {**STATE, **extra}})
    assert_same(torch.load(tmp_path / "out.pt", weights_only=False)["optimizer"], extra)


def test_a_whole_optimizer_keeps_parameters_that_nothing_else_has(drop, tmp_path):
    model, optimizer = copy.deepcopy((MODEL, ADAM))
    assert drop({"model": model, "opt": optimizer})[0] == under("model")
    drop({"opt": optimizer})
    got = torch.load(tmp_path / "out.pt", weights_only=False)["opt"]
    assert_same(got.param_groups[0]["params"], list(MODEL.parameters()))
    assert not any(tensor.numel() for entry in got.state.values() for tensor in entry.values())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"generator": state, "critic": copy.deepcopy(state)},
        lambda state: {"pytorch-lightning_version": "2", "w": WEIGHTS, "optimizer_states": [state]},
    ],
    ids=["alone", "two alone", "lightning"],
)
def test_an_optimizer_that_a_trainer_will_load_is_only_emptied(drop, tmp_path, wrap):
    state = trained(lr=torch.tensor(0.1))[1].state_dict()
    _, report = drop(wrap(state))
    assert_same(torch.load(tmp_path / "out.pt"), wrap(state | {"state": {}}))
    assert {each.path.rpartition(".")[2] for each in report.dropped} == {"state"}


@pytest.mark.skipif(not STACKS.is_dir(), reason="DeepSpeed's own files are absent")
@pytest.mark.parametrize(
    ("stage", "weights"), [(2, "single_partition_of_fp32_groups"), (3, "fp32_flat_groups")]
)
def test_deepspeed_keeps_its_partition_of_the_weights(tmp_path, stage, weights):
    src = min((STACKS / f"zero{stage}").glob("*/*optim_states.pt"))
    explained = tk.explain(src)
    assert explained.categories["weights"] > 4900
    assert "do not use it" not in str(explained)
    assert any(weights in note for note in explained.notes)
    report = tk.shrink(src, tmp_path / "out.pt", drop_optimizer=True)
    assert [each.path for each in report.kept] == [f"optimizer_state_dict.{weights}"]
    assert [each.tensors for each in report.dropped] == [3]
    assert {each.kind for each in tk.diff(src, tmp_path / "out.pt").differences} == {"removed"}


@pytest.mark.parametrize(
    "state",
    [
        *WITH_MASTERS.values(),
        {"opt": STATE["state"]},
        {"adam": {"m": moments("exp_avg"), "v": moments("exp_avg_sq")}},
        {"mu": {"fc.weight": FLAT}, "nu": {"fc.weight": FLAT * 2}},
        {"exp_avg.fc.weight": FLAT, "exp_avg_sq.fc.weight": FLAT * 2},
    ],
    ids=[*WITH_MASTERS, "state alone", "m and v", "mu and nu", "moment first"],
)
def test_dtype_spares_moments_and_masters_under_any_key(drop, state):
    _, report = drop({"model": WEIGHTS, **state}, drop_optimizer=False, dtype="float16")
    assert {each.path for each in report.cast} == under("model")


def test_masters_that_only_begin_as_the_weights_do_are_kept(tmp_path):
    weights = {name: weight.clone() for name, weight in HALF.items()}
    weights["0.weight"][-1, -1] += 1
    torch.save({"model": weights, "optimizer": with_slot("master")}, tmp_path / "a.pt")
    report = tk.shrink(tmp_path / "a.pt", drop_optimizer=True, dry_run=True)
    assert [each.path for each in report.kept] == ["optimizer.state.*.master"]
