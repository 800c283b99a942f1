"""Damage that no parity heals never gives wrong bytes, and costs only what it touches.

Hostile archives do no harm.
"""

import io
import os
import random
import shutil
import stat

import pytest
import torch

import tensorkeep as tk
from tensorkeep.archiving.tka.contents import Item
from tests.formats.tka import handmade
from tests.formats.tka.decoder import Decoder
from tests.formats.tka.handmade import Handmade
from tests.formats.tka.runs import contents, write_run


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def archive_without_parity(folder, tka):
    tk.archive(folder, tka)
    tka.write_bytes(handmade.without_parity(tka.read_bytes()))


def salvage(tka, out, want):
    """The names that are lost, having checked that the rest is right and that verify agrees."""
    shutil.rmtree(out, ignore_errors=True)
    report = tk.extract(tka, out)
    assert contents(out) == {name: want[name] for name in report.files}
    verdict = tk.verify(tka)
    assert not verdict.ok
    named = {os.path.relpath(each.file, tka) for each in verdict.files if not each.ok}
    assert named - {"."} == set(report.lost)
    return report


@pytest.mark.parametrize("flips", [1, pytest.param(40, marks=pytest.mark.slow)])
def test_a_flip_in_any_frame(flips, tmp_path, tka, out, record_property):
    want = contents(run := write_run(tmp_path / "run", 2, (64, 128)))
    archive_without_parity(run, tka)
    sound, chance, losses = tka.read_bytes(), random.Random(0), set()
    frames = [("signature", 0, 8), *Decoder(sound).frames()]
    for number, (kind, offset, length) in enumerate(frames * flips):
        at = chance.randrange(length if number % 3 else min(length, 17))  # the head has 17 bytes
        tka.write_bytes(flipped(sound, offset + at, chance.randrange(8)))
        report = salvage(tka, out, want)
        assert {*report.files, *report.lost} == set(want)
        assert len(report.lost) in {"C": (1, 2), "M": (1,)}.get(kind, (0,)), kind
        losses.add(len(report.lost))
    assert losses == {0, 1, 2}
    record_property("damaged files", flips * len(frames))


