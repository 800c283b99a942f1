"""One flipped bit or lost sector costs nothing, wherever it is and whoever reads."""

import errno
import io
import os
import random
import re
import shlex
import shutil

import pytest
import torch

import tensorkeep as tk
from tensorkeep.cli.main import main
from tensorkeep.files import system
from tests.formats.tka import handmade
from tests.formats.tka.decoder import Decoder
from tests.formats.tka.runs import contents, snapshot, write_run

SECTOR, GROUP = 4096, 10 << 20


@pytest.fixture(params=["flipped", "zeroed", "garbage", "unreadable"])
def spoil(request, monkeypatch):
    """Puts sound bytes at a path, with damage at an offset. Says whether they are now damaged."""
    bad, read_at = {}, system.read_at

    def failing(fd, out, offset):
        seen = os.fstat(fd)
        at = bad.get((seen.st_ino, seen.st_mtime_ns))
        if at is not None and offset - SECTOR < at < offset + len(out):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read_at(fd, out, offset)

    def write(path, sound, at):
        data, size = bytearray(sound), min(SECTOR, len(sound) - at)
        if request.param == "flipped":
            data[at] ^= 1 << at % 8
        elif request.param != "unreadable":
            noise = random.Random(at).randbytes(size)
            data[at : at + size] = bytes(size) if request.param == "zeroed" else noise
        path.write_bytes(data)
        if request.param == "unreadable":
            os.utime(path, ns=(0, 0))  # which tells it from a later file with this inode
            bad.clear()
            bad[path.stat().st_ino, 0] = at - at % SECTOR
        return data != sound or request.param == "unreadable"

    monkeypatch.setattr(system, "read_at", failing)
    return write


def landmarks(data):
    """The first byte, the last, and the head and the end of the last frame of each kind."""
    spans = {kind: (offset, offset + length - 1) for kind, offset, length in Decoder(data).frames()}
    return sorted({0, *(at for span in spans.values() for at in span)})


def follow_advice(report):
    """Run the command that it prints, and give the file that this writes."""
    (command,) = set(re.findall(r"`tensorkeep (archive .*)`", str(report)))
    words = shlex.split(command)
    assert main(words) == 0
    return words[-1]


def test_damage_anywhere_costs_nothing(spoil, tmp_path, out):
    run, tka = write_run(tmp_path / "run", 1, (64, 128)), tmp_path / "no suffix"
    tk.archive(run, tka)
    tk.archive(write_run(run, 1, (64, 128), first=1), tka, add=True)
    sound, want = tka.read_bytes(), contents(run)
    (more := tmp_path / "more").mkdir()
    (more / "new").write_text("new")
    for at in landmarks(sound):
        is_damaged = spoil(tka, sound, at)
        assert tk.extract(tka, out, force=True).complete, at
        assert contents(out) == want
        for name in ("checkpoint-50/optimizer.pt", "checkpoint-100/optimizer.pt"):
            assert torch.equal(tk.load(tka / name)["v"], torch.load(run / name)["v"])
        verdict = tk.verify(tka)
        assert [each.file for each in verdict.files if not each.ok] == [str(tka)] * is_damaged
        assert ("tensorkeep archive" in str(verdict)) == is_damaged
        assert tk.archive(more, tka, add=True).complete
        assert tk.verify(tka).ok, at


@pytest.mark.parametrize("size", [0, 10, 5000])
def test_a_tiny_archive_heals_too(size, spoil, tmp_path, tka, out):
    (run := tmp_path / "run").mkdir()
    (run / "file").write_bytes(random.Random(0).randbytes(size))
    tk.archive(run, tka)
    sound = tka.read_bytes()
    for at in range(0, len(sound), 1500):
        spoil(tka, sound, at)
        assert tk.extract(tka, out, force=True).complete
        assert contents(out) == contents(run)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two groups, of which the first was begun by one call and finished by `add`."""
    top = tmp_path_factory.mktemp("large")
    (run := top / "run").mkdir()
    for name, size in (("a", 7 << 20), ("b", 4 << 20), ("c", 1 << 20)):
        (run / name).write_bytes(random.Random(name).randbytes(size))
        tk.archive(run, top / "run.tka", add=True)
    return (top / "run.tka").read_bytes(), contents(run)


def test_parity_takes_under_one_per_cent(large):
    data, files = large
    assert len(data) < 1.008 * sum(map(len, files.values()))


def test_the_page_says_how_to_heal(large):
    data, _ = large
    for at in (5, GROUP + 70_000):
        assert Decoder(data).healed(data[:at] + bytes(SECTOR) + data[at + SECTOR :]) == data


def test_damage_where_groups_and_their_parity_meet(large, spoil, tka, out):
    sound, want = large
    first, _ = (offset for kind, offset, _ in Decoder(sound).frames() if kind == "R")
    for at in (GROUP - 100, first - 100):
        spoil(tka, sound, at)
        assert tk.extract(tka, out, force=True).complete
        assert contents(out) == want


def test_a_long_hole_heals_in_an_archive_that_has_also_lost_its_end(large, out):
    sound, want = large
    data = sound[:99_999] + bytes(60 << 10) + sound[99_999 + (60 << 10) : -200_000]
    assert list(tk.extract(io.BytesIO(data), out).lost) == ["c"]
    assert contents(out) == {name: want[name] for name in "ab"}


@pytest.mark.parametrize("name", ["run.tka", "-it's; a $run"])
def test_the_advice_gives_a_sound_copy(name, spoil, run, out, tmp_path, monkeypatch):
    (run / "latest").symlink_to("checkpoint-150")
    (run / "empty").mkdir(0o750)
    monkeypatch.chdir(tmp_path)
    tk.archive(run, name)
    spoil(tmp_path / name, (tmp_path / name).read_bytes(), 100_000)
    assert "parity has healed" in str(tk.extract(name, out))
    verdict = tk.verify(name)
    assert "parity has healed" in str(verdict)
    copy = follow_advice(verdict)
    assert tk.verify(copy).ok
    shutil.rmtree(out)
    tk.extract(copy, out)
    assert snapshot(out) == snapshot(run)


def test_the_advice_also_works_without_parity(tka):
    data = handmade.FIXTURE.read_bytes()
    tka.write_bytes(data[:50] + b"\xff\x00" + data[52:])  # in the first listing
    assert tk.verify(follow_advice(tk.verify(tka))).ok


def test_no_copy_is_made_of_an_archive_that_has_lost_a_file(run, tka, out):
    tk.archive(run, tka)
    sound = tka.read_bytes()
    for data in (sound[:-50_000], sound[:100_000] + bytes(50_000) + sound[150_000:]):
        tka.write_bytes(data)
        with pytest.raises(tk.CorruptError, match="tensorkeep extract"):
            tk.archive(tka, out)
        assert not out.exists()


def test_adding_to_an_archive_without_parity_protects_its_old_files(run, tka, out):
    shutil.copy(handmade.FIXTURE, tka)
    tk.extract(tka, out)
    want = contents(out) | contents(run)
    tk.archive(run, tka, add=True)
    data = tka.read_bytes()
    tka.write_bytes(data[:20_000] + bytes(SECTOR) + data[20_000 + SECTOR :])
    assert tk.extract(tka, out, force=True).complete
    assert contents(out) == want
