import argparse
import dataclasses
import errno
import math
import os
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.files import system
from tests.support import assert_same, needs_cuda, needs_posix, storage_id
from tests.training.checkpointer.folders import flip, path, steps, truncate

metrics_may_be_nan = pytest.mark.filterwarnings("ignore:the metric .* is NaN")


def save_each(folder, losses, **options):
    """Each from a new Checkpointer, so that all it knows comes from the files."""
    for step, loss in losses.items() if isinstance(losses, dict) else dict.fromkeys(losses).items():
        with tk.Checkpointer(folder, **options) as checkpointer:
            checkpointer.save(step, {"loss": loss}, x=torch.full((64,), 1.5))


@pytest.fixture
def gate(monkeypatch):
    """Holds a write back until it is set."""
    opened, real = threading.Event(), system.preallocate
    monkeypatch.setattr(system, "preallocate", lambda *args: opened.wait(60) and real(*args))
    yield opened
    opened.set()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_everything_may_change_as_soon_as_save_returns(tmp_path, gate, device):
    model, big = nn.Linear(600, 600, device=device), torch.randn(500, 500, device=device)
    wide = big.clone()
    values = {"history": [1, {"a": [2]}], "rows": [big[3], big[3, 5:]], "column": wide[:, 7]}
    expected, weight = tk.loads(tk.dumps(values)), model.weight.detach().clone()
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model=model, **values)
        nn.init.zeros_(model.weight)
        big.zero_()
        wide.zero_()
        values["history"][1]["a"].clear()
        assert steps(tmp_path) == []
        gate.set()
        restored = checkpointer.restore(model=model)
    assert torch.equal(model.weight, weight)
    assert_same(restored.values, expected)
    assert len({storage_id(row) for row in restored.values["rows"]}) == 1
    assert path(tmp_path, 1).stat().st_size < weight.nbytes + 100_000


def test_the_buffer_is_reused_but_not_while_it_is_written(tmp_path, gate):
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, x=torch.full((1 << 19,), 1.0))
        snapshots = checkpointer._snapshots
        buffer = snapshots._buffer
        threading.Timer(0.05, gate.set).start()
        checkpointer.save(2, x=torch.full((1 << 19,), 2.0))
        assert snapshots._buffer is buffer
    assert snapshots._buffer is None
    assert [torch.load(path(tmp_path, step))["x"].unique().item() for step in (1, 2)] == [1, 2]


def test_stock_loads_it_with_weights_only(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=np.float64(0.5))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    numbers = {np.int64(3): [np.float32(0.5), np.bool_(True), np.str_("a"), np.complex64(1j)]}
    metrics = {"loss": torch.tensor(0.25), "all": np.arange(2)}
    with tk.Checkpointer(tmp_path / "new" / "folder") as checkpointer:
        checkpointer.save(np.int64(5), metrics, net=model, o=optimizer, s=scheduler, n=numbers)
        restored = checkpointer.restore()
    saved = torch.load(restored.path, weights_only=True)
    assert_same([saved["step"], saved["metrics"]], [5, {"loss": 0.25, "all": [0, 1]}])
    assert_same(saved["n"], {3: [0.5, True, "a", 1j]})
    assert_same(saved["net"], model.state_dict())
    assert (restored.metrics, restored.values) == (saved["metrics"], {"n": saved["n"]})


def test_other_values_are_named(tmp_path):
    with tk.Checkpointer(tmp_path) as checkpointer:
        with pytest.warns(tk.TensorkeepWarning, match="'args', 'data.order' .*Namespace") as caught:
            checkpointer.save(1, args=argparse.Namespace(lr=1), data={"order": np.arange(3)})
        assert [warning.filename for warning in caught] == [__file__]
        assert checkpointer.restore().values["args"].lr == 1
        with pytest.raises(tk.UnsavableError, match=r"'config\.f' cannot be saved"):
            checkpointer.save(2, config={"f": lambda: 1})


def test_several_models_a_meta_one_and_a_generator(tmp_path):
    def build():
        models = {"first": nn.Linear(2, 2), "second": nn.Linear(2, 2)}
        parameters = [each for model in models.values() for each in model.parameters()]
        return {"optimizer": torch.optim.Adam(parameters), "rng": torch.Generator(), **models}

    old = build()
    old["second"](old["first"](torch.randn(2, generator=old["rng"]))).sum().backward()
    old["optimizer"].step()
    with tk.meta_parameters():
        new = build()
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, **old)
        checkpointer.restore(**new)
    assert_same(new["optimizer"].state_dict()["state"], old["optimizer"].state_dict()["state"])
    assert torch.equal(new["rng"].get_state(), old["rng"].get_state())


