"""A large save takes the faster of the page cache and direct I/O. All clocks here are fake."""

import errno
import os
import sys

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import sinks, system, threads
from tensorkeep.files.sinks import CACHED_BLOCK, DIRECT_BLOCK, PathChooser

GIB = 1 << 30


def steady(rate):
    return lambda _: rate


def seconds_for(size, cached, direct):
    """`cached` and `direct` give a rate in GB/s for the bytes written so far."""
    chooser, done, total = PathChooser(size), 0, 0.0
    while done < size:
        is_direct = chooser.is_direct
        block = DIRECT_BLOCK if is_direct else CACHED_BLOCK
        seconds = block / (direct if is_direct else cached)(done) / 1e9
        chooser.observe(is_direct, block, seconds)
        done, total = done + block, total + seconds
    return total


@pytest.mark.parametrize("cached", [0.2, 0.5, 1, 2, 4])
@pytest.mark.parametrize("direct", [0.1, 0.5, 1, 3.5])
@pytest.mark.parametrize("size", [GIB, 10 * GIB])
def test_no_regime_loses_more_than_one_trial(size, cached, direct):
    taken = seconds_for(size, steady(cached), steady(direct))
    trial = sinks.WINDOW / direct / 1e9
    assert taken <= 1.05 * size / cached / 1e9 + trial
    if cached <= 1 and direct >= 2 * cached:
        assert taken <= 1.4 * size / direct / 1e9


def test_a_fast_page_cache_is_never_left():
    assert seconds_for(GIB, steady(4), None) == pytest.approx(GIB / 4e9)


def test_it_follows_rates_that_change():
    def falls(rate, to):
        return lambda done: rate if done < GIB / 4 else to

    assert seconds_for(GIB, falls(4, 0.5), steady(3.5)) < 0.4  # fresh pages run out
    assert seconds_for(GIB, steady(1), falls(3, 0.1)) < 1.15  # the disk's burst ends
    assert seconds_for(GIB, lambda done: 4 if done else 0.02, steady(1)) < 0.5  # one hiccup


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("refuses", [False, True])
def test_the_file_is_the_same_however_often_the_path_changes(tmp_path, monkeypatch, cores, refuses):
    settings = {"LEAST_FILE": 0, "DIRECT_BLOCK": 2 << 20, "WINDOW": 2 << 20, "FIRST_WAIT": 0}
    for name, value in settings.items():
        monkeypatch.setattr(sinks, name, value)
    now, is_direct, paths = 0.0, False, []

    def bypass_cache(_, on):
        nonlocal is_direct
        is_direct = on
        return on

    def write(fd, data):
        nonlocal now
        if is_direct and refuses:
            raise OSError(errno.EINVAL, "no direct I/O")
        if is_direct:
            assert not len(data) % 4096
            assert not os.lseek(fd, 0, os.SEEK_CUR) % 4096
        now += len(data) / (1e7 if is_direct and len(paths) < 12 else 1e6)
        paths.append("d" if is_direct else "c")
        return os.write(fd, data)

    monkeypatch.setattr(PathChooser, "_is_worth_a_trial", lambda *_: True)
    monkeypatch.setattr(sinks, "perf_counter", lambda: now)
    monkeypatch.setattr(threads, "cores", lambda: cores)
    monkeypatch.setattr(system, "preallocate", lambda *_: True)
    monkeypatch.setattr(system, "bypass_cache", bypass_cache)
    monkeypatch.setattr(system, "write", write)
    state = {"w": torch.arange(10_000_001, dtype=torch.int32)}
    tk.save(state, tmp_path / "a.pt")
    assert (tmp_path / "a.pt").read_bytes() == tk.dumps(state)
    assert "d" not in paths if refuses else "".join(paths).count("dc") >= 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has direct I/O")
def test_create_writes_the_whole_pages_of_each_append_directly(tmp_path, monkeypatch):
    import fcntl

    def create(path):
        with tk.create(path) as out:
            for rows in torch.arange(9_000_003, dtype=torch.int32).split(1_500_001):
                out.append("rows", rows)
            out["last"] = torch.arange(500_000)
        return path.read_bytes()

    def write(fd, data):
        count = os.write(fd, data)
        direct.append(count if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT else 0)
        return count

    with open(tmp_path / "probe", "wb") as probe:
        if not (
            system.preallocate(probe.fileno(), 1) and system.bypass_cache(probe.fileno(), True)
        ):
            pytest.skip("this file system has no direct I/O")
    cached, direct = create(tmp_path / "cached.pt"), []
    monkeypatch.setattr(sinks, "LEAST_FILE", 0)
    monkeypatch.setattr(PathChooser, "observe", lambda self, *_: setattr(self, "is_direct", True))
    monkeypatch.setattr(system, "write", write)
    assert create(tmp_path / "direct.pt") == cached
    assert sum(direct) > 0.7 * len(cached)
