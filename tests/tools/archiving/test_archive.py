"""`archive` with its options, and `extract`."""

import io
import json
import os
import shutil
import sys

import fsspec
import pytest
import torch

import tensorkeep as tk
from tensorkeep.archiving import archive as archiving
from tensorkeep.archiving import coder
from tensorkeep.cli.main import main
from tensorkeep.files import system
from tensorkeep.values.coding import encoder
from tests.formats.tka.decoder import Decoder
from tests.formats.tka.runs import contents, snapshot, write_run
from tests.support import run_python

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="these are POSIX's")


def before(monkeypatch, owner, name, action):
    """Do something once, as another process might, just before `owner.name` is first called."""
    real, waiting = getattr(owner, name), [action]

    def wrapped(*args, **kwargs):
        while waiting:
            waiting.pop()()
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapped)


def rewrite_keeping_size_and_time(path):
    seen = path.stat()
    with path.open("r+b") as file:
        file.write(b"X")
    os.utime(path, ns=(seen.st_atime_ns, seen.st_mtime_ns))


@on_posix
def test_everything_comes_back_with_its_mode_and_time(run, tka, out):
    (run / "empty" / "folder").mkdir(parents=True)
    for name in ("nothing", "back\\slash", "c:olon", "new\nline", os.fsdecode(b"\xff\xfe")):
        (run / name).write_bytes(b"" if name == "nothing" else os.fsencode(name))
    os.utime(run / "nothing", ns=(0, -123_456_789_012))
    (run / "latest").symlink_to("checkpoint-150")
    (run / "loop").symlink_to(".")
    (run / "outward").symlink_to("../elsewhere")
    os.link(run / "checkpoint-50" / "optimizer.pt", run / "hard link")
    os.mkfifo(run / "pipe")
    (run / "c:olon").chmod(0o400)
    (run / "back\\slash").chmod(0o751)
    (run / "checkpoint-100").chmod(0o550)
    want = snapshot(run)

    report = tk.archive(run, tka)
    assert (list(report.skipped), report.complete, report.files) == (["pipe"], True, 15)
    assert "'outward'" in str(report)
    assert report.archive_bytes == tka.stat().st_size
    assert snapshot(run) == want
    assert tk.extract(tka, out).complete
    del want["pipe"]
    assert snapshot(out) == want
    with pytest.raises(tk.UsageError, match="--force"):
        tk.extract(tka, out)
    tk.extract(tka, out, force=True)
    assert snapshot(out) == want


def test_an_empty_folder(tmp_path, tka, out):
    (tmp_path / "run").mkdir()
    assert "0 files" in str(tk.archive(tmp_path / "run", tka))
    assert tk.extract(tka, out).complete
    assert not list(out.iterdir())


def test_wrong_requests_change_nothing(run, tka, out):
    tka.write_bytes(b"someone's file")
    with pytest.raises(tk.UsageError, match="--force"):
        tk.archive(run, tka, remove=True)
    with pytest.raises(tk.FormatError, match="not a tensorkeep archive"):
        tk.archive(run, tka, add=True)
    with pytest.raises(tk.FormatError, match="not a tensorkeep archive"):
        tk.extract(tka, out)
    with pytest.raises(FileNotFoundError):
        tk.archive(out, tka, force=True)
    with pytest.raises(tk.UsageError, match="not a folder"):
        tk.archive(run / "checkpoint-50" / "state.json", tka, force=True)
    with pytest.raises(tk.UsageError, match="not a folder"):
        tk.archive(run / "checkpoint-50" / "optimizer.pt", tka, force=True)
    with pytest.raises(tk.UsageError, match="is a file"):
        tk.archive(run, io.BytesIO(), remove=True)
    assert (tka.read_bytes(), out.exists(), len(contents(run))) == (b"someone's file", False, 9)


def test_file_objects(run, out):
    tk.archive(run, stream := io.BytesIO())
    stream.seek(0)
    tk.extract(stream, out)
    assert snapshot(out) == snapshot(run)


def test_only(run, tka, out):
    tk.archive(run, tka)
    report = tk.extract(tka, out, only=["checkpoint-150/", "*-50/*.json"])
    wanted = [n for n in contents(run) if "150" in n or n == "checkpoint-50/state.json"]
    assert report.files == sorted(wanted)
    assert contents(out) == {name: contents(run)[name] for name in wanted}
    with pytest.raises(tk.UsageError, match=r"'checkpoint-5'.*'checkpoint-100'"):
        tk.extract(tka, out, only="checkpoint-5")


