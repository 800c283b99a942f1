"""`explain`, `verify` and `shrink --in-place` of whole folders."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tensorkeep as tk
from tensorkeep.cli.main import main
from tensorkeep.files.sources import FileSource
from tests.formats.fixtures import FIXTURES, tarred, weights, zipped
from tests.support import assert_same, needs_posix, stock_dumps

MOMENTS = 2 * (64 * 64 + 64) * 4 + 2 * 4  # Adam's two moments and its steps
posix = pytest.mark.skipif(os.name == "nt", reason="needs links and a POSIX shell")


def trained(seed, width=64):
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam((model := torch.nn.Linear(64, width)).parameters())
    model(torch.randn(64)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def save(obj, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(stock_dumps(obj))
    return path


def sliced(seed=0):
    return torch.rand(50_000, generator=torch.Generator().manual_seed(seed))[:10]


@pytest.fixture
def trainer(tmp_path):
    """As Hugging Face's Trainer leaves it. The latest step is neither last by name nor by time."""
    for step in (1000, 500, 900):
        state, folder = trained(step), tmp_path / "it's a run" / f"checkpoint-{step}"
        save(state["optimizer"], folder / "optimizer.pt")
        safetensors.torch.save_file(state["model"], folder / "model.safetensors")
        (folder / "config.json").write_text("{}")
    return tmp_path / "it's a run"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def disk_use(folder):
    return sum({file.stat().st_ino: file.stat().st_size for file in contents(folder)}.values())


def names(files, folder):
    return [Path(file).relative_to(folder).as_posix() for file in files]


def test_explain_sums_every_checkpoint_and_counts_the_other_files(trainer):
    report = tk.explain(trainer)
    assert sum(report.categories.values()) == report.file_bytes == disk_use(trainer) - 3 * len("{}")
    assert report.categories["optimizer"] == 3 * MOMENTS
    assert [(run.path, len(run.files)) for run in report.runs] == [("", 6)]
    assert len(report.not_looked_at) == 3
    assert "3 other files (6 B) not looked at" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["files"][0]["format"] == "safetensors"


def test_a_models_folder_keeps_its_format_and_is_not_called_free_of_waste(trainer):
    for report in (tk.explain(trainer / "checkpoint-500"), tk.verify(trainer / "checkpoint-500")):
        assert (report.file, report.format) == (str(trainer / "checkpoint-500"), "safetensors")
    report = tk.explain(trainer / "checkpoint-500")
    assert "optimizer" in [finding.kind for finding in report.findings]
    assert "is wasted" not in str(report)


@posix
@pytest.mark.parametrize("kind", ["unreached", "optimizer"])
@needs_posix
def test_each_command_wins_back_what_it_promises(kind, trainer):
    save(sliced(), trainer / "features.pt")
    items = tk.explain(trainer).reclaimable
    assert [item.kind for item in items] == ["unreached", "optimizer"]
    (item,), before = (item for item in items if item.kind == kind), disk_use(trainer)
    shell = f'tensorkeep() {{ "{sys.executable}" -m tensorkeep "$@"; }}; {item.fix}'
    subprocess.run(["sh", "-c", shell], check=True, capture_output=True)
    if kind == "optimizer":
        older = ["checkpoint-500/optimizer.pt", "checkpoint-900/optimizer.pt"]
        assert names(item.files, trainer) == older
        assert torch.load(trainer / "checkpoint-1000" / "optimizer.pt")["state"]
    assert item.bytes <= before - disk_use(trainer) < 1.1 * item.bytes  # headers go too
    assert kind not in [item.kind for item in tk.explain(trainer).reclaimable]