@pytest.mark.parametrize("call", [lambda c: c.save(3), lambda c: c.restore(), lambda c: c.close()])
def test_a_failure_is_raised_once_and_deletes_nothing(tmp_path, monkeypatch, call):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left")

    save_each(tmp_path, [1])
    checkpointer = tk.Checkpointer(tmp_path, keep_last=1)
    with monkeypatch.context() as patch:
        patch.setattr(system, "sync", fail)
        checkpointer.save(2)
        with pytest.raises(OSError, match="No space"):
            call(checkpointer)
    assert os.listdir(tmp_path) == [path(tmp_path, 1).name]
    checkpointer.save(2)
    checkpointer.close()
    assert steps(tmp_path) == [2]


def test_deleting_comes_after_the_folder_is_synced(tmp_path, monkeypatch):
    save_each(tmp_path, [1])
    calls = []
    for name in ("sync", "replace", "sync_folder", "unlink"):
        real = getattr(system, name)
        monkeypatch.setattr(system, name, lambda *a, n=name, r=real: calls.append(n) or r(*a))
    tk.Checkpointer(tmp_path, keep_last=1, background=False).save(2)
    assert calls == ["sync", "replace", "sync_folder", "unlink"]


@metrics_may_be_nan
@pytest.mark.parametrize(
    ("mode", "kept", "best"), [("min", [2, 4, 5, 6], 2), ("max", [3, 6, 7], 3)]
)
def test_last_and_best_across_restarts(tmp_path, mode, kept, best):
    options = {"keep_last": 1, "keep_best": 2, "metric": "loss", "mode": mode}
    losses = {1: math.nan, 2: 0.1, 3: 0.9, 4: 0.1, 5: None, 6: 0.8 if mode == "max" else math.nan}
    save_each(tmp_path, losses | ({7: 0} if mode == "max" else {}), **options)
    assert steps(tmp_path) == kept
    assert tk.Checkpointer(tmp_path, **options).restore("best").step == best


def test_only_its_own_files_are_touched(tmp_path):
    save_each(tmp_path, [1])
    path(tmp_path, 2).write_bytes(path(tmp_path, 1).read_bytes())
    for file in (path(tmp_path, 0), path(tmp_path, 9), tmp_path / "best.pt"):
        torch.save({"step": 0}, file)
    save_each(tmp_path, [3, 4], keep_last=1)
    assert steps(tmp_path) == [0, 2, 4, 9]
    assert (tmp_path / "best.pt").exists()
    with pytest.raises(tk.UsageError, match="Move it away"):
        save_each(tmp_path, [9])


@pytest.mark.parametrize("damage", [flip, truncate, lambda file: file.write_bytes(b"")])
def test_damaged_ones_are_skipped_and_do_not_count(tmp_path, damage):
    with tk.Checkpointer(tmp_path, keep_last=2) as checkpointer:
        for step in (1, 5):
            checkpointer.save(step, x=torch.full((64,), 1.5))
        checkpointer.wait()
        damage(path(tmp_path, 5))
        with pytest.warns(tk.TensorkeepWarning, match="skipped .*step-00000005"):
            restored = checkpointer.restore()
        assert (restored.step, restored.skipped) == (1, (str(path(tmp_path, 5)),))
        with pytest.raises(tk.CorruptError, match="step-00000005"):
            checkpointer.restore(5)
        checkpointer.save(3, x=torch.full((64,), 1.5))
    assert steps(tmp_path) == [1, 3, 5]
    for step in (1, 3):
        damage(path(tmp_path, step))
    with pytest.raises(tk.CorruptError, match="no checkpoint can be restored"):
        checkpointer.restore()
    save_each(tmp_path, [5])
    assert checkpointer.restore().step == 5