def test_the_commands(run, tka, out, capsys):
    assert main(["archive", str(run), str(tka)]) == 0
    assert "9 files" in capsys.readouterr().out
    assert main(["archive", str(run), str(tka)]) == 2
    assert main(["extract", str(tka), str(out), "--only", "*.json", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["files"]) == 3
    assert main(["archive", str(run), str(tka), "--add", "--remove", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["removed"]) == 9
    tka.write_bytes(tka.read_bytes()[:-50_000])
    assert main(["extract", str(tka), str(out), "--force"]) == 1
    assert "checkpoint-150/optimizer.pt" in capsys.readouterr().out


def test_progress_ends_at_its_total(run, tka, out):
    for call in (lambda **k: tk.archive(run, tka, **k), lambda **k: tk.extract(tka, out, **k)):
        seen = []
        call(progress=lambda *pair, seen=seen: seen.append(pair))
        assert len(seen) > 5
        assert seen == sorted(seen)
        assert seen[-1][0] == seen[-1][1]


def test_it_needs_no_torch_and_works_at_exit(run, tka):
    code = """
        import atexit, sys, tensorkeep
        archive = tensorkeep.archive
        atexit.register(lambda: print(archive(*sys.argv[1:]).files, "torch" in sys.modules))
    """
    assert run_python(code, run, tka).split() == ["9", "False"]


def test_remove_leaves_the_archive_even_inside_the_folder(run, out):
    want = contents(run)
    os.link(run / "checkpoint-50" / "optimizer.pt", run / "link")
    report = tk.archive(run, run / "all.tka", remove=True)
    assert (os.listdir(run), len(report.removed), report.complete) == (["all.tka"], 10, True)
    assert tk.archive(run, run / "all.tka", add=True, remove=True).files == 10
    tk.extract(run / "all.tka", out)
    assert contents(out) == want | {"link": want["checkpoint-50/optimizer.pt"]}


@pytest.mark.parametrize("change", [lambda p: p.write_bytes(b"new"), rewrite_keeping_size_and_time])
@pytest.mark.parametrize(
    "moment",
    [(coder.Coder, "_store"), (archiving, "_read_back"), (archiving, "remove_originals")],
    ids=lambda moment: moment[1],
)
def test_a_file_that_changes_meanwhile_is_never_removed(moment, change, run, tka, out, monkeypatch):
    want, name = contents(run), "checkpoint-50/model.safetensors"
    before(monkeypatch, *moment, lambda: (change(run / name), (run / "born").write_text("late")))
    report = tk.archive(run, tka, remove=True)
    assert sorted(contents(run)) == ["born", name]
    assert not report.complete
    assert [*report.kept, *report.skipped] == [name]
    assert tk.extract(tka, out).complete
    got = contents(out)
    got.pop(name, None), want.pop(name)
    assert got == want


def test_a_checkpoint_that_is_pruned_meanwhile_is_left_out(run, tka, out, monkeypatch):
    before(monkeypatch, coder.Coder, "add", lambda: shutil.rmtree(run / "checkpoint-100"))
    report = tk.archive(run, tka)
    assert (len(report.skipped), len(report.added), report.complete) == (3, 6, False)
    assert tk.extract(tka, out).complete
    assert contents(out) == contents(run)


@pytest.mark.parametrize("fault", ["coding", "deduplication"])
def test_a_fault_of_ours_is_caught_by_reading_back(fault, run, tka, monkeypatch):
    want, real = snapshot(run), encoder.encode
    if fault == "coding":
        monkeypatch.setattr(encoder, "encode", lambda d, *a: real(memoryview(bytes(len(d))), *a))
    else:
        monkeypatch.setattr(coder.Coder, "_equal_to", lambda self, data, crc, likely: likely)
    with pytest.raises(tk.UnsavableError, match="does not read back"):
        tk.archive(run, tka, remove=True)
    assert (snapshot(run), tka.exists()) == (want, False)


def test_a_bad_copy_of_the_old_archive_is_caught(run, tka, monkeypatch):
    tk.archive(run, tka)
    old, real = tka.read_bytes(), system.write
    monkeypatch.setattr(
        system, "write", lambda fd, d: real(fd, bytes(d).replace(old[999:1009], b"0" * 10))
    )
    with pytest.raises(tk.UnsavableError, match="other bytes than were written"):
        tk.archive(run, tka, add=True, remove=True)
    assert (tka.read_bytes(), len(contents(run))) == (old, 9)


def test_no_original_goes_if_a_store_keeps_other_bytes(run, monkeypatch):
    want, memory = snapshot(run), fsspec.filesystem("memory")
    spoil = lambda: memory.pipe("/spoiled.tka", memory.cat("/spoiled.tka")[::-1])  # noqa: E731
    before(monkeypatch, archiving.ArchiveDestination, "_confirm", spoil)
    with pytest.raises(tk.UnsavableError, match="no original was removed"):
        tk.archive(run, "memory://spoiled.tka", remove=True)
    memory.rm("/spoiled.tka")
    assert snapshot(run) == want


def test_a_file_and_a_folder_of_one_name_never_replace_each_other(tmp_path, tka, out):
    (tmp_path / "a/logs").mkdir(parents=True)
    tk.archive(tmp_path / "a", tka)
    out.mkdir()
    (out / "logs").write_text("precious")
    with pytest.raises(tk.UsageError, match="is not a folder"):
        tk.extract(tka, out, force=True)
    with pytest.raises(tk.UsageError, match="is a folder in the archive"):
        tk.archive(out, tka, add=True, remove=True, force=True)
    assert (out / "logs").read_text() == "precious"


def test_equal_checksums_are_not_taken_for_equal_bytes(tmp_path, tka, out):
    (run := tmp_path / "run").mkdir()
    (run / "a").write_text("plumless")
    (run / "b").write_text("buckeroo")  # which has the same CRC-32
    tk.archive(run, tka)
    tk.extract(tka, out)
    assert contents(out) == contents(run)


@pytest.mark.parametrize("remove", [False, True])
def test_add_keeps_the_old_frames_and_codes_against_them(remove, run, tka, out, tmp_path):
    want = contents(run)
    tk.archive(run, tka, remove=remove)
    old = tka.read_bytes()
    write_run(run, steps=2, first=3)
    want |= contents(run)
    assert len(tk.archive(run, tka, add=True, remove=remove).added) == 6
    index = next(offset for kind, offset, _ in Decoder(old).frames() if kind == "I")
    assert tka.read_bytes().startswith(old[:index])
    tk.extract(tka, out)
    assert contents(out) == want
    assert tka.stat().st_size < tk.archive(out, tmp_path / "anew.tka").archive_bytes + 500


def test_adding_nothing_writes_nothing(run, tka):
    tk.archive(run, tka, add=True)
    seen = tka.stat()
    assert tk.archive(run, tka, add=True).added == []
    assert os.path.samestat(seen, tka.stat())


@pytest.mark.parametrize("force", [False, True])
def test_add_keeps_the_earlier_version_of_a_changed_file(force, run, tka, out):
    (run / "log").write_text("one\n")
    torch.save(torch.ones(9), run / "last.pt")
    tk.archive(run, tka)
    old, sly = contents(run), "checkpoint-50/optimizer.pt"
    (run / "log").write_text("one\ntwo\n")
    torch.save(torch.ones(3), run / "last.pt")
    rewrite_keeping_size_and_time(run / sly)
    os.utime(run / "checkpoint-50" / "state.json", ns=(7000, 7000))
    report = tk.archive(run, tka, add=True, force=force)
    assert sorted(report.added) == [sly, "last.pt", "log"]
    backups = {} if force else {name: f"{name}.~1~" for name in ("last.pt", sly)}
    assert report.backups == backups
    tk.extract(tka, out)
    assert contents(out) == contents(run) | {backups[name]: old[name] for name in backups}
    assert snapshot(out).items() >= snapshot(run).items()


def test_another_writer_of_the_archive_is_not_overwritten(run, tka, monkeypatch):
    before(monkeypatch, archiving, "_read_back", lambda: tka.write_bytes(b"theirs"))
    with pytest.raises(tk.UsageError, match="another process"):
        tk.archive(run, tka, remove=True)
    assert (tka.read_bytes(), len(contents(run))) == (b"theirs", 9)


@on_posix
def test_only_one_process_adds_at_a_time(run, tka):
    tk.archive(run, tka)
    with tka.open("rb") as held, pytest.raises(tk.UsageError, match="another process"):  # noqa: PT012
        system.try_lock(held.fileno())
        tk.archive(run, tka, add=True)


def test_without_preadv_as_on_windows(run, tka, out, monkeypatch):
    monkeypatch.delattr(os, "preadv", raising=False)
    tk.archive(run, tka)
    tk.extract(tka, out)
    assert contents(out) == contents(run)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_the_files_or_the_cores(tmp_path, tka, out):
    (run := tmp_path / "run").mkdir()
    weight = torch.rand(70_000_000, dtype=torch.float64)
    for step in range(2):
        torch.save({"w": weight.add_(1e-9)}, run / f"{step}.pt")
    torch.save({"pickled": weight.numpy()}, run / "array.pt", pickle_protocol=4)
    code = """
        import sys, tensorkeep, tensorkeep.files.threads
        tensorkeep.files.threads.cores = lambda: 128
        tensorkeep.archive(*sys.argv[1:3], remove=True)
        tensorkeep.extract(*sys.argv[2:])
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    peak = int(run_python(code, run, tka, out)) << 10
    print(peak >> 20, "MiB")
    shutil.rmtree(out), tka.unlink()
    assert peak < 512 << 20


@pytest.mark.parametrize("then", ["", "new\n", "a new log that is longer than the old one\n"])
def test_add_keeps_a_log_that_is_rotated_meanwhile(then, tmp_path, tka, out, monkeypatch):
    (run := tmp_path / "run").mkdir()
    (log := run / "log").write_text("first\n")
    tk.archive(run, tka)
    log.write_text("first\nsecond\n")

    def rotate():
        log.rename(tmp_path / "log.1")
        log.write_text(then)

    before(monkeypatch, coder.Coder, "add", rotate)
    report = tk.archive(run, tka, add=True, remove=True)
    tk.extract(tka, out)
    assert (out / "log").read_text() == "first\n"
    assert (list(report.skipped), log.read_text()) == (["log"], then)


def test_add_takes_a_log_that_grows_meanwhile(tmp_path, tka, out, monkeypatch):
    (run := tmp_path / "run").mkdir()
    (log := run / "log").write_text("1")
    tk.archive(run, tka)
    log.write_text("12")
    before(monkeypatch, coder.Coder, "add", lambda: log.write_text("123"))
    assert tk.archive(run, tka, add=True).complete
    tk.extract(tka, out)
    assert contents(out) == contents(run)


def test_an_archive_that_exists_is_to_be_added_to(run, tka):
    tk.archive(run, tka)
    with pytest.raises(tk.UsageError, match="--add") as refusal:
        tk.archive(run, tka)
    assert "--force" not in str(refusal.value)


@pytest.mark.skipif(sys.platform == "darwin", reason="it does not tell what is open")
def test_what_is_still_being_saved_is_archived_and_stays(run, tka, out):
    step = run / "checkpoint-50"
    unfinished = {
        "empty.pt": b"",
        "cut.pt": (step / "optimizer.pt").read_bytes()[:5000],
        "cut.safetensors": (step / "model.safetensors").read_bytes()[:-1],
        "last.ckpt.tmp": b"1",
        "features.pt.partial-0bbfd16a-0.tmp": b"2",
    }
    for name, data in {**unfinished, ".tensorkeep-0bbfd16a-0.tmp": b"3", "done": b""}.items():
        (run / name).write_bytes(data)
    with (run / "log").open("w"):
        report = tk.archive(run, tka, remove=True)
    assert (report.kept, report.complete) == (sorted([*unfinished, "log"]), False)
    assert sorted(os.listdir(run)) == [*report.skipped, *report.kept]
    assert "open for writing" in report.why_kept["log"]
    tk.extract(tka, out)
    assert unfinished.items() <= contents(out).items()


@on_posix
@pytest.mark.parametrize("private", ["", "..", "checkpoint-50", "checkpoint-50/state.json"])
def test_an_archive_is_no_more_readable_than_its_files(tmp_path, tka, private):
    run = write_run(tmp_path / "home" / "run", steps=1)
    (run / "checkpoint-50" / "model.safetensors").chmod(0o644)
    tk.archive(run, tka)
    assert tka.stat().st_mode == (run / "checkpoint-50" / "state.json").stat().st_mode
    (run / "new").write_text("1")
    (run / private).chmod(0o700)
    tk.archive(run, tka, add=True)
    tk.archive(run, fresh := tmp_path / "fresh.tka")
    tk.archive(fresh, copy := tmp_path / "copy.tka")
    assert [each.stat().st_mode & 0o777 for each in (tka, fresh, copy)] == [0o600] * 3