def test_a_lost_end_costs_only_the_files_that_were_in_it(tmp_path, tka, out, record_property):
    want = contents(run := write_run(tmp_path / "run", 2, (64, 128)))
    archive_without_parity(run, tka)
    sound = tka.read_bytes()
    frames = list(Decoder(sound).frames())
    ends = [offset + length for kind, offset, length in frames if kind == "L"]
    cuts = [offset + length // 2 for _, offset, length in frames[2:]] + ends
    for cut in cuts:
        tka.write_bytes(sound[:cut])
        report = salvage(tka, out, want)
        assert report.complete == (cut > frames[-1][1])  # where the index is whole
        assert len(report.files) == sum(end <= cut for end in ends[1:])
        assert {*report.files, *report.lost} == set(want)
    record_property("damaged files", len(cuts))


def test_a_hole_and_a_lost_end_together(run, tka, out):
    archive_without_parity(run, tka)
    data = tka.read_bytes()
    tka.write_bytes(data[:-80_000] + bytes(4096) + data[-80_000 + 4096 : -40])
    assert list(salvage(tka, out, contents(run)).lost) == ["checkpoint-150/model.safetensors"]
    assert tk.load(tka / "checkpoint-150" / "optimizer.pt")["step"] == 3
    with pytest.raises(tk.CorruptError, match=r"model.safetensors.*tensorkeep extract"):
        tk.load(tka / "checkpoint-150" / "model.safetensors")
    with pytest.raises(tk.CorruptError, match="nothing can be added"):
        tk.archive(run, tka, add=True)


def test_a_lost_beginning(run, tka, out):
    (run / "step-0").write_bytes(random.Random(0).randbytes(5000))
    archive_without_parity(run, tka)
    tka.write_bytes(bytes(4096) + tka.read_bytes()[4096:])
    assert list(salvage(tka, out, contents(run)).lost) == ["step-0"]


def test_the_frames_of_an_archived_archive_are_not_mistaken(run, tka, out, tmp_path):
    (outer := tmp_path / "outer").mkdir()
    tk.archive(run, outer / "inner.tka")
    archive_without_parity(outer, tka)
    data = tka.read_bytes()
    chunk = next(offset for kind, offset, _ in Decoder(data).frames() if kind == "C")
    tka.write_bytes(flipped(data, chunk)[:-1])
    report = tk.extract(tka, out)
    assert (report.files, list(report.lost)) == ([], ["inner.tka"])


def test_an_earlier_version_outlives_the_loss_of_its_successor(run, tka, out):
    (run / "log").write_text("one\n")
    archive_without_parity(run, tka)
    (run / "log").write_text("one\ntwo\n")
    tk.archive(run, tka, add=True)
    data = tka.read_bytes()
    tka.write_bytes(data[: max(at for kind, at, _ in Decoder(data).frames() if kind == "C")])
    assert list(tk.extract(tka, out).lost) == ["log"]
    assert (out / "log.~1~").read_text() == "one\n"


def test_add_does_not_build_on_damage_and_mends_what_it_can(run, tka, out):
    archive_without_parity(run, tka)
    tka.write_bytes(flipped(tka.read_bytes(), 100_000))
    assert len(tk.extract(tka, out).lost) == 3
    want = contents(write_run(run, 1, first=3))
    assert tk.archive(run, tka, add=True, remove=True).backups == {}
    assert tk.extract(tka, out, force=True).complete
    assert contents(out) == want


def test_a_lost_file_does_not_replace_the_one_that_is_there(run, tka):
    archive_without_parity(run, tka)
    tka.write_bytes(flipped(tka.read_bytes(), 100_000))
    want = contents(run)
    assert tk.extract(tka, run, force=True).lost
    assert contents(run) == want


@pytest.mark.parametrize("count", [40, pytest.param(5000, marks=pytest.mark.slow)])
def test_damage_behind_right_checksums(count, tmp_path, out, record_property):
    sound = handmade.FIXTURE.read_bytes()
    tk.extract(io.BytesIO(sound), tmp_path / "right")
    want, chance = contents(tmp_path / "right"), random.Random(0)
    chunks = [offset for kind, offset, _ in Decoder(sound).frames() if kind == "C"]
    for _ in range(count):
        data = flipped(
            sound, chance.choice(chunks) + 17 + chance.randrange(64), chance.randrange(8)
        )
        try:
            report = tk.extract(io.BytesIO(handmade.resealed(data)), out)
        except tk.FormatError as error:
            assert error.advice == "Upgrade tensorkeep"  # noqa: PT017
            assert contents(out).items() <= want.items()
            shutil.rmtree(out)
            continue
        assert contents(out) == {name: want[name] for name in report.files if name != "latest"}
        shutil.rmtree(out)
    record_property("damaged files", count)


@pytest.mark.parametrize("name", ["../up", "/root", "a/../../up", "a//b", ".", "a\0b"])
def test_a_name_cannot_leave_the_folder(name, tka, out, tmp_path):
    tka.write_bytes(Handmade().file("fine").file(name).finish())
    with pytest.raises(tk.UnsafeError, match="outside"):
        tk.extract(tka, out)
    assert os.listdir(tmp_path) == [tka.name]


def test_nothing_is_written_through_a_symlink(tka, out, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "file").write_text("mine")
    tka.write_bytes(Handmade().link("door", elsewhere).file("door/file").finish())
    with pytest.raises(tk.UnsafeError, match="not a folder"):
        tk.extract(tka, out, force=True)

    tka.write_bytes(Handmade().link("door", elsewhere).link("hatch", elsewhere / "file").finish())
    tk.extract(tka, out)
    for archive in (Handmade().file("door/file"), Handmade().item(Item("door", stat.S_IFDIR, 0))):
        tka.write_bytes(archive.finish())
        with pytest.raises(tk.UnsafeError, match="outside"):
            tk.extract(tka, out, force=True)
    tka.write_bytes(Handmade().file("hatch").finish())
    tk.extract(tka, out, force=True)
    assert (contents(elsewhere), contents(out)) == ({"file": b"mine"}, {"hatch": bytes(8)})


def test_a_file_does_not_come_back_setuid_or_replace_its_archive(tka, out):
    tka.write_bytes(Handmade().item(Item(tka.name, stat.S_IFREG | 0o6755, 0)).finish())
    tk.extract(tka, out)
    assert stat.S_IMODE((out / tka.name).stat().st_mode) == 0o755
    with pytest.raises(tk.UsageError, match="the archive itself"):
        tk.extract(tka, tka.parent, force=True)


@pytest.mark.parametrize(
    "bomb", [handmade.huge_file, handmade.many_large_files, handmade.huge_index]
)
def test_a_small_archive_cannot_cost_much(bomb, tka, out):
    tka.write_bytes(bomb())
    assert tka.stat().st_size < 200_000
    with pytest.raises(tk.LimitError, match="TENSORKEEP_LIMITS"):
        tk.extract(tka, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("bomb", "cause"), [(handmade.long_chain, "chain"), (handmade.many_open_chunks, "by turns")]
)
def test_the_bounds_of_the_format_are_enforced(bomb, cause, tka, out):
    tka.write_bytes(bomb())
    assert cause in tk.extract(tka, out).lost["model.pt"]


def test_an_honest_archive_is_within_the_limits_however_well_it_compresses(tmp_path, tka):
    (run := tmp_path / "run").mkdir()
    torch.save(torch.zeros(35_000_000), run / "zeros.pt")
    assert tk.archive(run, tka, remove=True).archive_bytes < 600_000
    assert not tk.load(tka / "zeros.pt").any()


@pytest.mark.slow
def test_a_run_may_hold_one_model_hundreds_of_times(tmp_path, tka, out):
    (run := tmp_path / "run").mkdir()
    (run / "0").write_bytes(random.Random(0).randbytes(400_000))
    for number in range(1, 400):
        os.link(run / "0", run / str(number))
    report = tk.archive(run, tka)
    assert report.original_bytes > max(tk.Limits().expansion * report.archive_bytes, 128 << 20)
    assert len(tk.extract(tka, out).files) == 400
    shutil.rmtree(out)