def test_going_back_is_only_on_purpose(tmp_path):
    options = {"keep_last": 2, "keep_best": 1, "metric": "loss"}
    save_each(tmp_path, {10: 0.9, 20: 0.1, 30: 0.8, 40: 0.7}, keep_last=None)
    with tk.Checkpointer(tmp_path, **options) as checkpointer:
        checkpointer.restore()
        for step in (40, 15):
            with pytest.raises(tk.UsageError, match=r"00000040.pt is already there"):
                checkpointer.save(step)
        checkpointer.restore(10)
        with pytest.raises(tk.UsageError, match="already there"):
            checkpointer.save(10)
        checkpointer.save(11, {"loss": 0.5})
    assert steps(tmp_path) == [10, 11, 20]
    assert tk.Checkpointer(tmp_path).restore().step == 11
    save_each(tmp_path, {12: 0.6, 13: 0.6, 14: 0.6}, **options)
    assert steps(tmp_path) == [11, 13, 14, 20]
    save_each(tmp_path, {20: 0.4}, **options)
    assert steps(tmp_path) == [14, 20]


def test_a_folder_on_s3(s3):
    checkpointer = tk.Checkpointer(s3.url("run"), keep_last=2, storage_options=s3.options)
    assert checkpointer.restore() is None
    source, model = nn.Linear(2, 2), nn.Linear(2, 2)
    for step in (1, 2, 3):
        checkpointer.save(step, model=source)
    checkpointer.wait()
    assert s3.names() == ["run/step-00000002.pt", "run/step-00000003.pt"]
    with pytest.raises(tk.UsageError, match="already there"):
        checkpointer.save(3)
    s3.put("run/step-00000003.pt", b"damaged")
    with pytest.warns(tk.TensorkeepWarning, match="skipped"):
        assert checkpointer.restore(model=model).step == 2
    assert torch.equal(model.weight, source.weight)


def test_sigterm_saves_a_step_once_and_is_handed_back(tmp_path):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append("outer"))
    try:
        with tk.Checkpointer(tmp_path) as checkpointer:
            checkpointer.save_if_terminated(1)
            checkpointer.save(2)
            signal.raise_signal(signal.SIGTERM)
            with pytest.raises(SystemExit, match="143"):
                checkpointer.save_if_terminated(2)
            signal.raise_signal(signal.SIGTERM)
            assert heard == []
        assert (heard, steps(tmp_path)) == (["outer"], [2])
    finally:
        signal.signal(signal.SIGTERM, before)


def test_nothing_saved_and_wrong_calls(tmp_path):
    checkpointer = tk.Checkpointer(tmp_path / "run", metric="loss", background=False)
    assert checkpointer.restore() is None
    assert not (tmp_path / "run").exists()
    checkpointer.save(1, model=nn.Linear(1, 1))
    wrong = {
        "no step 2. It has 1": lambda: checkpointer.restore(2),
        "none is the best": lambda: checkpointer.restore("best"),
        "'epoch' cannot be restored in place": lambda: checkpointer.restore(epoch=0),
        "no state for 'net', but for 'model'": lambda: checkpointer.restore(net=nn.Linear(1, 1)),
        "1.pt: 'model' cannot be restored": lambda: checkpointer.restore(model=nn.Linear(2, 1)),
        "whole number": lambda: checkpointer.save(1.5),
        "not one number": lambda: checkpointer.save(2, {"loss": [1, 2]}),
        "is taken": lambda: checkpointer.save(2, tensorkeep=1),
        "needs metric=": lambda: tk.Checkpointer(tmp_path, keep_best=1),
        "cannot both be 0": lambda: tk.Checkpointer(tmp_path, keep_last=0),
    }
    for message, call in wrong.items():
        with pytest.raises(tk.TensorkeepError, match=message):
            call()


@metrics_may_be_nan
def test_keeping_only_the_best_never_leaves_nothing(tmp_path):
    save_each(tmp_path, {1: math.nan, 2: None}, keep_last=0, keep_best=1, metric="loss")
    assert steps(tmp_path) == [2]
    save_each(tmp_path, {3: 1.0, 4: 2.0}, keep_last=0, keep_best=1, metric="loss")
    assert steps(tmp_path) == [3]


@metrics_may_be_nan
def test_keeping_only_the_best_remembers_a_step_back(tmp_path):
    options = {"keep_last": 0, "keep_best": 2, "metric": "loss"}
    save_each(tmp_path, {1: 1.0, 5: 2.0}, **options)
    with tk.Checkpointer(tmp_path, **options) as checkpointer:
        checkpointer.restore(step=1)
        checkpointer.save(2, {"loss": math.nan})
    save_each(tmp_path, {3: 3.0}, **options)
    assert tk.Checkpointer(tmp_path).restore().step == 3


