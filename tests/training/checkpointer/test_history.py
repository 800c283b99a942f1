"""Which checkpoint is resumed from and which are deleted, whatever has happened to the folder."""

import errno
import math
import os
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import tensorkeep as tk
from tensorkeep.files import system
from tensorkeep.files.versions import Version
from tensorkeep.training.checkpointer.store import FileStore
from tests.training.checkpointer.folders import flip, path, steps, truncate

MARK = torch.full((64,), 1.5)


@dataclass
class Saved:
    token: int
    abandoned: bool = False
    sound: bool = True


class Run(RuleBasedStateMachine):
    """The model is a dict from steps to what a user knows about each."""

    @initialize(keep_last=st.sampled_from([1, 2, 3, None]))
    def start(self, keep_last):
        self.root, self.keep_last = Path(tempfile.mkdtemp()), keep_last
        self.folder, self.model, self.tokens = self.root / "run", {}, iter(range(1000))
        self.restart()

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root)

    def sound(self, *, abandoned):
        found = (step for step, s in self.model.items() if s.sound and s.abandoned == abandoned)
        return sorted(found, reverse=True)

    @rule()
    def restart(self):
        self.checkpointer = tk.Checkpointer(self.folder, keep_last=self.keep_last, background=False)

    @rule(distance=st.integers(1, 3))
    def save(self, distance):
        self.save_step(max(self.sound(abandoned=False), default=0) + distance)

    def save_step(self, step):
        token = next(self.tokens)
        self.checkpointer.save(step, token=token, x=MARK)
        self.model[step] = Saved(token)
        left, live = steps(self.folder), self.sound(abandoned=False)
        assert [each for each in live if each in left] == live[: self.keep_last]
        self.model = {each: self.model[each] for each in left}

    @precondition(lambda self: self.sound(abandoned=False))
    @rule()
    def saving_backwards_is_refused(self):
        with pytest.raises(tk.UsageError, match="already there"):
            self.checkpointer.save(self.sound(abandoned=False)[0])

    @precondition(lambda self: self.sound(abandoned=False))
    @rule(data=st.data(), distance=st.integers(1, 3))
    def roll_back(self, data, distance):
        step = data.draw(st.sampled_from(self.sound(abandoned=False)))
        assert self.checkpointer.restore(step).values["token"] == self.model[step].token
        for later in (each for each in self.model if each > step):
            self.model[later].abandoned = True
        self.save_step(step + distance)

    @precondition(lambda self: any(saved.sound for saved in self.model.values()))
    @rule(data=st.data(), how=st.sampled_from([flip, truncate, lambda file: file.write_text("")]))
    def damage(self, data, how):
        step = data.draw(st.sampled_from([step for step, s in self.model.items() if s.sound]))
        how(path(self.folder, step))
        self.model[step].sound = False

    @rule(distances=st.sets(st.integers(1, 4), min_size=1, max_size=2), by_name=st.booleans())
    def copy_in(self, distances, by_name):
        scratch, last = Path(tempfile.mkdtemp(dir=self.root)), max(self.model, default=0)
        with tk.Checkpointer(scratch) as other:
            for step in sorted(last + distance for distance in distances):
                self.model[step] = Saved(next(self.tokens))
                other.save(step, token=self.model[step].token, x=MARK)
        copy = shutil.copyfile if by_name else shutil.copy2  # with its times, or without
        shutil.copytree(scratch, self.folder, copy_function=copy, dirs_exist_ok=True)

    @invariant()
    def the_newest_sound_live_one_is_resumed(self):
        live, abandoned = self.sound(abandoned=False), self.sound(abandoned=True)
        if self.model and not live and not abandoned:
            with pytest.raises(tk.CorruptError):
                tk.Checkpointer(self.folder).restore()
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            restored = tk.Checkpointer(self.folder).restore()
        if live:
            assert (restored.step, restored.values["token"]) == (live[0], self.model[live[0]].token)
            for step, saved in self.model.items():
                if step > live[0] and not saved.abandoned:
                    assert str(path(self.folder, step)) in restored.skipped
            assert len(caught) == len(restored.skipped)
        elif abandoned:
            assert restored.step in abandoned
            assert any("was abandoned" in str(warning.message) for warning in caught)
        else:
            assert restored is None


