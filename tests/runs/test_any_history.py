"""No command takes away the last step that can be resumed, whatever has happened to the run.

The judge is stock: a step can be resumed if each of its files loads as its trainer wrote it.
"""

import io
import json
import os
import random
import shutil
import struct
import tempfile
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from safetensors.torch import load

import tensorkeep as tk
from tests.runs.writers import Training

# How the names of a step's files end, in the order in which its trainer writes them.
ORDER = {
    "trainer": "config.json safetensors args.bin optimizer.pt scheduler.pt .pth state.json",
    "accelerate": "safetensors optimizer.bin _0.pkl",
    "accelerate_ranks": "_1.pkl safetensors optimizer.bin scheduler.bin _0.pkl",
    "lightning": ".ckpt",
    "checkpointer": ".pt",
    "deepspeed": "model_states.pt optim_states.pt latest",
    "megatron": "distrib_optim.pt model_optim_rng.pt .txt",
    "verl": "model_world_size_1_rank_0.pt optim_world_size_1_rank_0.pt _0.pt data.pt .txt",
    "dcp": ".distcp .metadata",
    "folder": "model.pt optimizer.pt meta.json",
    "loose": ".pt",
}
POINTERS = ("latest", "latest_checkpointed_iteration.txt")
NOT_MISSED = ("config.json", "training_args.bin", "rng_state.pth", "random_states_1.pkl")
counts = st.integers(0, 3)
picks = st.integers(0, 7)


@dataclass(frozen=True)
class Save:
    """What one save writes, by paths from the top of the run."""

    step: Path
    files: dict  # in order
    values: dict  # of those in the step, by their paths from there


@cache
def save_of(kind, number, diverged):
    training = Training(width=16)
    for _ in range(number - 1):
        training.advance()

    def turn(path):
        return next(at for at, end in enumerate(ORDER[kind].split()) if path.name.endswith(end))

    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch)
        step = getattr(training, kind)(run, number, float("nan") if diverged else None)
        files = {path.relative_to(run): path.read_bytes() for path in sorted(below(run), key=turn)}
        values = {path.relative_to(step): by_stock(path) for path in below(step)}
        return Save(step.relative_to(run), files, values)


def below(path):
    return [path] if path.is_file() else sorted(each for each in path.rglob("*") if each.is_file())


def by_stock(file):
    """A form of its values that `==` compares bit by bit."""
    return loaded(file.suffix, file.read_bytes())


@cache
def loaded(suffix, data):
    if suffix in ("", ".distcp"):  # DCP's, which a command leaves alone or writes anew
        return data
    if suffix == ".json":
        return json.loads(data)
    return plain(load(data) if suffix == ".safetensors" else torch.load(io.BytesIO(data)))


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.float().numpy().tobytes()
    return value


def change_a_value(file):
    """Only where a checksum covers it: nobody can tell a changed byte of safetensors."""
    if not zipfile.is_zipfile(file):
        return
    with zipfile.ZipFile(file) as archive:
        start = max(archive.infolist(), key=lambda record: record.file_size).header_offset
    data = bytearray(file.read_bytes())
    data[start + 30 + sum(struct.unpack_from("<HH", data, start + 26))] = 0x5A
    file.write_bytes(data)