@needs_posix
def test_a_link_to_nowhere_is_not_an_empty_folder(tmp_path):
    path(tmp_path, 5).symlink_to(tmp_path / "unmounted" / "file.pt")
    with pytest.raises(tk.CorruptError, match=r"links to .*unmounted"):
        tk.Checkpointer(tmp_path).restore()


def test_another_schedulers_state_is_refused(tmp_path):
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 3))
        with pytest.raises(tk.MismatchError, match=r"not the state of Cosine.*'step_size'"):
            checkpointer.restore(scheduler=cosine)
    assert not hasattr(cosine, "step_size")


def test_an_optimizer_that_trains_another_model_is_a_warning(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model=model, optimizer=optimizer)
        with pytest.warns(tk.TensorkeepWarning, match="none of its parameters is in a model"):
            checkpointer.restore(model=nn.Linear(2, 2), optimizer=optimizer)


def test_a_misspelt_metric_gets_a_warning(tmp_path):
    with tk.Checkpointer(tmp_path, keep_best=1, metric="acc") as checkpointer:
        with pytest.warns(tk.TensorkeepWarning, match="'accuracy' lack 'acc'"):
            checkpointer.save(1, {"accuracy": 0.5})
        checkpointer.save(2, {"accuracy": 0.5})


def test_an_optional_object_may_be_none(tmp_path):
    run = {"model": torch.nn.Linear(1, 1), "scaler": None}
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, **run)
        assert checkpointer.restore(**run).values == {"scaler": None}


@pytest.mark.filterwarnings("ignore:torch.load.weights_only=True. will refuse")
def test_a_plain_data_loader_is_pointed_out_when_it_is_saved(tmp_path):
    loader = torch.utils.data.DataLoader(range(4))
    with tk.Checkpointer(tmp_path) as checkpointer:
        with pytest.warns(tk.TensorkeepWarning, match="'loader' cannot be restored.*Stateful"):
            checkpointer.save(1, loader=loader)
        with pytest.raises(tk.UsageError, match=r"'loader' cannot be restored.*Stateful"):
            checkpointer.restore(loader=loader)


def test_results_show_no_credentials_and_their_paths_still_open(tmp_path):
    pytest.importorskip("fsspec")
    with tk.Checkpointer(f"memory://user:dummy-secret@{tmp_path.name}/run") as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, value=step)
        listed = checkpointer.list()
        tk.save("not a checkpoint", listed[1].path)
        with pytest.warns(tk.TensorkeepWarning) as caught:
            restored = checkpointer.restore()
    shown = [checkpointer, checkpointer.directory, listed, restored, dataclasses.asdict(restored)]
    assert "dummy-secret" not in repr([*shown, *(str(each.message) for each in caught)])
    assert "step-00000002.pt" in repr(restored)
    assert tk.load(restored.path)["value"] == 1
    assert tk.load(restored.skipped[0]) == "not a checkpoint"


@pytest.mark.parametrize("login", ["", "user:dummy-secret@"])
def test_no_credential_reaches_a_saved_file(tmp_path, login):
    pytest.importorskip("fsspec")
    options = {"key": "dummy-secret"}
    with tk.Checkpointer(f"memory://{login}{tmp_path.name}", storage_options=options) as remote:
        remote.save(1)
        origin = {"folder": remote.directory, "path": remote.restore().path}
        with pytest.raises(tk.UsageError, match="credentials"):
            remote.save(2, storage_options=options)
    with tk.Checkpointer(tmp_path) as local:
        local.save(1, origin=origin)
    assert torch.load(local.list()[0].path)["origin"]["folder"] == f"memory://{tmp_path.name}"
    tk.save(remote, tmp_path / "ours.pt")
    torch.save([origin, remote], tmp_path / "stock.pt")
    assert not [file for file in tmp_path.iterdir() if b"dummy-secret" in file.read_bytes()]


def test_numpy_resumes_with_the_algorithm_that_it_was_saved_with(tmp_path):
    usual = np.random.get_bit_generator()
    try:
        np.random.set_bit_generator(np.random.PCG64(1))
        tk.Checkpointer(tmp_path, background=False).save(1)
        expected = np.random.rand()
        np.random.set_bit_generator(np.random.MT19937(2))
        tk.Checkpointer(tmp_path).restore()
        assert np.random.rand() == expected
    finally:
        np.random.set_bit_generator(usual)