@pytest.mark.parametrize(
    ("older", "kept"),
    [
        (["epoch=9-step=90-loss=0.31.ckpt"], ["epoch=10-step=100-loss=0.29.ckpt"]),
        (["G_800.pth", "D_800.pth"], ["G_900.pth", "D_900.pth", "G_1000.pth"]),
        (["a/step-1.pt"], ["a/step-2.pt", "b/step-1.pt"]),
        ([], ["global_step2/rank_0.pt", "global_step1/rank_0.pt", "global_step1/rank_1.pt"]),
        ([], ["seed_1.pt", "seed_2.pt", "fold-1/last.pt", "fold-2/last.pt"]),
        ([], ["resnet18_5.pt", "resnet50_9.pt"]),
        ([], ["best.pt", "last.pt"]),
    ],
)
def test_only_a_later_checkpoint_of_the_same_run_supersedes_one(older, kept, tmp_path):
    for time, name in enumerate(older + kept, 1):
        (state := trained(time))["optimizer"]["state"][0]["step"] *= time
        os.utime(save(state, tmp_path / name), (time, time))
    os.utime(save(trained(0, width=8), tmp_path / "another model.pt"), (0.5, 0.5))
    promised = [file for item in tk.explain(tmp_path).reclaimable for file in item.files]
    done = tk.shrink_in_place(tmp_path, drop_optimizer=True, keep_newest=True, dry_run=True)
    assert sorted(promised) == sorted(report.source for report in done.files)
    assert sorted(names(promised, tmp_path)) == sorted(older)


def test_a_damaged_newest_checkpoint_does_not_supersede_the_last_good_one(trainer):
    (trainer / "checkpoint-1000" / "optimizer.pt").write_bytes(b"")
    report = tk.explain(trainer)
    assert names(report.reclaimable[0].files, trainer) == ["checkpoint-500/optimizer.pt"]
    assert f"Unreadable: {trainer}" in str(report)
    assert len(report.files) == 5


def test_explain_reads_no_tensors(tmp_path, monkeypatch):
    for step in range(3):
        save({key: torch.rand(256, 256) for key in "abcd"}, tmp_path / f"step-{step}.pt")
    sizes, real = [], FileSource.read_into
    monkeypatch.setattr(FileSource, "read_into", lambda *a: sizes.append(len(a[2])) or real(*a))
    assert len(tk.explain(tmp_path).files) == 3
    assert 0 < sum(sizes) < disk_use(tmp_path) // 15  # with the samples for the estimate


@posix
def test_links_count_once(tmp_path):
    (tmp_path / "set").mkdir()
    FIXTURES["safetensors-shards"](tmp_path / "set")
    os.link(save(trained(0), tmp_path / "a.pt"), tmp_path / "b.pt")
    shutil.copytree(tmp_path / "set", tmp_path / "copy", copy_function=os.link)
    report = tk.explain(tmp_path)
    assert (report.file_bytes, report.reclaimable) == (disk_use(tmp_path), [])


@pytest.mark.parametrize("packed", [False, True])
def test_verify_names_each_bad_file_and_goes_on(packed, trainer, capsys):
    assert main(["verify", str(trainer)]) == 0
    cut, flipped = (trainer / f"checkpoint-{step}" / "optimizer.pt" for step in (500, 900))
    cut.write_bytes(cut.read_bytes()[:20_000])
    flipped.write_bytes((data := flipped.read_bytes())[:9000] + b"\xff\xfe" + data[9002:])
    (trainer / "last.ckpt").write_text("<html>Sign in</html>")
    top = shutil.make_archive(trainer, "gztar", trainer) if packed else str(trainer)
    report = tk.verify(top)
    bad = {names([each.file], top)[0]: each.status for each in report.files if not each.ok}
    assert bad == {
        "checkpoint-500/optimizer.pt": "damaged",
        "checkpoint-900/optimizer.pt": "damaged",
        "last.ckpt": "unreadable",
    }
    assert (report.ok, report.status, len(report.files)) == (False, "damaged", 7)
    assert (names([report.problems[-2].file], top), report.problems[-2].path) == (
        ["checkpoint-900/optimizer.pt"],
        "state.0.exp_avg",
    )
    assert main(["verify", top]) == 1
    assert "7 checkpoints: 2 damaged, 1 unreadable" in capsys.readouterr().out


@pytest.mark.parametrize("victim", [b"some notes", weights()["linear.weight"].numpy().tobytes()])
def test_verify_uses_an_archives_checksums_for_every_member(victim, tmp_path):
    data = zipped({"m.safetensors": safetensors.torch.save(weights()), "notes": b"some notes"})
    (path := tmp_path / "a.zip").write_bytes(data)
    assert (tk.verify(path).status, tk.verify(path).not_looked_at) == ("verified", [])
    path.write_bytes(data.replace(victim, victim[::-1]))
    assert tk.verify(path).status == "damaged"


