"""Replacing a set of shards, with each write, sync and rename failing in turn."""

import errno
import itertools
import os
import shutil

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import system
from tensorkeep.tools.write.shards import parse_size

OPERATIONS = ("write", "sync", "sync_folder", "replace")
ONE, TWO, THREE = 1200, 800, 400  # shard sizes, by the number of files that they give


@pytest.fixture
def sources(tmp_path):
    for name, value in (("old", 1.0), ("new", 2.0)):
        torch.save({f"w{n}": torch.full((100,), value) for n in range(3)}, tmp_path / name)
    return tmp_path / "old", tmp_path / "new"


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()} if folder.exists() else None


def values(folder):
    return [float(tensor[0]) for tensor in tk.load(folder).values()]


@pytest.mark.parametrize(
    ("failure", "persistent"),
    [
        (OSError(errno.ENOSPC, "full"), True),
        (OSError(errno.EIO, "lost"), False),
        (KeyboardInterrupt(), False),
    ],
)
@pytest.mark.parametrize(
    ("before", "after"), [(None, TWO), (TWO, TWO), (THREE, TWO), (ONE, TWO), (TWO, ONE)]
)
def test_a_failure_leaves_the_old_or_the_new_and_no_litter(
    sources, tmp_path, monkeypatch, before, after, failure, persistent
):
    folder, calls, first_to_fail = tmp_path / "hub" / "model", 0, None

    def failing(name):
        real = getattr(system, name) if "sync" not in name else lambda _: None

        def operation(*args):
            nonlocal calls
            calls += 1
            if first_to_fail and (calls == first_to_fail or (persistent and calls > first_to_fail)):
                raise failure
            return real(*args)

        return operation

    for name in OPERATIONS:
        monkeypatch.setattr(system, name, failing(name))
    outcomes = set()
    for number in itertools.count(1):
        first_to_fail = None
        shutil.rmtree(folder.parent, ignore_errors=True)
        if before:
            tk.convert(sources[0], folder, max_shard_size=before)
        old, calls, first_to_fail = snapshot(folder), 0, number
        try:
            tk.convert(sources[1], folder, max_shard_size=after, force=True)
        except type(failure):
            if snapshot(folder) == old:
                outcomes.add("old")
                continue
        assert values(folder) == [2.0] * 3
        assert len(snapshot(folder)) == (1 if after == ONE else 3)
        outcomes.add("new")
        if calls < number:
            break
    assert outcomes == {"old", "new"}


def test_a_replaced_set_gets_the_usual_names_and_spares_other_files(sources, tmp_path):
    tk.convert(sources[1], tmp_path / "fresh", max_shard_size=TWO)
    tk.convert(sources[0], tmp_path / "used", max_shard_size=TWO)
    (tmp_path / "used" / "config.json").write_bytes(b"{}")
    with pytest.raises(tk.UsageError, match="--force"):
        tk.convert(sources[1], tmp_path / "used", max_shard_size=THREE)
    report = tk.convert(sources[1], tmp_path / "used", max_shard_size=TWO, force=True)
    assert snapshot(tmp_path / "used") == snapshot(tmp_path / "fresh") | {"config.json": b"{}"}
    assert all(map(os.path.exists, report.files))


def test_a_folder_can_be_sharded_anew_from_itself(sources, tmp_path):
    tk.convert(sources[0], tmp_path / "hub", max_shard_size=TWO)
    tk.convert(tmp_path / "hub", tmp_path / "hub", max_shard_size=THREE, force=True)
    assert (values(tmp_path / "hub"), len(snapshot(tmp_path / "hub"))) == ([1.0] * 3, 4)


def test_shards_go_beside_a_bare_file_name(sources, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tk.convert(sources[0], "weights.safetensors", max_shard_size=TWO)
    assert values("weights.safetensors.index.json") == [1.0] * 3


def test_shards_are_replaced_at_a_url(sources, tmp_path):
    url = f"memory://{tmp_path.name}/hub/"
    for source in sources:
        tk.convert(source, url, max_shard_size=TWO, force=True)
    assert values(url) == [2.0] * 3


@pytest.mark.parametrize(
    ("text", "size"),
    [(7, 7), ("5GB", 5 * 10**9), ("1.5 kb", 1500), ("2MiB", 2 << 20), ("3M", 3 * 10**6)],
)
def test_sizes(text, size):
    assert parse_size(text) == size