def test_any_sequence_of_saves_rollbacks_damage_copies_and_restarts(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    examples = int(os.environ.get("TENSORKEEP_EXAMPLES", "25"))
    Run.TestCase.settings = settings(max_examples=examples, stateful_step_count=14, deadline=None)
    Run.TestCase().runTest()


def saving(folder, *todo, **options):
    """A negative step is restored."""
    with tk.Checkpointer(folder, **options) as checkpointer:
        for step in todo:
            checkpointer.restore(-step) if step < 0 else checkpointer.save(step, x=MARK)
    return checkpointer


def test_steps_from_a_scratch_folder_are_the_newest(tmp_path):
    home = saving(tmp_path / "home", *range(100, 1001, 100))
    saving(tmp_path / "scratch", 1100, 1200, 1300)
    shutil.copytree(tmp_path / "scratch", tmp_path / "home", dirs_exist_ok=True)
    with pytest.raises(tk.UsageError, match=r"1300\.pt is already there"):
        home.save(1100)
    assert home.restore().step == 1300
    saving(tmp_path / "home", 1400)
    assert steps(tmp_path / "home") == [1200, 1300, 1400]


def test_a_rollback_outlives_the_checkpoint_that_followed_it(tmp_path):
    saving(tmp_path, 10, 20, 30, -10, 15)
    os.truncate(path(tmp_path, 15), 100)
    with pytest.warns(tk.TensorkeepWarning, match="skipped .*00000015"):
        assert tk.Checkpointer(tmp_path).restore().step == 10


@pytest.mark.parametrize("pattern", ["*", "*.pt"])
def test_a_rollback_in_a_copy_comes_back_with_it(tmp_path, pattern):
    saving(tmp_path / "home", 10, 20, 30)
    shutil.copytree(tmp_path / "home", tmp_path / "copy")
    saving(tmp_path / "copy", -10, 11, 12, 13)
    assert steps(tmp_path / "copy") == [11, 12, 13]
    for file in (tmp_path / "copy").glob(pattern):
        shutil.copy(file, tmp_path / "home")
    assert tk.Checkpointer(tmp_path / "home").restore().step == 13


def test_a_rollback_can_be_taken_back(tmp_path):
    checkpointer = saving(tmp_path, 10, 30, -10, 15, -30, 31, keep_last=None)
    listed = [(each.step, each.abandoned) for each in checkpointer.list()]
    assert listed == [(10, False), (30, False), (15, True), (31, False)]
    path(tmp_path, 31).unlink()
    assert checkpointer.restore().step == 30


def test_looking_at_an_old_step_abandons_nothing(tmp_path):
    saving(tmp_path, 10, 20, -10)
    assert tk.Checkpointer(tmp_path).restore().step == 20
    assert len(os.listdir(tmp_path)) == 2


def test_a_damaged_record_is_written_again(tmp_path):
    saving(tmp_path, 10, 30, -10, 15, keep_last=None)
    (record,) = tmp_path.glob("rollback-*.json")
    record.write_text("[")
    saving(tmp_path, 16, keep_last=None)
    for step in (15, 16):
        path(tmp_path, step).unlink()
    assert tk.Checkpointer(tmp_path).restore().step == 10


def test_list_includes_the_save_in_flight_and_names_what_it_cannot_read(tmp_path):
    checkpointer = tk.Checkpointer(tmp_path / "run")
    assert checkpointer.list() == []
    for step in (1, 2):
        checkpointer.save(step, {"loss": step / 2})
    first, second = checkpointer.list()
    assert (first.step, first.metrics) == (1, {"loss": 0.5})
    assert second.path == str(path(tmp_path / "run", 2))
    truncate(Path(first.path))
    with pytest.warns(tk.TensorkeepWarning, match="not listed: .*00000001"):
        assert checkpointer.list() == [second]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_the_last_finite_checkpoint_stays(tmp_path, dtype, value):
    model = nn.Linear(3, 3, dtype=dtype)
    model.register_buffer("mask", torch.tensor([-math.inf, 0]))
    nn.init.constant_(model.weight, -torch.finfo(dtype).max)
    checkpointer = tk.Checkpointer(tmp_path, keep_last=2, background=False)
    for step in (1, 2):
        checkpointer.save(step, model=model)
    model.weight.data[2, 1] = value
    for step in (3, 4, 5):
        with pytest.warns(tk.TensorkeepWarning, match=r"^'model\.weight' held NaN"):
            checkpointer.save(step, model=model)
    assert steps(tmp_path) == [2, 4, 5]
    with pytest.warns(tk.TensorkeepWarning, match=r"not finite.*restore\(step=2\)"):
        assert tk.Checkpointer(tmp_path).restore(model=model).step == 5
    checkpointer.restore(2, model=model)
    for step in (3, 4):
        checkpointer.save(step, model=model)
    assert steps(tmp_path) == [3, 4]


def test_the_last_finite_one_is_verified_too(tmp_path):
    with tk.Checkpointer(tmp_path, keep_last=None) as checkpointer:
        checkpointer.save(1, x=MARK)
        with pytest.warns(tk.TensorkeepWarning, match="'loss' is NaN"):
            checkpointer.save(2, {"loss": math.nan})
    flip(path(tmp_path, 1))
    checkpointer = tk.Checkpointer(tmp_path, keep_last=1, background=False)
    with pytest.warns(tk.TensorkeepWarning, match="held NaN"):
        checkpointer.save(3, model={"w": torch.tensor([math.nan])})
    assert steps(tmp_path) == [1, 2, 3]


def test_a_best_one_that_diverged_does_not_replace_the_last_finite_one(tmp_path):
    options = {"keep_last": 0, "keep_best": 1, "metric": "loss", "background": False}
    checkpointer = tk.Checkpointer(tmp_path, **options)
    with pytest.warns(tk.TensorkeepWarning, match="held NaN"):
        checkpointer.save(1, {"loss": 0.1}, model={"w": torch.tensor([math.nan])})
    for step in (2, 3):
        checkpointer.save(step, {"loss": 0.5}, model={"w": torch.ones(1)})
    assert steps(tmp_path) == [1, 3]


@pytest.mark.parametrize("metric", [None, "loss"])
def test_so_does_the_last_one_with_a_finite_metric_across_restarts(tmp_path, metric):
    def save(step, loss):
        with tk.Checkpointer(tmp_path, keep_last=1, metric=metric) as checkpointer:
            checkpointer.save(step, {"loss": loss, "best": math.inf})

    save(1, 0.5)
    for step in (2, 3):
        with pytest.warns(tk.TensorkeepWarning, match=f"'loss' is NaN at step {step}"):
            save(step, math.nan)
    assert steps(tmp_path) == [1, 3]
    save(4, 0.4)
    assert steps(tmp_path) == [4]


@pytest.mark.parametrize(
    "view", [lambda x: x.expand(1 << 20, -1), lambda x: x.unfold(0, len(x) // 2, 1)]
)
def test_a_view_that_repeats_its_values_is_saved_and_checked(tmp_path, view):
    values = torch.ones(1 << 17)
    checkpointer = tk.Checkpointer(tmp_path, background=False)
    checkpointer.save(1, data={"windows": view(values)})
    restored = checkpointer.restore().values["data"]["windows"]
    assert (restored.shape, restored.stride()) == (view(values).shape, view(values).stride())
    values[-1] = math.nan
    with pytest.warns(tk.TensorkeepWarning, match=r"^'data\.windows' held NaN"):
        checkpointer.save(2, data={"windows": view(values)})


def test_an_infinity_right_after_a_restart_is_no_mask(tmp_path):
    tk.Checkpointer(tmp_path, background=False).save(1, model={"w": torch.ones(2)})
    with pytest.warns(tk.TensorkeepWarning, match="held NaN or infinity"):
        tk.Checkpointer(tmp_path, background=False).save(2, model={"w": torch.ones(2) / 0})


def test_a_background_save_warns_at_the_next_call(tmp_path):
    checkpointer = tk.Checkpointer(tmp_path)
    checkpointer.save(1, model={"w": torch.tensor(math.nan)}, losses=torch.tensor(math.nan))
    with pytest.warns(tk.TensorkeepWarning, match=r"^'model\.w' held NaN") as caught:
        checkpointer.wait()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("keeps_all", [False, True])
def test_a_save_touches_no_more_files_when_more_are_kept(tmp_path, monkeypatch, keeps_all):
    def calls(kept):
        folder, made = tmp_path / str(kept), []
        checkpointer = saving(folder, *range(kept + 2), keep_last=None if keeps_all else kept)
        with monkeypatch.context() as patch, checkpointer:
            for name in ("stat", "lstat", "open", "listdir"):
                real = getattr(os, name)
                patch.setattr(os, name, lambda *a, r=real, **k: made.append(r) or r(*a, **k))
            checkpointer.save(1000, x=MARK)
        return len(made)

    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(Version, "seconds_to_settle", 0)
    assert calls(40) == calls(6) > 0


def test_a_checkpoint_that_cannot_be_deleted_goes_later(tmp_path, monkeypatch):
    def in_use(file):
        raise PermissionError(errno.EACCES, "It is being used by another process", file)

    checkpointer = saving(tmp_path, 1, keep_last=1, background=False)
    with monkeypatch.context() as patch:
        patch.setattr(system, "unlink", in_use)
        with pytest.warns(tk.TensorkeepWarning, match=r"1\.pt could not be deleted \(It is being"):
            checkpointer.save(2)
    assert steps(tmp_path) == [1, 2]
    checkpointer.save(3)
    assert steps(tmp_path) == [3]


@pytest.mark.parametrize("moment", ["header", "verify_share", "restore"])
def test_a_trainer_prunes_what_was_about_to_be_restored(tmp_path, monkeypatch, moment):
    trainer, real = saving(tmp_path, 1, keep_last=1, background=False), getattr(FileStore, moment)

    def overtaken(*args, **options):
        monkeypatch.setattr(FileStore, moment, real)
        trainer.save(2)
        return real(*args, **options)

    monkeypatch.setattr(FileStore, moment, overtaken)
    assert tk.Checkpointer(tmp_path).restore().step == 2


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_of_a_run_is_restored_in_place(tmp_path, kind):
    saving(tmp_path / "run", 10, 20, -10, 15)
    checkpointer = tk.Checkpointer(shutil.make_archive(tmp_path / "all", kind, tmp_path / "run"))
    assert [each.step for each in checkpointer.list()] == [10, 20, 15]
    assert torch.equal(checkpointer.restore().values["x"], MARK)
    with pytest.raises(tk.UsageError, match="can only be restored from"):
        checkpointer.save(16)