def test_a_folder_without_checkpoints_is_not_verified(tmp_path):
    (tmp_path / "data.tar.gz").write_bytes(gzip.compress(tarred({"a.txt": b"a"})))
    for command in (tk.verify, tk.explain):
        for place in (tmp_path, tmp_path / "data.tar.gz"):
            with pytest.raises(tk.FormatError):
                command(place)


def test_progress_runs_once_over_the_whole_folder(trainer):
    calls = []
    tk.verify(trainer, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1] == (disk_use(trainer),) * 2


def test_shrink_in_place_keeps_times_and_writes_only_where_it_gains(trainer, capsys):
    os.utime(path := save(sliced(), trainer / "features.pt"), (5, 5))
    (trainer / "cut.pt").write_bytes(path.read_bytes()[:999])
    before = contents(trainer)
    planned = tk.shrink_in_place(trainer, dry_run=True)
    assert contents(trainer) == before
    assert main(["shrink", "--in-place", str(trainer), str(path), "--json"]) == 1
    done = json.loads(capsys.readouterr().out)
    assert [file for file, data in contents(trainer).items() if data != before[file]] == [path]
    assert done["after_bytes"] == planned.after_bytes == path.stat().st_size
    assert names([each["file"] for each in done["failed"]], trainer) == ["cut.pt"]
    assert path.stat().st_mtime == 5
    assert_same(torch.load(path), sliced())


@pytest.mark.parametrize(
    "arguments",
    [
        ["--in-place", "--drop-optimizer"],
        ["--in-place", "--dtype", "flaot16", "--force"],
        ["--in-place", "nowhere.pt"],
        ["b.pt", "c.pt"],
        ["--keep-newest", "--dry-run"],
    ],
)
def test_a_mistaken_shrink_changes_nothing(arguments, trainer):
    save(sliced(), trainer / "features.pt")
    before = contents(trainer)
    assert main(["shrink", str(trainer), *arguments]) == 2
    assert contents(trainer) == before


@posix
@needs_posix
def test_shrink_in_place_leaves_what_others_depend_on(tmp_path):
    top = tmp_path / "top"
    for seed, name in enumerate([".git/lfs/1f2e", "hard.pt", "../outside/a.pt"]):
        save(sliced(seed), top / name)
    os.link(top / "hard.pt", tmp_path / "backup.pt")
    (top / "linked").symlink_to("../outside")
    (top / "model.nemo").write_bytes(tarred({"weights.ckpt": stock_dumps(sliced())}))
    before = contents(tmp_path)
    report = tk.shrink_in_place([top, top / "model.nemo", top / "model.nemo" / "weights.ckpt"])
    assert (report.files, len(report.skipped), report.ok) == ([], 6, True)
    assert contents(tmp_path) == before


def test_commands_that_read_only_the_model_say_what_they_passed_over(trainer, tmp_path):
    folder = trainer / "checkpoint-500"
    for report in (
        tk.inspect(folder),
        tk.diff(folder, folder),
        tk.convert(folder, tmp_path / "out.pt"),
        tk.shrink(folder, dry_run=True),
    ):
        assert "'optimizer.pt'" in " ".join(report.notes)
        assert "optimizer.pt" in str(report)
    (folder / "optimizer.pt").unlink()
    assert not tk.inspect(folder).notes


def test_a_folder_at_a_url(trainer, tmp_path):
    import fsspec

    save(sliced(), trainer / "features.pt")
    shutil.copy(trainer / "features.pt", trainer / "copy.pt")
    url = f"memory://{tmp_path.name}/run"
    for file, data in contents(trainer).items():
        fsspec.filesystem("memory").pipe_file(f"{url}/{names([file], trainer)[0]}", data)
    here, there = (tk.explain(place) for place in (trainer, url))
    assert there.categories == here.categories
    assert [item.bytes for item in there.reclaimable] == [item.bytes for item in here.reclaimable]
    assert len(tk.shrink_in_place(url).files) == 2
    assert tk.explain(url).categories["unreached"] == 0
    assert [each.ok for each in tk.verify(url).files] == [True] * 8