class Job(RuleBasedStateMachine):
    """A job that always goes on from its last good step, and a user who frees the disk."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.root = Path(tempfile.mkdtemp())
        self.run = self.root / "run"
        self.run.mkdir()
        self.numbers = {}  # of the state that was put at each place
        self.number, self.is_diverged = 0, False
        self.is_tampered_with = False  # other than by the job

    def teardown(self):
        shutil.rmtree(self.root)

    def can_resume(self, place):
        number = self.numbers[place]
        for pointer in (self.run / name for name in POINTERS if name.endswith(self.last_file)):
            text = pointer.read_text() if pointer.exists() else "0"
            if int(text.removeprefix("global_step")) < number:
                return False
        try:
            files = ((self.run / place / path, v) for path, v in self.good(number).values.items())
            return all(by_stock(file) == value for file, value in files)
        except Exception:
            return False

    @property
    def last_file(self):
        return ORDER[self.kind].split()[-1]

    def good(self, number):
        return save_of(self.kind, number, False)

    def last_resumable(self):
        places = sorted(self.numbers, key=self.numbers.get, reverse=True)
        return next((self.numbers[place] for place in places if self.can_resume(place)), 0)

    def pick(self, at):
        """Mostly one of the newest."""
        there = [place for place in self.numbers if (self.run / place).exists()]
        return sorted(there, key=self.numbers.get, reverse=True)[at // 2 % len(there)]

    def has_steps(self):
        return any((self.run / place).exists() for place in self.numbers)

    # The job

    def write(self, distance, whole=None, part=0):
        self.number += distance
        save = save_of(self.kind, self.number, self.is_diverged)
        files = list(save.files.items())
        if whole is not None:
            *files, (path, data) = files[: whole % len(files) + 1]
            # These two get their names only once they are whole, and a pointer is one write.
            if part and self.kind != "checkpointer" and path.name not in (".metadata", *POINTERS):
                files.append((path, data[: len(data) * (part - 1) // 3]))
        self.is_tampered_with |= (self.run / save.step).exists()
        self.numbers[save.step] = self.number
        for path, data in files:
            (self.run / path).parent.mkdir(parents=True, exist_ok=True)
            (self.run / path).write_bytes(data)

    @initialize(count=counts)
    def begin(self, count):
        for _ in range(count):
            self.write(3)

    @rule(distance=st.integers(1, 3))
    def save(self, distance):
        self.write(distance)

    @rule(distance=st.integers(1, 3), whole=picks, part=counts)
    def cut_a_save_short(self, distance, whole, part):
        self.write(distance, whole, part)
        self.restart()

    @rule()
    def diverge(self):
        self.is_diverged = True
        self.write(1)

    @rule()
    def restart(self):
        self.number, self.is_diverged = self.last_resumable(), False
        if self.number and self.is_tampered_with:
            with suppress(tk.UsageError):  # it may ask which of two is meant
                assert tk.latest(self.run)
        elif self.number:
            assert tk.latest(self.run) == str(self.run / self.good(self.number).step)

    # The disk and the user

    @precondition(has_steps)
    @rule(step=picks, file=picks, how=st.sampled_from(["change", "truncate", "lose"]))
    def damage(self, step, file, how):
        self.is_tampered_with = True
        if not (files := below(self.run / self.pick(step))):
            return
        path = files[file % len(files)]
        if how == "change":
            change_a_value(path)
        elif how == "truncate":
            os.truncate(path, path.stat().st_size // 2)
        elif path.name not in NOT_MISSED:
            path.unlink()

    @rule(luck=picks)
    def copy_the_run(self, luck):
        """As a download does, which leaves the times in any order."""
        shutil.copytree(self.run.rename(old := self.root / "old"), self.run)
        shutil.rmtree(old)
        chance = random.Random(luck)
        for path in sorted(self.run.rglob("*")):
            os.utime(path, (chance.randrange(10**9, 2 * 10**9),) * 2)

    @precondition(has_steps)
    @rule(step=picks, name=st.sampled_from(["best", "last", "backup", "a later step"]))
    def copy_a_step(self, step, name):
        source = self.pick(step)
        target = source.with_stem(f"{source.stem}-backup" if name == "backup" else name)
        if name == "a later step":
            target = self.good(60).step
        if not (self.run / target).exists():
            copy = shutil.copytree if (self.run / source).is_dir() else shutil.copy
            copy(self.run / source, self.run / target)
            self.numbers[target], self.is_tampered_with = self.numbers[source], True

    # The commands

    def free(self, command, *arguments, **options):
        before = self.last_resumable()
        with suppress(tk.UsageError):  # a run of only half a step may have none to prune
            command(self.run, *arguments, **options)
        assert self.last_resumable() == before

    @precondition(has_steps)
    @rule(last=counts, every=st.none() | st.integers(2, 4), optimizer=st.none() | counts)
    def prune(self, last, every, optimizer):
        self.free(tk.prune, keep_last=last, keep_every=every, keep_optimizer=optimizer, force=True)

    @precondition(has_steps)
    @rule(count=counts)
    def prune_optimizers(self, count):
        self.free(tk.prune, keep_optimizer=count, force=True)

    @precondition(has_steps)
    @rule(options=st.sampled_from([{"drop_optimizer": True}, {"dtype": "bfloat16"}]))
    def shrink(self, options):
        self.free(tk.shrink_in_place, keep_newest=True, force=True, **options)

    @precondition(has_steps)
    @rule(last=st.integers(1, 2))
    def archive(self, last):
        before = {file: file.read_bytes() for file in below(self.run)}
        self.free(tk.archive, archive := self.root / "old.tka", remove=True, keep_last=last)
        if gone := {file: data for file, data in before.items() if not file.exists()}:
            tk.extract(archive, out := self.root / "out")
            assert {f: (out / f.relative_to(self.run)).read_bytes() for f in gone} == gone
            shutil.rmtree(out)
        archive.unlink(missing_ok=True)

    @invariant()
    def the_harshest_prune_would_spare_it(self):
        if number := self.last_resumable():
            planned = tk.prune(self.run, keep_last=0, keep_optimizer=0, dry_run=True).steps
            going = {Path(step.path) for step in planned if step.action != "keep"}
            same = (place for place, each in self.numbers.items() if each == number)
            assert any(self.can_resume(each) and self.run / each not in going for each in same)


@pytest.mark.parametrize("examples", [3, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ORDER)
def test_no_command_takes_away_the_last_step_that_can_be_resumed(kind, examples, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    limits = settings(max_examples=examples, stateful_step_count=16)
    run_state_machine_as_test(seed(kind)(lambda: Job(kind)), settings=limits)


@pytest.mark.parametrize("kind", ORDER)
def test_the_judge_sees_what_a_command_takes(kind):
    """So that the test above does not pass because nothing ever happens, or nothing counts."""
    job = Job(kind)
    job.begin(3)
    assert list(map(job.can_resume, job.numbers)) == [True, True, True]
    job.archive(2)
    job.prune_optimizers(1)
    assert list(map(job.can_resume, job.numbers)) == [False, False, True]
    job.teardown()
