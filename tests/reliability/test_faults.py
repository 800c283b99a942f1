"""Whatever fails, and whenever, the destination is all old or all new and nothing leaks."""

import _thread
import contextlib
import gc
import io
import itertools
import os
import random
import shutil
import signal
import sys
import time
import warnings
from collections import Counter

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import output
from tests.reliability.faults import FAULTS, PowerCuts, Saboteur
from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read /proc")


def state(version):
    return {name: torch.full((4000,), float(version))[:2000] for name in "abc"}


def version_of(place):
    """1 or 2, if the checkpoint is whole and all of one version."""
    loaded = tk.load(place)
    assert sorted(loaded) == ["a", "b", "c"]
    (value,) = torch.cat(list(loaded.values())).unique().tolist()
    return value


class Save:
    def old(self, folder):
        tk.save(state(1), folder / "model.pt")

    def new(self, folder):
        tk.save(state(2), folder / "model.pt")

    def version(self, folder):
        return version_of(folder / "model.pt")


class ShrinkInPlace:
    def old(self, folder):
        torch.save(state(1), folder / "model.pt")

    def new(self, folder):
        tk.shrink(folder / "model.pt", folder / "model.pt")

    def version(self, folder):
        assert version_of(folder / "model.pt") == 1
        return 1 if (folder / "model.pt").stat().st_size > 48_000 else 2


class ShardedConvert:
    def old(self, folder):
        for version in (1, 2):
            tk.save(state(version), folder / f"{version}.pt")
        (folder / "out").mkdir()
        self.new(folder, 1)

    def new(self, folder, version=2):
        target = folder / "out" / "model.safetensors"
        tk.convert(folder / f"{version}.pt", target, max_shard_size=9000, force=True)

    def version(self, folder):
        return version_of(folder / "out")


class CheckpointerCycle:
    def old(self, folder):
        self.new(folder, 1)

    def new(self, folder, version=2):
        with tk.Checkpointer(folder, keep_last=1) as checkpointer:
            checkpointer.save(version, tensors=state(version))

    def version(self, folder):
        record = tk.Checkpointer(folder).restore()
        assert version_of(io.BytesIO(tk.dumps(record.values["tensors"]))) == record.step
        return record.step


class ArchiveAndRemove:
    """At any moment, each checkpoint is in the run's folder or in its archive."""

    def old(self, folder):
        (folder / "run").mkdir()
        tk.save(state(1), folder / "run" / "1.pt")
        tk.archive(folder / "run", folder / "run.tka", remove=True)
        tk.save(state(2), folder / "run" / "2.pt")

    def new(self, folder):
        tk.archive(folder / "run", folder / "run.tka", add=True, remove=True)

    def version(self, folder):
        assert version_of(folder / "run.tka" / "1.pt") == 1
        try:
            return version_of(folder / "run.tka" / "2.pt")
        except FileNotFoundError:
            assert version_of(folder / "run" / "2.pt") == 2
            return 1


class Extract:
    def old(self, folder):
        (folder / "run").mkdir()
        tk.save(state(2), folder / "run" / "model.pt")
        tk.archive(folder / "run", folder / "run.tka")
        tk.save(state(1), folder / "run" / "model.pt")

    def new(self, folder):
        assert tk.extract(folder / "run.tka", folder / "run", force=True).complete

    def version(self, folder):
        return version_of(folder / "run" / "model.pt")


JOBS = [
    ArchiveAndRemove(),
    Extract(),
    Save(),
    ShrinkInPlace(),
    ShardedConvert(),
    CheckpointerCycle(),
]
each_job = pytest.mark.parametrize("job", JOBS, ids=lambda job: type(job).__name__)


@pytest.fixture(autouse=True)
def small_buffers_and_no_waiting(monkeypatch):
    monkeypatch.setattr(output, "_BUFFER", 4096)  # many writes, from the second thread
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def in_use():
    return len(os.listdir("/proc/self/fd")), _thread._count()


def litter(folder):
    return [path.name for path in folder.rglob("*.tmp")]


@each_job
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("persistent", [False, True], ids=["once", "persistently"])
def test_each_operation_fails_in_turn(job, fault, persistent, tmp_path, record_property):
    (template := tmp_path / "template").mkdir()
    job.old(template)
    gc.collect()
    before = in_use()
    for at in itertools.count(1):
        folder = shutil.copytree(template, tmp_path / "work")
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
            warnings.simplefilter("ignore", tk.TensorkeepWarning)
            saboteur, succeeded = Saboteur(patch, fault, at, persistent), False
            with contextlib.suppress(OSError, KeyboardInterrupt):
                job.new(folder)
                succeeded = True
        where = f"operation {at}: {saboteur.struck[:3]}"
        assert succeeded or fault != "short", where
        assert job.version(folder) in ((2,) if succeeded else (1, 2)), where
        assert in_use() == before, where
        assert "unlink" in saboteur.struck or not litter(folder), where
        shutil.rmtree(folder)
        if not saboteur.struck:
            break
    assert at > 10
    record_property("faults", at - 1)


@each_job
def test_power_is_cut_after_each_operation(job, tmp_path, record_property):
    (folder := tmp_path / "live").mkdir()
    job.old(folder)
    survivors = []
    with pytest.MonkeyPatch.context() as patch:
        cuts = PowerCuts(patch, folder, survivors.append)
        job.new(folder)
    cuts.close()
    versions = []
    for number, files in enumerate([*survivors, cuts.certain()]):
        for name, content in files.items():
            (path := tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        versions.append(job.version(tmp_path / str(number)))
    assert (versions[0], versions[-1]) == (1, 2)
    record_property("cuts", len(versions))


def test_the_power_cut_would_notice_a_missing_sync(tmp_path):
    Save().old(tmp_path)
    survivors = []
    with pytest.MonkeyPatch.context() as patch:
        cuts = PowerCuts(patch, tmp_path, survivors.append)
        tk.save(state(2), tmp_path / "model.pt", durable=False)
    cuts.close()
    assert {"model.pt": b""} in survivors


def kill_writers(count, folder):
    path, chance, mid_write = os.path.join(folder, "model.pt"), random.Random(0), 0
    tensors = [torch.from_numpy(np.full(4_000_000, value, np.int32)) for value in range(2)]
    tk.save(tensors[0], path)
    for _ in range(count):
        if (writer := os.fork()) == 0:
            for tensor in itertools.cycle(tensors):
                tk.save(tensor, path)
        time.sleep(chance.uniform(0.005, 0.12))
        os.kill(writer, signal.SIGKILL)
        os.waitpid(writer, 0)
        values = tk.load(path, framework="numpy")
        assert len(values) == 4_000_000
        assert values.min() == values.max()
        left = Counter(os.path.splitext(name)[1] for name in os.listdir(folder))
        assert left <= Counter([".pt", ".tmp", ".lock"])
        mid_write += left[".tmp"]
    tk.save(tensors[0], path)
    assert os.listdir(folder) == ["model.pt"]
    print(mid_write)


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_real_writers_are_killed(count, tmp_path, record_property):
    code = f"import sys, {__name__} as tests; tests.kill_writers({count}, sys.argv[1])"
    mid_write = int(run_python(code, tmp_path))
    assert mid_write > 0
    record_property("kills", count)
    record_property("kills in the middle of a write", mid_write)
